"""Messages of PyTorch and pybind11 that the core recognises by their words, which are no interface."""

import pytest
import torch

from torch_xla._src.cluster import peers

pytestmark = pytest.mark.quotes


def test_the_cpu_allocator_says_that_it_cannot_allocate():
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(2**60, dtype=torch.uint8)


def test_ctrl_c_in_a_recorded_function_is_not_taken_for_its_failure():
    calls = []

    @torch.library.custom_op("quoted::interrupted", mutates_args=())
    def interrupted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.device.type)
        raise KeyboardInterrupt

    interrupted.register_fake(torch.empty_like)
    with pytest.raises(KeyboardInterrupt):
        interrupted(torch.ones(2).to("xla"))
    assert calls == ["xla"]


def test_an_error_of_nccl_names_the_ranks_that_have_ended(monkeypatch):
    text = "NCCL operation ncclAllReduce failed: remote process exited or there was a network error"
    monkeypatch.setattr(peers, "_ended_ranks", lambda: [])
    assert peers.explain(text) == text
    monkeypatch.setattr(peers, "_ended_ranks", lambda: [3])
    assert peers.explain(text) == f"a peer has died or left the job (rank 3 ended): {text}"
