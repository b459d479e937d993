import pytest
import torch

import torch_xla
from torch_xla import _explain

_explain._warned = True  # Tests recompile all the time, and the warning would land in whichever one counts warnings.


@pytest.fixture(autouse=True)
def own_step():
    """Each test starts seeded, and pays for what it leaves pending."""
    torch.manual_seed(0)
    yield
    torch_xla.sync(wait=True)
