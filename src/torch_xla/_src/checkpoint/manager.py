"""Keeps a run's checkpoints in one folder that all its processes share. `layout.py` has the layout."""

import contextlib
import copy
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map

from torch_xla._src.checkpoint import layout
from torch_xla._src.checkpoint.planners import SPMDLoadPlanner, with_host_shards
from torch_xla._src.cluster.process_group import ProcessGroupXla
from torch_xla._src.data import atomic
from torch_xla._src.runtime import world
from torch_xla._src.runtime.step import sync
from torch_xla._src.util import T

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def prime_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Make a new optimizer create its state, so that a checkpoint can be loaded into it. No parameter changes."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    before = [(p.detach().clone(), p.grad) for p in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for parameter, (value, grad) in zip(parameters, before, strict=True):
        parameter.detach().copy_(value)
        parameter.grad = grad
    sync()
    return optimizer


def _own_group() -> dist.ProcessGroup | None:
    """Return a separate process group, so that the saving thread's collectives don't interleave with the program's."""
    if world.process_count() == 1:
        return None
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    group = dist.new_group(backend="xla")
    assert isinstance(group, ProcessGroupXla)
    group.launches_collectives = False
    return group


def _snapshot(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else value.detach().clone()
    return copy.deepcopy(value)


def _warn_of_failures(path: Path, unjoined: deque[Future[None]]) -> None:
    def warn(future: Future[None]) -> None:
        if (error := future.exception()) is not None:
            warnings.warn(f"CheckpointManager could not write a checkpoint to {path}: {error!r}", stacklevel=1)

    for future in unjoined:
        future.add_done_callback(warn)


class CheckpointManager:
    """Saves every `save_interval` steps under `path`, and keeps the latest `max_to_keep`, or with 0 all of them.

    All processes make the same calls. With several, and no `process_group`, it initialises `torch.distributed` if the
    program has not. `chkpt_on_preemption` is accepted, and has no effect. Each process writes with `num_of_threads`.

    It lists, loads and prunes PyTorch/XLA's checkpoints too. It never deletes or overwrites other files under `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int | None = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
        *,
        num_of_threads: int | None = 1,
    ) -> None:
        if isinstance(process_group, int):
            raise TypeError(
                f"CheckpointManager expected a process group, but got {process_group}: pass num_of_threads by name"
            )
        if num_of_threads is not None and num_of_threads < 1:
            raise ValueError(f"CheckpointManager expected num_of_threads >= 1, but got {num_of_threads}")
        if "://" in os.fspath(path):
            raise NotImplementedError(f"CheckpointManager expected a folder of a mounted file system, but got {path}")
        if save_interval < 1 or (max_to_keep or 0) < 0 or (max_pending_async is not None and max_pending_async < 1):
            raise ValueError(
                "CheckpointManager expected save_interval >= 1, max_to_keep >= 0 and max_pending_async >= 1, "
                f"but got {save_interval}, {max_to_keep} and {max_pending_async}"
            )
        self.base_path = Path(path).absolute()
        self.save_interval, self.max_to_keep, self._max_pending = save_interval, max_to_keep, max_pending_async or 1
        self.num_of_threads = num_of_threads or 1
        self._group = process_group or _own_group()
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        weakref.finalize(self, _warn_of_failures, self.base_path, self._pending)

    def all_steps(self) -> list[int]:
        """Return the steps that have a complete checkpoint, in ascending order."""
        return list(layout.checkpoints(self.base_path))

    def should_save(self, step: int) -> bool:
        """Return whether this step is due."""
        return step % self.save_interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Write a checkpoint if the step is due or `force` is true, and return whether it did."""
        saving = self.save_async(step, state_dict, force)
        if saving:
            self.join()
        return saving

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """As `save`, but return once the state has been copied to the host. `join` waits for the files."""
        if not isinstance(step, int) or step < 0:
            raise ValueError(f"CheckpointManager expected a step that is a whole number, but got {step!r}")
        if not (force or self.should_save(step)):
            return False
        sync()
        while len(self._pending) >= self._max_pending:
            self._pending.popleft().result()
        if not self._pending:  # Otherwise folders are being renamed, and only the writer's own check is reliable.
            layout.check_replaceable(self.base_path, int(step))
        state = {
            key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state_dict.items()
        }
        self._pending.append(self._writer.submit(self._write, int(step), tree_map(_snapshot, with_host_shards(state))))
        return True

    def join(self) -> None:
        """Wait for the checkpoints that are being written, and raise what went wrong with them."""
        while self._pending:
            self._pending.popleft().result()

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Load a step's checkpoint into `state_dict`, in place."""
        self.join()
        folders = layout.checkpoints(self.base_path)
        if step not in folders:
            raise FileNotFoundError(f"{self.base_path} has the steps {list(folders)}, but not {step}")
        layout.check_readable(folders[step])
        sync()
        dcp.load(state_dict, checkpoint_id=folders[step], planner=SPMDLoadPlanner(), **self._group_options())

    def _group_options(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self._group is None}

    def _on_rank_zero(self, action: Callable[[], T]) -> T:
        """Call `action` in rank 0. All wait for it, and return or raise as it does."""
        if self._group is None:
            return action()
        outcome: list[Any] = [None, None]
        if self._group.rank() == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def _write(self, step: int, state: dict[str, Any]) -> None:
        with contextlib.ExitStack() as stack:

            def begin() -> str:
                self.base_path.mkdir(parents=True, exist_ok=True)
                # Another manager of this folder would take the partial checkpoint for a leftover.
                stack.enter_context(atomic.locked(self.base_path))
                return layout.begin(self.base_path, step).name

            partial = self.base_path / self._on_rank_zero(begin)
            writer = dcp.FileSystemWriter(partial, thread_count=self.num_of_threads)
            dcp.save(state, storage_writer=writer, **self._group_options())
            self._on_rank_zero(lambda: layout.commit(self.base_path, step, partial, self.max_to_keep))
