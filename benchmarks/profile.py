"""Where a step's time goes: recording, the launch, and each kernel and XLA fusion of the run."""

import collections
import gzip
import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch_xla
from benchmarks import report
from benchmarks.workloads import TrainingStep, steps_in
from torch_xla.debug import metrics, profiler

SECONDS = 2
MAX_TRACED_STEPS = 5
MOST_ROWS = 30
TOP_KERNELS = 10


def _outermost(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the events of XLA's ops, without those inside a loop, whose own event covers them."""
    ops = sorted((event for event in events if "hlo_op" in event.get("args", {})), key=lambda event: event["ts"])
    ends: dict[int, float] = {}
    for event in ops:
        if event["ts"] >= ends.get(event["tid"], 0):
            ends[event["tid"]] = event["ts"] + event["dur"]
            yield event


def _label(name: str) -> str:
    """Return the name of the composite that a kernel replaces, or of an XLA fusion without its numeric suffix."""
    name = re.sub(r"\.(\d+|clone)|(?<=fusion)_\d+$", "", name)[:80]
    composite = "composite." + re.sub(r"^(aten|lazuli)___?(native_)?", "", name)
    return f"kernel `{composite}`" if metrics.counter_value(f"Kernel::{composite}") else f"XLA `{name}`"


def _trace(step: TrainingStep, count: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        profiler.start_trace(folder)
        for _ in range(count):
            step()
        profiler.stop_trace()
        return json.loads(gzip.decompress(next(Path(folder).rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]


def _ops(events: list[dict[str, Any]]) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Return the seconds and the calls of each label: on the device, where the trace has one."""
    names = {event["pid"]: event["args"]["name"] for event in events if event.get("name") == "process_name"}
    on_device = [event for event in events if "/device:" in names.get(event.get("pid"), "")]
    seconds: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()
    for event in _outermost(on_device or events):
        seconds[_label(event["name"])] += event["dur"] / 1e6
        calls[_label(event["name"])] += 1
    for label, _ in seconds.most_common()[MOST_ROWS:]:
        seconds["the rest"] += seconds.pop(label)
        calls["the rest"] += calls.pop(label)
    return seconds, calls


def _columns(taken: float, total: float, steps: int) -> dict[str, str]:
    return {"ms a step": f"{taken / steps * 1e3:.3f}", "Share": f"{taken / total:.1%}"}


def _table_of_ops(
    seconds: collections.Counter[str], calls: collections.Counter[str], steps: int, most: int | None = None
) -> str:
    return report.table(
        [
            {"Op": label, "Calls": f"{calls[label] / steps:.0f}", **_columns(taken, seconds.total(), steps)}
            for label, taken in seconds.most_common(most)
        ]
    )


def profile(step: TrainingStep) -> str:
    """Return two tables: the phases of a warm step, and the ops of its run. Ops overlap if XLA has a free thread."""
    for _ in range(4):
        step()
    phases: collections.Counter[str] = collections.Counter()
    count = steps_in(SECONDS, step)
    for _ in range(count):
        times = [time.perf_counter()]
        loss = step.record()
        for action in (lambda: None, torch_xla.sync, loss.item):
            action()
            times.append(time.perf_counter())
        phases.update({name: times[i + 1] - times[i] for i, name in enumerate(("Recording", "Launch", "Run"))})

    traced = min(count, MAX_TRACED_STEPS)
    by_phase = [{"Phase": name, **_columns(taken, phases.total(), count)} for name, taken in phases.items()]
    return f"{report.table(by_phase)}\n\n{_table_of_ops(*_ops(_trace(step, traced)), traced)}"


def device_time(step: TrainingStep) -> str:
    """Return the time that a warm step keeps the device busy, and its top kernels. XLA profiles without CUDA graphs."""
    seconds, calls = _ops(_trace(step, MAX_TRACED_STEPS))
    if not seconds:
        return "This platform's profiler shows no kernels."
    total = f"The device's own time is {seconds.total() / MAX_TRACED_STEPS * 1e3:.2f} ms a step."
    return f"{total}\n\n{_table_of_ops(seconds, calls, MAX_TRACED_STEPS, TOP_KERNELS)}"
