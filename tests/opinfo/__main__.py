"""Checks OpInfos against eager. A run of all ops in all dtypes also writes docs/coverage.md."""

import argparse
import fnmatch
import os
import random
import sys
import time
from pathlib import Path

import torch

import torch_xla
from tests.helpers import on_a_plugin
from tests.opinfo import large, report
from tests.opinfo.exceptions import stale_fallbacks, surprises
from tests.opinfo.runner import DTYPES, OPS, Result, check, jobs
from tests.opinfo.worker import Crash, Worker

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
SLOW_SECONDS = 10
TIMEOUT_SECONDS = 600
LARGE_CALL_TIMEOUT_SECONDS = 20


def check_samples(names, options):
    with Worker(TIMEOUT_SECONDS) as worker:
        for job in jobs(names, options.dtypes):
            try:
                yield worker.call(check, *job, options.samples, options.seed, options.all_forms)
            except Crash as crash:
                yield Result(*job, failures=[f"crash: {crash}"], crashed=True)


def check_large_calls(names, options):
    torch.set_num_threads(1)  # This process builds samples too, and OpenMP's threads do not survive a fork.
    with Worker(LARGE_CALL_TIMEOUT_SECONDS) as eager, Worker(TIMEOUT_SECONDS) as device:
        for name in names:
            if (result := large.check(name, options.large == "mutated", eager, device)).calls:
                yield result


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    parser.add_argument("ops", nargs="*", help="names or patterns, such as add or 'linalg.*' (default: all)")
    parser.add_argument(
        "--dtypes", nargs="+", default=DTYPES, choices=[*DTYPES, "float16", "float64", "complex64", "int32", "uint8"]
    )
    parser.add_argument("--samples", type=int, help="the most samples per op and dtype (default: all)")
    parser.add_argument(
        "--all-forms", action="store_true", help="try each sample non-contiguous, in place and with out="
    )
    parser.add_argument(
        "--large",
        choices=["errors", "mutated"],
        help="check instead that large calls raise where eager does: enlarged error inputs, or mutated valid samples",
    )
    parser.add_argument("--minutes", type=float, help="take the ops in a random order, and start none after this time")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and their values")
    parser.add_argument("--sharded", action="store_true", help="split each input's first and last dimensions in two")
    parser.add_argument("--interpreted", action="store_true", help="check the interpreter, not the compiled programs")
    parser.add_argument("--verbose", action="store_true", help="print every failure and fallback, listed or not")
    options = parser.parse_args()
    torch_xla.compile_policy("never" if options.interpreted else "always")
    if options.sharded:
        os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4", XLA_USE_SPMD="1")
    for pattern in options.ops:
        if not fnmatch.filter(OPS, pattern):
            parser.error(f"no OpInfo matches {pattern!r}")
    names = [name for name in OPS if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.ops or ["*"])]

    if options.minutes:
        random.Random(options.seed).shuffle(names)

    results = []
    start = first_start = time.monotonic()
    for result in (check_large_calls if options.large else check_samples)(names, options):
        results.append(result)
        everything = result.failures + [f"fallback: {op}" for op in result.fallbacks]
        # Only the first problem of each kind is printed.
        firsts = {problem.partition(":")[0]: problem for problem in reversed(surprises(result))}
        for line in everything if options.verbose else reversed(firsts.values()):
            print(f"{result.name} {result.dtype}: {line}", flush=True)
        if (seconds := time.monotonic() - start) > SLOW_SECONDS:
            print(f"{result.name} {result.dtype}: took {seconds:.0f} s", flush=True)
        start = time.monotonic()
        if options.minutes and start - first_start > 60 * options.minutes:
            break

    print(report.figures(results))
    unexpected = sum(bool(surprises(result)) for result in results)
    print(f"{len({result.name for result in results})} ops in {len(results)} cases; {unexpected} unexpected results")
    stale = []
    partial = options.ops or options.sharded or options.large or options.interpreted or options.minutes
    if not partial and options.dtypes == DTYPES and not on_a_plugin():
        PAGE.write_text(report.page(results, options.samples, options.seed, options.all_forms))
        stale = [] if options.samples else stale_fallbacks(results)
    for name in stale:
        print(f"stale exception: {name} is listed as a fallback, and never fell back")
    return bool(stale or unexpected)


if __name__ == "__main__":
    sys.exit(main())
