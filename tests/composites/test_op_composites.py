"""PyTorch's ops as composites."""

import re

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import composite_names, stablehlo, to_cpu

DEFAULTS = {
    "gelu": lambda x, w: F.gelu(x) * w,
    "silu": lambda x, w: F.silu(x) * w,
    "softmax": lambda x, w: x.softmax(1) * w,
    "log_softmax": lambda x, w: x.log_softmax(-1) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w, w),
    "group_norm": lambda x, w: F.group_norm(x, 2, w, w),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), w),
    "rope": lambda x, w: torch.ops.lazuli.rope(x, w.cos(), w.sin()),
    "swiglu": lambda x, w: torch.ops.lazuli.swiglu(x, x * w),
    "scaled_dot_product_attention": lambda x, w: F.scaled_dot_product_attention(x, x * w, x, is_causal=True),
    "cross_entropy_loss": lambda x, w: F.cross_entropy(x * w, x.detach().argmin(1)),
}
LOW_PRECISION = ("int_mm", "scaled_mm", "scaled_mm_v2")  # tests/ops/test_low_precision.py has these.


def run(function, device):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((3, 4, 4), (4,)))
    y = function(x, weight)
    return y, *torch.autograd.grad(y.sin().sum(), (x, weight))


def test_the_default_list_is_tested_whole():
    assert set(torch_xla.get_composites()) == {*DEFAULTS, *LOW_PRECISION, "linear_cross_entropy"}


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("selection", ["default", "0"])
def test_a_default_composite_agrees_with_eager_on_and_off(name, selection):
    with torch_xla.set_composites(selection), torch_xla.builtin_kernels(False):
        results = run(DEFAULTS[name], "xla")
        found = sorted(found.removesuffix("_data") for found in composite_names(stablehlo(*results)))
    nested = ["composite.silu", "composite.silu", "composite.silu_backward"] if name == "swiglu" else []
    assert found == ([] if selection == "0" else [*nested, f"composite.{name}", f"composite.{name}_backward"])
    torch.testing.assert_close(to_cpu(results), to_cpu(run(DEFAULTS[name], "cpu")), rtol=1e-4, atol=1e-5)


def test_equal_calls_share_a_decomposition():
    x = torch.ones(3).to("xla")
    text = stablehlo(F.gelu(F.gelu(x)), F.gelu(x, approximate="tanh"))
    assert (len(composite_names(text)), text.count("func.func private")) == (3, 2)


def test_all_covers_lowered_and_decomposed_ops_but_not_single_ones():
    def function(x, w):
        return torch.renorm(F.leaky_relu(x * w, 0.25), 2, 0, 1.5).exp()

    with torch_xla.set_composites("all"):
        results = run(function, "xla")
        text = stablehlo(*results)
    assert {"composite.leaky_relu", "composite.leaky_relu_backward", "composite.renorm"} <= set(composite_names(text))
    assert not {"composite.exp", "composite.mul"} & set(composite_names(text))
    assert re.search(r'leaky_relu".*negative_slope = 2.5', text)
    assert re.search(r'renorm" %\w+ \{.*maxnorm = 1.5', text)
    torch.testing.assert_close(to_cpu(results), to_cpu(run(function, "cpu")), rtol=1e-4, atol=1e-5)


def test_the_list_ignores_spaces_and_case_and_suggests_the_nearest_name():
    with torch_xla.set_composites(" GeLU ,, Layer_Norm"):
        assert torch_xla.get_composites() == ["gelu", "layer_norm"]
    with pytest.raises(ValueError, match=r"'sofmax'.*Did you mean 'softmax'"):
        torch_xla.set_composites("gelu,sofmax")
    assert set(torch_xla.get_composites()) == {*DEFAULTS, *LOW_PRECISION, "linear_cross_entropy"}
