"""Checks one OpInfo in one dtype. All its calls are recorded before one `sync()`, so that they share a compile."""

import dataclasses
import random
import warnings
import zlib
from collections.abc import Callable

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._python_dispatch import TorchDispatchMode

import torch_xla
from tests.opinfo import forms
from tests.opinfo.compare import assert_same
from tests.opinfo.exceptions import UNINITIALIZED
from torch_xla.debug import metrics

OPS = {op.full_name: op for op in op_db}
DTYPES = ("float32", "bfloat16", "int64", "bool")


@dataclasses.dataclass
class Result:
    name: str
    dtype: str
    calls: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    crashed: bool = False


@dataclasses.dataclass
class Case:
    label: str
    form: Callable
    sample: SampleInput
    compare_values: bool


def jobs(names, dtypes):
    """The pairs of an op's name and a dtype that eager supports."""
    return [
        (name, dtype) for dtype in dtypes for name in names if OPS[name].supports_dtype(getattr(torch, dtype), "cpu")
    ]


class RandomnessDetector(TorchDispatchMode):
    """Looks at the generator around each op, since OpInfo restores its state after the whole call."""

    drew = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in function.tags else None
        result = function(*args, **(kwargs or {}))
        self.drew |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def on_cpu(form, op, sample, widen=None):
    """A list that holds eager's result, or an empty one if eager refuses the call."""
    try:
        return [form(op, forms.copy_to(op, sample, "cpu", widen))]
    except Exception:
        return []


def is_deterministic(op, sample):
    with RandomnessDetector() as detector:
        on_cpu(forms.values, op, sample)
    return not detector.drew and op.name not in UNINITIALIZED


def draw_samples(op, dtype, limit, seed):
    seed = zlib.crc32(f"{op.full_name} {seed}".encode())
    torch.manual_seed(seed)
    random.seed(seed)
    differentiable = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False))
    return random.Random(seed).sample(samples, min(len(samples), limit or len(samples))), differentiable


def cases(op, dtype, limit, seed):
    """Every sample is checked for values and gradients. They take turns at the other forms."""
    samples, differentiable = draw_samples(op, dtype, limit, seed)
    others = ["non-contiguous"] + ["in-place"] * bool(op.inplace_variant) + ["out="] * op.supports_out
    for i, sample in enumerate(samples):
        deterministic = is_deterministic(op, sample)
        turn = others[i % len(others) :: len(samples)] if len(samples) < len(others) else [others[i % len(others)]]
        yield Case("values", forms.values, sample, deterministic)
        if differentiable:
            yield Case("gradients", forms.gradients, sample, deterministic)
        if "non-contiguous" in turn:
            yield Case("non-contiguous", forms.values, forms.noncontiguous(sample), deterministic)
        if "in-place" in turn and not sample.broadcasts_input:
            yield Case("in-place", forms.in_place, sample, deterministic)
        if "out=" in turn:
            yield Case("out=", forms.out, sample, deterministic)


def describe(label, error, sample):
    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    message = " ".join(str(error).split())[:300]
    return f"{label}: {type(error).__name__}: {message} | {forms.arguments(forms.transform(sample, brief))}"


def check_results(op, dtype, all_cases, result):
    recorded = []
    for case in all_cases:
        for expected in on_cpu(case.form, op, case.sample):
            result.calls += 1
            try:
                recorded.append((case, case.form(op, forms.copy_to(op, case.sample, "xla")), expected))
            except Exception as error:
                result.failures.append(describe(case.label, error, case.sample))
    torch_xla.sync()
    for case, actual, expected in recorded:

        def compute_exact(case=case):
            return next(iter(on_cpu(case.form, op, case.sample, widen=dtype)), None)

        try:
            assert_same(actual, expected, dtype, case.compare_values, compute_exact)
        except Exception as error:
            result.failures.append(describe(case.label, error, case.sample))


def check_errors(op, result):
    """Where eager raises, we must raise the same type, at the latest when the result is read."""
    for error_input in op.error_inputs("cpu") if op.error_inputs_func else ():
        sample = error_input.sample_input
        if on_cpu(forms.call, op, sample):
            continue
        result.calls += 1
        try:
            outputs = forms.call(op, forms.copy_to(op, sample, "xla"))
            torch_xla.sync()
            for output in forms.tensors(outputs):
                output.cpu()
            problem = AssertionError("nothing was raised")
        except error_input.error_type:
            continue
        except Exception as error:
            problem = error
        label = f"error input (expected {error_input.error_type.__name__}: {error_input.error_regex})"
        result.failures.append(describe(label, problem, sample))


def check(name, dtype_name, limit=None, seed=0):
    """Checks up to `limit` samples, drawn with `seed`. The error inputs, which have no dtype, count as float32."""
    op, dtype, result = OPS[name], getattr(torch, dtype_name), Result(name, dtype_name)
    metrics.clear_all()
    with warnings.catch_warnings(action="ignore"):
        try:
            check_results(op, dtype, cases(op, dtype, limit, seed), result)
            result.fallbacks = sorted(metrics.executed_fallback_ops())
            if dtype == torch.float32:
                check_errors(op, result)
        except Exception as error:
            result.failures.append(f"run: {type(error).__name__}: {' '.join(str(error).split())[:600]}")
    return result
