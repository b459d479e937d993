"""The workloads' part of the GPU check. All backends warm up at once, and then each workload is timed alone.

A backend that fails is left out, and each workload's tables are saved before the device is profiled.
"""

import argparse
import contextlib
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.worker import Worker, time_in_turns

ROUNDS, BURST_SECONDS = 5, 0.3


def backends_for(name, small):
    if small:
        return ["xla", "xla-replay", "eager"]
    return ["xla", "xla-replay", *["xla-deterministic"] * name.startswith("resnet"), "eager", "inductor"]


def measure(name, warm, file):
    """`warm` has each backend's worker and run. Return the faults."""
    runs = time_in_turns({backend: worker for backend, (worker, _) in warm.items()}, ROUNDS, BURST_SECONDS)
    runs = {backend: dataclasses.replace(warm[backend][1], **run) for backend, run in runs.items()}
    result = report.Result(name, True, 0, runs)
    text = report.render([result], 0)
    peers = [peer for peer in ("eager", "inductor") if peer in runs and "xla-replay" in runs]
    if peers and not result.faults():
        text += "\n\nWith replay: " + ", ".join(f"{result.speed_over(peer, 'xla-replay')} of {peer}" for peer in peers)
    file.write_text(text)
    if "xla" in warm:
        file.write_text(f"{text}\n\n{warm['xla'][0].call('device_time')}")
    return result.faults()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--small", action="store_true", help="leave Inductor out")
    options, faults = parser.parse_args(), []
    with contextlib.ExitStack() as stack:

        def warm_up(name, backend):
            worker = stack.enter_context(Worker(1, name=name, backend=backend, autocast=True))
            try:
                return worker, report.Run(**worker.call("warm_up"))
            except ChildProcessError as error:
                faults.append(str(error))
                return None

        pairs = [(name, backend) for name in options.workloads for backend in backends_for(name, options.small)]
        with ThreadPoolExecutor(len(pairs)) as pool:
            started = dict(zip(pairs, pool.map(warm_up, *zip(*pairs, strict=True)), strict=True))
        for name in options.workloads:
            warm = {backend: each for (its, backend), each in started.items() if its == name and each}
            try:
                faults += measure(name, warm, options.folder / f"workload-{name}.md") if warm else []
            except ChildProcessError as error:
                faults.append(str(error))
    if faults:
        sys.exit(f"error: {'; '.join(faults)}")


if __name__ == "__main__":
    main()
