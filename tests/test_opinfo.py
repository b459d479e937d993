"""The part of OpInfo that fits CI. `python -m tests.opinfo` runs all of it."""

import random

import pytest

from tests.opinfo.exceptions import WRONG, surprises
from tests.opinfo.runner import DTYPES, OPS, check, jobs

SAMPLES = 2
QUICK = jobs(["add", "sum", "where"], DTYPES[:2])
SEEDED = sorted(random.Random(0).sample(jobs(OPS, DTYPES), 600))


@pytest.mark.parametrize(("name", "dtype"), QUICK)
def test_common_op_matches_eager(name, dtype):
    result = check(name, dtype, SAMPLES, seed=1)
    assert result.calls > 0
    assert result.failures == []
    assert result.fallbacks == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), SEEDED)
def test_op_matches_eager(name, dtype):
    assert surprises(check(name, dtype, SAMPLES)) == []


def test_exceptions_name_real_ops():
    listed = {entry.partition(":")[0] for names in WRONG.values() for entry in names.split()}
    assert listed <= OPS.keys()
