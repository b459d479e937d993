"""One backend in processes of its own. `Worker` starts them, and calls the methods of their `Session`."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import machine
from benchmarks.workloads import ON_GPU, WORKLOADS, Generation, TrainingStep, steps_in

WARM_UP_STEPS = 4
MOST_STEPS_BEFORE_A_COMPILE = 20_000
_POLICIES = {"xla-auto": "auto", "xla-replay": "auto", "xla-never": "never"}
_OUR_SETTINGS = ("XLA_PERSISTENT_CACHE_PATH", "XLA_COMPILE_POLICY")


def _compiles() -> int:
    from torch_xla.debug import metrics

    return sum((metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "BackgroundCompileTime"))


def _runs_towards_a_compile() -> int:
    from torch_xla.debug import metrics

    return metrics.counter_value("RunsTowardsCompile") or 0


def environment_for(backend: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return a worker's environment. Our settings are the defaults, so there is no disk cache."""
    environment = {key: value for key, value in inherited.items() if key not in _OUR_SETTINGS}
    if not backend.startswith("xla"):  # The baselines run as if this project were not installed.
        environment |= {"USE_TORCH_XLA": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return environment


class Session:
    """The measurements, which run in the worker's process."""

    def __init__(self, **settings: Any) -> None:
        self._step = (Generation if WORKLOADS[settings["name"]].cache else TrainingStep)(**settings)
        self._recording: list[float] = []
        self._waits_for_compile = settings["backend"] == "xla-auto"

    def warm_up(self) -> dict[str, float]:
        """Run the first steps, with their compiles. Under the policy `auto`, go on until none is due."""
        start = time.perf_counter()
        losses = [self._step() for _ in range(WARM_UP_STEPS)]
        for _ in range(MOST_STEPS_BEFORE_A_COMPILE if self._waits_for_compile else 0):
            before = _runs_towards_a_compile()
            self._step()
            if _runs_towards_a_compile() == before:
                break
        return {"warm_up_seconds": time.perf_counter() - start, "loss": losses[-1]}

    def burst(self, seconds: float) -> float:
        """Run steps for about this long, and return their mean time. On a GPU, only the last is waited for."""
        steps = steps_in(seconds, self._step)  # Its untimed step warms the CPU's caches again.
        start = time.perf_counter()
        overlaps = ON_GPU and isinstance(self._step, TrainingStep)
        for left in reversed(range(steps)):
            self._step.launch() if overlaps and left else self._step()
            self._recording.append(self._step.recording_seconds)
        if self._step.device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def profile(self) -> str:
        """Return the tables of where a step's time goes."""
        from benchmarks.profile import profile

        return profile(self._step)

    def device_time(self) -> str:
        """Return the device's own time for a step, and the table of its top kernels."""
        from benchmarks.profile import device_time

        return device_time(self._step)

    def memory_after(self, steps: int) -> float:
        """Run more steps, and return the resident memory in MiB."""
        for _ in range(steps):
            self._step()
        return machine.memory_mib()

    def totals(self) -> dict[str, Any]:
        """Return the peak memory and, on the xla device, the compiles, fallbacks and median recording time."""
        totals: dict[str, Any] = {"peak_mib": machine.memory_mib(peak=True)}
        if ON_GPU:
            totals["peak_mib"] = torch.get_device_module(self._step.device).max_memory_allocated() / 2**20
        if self._step.device == "xla":
            from torch_xla.debug import metrics

            totals["compiles"] = _compiles()
            totals["fallbacks"] = metrics.executed_fallback_ops()
            totals["recording_seconds"] = statistics.median(self._recording)
        return totals


class Worker:
    """A context manager for the processes, which are replicas if there are several. Between calls they are idle."""

    def __init__(self, processes: int, **settings: Any) -> None:
        self._label = f"{settings['name']} on {settings['backend']}"
        self._folder = tempfile.TemporaryDirectory(prefix="benchmark-")
        environment = environment_for(settings["backend"], os.environ) | {"TORCHINDUCTOR_CACHE_DIR": self._folder.name}
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(processes))
        if processes > 1:
            threads = str(max(torch.get_num_threads() // processes, 1))
            environment |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(settings), f"file://{self._folder.name}/store"],
                cwd=Path(__file__).parent.parent,
                env=environment | {"RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(processes)
        ]

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of `Session` in each process, and return the first one's result."""
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([method, args]), file=process.stdin, flush=True)
        first, *_ = map(self._reply, self._processes)
        return first

    def _reply(self, process: "subprocess.Popen[str]") -> Any:
        assert process.stdout
        if not (reply := process.stdout.readline()):
            raise ChildProcessError(f"{self._label} ended with status {process.wait()}")
        return json.loads(reply)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for process in self._processes:
            if error_type is not None:
                process.terminate()
            process.communicate()
        self._folder.cleanup()


def time_in_turns(workers: Mapping[str, Worker], rounds: int, burst: float) -> dict[str, dict[str, Any]]:
    """Time a burst of each warm backend in each round. Return each one's `rounds`, with its totals."""
    backends = list(workers)
    times: dict[str, list[float]] = {backend: [] for backend in backends}
    for index in range(rounds):
        first = index % len(backends)
        for backend in backends[first:] + backends[:first]:
            times[backend].append(workers[backend].call("burst", burst))
    return {backend: {"rounds": times[backend], **workers[backend].call("totals")} for backend in backends}


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever libraries print must not mix with the replies.
    settings, rank, size = json.loads(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size > 1:
        on_xla = settings["backend"].startswith("xla")
        dist.init_process_group("xla" if on_xla else "gloo", sys.argv[2], rank=rank, world_size=size)
    if settings["backend"].startswith("xla"):
        import torch_xla

        torch_xla.compile_policy(_POLICIES.get(settings["backend"], "always"))
    session = Session(**settings)
    for line in sys.stdin:
        method, args = json.loads(line)
        result = getattr(session, method)(*args)
        if settings["backend"].startswith("xla"):
            torch_xla._XLAC.wait_for_compiles()
        if not ON_GPU:  # CUDA's threads poll, and there are cores to spare.
            machine.wait_until_idle()
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
