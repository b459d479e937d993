"""Every way in which an op departs from "equals eager's result without a fallback", with the reason."""

import re
from typing import NamedTuple

import torch

# Ops whose results are uninitialized memory: only shapes and dtypes are compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Positions, after the first argument, of tensors that PyTorch wants on the CPU whatever the device.
HOST_ARGUMENTS = {"tensor_split": (0,)}


class Wrong(NamedTuple):
    reason: str
    names: str  # OpInfos, as "name" or "name:dtype".
    pattern: str  # Matches the failures that the reason explains. Any other still counts.


WRONG = [
    Wrong(
        "The device has no sparse layouts.",
        "sparse.mm.reduce sparse.sampled_addmm to_sparse",
        "[Ss]parse|compressed_tensor",
    ),
    Wrong("XLA has no complex32.", "chalf", "ComplexHalf"),
    Wrong(
        "A bad dimension raises IndexError, as on CUDA, where the CPU raises RuntimeError.",
        "narrow_copy:float32",
        "^error input.*IndexError: Dimension out of range",
    ),
]

# Forms in which eager itself refuses every sample, as "name:form", by reason.
REFUSED = {
    "Eager needs a dense last dimension.": "view_as_complex:non-contiguous",
    "The op has no `out=` argument that takes tensors like its results.": """
        _batch_norm_with_update:out= equal:out= histogramdd:out= sparse.sampled_addmm:out=
    """,
}

# ATen ops that run with ATen's CPU kernel, by reason.
FALLBACKS = {
    "The shape of a result depends on the data.": """
        _index_put_impl _unique _unique2 bincount index index_put masked_select nonzero repeat_interleave
        unique_consecutive unique_dim
    """,
    "LAPACK has general eigenvalues, LDL, and least squares where the rank decides a shape.": """
        _linalg_eigvals linalg_eig linalg_eigvals linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq
    """,
    "These have neither a lowering nor a usable decomposition.": """
        _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _segment_reduce_backward
        _to_sparse hash_tensor histogram nonzero_static segment_reduce
    """,
    "Only for integers, whose averages eager truncates.": "avg_pool2d avg_pool3d",
}


def has_mask(x, indices, *_, **__):
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def has_integers(x, *_, **__):
    return not x.is_floating_point()


# Ops that have a lowering, and the calls of theirs that may still fall back.
FALLBACK_CONDITIONS = {
    "_index_put_impl": has_mask,
    "avg_pool2d": has_integers,
    "avg_pool3d": has_integers,
    "index": has_mask,
    "index_put": has_mask,
    "repeat_interleave": lambda *_, output_size=None: output_size is None,
}

# Ops whose gradient calls a listed op, but only while no dispatch mode is there to see it.
UNSEEN_CALLS = {
    "aten::masked_fill.Tensor": "masked_select",
    "aten::masked_fill_.Tensor": "masked_select",
    "aten::prod": "nonzero",
}


def listed_as_wrong(name, dtype):
    if not hasattr(torch, dtype):  # "enlarged" or "mutated", from --large. A bare op name does not cover those.
        return next((wrong for wrong in WRONG if f"{name}:{dtype}" in wrong.names.split()), None)
    return next((wrong for wrong in WRONG if {name, f"{name}:{dtype}"} & set(wrong.names.split())), None)


def why_wrong(name, dtype, failure):
    wrong = listed_as_wrong(name, dtype)
    return wrong.reason if wrong and re.search(wrong.pattern, failure.partition(" | ")[0]) else None


def why_refused(name, form):
    return next((reason for reason, entries in REFUSED.items() if f"{name}:{form}" in entries.split()), None)


def short_name(aten_op):
    return aten_op.removeprefix("aten::").partition(".")[0].removesuffix("_")


def why_fallback(aten_op):
    return next((reason for reason, names in FALLBACKS.items() if short_name(aten_op) in names.split()), None)


def why_call_may_fall_back(aten_op, args, kwargs):
    aten_op = UNSEEN_CALLS.get(aten_op, aten_op)
    condition = FALLBACK_CONDITIONS.get(short_name(aten_op))
    return why_fallback(aten_op) if condition is None or condition(*args, **kwargs) else None


def surprises(result):
    """The result's failures that this file does not list, and what it lists that no longer fails."""
    if listed_as_wrong(result.name, result.dtype) and not result.failures:
        return ["stale exception: it is listed as wrong, and is right"]
    return [failure for failure in result.failures if not why_wrong(result.name, result.dtype, failure)]


def stale_fallbacks(results):
    """The listed ops that fell back in none of these results."""
    seen = {short_name(op) for result in results for op in result.fallbacks}
    return sorted({name for names in FALLBACKS.values() for name in names.split()} - seen)
