"""PyTorch's own stack for large models. Each process of a job runs these, in step with the others.

The oracle is the same program on a mesh of CPUs, over gloo.
"""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.testing import assert_close

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
from tests.helpers import compiles, times

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WORDS, WIDTH = 24, 16

on_two = pytest.mark.skipif(SIZE != 2, reason="is for two processes")
on_four = pytest.mark.skipif(SIZE != 4, reason="is for four processes")


@pytest.fixture(scope="module")
def meshes():
    """Return a function that gives the mesh of a device and a shape. The first one starts the default group."""
    made = {}

    def get(device, *shape):
        if (device, shape) not in made:
            names = ("outer", "inner")[-len(shape) :]
            made[device, shape] = init_device_mesh(device, shape, mesh_dim_names=names)
        return made[device, shape]

    get("xla", SIZE)
    made["cpu", (SIZE,)] = DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu", mesh_dim_names=("inner",))
    yield get
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def nothing_falls_back(meshes):
    met.clear_all()
    yield
    assert not met.executed_fallback_ops()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.mix(self.norm(x)).unflatten(2, (-1, 3, 4)).transpose(1, 2).unbind(3)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def network(device, words=WORDS):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(words, WIDTH), Block(), Block(), nn.Linear(WIDTH, words)).to(device)


def shard_fully(model, **options):
    for module in (*model[1:-1], model):
        fully_shard(module, **options)
    return model


def split_layers(model, mesh):
    """Tensor and sequence parallelism. The logits stay sharded."""
    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "*.norm": tp.SequenceParallel(),
        "*.mix": tp.ColwiseParallel(input_layouts=Shard(1)),
        "*.out": tp.RowwiseParallel(output_layouts=Shard(1)),
        "3": tp.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    return tp.parallelize_module(model, mesh, plan)


def batch(device, seed, length=6):
    return torch.randint(WORDS - 1, (4, length), generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(model, ids):
    return F.cross_entropy(model(ids).float().flatten(0, 1), ids.flatten())


def train(model, device, steps, data_rank=RANK, optimizer=None, micro_batches=1, length=lambda step: 6):
    """Return the losses. On the xla device each warm step must be one graph."""
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), 0.01), []
    for step in steps:
        before = times("ExecuteTime")
        for part in range(micro_batches):
            loss = loss_of(model, batch(device, 100 * step + 10 * part + data_rank, length(step)))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        if device == "xla":
            torch_xla.sync(wait=True)
            assert step < steps[0] + 2 or times("ExecuteTime") - before == 1
        losses.append((loss.to_local() if isinstance(loss, DTensor) else loss).item())
    return losses


def assert_same_as_gloo(program, tolerance=1e-4):
    assert_close(program("xla"), program("cpu"), rtol=tolerance, atol=tolerance, check_device=False)


def calls_of(name):
    return sum(met.counter_value(f"{kind}::composite.{name}") or 0 for kind in ("Kernel", "Composite"))


