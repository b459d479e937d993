"""Checks random programs against eager, and shrinks those that fail to short scripts."""

import argparse
import itertools
import sys
import time
import warnings
from pathlib import Path

import torch

from tests.opinfo.worker import Crash, Worker
from tests.programs import oracle
from tests.programs.generate import generate
from tests.programs.shrink import shrink

TIMEOUT_SECONDS = 120


def seed_range(text):
    first, colon, end = text.partition(":")
    return range(int(first), int(end or sys.maxsize)) if colon else [int(seed) for seed in text.split(",")]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, help="A:B, A: or A,B,C (default: 0:100, or 0: with --minutes)")
    parser.add_argument("--minutes", type=float, help="start no program after this time")
    parser.add_argument("--output", type=Path, help="write the scripts to this folder, and don't print them")
    parser.add_argument("--no-shrink", action="store_true", help="leave a failing program as it is")
    parser.add_argument("--show", action="store_true", help="print each program's script, and don't run it")
    options = parser.parse_args()
    if options.seeds is None:
        options.seeds = seed_range("0:" if options.minutes else "0:100")
    return options


def check(worker, program):
    try:
        return worker.call(oracle.check, program)
    except Crash as crash:
        return oracle.Failure("crash", str(crash))


def check_if_valid(worker, program):
    try:
        valid = worker.call(oracle.runs_in_eager, program)
    except Crash:
        return None
    return check(worker, program) if valid else None


def report(worker, seed, program, failure, options):
    print(f"seed {seed}: {failure}", flush=True)
    if not options.no_shrink:
        program, failure = shrink(program, failure, lambda candidate: check_if_valid(worker, candidate))
    script = program.script(f"Seed {seed}: {failure}")
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / f"seed_{seed}.py").write_text(script)
    else:
        print(script, flush=True)


def main():
    options = parse_options()
    torch.set_num_threads(1)  # A forked worker could not use more.
    warnings.simplefilter("ignore")
    start, checked, failed = time.monotonic(), 0, []

    def in_time(_):
        return options.minutes is None or time.monotonic() - start < 60 * options.minutes

    with Worker(TIMEOUT_SECONDS) as worker:
        for seed in itertools.takewhile(in_time, options.seeds):
            try:
                program = worker.call(generate, seed)
            except Crash as crash:
                print(f"seed {seed}: left out, since eager crashes: {crash}", flush=True)
                continue
            if options.show:
                print(program.script(f"Seed {seed}"))
                continue
            checked += 1
            if failure := check(worker, program):
                failed.append(seed)
                report(worker, seed, program, failure, options)
    if not options.show:
        print(f"{checked} programs in {time.monotonic() - start:.0f} s; {len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
