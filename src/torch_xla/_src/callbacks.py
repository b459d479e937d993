"""What the C++ core asks of Python: the other side of `csrc/config/callbacks.h`."""

import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import torch

from torch_xla import _XLAC
from torch_xla._src import config, patches
from torch_xla._src.cluster import peers
from torch_xla._src.composites import op_list
from torch_xla._src.diagnostics import explain
from torch_xla._src.patches import distributed, sparse_adam
from torch_xla._src.runtime import compiled_region, plugins, recovery, versions, world


class FallbackWarning(UserWarning):
    """An op ran PyTorch's CPU kernel, because it has no lowering."""


@functools.cache
def apply_environment() -> None:
    """Hand the core the settings that are read at import. After a failure, the next call tries again."""
    config.apply_at_import()
    op_list.select(config.COMPOSITE_OPS.get(), config.COMPOSITE_OPS.name)


def _client_config(version: str) -> SimpleNamespace:
    apply_environment()  # If `import torch` could only warn of a bad value, this raises.
    config.apply_cache_settings()
    config.warn_of_ignored_variables()
    world.is_spmd()  # Applies XLA_USE_SPMD.
    joined, platform = peers.join(), _XLAC.device_type()
    plugins.configure_process()
    plugin_path = "" if platform == "CPU" else plugins.library_path()
    versions.check(plugin_path)
    return SimpleNamespace(
        platform=platform,
        version=version,
        xla_flags=config.XLA_FLAGS.get(),
        cpu_devices=config.CPU_DEVICES.get(),
        block_cache=config.BLOCK_CACHE.get(),
        plugin_path=plugin_path,
        plugin_extension=versions.extension_for(plugin_path),
        plugin_identity=plugin_path and versions.identity_of(plugin_path),
        aten_device=plugins.aten_device(),
        needs_safeguards=bool(plugins.default().needs_safeguards()),
        has_64_bit_types=bool(plugins.default().has_64_bit_types()),
        plugin_options=plugins.gpu_options(platform) | dict(plugins.default().client_create_options() or {}),
        uses_coordinator=bool(plugins.default().requires_xla_coordinator()),
        rank=world.launched_rank(),
        size=world.launched_count(),
        timeout_seconds=config.PEER_TIMEOUT.get(),
        threads=config.XLA_THREADS.get() or str(torch.get_num_threads()),
        **{name: getattr(joined, name, "") for name in ("host", "coordinator_host", "coordinator_address")},
    )


def _find_decomposition(name: str, overload: str) -> Callable[..., object] | None:
    """Return PyTorch's Python decomposition of an op such as ("aten::add", "Tensor")."""
    from torch._decomp import decomposition_table

    namespace, _, op = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), op)
    return decomposition_table.get(getattr(packet, overload or "default"))


def _user_line() -> tuple[bytes, int]:
    file, line = explain.user_line()
    return file.encode(errors="replace"), line


def _warn_of_failed_self_test(device: str, error: str) -> None:
    _XLAC.count("FailedAtenSelfTest")
    message = f"PyTorch's device {device} cannot share memory with XLA, so each new graph is compiled: {error}"
    warnings.warn_explicit(message, UserWarning, *explain.user_line())


def install(version: Callable[[], str]) -> None:
    """Give the core its callbacks. Nothing else may call the core before this."""
    _XLAC.set_callbacks(
        first_use=patches.install_late,
        platform=lambda: config.PLATFORM.get().upper(),
        client_config=lambda: _client_config(version()),
        explain_error=peers.explain,
        agree_on_program=peers.agree_on_program,
        meet_group=peers.meet_group,
        local_rank=world.local_rank,
        passes_whole_ops_on=distributed.passes_whole_ops_on,
        drop_lost_state=recovery.drop_lost_state,
        note_sparse_rows=sparse_adam.note_rows,
        user_line=_user_line,
        warn_of_fallback=lambda message: warnings.warn_explicit(message, FallbackWarning, *explain.user_line()),
        warn_of_failed_self_test=_warn_of_failed_self_test,
        find_decomposition=_find_decomposition,
        before_run=compiled_region.before_run,
        before_first_interpretation=explain.interpreted,
        after_compile=explain.compiled,
    )
