"""Patches of libraries whose code for `xla` was written for PyTorch/XLA on a TPU."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_xla import _XLAC
from torch_xla._src.cluster import collectives
from torch_xla._src.patches import accelerator
from torch_xla._src.patches.import_hooks import after_import, wrap_after_import
from torch_xla._src.runtime import world

Function = Callable[..., Any]

_hidden = False  # While accelerate's state is for the CPU.
_LIGHTNING_PACKAGES = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
_LIGHTNING_CONVERSIONS = (
    *("convert_module", "convert_input", "convert_output"),
    *("forward_context", "module_init_context", "tensor_init_context"),
)


def _is_xla_available(original: Function, check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    """On a TPU accelerate would leave mixed precision to XLA_USE_BF16, and on a GPU it would autocast CUDA tensors."""
    return not (_hidden or check_is_tpu or check_is_gpu) and original()


def _hide(hidden: bool) -> None:
    global _hidden
    _hidden = hidden
    if "transformers.training_args" in sys.modules and hidden:
        importlib.import_module("transformers.trainer")  # It imports our modules only if it finds the device.
    utilities = vars(sys.modules.get("transformers.utils.import_utils", functools))
    if hasattr(check := utilities.get("is_torch_xla_available"), "cache_clear") and "USE_TORCH_XLA" in utilities:
        given = utilities.setdefault("_GIVEN_USE_TORCH_XLA", utilities["USE_TORCH_XLA"])
        utilities["USE_TORCH_XLA"] = "0" if hidden else given
        check.cache_clear()  # type: ignore[union-attr]


def _start_state(original: Function, state: Any, cpu: bool = False, **options: object) -> None:
    """It would take the device in spite of `cpu`, and -1 for the local rank, so that no process prints."""
    is_new = not getattr(type(state), "_shared_state", None)
    if is_new:
        _hide(bool(cpu))
    original(state, cpu, **options)
    if is_new and getattr(state, "backend", None) == "xla":
        state.local_process_index = world.local_rank()
        _wrap_prepare_model()


@functools.cache
def _wrap_prepare_model() -> None:
    """Its module imports torch, and so is half loaded when the other patches are installed."""
    wrap_after_import("accelerate.accelerator", "Accelerator.prepare_model", _prepare_model)


def _prepare_model(original: Function, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """On CUDA, DDP gives each rank the weights of rank 0."""
    evaluates = kwargs.get("evaluation_mode", args[1:2] == (True,))
    is_new = not getattr(model, "_is_accelerate_prepared", False)
    prepared = original(self, model, *args, **kwargs)
    if self.distributed_type == "XLA" and self.num_processes > 1 and is_new and not evaluates:
        collectives.broadcast_master_param(model)
    return prepared


def _gather_object(original: Function, object: Any) -> Any:
    """It would raise, even on one process."""
    if getattr(sys.modules["accelerate.state"].PartialState(), "backend", None) != "xla":
        return original(object)
    if world.world_size() == 1:
        return object
    return collectives.mesh_reduce("gather_object", object, lambda lists: [item for each in lists for item in each])


def _start_accelerator(original: Function, state: Any, *args: Any, **kwargs: Any) -> None:
    """It shards with FSDP2 only among GPUs, for which it calls nothing but `torch.distributed`."""
    if getattr(kwargs.get("fsdp_plugin"), "fsdp_version", None) == 2 and not getattr(
        type(state), "_shared_state", None
    ):
        accelerate = sys.modules["accelerate.state"]
        shared = accelerate.PartialState(kwargs.get("cpu", False))
        if shared.backend == "xla" and shared.num_processes > 1:
            if not dist.is_initialized():
                dist.init_process_group("xla")
            shared.distributed_type = accelerate.DistributedType.MULTI_GPU
    original(state, *args, **kwargs)


def _shards_with_fsdp2() -> bool:
    shared = getattr(sys.modules["accelerate.state"].PartialState, "_shared_state", None) or {}
    return bool(shared.get("backend") == "xla" and shared.get("distributed_type") == "FSDP")


def _as_among_gpus(original: Function, *args: object, **kwargs: object) -> Any:
    """`Trainer`'s code for xla knows no DTensors."""
    if _hidden or not _shards_with_fsdp2():
        return original(*args, **kwargs)
    _hide(True)
    try:
        return original(*args, **kwargs)
    finally:
        _hide(False)


