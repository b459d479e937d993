import pytest
import torch

import torch_xla


@pytest.fixture(autouse=True)
def own_step():
    """Each test starts seeded, and pays for what it leaves pending."""
    torch.manual_seed(0)
    yield
    torch_xla.sync(wait=True)
