"""Autocast against CUDA's, with fake CUDA tensors as the oracle, and what it leaves in the HLO."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import torch_xla
import torch_xla.distributed.spmd as xs
from tests.helpers import assert_matches, assert_program_matches, hlo, op_lines, run_python, stablehlo, tensor_types

aten = torch.ops.aten


def cuda_lists():
    """Every overload on CUDA's autocast lists, from PyTorch's header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    lists = header[header.index("#define AT_FORALL_LOWER_PRECISION_FP") :]
    names = [".".join(filter(None, match)) for match in re.findall(r"^  _\((\w+)(?:, (\w+))?\)", lists, re.MULTILINE)]
    names += re.findall(r'"(norm\.\w+)"', lists)
    return [name for name in names if not re.search("dimname|\\.names_", name, re.IGNORECASE)]  # No named tensors.


class Index(tuple):
    """The shape of an int64 tensor; a plain tuple is that of a floating-point one."""


V, M, B, IMAGE, VOLUME = (4,), (4, 4), (4, 4, 4), (4, 4, 4, 4), (4, 4, 4, 4, 4)
CONVOLUTION = [IMAGE, IMAGE, V, [1, 1], [0, 0], [1, 1], False, [0, 0], 1]
# Ops that are not here take a matrix for each argument that has no default.
ARGUMENTS = {
    "_convolution.deprecated": [*CONVOLUTION, False, False, False],
    "_convolution": [*CONVOLUTION, False, False, False, False],
    "convolution": CONVOLUTION,
    "conv1d conv_transpose1d bmm": [B, B],
    "conv2d conv_transpose2d.input": [IMAGE, IMAGE],
    "conv3d conv_transpose3d.input": [VOLUME, VOLUME],
    "conv_tbc": [B, B, V],
    "prelu mv": [M, V],
    "addmv": [V, M, V],
    "addr": [M, V, V],
    "addbmm": [M, B, B],
    "baddbmm": [B, B, B],
    "einsum": ["ij,jk->ik", [M, M]],
    "chain_matmul linalg_multi_dot": [[M, M, M]],
    "lstm_cell": [M, [M, M], (16, 4), (16, 4)],
    "gru_cell": [M, M, (12, 4), (12, 4)],
    "scaled_dot_product_attention": [(2, 2, 4, 8)] * 3,
    "pow.Tensor_Scalar norm.Scalar": [M, 2],
    "pow.Scalar": [2, M],
    "layer_norm rms_norm": [M, [4], V],
    "native_layer_norm": [M, [4], V, V, 1e-5],
    "group_norm": [M, 2, V, V],
    "frobenius_norm.dim nuclear_norm.dim logsumexp sum.dim_IntList": [M, [0, 1]],
    "poisson_nll_loss": [M, M, True, False, 1e-8, 1],
    "cosine_embedding_loss": [M, M, Index(V)],
    "nll_loss multi_margin_loss": [M, Index(V)],
    "nll_loss2d": [IMAGE, Index(B)],
    "multilabel_margin_loss": [M, Index(M)],
    "renorm": [M, 2, 0, 1.0],
    "upsample_nearest1d _upsample_nearest_exact1d": [B, [8]],
    "upsample_nearest2d _upsample_nearest_exact2d": [IMAGE, [8, 8]],
    "upsample_nearest3d _upsample_nearest_exact3d": [VOLUME, [8, 8, 8]],
    "upsample_linear1d": [B, [8], False],
    "upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa": [IMAGE, [8, 8], False],
    "upsample_trilinear3d": [VOLUME, [8, 8, 8], False],
    "prod.dim_int softmax.int log_softmax.int cumprod cumsum": [M, 1],
    "linalg_matrix_norm": [M, 1],
    "norm.ScalarOpt_dim": [M, 2, [1]],
    "bilinear": [M, M, B],
    "cross": [(4, 3), (4, 3), 1],
    "dot vdot": [V, V],
    "grid_sampler": [IMAGE, (4, 4, 4, 2), 0, 0, False],
    "index_put": [M, [Index(V)], M],
    "tensordot": [M, M, [1], [0]],
    "scatter_add": [M, 0, Index(M), M],
}


def result_dtypes(device, name, low, dtypes):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    default = [M for argument in op._schema.arguments if not argument.has_default_value()]
    shapes = next((value for names, value in ARGUMENTS.items() if name in names.split()), default)
    turn = iter(dtypes * 8)

    def make(shape):
        return torch.zeros(shape, dtype=torch.int64 if isinstance(shape, Index) else next(turn), device=device)

    is_shape = lambda value: isinstance(value, tuple)  # noqa: E731
    arguments = pytree.tree_map(lambda value: make(value) if is_shape(value) else value, shapes, is_leaf=is_shape)
    torch.set_autocast_enabled(device, True)  # The context manager would turn CUDA's off, for want of a GPU.
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, low)
    try:
        return [result.dtype for result in pytree.tree_leaves(op(*arguments))[:1]]
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


