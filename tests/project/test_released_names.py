"""Pickles name classes and functions by their module's path, so the paths of earlier releases must stay importable."""

import pickle
import warnings

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla import stablehlo

RELEASED = {
    "_cache": "initialize_cache",
    "_callbacks": "FallbackWarning",
    "_compile": "CompiledRegion compile step eager_mode eager_mode_context is_eager_mode",
    "_composite": "_MarkedForward composite mark_composites",
    "_composite_list": "get_composites set_composites",
    "_device_module": "synchronize empty_cache",
    "_devices": "device device_count devices manual_seed real_devices strict",
    "_explain": "RecompileWarning",
    "_export.program": "Port Program",
    "_kernels": "builtin_kernels ffi_include_dir load_ffi_kernel register_kernel verify_kernels",
    "_launch": "launch",
    "_report": "CompositeReport CompositeUse composite_report",
    "_step": "add_step_closure sync",
    "core._collectives": "all_gather all_reduce mesh_reduce rendezvous",
    "distributed.fsdp.utils": "_Checkpointed",
    "distributed.spmd.debugging": "CompiledStep",
    "distributed.spmd.linear": "xla_patched_nn_linear_forward",
    "distributed.spmd.marking": "ShardingSpec _fence_backward",
    "distributed.spmd.mesh": "HybridMesh Mesh",
    "distributed.spmd.xla_sharded_tensor": "ShardingType XLAShard XLAShardedTensor",
    "experimental.distributed_checkpoint.planners": "SPMDLoadPlanner SPMDSavePlanner",
    "experimental.mark_pattern_utils": "StableHLOCompositeBuilder",
    "experimental.spmd_fully_sharded_data_parallel": "_after_forward _before_loading _blank _mark_batch",
    "stablehlo": "StableHLOExportOptions StableHLOGraphModule",
}


def by_path(module, name):
    return pickle.loads(f"ctorch_xla.{module}\n{name}\n.".encode())


def as_released(value, moves):
    """Pickle the value under its old paths, and load it. Protocol 2 writes them as lines of text."""
    data = pickle.dumps(value, protocol=2)
    for new, old in moves.items():
        assert f"torch_xla._src.{new}\n".encode() in data
        data = data.replace(f"torch_xla._src.{new}\n".encode(), f"torch_xla.{old}\n".encode())
    assert b"torch_xla._src" not in data
    return pickle.loads(data)


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_path_gives_the_object_that_is_in_use(module):
    for name in RELEASED[module].split():
        found = by_path(module, name)
        assert found.__name__ == name
        assert pickle.loads(pickle.dumps(found)) is found
        assert all(getattr(public, name, found) is found for public in (xm, xr, xs, stablehlo))


def test_a_marked_module_loads():
    model = torch_xla.mark_composites(nn.Sequential(nn.Linear(3, 2)), {nn.Linear: "acme.linear"})
    loaded = as_released(model, {"marking.api": "_composite"}).to("xla")
    x = torch.randn(4, 3)
    result = loaded(x.to("xla"))
    assert "acme.linear" in xm.get_stablehlo([result])
    torch.testing.assert_close(result.cpu(), model(x))


def test_an_export_loads():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (x,)))
    loaded = as_released(exported, {"export.program": "_export.program", "export.api": "stablehlo"})
    torch.testing.assert_close(loaded(x), model(x))


def test_a_sharding_spec_loads():
    spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None))
    loaded = as_released(spec, {"spmd.marking": "distributed.spmd.marking", "spmd.mesh": "distributed.spmd.mesh"})
    assert isinstance(loaded.mesh, xs.Mesh)
    assert repr(loaded) == repr(spec)


def test_a_warning_filter_may_name_the_released_path():
    with warnings.catch_warnings():
        warnings._setoption("error::torch_xla._callbacks.FallbackWarning")  # What `python -W` calls.
        assert warnings.filters[0][2] is by_path("_callbacks", "FallbackWarning")


def test_other_private_paths_are_missing():
    with pytest.raises(ModuleNotFoundError):
        by_path("_export.no_such_module", "name")
    assert not hasattr(torch_xla, "_no_such_module")
