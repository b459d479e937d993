"""The compiler changes no value, and low precision is rounded where eager rounds it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from tests.helpers import assert_same_as_cpu, run_python, stablehlo
from torch_xla.stablehlo import exported_program_to_stablehlo

EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def check(function, *inputs, exported=False, **tolerance):
    def program(device):
        if exported and device == "xla":
            return exported_program_to_stablehlo(torch.export.export(Function(function), inputs))(*inputs)
        return function(*(each.to(device) for each in inputs))

    assert_same_as_cpu(program, **tolerance)


@pytest.fixture(params=[True, False], ids=["kernels", "no kernels"])
def kernels(request):
    with torch_xla.builtin_kernels(request.param):
        yield


@pytest.mark.parametrize("move", [lambda m, p: m @ p.T, lambda m, p: (m[:, None] * p).sum(2)], ids=["matmul", "sum"])
@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 40_000), (torch.float64, 20_000)], ids=["f32", "f64"])
def test_squared_lengths_of_many_transformed_points(dtype, rows, move):
    matrix, points = torch.randn(3, 3, dtype=dtype), torch.randn(rows, 3, dtype=dtype)
    check(lambda m, p: move(m, p).square().sum(0), matrix, points, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(32, 64), (32, 32, 32), (16, 32, 64), (8, 8, 8, 8, 8, 8), (4,) * 8], ids=str)
def test_the_error_of_a_sum_does_not_grow_with_its_rank(shape, kernels):
    x = torch.full(shape, 0.1)  # One loop over these terms is off by 1e-5 or more.
    check(lambda x: (x.sum(), x[None].mean(tuple(range(1, x.dim() + 1)), keepdim=True)), x, rtol=5e-6, atol=0)


def test_shapes_that_have_crashed_xla():
    run_python("""
        import torch
        a, b = torch.randn(2, 3, 1, 2, 2, 8, 8, 8)
        torch.testing.assert_close((a.to("xla") * b.to("xla")).sum(3).cpu(), (a * b).sum(3))
        x = torch.randn(2, 5000).round()
        x[1, 3000] = torch.nan
        for scan in (torch.cummax, torch.cummin):
            torch.testing.assert_close([each.cpu() for each in scan(x.to("xla"), 1)], list(scan(x, 1)), equal_nan=True)
    """)


def shift(h):
    h[:, 1:] = h[:, :-1].clone()


def flip_front(h):
    h[:4] = h[:4].flip(0)


def transpose_corner(h):
    h[:8, :8] = h[:8, :8].t() * 2


def shift_flat(h):
    h.view(-1)[5:] = h.view(-1)[:-5] + 1


@pytest.mark.parametrize("use", [torch.clone, F.gelu, lambda x: F.layer_norm(x, (16,))], ids=["copy", "gelu", "norm"])
@pytest.mark.parametrize("write", [shift, flip_front, transpose_corner, shift_flat])
def test_a_write_to_a_view_reads_the_old_values_of_its_own_tensor(write, use):
    def function(x):
        h = x + 1
        write(h)
        return use(h.unsqueeze(0))

    check(function, torch.randn(8, 16))


def less_minimum(y):
    return y - y.amin(1, keepdim=True)


ROUNDED_AS_IN_EAGER = {
    "difference of squares": lambda a, b: a * a - b * b,
    "scalars": lambda a, b: a[0, 0] * a[0, 1] - b[0, 0] * b[0, 1],
    "scaled less its minimum": lambda a, b: less_minimum(a * 0.7),
    "outer product less its minimum": lambda a, b: less_minimum(a[:, :1] @ b[:1]),
    "through a negation and a view": lambda a, b: (-(a * b)).t().flip(0) + a.t(),
    "two divisions": lambda a, b: a / b / (b + 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ROUNDED_AS_IN_EAGER)
def test_each_op_rounds_once_and_its_result_has_one_value(name, dtype):
    check(ROUNDED_AS_IN_EAGER[name], *torch.randn(2, 16, 50, dtype=dtype), **EXACT)


@pytest.mark.parametrize("op", [lambda a, b: a.addcmul(b[:1], b[:, :1]), lambda a, b: a.add(b[:1], alpha=0.3), F.gelu])
def test_an_op_with_products_inside_has_one_value(op):
    a, b = torch.randn(2, 16, 50).to("xla")
    lowest = less_minimum(op(a) if op is F.gelu else op(a, b)).amin(1)
    assert lowest.tolist() == [0] * 16


def test_softmax_of_huge_scaled_logits_is_finite():
    def by_hand(logits):
        exponentials = (logits - logits.amax(1, keepdim=True)).exp()
        return exponentials / exponentials.sum(1, keepdim=True)

    for form in (lambda x: x.softmax(0), lambda x: x.softmax(1), lambda x: x.logsumexp(1), by_hand):
        check(lambda x, form=form: form(x * 0.7), torch.randn(4, 10) * 1e10)


SIMPLIFIABLE = {
    "mask": lambda x: x * (x < 1),
    "float mask": lambda x: (x < 1).to(x.dtype) * x,
    "log of exp": lambda x: x.exp().log(),
    "product of exps": lambda x: x.exp() * (-x).exp(),
    "quotient of exps": lambda x: x.exp() / (x + 1).exp(),
    "root of square": lambda x: (x * x).sqrt(),
    "square of root": lambda x: x.sqrt() * x.sqrt(),
    "log of power": lambda x: x.pow(4).log(),
    "over a quotient": lambda x: x / (x / x.flip(0)),
    "times zeros": lambda x: x * torch.zeros_like(x),
    "less itself": lambda x: x - x,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SIMPLIFIABLE)
def test_nan_and_inf_survive_simplification(name, dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -2, 0.5, 200, -200, 1e30], dtype=dtype)
    check(SIMPLIFIABLE[name], x, equal_nan=True)


def test_zero_over_zero_is_nan_when_one_condition_selects_both():
    def ratio(x, counts):
        zero = x.new_zeros(())
        return torch.where(counts, x.amin(), zero) / torch.where(counts, x.new_ones(()), zero) * 0.7

    def loss(x, target):
        return F.cross_entropy(x.amin().reshape(1, 1, 1), target, ignore_index=0).reshape(1, 1, 1) * 0.7

    check(ratio, torch.randn(3), torch.tensor(False), **EXACT)
    check(loss, torch.randn(3), torch.tensor([[0]]), **EXACT)


def test_an_export_is_compiled_with_the_same_safeguards():
    def function(a, b):
        h = a + 1
        shift(h)
        return h.unsqueeze(0).clone(), a * a - b * b, less_minimum(a[:, :1] @ b[:1]), (a / 0) * (b > 0), a.cumprod(0)[1]

    check(function, torch.randn(8, 16), torch.randn(8, 16), exported=True, **EXACT)


def test_true_plus_true_is_true_when_the_compiler_knows_both():
    check(lambda x: x.all(1) + x.all(1), torch.zeros(4, 0, dtype=torch.bool))


def test_silu_is_not_flushed_where_only_its_sigmoid_is_denormal():
    x = torch.tensor([-87.5, -88.5, -200])
    torch.testing.assert_close(F.silu(x.to("xla")).cpu(), F.silu(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
@pytest.mark.parametrize("space", [torch.linspace, torch.logspace])
def test_a_single_step_does_not_round_its_start(space, dtype):
    assert space(4.3, -3, 1, dtype=dtype, device="xla").tolist() == space(4.3, -3, 1, dtype=dtype).tolist()


def test_float16_attention_survives_scores_beyond_float16():
    query, key, value = torch.rand(3, 1, 2, 8, 64)
    inputs = (query * 80).half(), (key * 80).half(), value.half()
    check(F.scaled_dot_product_attention, *inputs, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("exported", [False, True])
def test_bfloat16_attention_does_not_round_its_scores(exported, kernels):
    query, key = (torch.rand(1, 2, 32, 64).mul(5).bfloat16() for _ in range(2))
    value = torch.randn(1, 2, 32, 64).bfloat16()
    check(F.scaled_dot_product_attention, query, key, value, exported=exported, rtol=2e-2, atol=2e-2)


# Each product is `large + 1`, which the dtype cannot hold, and each bias is `-large`.
WITH_BIAS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
    "scaled addmm": lambda x, w, b: torch.addmm(b, x, w.T, alpha=2, beta=2) / 2,
    "addmv": lambda x, w, b: torch.addmv(b, x, w[0]),
    "baddbmm": lambda x, w, b: torch.baddbmm(b, x[None], w.T[None]),
    "convolution": lambda x, w, b: F.conv1d(x[..., None], w[..., None], b),
}


@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)], ids=["bf16", "f16"])
@pytest.mark.parametrize("size", [4, 128])
@pytest.mark.parametrize("name", WITH_BIAS)
def test_a_product_gets_its_bias_before_it_is_rounded(name, size, dtype, large):
    x, weight, bias = torch.tensor([[large, 1.0]] * size), torch.ones(size, 2), torch.full((size,), -large)
    result = WITH_BIAS[name](*(each.to("xla", dtype) for each in (x, weight, bias)))
    assert result.dtype == dtype
    assert result.cpu().unique().tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def test_overlapping_windows_of_a_convolution_are_summed_before_they_are_rounded(dtype, tier):
    def spread(x, weight):
        image = torch.zeros(2, 4, 8, 8, dtype=x.dtype, device=x.device, requires_grad=True)
        return F.conv_transpose2d(x, weight), torch.autograd.grad(F.conv2d(image, weight), image, x)[0]

    x, weight = torch.randint(-99, 99, (2, 8, 6, 6)), torch.randint(-49, 49, (8, 4, 3, 3))  # Exact in float32.
    for actual, expected in zip(
        spread(x.to("xla", dtype), weight.to("xla", dtype)), spread(x.double(), weight.double()), strict=True
    ):
        assert torch.equal(actual.cpu(), expected.to(dtype))


def test_a_float16_product_is_scaled_before_it_overflows_and_its_operands_stay_low():
    x = torch.full((1, 2, 2), 300.0).to("xla", torch.float16)
    result = torch.baddbmm(x, x, x, beta=0, alpha=1 / 64)
    assert "(tensor<1x2x2xf16>, tensor<1x2x2xf16>) -> tensor<1x2x2xf32>" in stablehlo(result)
    assert result.cpu().unique().tolist() == [2812]


@pytest.mark.parametrize("target", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("source", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int32], ids=str)
def test_casts_to_low_precision_round_and_saturate_as_in_eager(source, target):
    values = [448, 470, 1000, -1000, 62000, 1e6, 1 + 2**-8 + 2**-40, 2**24 + 2**16 + 1]
    values += [torch.inf, -torch.inf, torch.nan] if source.is_floating_point else []
    check(lambda x: x.to(target).float(), torch.tensor(values, dtype=torch.float64).to(source), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_cast_to_float8_rounds_once(dtype):
    exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.cat([exact, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), torch.tensor([6e4, 7e4, 3e38, -3e38])])
    torch.testing.assert_close(x.to("xla").to(dtype).float().cpu(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1), (2, 3)])
def test_triangles_of_thin_matrices(shape):
    x = torch.randn(4, *shape)
    check(lambda x: torch.stack([part(x, k) for part in (torch.tril, torch.triu) for k in range(-3, 4)]), x)


@pytest.mark.parametrize("invert", [torch.reciprocal, torch.rsqrt])
def test_a_zero_that_the_compiler_can_compute_keeps_its_sign(invert):
    check(lambda x: invert((x - x).float()), torch.arange(4), **EXACT)
