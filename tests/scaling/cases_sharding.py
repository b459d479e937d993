"""Meshes, marks and manual sharding, on four devices. test_cases.py runs this in a process of its own."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from tests.helpers import compiles, hlo
from tests.scaling.sharded import collectives, mesh, sharded, spec
from torch_xla.distributed.spmd.debugging import visualize_sharding, visualize_tensor_sharding
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.experimental.scan import scan

SPECS = [None, "x", "y", ("x", "y"), ("y", "x")]


def test_what_existed_before_spmd_stays_usable():
    before = torch.arange(8.0).to("xla") * 2
    assert before.sum().item() == 56
    pending = before + 1
    assert not xr.is_spmd()
    xr.use_spmd()
    assert (xr.is_spmd(), xr.world_size(), xr.global_runtime_device_count(), torch_xla.device_count()) == (
        True,
        1,
        4,
        1,
    )
    assert xr.global_runtime_device_attributes()[3] == {"name": f"{xr.device_type()}:3", "process_index": 0}
    xs.mark_sharding(before, mesh(), ("x",))
    assert (before + pending).tolist() == [4 * i + 1 for i in range(8)]


@pytest.mark.parametrize(
    ("partition_spec", "expected"),
    [
        (("x", "y"), "{devices=[2,2]0,1,2,3}"),
        ((1, 0), "{devices=[2,2]0,2,1,3}"),
        ((None, "y"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
        ((("y", "x"), None), "{devices=[4,1]0,2,1,3}"),
        ((None, None), "{replicated}"),
    ],
)
def test_the_spec_is_spelled_as_in_hlo_and_survives_a_step(partition_spec, expected):
    t = sharded(torch.randn(4, 8), *partition_spec)
    assert spec(t) == expected
    t.view(-1).add_(1)
    t[1] = 0
    torch_xla.sync()
    assert spec(t) == spec(copy.deepcopy(t)) == expected
    assert expected in hlo(t * 2)
    assert spec(xs.clear_sharding(t)) == ""


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 9), st.integers(1, 9), st.sampled_from(SPECS), st.sampled_from(SPECS), st.permutations(range(4)))
def test_any_size_is_right_on_any_mesh(rows, columns, first, second, order):
    grid = xs.Mesh(order, (2, 2), ("x", "y"))
    a, b = torch.randn(rows, columns), torch.randn(columns, 5)
    x, w = a.to("xla"), b.to("xla") * 1
    marked = xs.mark_sharding(x, grid, (first, None))
    xs.mark_sharding(w, mesh(), (None, second))
    x.mul_(2)
    results = [x, (x @ w).softmax(0), x.sum(0), x.flip(0).cumsum(0), x.t().reshape(-1)[::2]]
    torch_xla.sync()
    a = a * 2
    assert_close(
        [r.cpu() for r in results], [a, (a @ b).softmax(0), a.sum(0), a.flip(0).cumsum(0), a.t().reshape(-1)[::2]]
    )
    for shard in marked.local_shards:
        assert_close(shard.data, a[shard.indices])


def test_a_size_that_does_not_divide_is_still_split():
    before = xm.get_memory_info()["bytes_used"]
    t = xs.mark_sharding(torch.ones(7, 1000).to("xla"), mesh(), (("x", "y"), None))
    t += 1
    assert collectives() == {}
    torch_xla.sync(wait=True)
    assert [len(shard.data) for shard in t.local_shards] == [2, 2, 2, 1]
    assert xm.get_memory_info()["bytes_used"] - before <= 8100


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
def test_shards_of_each_dtype_go_up_and_come_down(dtype):
    value = torch.arange(30).reshape(5, 6).remainder(7).to(dtype)
    t = xs.mark_sharding(value.to("xla"), mesh(), ("y", None))
    assert [shard.replica_id for shard in t.local_shards] == [0, 0, 1, 1]
    assert_close(torch.cat([t, t]).cpu(), torch.cat([value, value]))
    shards = t.local_shards
    for shard in shards:
        shard.data.zero_()
    t.load_local_shards_(shards)
    assert not t.global_tensor.cpu().any()


def test_shardings_propagate_between_meshes_of_other_shapes_and_through_erf():
    x = torch.randn(8, 8).to("xla")
    xs.mark_sharding(x, xs.get_1d_mesh("all"), ("all", None))
    y = torch.erf(x) + torch.asin(sharded(torch.rand(8, 8), ("x", "y"), None))
    assert collectives() == {}
    torch_xla.sync()
    assert spec(y) == spec(x)


def test_random_numbers_do_not_depend_on_the_sharding():
    drawn = []
    for partition_spec in [(None, None), ("x", "y")]:
        torch.manual_seed(1)
        drawn.append(F.dropout(sharded(torch.ones(8, 8), *partition_spec).normal_(), 0.5).cpu())
    assert_close(*drawn, rtol=0, atol=0)


def test_fallbacks_and_bad_indices_work_on_sharded_operands():
    a = torch.randn(4, 3, 3)
    with pytest.warns(UserWarning, match="no lowering"):
        assert_close(torch.linalg.eigvals(sharded(a, "x", None, None)).cpu(), torch.linalg.eigvals(a))
    rows = F.embedding(sharded(torch.tensor([0, 1, 2, 9]), ("x", "y")), torch.ones(4, 2).to("xla"))
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        rows.cpu()


def test_a_bad_index_on_one_device_stops_the_writes_of_all():
    table = nn.Embedding(8, 4).to("xla")
    xs.mark_sharding(table.weight, mesh(), ("x", "y"))
    optimizer = torch.optim.AdamW(table.parameters())

    def step(last):
        table(sharded(torch.tensor([0, 1, 2, last]), ("x", "y"))).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()

    step(3)
    tensors = table.weight, optimizer.state[table.weight]["exp_avg"]
    before = [(each.tolist(), spec(each)) for each in tensors]
    with pytest.raises(IndexError):  # noqa: PT012
        step(9)
        step(3)
        torch_xla.sync(wait=True)
    assert [(each.tolist(), spec(each)) for each in tensors] == before


@pytest.mark.parametrize("sync_after_backward", [False, True])
@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, torch.optim.Adagrad, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)]
)
def test_parameters_gradients_and_state_keep_their_shardings(make, sync_after_backward):
    model = nn.Sequential(nn.Linear(8, 15), nn.GELU(), nn.Linear(15, 4))
    twin = copy.deepcopy(model).to("xla")
    optimizers = make(model.parameters()), make(twin.parameters())
    weights = {twin[0].weight: ("y", "x"), twin[2].weight: (None, "y")}
    for weight, partition_spec in weights.items():
        xs.mark_sharding(weight, mesh(), partition_spec)
    specs = [spec(parameter) for parameter in twin.parameters()]
    counts = []
    for _ in range(5):
        batch = torch.randn(6, 8)
        for each, optimizer, inputs in zip((model, twin), optimizers, (batch, sharded(batch, "x", None)), strict=True):
            optimizer.zero_grad()
            each(inputs).square().mean().backward()
            if sync_after_backward:
                torch_xla.sync()
            optimizer.step()
        torch_xla.sync()
        counts.append(compiles())
        assert [spec(parameter) for parameter in twin.parameters()] == specs
        for weight in weights:
            state = [value for value in optimizers[1].state[weight].values() if value.dim() > 0]
            assert {spec(each) for each in (weight.grad, *state)} == {spec(weight)}
    assert counts[1] == counts[-1]
    assert_close(twin.state_dict(), model.state_dict(), check_device=False, rtol=1e-4, atol=1e-5)


def test_marking_with_gradients_and_the_backward_barrier():
    layer = xs.apply_backward_optimization_barrier(nn.Linear(4, 4)).to("xla")
    x = torch.randn(4, 4).to("xla").requires_grad_()
    inner = x * 2
    inner.retain_grad()
    layer(xs.mark_sharding_with_gradients(inner, mesh(), ("y", None))).sum().backward()
    assert "opt-barrier" in hlo(x.grad)
    torch_xla.sync()
    assert spec(inner.grad) == spec(inner) != ""
    assert_close(x.grad.cpu(), 2 * layer.weight.cpu().sum(0).expand(4, 4))


def test_manual_sharding_runs_on_each_shard_also_across_a_sync():
    a, b = torch.randn(8, 6, requires_grad=True), torch.randn(6, 3, requires_grad=True)
    expected = torch.cat([(part @ b).softmax(0) for part in a.chunk(2)])
    expected.square().sum().backward()
    x, w = (t.detach().to("xla").requires_grad_() for t in (a, b))
    local = xs.enable_manual_sharding(x, ("x", None), mesh=mesh()) @ xs.enable_manual_sharding(
        w, (None, None), mesh=mesh()
    )
    torch_xla.sync()
    assert (local.shape, spec(local)) == ((4, 3), "{manual}")
    with pytest.raises(RuntimeError, match="call disable_manual_sharding"):
        local.cpu()
    whole = xs.disable_manual_sharding(local.softmax(0), ("x", None), (8, 3), mesh=mesh())
    whole.square().sum().backward()
    assert_close([whole.cpu(), x.grad.cpu(), w.grad.cpu()], [expected, a.grad, b.grad])


def test_a_manual_part_keeps_devices_apart_and_reports_each_ones_errors():
    scale = torch.arange(4.0).to("xla") + 1
    elsewhere = scale * sharded(torch.ones(4), ("x", "y"))
    local = xs.enable_manual_sharding(torch.arange(16.0).to("xla"), (("x", "y"),), mesh=mesh()) * scale
    whole = xs.disable_manual_sharding(local, (("x", "y"),), (16,), mesh=mesh())
    torch_xla.sync()
    assert_close(whole.cpu(), torch.arange(16.0) * elsewhere.cpu().repeat(4))
    index = xs.enable_manual_sharding(torch.tensor([0, 1, 2, 7]).to("xla"), (("x", "y"),), mesh=mesh())
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        xs.disable_manual_sharding(scale[index], (("x", "y"),), (4,), mesh=mesh()).cpu()
    scale += local
    with pytest.raises(RuntimeError, match="in manual sharding was marked, or written"):
        scale.cpu()
    del scale


def test_the_loader_shards_by_rank_or_by_key():
    batch = {"tokens": torch.arange(24).reshape(6, 4), "labels": torch.arange(6)}
    by_rank = xs.ShardingSpec(mesh(), (("x", "y"), None))
    (loaded,) = pl.MpDeviceLoader([batch], "xla", input_sharding=by_rank)
    assert [spec(t) for t in loaded.values()] == ["{devices=[4,1]0,1,2,3}", ""]
    (loaded,) = pl.MpDeviceLoader([batch], "xla", input_sharding={"labels": xs.ShardingSpec(mesh(), (("x", "y"),))})
    assert [spec(t) for t in loaded.values()] == ["", "{devices=[4]0,1,2,3}"]
    met.clear_all()
    assert_close(xm.send_cpu_data_to_device(batch, "xla", by_rank), batch, check_device=False)
    assert compiles() == 0
    with pytest.raises(ValueError, match="has the keys"):
        xm.send_cpu_data_to_device(batch, "xla", {"images": by_rank})


@pytest.mark.parametrize("device", ["xla", "cpu"])
@pytest.mark.parametrize("kind", ["leaf", "parameter", "result"])
def test_distribute_tensor_gives_a_leaf_that_an_optimizer_takes(device, kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    whole, line = torch.ones(12, 3, device=device, requires_grad=True), init_device_mesh("xla", (4,))
    if kind == "result":
        with pytest.warns(UserWarning, match="to shard an activation"):
            split = distribute_tensor(whole * 1, line, [Shard(0)])
    else:
        split = distribute_tensor(nn.Parameter(whole) if kind == "parameter" else whole, line, [Shard(0)])
    optimizer = torch.optim.SGD([split], lr=0.5)
    split.sum().backward()
    optimizer.step()
    assert (split.sum().item(), split.global_tensor.sum().item(), whole.grad) == (18, 18, None)
    assert spec(split) == spec(split.grad) == "{devices=[4,1]0,1,2,3}"


def test_dtensor_distributes_tensors_and_modules():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_module, distribute_tensor

    grid = init_device_mesh("xla", (2, 2))
    value = torch.randn(4, 6, requires_grad=True)
    t = distribute_tensor(value, grid, [Shard(1), Shard(0)])
    assert (t.sharding_spec, t.is_leaf, t.requires_grad) == ("{devices=[2,2]0,2,1,3}", True, True)
    assert_close(t.full_tensor().cpu(), value)
    assert distribute_tensor(value, grid, [Replicate(), Replicate()]).sharding_type == xs.ShardingType.REPLICATED
    with pytest.raises(NotImplementedError, match="Shard and Replicate"):
        distribute_tensor(value, grid, [Partial(), Replicate()])

    def by_rows(name, module, device_mesh):
        for key, parameter in module.named_parameters(recurse=False):
            module.register_parameter(key, nn.Parameter(distribute_tensor(parameter, device_mesh, [Shard(0)])))

    line = DeviceMesh("xla", list(range(4)))
    for policy in (by_rows, xs.auto_policy):
        model = nn.Sequential(nn.Linear(6, 8))
        twin = distribute_module(
            copy.deepcopy(model), line, policy, lambda _, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)])
        )
        for each in (model, twin):
            each(value.detach()).square().sum().backward()
            torch.optim.Adam(each.parameters()).step()
        torch_xla.sync()
        assert spec(twin[0].weight) == spec(twin[0].weight.grad) == spec(copy.deepcopy(twin)[0].weight) != ""
        torch.save(twin.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        assert_close(saved, dict(model.state_dict()))


def test_torch_compile_runs_a_marked_function():
    grid = mesh()

    def function(x, w):
        y = x @ w
        xs.mark_sharding(y, grid, ("x", "y"))
        return y.relu()

    a, b = torch.randn(4, 4), torch.randn(4, 4)
    result = torch.compile(function, backend="openxla")(a.to("xla"), sharded(b, None, "y"))
    assert_close(result.cpu(), (a @ b).relu())


def test_an_exported_program_takes_sharded_arguments():
    from torch_xla.stablehlo import exported_program_to_stablehlo

    model, x = nn.Linear(4, 2), torch.randn(4, 4)
    program = exported_program_to_stablehlo(torch.export.export(model, (x,)))
    assert_close(program(sharded(x, "x", "y")).cpu(), model(x))


@pytest.mark.cpu_platform("its name")
def test_the_picture_names_each_parts_devices(capsys):
    visualize_tensor_sharding(sharded(torch.ones(4, 4), None, "y") * 2)
    assert capsys.readouterr().out == "┌──────────┬──────────┐\n│ CPU 0, 2 │ CPU 1, 3 │\n└──────────┴──────────┘\n"
    picture = visualize_sharding("{devices=[2,1,2]<=[2,2]T(1,0)}").splitlines()
    assert picture[0] == "dimension 0 down, dimension 2 across"
    assert picture[2] == "│ CPU 0 │ CPU 2 │"
    assert "CPU 0, 1, 2, 3" in visualize_tensor_sharding(torch.ones(2).to("xla"))


def test_a_hybrid_mesh_keeps_neighbours_on_its_inner_axis():
    hybrid = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("inner", "outer"))
    assert hybrid.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    assert dict(hybrid.shape()) == {"inner": 2, "outer": 2}


def marking(*partition_spec, device="xla"):
    return lambda: xs.mark_sharding(torch.ones(4, 4, device=device), mesh(), partition_spec)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xs.Mesh([0, 1], (2,)), r"each of the 4 devices once.* got \[0, 1\]"),
        (lambda: xs.Mesh([0, 1, 1, 2], (4,)), "each of the 4 devices once"),
        (lambda: xs.Mesh(range(4), (3, 2)), r"holds the 4 devices, but got \(3, 2\)"),
        (lambda: xs.Mesh(range(4), (-2, -2)), "holds the 4 devices"),
        (lambda: xs.Mesh(range(4), (2, 2), ("x", "x")), "a different name for each axis"),
        (marking("x"), r"an entry for each dimension of \(4, 4\)"),
        (marking("x", "z"), "but got 'z'"),
        (marking(0, 2), "but got 2"),
        (marking("x", ("y", 0)), "each axis of the mesh at most once"),
        (marking("x", "y", device="cpu"), "but got one on cpu"),
        (lambda: xs.ShardingSpec(mesh(), ("batch",)), "but got 'batch'"),
        (lambda: xs.enable_manual_sharding(torch.ones(3, device="xla"), ("x",), mesh=mesh()), "divide"),
        (lambda: xs.enable_manual_sharding(torch.ones(4, device="xla"), ("x",)), "set_global_mesh"),
        (lambda: xs.disable_manual_sharding(torch.ones(3, device="xla"), ("x",), (5,), mesh=mesh()), "full shape"),
    ],
)
def test_bad_meshes_and_specs_raise_at_the_call(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("size", [4, 7, 8])
def test_rotations_made_of_crops(size):
    def program(x):
        y = x.requires_grad_().square()
        left = torch.cat([F.pad(y, (1 - size, 0)), F.pad(y, (0, -1))])
        right = torch.cat([F.pad(y, (-1, 0)), F.pad(y, (0, 1 - size))])
        result = (left - 2 * right) * (x.roll(1) - x.roll(-1))
        return [each.detach().cpu() for each in (result, *torch.autograd.grad(result.square().sum(), x))]

    x = torch.randn(size)
    assert_close(program(sharded(x, ("x", "y"))), program(x))


def test_a_loop_may_shard_inside_its_body():
    def program(x, weights):
        def step(h, w):
            h = xs.MarkShardingFunction.apply(h @ w, mesh(), ("x", "y")) if h.is_xla else h @ w
            return F.gelu(h), None

        y = scan(step, x, weights.requires_grad_())[0]
        return y, *torch.autograd.grad(y.sum(), weights)

    x, weights = torch.randn(8, 6), torch.randn(3, 6, 6)
    y, grad = program(sharded(x, "x", None), sharded(weights, None, None, "y"))
    torch_xla.sync()
    assert "devices=" in spec(y)
    assert_close((y.cpu(), grad.cpu()), program(x, weights), rtol=1e-4, atol=1e-4)


def test_flash_attention_takes_a_partition_spec():
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    y = flash_attention(*(each.to("xla") for each in (q, k, v)), partition_spec=("x", "y", None, None), mesh=mesh())
    assert not collectives()
    torch_xla.sync()
    assert "devices=[2,2,1,1]" in spec(y)
    assert_close(y.cpu(), flash_attention(q, k, v))
