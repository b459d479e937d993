"""Compile training steps for an H100 that is only described, and print their launches, kernels and bytes moved.

This needs no GPU. A PJRT plugin that runs on the CPU stands in for it while the step is recorded, under CUDA's name,
so the module is CUDA's. Attention is its decomposition, because cuDNN compiles only for a real device.
"""

import argparse
import collections
import functools
import gc
import math
import os
import re
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import torch_xla
from benchmarks import report
from benchmarks.workloads import FOR_GPUS, WORKLOADS, TrainingStep

H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100"  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}
"""
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE)
_SAME_ELEMENTS = ("bitcast", "convert")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ())))


def stand_in(platform: str = "CUDA") -> dict[str, str]:
    """Return the environment in which the CPU's PJRT plugin gets the modules of that platform."""
    library = _folder_of("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so"
    return {"PJRT_DEVICE": platform, "PJRT_LIBRARY_PATH": str(library)}


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", re.findall(r"\[(.*?)\]", shape)[0])))


def _bytes_of(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


def _sliced(fusion: str) -> dict[int, int]:
    """Return the bytes that a fusion reads of the parameters that it only slices, by their positions."""
    instructions = _INSTRUCTION.findall(fusion)
    users = collections.defaultdict(list)
    for name, shape, op, operands, _ in instructions:
        for operand in re.findall(r"%[^\s,]+", operands):
            users[operand].append((name, shape, op))

    def share(name: str, shape: str) -> float:
        return sum(
            _elements(its) / _elements(shape) if op == "slice" else share(user, its) if op in _SAME_ELEMENTS else 1
            for user, its, op in users[name] or [("", "", "root")]
        )

    parameters = [(int(at), name, shape) for name, shape, op, at, _ in instructions if op == "parameter"]
    return {at: round(share(name, shape) * _bytes_of(shape)) for at, name, shape in parameters}


@dataclass
class Compiled:
    """XLA's optimized HLO, its launches (CUDA graphs, and kernels outside them), and the bytes of all its buffers."""

    hlo: str
    launches: int
    peak_bytes: int

    def kernels(self) -> dict[str, int]:
        """Return the bytes that each kernel reads and writes, by its instruction's name."""
        bodies = dict(re.findall(r"^(?:ENTRY |(%\S+) )[^\n]*\{\n(.*?)^\}", self.hlo, re.MULTILINE | re.DOTALL))
        instructions = _INSTRUCTION.findall(bodies[""])
        sizes = {name: _bytes_of(shape) for name, shape, *_ in instructions}
        moved = {}
        for name, _, op, operands, rest in instructions:
            if op not in _FREE:
                names = re.findall(r"%[^\s,]+", operands)
                sliced = _sliced(bodies[re.findall(r"calls=(%[^\s,]+)", rest)[0]]) if op == "fusion" else {}
                read = {each: min(sizes[each], sliced.get(i, sizes[each])) for i, each in enumerate(names)}
                moved[name] = sizes[name] + sum(read.values())
        return moved


@functools.cache
def _plugin() -> Any:
    from jaxlib import xla_client

    library = _folder_of("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    plugin = xla_client.load_pjrt_plugin_dynamically("described", str(library))  # The stand-in is "cuda".
    xla_client.initialize_pjrt_plugin("described")
    return plugin


def compile_module(text: str, replicas: int = 1) -> Compiled:
    """Compile a module's text with the options of the CUDA platform."""
    from jaxlib import xla_client
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, stablehlo

    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    module, given = ir.Module.parse(text, context), xla_client.CompileOptions()
    topology = xla_client.make_c_api_device_topology(_plugin(), "", target_config=H100, topology=f"1x1x{replicas}")
    devices = tuple(topology._make_compile_only_devices())
    given.num_replicas = replicas
    toolkit = str(_folder_of("nvidia.cu13"))  # For ptxas and libdevice.
    with tempfile.TemporaryDirectory() as dump:
        ours = torch_xla._XLAC.cuda_compile_options() | {"xla_gpu_cuda_data_dir": toolkit, "xla_dump_to": dump}
        given.env_option_overrides = list(ours.items())
        program = devices[0].client.compile(module, xla_client.DeviceList(devices), given)
        thunks = max(Path(dump).glob("*thunk_sequence*.txt"), key=lambda path: path.stat().st_mtime_ns).read_text()
    memory = program.get_compiled_memory_stats()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    launches = len(re.findall(r"^\d+: k", thunks, re.MULTILINE))
    return Compiled(program.hlo_modules()[0].to_string(), launches, kept + memory.temp_size_in_bytes)


def module_of(step: TrainingStep) -> str:
    """Return the StableHLO of a step after the first, without running any."""
    for parameter in step.model.parameters():
        moments = {name: torch.zeros(parameter.shape).to("xla") for name in ("exp_avg", "exp_avg_sq")}
        step.optimizer.state[parameter] = {"step": torch.ones(()), **moments}
    _loss = step.record()
    return str(torch_xla._XLAC.pending_module())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.described_gpu", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=FOR_GPUS, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--hlo", type=Path, metavar="FOLDER", help="also write each step's optimized HLO there")
    parser.add_argument("--batch-multiplier", type=float, default=1, metavar="X", help="scale each batch size")
    parser.add_argument("--composites", default="default", help="as XLA_COMPOSITE_OP; a listed op is never joined")
    args = parser.parse_args()
    os.environ.update(stand_in())
    torch_xla.set_composites(args.composites)
    rows = []
    for name in args.workloads:
        compiled = compile_module(module_of(TrainingStep(name, "xla", True, args.batch_multiplier)))
        gc.collect()  # Or the next workload would run this one's pending step.
        if args.hlo:
            (args.hlo / f"{name}.txt").write_text(compiled.hlo)
        kernels = compiled.kernels()
        sizes = {"GB moved": sum(kernels.values()), "Peak GB": compiled.peak_bytes}
        row = {"Workload": name, "Launches": str(compiled.launches), "Kernels": str(len(kernels))}
        rows.append(row | {column: f"{size / 1e9:.2f}" for column, size in sizes.items()})
    print(report.table(rows))


if __name__ == "__main__":
    main()
