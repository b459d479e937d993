"""The arithmetic lowerings at what OpInfo's samples miss: NaN, infinities, signed zeros, overflow and emptiness."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_xla
from tests.helpers import assert_program_matches
from torch_xla.debug import metrics

INF, NAN = math.inf, math.nan
EDGES = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 2.5, -3, 0.1, 7, 1e-20, 50, -50, 1e15, -1e15, INF, -INF, NAN])


def on_device(function, *args):
    results = function(*tree_map_only(torch.Tensor, lambda x: x.to("xla"), args))
    torch_xla.sync()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def assert_like_eager(function, *args, signed_zeros=False, **tolerances):
    metrics.clear_all()
    actual, expected = on_device(function, *args), function(*tree_map_only(torch.Tensor, torch.clone, args))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert not metrics.executed_fallback_ops()
    if signed_zeros:
        for ours, eagers in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert torch.equal(ours[eagers == 0].signbit(), eagers[eagers == 0].signbit())


def each(names, module=torch):
    """A function that calls all the named ones, so that they share a compile."""
    return lambda *args: {name: getattr(module, name)(*args) for name in names.split()}


def with_gradients(function):
    def run(*args):
        inputs = [x.requires_grad_() for x in args if x.is_floating_point()]
        output = function(*args)
        weights = torch.linspace(0.5, 1.5, output.numel()).reshape(output.shape).to(output)
        return output.detach(), torch.autograd.grad(output, inputs, weights, allow_unused=True, materialize_grads=True)

    return run


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integer_edges(dtype):
    info = torch.iinfo(dtype)
    return torch.tensor([info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 64, info.max - 1, info.max]).to(dtype)


FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
INTEGERS = pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)


@FLOATS
def test_rounding_and_signs_keep_signed_zeros(dtype):
    assert_like_eager(
        each("abs neg floor ceil round trunc sign sqrt reciprocal nan_to_num"), EDGES.to(dtype), signed_zeros=True
    )


@FLOATS
@pytest.mark.parametrize(
    "names",
    [
        "isnan isinf isposinf isneginf isfinite signbit logical_not frac angle",
        "exp exp2 expm1 log log2 log10 log1p rsqrt sigmoid erf erfc erfinv lgamma digamma",
        "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
    ],
)
def test_unary_functions_at_the_edges(names, dtype):
    assert_like_eager(each(names), EDGES.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.float64], ids=str)
def test_vectorized_loops_call_their_routines_properly(dtype):
    x = (randn(20, 200).sigmoid() * 0.9 + 0.05).to(dtype)
    assert_like_eager(each("atan asin acos tan tanh erf exp expm1 log log1p sin cos rsqrt sigmoid"), x)
    assert_like_eager(lambda x: x.atan2(torch.ones_like(x)), x)


def test_activations_and_their_gradients_saturate():
    names = "relu relu6 gelu silu mish elu selu softplus logsigmoid leaky_relu hardtanh hardswish hardsigmoid"
    x = torch.tensor([0, 3, -3, 1, -1, 6, 20, -20, 100, -100, 1e4, -1e4])
    assert_like_eager(lambda x: {name: with_gradients(getattr(F, name))(x) for name in names.split()}, x)
    assert_like_eager(each(names, F), torch.full((64,), NAN))


@FLOATS
@pytest.mark.parametrize(
    "names",
    [
        "add sub mul div pow atan2 hypot xlogy logaddexp",
        "maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor",
    ],
)
def test_binary_functions_at_the_edges(names, dtype):
    assert_like_eager(each(names), EDGES.to(dtype)[:, None], EDGES.to(dtype))


def test_floating_division_rounds_as_python_does():
    assert_like_eager(each("floor_divide fmod remainder copysign"), EDGES[:, None], EDGES, signed_zeros=True)
    assert_like_eager(
        lambda x: (x // 0.1, x // 7, x.div(7, rounding_mode="trunc"), x / 49), torch.arange(-999.0, 999), rtol=0, atol=0
    )


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5])
def test_power_with_a_number(exponent):
    assert_like_eager(lambda x: x**exponent, EDGES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_logarithms_and_powers_are_exact_at_powers_of_the_base(dtype):
    exponents = torch.arange(-60, 60, dtype=dtype)
    assert_like_eager(lambda x: (x.exp2(), x.exp2().log2()), exponents, rtol=0, atol=0)
    assert_like_eager(torch.log10, 10 ** torch.arange(10, dtype=dtype), rtol=0, atol=0)


@INTEGERS
def test_integers_wrap_around(dtype):
    x = integer_edges(dtype)
    assert_like_eager(each("add sub mul pow bitwise_left_shift bitwise_right_shift maximum lt"), x[:, None], x)
    assert_like_eager(each("abs neg sign square bitwise_not sum prod argmax argmin"), x)
    assert_like_eager(lambda x: x**67, x)


@INTEGERS
def test_integer_division(dtype):
    x = integer_edges(dtype)
    # The least integer divided by -1 is undefined.
    assert_like_eager(each("floor_divide fmod remainder true_divide"), x[1:, None], x[x != 0])


@pytest.mark.parametrize(
    "divide", [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]
)
@pytest.mark.parametrize("divisor", [0, torch.tensor([1, 0])], ids=["number", "tensor"])
def test_integer_division_by_zero_raises(divide, divisor):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        on_device(divide, torch.tensor([4, 5]), divisor)


def test_bools_saturate():
    x = torch.tensor([False, True])
    assert_like_eager(each("add mul maximum minimum lt bitwise_xor"), x[:, None], x)


def test_numbers_keep_the_precision_of_the_result():
    def run(x, n):
        made = torch.full((2,), 0.1, dtype=torch.float64, device=x.device)
        return x + 0.1, x.masked_fill(x > 0, 0.1), made, n + (2**60 + 1), n.double().fill_(0.1)

    assert_like_eager(run, torch.tensor([1.0, -1], dtype=torch.float64), torch.tensor([1]), rtol=0, atol=0)


@FLOATS
@pytest.mark.parametrize("length", [5, 5000])
def test_reductions_propagate_nan_and_infinity(length, dtype):
    x = torch.ones(6, length, dtype=dtype)
    x[0, 2:4], x[1, 1], x[2, 3], x[3], x[4, 1], x[4, 4] = NAN, INF, -INF, -INF, INF, -INF
    assert_like_eager(
        each("sum nansum mean amax amin max min argmax argmin logsumexp softmax log_softmax any all"), x, 1
    )
    assert_like_eager(each("max min argmax argmin"), x)


def test_nan_survives_an_extremum_ahead_of_a_large_sum():
    x = torch.ones(4, 5000).index_fill(1, torch.tensor([5]), NAN)
    assert_like_eager(lambda x: (x.relu().sum(1), x.clamp(0, 1).sum(), x.norm(INF), F.max_pool1d(x, 100)), x)


def test_quotients_that_are_whole_are_exact():
    x = torch.arange(1.0, 200)[:, None].expand(-1, 41).contiguous()
    assert_like_eager(lambda x: (x / x[:, :1], x.mean(1)), x, rtol=0, atol=0)


def test_polygamma_of_negative_numbers():
    x = torch.tensor([-300.25, -20.7, -8.9, -0.3, 0, 0.01, 5, 1e4], dtype=torch.float64)
    assert_like_eager(lambda x: [x.polygamma(n) for n in (1, 2, 3)], x)


def test_series_are_accurate_on_both_sides_of_their_switch():
    x = torch.cat([torch.linspace(-26, 60, 173), torch.tensor([-1e-3, 24.999, 25.001, 700])]).double()
    assert_like_eager(each("i0 i0e erfcx log_ndtr", torch.special), x, rtol=1e-12, atol=1e-300)


def test_reductions_of_nothing():
    assert_like_eager(each("sum nansum prod mean logsumexp any all count_nonzero"), torch.empty(3, 0), 1)
    assert_like_eager(lambda a, b: (a @ b, a.norm(dim=1)), torch.empty(3, 0), torch.empty(0, 2))


def test_low_precision_accumulates_in_float32():
    assert_like_eager(each("sum mean norm var"), torch.ones(10_000, dtype=torch.bfloat16) + randn(10_000).bfloat16())


def test_variance_survives_a_large_mean():
    x = randn(4, 256) + 1e4
    torch.testing.assert_close(on_device(torch.var, x, 1), x.double().var(1).float(), rtol=1e-4, atol=0)


def test_zero_beta_hides_nan():
    assert_like_eager(lambda x, a: torch.addmm(x, a, a, beta=0), torch.full((3, 3), NAN), randn(3, 3))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_with_ignored_targets(reduction, smoothing):
    def loss(x, target):
        weight = torch.tensor([0.5, 2, 0, 1], device=x.device)
        return with_gradients(
            lambda x: F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=smoothing)
        )(x)

    some, every = torch.tensor([[1, -100], [2, 3], [0, 0]]), torch.full((3, 2), -100)
    assert_like_eager(
        lambda x, *targets: [loss(x, target) for target in targets],
        randn(3, 4, 2) * 30,
        some,
        every,
        randn(3, 4, 2).softmax(1),
    )


def test_cross_entropy_with_impossible_classes():
    x = torch.tensor([[0.5, -INF, 1], [-INF, 2, -INF]])
    assert_like_eager(with_gradients(F.cross_entropy), x, torch.tensor([0, 1]))


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("target", [-1, 4])
def test_target_out_of_range_raises(loss, target):
    with pytest.raises(IndexError, match=f"target {target} is out of bounds"):
        on_device(loss, randn(2, 4), torch.tensor([0, target]))


@pytest.mark.parametrize("hidden", [-INF, torch.finfo(torch.float32).min])
def test_attention_with_a_wholly_masked_row(hidden):
    mask = torch.zeros(3, 5)
    mask[0], mask[1, 2:] = hidden, hidden
    args = randn(2, 4, 3, 8), randn(2, 2, 5, 8, seed=1), randn(2, 2, 5, 8, seed=2)

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, mask.to(query.device), enable_gqa=True)

    actual = on_device(with_gradients(attend), *args)
    # Eager's fused kernel forgets to normalize such a row in its backward pass.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(actual, with_gradients(attend)(*args))


OPTIMIZERS = [
    (torch.optim.Adam, {"weight_decay": 0.1, "maximize": True}),
    (torch.optim.AdamW, {"amsgrad": True, "betas": (0.3, 0.9999)}),
    (torch.optim.SGD, {"weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_fused_optimizers(kind, options, is_scaled):
    def train(parameters, grads):
        optimizer = kind(parameters, lr=0.1, fused=True, **options)
        for step, grad in enumerate(grads):
            for parameter in parameters:
                parameter.grad = grad[: len(parameter)].clone()
            if is_scaled:
                optimizer.grad_scale, optimizer.found_inf = grad.new_tensor(8.0), grad.new_tensor(float(step == 1))
            optimizer.step()
        return [(parameter, parameter.grad, optimizer.state[parameter]) for parameter in parameters]

    assert_like_eager(train, [randn(5), randn(3)], randn(3, 5, seed=1), rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("last", [1.0, INF, NAN])
@pytest.mark.parametrize("successes", [0, 2])
def test_loss_scaling(last, successes):
    def step(grads, found_inf, scale, tracker):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, 1 / scale)
        torch._amp_update_scale_(scale, tracker, found_inf, 2.0, 0.5, 3)
        return grads, found_inf, scale, tracker

    grads = [randn(3), torch.tensor([2, last])]
    assert_like_eager(step, grads, torch.zeros(1), torch.tensor([8.0]), torch.tensor([successes], dtype=torch.int32))


def test_the_gradient_of_the_maximum_distance_finds_every_maximum():
    a, b = torch.randn(20, 5), torch.randn(30, 5)
    grads = []
    for device in ("cpu", "xla"):
        x = a.to(device, copy=True).requires_grad_()
        torch.cdist(x, b.to(device), float("inf")).sum().backward()
        grads.append(x.grad.cpu())
    assert torch.equal(*grads)


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def test_power_with_python_exponent_keeps_bfloat16():
    """https://github.com/pytorch/xla/pull/6745"""
    x = torch.linspace(0, 9, 10).bfloat16()
    assert_program_matches(lambda device: x.to(device) ** 3.0)