# Only CUDA has kernels for these, and nothing reaches them on another device.
CUDA_ONLY = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "_scaled_dot_product_flash_attention"}
# Fake tensors cannot run these without a GPU, so each answers as an op on the same list does.
SAME_LIST = {"lstm_cell": "mm", "gru_cell": "mm", "grid_sampler": "atan2"}
SAME_LIST |= dict.fromkeys(["_convolution", "_convolution.deprecated"], "convolution")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in cuda_lists() if name not in CUDA_ONLY])
def test_result_dtypes_are_cudas(name):
    for low in (torch.bfloat16, torch.float16):
        for dtypes in ([torch.float32], [low], [low, torch.float32]):
            with FakeTensorMode():
                expected = result_dtypes("cuda", SAME_LIST.get(name, name), low, dtypes)
            assert result_dtypes("xla", name, low, dtypes) == expected, dtypes


def test_the_lists_were_found():
    assert len(cuda_lists()) > 100


# Fake CUDA tensors cannot be indexed without a GPU.
STEPS = [
    lambda a, b: a @ b,
    lambda a, b: F.linear(a, b, b.amax(0)),
    lambda a, b: torch.einsum("ij,kj->ik", a, b),
    lambda a, b: a.softmax(-1),
    lambda a, b: F.layer_norm(a, (4,), b.amax(0)),
    lambda a, b: F.rms_norm(a, (4,)),
    lambda a, b: F.gelu(a) + b,
    lambda a, b: torch.addcmul(a, a, b),
    lambda a, b: F.scaled_dot_product_attention(a, b, b),
    lambda a, b: a.cumsum(0),
    lambda a, b: torch.cat([a.narrow(0, 0, 2), b.narrow(0, 2, 2)]),
]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=5))
def test_random_programs_have_cudas_dtypes_and_float32s_values(steps):
    def run(values):
        for step, first, second in steps:
            values.append(step(values[first % len(values)], values[second % len(values)]).tanh())
        return values

    start = list(torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)))
    with FakeTensorMode():
        torch.set_autocast_enabled("cuda", True)
        try:
            on_cuda = run([torch.zeros(4, 4, device="cuda") for _ in start])
        finally:
            torch.set_autocast_enabled("cuda", False)
    with torch.autocast("xla", dtype=torch.float16):
        on_xla = run([value.to("xla") for value in start])
    torch_xla.sync()
    assert [value.dtype for value in on_xla] == [value.dtype for value in on_cuda]
    torch.testing.assert_close([value.cpu().float() for value in on_xla], run(start), rtol=0, atol=3e-2)


@pytest.mark.filterwarnings("ignore:aten..")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.binary_cross_entropy(x, x),
        lambda x: torch.fft.rfft(x).real,
        torch.linalg.inv,
        torch.linalg.cholesky,
        torch.linalg.svdvals,
        torch.det,
        lambda x: torch.linalg.solve(x, x),
    ],
)
def test_what_cuda_refuses_runs_in_float32(function):
    x = (torch.eye(3) * 0.5 + 0.125).bfloat16()
    with torch.autocast("xla"):
        result = function(x.to("xla"))
    torch.testing.assert_close(result.cpu(), function(x.float()))


