"""Compile training steps for an H100 that is only described, and print their kernels, bytes moved and peak memory.

This needs no GPU. A PJRT plugin that runs on the CPU stands in for it while the step is recorded, so the module is an
accelerator's. Attention is its decomposition, because cuDNN compiles only for a real device.
"""

import argparse
import functools
import gc
import math
import os
import re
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
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}
"""
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)", re.MULTILINE)
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    return Path(next(iter(spec.submodule_search_locations or ())))


def stand_in() -> dict[str, str]:
    """Return the environment in which ops are recorded as for an accelerator."""
    library = _folder_of("xla_plugins.xla_cpu_pjrt") / "xla_cpu_pjrt.so"
    return {"PJRT_DEVICE": "DESCRIBED", "PJRT_LIBRARY_PATH": str(library)}


def _bytes_of(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


@dataclass
class Compiled:
    """XLA's optimized HLO, and the bytes of its arguments, results and temporaries."""

    hlo: str
    peak_bytes: int

    def kernels(self) -> dict[str, int]:
        """Return the bytes of each kernel's operands and results, by its instruction's name."""
        instructions = _INSTRUCTION.findall(self.hlo[self.hlo.index("\nENTRY") :])
        sizes = {name: _bytes_of(shape) for name, shape, _, _ in instructions}
        return {
            name: sizes[name] + sum(map(sizes.__getitem__, set(re.findall(r"%[^\s,]+", operands))))
            for name, _, op, operands in instructions
            if op not in _FREE
        }


@functools.cache
def _device() -> Any:
    from jaxlib import xla_client

    library = _folder_of("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    plugin = xla_client.load_pjrt_plugin_dynamically("cuda", str(library))
    xla_client.initialize_pjrt_plugin("cuda")
    topology = xla_client.make_c_api_device_topology(plugin, "", target_config=H100, topology="1x1x1")
    return topology._make_compile_only_devices()[0]


def compile_module(text: str) -> Compiled:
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
    options = xla_client.CompileOptions()
    toolkit = str(_folder_of("nvidia.cu13"))  # For ptxas and libdevice.
    options.env_option_overrides = [
        ("xla_gpu_enable_triton_gemm", False),
        ("xla_allow_excess_precision", False),
        ("xla_gpu_cuda_data_dir", toolkit),
    ]
    module = ir.Module.parse(text, context)
    program = _device().client.compile(module, xla_client.DeviceList((_device(),)), options)
    memory = program.get_compiled_memory_stats()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Compiled(program.hlo_modules()[0].to_string(), kept + memory.temp_size_in_bytes)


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
    args = parser.parse_args()
    os.environ.update(stand_in())
    rows = []
    for name in args.workloads:
        compiled = compile_module(module_of(TrainingStep(name, "xla", autocast=True)))
        gc.collect()  # Or the next workload would run this one's pending step.
        if args.hlo:
            (args.hlo / f"{name}.txt").write_text(compiled.hlo)
        kernels = compiled.kernels()
        sizes = {"GB moved": sum(kernels.values()), "Peak GB": compiled.peak_bytes}
        rows.append({"Workload": name, "Kernels": str(len(kernels))} | {k: f"{v / 1e9:.2f}" for k, v in sizes.items()})
    print(report.table(rows))


if __name__ == "__main__":
    main()
