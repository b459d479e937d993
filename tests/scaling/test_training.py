"""However a small Llama's training is spread, it ends with the weights that eager PyTorch reaches in one process."""

import pytest
import torch
from torch.testing import assert_close

from tests.scaling import llama
from tests.scaling.jobs import python, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("collectives between processes, or a count of devices")]


@pytest.fixture(scope="module")
def expected():
    model = llama.small_llama()
    optimizer = llama.optimizer_for(model)
    for tokens in llama.batches():
        llama.step(model, optimizer, tokens)
    return model.state_dict()


def assert_same_weights(actual, expected):
    assert_close(actual, expected, rtol=0, atol=2e-5)  # They have moved by up to 0.07.


@pytest.mark.parametrize(
    ("way", "launcher", "devices"),
    [("one", python, 1), ("mesh", python, 4), ("fsdp", python, 4), ("ddp", torchrun, 1), ("mesh", torchrun, 2)],
)
def test_the_weights_are_eagers(way, launcher, devices, expected, tmp_path):
    launcher(llama.__file__, way, tmp_path, PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices))
    assert_same_weights(torch.load(tmp_path / "weights.pt"), expected)


@pytest.mark.parametrize(("way", "devices", "victim"), [("ddp", 1, 0), ("mesh", 2, 1)])
def test_torchrun_resumes_after_a_rank_is_killed_mid_step(way, devices, victim, expected, tmp_path):
    arguments = "--max-restarts=1", llama.__file__, way, tmp_path, victim
    output = torchrun(*arguments, PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices))
    assert "resumed after step 3" in output
    assert_same_weights(torch.load(tmp_path / "weights.pt"), expected)
