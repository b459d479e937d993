"""Every way in which an op departs from "equals eager's result without a fallback", with the reason."""

# Ops whose results are uninitialized memory: only shapes and dtypes are compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Positions, after the first argument, of tensors that PyTorch wants on the CPU whatever the device.
HOST_ARGUMENTS = {"tensor_split": (0,)}

# OpInfos that are known to be wrong, as "name" or "name:dtype", by reason.
WRONG = {
    "The device has no sparse layouts.": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
    "XLA has no complex32.": "chalf",
    "A bad dimension raises IndexError, as on CUDA, where the CPU raises RuntimeError.": "narrow_copy:float32",
    "The values are right, but among equal elements we pick another index; PyTorch leaves that choice open.": """
        kthvalue mode msort:bfloat16 topk
    """,
}

# ATen ops that run with ATen's CPU kernel, by reason.
FALLBACKS = {
    "The shape of a result depends on the data.": """
        _index_put_impl _unique _unique2 bincount index index_put masked_select nonzero repeat_interleave
        unique_consecutive unique_dim
    """,
    "Matrix factorizations, and what is built on them, are left to LAPACK.": """
        _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd geqrf linalg_eig
        linalg_eigvals linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq
        linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr lu_unpack ormqr
    """,
    "StableHLO has no such special function.": """
        frexp gcd igamma igammac lcm special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0
        special_bessel_y1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
        special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
    """,
    "These have neither a lowering nor a usable decomposition.": """
        _ctc_loss _ctc_loss_backward _histogramdd_bin_edges _histogramdd_from_bin_cts
        _histogramdd_from_bin_tensors _segment_reduce_backward
        _to_sparse hash_tensor histogram multi_margin_loss_backward multilabel_margin_loss_backward nonzero_static
        segment_reduce
    """,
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
