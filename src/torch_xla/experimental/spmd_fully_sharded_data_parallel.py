"""FSDPv2: fully sharded data parallelism, as shardings from which XLA derives the collectives."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torch_xla.distributed.fsdp.wrap import Policy, wrap_children
from torch_xla.distributed.spmd import Mesh, mark_sharding
from torch_xla.distributed.spmd.api import shard_evenly
from torch_xla.distributed.spmd.mesh import axes_of, mesh_or_global

_INNER = "_orig_module."


def _rename(entries: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in entries if key.startswith(old)]:
        entries[new + key.removeprefix(old)] = entries.pop(key)


def _hide_wrapper(_: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    _rename(state, prefix + _INNER, prefix)


def _restore_wrapper(_: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    _hide_wrapper(_, state, prefix)  # PyTorch/XLA's checkpoints have the wrapper in their keys.
    _rename(state, prefix, prefix + _INNER)


class SpmdFullyShardedDataParallel(nn.Module):
    """Moves `module` to the xla device, and shards its parameters and its output's batch over the axis `fsdp`.

    Parameters that have been marked already keep their sharding, and all keep their names. `shard_output(output, mesh)`
    marks the output; by default that is its first tensor that is no scalar, also over `extra_data_axis`. Submodules that
    `auto_wrap_policy` picks are wrapped too, by `auto_wrapper_callable` if it is given, so their outputs are marked.
    """

    _orig_module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], object] | None = None,
        auto_wrap_policy: Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        if isinstance(module, SpmdFullyShardedDataParallel):
            raise ValueError("SpmdFullyShardedDataParallel expected a module that is not wrapped yet")
        super().__init__()
        self._mesh = mesh_or_global("SpmdFullyShardedDataParallel", mesh)
        self._batch_axes = ("fsdp",) if extra_data_axis is None else (extra_data_axis, "fsdp")
        axes_of("SpmdFullyShardedDataParallel", self._mesh, self._batch_axes)
        self._shard_output = shard_output
        if auto_wrap_policy is not None:
            wrapper = auto_wrapper_callable or SpmdFullyShardedDataParallel
            options: dict[str, Any] = {"mesh": mesh, "shard_output": shard_output, "extra_data_axis": extra_data_axis}
            wrap_children(module, auto_wrap_policy, lambda child: wrapper(child, **options))
        self._orig_module = module.to("xla")
        self.training = module.training
        for parameter in module.parameters():
            shard_evenly(parameter, self._mesh, ("fsdp",))
        self._register_state_dict_hook(_hide_wrapper)
        self.register_load_state_dict_pre_hook(_restore_wrapper)

    @property
    def module(self) -> nn.Module:
        """Return the module inside."""
        return self._orig_module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module, and mark its output."""
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
        elif batches := [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.dim() > 0]:
            mark_sharding(batches[0], self._mesh, (self._batch_axes, *[None] * (batches[0].dim() - 1)))
        return output

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the parameters under the names that they had before they were wrapped."""
        return ((name.replace(_INNER, ""), each) for name, each in super().named_parameters(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("_orig_module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self._orig_module[key]  # type: ignore[index]
