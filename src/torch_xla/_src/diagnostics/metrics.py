"""Counts and times of what the device did: compiles, runs, transfers and fallbacks."""

from collections.abc import Iterable

from torch_xla import _XLAC

_OWN_PREFIXES = ("Kernel::", "Composite::")  # Any other counter with a namespace counts a fallback.
_HEADLINES = {
    "Compiles": "CompileTime",
    "Host reads": "TransferFromDeviceTime",
    "Uploads": "TransferToDeviceTime",
    "Executions": "ExecuteTime",
}


def counter_names() -> list[str]:
    """Return the names of the counters that are not zero."""
    return sorted(name for name, value in _XLAC.counters().items() if value)


def counter_value(name: str) -> int | None:
    """Return a counter's value, or `None` if it has counted nothing."""
    return _XLAC.counters().get(name) or None


def metric_names() -> list[str]:
    """Return the names of the metrics that have samples."""
    return sorted(name for name, (count, _, _) in _XLAC.metrics().items() if count)


def metric_data(name: str) -> tuple[int, float, tuple[tuple[float, float], ...]] | None:
    """Return a metric's count, total nanoseconds and recent `(timestamp, nanoseconds)` samples, or `None`."""
    count, total, samples = _XLAC.metrics().get(name, (0, 0, ()))
    return (count, total, tuple(samples)) if count else None


def executed_fallback_ops() -> list[str]:
    """Return the ops that ran on PyTorch's CPU kernels because they have no lowering, as `namespace::name`."""
    return [name for name in counter_names() if "::" in name and not name.startswith(_OWN_PREFIXES)]


def clear_counters() -> None:
    """Reset the counters."""
    _XLAC.clear_counters()


def clear_metrics() -> None:
    """Reset the metrics."""
    _XLAC.clear_metrics()


def clear_all() -> None:
    """Reset the counters and the metrics."""
    clear_counters()
    clear_metrics()


def metrics_report() -> str:
    """Return a summary of what usually explains a slow step, followed by every metric and counter."""
    return _summary() + "\n" + _details(counter_names(), metric_names())


def short_metrics_report(counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None) -> str:
    """Return the summary with the main metrics and the fallbacks, or only the counters and metrics named."""
    if counter_names is None and metric_names is None:
        return _summary() + "\n" + _details(["MarkStep", *executed_fallback_ops()], _HEADLINES.values())
    return _details(counter_names or (), metric_names or ())


def _summary() -> str:
    rows = []
    for label, name in _HEADLINES.items():
        count, total, _ = metric_data(name) or (0, 0, ())
        rows.append((label, f"{count} in {_duration(total)}" if count else "0"))
    fallbacks = ", ".join(f"{name} ({counter_value(name)})" for name in executed_fallback_ops())
    rows.insert(2, ("Fallbacks", fallbacks or "none"))
    interpreted, compiled = (counter_value(f"{tier}Runs") or 0 for tier in ("Interpreted", "Compiled"))
    rows.append(("Tiers", f"{interpreted} interpreted, {compiled} compiled"))
    hits, misses = (counter_value(f"PersistentCache{kind}") or 0 for kind in ("Hit", "Miss"))
    if hits or misses:
        rows.append(("Disk cache", f"hits: {hits}, misses: {misses}"))
    used, peak, _ = _XLAC.memory_info() if _XLAC.runtime_started() else (0, 0, 0)
    rows.append(("Memory", f"{used / 2**20:.1f} MiB, peak {peak / 2**20:.1f} MiB"))
    return "".join(f"{label + ':':<12}{text}\n" for label, text in rows)


def _details(counters: Iterable[str], metrics: Iterable[str]) -> str:
    lines = []
    for name in metrics:
        if data := metric_data(name):
            lines += [f"Metric: {name}", f"  TotalSamples: {data[0]}", f"  Accumulator: {_duration(data[1])}"]
    for name in counters:
        if value := counter_value(name):
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "".join(line + "\n" for line in lines)


def _duration(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e9:.2f} s" if nanoseconds >= 1e9 else f"{nanoseconds / 1e6:.2f} ms"
