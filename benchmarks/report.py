"""The results, their validity, and their Markdown tables."""

import statistics
from dataclasses import dataclass, field

from benchmarks.workloads import WORKLOADS


@dataclass
class Run:
    """One workload on one backend. `rounds` holds each burst's seconds per step."""

    warm_up_seconds: float
    loss: float
    rounds: list[float] = field(default_factory=list)
    peak_mib: float = 0.0
    compiles: int = 0
    fallbacks: list[str] = field(default_factory=list)
    recording_seconds: float = 0.0


@dataclass
class Result:
    """One workload on all backends. The first of `runs` is the one compared with the others."""

    name: str
    autocast: bool
    gflop: float
    runs: dict[str, Run]

    def faults(self) -> list[str]:
        """Return the reasons why the times are not valid."""
        # Backends draw different dropout masks, so those losses agree only roughly.
        tolerance = 0.1 if WORKLOADS[self.name].approximate else 0.03 if self.autocast else 1e-3
        if WORKLOADS[self.name].cache:
            tolerance = 0
        (subject, run), *peers = self.runs.items()
        faults = [f"{', '.join(run.fallbacks)} fell back"] if run.fallbacks else []
        for peer, other in peers:
            if not abs(run.loss - other.loss) <= tolerance * max(1, abs(other.loss)):
                faults.append(f"the fourth loss is {run.loss:.5f} on {subject} and {other.loss:.5f} on {peer}")
        return faults

    def ratios(self, backend: str, peer: str) -> list[float]:
        """Return the backend's speed over the peer's in each round."""
        return [theirs / ours for theirs, ours in zip(self.runs[peer].rounds, self.runs[backend].rounds, strict=True)]

    def speed_over(self, peer: str, backend: str = "") -> str:
        """Return the median of the rounds' ratios, with their range. By default it is the first backend's."""
        return spread(self.ratios(backend or next(iter(self.runs)), peer))


def spread(ratios: list[float]) -> str:
    """Return the median, with the range."""
    return f"**{statistics.median(ratios):.2f}**" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def table(rows: list[dict[str, str]]) -> str:
    """Return a Markdown table whose columns are the rows' keys."""
    names = list(max(rows, key=len))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(results: list[Result], matmul_gflops: float) -> str:
    """Return the table of speeds, the table of costs, and any faults."""
    tables = [table([_speeds(result, matmul_gflops) for result in results]), table([_costs(r) for r in results])]
    faults = [f"`{result.name}` does not count: {fault}." for result in results for fault in result.faults()]
    return "\n\n".join(tables + faults)


def _speeds(result: Result, matmul_gflops: float) -> dict[str, str]:
    subject, *peers = result.runs
    row = {"Workload": f"`{result.name}`"}
    row |= {f"{subject} speed over {peer}": "void" if result.faults() else result.speed_over(peer) for peer in peers}
    row |= {f"{backend}, ms": f"{statistics.median(run.rounds) * 1e3:.2f}" for backend, run in result.runs.items()}
    if not result.gflop:
        return row
    share = result.gflop / matmul_gflops / statistics.median(result.runs[subject].rounds)
    return row | {"Share of the matmul limit": f"{share:.0%}", "GFLOP": f"{result.gflop:.2f}"}


def _costs(result: Result) -> dict[str, str]:
    row = {"Workload": f"`{result.name}`"}
    row |= {f"{backend} warm-up, s": f"{run.warm_up_seconds:.1f}" for backend, run in result.runs.items()}
    row |= {f"{backend} peak, MiB": f"{run.peak_mib:.0f}" for backend, run in result.runs.items()}
    for backend, run in result.runs.items():
        if backend.startswith("xla"):
            row[f"{backend} compiles"] = str(run.compiles)
            row[f"{backend} recording, ms"] = f"{run.recording_seconds * 1e3:.2f}" if run.recording_seconds else ""
    return row