def test_a_mesh_has_groups_and_a_rank_may_name_its_device_by_its_local_rank(meshes):
    mesh, own = meshes("xla", SIZE // 2, 2), torch.device("xla", int(os.environ["LOCAL_RANK"]))
    torch.xla.set_device(own)
    total = torch.ones(1, device=own) * RANK + torch.zeros(1, device="xla")
    dist.all_reduce(total, group=mesh["inner"].get_group())
    dist.barrier(device_ids=[own.index])
    assert (list(mesh.get_coordinate()), total.item()) == ([RANK // 2, RANK % 2], RANK // 2 * 4 + 1)
    with pytest.raises(RuntimeError, match="there is no device"):
        torch.ones(1, device=f"xla:{SIZE}")


@on_two
@pytest.mark.usefixtures("tier")
def test_dtensors_redistribute_and_differentiate(meshes):
    def program(device):
        torch.manual_seed(0)
        a = distribute_tensor(torch.randn(5, 6).to(device).requires_grad_(), meshes(device, 2), [Shard(1)])
        product = a @ distribute_tensor(torch.randn(6, 3).to(device), meshes(device, 2), [Shard(0)])
        assert product.placements == (Partial(),)
        columns = product.redistribute(placements=[Shard(0)]).redistribute(placements=[Shard(1)])
        columns.square().sum().full_tensor().backward()
        return columns.to_local(), a.grad.full_tensor()

    assert_same_as_gloo(program)


@on_two
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_attention_on_dtensors_stays_whole(meshes, dim):
    def program(device):
        torch.manual_seed(0)
        given = [torch.randn(2, heads, 6, 4) for heads in (4, 2, 2)]
        operands = [distribute_tensor(each.requires_grad_(), meshes(device, 2), [Shard(dim)]) for each in given]
        mask = distribute_tensor(torch.randn(1, 4, 6, 6).requires_grad_(), meshes(device, 2), [Replicate()])
        if device == "cpu":
            operands, mask = given, mask.full_tensor().detach().requires_grad_()
        out = F.scaled_dot_product_attention(*operands, mask, enable_gqa=True)
        results = out, *torch.autograd.grad(out.square().sum(), [*operands, mask])
        return [each.full_tensor().cpu() if device == "xla" else each for each in results]

    assert_same_as_gloo(program)
    assert calls_of("scaled_dot_product_attention_backward")


def test_weights_from_the_meta_device_differ_between_shards_and_agree_between_replicas(meshes):
    with torch.device("meta"):
        layer = fully_shard(nn.Linear(32, 8, bias=False), mesh=meshes("xla", 2, SIZE // 2))
    layer.to_empty(device="xla")
    draws = [nn.init.normal_(layer.weight).full_tensor().detach().cpu() for _ in range(2)]
    everyones = [None] * SIZE
    dist.all_gather_object(everyones, draws)
    assert_close(everyones, [draws] * SIZE, rtol=0, atol=0)
    assert torch.stack(draws).unique().numel() >= 2 * 256 - 2


@on_two
@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("form", ["plain", "bfloat16", "accumulated", "checkpointed"])
def test_fully_shard_trains_in_whole_steps(meshes, form):
    def program(device):
        model = network(device, WORDS - 1)  # Two does not divide that.
        if form == "checkpointed":
            model[1] = checkpoint_wrapper(model[1])
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if form == "bfloat16" else MixedPrecisionPolicy()
        shard_fully(model, mesh=meshes(device, 2), mp_policy=policy)
        return train(model, device, range(4), micro_batches=1 + (form == "accumulated"))

    assert_same_as_gloo(program, 3e-2 if form == "bfloat16" else 1e-4)
    assert all(map(calls_of, ("linear_backward", "scaled_dot_product_attention_backward", "cross_entropy_loss")))


@on_two
@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("autocast", [False, True])
def test_tensor_and_sequence_parallelism_train_in_whole_steps(meshes, autocast):
    def program(device):
        model = split_layers(network(device), meshes(device, 2))
        model.forward = torch.autocast(device, torch.bfloat16, autocast)(model.forward)
        with tp.loss_parallel():
            return train(model, device, range(4), data_rank=0)

    with torch_xla.set_composites("all"):
        assert_same_as_gloo(program, 3e-2 if autocast else 1e-4)
    assert all(map(calls_of, ("linear", "linear_backward", "rms_norm_backward", "scaled_dot_product_attention")))


@on_four
@pytest.mark.parametrize("form", ["replicated", "with tensor parallelism"])
def test_fully_shard_on_a_mesh_of_two_dimensions(meshes, form):
    def program(device):
        model, mesh = network(device), meshes(device, 2, 2)
        if form == "replicated":
            return train(shard_fully(model, mesh=mesh), device, range(4))
        shard_fully(split_layers(model, mesh["inner"]), mesh=mesh["outer"])
        with tp.loss_parallel():
            return train(model, device, range(4), data_rank=RANK // 2)

    assert_same_as_gloo(program)


@on_two
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_xla_neither_merges_the_all_gathers_nor_holds_them_all(meshes, dtype):
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)) for _ in range(12)]
    model = nn.Sequential(*blocks).to("xla").requires_grad_(False)  # So that no gradient blurs the count.
    whole = sum(each.nbytes for each in model.parameters())
    for module in (*blocks, model):
        fully_shard(module, mesh=meshes("xla", 2), mp_policy=MixedPrecisionPolicy(dtype))
    for _ in range(2):
        torch_xla.sync()
        x = torch.randn(4, 256).to("xla").requires_grad_()
        model(x).sum().backward()
    step = xs.debugging.compile_pending()
    assert step.hlo.count(" all-gather(") == 24
    assert step.peak_bytes - step.argument_bytes < whole / 3


@on_two
def test_ranks_whose_shapes_change_compile_only_their_collectives(meshes, policy):
    def program(device):
        model = shard_fully(network(device), mesh=meshes(device, 2))
        return train(model, device, range(8), length=lambda step: 3 + step + 9 * RANK)

    policy("auto")
    assert_same_as_gloo(program)
    assert compiles() == 0
    assert times("SingleOpCompileTime") <= 6


@on_two
def test_the_tiers_of_two_ranks_may_differ(meshes, policy):
    policy(("always", "never")[RANK])
    assert_same_as_gloo(lambda device: train(shard_fully(network(device), mesh=meshes(device, 2)), device, range(3)))


@on_two
@pytest.mark.usefixtures("tier")
def test_a_rank_with_a_bad_index_holds_no_other_up(meshes):
    model = shard_fully(network("xla"), mesh=meshes("xla", 2))
    train(model, "xla", range(1))
    loss_of(model, batch("xla", 0) + WORDS * RANK).backward()
    if RANK == 1:
        with pytest.raises(IndexError):
            torch_xla.sync(wait=True)
    torch_xla.sync(wait=True)
    total = torch.ones(()).to("xla")
    dist.all_reduce(total)
    assert total.item() == 2


def test_a_checkpoint_resumes_exactly_and_loads_on_another_mesh_and_on_the_cpu(meshes):
    def fresh(mesh):
        model = shard_fully(network("xla"), mesh=mesh)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def resumed(mesh):
        model, optimizer = fresh(mesh)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return train(model, "xla", range(2, 4), optimizer=optimizer)

    folder = os.path.join(os.environ["SHARED"], "checkpoint")
    model, optimizer = fresh(meshes("xla", SIZE))
    train(model, "xla", range(2), optimizer=optimizer)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    whole, head = {"model": network("cpu").state_dict()}, model[3].weight.full_tensor().cpu()
    dcp.load(whole, checkpoint_id=folder, no_dist=True)
    assert torch.equal(whole["model"]["3.weight"], head)
    straight = train(model, "xla", range(2, 4), optimizer=optimizer)
    assert resumed(meshes("xla", SIZE)) == straight
    assert_close(resumed(meshes("xla", 2, SIZE // 2)), straight, rtol=1e-5, atol=1e-5)  # Half as many shards.


@on_two
def test_a_pipeline_trains_along_an_axis(meshes):
    def program(device):
        part, mesh, losses = network(device)[2 * RANK : 2 * RANK + 2], meshes(device, 2, 1), []
        fully_shard(part, mesh=mesh["inner"])
        stage = pipelining.PipelineStage(part, RANK, 2, torch.device(device), group=mesh.get_group("outer"))
        schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=lambda logits, ids: F.cross_entropy(logits.mT, ids))
        optimizer = torch.optim.SGD(part.parameters(), 0.1)
        for step in range(2):
            ids = batch(device, step)
            schedule.step(ids) if RANK == 0 else schedule.step(target=ids, losses=losses)
            optimizer.step()
            optimizer.zero_grad()
        return losses, next(part.parameters()).full_tensor()

    assert_same_as_gloo(program)


@on_two
@pytest.mark.parametrize(("rows", "momentum"), [((3, 5), 0.1), ((4, 0), None)])
def test_sync_batch_norm_is_batch_norm_of_all_the_batches(rows, momentum):
    x, plain = torch.randn(sum(rows), 3, 4, 2) + 100, nn.BatchNorm2d(3, momentum=momentum)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to("xla")
    own, weights = x.split(rows)[RANK].to("xla").requires_grad_(), torch.randn(x.shape)
    y, expected = synced(own), plain(x.requires_grad_())
    (y * weights.split(rows)[RANK].to("xla")).sum().backward()
    (expected * weights).sum().backward()
    dist.all_reduce(synced.weight.grad)
    actual = y, own.grad, synced.weight.grad, synced.state_dict()
    wanted = expected.split(rows)[RANK], x.grad.split(rows)[RANK], plain.weight.grad, plain.state_dict()
    assert_close(actual, wanted, rtol=1e-3, atol=1e-3, check_device=False)


@on_two
def test_a_sum_may_have_a_factor():
    part = torch.empty(2, device="xla")
    dist.reduce_scatter_tensor(part, torch.arange(4.0).to("xla") + RANK, dist._make_nccl_premul_sum(0.25))
    assert part.tolist() == [0.25 + RANK, 0.75 + RANK]


@on_two
@pytest.mark.parametrize("is_used", [True, False])
def test_a_functional_collective_frees_its_result(is_used):
    x, held = torch.ones(2**18, device="xla"), []
    for _ in range(4):
        total = functional.all_reduce(x, "sum", dist.group.WORLD)
        assert not is_used or total.mean().item() == 2
        torch_xla.sync(wait=True)
        held.append(torch.xla.memory_allocated())
    assert held[-1] - held[1] < x.nbytes / 4
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


@on_two
@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("parallelism", ["by hand", "ddp", "tensor", "fully_shard"])
@pytest.mark.parametrize("form", ["replay", "torch.compile"])
def test_collectives_work_inside_a_captured_step(meshes, form, parallelism):
    def program(device):
        model, mesh = network(device), meshes(device, 2)
        if parallelism == "tensor":
            tp.parallelize_module(model, mesh, {"*.mix": tp.ColwiseParallel(), "*.out": tp.RowwiseParallel()})
        if parallelism == "fully_shard":
            shard_fully(model, mesh=mesh)
        if parallelism == "ddp":
            model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)

        def forward(ids):
            loss = loss_of(model, ids)
            total = loss.detach().clone()
            dist.all_reduce(total, group=mesh.get_group())
            return loss, total

        def step(ids):
            loss, total = forward(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return total

        if device == "xla" and form == "replay":
            step = torch_xla.compile(step, replay=True)
        elif device == "xla":
            torch._dynamo.reset()
            forward = torch.compile(forward)
        return [step(batch(device, 2 * i + RANK * (parallelism != "tensor"))).item() for i in range(6)]

    if form == "replay" and parallelism != "by hand":
        with pytest.raises(torch_xla.UnreplayableError, match=r"DistributedDataParallel|\.grad at each call"):
            program("xla")
        return
    assert_same_as_gloo(program)
    assert form != "replay" or met.counter_value("ReplayedSteps") >= 3
