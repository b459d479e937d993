"""Times whole jobs on the xla device, with default settings, beside eager PyTorch. Each run is a new process."""

import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.report import spread, table
from benchmarks.worker import environment_for

Run = dict[str, Any]  # What `benchmarks.jobs` prints.
Rounds = list[tuple[Run, Run]]  # Eager's run and ours.

LONG_SECONDS = 3


def _run(name: str, device: str) -> Run:
    environment = environment_for(device, os.environ) | {"TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-m", "benchmarks.jobs", name, device]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"{name} on {device} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def measure(name: str, rounds: int) -> Rounds:
    """Alternate between the devices. A first run, which is not counted, fills the file cache and fetches any model."""
    print(f"{name}: timing {rounds} rounds", file=sys.stderr)
    _run(name, "cpu")
    return [(_run(name, "cpu"), _run(name, "xla")) for _ in range(rounds)]


def agree(rounds: Rounds) -> bool:
    """Return whether the results match, to the 1% that rounding can grow to in training. Integers must be equal."""

    def close(a: float, b: float) -> bool:
        return a == b if isinstance(a, int) else math.isclose(a, b, rel_tol=1e-2, abs_tol=1e-4)

    pairs = [(eager["values"], ours["values"]) for eager, ours in rounds]
    return all(len(a) == len(b) and all(map(close, a, b)) for a, b in pairs)


def render(results: dict[str, Rounds]) -> str:
    """Return the table, and the mean speed of the long jobs."""
    rows, long_speeds = [], []
    for name, rounds in results.items():
        speeds = [eager["seconds"] / ours["seconds"] for eager, ours in rounds]
        ours, eager = ([pair[side] for pair in rounds] for side in (1, 0))
        row = {"Job": f"`{name}`", "Speed over eager": spread(speeds) if agree(rounds) else "void: the results differ"}
        for label, runs, key, digits in [
            ("Time, s", ours, "seconds", 2),
            ("Eager, s", eager, "seconds", 2),
            ("Compiles", ours, "compiles", 0),
            ("Peak memory, MiB", ours, "mib", 0),
            ("Eager's, MiB", eager, "mib", 0),
        ]:
            row[label] = f"{statistics.median(run[key] for run in runs):.{digits}f}"
        rows.append(row)
        if agree(rounds) and statistics.median(run["seconds"] for run in eager) >= LONG_SECONDS:
            long_speeds.append(statistics.median(speeds))
    if not long_speeds:
        return table(rows)
    mean = statistics.geometric_mean(long_speeds)
    jobs = f"the {len(long_speeds)} that take eager {LONG_SECONDS} s or more"
    return f"{table(rows)}\n\nGeometric mean of {jobs}: {mean:.2f}."
