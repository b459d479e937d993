"""The host goes on while a graph runs, and waits only for what it needs."""

import threading

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import assert_same_as_cpu, run_python


@pytest.mark.cpu_platform("a Python kernel")
def test_reads_that_do_not_depend_on_the_running_graph_do_not_wait_for_it():
    released, waits = threading.Event(), []

    def held(x):
        waits.append(released.wait(30))
        return x

    x = torch.ones(256, 256).to("xla")
    last_loss, mask = x.sum(), torch.ones(8, 1024, dtype=torch.int64).to("xla")
    torch_xla.sync()
    with torch_xla.register_kernel("composite.silu", held):
        y = F.silu(x @ x @ x) * mask[0, 0]
        torch_xla.sync()
        assert last_loss.item() == 256 * 256
        assert mask.bool().all()
        assert (torch.arange(1024, device="xla").expand(8, -1).diff() == 1).all()
        del mask
        released.set()
        assert y[0, 0].item() == 256 * 256
    assert waits == [True]


@pytest.mark.parametrize("checked", [False, True])
def test_a_loop_that_syncs_and_reads_nothing_keeps_its_weights(checked):
    """Each run is donated the results of the one before, which may still be in the queue."""

    def program(device):
        model, x, target = torch.nn.Linear(8, 8).to(device), torch.randn(4, 8).to(device), torch.arange(4).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(8):
            (F.cross_entropy(model(x), target) if checked else model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        return model.state_dict()

    assert_same_as_cpu(program)


def test_an_unrelated_read_leaves_a_failure_for_the_next_launch():
    x = torch.ones(2).to("xla")
    bad = x[torch.tensor([5]).to("xla")]
    torch_xla.sync()
    assert x.tolist() == [1, 1]
    with pytest.raises(IndexError, match="index 5"):
        torch_xla.sync(wait=True)
    with pytest.raises(RuntimeError, match="lost"):
        bad.cpu()


def test_on_an_accelerator_a_failure_reaches_the_run_behind_it(plugin):
    source = """
        import pytest, torch, torch_xla
        x, spared = torch.ones(2).to("xla"), torch.zeros(2).to("xla")
        spared += 1
        first = x[torch.tensor([5]).to("xla")]
        spared += 1
        torch_xla.sync()
        second = x[first.long() + 7]  # Its own failure only follows from the first.
        spared += 1
        del first
        torch_xla.sync()
        with pytest.raises(IndexError, match="index 5"):
            second.cpu()
        assert spared.tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="lost"):
            second.cpu()
        torch_xla.sync(wait=True)
    """
    run_python(source, PJRT_DEVICE="ACME", PJRT_LIBRARY_PATH=str(plugin))
