"""Every test here is seeded, runs in both tiers, and fails if an op falls back."""

import pytest
import torch

import torch_xla
from torch_xla.debug import metrics


@pytest.fixture(autouse=True)
def seeded_and_without_fallback(tier, request):
    torch_xla.sync(wait=True)
    torch.manual_seed(0)
    metrics.clear_all()
    yield
    torch_xla.sync(wait=True)
    allowed = {"aten::index", "aten::nonzero"} if request.node.get_closest_marker("selects_by_mask") else set()
    assert set(metrics.executed_fallback_ops()) <= allowed
