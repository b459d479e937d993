"""All that this package changes in PyTorch and other Python libraries. Other devices behave as they did.

Every `import torch` loads this package, so a patch waits for the device's first use unless it must come before that.
"""

import atexit
import threading
from collections.abc import Callable
from typing import NamedTuple

from torch_xla._src.composites import marker_kernels, markers, xla_ops
from torch_xla._src.patches import (
    accelerator,
    attention,
    control_flow,
    distributed,
    jit,
    libraries,
    losses,
    optimizers,
    registration,
    shutdown,
    sparse_adam,
    storage,
)
from torch_xla._src.util import outside_dynamo

EARLY, LATE = "at import", "at first use"

_lock = threading.RLock()
_installed: set[str] = set()  # EARLY, and once the device has been used LATE.


class Patch(NamedTuple):
    """One change. The docstring of `install` says why it is needed."""

    name: str
    when: str
    install: Callable[[], None]
    what: str


def _wait_at_exit() -> None:
    """A thread that asks for the GIL during shutdown aborts the process. If the device is unused, nothing waits."""
    atexit.register(lambda: shutdown.finish_work_in_flight() if LATE in _installed else None)


PATCHES = (
    Patch("device module", EARLY, registration.add_device_module, "torch.xla"),
    Patch("seeding", EARLY, registration.seed_with_torch, "torch.random._seed_custom_device"),
    Patch("forked generators", EARLY, registration.fork_with_torch, "torch.random.fork_rng"),
    Patch("accelerator", EARLY, accelerator.answer_for_the_device, "torch.accelerator, torch.Event and torch.Stream"),
    Patch("moves", EARLY, accelerator.add_moves, "Tensor.xla, Module.xla, pinning and from_dlpack's devices"),
    Patch("loading", EARLY, storage.wrap_loading, "torch.serialization's device registry and _legacy_load"),
    Patch("TorchScript", EARLY, jit.allow_loading, "torch.jit.load"),
    Patch("to_dlpack", EARLY, storage.wrap_to_dlpack, "torch.utils.dlpack.to_dlpack"),
    Patch("associative_scan", EARLY, control_flow.allow_associative_scan, "its default mode"),
    Patch("new storages", EARLY, storage.wrap_constructor, "UntypedStorage.__new__"),
    Patch("torch.compile", EARLY, registration.replace_openxla, "the backend openxla, once Dynamo is imported"),
    Patch("default backend", EARLY, registration.take_over_from_inductor, "torch._TorchCompileInductorWrapper"),
    Patch("marker ops", EARLY, markers.define_ops, "torch.ops.lazuli.mark_inputs, mark_outputs and as_whole_op"),
    Patch("marker kernels", EARLY, marker_kernels.install, "the kernels of those for xla tensors"),
    Patch("xla ops", EARLY, xla_ops.define, "torch.ops.xla"),
    Patch("exit", EARLY, _wait_at_exit, "an atexit handler"),
    Patch("meshes", EARLY, distributed.allow_meshes, "the backend xla, DeviceMesh, and DTensor's distribute functions"),
    Patch("accelerate", EARLY, libraries.patch_accelerate, "its state, gather_object and prepare_model, once imported"),
    Patch("FSDP2", EARLY, libraries.allow_fsdp2_in_trainer, "the states of accelerate and Trainer, once imported"),
    Patch("device maps", EARLY, libraries.name_device_in_maps, "those of transformers and accelerate, once imported"),
    Patch("Lightning", EARLY, libraries.patch_lightning, "XLAPrecision, once imported"),
    Patch("type names", LATE, accelerator.accept_type_names, "Tensor.type"),
    Patch("denormals", LATE, registration.launch_before_denormal_mode, "torch.set_flush_denormal"),
    Patch("exchange", LATE, storage.allow_exchange, "Tensor's DLPack methods, and the pickling of storages for queues"),
    Patch("flex_attention", LATE, attention.serve_flex_attention, "its device check and kernels, once imported"),
    Patch("packed sequences", LATE, attention.serve_packed_sequences, "flash attention, and jagged tensors' choice"),
    Patch("linear_cross_entropy", LATE, losses.join_linear_cross_entropy, "its chunked forms, once imported"),
    Patch("control flow", LATE, control_flow.route_higher_order_ops, "cond, while_loop and scan, and their front end"),
    Patch("storages", LATE, storage.wrap_methods, "Tensor's deepcopy and pickling, and five methods of UntypedStorage"),
    Patch("fast optimizers", LATE, optimizers.allow_fast_paths, "the lists of foreach and fused devices and classes"),
    Patch("Adam", LATE, optimizers.fuse_adam, "torch.optim.adam._multi_tensor_adam"),
    Patch("SparseAdam", LATE, sparse_adam.allow_dense_gradients, "SparseAdam.step"),
    Patch("optimizer steps", LATE, optimizers.hook_step, "a global optimizer post-step hook"),
    Patch("sharding", LATE, distributed.serve_sharding, "the ops of FSDP2 and DTensor, fake devices and SyncBatchNorm"),
    Patch("custom ops", LATE, registration.record_custom_ops, "CustomOpDef._register_to_dispatcher"),
    Patch(
        "quantization", LATE, registration.record_quantization_ops, "four ops of quantized_decomposed, once imported"
    ),
    Patch("generation", LATE, libraries.keep_generation_static, "the default cache of transformers, once imported"),
    Patch("hub kernels", LATE, libraries.allow_in_hub_kernels, "the kernels package's device check, once imported"),
)


def install(when: str) -> None:
    """Install the patches that are due at this time, unless that has been done."""
    with _lock:
        if when not in _installed:
            _installed.add(when)
            for patch in PATCHES:
                if patch.when == when:
                    patch.install()


@outside_dynamo
def install_late() -> None:
    """Install the remaining patches. It must be called before the first xla tensor is made or the runtime starts."""
    install(LATE)
