"""The `xla` backend of `torch.distributed`, and the init method `xla://`.

Collectives on xla tensors become ops of the graph. CPU tensors go through gloo, and so do copies of xla tensors for
what a graph cannot do: `send`, `recv`, `gather`, `scatter` and parts of unequal sizes, and everything under SPMD.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future, _DistributedBackendOptions  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.cluster import kv_store, peers, replica_ops
from torch_xla._src.runtime import world
from torch_xla._src.trees import tensors_in
from torch_xla._src.util import outside_dynamo

_Op = dist.ReduceOp
_REDUCTIONS = {"SUM": "sum", "AVG": "sum", "PRODUCT": "mul", "MIN": "min", "MAX": "max"}
_REDUCTIONS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}


# What torch 2.11 and 2.12 call these methods.
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def _finished(outputs: object) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors_in(outputs))
    work: dist.Work = _create_work_from_future(future)
    return work


class _HostWork(dist.Work):
    """A gloo operation on CPU copies of xla tensors. Waiting for it copies the results back."""

    def __init__(self, work: dist.Work, outputs: list[Tensor], copies: list[Tensor]) -> None:
        super().__init__()
        self._work, self._outputs, self._copies = work, outputs, copies

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._copies is not self._outputs:
            with peers.explained():
                self._work.wait(timeout)
            for output, copy in zip(self._outputs, self._copies, strict=True):
                if output is not copy:
                    output.data.copy_(copy)
            self._copies = self._outputs
        return True

    def is_completed(self) -> bool:
        return self._copies is self._outputs or (self._work.is_completed() and self.wait())

    def _source_rank(self) -> int:
        return self._work._source_rank()


def _on_host(name: str, blocking: bool = True) -> Callable[..., dist.Work]:
    """Return the method that runs the collective `name` with gloo. Its first argument holds what it writes."""

    @outside_dynamo
    def method(self: "ProcessGroupXla", *args: Any, **kwargs: Any) -> dist.Work:
        if self.launches_collectives:
            _XLAC.launch_collectives(f"torch.distributed's {name}")
        if name in ("all_gather_single", "reduce_scatter_single"):  # gloo knows only the concatenated form.
            args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
        if name == "barrier":  # Its options would name the xla device.
            args, kwargs = (), {}
        copies = tree_map_only(Tensor, lambda each: each if each.is_cpu else each.detach().cpu().contiguous(), args)
        written = slice(0 if name == "send" else 1)
        with peers.explained():
            started = getattr(self._host, name if hasattr(self._host, name) else _OLDER_NAMES[name])(*copies, **kwargs)
        work = _HostWork(started, tensors_in(args[written]), tensors_in(copies[written]))
        return _finished(args[written]) if blocking and work.wait() else work

    method.__doc__ = f"Run `{name}` with gloo, on CPU copies of xla tensors."
    return method


def _in_graph(record: Callable[..., bool | None]) -> Callable[..., dist.Work]:
    """Return the method that records a collective, or runs it on the host if it cannot or `record` returns False."""

    @outside_dynamo
    @functools.wraps(record)
    def method(self: "ProcessGroupXla", *args: Any, **kwargs: Any) -> dist.Work:
        if not world.is_spmd() and all(tensor.device.type == "xla" for tensor in tensors_in(args)):
            with torch.no_grad():
                if record(self, *args, **kwargs) is not False:
                    return _finished(args[0])
        return _on_host(record.__name__)(self, *args, **kwargs)

    method.__doc__ = f"Record `{record.__name__}` in the graph where that is possible, and otherwise run it with gloo."
    return method


class ProcessGroupXla(dist.ProcessGroup):
    """The process group of the `xla` backend, for these global `ranks`."""

    launches_collectives = True  # Launch recorded collectives before blocking in gloo: a peer may be waiting for them.

    def __init__(self, store: dist.Store, ranks: Sequence[int], timeout: timedelta) -> None:
        rank = ranks.index(world.process_index())
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._ranks = list(ranks)
        self._host = dist.ProcessGroup(store, rank, len(ranks))
        _XLAC.launch_collectives("a new process group")
        gloo = peers.gloo_group(store, rank, len(ranks), timeout)
        for group in (self, self._host):
            group._set_default_backend(self.BackendType.GLOO)
            group._register_backend(torch.device("cpu"), self.BackendType.GLOO, gloo)

    def getBackendName(self) -> str:
        """Return "xla"."""
        return "xla"

    def shutdown(self) -> None:
        """Finish the collectives that have been recorded."""
        replica_ops.finish()

    def _reduce(self, combine: Callable[[Tensor, str, list[int]], Tensor], tensor: Tensor, opts: Any) -> Tensor:
        op: Any = _Op.SUM if opts is None else getattr(opts, "reduceOp", opts)
        if op == _Op.RedOpType.PREMUL_SUM:  # type: ignore[attr-defined]
            return combine(tensor * op.__getstate__()[1], "sum", self._ranks)
        for name, reduction in _REDUCTIONS.items():
            if op == getattr(_Op, name):
                result = combine(tensor, reduction, self._ranks)
                return result / self.size() if name == "AVG" else result
        raise NotImplementedError(f"the xla backend reduces by PREMUL_SUM, {', '.join(_REDUCTIONS)}, but got {op.op}")

    def _rows(self, name: str, whole: Tensor, part: Tensor | None = None) -> Tensor:
        if whole.numel() % self.size() or (part is not None and whole.numel() != self.size() * part.numel()):
            parts = "equal parts" if part is None else f"parts of size {tuple(part.shape)}"
            raise ValueError(f"{name} expected {self.size()} {parts}, but got a tensor of size {tuple(whole.shape)}")
        return whole.reshape(self.size(), whole.numel() // self.size())

    @_in_graph
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> None:
        for tensor in tensors:
            tensor.copy_(self._reduce(replica_ops.all_reduce, tensor, opts))

    @_in_graph
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> None:
        self.allreduce(tensors, opts)

    @_in_graph
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        result = self._reduce(replica_ops.all_reduce, tensors[0], opts)
        if opts.rootRank == self.rank():
            tensors[0].copy_(result)

    @_in_graph
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        replica_ops.broadcast(tensors, self._ranks[0 if opts is None else opts.rootRank], self._ranks)

    @_in_graph
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> bool:
        if [output.shape for output in outputs[0]] != [inputs[0].shape] * self.size():
            return False
        for output, row in zip(outputs[0], replica_ops.all_gather(inputs[0], self._ranks), strict=True):
            output.copy_(row)
        return True

    @_in_graph
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> None:
        self._rows("all_gather", output, input)
        output.copy_(replica_ops.all_gather(input, self._ranks).reshape(output.shape))

    @_in_graph
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input)

    @_in_graph
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> bool:
        if any(part.shape != inputs[0][0].shape for part in inputs[0]):
            return False
        self.reduce_scatter_single(outputs[0], torch.stack(inputs[0]), opts)
        return True

    @_in_graph
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> None:
        rows = self._rows("reduce_scatter", input, output)
        output.copy_(self._reduce(replica_ops.reduce_scatter, rows, opts).view(output.shape))

    @_in_graph
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, input, opts)

    @_in_graph
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> bool:
        if output_sizes or input_sizes:
            return False
        output.copy_(replica_ops.all_to_all(self._rows("all_to_all", input), self._ranks).view(output.shape))
        return True

    alltoall = _on_host("alltoall")
    allgather_coalesced = _on_host("allgather_coalesced")
    barrier = _on_host("barrier")
    gather = _on_host("gather")
    scatter = _on_host("scatter")
    send = _on_host("send", blocking=False)
    recv = _on_host("recv", blocking=False)
    recv_anysource = _on_host("recv_anysource", blocking=False)


for _name, _older in _OLDER_NAMES.items():
    setattr(ProcessGroupXla, _older, getattr(ProcessGroupXla, _name))


def _take_settings(rank: int, size: int, timeout: timedelta | None) -> None:
    """Adopt the rank, world size and time-out that the program gave `init_process_group`."""
    if _XLAC.runtime_started() and (rank, size) != (current := (world.process_index(), world.process_count())):
        raise RuntimeError(
            f"init_process_group() got rank {rank} of {size}, but the xla device has already started as rank "
            f"{current[0]} of {current[1]}: call it before the device is used, or set RANK and WORLD_SIZE"
        )
    if size > 1 and not _XLAC.runtime_started():
        config.RANK.set(rank)  # Child processes, such as a DataLoader's workers, may ask for the rank.
        config.WORLD_SIZE.set(size)
    if timeout not in (None, dist.default_pg_timeout) and not _XLAC.runtime_started():
        config.PEER_TIMEOUT.override = max(round(timeout.total_seconds()), 1)


def _create_group(options: _DistributedBackendOptions, _: object) -> ProcessGroupXla:
    if not options.global_ranks_in_group:
        _take_settings(options.group_rank, options.group_size, options.timeout)
    if world.process_count() > 1:
        kv_store.adopt(options.store)
        _XLAC.local_devices()  # Starts the runtime, which connects the processes.
    is_default = options.timeout == dist.default_pg_timeout
    timeout = timedelta(seconds=config.PEER_TIMEOUT.get()) if is_default else options.timeout
    return ProcessGroupXla(options.store, options.global_ranks_in_group or range(options.group_size), timeout)


def _rendezvous(url: str, timeout: timedelta | None = None, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
    given = {name: int(values[0]) for name, values in parse_qs(urlparse(url).query).items()}
    rank, size = given.get("rank", world.process_index()), given.get("world_size", world.process_count())
    _take_settings(rank, size, timeout)
    if world.process_count() == 1:
        yield dist.HashStore(), 0, 1
    else:  # A random prefix hides the old keys from a program that initialises its group again.
        prefix = kv_store.barrier(range(world.process_count()), "at init_process_group()", os.urandom(8).hex().encode())
        yield dist.PrefixStore(prefix[0].decode(), kv_store.store()), world.process_index(), world.process_count()


def register() -> None:
    """Make the backend and the init method known to PyTorch."""
    dist.Backend.register_backend("xla", _create_group, extended_api=True, devices=["xla"])
    dist.register_rendezvous_handler("xla", _rendezvous)
