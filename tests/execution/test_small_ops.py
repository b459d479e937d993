"""At a host read, the interpreter runs small integer ops, so that growing ids and masks compile nothing."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import compiles, times


@pytest.fixture(autouse=True)
def _clear():
    met.clear_all()


def test_a_loop_that_grows_its_ids_compiles_only_the_large_work():
    def decode(device):
        table = torch.randn(50, 50, generator=torch.Generator().manual_seed(0)).to(device)
        ids, mask = torch.tensor([[3]]).to(device), torch.ones(1, 1, dtype=torch.bool).to(device)
        while mask.sum() < 20:
            position = mask.long().cumsum(1)[:, -1]
            token = (table[ids[:, -1]] * position.float().cos()).argmax(-1, keepdim=True)
            ids, mask = torch.cat([ids, token], 1), F.pad(mask, (0, 1), value=True)
            assert (ids >= 0).all()
        return ids.tolist()

    assert decode("xla") == decode("cpu")
    assert compiles() == 1
    assert not met.executed_fallback_ops()


def test_views_writes_conversions_and_factories_give_eagers_values():
    def program(device):
        x = torch.arange(24, device=device).reshape(2, 3, 4).permute(2, 0, 1) * 3
        x[1:, :, 1] += torch.tensor([5, -7]).to(device)
        y = torch.empty(5, dtype=torch.int8, device=device).fill_(2)
        y[::2] = x[0, 1].to(torch.int8)
        return [x, y, x.sort(0, descending=True).indices, x // -4, x % 5, x.view(torch.uint64)[0].view(torch.int64)]

    assert [each.tolist() for each in program("xla")] == [each.tolist() for each in program("cpu")]
    assert met.counter_value("SmallOpsOnHost") > 10


def test_sync_large_tensors_composites_and_random_draws_are_compiled():
    small = torch.ones(2**17, dtype=torch.long).to("xla")
    assert (small + 1)[0].item() == 2
    assert times("ExecuteTime") == 0
    met.clear_all()
    synced = small + 2
    torch_xla.sync()
    torch.ones(2**17 + 1, dtype=torch.long).to("xla").neg().cpu()
    torch_xla.composite("acme.next")(lambda x: x + 1)(synced).cpu()
    torch.randint(5, (3,), device="xla").cpu()
    assert (times("ExecuteTime"), met.counter_value("SmallOpsOnHost")) == (4, None)


def test_errors_are_those_of_a_graph_and_no_division_traps():
    x = torch.tensor([4, -(2**63)]).to("xla")
    with pytest.raises(IndexError, match="aten::index"):
        x[torch.tensor([2]).to("xla")].cpu()
    with pytest.raises(RuntimeError, match="aten::floor_divide"):
        (x // (x * 0)).cpu()
    assert torch.div(x, -1, rounding_mode="trunc").tolist() == [-4, -(2**63)]
    assert (x % -1).tolist() == [0, 0]


@pytest.mark.cpu_platform("a Python kernel")
def test_host_reads_within_a_step_never_run_large_work_twice():
    calls = []
    x = torch.randn(8, 8).to("xla").requires_grad_()
    with torch_xla.register_kernel("composite.gelu", lambda x, **_: calls.append(1) or F.gelu(x)):
        hidden = F.gelu(x)
        best, loss = hidden.argmax(1), hidden.square().sum()
        del hidden
        assert (best + 1).min().item() > 0
        assert loss.item() > 0
        loss.backward()
    assert len(calls) == 1