@pytest.mark.parametrize("target_dtype", [torch.int64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("learned_target", [False, True])
def test_cross_entropy_and_its_gradient_compute_nothing_in_low_precision(target_dtype, learned_target):
    logits = torch.randn(4, 5, 3).bfloat16().to("xla").requires_grad_()
    soft = target_dtype.is_floating_point
    target = torch.rand(4, 5, 3).to(target_dtype) if soft else torch.randint(5, (4, 3))
    target = target.to("xla").requires_grad_(soft and learned_target)
    with torch.autocast("xla"):
        loss = F.cross_entropy(logits, target, torch.rand(5).to("xla"), label_smoothing=0.1)
    loss.backward()
    low = set(re.findall(r"= b?f16\[[^ ]* ([\w-]+)\(", hlo(loss, logits.grad)))
    assert low == {"parameter", "convert"}


def converts(text, source, target):
    return len(re.findall(rf"= {target}\[[^ ]* convert\({source}\[", text))


def test_the_converts_of_einsum():
    x, weight = (torch.randn(shape).to("xla").requires_grad_() for shape in ((3, 7, 10), (15, 10)))
    with torch.autocast("xla"):
        y = torch.einsum("bsn,mn->bsm", x, weight)
    # Each operand goes down once, and the result stays down.
    assert (converts(hlo(y), "f32", "bf16"), converts(hlo(y), "bf16", "f32")) == (2, 0)
    y.backward(torch.ones(3, 7, 15, dtype=torch.bfloat16).to("xla"))
    text = hlo(y, x.grad, weight.grad)
    # The backward pass reuses those two, and each gradient comes up to its leaf's dtype.
    assert (converts(text, "f32", "bf16"), converts(text, "bf16", "f32")) == (2, 2)
    assert re.findall(r"= (\w+)\[[^ ]* dot\(", text) == ["bf16"] * 3


def test_the_converts_of_the_patched_linear():
    layer, x = torch.nn.Linear(10, 15).to("xla"), torch.randn(3, 7, 10).to("xla").requires_grad_()
    with torch.autocast("xla"):
        y = xs.xla_patched_nn_linear_forward(layer, x)
    # Input, weight and bias go down once each.
    assert (converts(hlo(y), "f32", "bf16"), converts(hlo(y), "bf16", "f32")) == (3, 0)
    y.backward(torch.ones(3, 7, 15, dtype=torch.bfloat16).to("xla"))
    text = hlo(y, x.grad, layer.weight.grad, layer.bias.grad)
    # The three gradients come up. The bias's is a sum, which goes up to accumulate and is rounded down again.
    assert (converts(text, "f32", "bf16"), converts(text, "bf16", "f32")) == (3 + 1, 3 + 1)
    assert re.findall(r"= (\w+)\[[^ ]* dot\(", text) == ["bf16"] * 3
    assert "reshape(" not in text


def test_hlo_names_each_op_and_shows_sources_only_on_request(tmp_path):
    text = hlo(torch.ones(2).to("xla").exp())
    assert 'op_type="aten__exp" op_name="aten__exp"' in text
    assert "source_file" not in text
    script = tmp_path / 'odd "name".py'
    script.write_text(
        "import torch, torch_xla\n"
        "x = torch.ones(2).to('xla').requires_grad_()\n"
        "y = x.softmax(0).sin()\n"
        "y.sum().backward()\n"
        "print(torch_xla._XLAC._get_xla_tensors_hlo([y, x.grad]))\n"
    )
    text = run_python("import runpy, sys; runpy.run_path(sys.argv[1])", script, XLA_HLO_DEBUG="1").stdout
    for opcode, line in (("exponential", 3), ("sine", 3), ("cosine", 4)):
        assert re.search(rf' {opcode}\(.*source_file=".*odd .*py" source_line={line}\b', text)


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def dot_operands(text):
    """The two operand types of each matrix product in StableHLO `text`."""
    return [tensor_types(line)[-3:-1] for line in op_lines(text, "dot|dot_general")]


def test_autocast_runs_einsum_in_bfloat16():
    """https://github.com/pytorch/xla/issues/8405"""
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    with torch.autocast("xla", dtype=torch.bfloat16):
        y = torch.einsum("bsn,mn->bsm", x.to("xla"), weight.to("xla"))

    dots = dot_operands(stablehlo(y))
    assert {element for dot in dots for _, element in dot} == {"bf16"}
    assert_matches(y, torch.einsum("bsn,mn->bsm", x.bfloat16(), weight.bfloat16()))


def test_autocast_attention_accepts_float32_mask():
    """https://github.com/pytorch/xla/issues/7177"""

    def program(device):
        attention = nn.MultiheadAttention(8, 2, batch_first=True).to(device)
        x, mask = torch.randn(2, 3, 8).to(device), torch.randn(3, 3).to(device)
        outputs = []
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype=dtype):
                y, _ = attention(x, x, x, attn_mask=mask, need_weights=False)
            assert y.dtype == dtype
            outputs.append(y)
        return outputs

    assert_program_matches(program)


def test_autocast_computes_cross_entropy_in_float32():
    """https://github.com/pytorch/xla/pull/8094"""
    linear, x = nn.Linear(4, 6).to("xla"), torch.randn(3, 4).to("xla")
    target = torch.randn(3, 6).softmax(1)
    with torch.autocast("xla", dtype=torch.bfloat16):
        logits = linear(x)
        torch_xla.sync()
        loss = F.cross_entropy(logits, target.to("xla"))

    assert logits.dtype == torch.bfloat16
    lines = op_lines(stablehlo(loss), "exponential|log|log_plus_one")
    assert {element for line in lines for _, element in tensor_types(line)} == {"f32"}
    assert_matches(loss, F.cross_entropy(logits.detach().cpu().float(), target))
