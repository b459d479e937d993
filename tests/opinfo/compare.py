"""What it means for a result to equal eager's."""

import torch
from torch.utils._pytree import tree_leaves

# Both relative and absolute, by the dtype that was computed in. Integers and bools must be equal.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float64: 1e-7}
# A result beyond the tolerance still passes if its error against float64 is within this multiple of eager's own.
ERROR_RATIO = 2


def tolerance(result_dtype, input_dtype):
    if not (result_dtype.is_floating_point or result_dtype.is_complex):
        return 0
    default = TOLERANCES[torch.float32]
    return max(TOLERANCES.get(result_dtype.to_real(), default), TOLERANCES.get(input_dtype, default))


def is_as_accurate(actual, expected, exact, tolerance):
    if exact.shape != expected.shape or exact.layout != torch.strided:
        return False
    actual, expected, exact = (x.detach().to(torch.complex128) for x in (actual, expected, exact))
    slack = ERROR_RATIO * (expected - exact).abs().nan_to_num(0, posinf=0).max().item()
    near_exact = torch.isclose(actual, exact, tolerance, tolerance + slack, equal_nan=True)
    return bool((near_exact | torch.isclose(actual, expected, tolerance, tolerance, equal_nan=True)).all())


def assert_same(actual, expected, dtype, compare_values, compute_exact):
    """Raises an AssertionError at the first difference. `compute_exact` gives eager's result in float64, or None."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    for i, (ours, eagers) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(eagers, torch.Tensor):
            assert ours == eagers or not compare_values, f"result {i} is {ours}, not {eagers}"
            continue
        assert isinstance(ours, torch.Tensor), f"result {i} is {ours}, not a tensor"
        assert ours.dtype == eagers.dtype, f"result {i} has dtype {ours.dtype}, not {eagers.dtype}"
        assert ours.shape == eagers.shape, f"result {i} has shape {ours.shape}, not {eagers.shape}"
        ours = ours.cpu()
        if not compare_values:
            continue
        limit = tolerance(eagers.dtype, dtype)
        try:
            torch.testing.assert_close(ours, eagers, rtol=limit, atol=limit, equal_nan=True)
        except AssertionError as error:
            exact = compute_exact() if limit else None
            if exact is None or not is_as_accurate(ours, eagers, tree_leaves(exact)[i], limit):
                raise AssertionError(f"result {i}: {error}") from None
