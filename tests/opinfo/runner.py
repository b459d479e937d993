"""Checks one OpInfo in one dtype. Its calls are recorded in batches, so that they share compiles."""

import collections
import dataclasses
import random
import re
import warnings
import zlib
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_xla
from tests.helpers import on_a_plugin
from tests.opinfo import forms, ties
from tests.opinfo.compare import assert_same
from tests.opinfo.database import SampleInput, op_db
from tests.opinfo.exceptions import UNINITIALIZED, why_call_may_fall_back, why_fallback, why_refused
from torch_xla.debug import metrics

OPS = {op.full_name: op for op in op_db if not op.name.startswith("jiterator")}  # Those need CUDA in eager too.
DTYPES = ("float32", "bfloat16", "int64", "bool")
FORMS = {
    "values": forms.values,
    "gradients": forms.gradients,
    "non-contiguous": forms.values,
    "in-place": forms.in_place,
    "out=": forms.out,
}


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


class FallbackReasons(TorchDispatchMode):
    """Collects the listed reasons that hold for the ATen calls of an eager run."""

    def __init__(self):
        super().__init__()
        self.reasons = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if reason := why_call_may_fall_back(function.name(), args, kwargs or {}):
            self.reasons.add(reason)
        return function(*args, **(kwargs or {}))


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


def cases(op, dtype, limit, seed, all_forms):
    """Every sample is checked for values and gradients. Unless `all_forms`, the other forms are dealt round-robin."""
    samples, differentiable = draw_samples(op, dtype, limit, seed)
    others = ["non-contiguous"] + ["in-place"] * bool(op.inplace_variant) + ["out="] * op.supports_out
    for i, sample in enumerate(samples):
        deterministic = is_deterministic(op, sample)
        extra = others if all_forms else others[i % len(others) :: len(samples)]
        for label in ["values"] + ["gradients"] * differentiable + extra:
            if case := case_of(label, sample, deterministic):
                yield case


def case_of(label, sample, deterministic):
    if label == "in-place" and sample.broadcasts_input:
        return None
    return Case(
        label, FORMS[label], forms.noncontiguous(sample) if label == "non-contiguous" else sample, deterministic
    )


def refusal(op, case):
    """What eager raises, or None."""
    try:
        case.form(op, forms.copy_to(op, case.sample, "cpu"))
    except Exception as error:
        return error
    return None


def is_lossy_write(error):
    """Whether eager refused to write a result into a narrower kind of dtype, as `sin_` into integers."""
    return bool(re.search("can't be cast to the desired output type|result requires dtype", str(error)))


def substitute(op, dtype, label, seed):
    """A replacement for cases that eager refused: one of the same form, from any sample of the op; or None."""
    for sample in draw_samples(op, dtype, None, seed)[0]:
        case = case_of(label, sample, deterministic=False)
        if case and ((error := refusal(op, case)) is None or is_lossy_write(error)):
            return dataclasses.replace(case, compare_values=is_deterministic(op, sample))
    return None


def describe(label, error, sample):
    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    message = " ".join(str(error).split())[:300]
    return f"{label}: {type(error).__name__}: {message} | {forms.arguments(forms.transform(sample, brief))}"


def check_fallbacks(op, case, result):
    """A fallback is excused if it is listed, and its reason holds for this call."""
    if not (fallbacks := metrics.executed_fallback_ops()):
        return
    result.fallbacks = sorted({*result.fallbacks, *fallbacks})
    with FallbackReasons() as eager:
        on_cpu(case.form, op, case.sample)
    for fallback in fallbacks:
        if why_fallback(fallback) not in eager.reasons:
            result.failures.append(describe("fallback", AssertionError(f"{fallback}, in {case.label}"), case.sample))


def record(op, case, result, recorded):
    """Makes the call on both sides. Returns eager's error if that leaves nothing to compare."""
    try:
        expected = case.form(op, forms.copy_to(op, case.sample, "cpu"))
    except Exception as error:
        if not is_lossy_write(error):
            return error
        expected = error
    result.calls += 1
    metrics.clear_counters()
    try:
        actual = case.form(op, forms.copy_to(op, case.sample, "xla"))
        assert not isinstance(expected, Exception), f"nothing was raised; eager: {expected}"
        recorded.append((case, actual, expected))
    except Exception as error:
        if not (isinstance(expected, Exception) and isinstance(error, type(expected))):
            result.failures.append(describe(case.label, error, case.sample))
    check_fallbacks(op, case, result)
    return None


def compare(op, dtype, case, actual, expected):
    def compute_exact():
        return next(iter(on_cpu(case.form, op, case.sample, widen=dtype)), None)

    if on_a_plugin() and op.name in ties.UP_TO_SIGN and case.form is not forms.gradients:
        actual, expected = (ties.without_signs(op, side) for side in (actual, expected))
    if ties.may_differ(op, case.form, case.sample):
        actual, expected = (ties.canonical(op, case.form, case.sample, side) for side in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert_same(actual, expected, dtype, case.compare_values, compute_exact)


def check_results(op, dtype, all_cases, seed, result):
    recorded, refusals = [], collections.defaultdict(list)
    for count, case in enumerate(all_cases, 1):
        refusals[case.label].append(record(op, case, result, recorded))
        if count % 64 == 0:  # Some ops have thousands of calls, and XLA takes minutes for a graph of all of them.
            torch_xla.sync()
    # A form that eager always refuses checks nothing, which may well be this harness's fault.
    for label, errors in refusals.items():
        if not all(errors):
            if why_refused(result.name, label):
                result.failures.append(f"stale exception: eager accepts {label}")
        elif case := substitute(op, dtype, label, seed):
            record(op, case, result, recorded)
        elif not why_refused(result.name, label):
            result.failures.append(f"unchecked {label}: eager refuses every sample: {errors[0]!r:.300}")
    torch_xla.sync()
    for case, actual, expected in recorded:
        try:
            compare(op, dtype, case, actual, expected)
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


def check(name, dtype_name, limit=None, seed=0, all_forms=False):
    """Checks up to `limit` samples, drawn with `seed`. The error inputs, which have no dtype, count as float32."""
    op, dtype, result = OPS[name], getattr(torch, dtype_name), Result(name, dtype_name)
    with warnings.catch_warnings(action="ignore"):
        try:
            check_results(op, dtype, cases(op, dtype, limit, seed, all_forms), seed, result)
            if dtype == torch.float32:
                check_errors(op, result)
        except Exception as error:
            result.failures.append(f"run: {type(error).__name__}: {' '.join(str(error).split())[:600]}")
    return result
