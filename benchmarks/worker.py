"""One backend in a process of its own. `Worker` starts the process and calls the methods of its `Session`."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.workloads import WORKLOADS, Generation, TrainingStep

WARM_UP_STEPS = 4


class Session:
    """The measurements, which run in the worker's process."""

    def __init__(self, **settings: Any) -> None:
        self._step = (Generation if WORKLOADS[settings["name"]].cache else TrainingStep)(**settings)
        self._recording: list[float] = []

    def warm_up(self) -> dict[str, float]:
        """Run the first steps, with their compiles."""
        start = time.perf_counter()
        losses = [self._step() for _ in range(WARM_UP_STEPS)]
        return {"warm_up_seconds": time.perf_counter() - start, "loss": losses[-1]}

    def burst(self, seconds: float) -> float:
        """Run steps for about this long, and return their mean time."""
        self._step()  # Untimed: another process has had the caches.
        start, steps = time.perf_counter(), 0
        while steps < 2 or time.perf_counter() - start < seconds:
            self._step()
            self._recording.append(self._step.recording_seconds)
            steps += 1
        return (time.perf_counter() - start) / steps

    def memory_after(self, steps: int) -> float:
        """Run more steps, and return the resident memory in MiB."""
        for _ in range(steps):
            self._step()
        return machine.memory_mib()

    def totals(self) -> dict[str, Any]:
        """Return what has added up since the process began."""
        totals: dict[str, Any] = {"peak_mib": machine.memory_mib(peak=True)}
        if self._step.device == "xla":
            from torch_xla.debug import metrics

            totals["compiles"] = (metrics.metric_data("CompileTime") or [0])[0]
            totals["fallbacks"] = metrics.executed_fallback_ops()
            totals["recording_seconds"] = statistics.median(self._recording)
        return totals


class Worker:
    """A context manager for the process. Between calls the process is idle."""

    def __init__(self, **settings: Any) -> None:
        self._label = f"{settings['name']} on {settings['backend']}"
        self._cache = tempfile.TemporaryDirectory(prefix="inductor-cache-")
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": self._cache.name}
        environment.pop("XLA_PERSISTENT_CACHE_PATH", None)  # Both compilers start cold.
        if not settings["backend"].startswith("xla"):  # The peers run as if this project were not installed.
            environment |= {"USE_TORCH_XLA": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(settings)],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, method: str, *args: Any) -> Any:
        """Return the result of a method of `Session`."""
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, args]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise ChildProcessError(f"{self._label} ended with status {self._process.wait()}")
        return json.loads(reply)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._process.terminate()
        self._process.communicate()
        self._cache.cleanup()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever libraries print must not mix with the replies.
    session = Session(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, args = json.loads(line)
        result = getattr(session, method)(*args)
        machine.wait_until_idle()
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
