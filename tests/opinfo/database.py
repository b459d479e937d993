"""PyTorch's database of ops, imported so that it also works on a GPU machine with no package index."""

import sys
import types
import unittest
from unittest import mock

sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)  # Only the base of PyTorch's own tests.

with mock.patch("torch.cuda.is_available", return_value=False):  # A worker forked after its start cannot use CUDA.
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_utils import noncontiguous_like
    from torch.testing._internal.opinfo.core import SampleInput

__all__ = ["SampleInput", "noncontiguous_like", "op_db"]
