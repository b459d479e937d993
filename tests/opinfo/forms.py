"""The ways in which an op is called on a sample. Each form takes the op and a sample, and returns what to compare."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_xla.runtime as xr
from tests.opinfo.database import SampleInput, noncontiguous_like
from tests.opinfo.exceptions import HOST_ARGUMENTS
from tests.scaling.sharded import sharded


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def arguments(sample):
    return sample.input, sample.args, sample.kwargs


def transform(sample, function):
    """The sample with `function` applied to each leaf of its arguments."""
    first, args, kwargs = tree_map(function, arguments(sample), is_leaf=lambda x: isinstance(x, torch.Size))
    return SampleInput(first, args=args, kwargs=kwargs, output_process_fn_grad=sample.output_process_fn_grad)


def sharded_if_spmd(x):
    if x.device.type == "xla" and x.dim() > 0 and xr.is_spmd():
        return sharded(x, *(["x", *[None] * (x.dim() - 2), "y"] if x.dim() > 1 else [("y", "x")]))
    return x


def copy_to(op, sample, device, widen=None):
    """A copy of the sample, with its strides, offsets and aliasing. Whatever has the dtype `widen` becomes float64."""
    storages = {}
    on_host = [sample.args[i] for i in HOST_ARGUMENTS.get(op.name, ()) if i < len(sample.args)]

    def copy(x):
        if isinstance(x, str | torch.device) and str(x) == "cpu":
            return type(x)(device)
        if isinstance(x, torch.dtype) and x == widen:
            return torch.float64
        if not isinstance(x, torch.Tensor) or x.is_meta or any(x is kept for kept in on_host):
            return x
        dtype = torch.float64 if x.dtype == widen else x.dtype
        source = x.detach()
        if x.layout != torch.strided or x.numel() == 0 or x.is_conj() or x.is_neg():
            return source.to(device, dtype, copy=True).requires_grad_(x.requires_grad)
        key = x.untyped_storage().data_ptr(), x.dtype
        if key not in storages:
            size = x.untyped_storage().nbytes() // x.element_size()
            whole = source if x.is_contiguous() and x.numel() == size else source.as_strided((size,), (1,), 0)
            storages[key] = sharded_if_spmd(whole.to(device, dtype, copy=True))
        view = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return view.detach().requires_grad_(x.requires_grad)

    return transform(sample, copy)


def noncontiguous(sample):
    def spread(x):
        return noncontiguous_like(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else x

    return transform(sample, spread)


def call(op, sample):
    return op(sample.input, *sample.args, **sample.kwargs)


@torch.no_grad()
def values(op, sample):
    return call(op, sample)


def gradients(op, sample):
    inputs = [x for x in tensors(arguments(sample)) if x.requires_grad]
    outputs = [y for y in tensors(sample.output_process_fn_grad(call(op, sample))) if y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Eighths are exact in every floating dtype.
    weights = [(torch.randint(-8, 9, y.shape, generator=generator) / 8).to(y.dtype).to(y.device) for y in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)


@torch.no_grad()
def in_place(op, sample):
    result = op.inplace_variant(sample.input, *sample.args, **sample.kwargs)
    return sample.input, result is sample.input


@torch.no_grad()
def out(op, sample):
    expected = call(op, sample)
    results = [torch.ones(y.shape, dtype=y.dtype, device=y.device) for y in tensors(expected)]
    op(sample.input, *sample.args, **sample.kwargs, out=results[0] if isinstance(expected, torch.Tensor) else results)
    return results
