"""Ops that may pick among equal elements, or either sign. Their results are canonicalized before they are compared."""

import torch

from tests.opinfo import forms

# The position of `dim` after the first argument, and its default.
DIM_ARGUMENTS = {"kthvalue": (1, -1), "mode": (0, -1), "msort": (0, 0), "topk": (1, -1)}
DIM_ARGUMENTS |= dict.fromkeys(["sort", "argsort"], (0, -1))
UP_TO_SIGN = {"linalg.eigh", "linalg.svd", "svd"}  # Only LAPACK gives eager's signs.


def without_signs(op, result):
    """The values, the vectors' magnitudes, and the matrix that they make together, which tests their relative signs."""
    if op.name == "linalg.eigh":
        values, left = (y.cpu() for y in forms.tensors(result))
        right = left
    else:
        left, values, right = (y.cpu() for y in forms.tensors(result))
        right = right.mH if op.name == "linalg.svd" else right
    shapes = torch.tensor([*left.shape, *right.shape])
    left, right = (vectors[..., : values.shape[-1]] for vectors in (left, right))
    return values, left.abs(), right.abs(), left * values.unsqueeze(-2) @ right.mH, shapes


def may_differ(op, form, sample):
    if op.name in ("sort", "argsort"):
        return not sample.kwargs.get("stable") and form is not forms.gradients
    return op.name in DIM_ARGUMENTS


def dim_of(op, sample):
    position, default = DIM_ARGUMENTS[op.name]
    return sample.args[position] if position < len(sample.args) else sample.kwargs.get("dim", default)


def selection(x, dim, values, indices):
    """The values, the elements that the indices point at, how often an index repeats, and the indices' type."""
    positions = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    repeats = torch.atleast_1d(positions).sort(dim).values.diff(dim=dim).eq(0).sum()
    return values, x.gather(dim, positions), repeats, torch.zeros_like(indices)


def summed_over_ties(x, dim, gradient):
    x, gradient = (torch.atleast_1d(y).movedim(dim, -1) for y in (x, gradient))
    equal = x.unsqueeze(-1) == x.unsqueeze(-2)
    return (equal * gradient.double().unsqueeze(-2)).sum(-1).to(gradient.dtype)


def canonical(op, form, sample, result):
    x, dim = sample.input.detach(), dim_of(op, sample)
    results = [y.cpu() for y in forms.tensors(result)]
    if form is forms.gradients:
        return summed_over_ties(x, dim, *results)
    if op.name == "argsort":
        return selection(x, dim, None, *results)[1:]
    return selection(x, dim, *results) if len(results) == 2 else results
