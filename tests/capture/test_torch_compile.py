"""`torch.compile(backend="openxla")` gives what lazy mode gives, and records a graph as one node."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import compiles, composite_names, hlo, run_python, stablehlo, times, to_cpu
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    met.clear_all()


def openxla(function, **options):
    return torch.compile(function, backend="openxla", **options)


def op_by_op():
    return met.counter_value("DynamoGraphsRunOpByOp") or 0


class Network(nn.Module):
    """It has buffers that it writes, and draws random numbers in three ways."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(5), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(F.gelu(self.first(x)))
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3 if self.training else 0)
        return self.last(F.dropout(x, 0.2, self.training) + 0.1 * torch.rand_like(x))


def train(model, forward, autocast=False, steps=4):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("xla", enabled=autocast):
            losses.append(forward(torch.randn(4, 5, 6).to("xla")).square().mean())
        losses[-1].backward()
        optimizer.step()
        torch_xla.sync()
    return to_cpu((losses, model.state_dict()))


@pytest.mark.parametrize("autocast", [False, True])
def test_training_gives_lazy_modes_losses_weights_and_buffers(autocast):
    model = Network().to("xla")
    twin = copy.deepcopy(model)
    torch.testing.assert_close(train(twin, openxla(twin, fullgraph=True), autocast), train(model, model, autocast))
    assert op_by_op() == 0
    before = compiles()
    train(twin, openxla(twin, fullgraph=True), autocast)
    assert compiles() == before


def test_a_warm_call_is_one_node_forward_and_one_backward():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10))).to("xla")
    compiled, x = openxla(model), torch.randn(2, 4).to("xla")
    compiled(x).sum().backward()
    model.zero_grad()
    compiled(x).sum().backward()
    text = torch_xla._XLAC._get_xla_tensors_text([model[0].weight.grad])
    assert "linear" not in text
    assert text.count("a compiled function") == 2


def test_inference_matches_the_cpu_for_each_shape_and_in_each_mode():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))
    compiled = openxla(copy.deepcopy(model).to("xla"))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        for rows in (2, 3, 5, 3):
            x = torch.randn(rows, 4)
            with mode():
                actual, expected = compiled(x.to("xla")), model(x)
            assert actual.requires_grad == expected.requires_grad
            torch.testing.assert_close(actual.cpu(), expected)
    assert op_by_op() == 0


def test_a_loop_that_never_syncs_runs_one_graph_many_times():
    compiled = openxla(lambda x: x.sin() * 2)
    inputs = [torch.randn(3) for _ in range(20)]
    outputs = [compiled(x.to("xla")) for x in inputs]
    torch.testing.assert_close(to_cpu(outputs), [x.sin() * 2 for x in inputs])
    assert compiles() == 1


def test_autocast_keeps_cross_entropy_in_float32_and_linear_in_bfloat16():
    layer = nn.Linear(8, 5).to("xla")
    compiled = openxla(lambda x, target: F.cross_entropy(layer(x), target))
    x, target = torch.randn(4, 8).to("xla"), torch.randint(5, (4,)).to("xla")
    with torch.autocast("xla"):
        lines = hlo(compiled(x, target)).splitlines()
    assert {line.split("= ")[1][:4] for line in lines if " dot(" in line} == {"bf16"}
    assert {line.split("= ")[1][:4] for line in lines if " exponential(" in line} == {"f32["}
    assert "bf16" not in hlo(compiled(x, target))


@torch_xla.composite("acme.scaled")
def scaled(x, y, factor=1.0):
    return torch.tanh(x) * y * factor


@torch_xla.composite("acme.own", backward=lambda grad, x: grad * 7)
def with_own_backward(x):
    return x * 2


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(4)), 0.5

    def forward(self, x):
        return x * self.weight + self.eps


def built(x):
    builder = StableHLOCompositeBuilder("acme.built", {"kind": "plain"})
    return builder.mark_outputs(builder.mark_inputs(x).exp() + 1)


@pytest.mark.parametrize("name", ["acme.scaled", "acme.marked", "acme.built", "acme.own", "composite.gelu"])
def test_composites_stay_whole_forward_and_backward(name):
    module = torch_xla.mark_composites(Marked().to("xla"), {Marked: "acme.marked"})
    inner = {
        "acme.scaled": lambda x: scaled(x, x + 1, factor=3.0),
        "acme.marked": module,
        "acme.built": built,
        "acme.own": with_own_backward,
        "composite.gelu": F.gelu,
    }[name]

    def function(x):
        return inner(inner(x.sin())).cos()

    x = torch.randn(2, 4).to("xla").requires_grad_()
    results = []
    for each in (function, openxla(function, fullgraph=name != "acme.own")):
        y = each(x)
        (grad,) = torch.autograd.grad(y.sum(), x)
        names = composite_names(stablehlo(y, grad))
        assert (names.count(name), names.count(f"{name}_backward")) == (2, 2)
        results.append(to_cpu((y, grad)))
    torch.testing.assert_close(*results)
    assert op_by_op() == 0


