"""The tuned CPU kernels against eager PyTorch, forward and backward. Each test checks that its kernels really ran."""

import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import run_python
from torch_xla.debug import metrics

pytestmark = pytest.mark.cpu_platform("its built-in kernels")
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])

# Errors are measured against float64, as a share of the largest value. A bfloat16 result is rounded by up to 2^-8.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6}

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.size(-1)],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(dtype, *shapes):
    return [None if shape is None else torch.randn(shape).to(dtype) for shape in shapes]


def evaluate(function, inputs, device, backward=True):
    """Return the result and the gradients of the floating inputs. The CPU computes in float64."""

    def move(x):
        if x is None or not x.is_floating_point():
            return x if x is None else x.to(device)
        return (x.double() if device == "cpu" else x.to(device)).requires_grad_(backward)

    moved = [move(x) for x in inputs]
    results = [function(*moved)]
    if backward:
        grad = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        leaves = [x for x in moved if x is not None and x.requires_grad]
        results += torch.autograd.grad(results[0], leaves, grad.to(results[0].dtype).to(device))
    torch_xla.sync()
    return [result.detach().cpu() for result in results]


def assert_all_close(results, references):
    for result, reference in zip(results, references, strict=True):
        scale = reference.nan_to_num(0, 0, 0).abs().max().item()
        atol = TOLERANCE[result.dtype] * scale
        torch.testing.assert_close(result.double(), reference.double(), rtol=0, atol=atol, equal_nan=True)


def ran(kernel):
    return bool(metrics.counter_value(f"Kernel::composite.{kernel}"))


def check(kernels, function, inputs, backward=True):
    metrics.clear_counters()
    with torch_xla.verify_kernels():
        results = evaluate(function, inputs, "xla", backward)
    assert [kernel for kernel in kernels.split() if not ran(kernel)] == []
    assert_all_close(results, evaluate(function, inputs, "cpu", backward))


@both_dtypes
@pytest.mark.parametrize(("m", "n", "k"), [(37, 53, 29), (7, 300, 515), (1100, 19, 3), (130, 270, 260)])
def test_mm_shapes(dtype, m, n, k):
    check("mm", torch.mm, randn(dtype, (m, k), (k, n)))


@both_dtypes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_mm_strides(dtype, view):
    check("mm", lambda a, b: torch.mm(view(a), view(b)), randn(dtype, (45, 70), (70, 33)), backward=False)


@both_dtypes
@pytest.mark.parametrize("shape", [(), (41,), (35, 1), (35, 41)], ids=str)
def test_addmm_broadcasts_and_scales(dtype, shape):
    check("addmm", partial(torch.addmm, beta=0.5, alpha=-2), randn(dtype, shape, (35, 23), (23, 41)), backward=False)


def test_addmm_with_beta_zero_ignores_nan():
    inputs = [torch.full((41,), math.nan), *randn(torch.float32, (35, 23), (23, 41))]
    check("addmm", partial(torch.addmm, beta=0), inputs, backward=False)


def test_mm_keeps_nan_and_infinity_in_their_rows_and_columns():
    a, b = randn(torch.float32, (35, 23), (23, 41))
    a[34, 22], b[0, 40] = math.nan, math.inf
    check("mm", torch.mm, [a, b], backward=False)


@both_dtypes
def test_bmm(dtype):
    check("bmm", lambda a, b: torch.bmm(a, b.mT), randn(dtype, (5, 19, 33), (5, 21, 33)))


@both_dtypes
@pytest.mark.parametrize("bias", [None, (67,)], ids=["plain", "bias"])
@pytest.mark.parametrize("permute", [False, True])
def test_linear(dtype, bias, permute):
    def linear(x, weight, bias):
        return F.linear(x.transpose(0, 1) if permute else x, weight, bias)

    check("linear linear_backward", linear, randn(dtype, (3, 91, 45), (67, 45), bias))


@pytest.mark.parametrize("view", ["dense", "transposed", "sliced", "stepped"])
@pytest.mark.parametrize(("rows", "cols"), [(259, 301), (1031, 517), (3, 22001), (22001, 3)])
def test_a_matrix_times_a_vector_from_either_side(view, rows, cols):
    def products(matrix, left, right, bias):
        matrix = VIEWS[view](matrix)
        row = torch.addmm(bias, VIEWS[view](left), matrix, alpha=-2, beta=0.5)
        return torch.cat([row[0], torch.mm(matrix, VIEWS[view](right))[:, 0], F.linear(right.T, matrix)[0]])

    inputs = randn(torch.float32, (rows, cols), (1, rows), (cols, 1), (cols,))
    check("addmm mm linear", products, inputs, backward=False)


