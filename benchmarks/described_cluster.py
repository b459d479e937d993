"""Compile a `fully_shard` step for eight described H100s, and print how much work its schedule puts inside collectives.

One process records the step as rank 0 of a group whose other ranks do not exist. Nothing runs.
"""

import argparse
import os
import re
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_xla
from benchmarks import report
from benchmarks.described_gpu import compile_module, stand_in
from benchmarks.workloads import WORKLOADS, build

RANKS = list(range(8))


class Collectives:
    """FSDP2's all-gather and reduce-scatter, as the `xla` backend records them."""

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, op: object = None, **_: object) -> None:
        if op is None:
            result = torch.ops.lazuli.all_gather(input_tensor, RANKS, RANKS)
        else:
            result = torch.ops.lazuli.reduce_scatter(input_tensor.view(len(RANKS), -1), RANKS, RANKS, "sum") / len(
                RANKS
            )
        output_tensor.copy_(result.flatten())


def sharded_module(name: str) -> str:
    """Return the StableHLO of a forward and a backward pass, with weights that are gathered in bfloat16."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=len(RANKS))
    mesh, (model, batch) = dist.init_device_mesh("xla", (len(RANKS),)), build(name)
    blocks: list[Any] = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for block in (*blocks, model):
        sharded: Any = fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        sharded.set_custom_all_gather(Collectives())
        sharded.set_custom_reduce_scatter(Collectives())
    torch_xla.sync()
    loss = model(**{key: value.to("xla") for key, value in batch.items()})["loss"]
    loss.backward()
    return str(torch_xla._XLAC.pending_module())


def products_inside(hlo: str, collective: str) -> list[int]:
    """Return how many matrix products the schedule has between the start and the end of each such collective."""
    lines = hlo[hlo.index("\nENTRY") :].splitlines()
    starts = {line.split()[0]: i for i, line in enumerate(lines) if re.match(rf"\s*%{collective}\S*start\S* = ", line)}
    ends = {name: next(i for i, line in enumerate(lines) if f"-done({name})" in line) for name in starts}
    return [sum("__cublas" in line for line in lines[starts[name] : ends[name]]) for name in starts]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.described_cluster", description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-490m", choices=WORKLOADS)
    os.environ.update(stand_in())
    compiled = compile_module(sharded_module(parser.parse_args().workload), len(RANKS))
    rows = []
    for collective in ("all-gather", "reduce-scatter"):
        counts = products_inside(compiled.hlo, collective)
        overlapping = {"That overlap products": str(sum(map(bool, counts))), "Products inside them": str(sum(counts))}
        rows.append({"Collective": collective, "Count": str(len(counts)), **overlapping})
    print(f"{report.table(rows)}\n\nPeak memory: {compiled.peak_bytes / 1e9:.2f} GB.", flush=True)
    os._exit(0)  # At a normal exit, the pending collectives would run.


if __name__ == "__main__":
    main()
