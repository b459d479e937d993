"""Branches and loops, against Python's own on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan as torch_scan

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import assert_matches, assert_matches_eager, composite_names, gradients_of, op_lines, stablehlo
from torch_xla import stablehlo as export
from torch_xla.experimental.fori_loop import fori_loop
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers


def on_device(theirs, plain):
    """PyTorch's op on the device, and its plain definition on the CPU, where the op itself would start Dynamo."""
    return lambda *args: (
        theirs if any(getattr(t, "is_xla", 0) for t in torch.utils._pytree.tree_leaves(args)) else plain
    )(*args)


def plain_while(condition, step, carry):
    while condition(*carry):
        carry = step(*carry)
    return carry


cond = on_device(torch.cond, lambda flag, a, b, operands: (a if flag else b)(*operands))
while_loop = on_device(torch.while_loop, plain_while)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_has_gradients_for_operands_and_closed_over_tensors(tier, sign):
    def program(x, w, b):
        scaled = w * 2
        return cond(x.sum() > 0, lambda x: ((x @ scaled).tanh(), x.t() + b), lambda x: (x.sin() + b * w, b * x), (x,))

    assert_matches_eager(program, sign * torch.rand(3, 3), torch.randn(3, 3), torch.randn(3))


@pytest.mark.parametrize("limit", [0.0, 50.0])
def test_while_loop_has_gradients(tier, limit):
    def program(x, w):
        start = (torch.zeros((), dtype=torch.int64, device=x.device), x.t())
        count, y = while_loop(lambda i, y: y.sum() < limit, lambda i, y: (i + 1, y @ w + y.t()), start)
        return count, y + w

    assert_matches_eager(program, torch.rand(3, 3), torch.rand(3, 3))


@pytest.mark.parametrize("partition", [None, lambda: None], ids=["saving", "recomputing"])
def test_scan_has_gradients(tier, partition):
    def program(xs, ids, w, table):
        def step(carry, row):
            h = (F.linear(carry["h"], w) + row[0].t() + table[row[1]]).tanh()
            return {"h": h, "n": carry["n"] + 1}, (h.sum(0), None, h.argmax(), row[0])

        init = {"h": xs.new_zeros(2, 4), "n": ids.new_zeros(())}
        carry, (sums, nothing, best, rows) = scan(step, init, (xs, ids), partition)
        assert nothing is None
        return carry, sums, best, rows

    assert_matches_eager(program, torch.randn(5, 4, 2), torch.randint(7, (5, 2)), torch.randn(4, 4), torch.randn(7, 4))


def test_loops_and_branches_nest(tier):
    def program(xs, w):
        def outer(carry, rows):
            def inner(h, x):
                return cond(x.sum() > 0, lambda h: (h @ w + x).tanh(), lambda h: h * x, (h,)), h.exp()

            return scan(inner, carry, rows)

        return scan(outer, xs[0, 0], xs)

    assert_matches_eager(program, torch.randn(3, 4, 5), torch.randn(5, 5))


@pytest.mark.parametrize("reverse", [False, True])
def test_pytorchs_scan_is_one_loop_each_way(reverse):
    xs, w = torch.randn(2, 6, 3), torch.randn(3, 3, requires_grad=True)

    def step_with(w):
        return lambda h, x: ((h @ w + x).tanh(), h * 2)

    ours = w.detach().to("xla").requires_grad_()
    h, ys = torch_scan(step_with(ours), torch.ones(2, 3, device="xla"), xs.to("xla"), dim=1, reverse=reverse)
    (h.sum() + ys.sum()).backward()
    assert len(op_lines(stablehlo(h, ours.grad), "while")) == 2
    expected_h, expected_ys = scan(step_with(w), torch.ones(2, 3), xs.transpose(0, 1).flip([0] * reverse))
    (expected_h.sum() + expected_ys.sum()).backward()
    assert_matches([h, ys.sum(), ours.grad], [expected_h, expected_ys.sum(), w.grad])


def test_nothing_is_read_on_the_host():
    x = torch.ones(3, device="xla")
    met.clear_all()
    y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
    (z,) = torch.while_loop(lambda z: z.sum() < 100, lambda z: (z * 2,), (y,))
    text = stablehlo(z)
    assert [len(op_lines(text, op)) for op in ("if|case", "while")] == [1, 1]
    assert not met.metric_data("ExecuteTime")
    assert z.tolist() == [64] * 3


def test_dropout_differs_between_iterations_and_agrees_with_its_gradient(policy):
    masks = []
    for tier, partition in [("always", None), ("always", lambda: None), ("never", None)]:
        policy(tier)
        torch.manual_seed(1)
        xs = torch.ones(4, 256, device="xla", requires_grad=True)
        _, ys = scan(lambda carry, x: (carry, F.dropout(x)), (), xs, partition)
        ys.sum().backward()
        assert torch.equal(ys, xs.grad)
        masks.append(ys.detach().cpu())
    assert len(masks[0].unique(dim=0)) == 4
    assert all(torch.equal(masks[0], each) for each in masks)