@both_dtypes
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(301, 19), (7, 35, 23), (9, 21, 17, 19)], ids=str)
def test_batch_norm(dtype, affine, shape):
    x, *parameters = randn(dtype, shape, *[shape[1:2] if affine else None] * 2)
    offset = 10 if dtype is torch.float32 else 0  # A mean that is large beside the deviation must cost no digits.

    def batch_norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    check("batch_norm batch_norm_backward", batch_norm, [x + offset, *parameters])


def test_a_single_token_is_normalized_and_attends_by_kernels():
    def decode(x, keys, values):
        return F.scaled_dot_product_attention(F.layer_norm(x, (3, 1, 91)), keys, values)

    inputs = randn(torch.float32, (1, 3, 1, 91), (1, 3, 37, 91), (1, 3, 37, 91))
    check("layer_norm layer_norm_backward scaled_dot_product_attention", decode, inputs)


@both_dtypes
def test_gelu_backward(dtype):
    x = torch.linspace(-12, 12, 67 * 71).reshape(67, 71)
    x[0, :4] = torch.tensor([0, -1e15, 1e15, math.nan])
    check("gelu_backward", F.gelu, [x.to(dtype)])


@both_dtypes
@pytest.mark.parametrize("padding", [None, 3])
def test_embedding_backward(dtype, padding):
    index = torch.randint(1001, (37, 9)).T
    index[0] = 3
    check("embedding_dense_backward", partial(F.embedding, padding_idx=padding), [index, *randn(dtype, (1001, 45))])


def test_embedding_backward_reports_an_index_out_of_range():
    index = torch.tensor([0, 7, -1] * 40).to("xla")
    table = torch.ops.aten.embedding_dense_backward(torch.ones(120, 64).to("xla"), index, 7, -1, False)
    with pytest.raises(IndexError, match="embedding_dense_backward"):
        table.cpu()


SCATTERS = {
    "index_add": lambda x, index, rows: x.index_add(0, index, rows, alpha=0.5),
    "index_copy": lambda x, index, rows: x.index_copy(0, index, rows),
    "index_put": lambda x, index, rows: x.index_put([index - 50], rows, accumulate=True),
    "scatter_add": lambda x, index, rows: x.scatter_add(0, index[:, None].expand_as(rows), rows),
}


@both_dtypes
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kernel", SCATTERS)
def test_scattering_rows(kernel, view, dtype):
    x, rows = randn(dtype, (2001, 45), (999, 45))
    viewed = VIEWS[view]
    index = torch.randperm(1998) if kernel == "index_copy" else torch.randint(701, (1998,))  # Which copy wins is open.

    def scatter(x, index, rows):
        return SCATTERS[kernel](viewed(x), index[::2], viewed(rows))

    check(kernel, scatter, [x, index, rows], backward=False)


def test_assigning_rows():
    inputs = [torch.randn(701, 45), torch.randperm(701)[:300] - 350, torch.randn(300, 45)]
    check("index_put", lambda x, index, rows: x.index_put([index], rows), inputs)


def test_the_gradient_of_indexed_rows():
    check("index_put_impl", lambda x, index: x[index], [torch.randn(300, 5, 7), torch.randint(-300, 300, (999,))])


@pytest.mark.parametrize("kernel", SCATTERS)
def test_scattering_rows_reports_an_index_out_of_range(kernel):
    x, rows, index = torch.ones(70, 32).to("xla"), torch.ones(400, 32).to("xla"), torch.arange(400).to("xla")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        SCATTERS[kernel](x, index, rows).cpu()
    assert x.cpu().eq(1).all()


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True, "maximize": True, "betas": (0.0, 0.5)}),
        (torch.optim.Adam, {"weight_decay": 0.3}),
    ],
)
def test_adam_updates_in_place_and_spares_what_others_hold(kind, options, verify):
    def train(device):
        torch.manual_seed(0)
        shapes = [(), (0, 3), (301, 257), (5, 3, 2, 2)]
        flat, *params = (torch.randn(shape).to(device) for shape in [(20,), *shapes])
        params = [*params[:-1], params[-1].contiguous(memory_format=torch.channels_last), flat[3:9]]
        optimizer, old = kind(params, lr=0.1, **options), []
        for step in range(3):
            for param in params[step % 2 :]:  # The first falls behind in its count of steps.
                param.grad = torch.randn_like(param, device="cpu").to(device)
            old.append(params[2].clone())
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        return [each.cpu() for each in (flat, *params, *old)], optimizer.state_dict()["state"]

    metrics.clear_counters()
    with torch_xla.verify_kernels(verify):
        actual = train("xla")
    assert ran(f"fused_{kind.__name__.lower()}")
    torch.testing.assert_close(actual, train("cpu"), check_device=False)