@pytest.mark.cpu_platform("a Python kernel")
def test_a_host_read_between_forward_and_backward_runs_the_forward_once():
    calls = []
    compiled = openxla(lambda x: F.gelu(x).square().sum())
    x = torch.randn(5).to("xla").requires_grad_()
    with torch_xla.register_kernel("composite.gelu", lambda x, **_: calls.append(1) or F.gelu(x)):
        loss = compiled(x)
        loss.item()
        loss.backward()
    assert (len(calls), times("ExecuteTime")) == (1, 2)


def views_of_the_input(x, y):
    return x.t(), x[0], y + 1


def writes_an_input(x, y):
    x.mul_(2)
    return x + y


def writes_through_a_view(x, y):
    x[0].add_(y[1])
    return y * 2


def reads_values(x, y):
    return x[x > 0].sum() + y.sum().item()


def uses_strides(x, y):
    return x.as_strided((2,), (1,)) + 1


def changes_the_grad_mode(x, y):
    with torch.no_grad():
        x = x + 1
        torch._dynamo.graph_break()
        return x * y


@pytest.mark.parametrize("shared", [False, True], ids=["apart", "overlapping"])
@pytest.mark.parametrize(
    "function",
    [views_of_the_input, writes_an_input, writes_through_a_view, reads_values, uses_strides, changes_the_grad_mode],
)
@pytest.mark.filterwarnings("ignore::torch_xla.FallbackWarning")
def test_aliases_writes_and_graph_breaks_behave_as_in_eager(function, shared):
    def run(each, device):
        base = torch.arange(-6.0, 6).reshape(4, 3).to(device)
        x, y = base[1:3], base[1:3] if shared else torch.ones(2, 3, device=device)
        outputs = [each(x, y), each(x, y)]
        base.add_(10)
        return to_cpu((outputs, base))

    torch.testing.assert_close(run(openxla(function), "xla"), run(function, "cpu"))
    assert torch.is_grad_enabled()


def test_checkpointing_recomputes_with_the_same_dropout_mask():
    compiled = openxla(lambda x: checkpoint(lambda a: F.dropout(a * 1, 0.5), x, use_reentrant=False), fullgraph=True)
    for _ in range(2):
        x = torch.ones(100).to("xla").requires_grad_()
        y = compiled(x)
        y.sum().backward()
        assert torch.equal(x.grad, y.detach())


def test_gradients_with_unused_outputs_and_a_second_backward():
    def function(x, unused):
        y = x.sin().exp()
        return y.sum(), y * 2, x.argmax(), unused.detach() + 1

    def run(each, device):
        x, unused = (torch.linspace(0, 1, 5).to(device).requires_grad_() for _ in range(2))
        loss, *others = each(x, unused)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        assert unused.grad is None
        return to_cpu((x.grad, others, [each.requires_grad for each in others]))

    torch.testing.assert_close(run(openxla(function), "xla"), run(function, "cpu"))
    assert op_by_op() == 0


def test_hooks_on_saved_tensors_see_what_a_compiled_function_saves():
    compiled, x, seen = openxla(lambda x: x.sin().exp()), torch.randn(3).to("xla").requires_grad_(), []
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: seen.append(each) or each, lambda each: each):
        y = compiled(x)
    y.sum().backward()
    assert len(seen) == 2
    torch.testing.assert_close(x.grad, x.cos() * y)


def test_a_whole_step_with_its_optimizer_and_sync_compiles():
    def run(device, wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 2).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            torch_xla.sync()

        step = wrap(step)
        for _ in range(4):
            step(torch.randn(4, 3).to(device))
        return to_cpu(model.state_dict())

    torch.testing.assert_close(run("xla", openxla), run("cpu", lambda step: step))


def test_errors_name_the_op():
    compiled = openxla(lambda table, index: table[index] * 2)
    table = torch.randn(3, 2).to("xla")
    compiled(table, torch.tensor([1]).to("xla")).cpu()
    with pytest.raises(IndexError, match="aten::index"):
        compiled(table, torch.tensor([9]).to("xla")).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import torch", "import torch._dynamo.backends.torchxla, torch_xla"])
def test_the_backend_is_ours_whatever_is_imported_first(first):
    source = f"""
        {first}
        y = torch.compile(torch.nn.Linear(2, 2).to("xla"), backend="openxla")(torch.ones(3, 4, 2, device="xla"))
        import torch_xla.core.xla_model as xm
        print(xm.get_stablehlo([y]))
    """
    assert (
        "reshape"
        not in run_python(source, TORCH_DEVICE_BACKEND_AUTOLOAD="1" if first == "import torch" else "0").stdout
    )
