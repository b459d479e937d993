"""Every way in which an op departs from "equals eager's result without a fallback", with the reason."""

# Ops whose results are uninitialized memory: only shapes and dtypes are compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Positions, after the first argument, of tensors that PyTorch wants on the CPU whatever the device.
HOST_ARGUMENTS = {"tensor_split": (0,)}

# OpInfos that are known to be wrong, as "name" or "name:dtype", by reason.
WRONG = {
    "PyTorch leaves open which of several equal elements is reported. The values are equal.": "kthvalue mode topk",
}

# ATen ops that run with ATen's CPU kernel, by reason.
FALLBACKS = {
    "The result's shape depends on the data: a mask as an index, or repeats without `output_size`.": (
        "index index_put _index_put_impl repeat_interleave _unique"
    ),
    "Only for integers, whose averages eager truncates.": "avg_pool2d avg_pool3d",
    "Deprecated in favour of `torch.linalg.cholesky`, which is lowered.": "cholesky",
}


def why_wrong(name, dtype):
    return next((reason for reason, names in WRONG.items() if {name, f"{name}:{dtype}"} & set(names.split())), None)


def why_fallback(aten_op):
    name = aten_op.removeprefix("aten::").partition(".")[0]
    return next((reason for reason, names in FALLBACKS.items() if name in names.split()), None)


def surprises(result):
    """The result's failures and fallbacks that this file does not list."""
    failures = [] if why_wrong(result.name, result.dtype) and not result.crashed else result.failures
    return failures + [f"fallback: {op}" for op in result.fallbacks if not why_fallback(op)]
