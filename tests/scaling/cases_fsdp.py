"""FSDPv2, on four devices."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from tests.scaling.llama import small_llama
from tests.scaling.sharded import largest_collective, spec
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDPv2


def fsdp_mesh():
    return xs.Mesh(range(4), (4, 1), ("fsdp", "model"))


def batch(*shape):
    return xs.mark_sharding(torch.randint(64, shape).to("xla"), fsdp_mesh(), ("fsdp", None))


def by_layer(model):
    return partial(transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])})


def test_each_device_holds_a_quarter_of_the_parameters_and_of_their_state():
    gc.collect()
    before = xm.get_memory_info()["bytes_used"]
    model = small_llama()
    whole = 3 * sum(parameter.nbytes for parameter in model.parameters())
    model = FSDPv2(model, mesh=fsdp_mesh(), auto_wrap_policy=by_layer(model))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        tokens = batch(4, 8)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)
    assert 0.25 <= (xm.get_memory_info()["bytes_used"] - before) / whole < 0.26


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_travel_and_activations_stay(autocast):
    model = small_llama()
    largest_weight = max(parameter.numel() for parameter in model.parameters())
    model = FSDPv2(model, mesh=fsdp_mesh(), auto_wrap_policy=by_layer(model))
    tokens = batch(16, 128)
    with torch.autocast("xla", enabled=autocast):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    assert largest_collective(xs.debugging.compile_pending().hlo) <= largest_weight


def test_wrapping_keeps_names_and_results_also_with_checkpointing():
    model = nn.Sequential(nn.Linear(6, 10), nn.Sequential(nn.Linear(10, 7), nn.Tanh()), nn.Linear(7, 2))
    wrapped = FSDPv2(
        copy.deepcopy(model),
        mesh=xs.Mesh(range(4), (2, 2), ("data", "fsdp")),
        extra_data_axis="data",
        auto_wrap_policy=partial(size_based_auto_wrap_policy, min_num_params=50),
        auto_wrapper_callable=lambda module, **options: FSDPv2(checkpoint_module(module), **options),
    )
    assert [isinstance(layer, FSDPv2) for layer in (wrapped[0], wrapped[1][0], wrapped[2])] == [True, True, False]
    wrapped.load_state_dict(model.state_dict())
    x = torch.randn(8, 6)
    output = wrapped(x.to("xla"))
    assert spec(output) == "{devices=[4,1]0,1,2,3}"
    output.square().sum().backward()
    model(x).square().sum().backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (wrapped, model)]
    assert_close(*gradients, check_device=False)
    assert_close(wrapped.state_dict(), model.state_dict(), check_device=False)


def test_the_module_stays_itself_and_can_be_copied():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    x, saved = torch.randn(4, 4), {f"_orig_module.{name}": value + 1 for name, value in model.state_dict().items()}
    assert FSDPv2(FSDPv2(model, mesh=fsdp_mesh()), mesh=fsdp_mesh()) is model
    assert type(model.module) is type(model[:1]) is nn.Sequential
    model.load_state_dict(saved)
    assert_close(model._orig_module[0].bias.cpu(), saved["_orig_module.0.bias"])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin, FSDPv2)
        assert spec(twin(x.to("xla"))) == "{devices=[4,1]0,1,2,3}"
        assert_close(twin(x.to("xla")), model(x.to("xla")))


def test_the_mesh_needs_an_fsdp_axis():
    with pytest.raises(ValueError, match="but got 'fsdp'"):
        FSDPv2(nn.Linear(4, 4), mesh=xs.get_1d_mesh("data"))