@pytest.mark.parametrize("equation", ["abc,cd->abd", "abcd,abed->abce", "abcd,aedb->cae", "abc,acd->dba"])
def test_einsum(equation):
    sizes = dict(zip("abcde", (3, 21, 17, 19, 9), strict=True))
    shapes = [[sizes[label] for label in term] for term in equation.split("->")[0].split(",")]
    check("einsum", partial(torch.einsum, equation), randn(torch.float32, *shapes))


def test_matmul_broadcasts_batches():
    check("einsum", torch.matmul, randn(torch.float32, (2, 1, 33, 20), (3, 20, 27)))


ATTENTION = "scaled_dot_product_attention scaled_dot_product_attention_backward"


@both_dtypes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "key_heads", "queries", "keys"), [(2, 4, 5, 7), (1, 1, 150, 300), (3, 2, 101, 70)])
def test_attention_shapes(dtype, causal, batch, key_heads, queries, keys):
    def attention(*tensors):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), is_causal=causal, enable_gqa=True)

    shapes = (batch, queries, 4, 24), (batch, keys, key_heads, 24), (batch, keys, key_heads, 13)
    check(ATTENTION, attention, randn(dtype, *shapes))


def attention_mask(kind):
    distance = torch.arange(110)[:, None] - torch.arange(200)
    if kind == "band":  # Whole blocks of keys are skipped on both sides, and the last queries see nothing.
        return ((distance + 150).abs() < 9)[None, None]
    if kind == "padding":
        return (torch.arange(200) < torch.tensor([[0], [77]]))[:, None, None]
    return torch.randn(1, 2, 110, 200).masked_fill(distance < -20, -math.inf)


@pytest.mark.parametrize("kind", ["band", "padding", "additive"])
def test_attention_masks(kind):
    mask = attention_mask(kind)

    def attention(query, key, value):
        dtype = query.dtype if mask.is_floating_point() else torch.bool
        return F.scaled_dot_product_attention(query, key, value, mask.to(query.device, dtype), scale=0.4)

    check(ATTENTION, attention, randn(torch.float32, (2, 2, 110, 16), (2, 2, 200, 16), (2, 2, 200, 16)))


@both_dtypes
@pytest.mark.parametrize("batch", [1, 3])
def test_attention_with_a_trainable_mask(dtype, batch):
    inputs = randn(dtype, (3, 2, 50, 16), (3, 2, 70, 16), (3, 2, 70, 16), (batch, 2, 50, 70))
    inputs[3][..., 64:] = -math.inf
    check(ATTENTION, F.scaled_dot_product_attention, inputs)


def test_attention_spreads_nan_to_its_query_alone():
    query, key, value = randn(torch.float32, *[(1, 2, 50, 16)] * 3)
    query[0, 1, 7, 3] = math.nan
    check("scaled_dot_product_attention", F.scaled_dot_product_attention, [query, key, value], backward=False)


@pytest.mark.parametrize("case", ["dropout", "least finite mask"])
def test_attention_agrees_with_its_plain_definition(case):
    inputs = randn(torch.float32, *[(2, 3, 70, 16)] * 3)
    mask = torch.zeros(70, 70).index_fill(0, torch.tensor([4]), torch.finfo(torch.float32).min)

    def attention(*tensors):
        torch_xla.manual_seed(3)
        if case == "dropout":
            return F.scaled_dot_product_attention(*tensors, dropout_p=0.3, is_causal=True)
        return F.scaled_dot_product_attention(*tensors, mask.to("xla"))

    metrics.clear_counters()
    with torch_xla.builtin_kernels(False):
        references = evaluate(attention, inputs, "xla")
    assert not any(map(ran, ATTENTION.split()))
    assert_all_close(evaluate(attention, inputs, "xla"), references)
    assert all(map(ran, ATTENTION.split()))


