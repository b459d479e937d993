"""XLA's GPU compiler accepts our modules. It compiles for a described H100, so these need no GPU."""

import gc
import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from benchmarks import described_gpu
from benchmarks.workloads import FOR_GPUS
from tests.gpu import families

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="the CUDA plugin has no wheel here"),
]


@pytest.fixture(scope="module")
def compiled():
    """Return a function that compiles in a process that gets CUDA's modules."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, use_stand_in) as process:
        yield lambda function, *args: process.submit(without_leftovers, function, *args).result()


def use_stand_in():
    os.environ.update(described_gpu.stand_in())


def without_leftovers(function, *args):
    gc.collect()
    torch_xla.sync(wait=True)  # What is still alive would be part of the next pending module.
    return function(*args)


def test_each_file_of_lowerings_has_a_family():
    files = (Path(__file__).parents[2] / "csrc" / "lowering").glob("*.cpp")
    assert {file.stem for file in files if re.search("LOWER|kLowerings", file.read_text())} - {"lowering"} == set(
        families.FAMILIES
    )


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_of_lowerings_compiles(compiled, name):
    assert compiled(families.compiled, name)[1].kernels()


@pytest.mark.parametrize("name", FOR_GPUS)
def test_a_workload_is_one_cuda_graph_between_loops_without_wide_products_or_indices(compiled, name):
    module, program = compiled(families.compiled, name)
    assert sum(program.kernels().values()) > program.peak_bytes > 0
    loops = program.hlo.count(" while(")  # Over the loss's chunks and attention's blocks.
    assert program.hlo.count("known_trip_count") == loops  # Or the host would wait for each condition.
    assert program.launches == 1 + 2 * loops
    assert not re.findall(r"[fsu]64\[(?:\d+,)*\d{5,}[\d,]*\]", program.hlo)
    wide = re.findall(r"dot_general .*\(tensor<\d+x\d+xbf16>, tensor<\d+x\d+xbf16>\) -> tensor<\w+xf32>", module)
    assert len(wide) == ("linear_cross_entropy_backward" in module)  # It sums its weight's gradient over the chunks.


def compile_pending(function, *shapes, dtype=torch.float32):
    """Compile a function of inputs of these shapes, with its backward pass."""
    inputs = [torch.randn(shape).to("xla", dtype).requires_grad_() for shape in shapes]
    result = function(*inputs)
    result.backward(torch.randn(result.shape).to("xla", result.dtype))
    return described_gpu.compile_module(torch_xla._XLAC.pending_module())


def epilogues(activation, shape, dtype):
    """Beside the activated Linear is another of the same input, as in a gated MLP."""

    def layers(x, weight, bias, other):
        y = F.linear(x, weight, bias)
        return F.linear(x, other, bias) * (y.relu() if activation == "relu" else F.gelu(y, approximate=activation))

    program = compile_pending(layers, shape, (128, shape[-1]), (128,), (128, shape[-1]), dtype=dtype)
    return sorted(set(re.findall(r'"epilogue":"(\w+)"', program.hlo)) - {"DEFAULT"})


@pytest.mark.parametrize(
    ("activation", "shape", "dtype", "expected"),
    [
        ("tanh", (4, 16, 32), torch.bfloat16, ["BIAS", "BIAS_GELU_AUX"]),
        ("tanh", (16, 16), torch.float32, ["BIAS", "BIAS_GELU_AUX"]),
        ("relu", (2, 3, 8, 64), torch.float16, ["BIAS", "BIAS_RELU"]),
        ("none", (16, 16), torch.bfloat16, ["BIAS"]),
    ],
)
def test_activations_reach_the_products_epilogue(compiled, activation, shape, dtype, expected):
    assert compiled(epilogues, activation, shape, dtype) == expected


def gelus_in_low_precision():
    x, weight = (torch.ones(64, 64).to("xla", torch.bfloat16) for _ in range(2))
    inputs = [x, F.linear(x[:1], weight), F.linear(x, weight) * 2, torch.addmm(x, x, weight), F.linear(x, weight)[1:]]
    _results = [F.gelu(each, approximate="tanh") for each in inputs]
    return re.findall(r"stablehlo.tanh .*bf16", torch_xla._XLAC.pending_module())


def test_a_gelu_that_no_library_will_take_stays_in_float32(compiled):
    assert compiled(gelus_in_low_precision) == []


def bytes_moved_by_norm(name):
    """In units of its input, which is channels last as after a convolution."""
    x = torch.ones(64, 56, 56, 64).to("xla", torch.bfloat16)
    image = x.permute(0, 3, 1, 2)
    norms = {
        "layer": lambda: F.layer_norm(x.view(-1, 1024), [1024]),
        "batch": lambda: F.batch_norm(image, None, None, training=True).permute(0, 2, 3, 1).contiguous(),
    }
    y = norms[name]()
    moved = described_gpu.compile_module(torch_xla._XLAC.pending_module()).kernels()
    return sum(size for kernel, size in moved.items() if "reduce" in kernel) / y.nbytes


@pytest.mark.parametrize("name", ["layer", "batch"])
def test_a_norms_statistics_read_their_input_once(compiled, name):
    assert 1 <= compiled(bytes_moved_by_norm, name) < 1.2


def wide_arrays_of_dropout_and_pooling():
    def layers(x):
        pooled = F.max_pool2d(F.dropout(x), 3, 2), F.adaptive_max_pool2d(x, 7), F.adaptive_avg_pool2d(x, 13)
        return sum(each.sum() for each in (*pooled, F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)))

    return re.findall(r"[fsu]64\[(?:\d+,[\d,]*|\d\d+)\]", compile_pending(layers, (4, 8, 32, 32)).hlo)


def test_dropout_and_pooling_have_no_64_bit_arrays(compiled):
    assert compiled(wide_arrays_of_dropout_and_pooling) == []


def kernels_of_convolutions(autocast):
    sizes = [(16, 48, 3), (48, 80, 1), (80, 24, 5)]
    model = torch.nn.Sequential(*(torch.nn.Conv2d(*size, bias=False) for size in sizes)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter] = {"momentum_buffer": torch.zeros(parameter.shape).to("xla")}
    with torch.autocast("xla", enabled=autocast):
        model(torch.ones(7, 16, 19, 19).to("xla")).square().sum().backward()
    optimizer.step()
    hlo = described_gpu.compile_module(torch_xla._XLAC.pending_module()).hlo
    return re.findall(r"\w+\[(\d+),[\d,]*\]\S* transpose\(", hlo)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_step_transposes_images_and_no_weight(compiled, autocast):
    assert set(compiled(kernels_of_convolutions, autocast)) == {"7"}


def test_the_gpu_check_passes_on_the_plugin(tmp_path):
    command = [sys.executable, "-m", "tests.gpu.check", "--plugin", "--minutes", "20", "--output", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + "".join(path.read_text()[-2000:] for path in tmp_path.glob("*.log"))
    report = (tmp_path / "report.md").read_text()
    assert report in result.stdout
    for row in ("replayed steps give eagers weights | passed", "launch counts the gpus | skipped", "| `mlp` | **"):
        assert row in report


def barriers_in_a_chain(width, with_products):
    x = weight = torch.ones(width, width).to("xla")
    for _ in range(100):
        x = (x @ weight if with_products else x).sin()
    return len(re.findall(r"optimization_barrier .*tensor<\d", torch_xla._XLAC.pending_module()))


def test_barriers_cut_only_chains_that_could_become_one_fusion(compiled):
    assert compiled(barriers_in_a_chain, 64, True) == 0
    assert compiled(barriers_in_a_chain, 64, False) == 1
    assert compiled(barriers_in_a_chain, 1, True) == 3


def precisions(allow_products, allow_convolutions):
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allow_products, allow_convolutions
    x = torch.ones(2, 2, 4, 4).to("xla")
    _results = x @ x, torch.conv2d(x, x)
    return re.findall(r"precision(?: = \[| )([A-Z]+)", torch_xla._XLAC.pending_module())[:2]


def test_float32_products_follow_pytorchs_flags(compiled):
    assert compiled(precisions, False, True) == ["HIGHEST", "HIGH"]
    assert compiled(precisions, True, False) == ["HIGH", "HIGHEST"]