def test_bitwise_and_of_bool_and_uint8_is_uint8():
    """https://github.com/pytorch/xla/issues/3234"""

    def program(device):
        flags = torch.tensor([True, True, True, False]).to(device)
        numbers = torch.tensor([1, 2, 255, 3], dtype=torch.uint8).to(device)
        return flags & numbers, numbers & flags

    assert_program_matches(program)


def test_einsum_differentiates_three_operands_and_repeated_index():
    """https://github.com/pytorch/xla/issues/4032"""

    def differentiate(device, equation, *shapes):
        operands = [torch.randn(s).to(device).requires_grad_() for s in shapes]
        y = torch.einsum(equation, *operands)
        return y, torch.autograd.grad(y.square().sum(), operands)

    def program(device):
        return (
            differentiate(device, "ab,bc,cd->ad", (2, 3), (3, 4), (4, 2)),
            differentiate(device, "abb,c->ac", (2, 3, 3), (4,)),
        )

    assert_program_matches(program)


def test_an_empty_product_takes_operands_of_two_dtypes(tier):
    a, b = torch.ones(0, 8, dtype=torch.int32), torch.ones(8, 5, 0, dtype=torch.int32)
    assert_like_eager(lambda a, b: torch.einsum("ab,bza->", a, b), a, b)
    assert_like_eager(torch.bmm, torch.ones(2, 3, 0), torch.ones(2, 0, 4, dtype=torch.float64))
