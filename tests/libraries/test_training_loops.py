"""The loops of accelerate and Lightning."""

import copy
import textwrap

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import run_python

pytestmark = pytest.mark.slow
ONCE = pytest.mark.parametrize("tier", ["always"], indirect=True)


def problem():
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.GELU(), torch.nn.Linear(16, 3))
    return model, DataLoader(TensorDataset(torch.randn(32, 6), torch.randint(3, (32,))), batch_size=8)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trained_on_cpu(model, loader, autocast=False, max_norm=torch.inf):
    model = copy.deepcopy(model)
    optimizer = optimizer_for(model)
    for inputs, labels in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            logits = model(inputs)
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model.state_dict()


@pytest.fixture
def accelerate():
    import accelerate

    # Its settings belong to the process, and can be chosen only once.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_with_bfloat16(accelerate, tmp_path):
    model, loader = problem()
    expected = trained_on_cpu(model, loader, autocast=True, max_norm=0.2)
    dtypes = set()
    model[0].register_forward_hook(lambda module, inputs, output: dtypes.add((output.device.type, output.dtype)))
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model, optimizer, loader = accelerator.prepare(model, optimizer_for(model), loader)
    for inputs, labels in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        accelerator.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        assert accelerator.gather_for_metrics(labels).shape == (8,)
    assert dtypes == {("xla", torch.bfloat16)}
    accelerator.save_state(tmp_path)
    torch.nn.init.zeros_(model[0].weight)
    accelerator.load_state(tmp_path)
    # The weights move by up to 0.1, in steps that are right to bfloat16's 2**-8.
    assert_close(model.state_dict(), expected, rtol=0, atol=5e-4, check_device=False)


@pytest.mark.parametrize(("cpu", "device"), [(True, "cpu"), (False, "xla")])
def test_accelerate_prints_gathers_and_obeys_cpu(accelerate, cpu, device, capsys):
    accelerator = accelerate.Accelerator(cpu=cpu)
    accelerator.print(accelerator.prepare(torch.nn.Linear(2, 2)).weight.device.type)
    assert capsys.readouterr().out == f"{device}\n"
    assert accelerate.utils.gather_object([{"a": 1}]) == [{"a": 1}]


@ONCE
def test_accelerate_autocasts_on_every_platform(plugin):
    source = """
        import accelerate, os, torch
        for mode in ("bf16", "fp16"):
            accelerate.state.AcceleratorState._reset_state(True)
            accelerator = accelerate.Accelerator(mixed_precision=mode)
            layer = torch.nn.Linear(2, 2).to(accelerator.device)
            layer.register_forward_hook(lambda _, __, y: print(y.dtype))
            model, optimizer = accelerator.prepare(torch.nn.Sequential(layer), torch.optim.SGD(layer.parameters(), 0.1))
            accelerator.backward(model(torch.ones(1, 2).to(accelerator.device)).sum() / 8)
            before = layer.bias.clone()
            optimizer.step()
            torch.testing.assert_close((before - layer.bias).cpu(), torch.full((2,), 0.1 / 8))
        assert "XLA_USE_BF16" not in os.environ
    """
    for platform in ("CUDA", "TPU"):
        printed = run_python(source, PJRT_DEVICE=platform, PJRT_LIBRARY_PATH=str(plugin)).stdout
        assert printed.split() == ["torch.bfloat16", "torch.float16"]


@ONCE
@pytest.mark.cpu_platform("collectives between processes")
def test_accelerate_starts_ranks_alike_and_gathers_their_objects(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
            import accelerate, torch, torch_xla

            def main(rank):
                accelerator, layer = accelerate.Accelerator(), torch.nn.Linear(1, 1)
                torch.nn.init.constant_(layer.weight, rank + 5)
                accelerator.print(accelerate.utils.gather_object([(rank, accelerator.prepare(layer).weight.item())]))

            if __name__ == "__main__":
                torch_xla.launch(main)
        """)
    )
    source = f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}], check=True)"
    assert "[(0, 5.0), (1, 5.0)]\n" in run_python(source, CPU_NUM_DEVICES="2").stdout


@pytest.mark.parametrize(("precision", "weights"), [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.float32)])
def test_lightning_computes_in_low_precision(precision, weights, tmp_path, capsys):
    import lightning

    seen = set()

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = problem()[0]
            self.model.register_forward_hook(lambda m, _, y: seen.add((y.device.type, y.dtype, m[0].weight.dtype)))

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer_for(self)

    lightning.Trainer(precision=precision, max_epochs=1, default_root_dir=tmp_path).fit(Classifier(), problem()[1])
    fabric = lightning.Fabric(precision=precision)
    fabric.setup(Classifier().model)(torch.ones(1, 6, device=fabric.device))
    assert seen == {("xla", torch.bfloat16, weights)}
    assert "4/4" in capsys.readouterr().out


@pytest.mark.parametrize(("accelerator", "device"), [("tpu", "xla"), ("cpu", "cpu")])
def test_lightning(accelerator, device, tmp_path):
    import lightning

    devices = set()

    class Classifier(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            devices.add(batch[0].device.type)
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("validation_loss", self.training_step(batch))

        def configure_optimizers(self):
            return optimizer_for(self)

    model, loader = problem()
    expected = trained_on_cpu(model, loader)
    trainer = lightning.Trainer(accelerator=accelerator, max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(Classifier(model), loader, loader)
    assert devices == {device}
    restored = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, model=problem()[0]).cpu()
    assert_close(restored.model.state_dict(), expected)
    loss = restored.training_step(loader.dataset.tensors)
    assert_close(trainer.callback_metrics["validation_loss"], loss, check_device=False)
