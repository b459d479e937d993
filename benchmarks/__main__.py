"""Time warm training steps, or whole jobs, on the xla device beside eager PyTorch, and print Markdown tables.

The backend `xla` compiles at once; `xla-never` interprets, and `xla-auto` is timed once no compile is due.
Each backend has its own process. After four warm-up steps they are timed in short, interleaved bursts, so that a change
in the machine's load affects all equally. A time is valid only if the fourth step's losses agree and no op
fell back to a CPU kernel. `xla-replay` is `xla-auto` under `torch_xla.compile(replay=True)`. With PJRT_DEVICE=CUDA, the
peers run on CUDA too, and all backends warm up at the same time.
"""

import argparse
import contextlib
import dataclasses
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import chart, machine, report, whole_jobs
from benchmarks.described_gpu import stand_in
from benchmarks.jobs import JOBS
from benchmarks.parallelism import PARALLELISMS, SHARDED
from benchmarks.worker import Worker, time_in_turns
from benchmarks.workloads import BACKENDS, FOR_GPUS, ON_GPU, STANDARD, WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}, or all (default: {' '.join(STANDARD)})")
    add(
        "--jobs",
        nargs="*",
        choices=JOBS,
        metavar="JOB",
        help=f"instead, time whole jobs: {', '.join(JOBS)} (default: all)",
    )
    add("--plugin", choices=("auto", "none"), help="use the CPU's PJRT plugin, with this XLA_ATEN_DEVICE")
    add("--backend", choices=BACKENDS, default="xla", help="the backend to measure (default: xla)")
    add("--peers", default="eager,inductor", help="the backends to compare it with (default: eager,inductor)")
    add("--autocast", action="store_true", help="run every backend under bfloat16 autocast")
    add("--threads", type=int, help="the number of cores to use (default: all)")
    add("--processes", type=int, default=1, help="share the cores and the batch among this many")
    add("--parallelism", choices=PARALLELISMS, default="ddp", help="how the processes share them (default: ddp)")
    add("--batch-multiplier", type=float, default=1, metavar="X", help="scale each workload's batch size")
    add("--rounds", type=int, help="the bursts for each backend (default: 9), or the runs of a job (default: 3)")
    add("--burst", type=float, default=0.5, metavar="SECONDS", help="the length of a burst (default: 0.5)")
    add("--memory", action="store_true", help="instead, track resident memory over 1,000 steps (default: of mlp)")
    add("--profile", action="store_true", help="instead, show a step's time by phase, kernel and XLA fusion")
    add("--chart", type=Path, metavar="FILE", help="also draw the speeds, as SVG")
    args = parser.parse_args()

    if args.rounds is None:
        args.rounds = 9 if args.jobs is None else 3
    if args.workloads == ["all"]:
        args.workloads = [name for name in WORKLOADS if ON_GPU or name not in FOR_GPUS]
    args.workloads = args.workloads or list(
        ["mlp"] if args.memory else STANDARD if args.parallelism == "ddp" else SHARDED
    )
    peers = [peer.strip() for peer in args.peers.split(",")]
    for kind, names, known in (("workload", args.workloads, WORKLOADS), ("peer", peers, BACKENDS)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    args.backends = list(dict.fromkeys([args.backend, *peers]))
    if args.profile and (not args.backend.startswith("xla") or any(WORKLOADS[name].cache for name in args.workloads)):
        parser.error("--profile needs a training workload, and an xla backend")
    for option in ("batch_multiplier", "rounds", "burst", "processes"):
        if not 0 < getattr(args, option) < math.inf:
            parser.error(f"--{option.replace('_', '-')} must be positive")
    if args.processes > 1 and any(WORKLOADS[name].cache for name in args.workloads):
        parser.error("--processes needs a training workload")
    if args.parallelism != "ddp" and (args.processes == 1 or not set(args.workloads) <= set(SHARDED)):
        parser.error(f"--parallelism {args.parallelism} needs --processes, and workloads among {', '.join(SHARDED)}")
    if ON_GPU and not torch.cuda.is_available():
        parser.error("with PJRT_DEVICE=CUDA the peers run on CUDA, which needs a GPU and a CUDA build of torch")
    if ON_GPU and (args.jobs is not None or args.processes > 1):
        parser.error("--jobs and --processes run only on the CPU")
    cores = len(os.sched_getaffinity(0))
    if args.threads is not None and not 1 <= args.threads <= cores:
        parser.error(f"--threads must be from 1 to {cores}, the number of cores here")
    return args


def limit_threads(count: int) -> None:
    """Confine this process and its workers to `count` cores. XLA sizes its pool by the cores it may use."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)


def start(name: str, backend: str, args: argparse.Namespace) -> Worker:
    settings = {"name": name, "backend": backend, "autocast": args.autocast, "batch_multiplier": args.batch_multiplier}
    return Worker(args.processes, **settings, **({"parallelism": args.parallelism} if args.processes > 1 else {}))


def measure(name: str, args: argparse.Namespace) -> report.Result:
    generates = WORKLOADS[name].cache is not None  # `generate` calls the model itself, not a compiled wrapper.
    backends = [
        backend
        for backend in args.backends
        if not (generates and backend in ("inductor", "xla-compiled", "xla-replay"))
    ]
    gflop = 0 if generates or ON_GPU else machine.step_gflop(name, args.batch_multiplier)
    machine.wait_until_idle()
    workers = {}
    with contextlib.ExitStack() as stack:

        def warm_up(backend: str) -> report.Run:
            print(f"{name}: warming up {backend}", file=sys.stderr)
            workers[backend] = stack.enter_context(start(name, backend, args))
            return report.Run(**workers[backend].call("warm_up"))

        in_parallel = stack.enter_context(ThreadPoolExecutor(len(backends))).map if ON_GPU else map
        runs = dict(zip(backends, in_parallel(warm_up, backends), strict=True))
        print(f"{name}: timing {args.rounds} rounds", file=sys.stderr)
        timed = time_in_turns({backend: workers[backend] for backend in backends}, args.rounds, args.burst)
        runs = {backend: dataclasses.replace(run, **timed[backend]) for backend, run in runs.items()}
    return report.Result(name, args.autocast, gflop, runs)


def follow_memory(name: str, args: argparse.Namespace) -> dict[str, str]:
    with start(name, args.backend, args) as worker:
        worker.call("warm_up")
        sizes = {steps: worker.call("memory_after", 100) for steps in range(100, 1001, 100)}
    columns = {f"Step {steps:,}": f"{size:.1f}" for steps, size in sizes.items()}
    return {"Resident MiB": f"`{name}` on {args.backend}", **columns, "Growth": f"{sizes[1000] - sizes[100]:+.1f}"}


def main() -> int:
    args = parse_arguments()
    if args.threads:
        limit_threads(args.threads)
    precision = "bfloat16 autocast" if args.autocast else "float32"
    setting = f"{machine.describe()}, {precision}"
    if ON_GPU:
        setting = f"{torch.cuda.get_device_name()}, {setting}"
    if args.batch_multiplier != 1:
        setting += f", batches times {args.batch_multiplier:g}"
    if args.processes > 1:
        setting += f", {args.parallelism} on {args.processes} processes"
    if args.plugin:
        os.environ.update(stand_in("ACME"), XLA_ATEN_DEVICE=args.plugin)
    if args.jobs is not None:
        jobs = {name: whole_jobs.measure(name, args.rounds) for name in args.jobs or JOBS}
        print(f"{setting}, {args.rounds} rounds.\n\n{whole_jobs.render(jobs)}")
        return int(not all(map(whole_jobs.agree, jobs.values())))

    if args.memory:
        print(f"{setting}.\n\n{report.table([follow_memory(name, args) for name in args.workloads])}")
        return 0

    if args.profile:
        for name in args.workloads:
            with start(name, args.backend, args) as worker:
                print(f"`{name}` on {setting}.\n\n{worker.call('profile')}\n")
        return 0

    results, failed, rate = [], False, 0.0
    for name in args.workloads:
        rate = 0 if ON_GPU else max(rate, machine.matmul_gflops())
        try:
            results.append(measure(name, args))
        except ChildProcessError as error:
            print(f"error: {error}", file=sys.stderr)
            failed = True
    if results:
        print(f"{setting}, {args.rounds} rounds." + (f" Best float32 matmul: {rate:.0f} GFLOP/s.\n" if rate else "\n"))
        print(report.render(results, rate))
    if args.chart and (valid := [result for result in results if not result.faults()]):
        args.chart.write_text(chart.render(valid, setting))
    return int(failed or any(result.faults() for result in results))


if __name__ == "__main__":
    sys.exit(main())
