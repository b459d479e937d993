"""Keeps a run's checkpoints in one folder that all its processes share.

A step's checkpoint is written to `<step>.partial`, and renamed to `<step>` once all processes have finished, so a
folder named by a number alone is always complete. It holds DCP's files, and the version of this layout.
"""

import copy
import json
import os
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map

import torch_xla
from torch_xla import _world
from torch_xla.distributed.xla_backend import ProcessGroupXla
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, with_host_shards

_VERSION = 1
_MANIFEST = "manager.json"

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
    torch_xla.sync()
    return optimizer


def _own_group() -> dist.ProcessGroup | None:
    """Return a group whose collectives, on the saving thread, cannot come between the program's own."""
    if _world.size() == 1:
        return None
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    group = dist.new_group(backend="xla")
    assert isinstance(group, ProcessGroupXla)
    group.launches_collectives = False
    return group


def _frozen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else value.detach().clone()
    return copy.deepcopy(value)


class CheckpointManager:
    """Saves every `save_interval` steps under `path`, and keeps the latest `max_to_keep`, or with 0 all of them.

    All processes make the same calls. With several, and no `process_group`, it initialises `torch.distributed` if the
    program has not. `chkpt_on_preemption` is accepted, and has no effect.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int | None = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if "://" in os.fspath(path):
            raise NotImplementedError(f"CheckpointManager expected a folder of a mounted file system, but got {path}")
        if save_interval < 1 or (max_to_keep or 0) < 0 or (max_pending_async is not None and max_pending_async < 1):
            raise ValueError(
                "CheckpointManager expected save_interval >= 1, max_to_keep >= 0 and max_pending_async >= 1, "
                f"but got {save_interval}, {max_to_keep} and {max_pending_async}"
            )
        self.base_path = Path(path).absolute()
        self.save_interval, self.max_to_keep, self._max_pending = save_interval, max_to_keep, max_pending_async or 1
        self._group = process_group or _own_group()
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def all_steps(self) -> list[int]:
        """Return the steps that have a complete checkpoint, in ascending order."""
        folders = (manifest.parent.name for manifest in self.base_path.glob(f"*/{_MANIFEST}"))
        return sorted(int(name) for name in folders if name.isdecimal())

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
        torch_xla.sync()
        while len(self._pending) >= self._max_pending:
            self._pending.popleft().result()
        state = {
            key: value.state_dict() if hasattr(value, "state_dict") else value for key, value in state_dict.items()
        }
        self._pending.append(self._writer.submit(self._write, step, tree_map(_frozen, with_host_shards(state))))
        return True

    def join(self) -> None:
        """Wait for the checkpoints that are being written, and raise what went wrong with them."""
        while self._pending:
            self._pending.popleft().result()

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Load a step's checkpoint into `state_dict`, in place."""
        self.join()
        if step not in self.all_steps():
            raise FileNotFoundError(f"{self.base_path} has the steps {self.all_steps()}, but not {step}")
        folder = self.base_path / str(step)
        version = json.loads((folder / _MANIFEST).read_text())["version"]
        if version != _VERSION:
            raise ValueError(f"expected a checkpoint of version {_VERSION}, but {folder} has version {version}")
        torch_xla.sync()
        dcp.load(state_dict, checkpoint_id=folder, planner=SPMDLoadPlanner(), **self._where())

    def _where(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self._group is None}

    def _barrier(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def _write(self, step: int, state: dict[str, Any]) -> None:
        is_first = self._group is None or self._group.rank() == 0
        partial = self.base_path / f"{step}.partial"
        if is_first:
            for leftover in self.base_path.glob("[0-9]*.partial"):
                shutil.rmtree(leftover)
        self._barrier()
        dcp.save(state, checkpoint_id=partial, **self._where())
        if is_first:
            with open(partial / _MANIFEST, "w") as manifest:
                json.dump({"version": _VERSION}, manifest)
                manifest.flush()
                os.fsync(manifest.fileno())
            replaced = self._retire(step)
            partial.rename(self.base_path / str(step))
            older = [each for each in self.all_steps() if each != step]
            surplus = older[: max(len(older) + 1 - self.max_to_keep, 0)] if self.max_to_keep else []
            for folder in filter(None, [replaced, *map(self._retire, surplus)]):
                shutil.rmtree(folder)
        self._barrier()

    def _retire(self, step: int) -> Path | None:
        """Rename a checkpoint before it is deleted, so that it is never seen with files missing."""
        folder = self.base_path / str(step)
        return folder.rename(self.base_path / f"{step}.old.partial") if folder.exists() else None