def _patch_training_arguments(module: Any) -> None:
    original = module.TrainingArguments.parallel_mode

    def parallel_mode(self: Any) -> Any:
        mode, options = original.fget(self), self.fsdp_config
        wants_fsdp2 = (
            self.fsdp and isinstance(options, dict) and not options.get("xla") and options.get("version", 2) == 2
        )
        return module.ParallelMode.DISTRIBUTED if mode.name == "TPU" and wants_fsdp2 and self.world_size > 1 else mode

    module.TrainingArguments.parallel_mode = property(parallel_mode, doc=original.__doc__)


def allow_fsdp2_in_trainer() -> None:
    """accelerate and `Trainer` would take any xla device for a TPU, on which they know only PyTorch/XLA's FSDP."""
    wrap_after_import("accelerate.state", "AcceleratorState.__init__", _start_accelerator)
    after_import("transformers.training_args", _patch_training_arguments)
    for method in ("save_model", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"):
        wrap_after_import("transformers.trainer", f"Trainer.{method}", _as_among_gpus)


def patch_accelerate() -> None:
    """accelerate, and so `Trainer` and TRL, must print, obey `cpu=True`, autocast, gather, and start ranks alike."""
    wrap_after_import("accelerate.utils.imports", "is_torch_xla_available", _is_xla_available)
    wrap_after_import("accelerate.utils.operations", "gather_object", _gather_object)
    wrap_after_import("accelerate.state", "PartialState.__init__", _start_state)


def name_device_in_maps() -> None:
    """A device map gives an accelerator as a bare index, which PyTorch takes for one that it was built for."""

    def with_names(original: Function, *args: object, **kwargs: object) -> Any:
        places = original(*args, **kwargs)
        if accelerator.is_chosen() and isinstance(places, dict):
            places = type(places)((name, f"xla:{to}" if type(to) is int else to) for name, to in places.items())
        return places

    wrap_after_import("accelerate.utils.modeling", "infer_auto_device_map", with_names)
    wrap_after_import("transformers.integrations.accelerate", "_get_device_map", with_names)


def _start_precision(package: str, original: Function, plugin: Any, precision: str = "32-true") -> None:
    if precision not in ("16-true", "bf16-true", "bf16-mixed"):
        return original(plugin, precision)  # type: ignore[no-any-return]
    original(plugin, "32-true")
    plugins = importlib.import_module(f"{package}.plugins.precision")
    usual = plugins.MixedPrecision(precision, "xla") if "mixed" in precision else plugins.HalfPrecision(precision)
    vars(plugin).update({name: getattr(usual, name) for name in _LIGHTNING_CONVERSIONS}, precision=precision)


def patch_lightning() -> None:
    """Its plugin would only set XLA_USE_BF16. It gets the conversions of the plugins for other devices."""
    for package in _LIGHTNING_PACKAGES:
        start = functools.partial(_start_precision, package)
        wrap_after_import(f"{package}.plugins.precision.xla", "XLAPrecision.__init__", start)


def allow_in_hub_kernels() -> None:
    """transformers consults `kernels` at each `train()` and `eval()`, and it rejects devices that it doesn't know."""
    for module in ("kernels._internals.layer.kernelize", "kernels.layer.kernelize"):  # The second is an older one.
        wrap_after_import(module, "_validate_device_type", lambda check, name: None if name == "xla" else check(name))


def _prepare_cache(original: Function, model: Any, options: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The mask makes a longer cache exact. One that the caller gives, or will get back, stays as it is."""
    call = inspect.signature(original).bind(model, options, inputs, *args, **kwargs)
    is_given = any(inputs.get(name) is not None for name in ("cache", "past_key_values"))
    is_plain = getattr(call.arguments["generation_mode"], "value", "") in ("greedy_search", "sample", "beam_search")
    is_open = not (is_given or options.return_dict_in_generate or getattr(options, "is_assistant", False))
    if model.device.type == "xla" and not _XLAC.has_aten_device() and is_plain and is_open:
        if options.cache_implementation is None and getattr(model, "_can_compile_fullgraph", False):
            options.cache_implementation = "static"
        if options.cache_implementation == "static":
            call.arguments["max_cache_length"] = 1 << (call.arguments["max_cache_length"] - 1).bit_length()
    return original(*call.args, **call.kwargs)


def keep_generation_static() -> None:
    """Where nothing is interpreted, a cache that grows would compile at each token."""
    wrap_after_import("transformers.generation.utils", "GenerationMixin._prepare_cache_for_generation", _prepare_cache)
