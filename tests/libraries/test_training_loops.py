"""The loops of accelerate and Lightning."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.slow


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
