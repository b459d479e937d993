"""The pass that adds an embedding's gradient to another in place."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import assert_same_as_cpu, op_lines

WORDS, WIDTH = 9001, 16


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
def test_tied_and_accumulated_gradients(tier, is_tied, options):
    def program(device):
        table = torch.randn(WORDS, WIDTH).to(device).requires_grad_()
        for _ in range(2):
            rows = F.embedding(torch.randint(7, (4, 10)).to(device), table, **options)
            (F.linear(rows, table).tanh().mean() if is_tied else rows.square().sum()).backward()
            torch_xla.sync()
        return table.grad

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-5)


def test_no_second_table_is_made(tier):
    total, rows, index = torch.ones(WORDS, WIDTH).to("xla"), torch.ones(5, WIDTH).to("xla"), torch.arange(5).to("xla")
    total += torch.ops.aten.embedding_dense_backward(rows, index, WORDS, -1, False)
    assert not op_lines(torch_xla._XLAC.pending_module(), f"add.*<{WORDS}x{WIDTH}xf32>")
    assert total.sum().item() == (WORDS + 5) * WIDTH


def test_a_bad_index_leaves_the_sum_as_it_was(tier):
    table = torch.ones(WORDS, WIDTH).to("xla").requires_grad_()
    table.grad = torch.ones(WORDS, WIDTH).to("xla")
    F.embedding(torch.tensor([1, WORDS]).to("xla"), table).sum().backward()
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    assert table.grad.cpu().eq(1).all()
