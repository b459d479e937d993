"""What decoding needs: products that read narrow weights as they are, attention for one query, and a growing cache."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import TOLERANCE, assert_same_as_cpu, run_python

pytestmark = pytest.mark.cpu_platform("the built-in kernels")


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def kernels_of(program, **tolerance):
    with torch_xla.composite_report() as report:
        assert_same_as_cpu(program, **tolerance)
    return {row.name.removeprefix("composite.") for row in report if row.kernel}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_int8_weights_are_not_converted_first(tier, rows, dtype):
    def program(device):
        x, weight = (torch.randn(rows, 333) / 1000).to(device, dtype), int8(333, 333).to(device)
        return x @ weight.T.to(dtype), x @ weight.to(dtype), F.linear(x[None], weight[:99].to(dtype), x[0, :99])

    assert kernels_of(program, **TOLERANCE[dtype]) == {"int8_weight_mm", "int8_weight_linear"}


@pytest.mark.parametrize("rows", [1, 17])
def test_products_of_int8_are_exact(tier, rows):
    def program(device):
        a, b = int8(rows, 5000).clamp_max(-100).to(device), int8(67, 5000).clamp_max(-100).to(device)
        return torch._int_mm(a, b.T), a.int() @ b.T.int()

    assert kernels_of(program, rtol=0, atol=0) == {"int_mm"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 3])
def test_few_rows_times_a_matrix_in_either_order(tier, rows, dtype):
    def program(device):
        x, weight = (torch.randn(rows, 701) / 26).to(device, dtype), torch.randn(701, 701).to(device, dtype)
        return F.linear(x, weight[:-2], x[0, 2:]), torch.addmm(x, x, weight, alpha=2, beta=3)

    assert kernels_of(program, **TOLERANCE[dtype]) == {"linear", "addmm"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("policy_name", ["auto", "always"])
def test_a_growing_cache(policy, policy_name, dtype):
    def program(device):
        cache, results = torch.randn(2, 2, 700, 32).to(device, dtype), []
        for step in range(100 if policy_name == "auto" else 3):
            query = torch.randn(2, 4, 1, 32).to(device, dtype)
            cache = torch.cat([cache, query[:, :2]], 2)
            mask = (torch.arange(cache.shape[2]) > 100).to(device)[None] if step % 2 else None
            results.append(F.scaled_dot_product_attention(query, cache, cache, mask, enable_gqa=True).cpu())
            if step % 30 == 1:  # One that is kept, appended to twice, or written to must not change another.
                results += [cache, torch.cat([cache, -query[:, 2:]], 2).add_(1)]
        return results, cache

    policy(policy_name)
    assert_same_as_cpu(program, **TOLERANCE[dtype])


def test_a_large_cache_is_not_copied_at_each_token():
    source = """
        import re, torch, torch_xla
        def reset_and_grow(cache):
            open("/proc/self/clear_refs", "w").write("5")
            before = peak()
            for _ in range(9):
                cache[0] = torch.cat([cache[0], torch.ones(1, 8, 1, 128).to("xla")], 2)
                torch_xla.sync(wait=True)
            return peak() - before
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        cache = [torch.ones(1, 8, 16384, 128).to("xla")]
        reset_and_grow(cache)
        torch.xla.empty_cache()
        print(reset_and_grow(cache))
    """
    assert int(run_python(source, XLA_COMPILE_POLICY="auto").stdout) < 32  # It has 64 MiB.


def test_small_calls_import_neither_dynamo_nor_sympy():
    source = """
        import sys, torch
        x = torch.randn(20, 16).to("xla")
        print(x.std(), x.isnan().any(), x.quantile(0.9), x.softmax(1), torch.cdist(x, x), torch.fft.rfft(x))
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """
    run_python(source, XLA_COMPILE_POLICY="auto")
