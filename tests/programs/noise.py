"""Runs eager as another correct implementation might: Monte Carlo arithmetic on the inexact ops.

An exact op is left alone, so what is exact in eager stays exact. Any other op is computed in float32 or float64, from
operands and to results that are off by a few ULPs. That happens below autograd, so it covers gradients too.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# Ops that move or select data, or are one correctly rounded operation. Views are exact too.
EXACT = """
    _to_copy _unsafe_view abs adaptive_max_pool2d adaptive_max_pool3d add amax amin cat ceil clamp clamp_min clone
    constant_pad_nd copy cummax diagonal_backward embedding empty empty_like fill flip floor full full_like gather index
    index_copy index_fill index_select kthvalue masked_fill max max_pool2d_with_indices max_pool3d_with_indices maximum
    median min minimum mul nan_to_num neg new_empty new_empty_strided new_zeros ones_like reflection_pad1d
    reflection_pad2d reflection_pad3d relu repeat replication_pad1d replication_pad2d replication_pad3d roll round rsub
    scalar_tensor scatter scatter_reduce select_backward sgn sign slice_backward sort squeeze stack sub
    threshold_backward topk tril triu trunc unsqueeze upsample_nearest1d upsample_nearest2d upsample_nearest3d where
    zero zeros zeros_like
"""
# These subtract terms as large as their first operand, so a result near zero has an error of that scale.
CANCELLING = {"gelu", "gelu_backward", "silu_backward", "mish_backward"}
# The logarithm of a sum near 1 has the sum's error, however small it is itself.
LOGARITHMS_OF_SUMS = {"_log_softmax", "logsumexp", "logcumsumexp"}
# In low precision, attention rounds its weights before it sums with them. That is like rounding these operands again.
ROUNDED_OPERANDS = {
    "_scaled_dot_product_flash_attention_for_cpu": (2,),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (0, 3, 4),
}
# The error of one function, in units of epsilon. A sum adds the square root of its length.
ROUNDINGS = 4


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def is_exact(op, name, args, kwargs):
    if name in ("index_put", "_index_put_impl"):
        return not any(argument is True for argument in args[3:4])
    if name == "pow":
        return not isinstance(args[1], torch.Tensor) and args[1] in (1, 2)
    return op.is_view or (name in EXACT.split() and kwargs.get("alpha", 1) == 1)


def terms(operands, results):
    """About how many terms one result sums."""
    longest = max((size for x in operands for size in x.shape), default=1)
    return max(longest, max((x.numel() for x in operands), default=1) // max(1, results[0].numel()))


def shift_of_layer_norm(args, results):
    """ATen scales the input and its mean apart and then subtracts them, so a result has one rounding of this size."""
    weight, (_, mean, inverse_deviation) = args[2], results
    return (mean.double() * inverse_deviation * (1 if weight is None else weight)).nan_to_num(0, 0, 0)


def meets_non_finite(args):
    """Where a convolution's weight gradient sums a NaN or inf that is not just multiplied by the padding."""
    grad, image = (1 + (~x.isfinite()).double() for x in args[:2])
    sums = [
        torch.ops.aten.convolution_backward(*pair, args[2].double(), *args[3:-1], (False, True, False))[1]
        for pair in ((grad, image), (torch.ones_like(grad), torch.ones_like(image)))
    ]
    return sums[0] != sums[1]


