"""Does all that only a GPU can do, most telling first, and prints a report. `./run check-gpu` builds and runs this.

Each check is a process of its own, with a log of its own, and the report is written anew as each one ends. So a crash
or a time-out loses nothing else.
"""

import argparse
import contextlib
import dataclasses
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from benchmarks.described_gpu import stand_in
from benchmarks.report import table

ROOT = Path(__file__).parents[2]
TESTS = Path("tests/gpu/test_on_a_gpu.py")
# Each pair warms up side by side, and fits the memory of one H100 with its peers.
WORKLOADS = [("gpt2-124m", "bert-base"), ("llama-490m", "resnet-50")]
SHARE_OF_CHECKS = 0.3  # Of the time. The workloads have the rest.


@dataclasses.dataclass
class Check:
    name: str
    arguments: list[str]  # Python's.
    summary: str  # A pattern for the line of its log that sums it up.
    environment: dict[str, str]
    verdict: str = "not run"
    detail: str = ""
    seconds: float = 0


class Report:
    def __init__(self, folder, checks):
        self.folder, self.checks, self._lock = folder, checks, threading.Lock()
        self._heading = describe_machine()

    def text(self):
        rows = [
            {"Check": each.name, "Result": each.verdict, "Seconds": f"{each.seconds:.0f}", "Detail": each.detail}
            for each in self.checks
        ]
        timings = [path.read_text() for path in sorted(self.folder.glob("workload-*.md"))]
        return "\n\n".join([self._heading, table(rows), *timings]) + "\n"

    def save(self):
        with self._lock:
            (self.folder / "report.md").write_text(self.text())


def describe_machine():
    packages = ("torch", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "transformers")
    versions = [f"{name} {each.version}" for name in packages for each in list(metadata.distributions(name=name))[:1]]
    gpus = "no GPU"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpus = "; ".join(subprocess.check_output(query, text=True, timeout=20).splitlines())
    return f"{gpus}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {', '.join(versions)}."


def run(check, deadline, report, running):
    start = time.monotonic()
    if start >= deadline:
        return
    log = report.folder / (re.sub(r"\W+", "-", check.name) + ".log")
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *check.arguments],
            cwd=ROOT,
            env=os.environ | check.environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    running.append(process)
    try:
        status = process.wait(deadline - start)
        check.verdict = "passed" if status == 0 else "CRASHED" if status < 0 else "FAILED"
    except subprocess.TimeoutExpired:
        check.verdict = "TIMED OUT"
    finally:
        end(process)
        running.remove(process)
    lines = re.findall(check.summary, log.read_text(errors="replace"), re.MULTILINE)
    check.detail = " ".join(lines[-1].replace("|", " ").split())[:120] if lines else ""
    if check.verdict == "passed" and re.fullmatch(r"\d+ skipped", check.detail):
        check.verdict = "skipped"
    if check.verdict.isupper():
        check.detail += f" (see {log.name})"
    check.seconds = time.monotonic() - start
    print(f"{check.verdict}: {check.name}", file=sys.stderr, flush=True)
    report.save()


def end(process):
    """With the workers that it has started, which would keep their memory on the GPU."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def plan(options, cores):
    """Return the checks that run side by side, and the timings, each of which has the machine to itself."""
    # The plugin shows what CUDA's modules compute, and under another name it runs any op.
    as_cuda, accelerator = (stand_in(), stand_in("ACME")) if options.plugin else [{"PJRT_DEVICE": "CUDA"}] * 2
    shared = {"OMP_NUM_THREADS": "2"}
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    checks = [
        Check(name.replace("_", " "), [*pytest, f"{TESTS}::test_{name}"], r"^(\d+ \w+.*?) in [\d.]+s", as_cuda | shared)
        for name in re.findall(r"^def test_(\w+)", (ROOT / TESTS).read_text(), re.MULTILINE)
    ]
    interpreter = [*pytest, "tests/runtime/test_aten_device.py"]
    checks.insert(0, Check("the interpreter", interpreter, checks[0].summary, accelerator | shared))
    minutes = ["--minutes", str(0.1 if options.plugin else options.minutes * SHARE_OF_CHECKS / 2)]
    samples = []
    for shard in range(max(cores // 6, 1)):
        opinfo = ["-m", "tests.opinfo", *minutes, "--seed", str(shard), "--samples", "2"]
        programs = ["-m", "tests.programs", *minutes, "--seeds", f"{1000 * shard}:", "--no-shrink"]
        samples += [
            Check(f"OpInfo, seed {shard}", opinfo, r"^\d+ ops .*", accelerator | shared),
            Check(
                f"OpInfo interpreted, seed {shard}", [*opinfo, "--interpreted"], r"^\d+ ops .*", accelerator | shared
            ),
            Check(f"random programs from {1000 * shard}", programs, r"^\d+ programs .*", accelerator | shared),
        ]
    timing = ["-m", "tests.gpu.timing", str(options.output), *["--small"] * options.plugin]
    timings = [
        Check(f"timing of {' and '.join(names)}", [*timing, *names], r"^error: .*", accelerator)
        for names in ([("mlp",)] if options.plugin else WORKLOADS)
    ]
    new_shapes = ["-m", "tests.gpu.new_shapes", str(options.output), *["--small"] * options.plugin]
    by_default = accelerator | {"XLA_COMPILE_POLICY": "auto"}
    timings.insert(0, Check("timing of new shapes", new_shapes, r"^\w*Error: .*", by_default))
    first = cores // 2  # The samples take longest, so they start among the first.
    return checks[:first] + samples + checks[first:], timings


def parse_options():
    parser = argparse.ArgumentParser("./run check-gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu-report", help="the folder for the report and the logs")
    add("--minutes", type=float, default=6.5, help="the time limit, without the build (default: 6.5)")
    add("--plugin", action="store_true", help="rehearse at a small size on the CPU's PJRT plugin")
    add("--only", default="", metavar="PATTERN", help="run only the checks whose names match")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    options.output = options.output.resolve()
    return options


def main():
    options, cores, start = parse_options(), len(os.sched_getaffinity(0)), time.monotonic()
    checks, timings = ([each for each in part if re.search(options.only, each.name)] for part in plan(options, cores))
    if not checks + timings:
        sys.exit(f"error: no check's name matches {options.only!r}")
    options.output.mkdir(parents=True, exist_ok=True)
    for stale in options.output.glob("workload-*.md"):
        stale.unlink()
    report, running, limit = Report(options.output, checks + timings), [], start + 60 * options.minutes
    report.save()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    share = SHARE_OF_CHECKS if timings and not options.plugin else 1
    with ThreadPoolExecutor(max(cores, 2)) as pool:
        try:
            list(pool.map(lambda each: run(each, start + share * (limit - start), report, running), checks))
            for index, timing in enumerate(timings):
                # One that overruns leaves each later one a third of what is left.
                deadline = limit - (limit - time.monotonic()) * (len(timings) - 1 - index) / (len(timings) + 1)
                run(timing, deadline, report, running)
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(running):
                end(process)
    print(f"{report.text()}\nThe report and the logs are in {options.output}.")
    return any(each.verdict not in ("passed", "skipped") for each in report.checks)


if __name__ == "__main__":
    sys.exit(main())
