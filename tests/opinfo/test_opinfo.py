"""The part of OpInfo that fits CI. `python -m tests.opinfo` runs all of it."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import on_a_plugin
from tests.opinfo import forms
from tests.opinfo.database import SampleInput
from tests.opinfo.exceptions import REFUSED, WRONG, listed_as_wrong, surprises
from tests.opinfo.runner import DTYPES, OPS, Case, Result, check, compare, jobs
from tests.opinfo.ties import DIM_ARGUMENTS

SAMPLES = 2
QUICK = jobs(["add", "sum", "where"], DTYPES[:2])
SEEDED = sorted(random.Random(int(on_a_plugin())).sample(jobs(OPS, DTYPES), 150 if on_a_plugin() else 600))


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize(("name", "dtype"), QUICK)
def test_common_op_matches_eager(name, dtype):
    result = check(name, dtype, SAMPLES, seed=1)
    assert result.calls > 0
    assert result.failures == []
    assert result.fallbacks == []


@pytest.mark.slow
@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize(("name", "dtype"), SEEDED)
def test_op_matches_eager(name, dtype):
    assert surprises(check(name, dtype, SAMPLES)) == []


@pytest.mark.parametrize(("name", "dtype"), jobs(DIM_ARGUMENTS, ["bfloat16", "int64"]))
@pytest.mark.slow
def test_op_that_picks_among_ties_matches_eager(name, dtype):
    assert check(name, dtype, 6).failures == []


@pytest.mark.parametrize(
    "ops", [["gather", "nn.functional.conv*"], pytest.param([], marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_enlarged_error_inputs_raise(ops):
    command = [sys.executable, "-m", "tests.opinfo", "--large", "errors", *ops]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| enlarged |" in result.stdout


def test_exceptions_name_real_ops():
    entries = " ".join([*(wrong.names for wrong in WRONG), *REFUSED.values()]).split()
    assert {entry.partition(":")[0] for entry in entries} <= OPS.keys()


@pytest.mark.parametrize(("name", "dtype"), [job for job in jobs(OPS, DTYPES) if listed_as_wrong(*job)])
def test_op_that_is_listed_as_wrong_still_fails_as_listed(name, dtype):
    result = check(name, dtype, SAMPLES)
    assert result.failures
    assert surprises(result) == []


def test_an_exception_excuses_only_its_own_failure():
    assert surprises(Result("chalf", "float32", failures=["values: AssertionError: result 0 is wrong"]))
    assert surprises(Result("chalf", "float32"))[0].startswith("stale exception")


def test_a_listed_fallback_is_not_excused_in_a_call_that_has_a_lowering(monkeypatch):
    def indexed(x, *_, **__):
        return x.flatten()[torch.ones(x.numel(), dtype=torch.bool, device=x.device) if x.is_xla else slice(None)]

    monkeypatch.setattr(OPS["ravel"], "op", indexed)
    failures = check("ravel", "int64", SAMPLES).failures
    assert failures
    assert all(failure.startswith("fallback") for failure in failures)


def test_a_form_that_eager_always_refuses_fails(monkeypatch):
    monkeypatch.setattr(OPS["neg"], "inplace_variant", lambda: None)
    assert [failure.partition(":")[0] for failure in check("neg", "int64", SAMPLES).failures] == ["unchecked in-place"]


@pytest.mark.parametrize(
    ("values", "indices", "right"),
    [([7, 7], [2, 0], True), ([7, 7], [0, 0], False), ([7, 7], [0, 1], False), ([7, 1], [0, 1], False)],
)
def test_among_ties_any_distinct_indices_of_the_right_values_will_do(values, indices, right):
    sample = SampleInput(torch.tensor([7, 1, 7, 7]), 2)
    case = Case("values", forms.values, sample, compare_values=True)
    actual = torch.tensor(values), torch.tensor(indices)
    with contextlib.nullcontext() if right else pytest.raises(AssertionError):
        compare(OPS["topk"], torch.int64, case, actual, sample.input.topk(2))