@both_dtypes
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("view", ["dense", "transposed"])
def test_softmax(dtype, name, view):
    check(f"{name} {name}_backward_data", lambda x: getattr(F, name)(VIEWS[view](x), -1), randn(dtype, (3, 90, 131)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_extreme_values(name):
    x = torch.randn(300, 67)
    x[0], x[1, 5], x[2, 66], x[3, :60], x[4] = -math.inf, math.inf, math.nan, -math.inf, x[4] + 1e6
    check(name, partial(getattr(F, name), dim=1), [x], backward=False)


@both_dtypes
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy(dtype, reduction, weighted):
    weight = torch.rand(211).to(dtype)

    def loss(logits, target):
        options = {"weight": weight.to(logits), "label_smoothing": 0.2} if weighted else {}
        return F.cross_entropy(logits, target, reduction=reduction, ignore_index=3, **options)

    target = torch.randint(211, (150,)).index_fill(0, torch.tensor([0, 77]), 3)
    check("cross_entropy_loss cross_entropy_loss_backward", loss, [*randn(dtype, (150, 211)), target])


def test_cross_entropy_with_every_target_ignored():
    inputs = [torch.randn(150, 211), torch.full((150,), -100)]
    check("cross_entropy_loss cross_entropy_loss_backward", F.cross_entropy, inputs)


def test_cross_entropy_spreads_nan_to_the_gradient_of_an_ignored_row():
    x = torch.randn(150, 211)
    x[0], x[1, 5], x[2, 210], x[3, :60], x[4, 7] = -math.inf, math.inf, math.nan, -math.inf, -1e38
    target = torch.randint(211, (150,)).index_fill(0, torch.arange(6), -100)
    check("cross_entropy_loss cross_entropy_loss_backward", F.cross_entropy, [x, target])


@both_dtypes
@pytest.mark.parametrize("shape", [(131,), (7, 131)], ids=str)
@pytest.mark.parametrize("affine", [False, True])
def test_layer_and_rms_norm(dtype, shape, affine):
    x, weight, bias = randn(dtype, (45, 7, 131), *[shape if affine else None] * 2)
    check("layer_norm layer_norm_backward", lambda x, w, b: F.layer_norm(x, shape, w, b), [x + 3, weight, bias])
    check("rms_norm rms_norm_backward", lambda x, w: F.rms_norm(x, shape, w, 1e-5), [x, weight])


CONVOLUTIONS = {
    "few channels": (F.conv2d, (3, 3, 19, 22), (21, 3, 7, 5), {"stride": 2, "padding": 3}),
    "tiny map": (F.conv2d, (5, 150, 2, 2), (140, 150, 3, 3), {"padding": 1}),
    "many pixels": (F.conv2d, (3, 17, 25, 23), (19, 17, 3, 3), {"padding": (1, 2)}),
    "strided": (F.conv2d, (2, 20, 11, 14), (70, 20, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": 1}),
    "pointwise": (F.conv2d, (2, 33, 9, 9), (18, 33, 1, 1), {"stride": 2}),
    "1-d": (F.conv1d, (2, 18, 101), (9, 18, 4), {"padding": 5}),
    "3-d": (F.conv3d, (2, 16, 4, 5, 6), (7, 16, 2, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
    "transposed": (F.conv_transpose2d, (2, 20, 5, 6), (20, 3, 4, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "groups": (F.conv2d, (3, 12, 9, 8), (18, 4, 3, 3), {"groups": 3, "padding": 1}),
}


@both_dtypes
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(dtype, name):
    function, image, weight, options = CONVOLUTIONS[name]
    bias = (weight[1 if name == "transposed" else 0],)
    check("convolution convolution_backward", partial(function, **options), randn(dtype, image, weight, bias))


@both_dtypes
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(1, 1, 1), (3, 4, 1), (4, 3, 1), (6, 10, 2), (33, 17, 1)])
def test_convolution_spreads_nan_no_further_than_its_window(dtype, inputs, outputs, groups):
    image, weight = randn(dtype, (2, inputs, 22, 50), (outputs, inputs // groups, 3, 1))
    scale = torch.ones(2, outputs, 20, 50, dtype=dtype)
    image[0, 0, 5, 9] = scale[1, 0, 7, 9] = math.nan

    def convolve(x):
        return F.conv2d(x, weight.to(x), groups=groups) * scale.to(x)

    check("convolution convolution_backward", convolve, [image])


def test_max_pool():
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    check("max_pool2d_with_indices max_pool2d_with_indices_backward", pool, [torch.randn(3, 19, 14, 17)])


@pytest.mark.parametrize(
    ("dtype", "m", "k"), [(torch.float64, 40, 40), (torch.float32, 4, 4), (torch.float32, 40, 0)], ids=str
)
def test_declined_products_run_in_xla(dtype, m, k):
    a, b = randn(dtype, (m, k), (k, m))
    metrics.clear_counters()
    torch.testing.assert_close(torch.mm(a.to("xla"), b.to("xla")).cpu(), a @ b)
    assert not ran("mm")


def test_kernels_leave_the_thread_count_alone():
    program = """if True:
        import torch, torch_xla
        threads, x = torch.get_num_threads(), torch.ones(300, 300).to("xla")
        assert torch.mm(x, x).cpu().eq(300).all() and torch.get_num_threads() == threads
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=300, check=False).returncode == 0


def test_the_same_bits_every_time():
    def model(image, weight, projection):
        tokens = F.batch_norm(F.conv2d(image, weight, padding=1), None, None, training=True).flatten(2).mT
        head = F.layer_norm(F.linear(tokens, projection), (32,))[:, None]
        return F.scaled_dot_product_attention(head, head, head, is_causal=True)

    inputs = randn(torch.float32, (3, 32, 20, 20), (64, 32, 3, 3), (32, 64))
    first = evaluate(model, inputs, "xla")
    for _ in range(3):
        assert all(map(torch.equal, evaluate(model, inputs, "xla"), first))


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    widest = torch.backends.cpu.get_cpu_capability()
    if capability not in {"AVX2": ["default"], "AVX512": ["default", "avx2"]}.get(widest, []):
        pytest.skip(f"the other tests cover {widest}")
    chosen = (
        "mm_s or attention_masks or test_cross_entropy or (test_convolution and strided) or extreme or plain_definition"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_attentions_memory_is_linear_in_the_tokens():
    source = """
        import sys, torch, torch_xla
        from benchmarks.machine import memory_mib
        q, k, v = (torch.randn(1, 4, int(sys.argv[1]), 64).to("xla").requires_grad_() for _ in range(3))
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1).sum().backward()
        torch_xla.sync(wait=True)
        print(memory_mib(peak=True))
    """
    short, long = (float(run_python(source, tokens).stdout) for tokens in (512, 5120))
    operand_mib = 4 * 5120 * 64 * 4 / 2**20
    assert long - short < 20 * operand_mib  # The scores alone would be 80 times an operand.


@both_dtypes
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("shape", "dims", "keepdim"), [((700, 33), 0, False), ((9, 50, 4, 5), (1, -4), True)])
def test_sum_over_leading_dimensions(dtype, view, shape, dims, keepdim):
    check("sum", lambda x: VIEWS[view](x).sum(dims, keepdim), randn(dtype, shape), backward=False)


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 19, 9, 11), (3, 3), {"padding": 1}),
        ((1, 70, 13, 8), (7, 7), {"padding": 3}),
        ((3, 5, 10, 7), (3, 2), {"stride": 2, "padding": (2, 0), "dilation": (2, 1)}),
        ((2, 33, 17), (4,), {"stride": 3, "padding": 3}),
        ((1, 16, 4, 5, 6), (2, 3, 1), {"stride": (1, 2, 2)}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_depthwise_convolution(dtype, shape, kernel, options, transposed):
    function = getattr(F, f"conv{'_transpose' * transposed}{len(kernel)}d")
    inputs = randn(dtype, shape, (shape[1], 1, *kernel), shape[1:2])
    check("convolution convolution_backward", partial(function, groups=shape[1], **options), inputs)


@both_dtypes
@pytest.mark.parametrize("ends", [[5, 5, 6, 37], [0, 0, 37, 37], [9, 20, 21, 30]])
@pytest.mark.parametrize("kernels", [True, False])
def test_grouped_product(dtype, ends, kernels):
    def product(x, weights, offsets):
        if x.is_cpu:
            return torch.cat([x[a:b] @ w.mT for a, b, w in zip([0, *ends], ends, weights, strict=False)])
        return torch._grouped_mm(x, weights.mT, offsets)[: ends[-1]]

    with torch_xla.builtin_kernels(kernels):
        check("grouped_mm" * kernels, product, [*randn(dtype, (37, 24), (4, 40, 24)), torch.tensor(ends).int()])
    assert not metrics.executed_fallback_ops()