def test_a_bad_index_raises_only_where_it_runs(tier):
    table, ids = torch.arange(4.0, device="xla"), torch.tensor([[1], [9], [2]], device="xla")
    assert torch.cond(table.sum() < 0, lambda i: table[i], lambda i: i * 1.0, (ids[1],)).tolist() == [9]
    with pytest.raises(IndexError, match="9"):
        scan(lambda total, i: (total + table[i], None), table[:1], ids)[0].cpu()
    with pytest.raises(IndexError, match="4"):
        torch.while_loop(lambda i: table[i].sum() >= 0, lambda i: (i + 1,), (ids[0],))[0].cpu()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out, self.stats = (
            nn.LayerNorm(8),
            nn.Linear(8, 24),
            nn.Linear(8, 8),
            nn.BatchNorm1d(5),
        )
        self.unused = nn.Parameter(torch.ones(1))

    def forward(self, x):
        attended = F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1), is_causal=True)
        return self.stats(x + self.out(F.gelu(attended[:, 0])))


def test_scan_layers_trains_as_the_layers_in_turn(tier):
    reference, x = nn.Sequential(*(Block() for _ in range(3))), torch.randn(2, 5, 8)
    model = copy.deepcopy(reference).to("xla")
    actual, expected = scan_layers(model, x.to("xla")), reference(x)
    for each in (actual, expected):
        each.sin().sum().backward()
    names = composite_names(stablehlo(model[0].qkv.weight.grad))
    assert names.count("composite.gelu") == names.count("composite.scaled_dot_product_attention_backward") == 1
    assert model[1].unused.grad is None
    found = [[g for g in gradients_of(each) if g is not None] + list(each.buffers()) for each in (model, reference)]
    assert_matches([actual, *found[0]], [expected, *found[1]], rtol=1e-3, atol=1e-4)


def test_scan_layers_follows_autocast():
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).to("xla"), torch.randn(3, 4, device="xla")
    with torch.autocast("xla"):
        actual, expected = scan_layers(model, x), model(x)
    assert actual.dtype == torch.bfloat16
    assert len(op_lines(stablehlo(actual), "while")) == 1
    found = [[y, *torch.autograd.grad(y.sum(), list(model.parameters()))] for y in (actual, expected)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("bound", [int, lambda n: torch.tensor(n, device="xla")], ids=["numbers", "tensors"])
@pytest.mark.parametrize("upper", [0, 2, 5])
def test_fori_loop(bound, upper):
    x = torch.tensor([2.0], device="xla", requires_grad=True)
    left, y = fori_loop(bound(2), bound(upper), lambda y: y * x, x)
    y.backward()
    power = max(upper - 2, 0) + 1
    assert (left.item(), y.item(), x.grad.item()) == (0, 2**power, power * 2 ** (power - 1))


class Branching(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.cos() + 1, lambda x: x.sin() + 2, (x,))
        return torch.while_loop(lambda y: y.sum() < 40, lambda y: (y * 2,), (y,))[0]


@pytest.mark.parametrize("way", ["export", "torch.compile", "replay"])
def test_control_flow_survives(way):
    function = {
        "export": lambda: export.exported_program_to_stablehlo(torch.export.export(Branching(), (torch.ones(3),))),
        "torch.compile": lambda: torch.compile(Branching(), fullgraph=True),
        "replay": lambda: torch_xla.compile(Branching(), replay=True),
    }[way]()
    for x in (torch.ones(3), -torch.ones(3), torch.rand(3), -torch.rand(3)):
        start = x.cos() + 1 if x.sum() > 0 else x.sin() + 2
        assert_matches(function(x.to("xla")), plain_while(lambda y: y.sum() < 40, lambda y: (y * 2,), (start,))[0])


@pytest.mark.parametrize(
    ("program", "error", "text"),
    [
        (
            lambda x: scan(lambda c, r: (c.sum(), r), x[0], x),
            ValueError,
            r"keeps its carry's types, \['float32\[2\]'\]",
        ),
        (lambda x: scan(lambda c, r: ((c, c), r), x[0], x), ValueError, "carries of one structure"),
        (lambda x: scan(lambda c, r: (c, r), x, (x, x[0])), ValueError, "xs of one length"),
        (lambda x: scan(lambda c, r: (c * r.sum().item(), r), x, x), RuntimeError, "reads a tensor's value"),
        (lambda x: scan(lambda c, r: (c, x.add_(1)), x, x), RuntimeError, "writes"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.sum, (x,)), ValueError, "results of the same types"),
        (lambda x: torch.while_loop(lambda x: x > 0, lambda x: (x,), (x,)), ValueError, "a boolean scalar"),
    ],
)
def test_a_body_that_cannot_be_one_raises(program, error, text):
    with pytest.raises(error, match=text):
        program(torch.ones(3, 2, device="xla"))
