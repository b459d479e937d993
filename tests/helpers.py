"""Comparisons with eager PyTorch, readers of metrics and StableHLO, and a way to run code in a fresh process."""

import os
import re
import subprocess
import sys
import textwrap

import torch
from torch.utils import _pytree as pytree

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

EXACT = {"rtol": 0, "atol": 0}
TOLERANCE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-5},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
}


def on_a_plugin():
    return torch_xla.runtime.device_type() != "CPU"


def to_cpu(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def assert_same_as_cpu(program, **tolerance):
    """Run `program(device)` under one seed on the CPU and on the device, and compare what it returns."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    actual = program("xla")
    torch_xla.sync()
    torch.testing.assert_close(to_cpu(actual), to_cpu(expected), **tolerance)


def assert_matches(actual, expected, **tolerance):
    """Compare device tensors with CPU tensors: placement, shape, dtype and values."""
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, **tolerance)
        return
    assert isinstance(actual, torch.Tensor)
    assert actual.device.type == "xla"
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    tolerance = tolerance or TOLERANCE.get(expected.dtype, EXACT)
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), **tolerance)


def assert_program_matches(program, **tolerance):
    """Like `assert_same_as_cpu`, but with `assert_matches`: every result must be a tensor on the device."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    actual = program("xla")
    torch_xla.sync()
    assert_matches(actual, expected, **tolerance)


def gradients_of(module):
    return [parameter.grad for parameter in module.parameters()]


def results_and_gradients(function, inputs, device, gradients):
    inputs = [x.to(device, copy=True).requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    results = pytree.tree_leaves(function(*inputs))
    outputs = [y for y in results if y.requires_grad]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(device) for y in outputs]
    return results + list(torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], weights))


def assert_matches_eager(function, *inputs, gradients=True):
    """The results, and the gradients of the floating inputs, equal eager's, and no op falls back."""
    expected = results_and_gradients(function, inputs, "cpu", gradients)
    met.clear_all()
    actual = results_and_gradients(function, inputs, "xla", gradients)
    torch_xla.sync()
    assert not met.executed_fallback_ops()
    for ours, eagers in zip(actual, expected, strict=True):
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if eagers.dtype in (torch.float32, torch.complex64) else {}
        torch.testing.assert_close(ours.cpu(), eagers, equal_nan=True, **tolerance)


def times(metric):
    """How many samples the metric has: for `ExecuteTime`, the number of executions."""
    data = met.metric_data(metric)
    return data[0] if data else 0


def compiles():
    return times("CompileTime") + times("BackgroundCompileTime")


def hlo(*tensors):
    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))


def stablehlo(*tensors):
    return xm.get_stablehlo(list(tensors))


def composite_names(text):
    return re.findall(r'stablehlo\.composite "([^"]+)"', text)


def op_lines(text, op):
    """The lines of StableHLO `text` that hold an op matching the pattern `op`."""
    return re.findall(rf"^.*\bstablehlo\.(?:{op})\b.*$", text, re.MULTILINE)


def tensor_types(line):
    """The (shape, element type) of each tensor type on a line, operands first."""
    return [
        (tuple(int(size) for size in sizes.split("x")[:-1]), element)
        for sizes, element in re.findall(r"tensor<((?:\d+x)*)(\w+)>", line)
    ]


def run_python(source, *arguments, check=True, **environment):
    """Run the source in a new interpreter, with these extra environment variables."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert not check or result.returncode == 0, result.stderr
    return result
