"""The part of the random programs that fits CI, and tests of their oracle. `python -m tests.programs` runs more."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import run_python
from tests.programs import oracle
from tests.programs.generate import generate
from tests.programs.noise import noise
from tests.programs.program import Program, Statement
from tests.programs.shrink import shrink

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("seeds", ["0:20", pytest.param("20:120", marks=pytest.mark.slow)])
def test_random_programs_match_eager(seeds):
    command = [sys.executable, "-m", "tests.programs", "--seeds", seeds, "--no-shrink"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_seed_always_gives_the_same_program():
    assert generate(1) == generate(1) != generate(2)


def program_of(code, dtype="float32"):
    inputs = [Statement(f"v{i}", f"data((32, 64), torch.{dtype}, seed={i}).to(device)") for i in range(2)]
    return Program((*inputs, Statement("v2", code)), ("v2",), kernels=True)


def verdict(code, computed_as, dtype):
    program = program_of(code, dtype)
    return oracle.compare(program, program_of(computed_as, dtype).run("cpu"), program.run("cpu"))


@pytest.mark.parametrize(
    ("code", "computed_as", "dtype"),
    [
        ("v0.sum(1)", "v0.flip(1).cumsum(1)[:, -1]", "float32"),
        ("v0.sigmoid()", "1 / (1 + (-v0).exp())", "float64"),
        ("((v0 @ v1.T) * 1e4).floor()", "((v0[:, None] * v1).sum(2) * 1e4).floor()", "float32"),
    ],
    ids=["order of a sum", "another formula", "jump after a sum"],
)
def test_the_oracle_accepts_other_rounding(code, computed_as, dtype):
    assert not torch.equal(*program_of(code, dtype).run("cpu"), *program_of(computed_as, dtype).run("cpu"))
    assert verdict(code, computed_as, dtype) is None


@pytest.mark.parametrize(
    ("code", "computed_as", "dtype"),
    [
        ("v0 * v0 - v1 * v1", "(v0.double().square() - v1 * v1).float()", "float32"),
        ("v0.sum(1)", "v0[:, 1:].sum(1)", "float32"),
        ("v0.exp()", "v0.float().exp().double()", "float64"),
        ("F.linear(v0, v1, v1[:, 0] * 8)", "v0 @ v1.T + v1[:, 0] * 8", "bfloat16"),
        ("(v0 / 0).sum(1)", "v0.sum(1)", "float32"),
        ("v0.log() * 0", "torch.zeros_like(v0)", "float32"),
        ("(v0 - 90).exp().log()", "((y := (v0 - 90).exp()) * (y >= 2.0**-126)).log()", "float32"),
    ],
    ids=[
        "contracted multiply",
        "lost term",
        "lost precision",
        "bias after rounding",
        "lost inf",
        "lost NaN",
        "flushed",
    ],
)
def test_the_oracle_refuses_a_wrong_value(code, computed_as, dtype):
    assert verdict(code, computed_as, dtype).kind == "wrong value"


def test_noise_reaches_gradients_and_spares_exact_ops():
    x = torch.randn(100, requires_grad=True)

    def gradients():
        return [torch.autograd.grad(y, x, x.detach())[0] for y in (x * x, x.sin())]

    with noise(0):
        noisy = gradients()
    assert [torch.equal(*pair) for pair in zip(noisy, gradients(), strict=True)] == [True, False]


def test_shrinking_keeps_only_what_fails():
    def check(program):
        if not oracle.runs_in_eager(program) or ".tanh()" not in program.source():
            return None
        return oracle.Failure("wrong value", "")

    start = program_of("v0 + v1")
    steps = [Statement("v3", "v2.tanh()", start.statements[0].code), Statement("v4", "v3.sum(0)")]
    middle = Statement("v2", "v0 + v1", start.statements[0].code)
    program = Program((*start.statements[:2], middle, *steps), ("v4",), kernels=True)
    shrunk, _ = shrink(program, check(program), check)
    assert [statement.code for statement in shrunk.statements] == [
        "data((4, 4), torch.float32, seed=0).to(device)",
        "v2.tanh()",
    ]


def test_a_script_runs_by_itself_and_fails_on_a_difference():
    run_python(program_of("v0 + v1").script("Right."))
    wrong = run_python(program_of("v0 + (device == 'xla')").script("Wrong."), check=False)
    assert "Tensor-likes are not equal" in wrong.stderr


def test_the_worker_outlives_a_crash_and_a_hang():
    result = run_python(
        """
        import os, time
        from tests.opinfo.worker import Crash, Worker

        with Worker(timeout_seconds=2) as worker:
            for call in [(os._exit, 3), (time.sleep, 60), (abs, -1)]:
                try:
                    print(worker.call(*call))
                except Crash as crash:
                    print(crash)
        """,
        PYTHONPATH=str(ROOT),
    )
    assert result.stdout.splitlines() == ["exit code 3", "timed out", "1"]
