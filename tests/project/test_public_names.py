"""Pickles and tracebacks name classes and functions by their public paths."""

import inspect
import pickle

import pytest

import torch_xla.distributed.spmd as xs
from build_support import api_reference


@pytest.mark.parametrize("path", api_reference.public_modules())
def test_each_public_name_is_pickled_under_a_public_path(path):
    for name, value in api_reference.public_names(api_reference.public_modules()[path]).items():
        if inspect.isclass(value) or inspect.isfunction(value):
            assert not value.__module__.startswith("torch_xla._"), name
            assert pickle.loads(pickle.dumps(value)) is value


def test_an_object_is_pickled_under_public_paths():
    spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None))
    assert b"._src" not in pickle.dumps(spec)
    assert repr(pickle.loads(pickle.dumps(spec))) == repr(spec)
