"""Invalid calls that are too large for a full dry run on the CPU. Whether a call raises must not depend on its size.

A `Variant` holds only indices, from which each process builds the sample, so that no tensor is pickled. Eager runs in a
process of its own, since it does not check everything either, and may crash.
"""

import dataclasses
import functools
import itertools
import math
import resource
import warnings

import psutil
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_xla
from tests.opinfo import forms
from tests.opinfo.database import SampleInput
from tests.opinfo.runner import OPS, Result, describe, draw_samples
from tests.opinfo.worker import Crash

ELEMENTS = 40_000  # More than kDryRunElements, in shape_inference.cpp.
MAX_ELEMENTS = 2_000_000
EAGER_MEMORY = 1 << 30
# How many valid samples of an op are mutated, and in how many enlargements each.
SAMPLES, ENLARGEMENTS = 3, 2


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    valid: bool  # Whether it starts from a valid sample or from an error input.
    source: int
    enlargement: int
    mutation: int | None = None

    def sample(self):
        sample = enlargements(self.name, self.valid, self.source)[self.enlargement]
        return sample if self.mutation is None else mutations(sample)[self.mutation]()


@functools.lru_cache(1)
def sources(name, valid):
    op = OPS[name]
    if valid:
        dtype = next((dtype for dtype in (torch.float32, torch.int64) if op.supports_dtype(dtype, "cpu")), None)
        samples = draw_samples(op, dtype, SAMPLES, seed=0)[0] if dtype else []
    else:
        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)  # It fills `torch.empty`, so that both sides have the same data.
        samples = [error.sample_input for error in op.error_inputs("cpu")] if op.error_inputs_func else []
        torch.use_deterministic_algorithms(False)
    return [sample for sample in samples if all(map(is_plain, forms.tensors(forms.arguments(sample))))]


def is_plain(x):
    return x.layout == torch.strided and x.device.type == "cpu"


