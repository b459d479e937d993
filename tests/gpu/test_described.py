"""XLA's GPU compiler accepts our modules. It compiles for a described H100, so these need no GPU."""

import gc
import importlib.util
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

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
    """Return a function that compiles in a process whose platform is an accelerator's."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, use_stand_in) as process:
        yield lambda function, *args: process.submit(without_leftovers, function, *args).result()


def use_stand_in():
    os.environ.update(described_gpu.stand_in())


def without_leftovers(function, *args):
    gc.collect()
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
def test_a_workload_compiles_without_wide_products_or_indices(compiled, name):
    module, program = compiled(families.compiled, name)
    assert sum(program.kernels().values()) > program.peak_bytes > 0
    assert not re.findall(r"[fs]64\[(?:\d+,)*\d{5,}[\d,]*\]", program.hlo)
    assert not re.findall(r"dot_general .*\(tensor<\d+x\d+xbf16>, tensor<\d+x\d+xbf16>\) -> tensor<\w+xf32>", module)


def barriers_in_a_chain(width, with_products):
    x = weight = torch.ones(width, width).to("xla")
    for _ in range(100):
        x = (x @ weight if with_products else x).sin()
    return torch_xla._XLAC.pending_module().count("optimization_barrier")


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
