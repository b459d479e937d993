"""The names that programs written for PyTorch/XLA use, in their forms for one device."""

import collections
import copy
import dataclasses
import importlib
import pkgutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from tests.helpers import stablehlo
from torch_xla import amp, backends
from torch_xla.core import functions
from torch_xla.distributed import fsdp, xla_multiprocessing
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.experimental.stablehlo_custom_call import place_to_device, place_to_host
from torch_xla.utils import serialization
from torch_xla.utils import utils as xu
from torch_xla.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    torch_xla.sync(wait=True)
    met.clear_all()


def count(metric):
    xm.wait_device_ops()
    return (met.metric_data(metric) or [0])[0]


@pytest.mark.cpu_platform("its name, and its late start")
def test_importing_and_asking_about_the_platform_start_nothing():
    modules = [module.name for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")]
    assert "torch_xla.distributed.fsdp.wrap" in modules
    program = f"""
import sys, {", ".join(modules)}
assert torch_xla.runtime.device_type() == "CPU"
assert torch_xla._internal.tpu.get_tpu_env()["TYPE"] == "CPU"
torch_xla._internal.tpu.num_available_devices()
torch_xla.debug.metrics.metrics_report()
assert not torch_xla._XLAC.runtime_started() and "jaxlib" not in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    "path", ["distributed.fsdp.XlaFullyShardedDataParallel", "distributed.fsdp.consolidate_sharded_model_checkpoints"]
)
def test_unsupported_names_import_and_raise_when_used(path):
    module_name, _, name = f"torch_xla.{path}".rpartition(".")
    module = importlib.import_module(module_name)
    assert not isinstance(torch.nn.Identity(), getattr(module, name))
    with pytest.raises(NotImplementedError, match=f"{path} is not available"):
        getattr(module, name)("argument", keyword=1)
    assert not hasattr(module, "no_such_name")


@pytest.mark.cpu_platform("its name, and its late start")
def test_devices_and_ranks():
    assert xm.xla_device() == xm.xla_device(0, "CPU") == torch.device("xla:0")
    assert xm.get_xla_supported_devices(1) == ["xla:0"]
    assert xm.xla_device_hw("xla") == "CPU"
    assert (xr.world_size(), xr.global_ordinal(), xr.is_spmd(), xm.is_master_ordinal()) == (1, 0, False, True)
    with pytest.raises(ValueError, match="expected an xla device, but got cpu"):
        xm.xla_device_hw("cpu")
    torch.ones(1, device="xla").item()
    with pytest.raises(RuntimeError, match="CPU is already in use"):
        xr.set_device_type("TPU")


def test_launch_calls_the_function_with_its_index(capsys):
    torch_xla.launch(xm.master_print, args=("a", "b"))
    assert capsys.readouterr().out == "0 a b\n"


def test_under_torchrun_launch_passes_the_local_rank_and_spawn_the_global_one(monkeypatch):
    indices = []
    with monkeypatch.context() as patch:
        for name, value in {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "job"}.items():
            patch.setenv(name, value)
        torch_xla.launch(indices.append)
        torch_xla.launch(indices.append, debug_single_process=True)
        xla_multiprocessing.spawn(indices.append)
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "CPU_NUM_DEVICES": "2"}.items():
            patch.setenv(name, value)
        torch_xla.launch(indices.append)  # In this process, although there are two devices.
    assert indices == [1, 1, 3, 0]


def test_an_empty_selection_means_everything():
    pending = torch.ones(3).to("xla").tanh()
    assert xm.get_stablehlo([]) == xm.get_stablehlo() == xm.get_stablehlo([pending])
    assert xm.get_xla_supported_devices(0) == ["xla:0"]


def test_a_sample_generator_is_an_iterator_too():
    samples = xu.SampleGenerator("batch", 2)
    assert [next(samples, None) for _ in range(3)] == ["batch", "batch", None]
    assert list(samples) == ["batch", "batch"]


@pytest.mark.parametrize(("reduction", "expected"), [("sum", [3, 3]), ("max", [3, 3]), ("mul", [0, 3])])
def test_gradients_of_collectives_over_one_replica(reduction, expected):
    x = torch.tensor([0.0, 2.0], device="xla", requires_grad=True)
    functions.all_gather(functions.all_reduce(reduction, x, scale=3)).sum().backward()
    assert x.grad.tolist() == expected


def test_memory_info_follows_a_tensor():
    before = xm.get_memory_info()["bytes_used"]
    tensor = torch.rand(2**20, device="xla")
    xm.mark_step(wait=True)
    info = xm.get_memory_info(tensor.device)
    assert before + 2**21 < info["bytes_used"] <= info["peak_bytes_used"] <= info["bytes_limit"]
    assert 0 < info["kb_free"] < info["kb_total"]


def test_the_random_state_is_an_int64_that_replays():
    torch.rand(3, device="xla")
    state = torch.tensor(xm.get_rng_state()).item()
    first = torch.rand(8, device="xla").cpu()
    assert not torch.equal(torch.rand(8, device="xla").cpu(), first)
    xm.set_rng_state(state)
    assert torch.equal(torch.rand(8, device="xla").cpu(), first)


def test_unlazy_computes_now():
    value = torch.ones(3).to("xla").exp()
    xm.unlazy([value])
    assert count("ExecuteTime") == 1
    assert_close(value.cpu(), torch.ones(3).exp())
    assert count("ExecuteTime") == 1


def test_the_barrier_keeps_values_and_gradients():
    x = torch.arange(3.0).to("xla").requires_grad_()
    y = x.exp()
    xm.optimization_barrier_([y])
    assert "optimization_barrier" in xm.get_stablehlo([y])
    y.sum().backward()
    assert_close(x.grad.cpu(), torch.arange(3.0).exp())


def test_collectives_over_one_replica():
    x = torch.tensor([1.0, 2.0]).to("xla")
    xm.all_reduce(xm.REDUCE_SUM, x).zero_()
    xm.all_gather(x).zero_()
    xm.collective_broadcast([x])
    assert x.tolist() == [1, 2]
    xm.all_reduce(xm.REDUCE_MAX, [x], scale=0.5)
    assert x.tolist() == [0.5, 1]
    assert xm.all_gather(x[1]).tolist() == [1]
    assert xm.rendezvous("tag", b"payload") == [b"payload"]
    assert_close(xm.mesh_reduce("tag", x, torch.stack), torch.tensor([[0.5, 1]]))
    with pytest.raises(ValueError, match="got 'mean'"):
        xm.all_reduce("mean", x)
    with pytest.raises(ValueError, match="the only replica is 0"):
        xm.all_gather(x, groups=[[0, 1]])


def test_optimizer_step_with_a_barrier_runs_the_step_closures():
    weight, seen = torch.ones(2).to("xla").requires_grad_(), []
    weight.sum().backward()
    xm.add_step_closure(lambda value: seen.append(value.tolist()), (weight,))
    xm.optimizer_step(torch.optim.SGD([weight], lr=0.5), barrier=True)
    assert seen == [[0.5, 0.5]]


def test_the_report_leads_with_what_explains_a_slow_step():
    assert met.metric_data("CompileTime") is None
    assert met.counter_value("MarkStep") is None
    value = torch.ones(41, 3).to("xla").tanh()
    xm.mark_step()
    value.cpu()
    labels = [line.partition(":")[0] for line in met.metrics_report().splitlines()]
    assert labels[:3] == ["Compiles", "Host reads", "Fallbacks"]
    assert "Counter: MarkStep\n  Value: 1\n" in met.short_metrics_report()
    assert met.short_metrics_report(["MarkStep"]) == "Counter: MarkStep\n  Value: 1\n"
    assert "ExecuteTime" in met.metric_names()
    met.clear_all()
    assert met.counter_names() == met.metric_names() == met.executed_fallback_ops() == []


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


def test_the_loader_moves_any_container_and_leaves_the_original():
    one, pair = torch.ones(1), collections.namedtuple("pair", "left right")
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    original = collections.UserDict(a=pair(one, "text"), b=[Record(one)], c=packed)
    (batch,) = pl.MpDeviceLoader([original], xm.xla_device())
    assert type(batch) is collections.UserDict
    assert batch["a"].left is batch["b"][0].value
    assert (batch["a"].left.device.type, batch["a"].right) == ("xla", "text")
    assert (batch["c"].data.device.type, batch["c"].batch_sizes.device.type) == ("xla", "cpu")
    assert original["a"].left is one
    assert xm.send_cpu_data_to_device(one, "xla")[0].is_xla


@pytest.mark.parametrize(("batches_per_execution", "executions"), [(1, 5), (2, 3)])
def test_the_loader_ends_steps(batches_per_execution, executions):
    loader = pl.MpDeviceLoader(xu.SampleGenerator(torch.ones(2), 5), "xla", batches_per_execution=batches_per_execution)
    total = torch.zeros(2).to("xla")
    for batch in loader:
        total += batch
    assert count("ExecuteTime") == executions
    assert total.tolist() == [len(loader)] * 2 == [5, 5]


@pytest.mark.parametrize("patch", [xs.apply_xla_patch_to_nn_linear, fsdp.utils.apply_xla_patch_to_nn_linear])
def test_patching_linears_keeps_parameters_ties_and_leading_dimensions(patch):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.randn(3, 7, 4)
    model[1].weight = model[0].weight
    expected, keys, parameters = model(x), list(model.state_dict()), list(model.parameters())
    assert patch(model).to("xla") is model
    assert list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    output = model(x.to("xla"))
    assert "21x4" not in xm.get_stablehlo([output])
    assert_close(output.cpu(), expected)


def test_a_custom_patch_reaches_checkpointed_layers_and_spares_subclasses():
    class Own(torch.nn.Linear):
        def forward(self, x):
            return x * 10

    model = torch.nn.Sequential(torch.nn.Linear(1, 1), fsdp.checkpoint_module(torch.nn.Linear(1, 1)), Own(1, 1))
    fsdp.utils.apply_xla_patch_to_nn_linear(model, lambda layer, x: x + layer.bias)
    twin = copy.deepcopy(model)
    for layer in twin:
        torch.nn.init.ones_(layer.bias)
    assert twin(torch.zeros(1)).item() == 20


@pytest.mark.parametrize("wrap", [fsdp.checkpoint_module, lambda module: lambda x: checkpoint(module, x)])
def test_checkpointing_repeats_the_dropout_mask(wrap):
    x = torch.ones(64).to("xla").requires_grad_()
    y = wrap(torch.nn.Dropout())(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    assert x.grad.tolist() == y.tolist()


def test_amp_autocast():
    x = torch.ones(2, 2).to("xla")
    with amp.autocast(x.device):
        assert (x @ x).dtype == torch.bfloat16
        with amp.autocast(x.device, dtype=torch.float16):
            assert (x @ x).dtype == torch.float16
        with amp.autocast(x.device, enabled=False):
            assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {"amsgrad": True})])
def test_syncfree_optimizers_skip_steps_without_a_host_read(name, options):
    expected, weight = torch.ones(3, requires_grad=True), torch.ones(3).to("xla").requires_grad_()
    reference = getattr(torch.optim, name)([expected], lr=0.1, **options)
    optimizer, hook_calls = getattr(amp.syncfree, name)([weight], lr=0.1, **options), []
    optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
    for overflow in (1.0, 0.0, 1.0, 0.0):
        expected.grad = torch.randn(3)
        weight.grad = (expected.grad / (1 - overflow)).to("xla")
        optimizer.step(found_inf=torch.tensor(overflow).to("xla"))
        torch_xla.sync()
        if not overflow:
            reference.step()
    assert count("TransferFromDeviceTime") == 0
    assert len(hook_calls) == 4
    assert_close(weight.cpu(), expected)


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, amp.syncfree.SGD])
def test_the_scaler_backs_off_after_an_overflow(optimizer_class):
    weight = torch.ones(2).to("xla").requires_grad_()
    optimizer, scaler = optimizer_class([weight], lr=0.25), amp.GradScaler(init_scale=8)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.75, 0.75], 4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extras", [(), ("ab",), ("q_segment_ids", "kv_segment_ids", "ab", "sm_scale")])
def test_flash_attention(causal, extras):
    (q, k, v), ids = torch.randn(3, 2, 2, 5, 4), torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])
    given = {"ab": torch.randn(2, 2, 5, 5), "q_segment_ids": ids, "kv_segment_ids": ids, "sm_scale": 0.3}
    options = {name: given[name] for name in extras}
    scores = (q @ k.mT + options.get("ab", 0)) * options.get("sm_scale", 1)
    if "q_segment_ids" in options:
        scores.masked_fill_((ids[:, :, None] != ids[:, None])[:, None], -torch.inf)
    if causal:
        scores += torch.full((5, 5), -torch.inf).triu(1)
    operands, options = xm.send_cpu_data_to_device([(q, k, v), options], "xla")
    assert_close(flash_attention(*operands, causal, **options).cpu(), scores.softmax(-1) @ v)


@pytest.mark.parametrize("product", [torch.matmul, torch.conv1d])
def test_matmul_precision(product):
    x, before = torch.arange(8.0).reshape(2, 2, 2), backends.get_mat_mul_precision()
    backends.set_mat_mul_precision("highest")
    try:
        assert backends.get_mat_mul_precision() == "highest"
        y = product(x.to("xla"), x.to("xla"))
        assert "HIGHEST" in stablehlo(y)
        assert_close(y.cpu(), product(x, x))
    finally:
        backends.set_mat_mul_precision(before)
    with pytest.raises(ValueError, match="got 'low'"):
        backends.set_mat_mul_precision("low")


def test_getenv_as(monkeypatch):
    assert xu.getenv_as("SOME_SETTING", int, 3) == 3
    monkeypatch.setenv("SOME_SETTING", "0")
    assert xu.getenv_as("SOME_SETTING", bool) is False
    monkeypatch.setenv("SOME_SETTING", "many")
    with pytest.raises(ValueError, match="SOME_SETTING: expected a value of type int, got 'many'"):
        xu.getenv_as("SOME_SETTING", int)


def test_rate_tracker(monkeypatch):
    clock = [0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    tracker, rates = xm.RateTracker(smooth_factor=0.25), []
    for clock[0], items in ((1, 4), (2, 8)):
        tracker.add(items)
        rates.append(tracker.rate())
    assert (rates, tracker.global_rate()) == ([4, 7], 6)


def test_pytorch_xlas_serialization_is_read(tmp_path):
    def convert(tensors):
        for number, tensor in enumerate(tensors):
            torch.save(tensor.cpu(), tmp_path / f"state.tensors/tensor_{number}.pt")
        return [serialization.TensorReference(number) for number in range(len(tensors))]

    (tmp_path / "state.tensors").mkdir()
    weight = torch.randn(3).to("xla")
    state = {"tied": [weight, weight], "on the host": torch.ones(1), "step": 3}
    arena = xm.ToXlaTensorArena(convert, lambda value: isinstance(value, torch.Tensor) and xm.is_xla_tensor(value))
    torch.save(arena.transform(state), tmp_path / "state")
    assert b"torch_xla.utils.serialization\nTensorReference" in (tmp_path / "state").read_bytes()
    assert_close(serialization.load(tmp_path / "state"), state, check_device=False)


def test_the_small_names_that_vendors_use():
    assert len(set(xu.get_free_tcp_ports(3))) == 3
    assert [batch.device.type for batch in pl.PerDeviceLoader(pl.ParallelLoader([torch.ones(1)], ["xla"]), "xla")] == [
        "xla"
    ]
    x = torch.ones(7, 1, 3).to("xla").requires_grad_()
    place_to_device(place_to_host(x * 2)).sum().backward()
    assert x.grad.sum().item() == 42
    assert xr.get_num_cached_compilation_graph() > 0
    xm.XLA_LIB.define("tripled(Tensor x) -> Tensor")
    xm.XLA_LIB.impl("tripled", lambda x: x * 3, "XLA")
    assert torch.ops.xla.tripled(x.detach()).sum().item() == 63
