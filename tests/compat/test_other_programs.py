"""Installing the package changes nothing for a program that does not use the device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.cpu_platform("PJRT_DEVICE asks for the device")


@pytest.mark.slow
def test_no_patch_can_be_told_from_the_original_under_dynamo_or_pickling():
    source = Path(__file__).with_name("other_programs.py").read_text()
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(run_python, source, *arguments, TORCH_DEVICE_BACKEND_AUTOLOAD=loads)
            for loads, arguments in (("0", []), ("1", []), ("1", ["after a use"]))
        ]
    without, unused, used = (run.result().stdout.splitlines() for run in runs)
    assert "Tensor.type Image None Image([2., 2.], dtype=torch.float64)" in without
    assert unused == used == without


def test_importing_replaces_only_what_that_test_covers():
    source = """
        import sys, torch
        owners = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
        owners += [torch.Tensor, torch.UntypedStorage, torch.nn.Module, torch._TorchCompileInductorWrapper]
        before = [dict(vars(owner)) for owner in owners]
        import torch_xla
        for owner, old in zip(owners, before):
            for name, value in vars(owner).items():
                if callable(value) and (name in old or isinstance(owner, type)) and value is not old.get(name):
                    print(f"{owner.__name__}.{name}")
    """
    replaced = run_python(source, TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout.split()
    assert {name for name in replaced if "_accelerator" not in name} == {
        *("Tensor.xla", "Module.xla", "Tensor.pin_memory", "Tensor.is_pinned", "UntypedStorage.__new__"),
        *(
            "torch._utils._get_available_device_type",
            "torch._C._torchDeviceToDLDevice",
            "torch.serialization._legacy_load",
        ),
        *("torch.random.fork_rng", "torch.random._seed_custom_device", "_TorchCompileInductorWrapper.__call__"),
        *("torch.jit.load", "torch.jit._serialization.load", "torch.to_dlpack", "torch.utils.dlpack.to_dlpack"),
        *("torch._higher_order_ops.associative_scan", "torch._higher_order_ops.associative_scan.associative_scan"),
    }


@pytest.mark.slow
def test_trainer_stays_on_the_cpu_when_the_device_is_hidden(tmp_path):
    source = """
        import sys, transformers as t
        shape = dict(num_hidden_layers=1, hidden_size=8, num_attention_heads=1, intermediate_size=8, vocab_size=9)
        model = t.BertForSequenceClassification(t.BertConfig(**shape))
        arguments = t.TrainingArguments(sys.argv[1], max_steps=1, report_to=[])
        t.Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3], "labels": 1}] * 4).train()
        print(model.device)
    """
    assert run_python(source, tmp_path, USE_TORCH_XLA="0", PJRT_DEVICE="CPU").stdout.split()[-1] == "cpu"
