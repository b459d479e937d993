"""The ways in which a sharded job starts, each in processes of its own."""

import pytest

from tests.scaling.jobs import ranks

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("collectives between processes")]

TRAINS = """
    import copy, os, torch, torch.distributed as dist, torch_xla.debug.metrics as met
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    {start}
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(6))
    plain, x = nn.Sequential(*blocks), torch.randn(4, 8)
    model = copy.deepcopy(plain).to("xla")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    losses = []
    for each, batch in ((plain, x), (model, x.to("xla"))):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            losses.append(each(batch).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(losses[3:], losses[:3], check_device=False)
    print("in segments:", bool(met.counter_value("RunsInSegments")))
"""
MESH = 'mesh = dist.init_device_mesh("xla", (int(os.environ["WORLD_SIZE"]),))'


def succeed(source, size=2, **environment):
    environment = {"PJRT_DEVICE": "CPU", "XLA_COMPILE_POLICY": "auto", "MASTER_ADDR": "127.0.0.1"} | environment
    results = ranks(source, size, GLOO_SOCKET_IFNAME="lo", **environment)
    assert [status for status, _ in results] == [0] * size, results
    return [output for _, output in results]


def test_with_no_backend_and_no_mesh():
    succeed(TRAINS.format(start="dist.init_process_group(); mesh = None"))


def test_on_one_process():
    succeed(TRAINS.format(start=MESH), 1)


def test_a_rank_in_segments_keeps_step_with_one_that_interprets():
    start = f'os.environ["XLA_ATEN_DEVICE"] = ("none", "auto")[int(os.environ["RANK"])]; {MESH}'
    first, second = succeed(TRAINS.format(start=start))
    assert "in segments: True" in first
    assert "in segments: False" in second


def test_a_group_of_another_backend_refuses_xla_tensors():
    source = """
        import pytest, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        with pytest.raises(RuntimeError, match="expected a process group of the xla backend"):
            dist.all_reduce(torch.ones(1).to("xla"))
    """
    succeed(source, 1)


def test_accelerate_shards_with_fsdp2():
    source = """
        import copy, os, torch
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        from accelerate import Accelerator, FullyShardedDataParallelPlugin

        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        torch.manual_seed(0)
        plain, x = torch.nn.Linear(4, 6), torch.randn(2, 4)
        model = copy.deepcopy(plain)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(model(x[accelerator.process_index].to(accelerator.device)).square().mean())
        optimizer.step()
        plain(x).square().mean().backward()
        assert model.weight.is_xla and model.weight.to_local().shape == (3, 4)
        torch.testing.assert_close(model.weight.full_tensor().cpu(), plain.weight - 0.1 * plain.weight.grad)
        accelerator.end_training()
    """
    succeed(source)
