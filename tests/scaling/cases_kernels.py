"""The patched Linear, autocast, composites and kernels, on four devices."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_xla
import torch_xla.distributed.spmd as xs
from tests.helpers import composite_names, stablehlo
from tests.scaling.sharded import collectives, largest_collective, sharded, spec

_ = None
XY = ("x", "y")


def kernels_in(report):
    return {use.name.removeprefix("composite.") for use in report if use.kernel}


def forward_and_backward(function, inputs):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.float().square().sum(), [x for x in inputs if x.requires_grad])]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kernels", [False, True])
def test_the_patched_linear_gathers_no_activation(kernels, autocast):
    def layers(x, w1, b1, w2):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            return xs.XLAPatchedLinear.apply(xs.XLAPatchedLinear.apply(x, w1, b1).tanh(), w2)

    x, *weights = (torch.randn(*shape).mul(0.3).requires_grad_() for shape in [(4, 64, 16), (32, 16), (32,), (16, 32)])
    on_device = [sharded(x, "x", "y", _).requires_grad_(), *(w.detach().to("xla").requires_grad_() for w in weights)]
    with torch_xla.builtin_kernels(kernels):
        results = forward_and_backward(layers, on_device)
        step = xs.debugging.compile_pending()
    assert set(step.collective_bytes) == {"all-reduce"}
    assert largest_collective(step.hlo) == 32 * 16  # A weight's gradient.
    assert ("lazuli_host_call" in step.hlo) == kernels
    assert spec(results[0]) == spec(results[1]) == spec(on_device[0])
    tolerance = {"rtol": 0.03, "atol": 0.3} if autocast else {"rtol": 1e-4, "atol": 1e-4}
    assert_close(results, forward_and_backward(layers, [x, *weights]), check_device=False, **tolerance)


def test_a_flattening_linear_would_move_activations():
    x, w = sharded(torch.randn(4, 64, 16), "x", "y", _), torch.randn(32, 16).to("xla")
    y = (x.reshape(-1, 16) @ w.t()).view(4, 64, 32)
    assert collectives()
    assert y.shape == (4, 64, 32)


def attention(**options):
    return lambda q, k, v, mask=None: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def cross_entropy(reduction):
    return lambda logits, target: F.cross_entropy(logits, target, reduction=reduction)


ROWS, QUERY, KEY = (4, 8, 512), (4, 4, 16, 16), (4, 2, 16, 16)

# The function; each operand's shape, or with a range its indices', and spec; and the kernel that must run, if any.
CASES = {
    "linear by rows": (F.linear, [(ROWS, (XY, _, _)), ((64, 512), (_, _)), ((64,), (_,))], "linear"),
    "linear by outputs": (F.linear, [(ROWS, ("x", _, _)), ((64, 512), ("y", _)), ((64,), ("y",))], "linear"),
    "linear by inputs": (F.linear, [(ROWS, ("x", _, "y")), ((64, 512), (_, "y"))], "linear"),
    "linear by inputs with a bias": (F.linear, [(ROWS, (_, _, XY)), ((64, 512), (_, XY)), ((64,), (_,))], None),
    "linear as in fsdp": (F.linear, [((16, 64, 32), (XY, _, _)), ((32, 32), (XY, _))], "linear"),
    "linear of uneven rows": (F.linear, [((7, 8, 512), (XY, _, _)), ((64, 512), (_, _))], None),
    "mm": (torch.mm, [((64, 64), ("x", "y")), ((64, 64), ("y", _))], "mm"),
    "addmm": (torch.addmm, [((64,), ("y",)), ((64, 64), ("x", _)), ((64, 64), (_, "y"))], "addmm"),
    "bmm": (torch.bmm, [((4, 32, 64), ("x", _, "y")), ((4, 64, 32), ("x", "y", _))], "bmm"),
    "matmul": (torch.matmul, [((4, 4, 32, 32), ("x", "y", _, _)), ((4, 32, 32), ("y", _, _))], "einsum"),
    "attention by heads": (
        attention(is_causal=True),
        [(QUERY, ("x", "y", _, _)), (KEY, ("x", "y", _, _)), (KEY, ("x", "y", _, _))],
        "scaled_dot_product_attention",
    ),
    "attention by queries": (
        attention(),
        [(QUERY, ("x", _, "y", _)), (KEY, ("x", _, _, _)), (KEY, ("x", _, _, _)), ((1, 4, 16, 16), (_, _, "y", _))],
        "scaled_dot_product_attention",
    ),
    "causal attention by queries": (
        attention(is_causal=True),
        [(QUERY, (_, _, XY, _)), (KEY, (_, _, _, _)), (KEY, (_, _, _, _))],
        None,
    ),
    "softmax by rows": (lambda x: x.softmax(-1), [(ROWS, ("x", "y", _))], "softmax"),
    "softmax by columns": (lambda x: x.log_softmax(-1), [(ROWS, (_, _, XY))], None),
    "layer norm": (layer_norm, [((8, 4, 512), (XY, _, _)), ((4, 512), (_, _)), ((4, 512), (_, _))], "layer_norm"),
    "rms norm": (lambda x, w: F.rms_norm(x, (512,), w), [(ROWS, ("x", "y", _)), ((512,), (_,))], "rms_norm"),
    "summed loss": (cross_entropy("sum"), [((64, 512), (XY, _)), (range(64), (XY,))], "cross_entropy_loss"),
    "each loss": (cross_entropy("none"), [((64, 512), (XY, _)), (range(64), (XY,))], "cross_entropy_loss"),
    "mean loss": (cross_entropy("mean"), [((64, 512), (XY, _)), (range(64), (XY,))], None),
    "embedding": (F.embedding, [(range(64), ("x",)), ((64, 512), (_, "y"))], "embedding_dense_backward"),
    "convolution": (
        F.conv2d,
        [((4, 3, 8, 8), (XY, _, _, _)), ((4, 3, 3, 3), (_, _, _, _)), ((4,), (_,))],
        "convolution",
    ),
    "max pool": (lambda x: F.max_pool2d(x, 2), [((4, 4, 8, 8), ("x", "y", _, _))], "max_pool2d_with_indices"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_runs_per_shard_or_not_at_all_and_gathers_nothing_more(name):
    function, operands, kernel = CASES[name]
    inputs = [
        torch.randperm(len(shape)) if isinstance(shape, range) else torch.randn(shape).mul(0.2).requires_grad_()
        for shape, _ in operands
    ]
    gathered = {}
    for kernels in (False, True):
        on_device = [
            sharded(x, *at).requires_grad_(x.requires_grad) for x, (_, at) in zip(inputs, operands, strict=True)
        ]
        with torch_xla.builtin_kernels(kernels), torch_xla.composite_report() as report:
            results = forward_and_backward(function, on_device)
            gathered[kernels] = collectives().get("all-gather", 0)
        assert_close(results, forward_and_backward(function, inputs), check_device=False, rtol=1e-4, atol=1e-4)
    assert kernel in kernels_in(report) if kernel else not kernels_in(report)
    assert gathered[True] <= gathered[False]


def test_attention_drops_the_same_scores_in_both_passes():
    q, k, v = (sharded(torch.randn(QUERY), "x", "y", _, _).requires_grad_() for _index in range(3))
    output = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    output.sum().backward()
    assert_close((v.grad * v).sum().cpu(), output.sum().cpu(), rtol=1e-4, atol=1e-4)  # The output is linear in v.


@torch_xla.composite("sharded.scale")
def scale(x, weight):
    return F.gelu(x) * weight


@pytest.mark.parametrize(
    ("split", "at", "seen"),
    [
        ("..._, _ -> ..._", ("x", "y", _), {(2, 3, 8)}),
        (lambda x, weight: "...d, d -> ...d", ("x", _, "y"), {(2, 6, 4)}),
        ("..._, _ -> ..._", (_, _, "y"), set()),
        (None, ("x", _, _), set()),
        (None, (_, _, _), {(4, 6, 8)}),
    ],
)
def test_a_users_kernel_sees_shards_where_it_says_that_it_can(split, at, seen):
    shapes = set()

    def kernel(x, weight):
        shapes.add(tuple(x.shape))
        return F.gelu(x) * weight

    x, weight = torch.randn(4, 6, 8), torch.randn(8)
    with torch_xla.register_kernel("sharded.scale", kernel, split=split):
        result = scale(sharded(x, *at), weight.to("xla"))
        assert composite_names(stablehlo(result))[0] == "sharded.scale"
        assert collectives() == {}
    assert shapes == seen
    assert_close(result.cpu(), F.gelu(x) * weight)


def test_a_backward_kernels_partial_gradients_are_summed_and_verified():
    def backward(grad, x, weight):
        assert x.shape == (1, 6, 8)
        return torch.ops.aten.gelu_backward(grad * weight, x), (grad * F.gelu(x)).sum((0, 1))

    inputs = [torch.randn(4, 6, 8, requires_grad=True), torch.randn(8, requires_grad=True)]
    on_device = [sharded(inputs[0], XY, _, _).requires_grad_(), sharded(inputs[1], _).requires_grad_()]
    rule = "..._, ..._, _ -> ..._, _"
    with (
        torch_xla.register_kernel("sharded.scale_backward", backward, split=rule),
        torch_xla.verify_kernels(),
        torch_xla.composite_report() as report,
    ):
        results = forward_and_backward(scale, on_device)
    assert "sharded.scale_backward" in kernels_in(report)
    assert_close(results, forward_and_backward(scale, inputs), check_device=False)


def test_kernels_inside_a_composite_run_per_shard():
    block = torch_xla.composite("sharded.block")(lambda x, w: F.linear(F.linear(x, w).relu(), w))
    inputs = [torch.randn(4, 32, 32, requires_grad=True), torch.randn(32, 32).mul(0.1).requires_grad_()]
    on_device = [sharded(inputs[0], "x", "y", _).requires_grad_(), sharded(inputs[1], _, _).requires_grad_()]
    with torch_xla.composite_report() as report:
        results = forward_and_backward(block, on_device)
        assert set(collectives()) == {"all-reduce"}
    assert {"linear", "linear_backward"} <= kernels_in(report)
    assert_close(results, forward_and_backward(block, inputs), check_device=False, rtol=1e-4, atol=1e-4)


def test_a_bad_split_is_refused():
    with pytest.raises(ValueError, match="expected an equation"):
        torch_xla.register_kernel("sharded.scale", print, split="a.b")
    with torch_xla.register_kernel("sharded.scale", print, split="a->a"), pytest.raises(ValueError, match="2 operands"):
        scale(sharded(torch.ones(4), "x"), torch.ones(4).to("xla")).cpu()