class Noise(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.wide = (torch.float64, torch.float32)[seed % 2]
        self.drops = seed % 4 in (1, 2)  # Whether a term that may as well be zero is zero.
        self.non_finite = {2: torch.nan, 3: torch.inf, 4: -torch.inf}.get(seed % 7)
        # Weak noise keeps or creates ties, which strong noise always breaks.
        self.strength = (1, 1, 1, 1 / 4, 1 / 16)[seed % 5]

    def uniform(self, x):
        return torch.empty(x.shape).uniform_(-self.strength, self.strength, generator=self.generator).double()

    def operand(self, x, error, wide):
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return wide
        if not is_float(x):
            return x.clone() if isinstance(x, torch.Tensor) else x
        noise = self.uniform(x)
        # The sign of a zero that comes from a maximum or a sum is unspecified, and division would show it.
        return (x.double() * torch.where(x == 0, noise.sign(), 1 + error * noise)).to(wide)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        if is_exact(op, name, args, kwargs):
            return op(*args, **kwargs)
        before = (args[0].clone(), *args[1:]) if op._schema.is_mutable else args
        returned = op(*args, **kwargs)
        results = [y for y in tree_leaves(returned) if is_float(y)]
        operands = [x for x in tree_leaves(before) if is_float(x)]
        if not any(y.numel() for y in results) or not all(x.numel() for x in operands[:1]):
            return returned

        accumulator = torch.promote_types(results[0].dtype, torch.float32)
        pointwise = torch.Tag.pointwise in op.tags
        # A float64 sum has no wider dtype to reveal its error, which is linear in its length if many terms are equal.
        growth = 1 if accumulator == torch.float64 else 1 / 2
        roundings = ROUNDINGS + (0 if pointwise else terms(operands, results) ** growth)
        error, wide = roundings * torch.finfo(accumulator).eps, torch.promote_types(accumulator, self.wide)
        noisy_args, noisy_kwargs = tree_map(lambda x: self.operand(x, error, wide), (list(before), kwargs))
        for i in ROUNDED_OPERANDS.get(name, ()):
            noisy_args[i] = self.operand(before[i], max(error, torch.finfo(before[i].dtype).eps), wide)
        pairs = zip(tree_leaves(returned), tree_leaves(op(*noisy_args, **noisy_kwargs)), strict=True)

        # Whether an infinite operand gives inf or NaN depends on how a compound formula is arranged.
        is_unspecified = self.non_finite is not None and not pointwise and any(x.isinf().any() for x in operands)
        for result, y in pairs:
            if not (is_float(result) and is_float(y)):  # Some kernels return a gradient that was not asked for.
                continue
            y, epsilon = y.double(), torch.finfo(result.dtype).eps
            y = y * (1 + max(error, epsilon) * self.uniform(y))
            # Among float16's denormal numbers a rounding is no longer relative. Attention sums many such roundings.
            denormal = epsilon * torch.finfo(result.dtype).tiny
            y += denormal * (roundings if name in ROUNDED_OPERANDS else 1) * (y != 0) * self.uniform(y)
            if name in CANCELLING:
                spread = error * before[0].double().nan_to_num(0, 0, 0).abs()
                y = y.masked_fill(y.abs() < spread, 0) if self.drops else y + spread * self.uniform(y)
            if name == "native_layer_norm" and result is returned[0]:
                spread = torch.finfo(accumulator).eps * shift_of_layer_norm(before, returned).abs()
                y = y.masked_fill(y.abs() <= spread, 0) if self.drops else y + spread * self.uniform(y)
            if name == "cumsum" and self.drops:  # Terms that are off by a rounding may cancel exactly.
                y = y.masked_fill(y.abs() < error * op(before[0].double().abs(), *before[1:]), 0)
            if name in LOGARITHMS_OF_SUMS:
                y = y.masked_fill(y.abs() < error, 0) if self.drops else y + error * self.uniform(y)
            if name == "convolution_backward" and result is returned[1] and self.drops:
                y = y.masked_fill(~y.isfinite() & ~meets_non_finite(before), 0)
            if is_unspecified:
                y = y.where(y.isfinite(), self.non_finite)
            result.copy_(y)
        return returned


class WideEinsum(TorchFunctionMode):
    """Eager's gradient of an outer product rounds each term before it sums them, which a contraction does not."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.einsum or args[1].dtype not in (torch.float16, torch.bfloat16):
            return function(*args, **(kwargs or {}))
        return function(args[0], *(x.float() for x in args[1:])).to(args[1].dtype)


class FusedAttention(TorchFunctionMode):
    """Makes attention's operands dense and 4-d, without which eager would not use its fused kernel."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not F.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        dense = [x.clone(memory_format=torch.contiguous_format)[(None,) * (4 - x.ndim)] for x in args]
        return function(*dense, **(kwargs or {}))[(0,) * (4 - args[0].ndim)].clone()  # It may be written.


@contextlib.contextmanager
def noise(seed):
    """Eager has two forms of attention, which differ in their rounding and on NaN; either is right for any call."""
    attention = FusedAttention() if seed % 3 else sdpa_kernel(SDPBackend.MATH)
    with attention, WideEinsum() if seed % 2 else contextlib.nullcontext(), Noise(seed):
        yield
