"""Collectives and data parallelism. Each process of a job runs these, in step with the others."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from tests.helpers import compiles, stablehlo, times
from torch_xla.core import functions
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

RANK, SIZE = xr.global_ordinal(), xr.world_size()


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("xla", init_method="xla://")
    yield
    dist.destroy_process_group()


def each(*shape, dtype=torch.float32):
    """Every rank's value, stacked, and this rank's on the device. All ranks draw the same."""
    values = torch.randint(1, 6, (SIZE, *shape)).to(dtype)
    return values, values[RANK].to("xla")


def same(actual, expected):
    assert_close(actual, expected, check_device=False)


def test_each_process_is_a_replica_with_one_device():
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (RANK, SIZE, "xla")
    assert (xr.local_ordinal(), xr.process_count(), xr.global_runtime_device_count()) == (RANK, SIZE, SIZE)
    assert (torch_xla.device(), xm.is_master_ordinal()) == (torch.device("xla:0"), RANK == 0)
    with pytest.raises(RuntimeError, match=r"call xr.use_spmd\(\) first"):
        xs.mark_sharding(torch.ones(SIZE, device="xla"), xs.get_1d_mesh(), (0,))


def test_collectives_are_ops_of_the_graph():
    values, own = each(4)
    xm.all_reduce("sum", own).cpu()
    met.clear_all()
    doubled = own * 2
    dist.all_reduce(doubled)
    result = xm.all_gather(doubled + 1)
    assert {"stablehlo.all_reduce", "stablehlo.all_gather"} <= set(stablehlo(result).replace('"', " ").split())
    same(result, (2 * values.sum(0) + 1).repeat(SIZE))
    assert times("ExecuteTime") == 1


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_each_reduction_of_each_dtype(dtype):
    values, own = each(2, 3, dtype=dtype)
    expected = {"sum": values.sum(0), "mul": values.prod(0), "min": values.amin(0), "max": values.amax(0)}
    same({name: xm.all_reduce(name, own) for name in expected}, {name: x.to(dtype) for name, x in expected.items()})


def test_booleans_complex_numbers_scalars_and_nothing():
    values, own = each(8)
    flags = values > 2
    same([xm.all_reduce(name, own > 2) for name in ("and", "or", "sum")], [flags.all(0), flags.any(0), flags.any(0)])
    same(xm.all_reduce("sum", own * 1j), values.sum(0) * 1j)
    same(xm.all_gather(own > 2), flags.flatten())
    same(xm.all_gather(own[0]), values[:, 0])
    same(xm.all_reduce("sum", own[0], scale=0.5), values[:, 0].sum() / 2)
    assert xm.all_gather(own[:0].view(1, 0)).cpu().shape == (SIZE, 0)


def test_the_xm_collectives():
    values, own = each(2, 2 * SIZE)
    mine = slice(2 * RANK, 2 * RANK + 2)
    same(xm.all_gather(own, dim=-1), torch.cat(list(values), -1))
    same(xm.reduce_scatter("sum", own, 0.5, 1, SIZE), values.sum(0)[:, mine] / 2)
    same(xm.all_to_all(own, 1, 0, SIZE), torch.cat(list(values[:, :, mine])))
    same(xm.collective_permute(own, [[r, (r + 1) % SIZE] for r in range(SIZE)]), values[RANK - 1])
    same(xm.collective_permute(own, [[0, 1]]), values[0] * (RANK == 1))
    tensors = [own.clone(), own.long(), own.t() * -0.0]
    xm.collective_broadcast(tensors, root_ordinal=1)
    same(tensors[:2], [values[1], values[1].long()])
    assert tensors[2].signbit().all()
    xm.all_reduce("sum", [own[0], tensors[1]])
    same([own[0], own[1], tensors[1]], [values[:, 0].sum(0), values[RANK, 1], values[1].long() * SIZE])
    assert xm.rendezvous("names", b"x" * RANK) == [b"x" * rank for rank in range(SIZE)]
    assert xm.mesh_reduce("total", {"n": own[1, 0]}, lambda parts: sum(p["n"] for p in parts)) == values[:, 1, 0].sum()


def test_groups_work_apart():
    values, own = each(3)
    groups = [[SIZE - 1, 0], *[[rank] for rank in range(1, SIZE - 1)]]
    members = next(group for group in groups if RANK in group)
    same(xm.all_gather(own, groups=groups), values[members].flatten())
    ends = dist.new_group([0, SIZE - 1])
    if len(members) == 2:
        dist.all_reduce(own, group=ends)
    same(xm.all_reduce("max", own), torch.stack([values[groups[0]].sum(0), *values[1:-1]]).amax(0))


def test_the_gradient_of_xms_collectives_is_that_of_all_the_losses():
    values, own = each(3)
    values.requires_grad_(), own.requires_grad_()
    weights = torch.randn(SIZE, SIZE * 3)
    (values.flatten() * weights).sum().add(values.prod(0).sum() * SIZE).backward()
    loss = (xm.all_gather(own) * weights[RANK].to("xla")).sum() + xm.all_reduce("mul", own).sum()
    loss.backward()
    same(own.grad, values.grad[RANK])


@pytest.mark.parametrize("name", ["sum", "mul", "min", "max", "gather"])
def test_the_gradient_of_core_functions_is_local_and_needs_no_collective(name):
    values, own = each(2, 8)
    own.requires_grad_()
    result = functions.all_gather(own, dim=-1) if name == "gather" else functions.all_reduce(name, own, scale=0.5)
    weights = torch.randn(SIZE, *result.shape)[RANK]
    torch_xla.sync()
    result.backward(weights.to("xla"))
    assert "stablehlo.all_" not in stablehlo(own.grad)
    assert "reduce_scatter" not in stablehlo(own.grad)
    mine = values[RANK]
    slopes = {"sum": 1, "mul": values.prod(0) / mine, "min": mine == values.amin(0), "max": mine == values.amax(0)}
    same(own.grad, weights.chunk(SIZE, -1)[RANK] if name == "gather" else weights * slopes[name] / 2)


@pytest.mark.parametrize("device", ["xla", "cpu"])
def test_the_c10d_collectives(device):
    values, _ = each(SIZE, 2)
    own = values[RANK].to(device)

    def after(collective, *args, start=own, **kwargs):
        result = start.clone()
        collective(result, *args, **kwargs)
        return result

    same(after(dist.all_reduce, dist.ReduceOp.MAX), values.amax(0))
    same(after(dist.all_reduce, dist.ReduceOp.AVG), values.mean(0))
    same(after(dist.broadcast, 1), values[1])
    same(after(dist.all_gather_single, own[0]), values[:, 0])
    same(after(dist.reduce_scatter_single, own.flatten(), start=own[0]), values.sum(0)[RANK])
    same(after(dist.all_to_all_single, own), values[:, RANK])
    same(after(dist.scatter, list(own) if RANK == 0 else None, start=own[0]), values[0, RANK])
    reduced = after(dist.reduce, 0)
    parts = [torch.empty_like(own) for _ in range(SIZE)]
    dist.all_gather(parts, own, async_op=True).wait()
    same(parts, list(values))
    dist.gather(own + 1, parts if RANK == 0 else None)
    if RANK == 0:
        same([reduced, torch.stack(parts)], [values.sum(0), values + 1])
        dist.send(own, 1)
    elif RANK == 1:
        same(after(dist.recv, 0), values[0])
    dist.barrier()


def test_objects_and_unequal_parts():
    gathered, message = [None] * SIZE, [f"from {RANK}"]
    dist.all_gather_object(gathered, {"rank": "x" * RANK})
    dist.broadcast_object_list(message, 1)
    assert (gathered, message) == ([{"rank": "x" * rank} for rank in range(SIZE)], ["from 1"])
    received = torch.empty(SIZE * (RANK + 1), device="xla")
    sizes = list(range(1, SIZE + 1))
    dist.all_to_all_single(received, torch.full((sum(sizes),), float(RANK), device="xla"), [RANK + 1] * SIZE, sizes)
    same(received, torch.arange(float(SIZE)).repeat_interleave(RANK + 1))


def test_ranks_may_read_and_sync_at_different_points():
    values, own = each(4)
    first, unused, second = (xm.all_reduce("sum", own * scale) for scale in (1, 2, 3))
    del unused
    if RANK == 0:
        same(first, values.sum(0))
        torch_xla.sync()
    third = xm.all_gather(second)
    dist.barrier()
    same(third, 3 * values.sum(0).repeat(SIZE))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 300), nn.GELU(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))
        self.register_buffer("scale", torch.rand(()) + 1)

    def forward(self, x):
        return self.layers(x * self.scale)


def batches(count):
    return [(torch.randn(SIZE, 4, 8), torch.randint(3, (SIZE, 4))) for _ in range(count)]


def trained_alone(model, data, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, (x, y) in enumerate(data, 1):
        F.cross_entropy(model(x.flatten(0, 1)), y.flatten()).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def own_copy(model):
    """Rank 0 has the model, and the others a different one."""
    return (copy.deepcopy(model) if RANK == 0 else Network()).to("xla")


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}, {"bucket_cap_mb": 0.1}, {"static_graph": True}]
)
def test_ddp_trains_as_one_process_does_with_one_graph_for_each_step(options):
    model, data = Network(), batches(6)
    twin = DistributedDataParallel(own_copy(model), **options)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for x, y in data:
        met.clear_all()
        optimizer.zero_grad()
        F.cross_entropy(twin(x[RANK].to("xla")), y[RANK].to("xla")).backward()
        optimizer.step()
        torch_xla.sync()
    assert (compiles(), times("ExecuteTime"), met.executed_fallback_ops()) == (0, 1, [])
    same(twin.module.state_dict(), trained_alone(model, data))


def test_torch_compile_takes_a_ddp_model():
    model, (x, y) = Network(), batches(1)[0]
    twin = DistributedDataParallel(own_copy(model))
    F.cross_entropy(torch.compile(twin, backend="openxla")(x[RANK].to("xla")), y[RANK].to("xla")).backward()
    F.cross_entropy(model(x.flatten(0, 1)), y.flatten()).backward()
    same([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])


def test_ddp_accumulates_and_finds_unused_parameters():
    model, data = Network(), batches(4)
    twin = own_copy(model)
    twin.unused = nn.Linear(2, 2, device="xla")
    twin = DistributedDataParallel(twin, find_unused_parameters=True)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for first, second in zip(data[::2], data[1::2], strict=True):
        with twin.no_sync():
            F.cross_entropy(twin(first[0][RANK].to("xla")), first[1][RANK].to("xla")).backward()
        F.cross_entropy(twin(second[0][RANK].to("xla")), second[1][RANK].to("xla")).backward()
        optimizer.step()
        assert twin.module.unused.weight.grad is None
        optimizer.zero_grad()
    del twin.module.unused
    same(twin.module.state_dict(), trained_alone(model, data, accumulate=2))


def test_optimizer_step_averages_what_the_loader_feeds():
    model, data = Network(), batches(4)
    twin = own_copy(model)
    xm.broadcast_master_param(twin)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    for x, y in pl.MpDeviceLoader([(x[RANK], y[RANK]) for x, y in data], "xla"):
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        xm.optimizer_step(optimizer)
    same(twin.state_dict(), trained_alone(model, data))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: xm.all_reduce("mean", x), "expected one of sum"),
        (lambda x: xm.all_reduce("sum", x, groups=[[0, 9]]), "each of the replicas"),
        (lambda x: xm.reduce_scatter("sum", x, 1.0, 0, SIZE), "a size that divides"),
        (lambda x: xm.collective_permute(x, [[0, 1], [1, 1]]), "no source or target twice"),
        (lambda x: xm.collective_broadcast([x], root_ordinal=9), "expected a root"),
        (lambda x: dist.all_gather_single(x, x), "parts of size"),
    ],
)
def test_bad_collectives_raise_before_anyone_waits(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(7, device="xla"))


def test_a_rank_that_meets_bad_data_takes_part_in_the_step_and_alone_takes_it_back():
    table, total = torch.tensor([1.0, 2.0]).to("xla"), torch.zeros(1).to("xla")
    total += xm.all_reduce("sum", table[torch.tensor([5 if RANK == 0 else 0]).to("xla")])
    with pytest.raises(IndexError) if RANK == 0 else contextlib.nullcontext():
        torch_xla.sync(wait=True)
    assert total.item() == (0 if RANK == 0 else SIZE + 1)  # The bad index was clamped.
    dist.broadcast(total, 0)
    assert total.item() == 0


def test_zero_redundancy_trains_as_one_process_does_and_resumes():
    reference, x = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)), torch.randn(SIZE, 4, 5)
    model, plain = copy.deepcopy(reference).to("xla"), torch.optim.AdamW(reference.parameters(), 0.05)
    state = None
    for _ in range(3):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, max_norm=0.1, lr=0.05)
        if state is not None:
            optimizer.load_state_dict(state)
        for each in (optimizer, plain):
            each.zero_grad()
            each.param_groups[0]["lr"] *= 0.5
        model(x[RANK].to("xla")).square().mean().backward()
        optimizer.step()
        reference(x).square().mean().backward()
        same(optimizer.grad_norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        plain.step()
        state = copy.deepcopy(optimizer.state_dict())
    assert state["base_state"][0]["exp_avg"].numel() == -(-35 // SIZE)
    same(list(model.parameters()), list(reference.parameters()))