def tiled(x, factors):
    """Repeats x, with new leading dimensions if there are more factors. Expanded dimensions keep a stride of 0."""
    x = x.detach()[(None,) * (len(factors) - x.ndim)]
    shape = [size * factor for size, factor in zip(x.shape, factors, strict=True)]
    expanded = [stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    x = x[tuple(slice(0, 1) if flag else slice(None) for flag in expanded)]
    return x.repeat([1 if flag else factor for flag, factor in zip(expanded, factors, strict=True)]).expand(shape)


def growths(tensors):
    """Ways to enlarge a call. Each says, for a tensor, which of its dimensions grow."""
    for size in sorted({size for x in tensors for size in x.shape} - {0}):
        yield lambda x, size=size: [ours == size for ours in x.shape]
    for grows in (lambda x: True, lambda x: x is tensors[0], lambda x: x is tensors[-1]):
        for dim in (0, -1):
            yield lambda x, grows=grows, dim=dim: [grows(x) and i == dim % x.ndim for i in range(x.ndim)]
        yield lambda x, grows=grows: [True] * grows(x) + [False] * x.ndim


@functools.lru_cache(1)
def enlargements(name, valid, source):
    sample = sources(name, valid)[source]
    tensors, found = forms.tensors(forms.arguments(sample)), {}
    for growth in growths(tensors):
        needed = [(ELEMENTS / x.numel()) ** (1 / sum(growth(x))) for x in tensors if x.numel() and any(growth(x))]
        factor = math.ceil(min(needed, default=1))
        factors = tuple(tuple(factor if grows else 1 for grows in growth(x)) for x in tensors)
        total = sum(x.numel() * math.prod(each) for x, each in zip(tensors, factors, strict=True))
        if ELEMENTS <= total <= MAX_ELEMENTS and factors not in found:
            large = {id(x): tiled(x, each) if each else x.detach() for x, each in zip(tensors, factors, strict=True)}
            found[factors] = forms.transform(sample, lambda x, large=large: large.get(id(x), x))
    return list(found.values())


def replacements(x):
    """Functions that give a value which is likely to be wrong in place of x."""
    if isinstance(x, torch.Tensor):
        yield from (lambda dtype=dtype: x.to(dtype) for dtype in (torch.float64, torch.int64, torch.bool))
        yield lambda: x.unsqueeze(0)
        for dim in sorted({0, 1, x.ndim - 1} & {dim for dim in range(x.ndim) if x.shape[dim]}):
            yield lambda dim=dim: torch.cat([x, x.narrow(dim, 0, 1)], dim)
            yield lambda dim=dim: x.narrow(dim, 0, x.shape[dim] - 1).clone()
            yield lambda dim=dim: x.select(dim, 0).clone()
    elif isinstance(x, int | float) and not isinstance(x, bool):
        yield from (lambda value=value: type(x)(value) for value in (-100, -1, 0, 100) if value != x)


def mutations(sample):
    """Functions that each give the sample with one argument changed."""
    leaves, structure = tree_flatten(forms.arguments(sample))

    def mutated(i, replacement):
        first, args, kwargs = tree_unflatten([*leaves[:i], replacement(), *leaves[i + 1 :]], structure)
        return SampleInput(first, args=args, kwargs=kwargs)

    return [functools.partial(mutated, i, new) for i, leaf in enumerate(leaves) for new in replacements(leaf)]


@functools.cache
def limit_memory():
    limit = psutil.Process().memory_info().vms + EAGER_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def eager_error(op, sample):
    try:
        forms.values(op, forms.copy_to(op, sample, "cpu"))
    except Exception as error:
        return error
    return None


def eager_outcome(variant):
    """`accepted`, `too large`, or what eager finds wrong: the `arguments`, or the `data` if other values pass."""
    limit_memory()
    op, sample = OPS[variant.name], variant.sample()
    with warnings.catch_warnings(action="ignore"):
        if (error := eager_error(op, sample)) is None:
            return "accepted", ""
        message = " ".join(str(error).split())[:150]
        if isinstance(error, MemoryError) or "allocate memory" in message or "bad_alloc" in message:
            return "too large", message
        for fill in (0, 1):
            filled = forms.copy_to(op, sample, "cpu")
            for x in forms.tensors(forms.arguments(filled)):
                x.detach().fill_(fill)
            if eager_error(op, filled) is None:
                return "data", message
        return "arguments", message


def check_refusal(variant, cause, message):
    """A failure, or None. Wrong arguments must raise at the call, and wrong data when the result is read."""
    op, sample = OPS[variant.name], variant.sample()
    with warnings.catch_warnings(action="ignore"):
        try:
            outputs = forms.values(op, forms.copy_to(op, sample, "xla"))
            if cause == "data":
                torch_xla.sync()
                for output in forms.tensors(outputs):
                    output.cpu()
        except Exception:
            return None
    return describe(f"large call with wrong {cause}", AssertionError(f"nothing was raised; eager: {message}"), sample)


def check(name, valid, eager, device):
    """Checks an op's error inputs, or mutations of its valid samples, with a worker for each side."""
    result = Result(name, "mutated" if valid else "enlarged")

    def outcome(variant):
        try:
            return eager.call(eager_outcome, variant)
        except Crash:
            return "crashed", ""

    def variants(source):
        large = [Variant(name, valid, source, i) for i in range(len(enlargements(name, valid, source)))]
        if not valid:
            return large
        accepted = itertools.islice((each for each in large if outcome(each)[0] == "accepted"), ENLARGEMENTS)
        return [
            dataclasses.replace(each, mutation=i) for each in accepted for i in range(len(mutations(each.sample())))
        ]

    for variant in itertools.chain.from_iterable(map(variants, range(len(sources(name, valid))))):
        cause, message = outcome(variant)
        if cause not in ("arguments", "data"):
            continue
        result.calls += 1
        try:
            failure = device.call(check_refusal, variant, cause, message)
        except Crash as crash:
            failure, result.crashed = describe("crash", crash, variant.sample()), True
        result.failures += [failure] if failure else []
    return result
