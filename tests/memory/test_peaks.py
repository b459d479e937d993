"""A process's peak memory grows by less than half of what the logits, or the scores, would take."""

import pytest

from tests.helpers import run_python

PROGRAM = """
import re, sys, torch, torch_xla, torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.flop_counter import FlopCounterMode

def leaves(count, *shape):
    return [torch.randn(shape).to("xla").requires_grad_() for _ in range(count)]

def logits(tokens):
    (x,), (weight,) = leaves(1, tokens, 16), leaves(1, 32768, 16)
    loss = F.cross_entropy(F.linear(x, weight), torch.randint(32768, (tokens,)).to("xla"))
    assert loss.item() > 0
    return torch.autograd.grad(loss, [x, weight])

def attention(tokens):
    inputs = leaves(3, 1, 8, tokens, 8)
    with torch_xla.builtin_kernels(False), FlopCounterMode(display=False):
        return torch.autograd.grad(F.scaled_dot_product_attention(*inputs, dropout_p=0.1).sum(), inputs)

def flex(tokens):
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 128), None, None, tokens // 2, tokens // 2, "cpu")
    inputs = leaves(3, 1, 32, tokens // 2, 8)
    output = flex_attention(*inputs, lambda score, *_: score.tanh(), mask.to("xla"))
    return torch.autograd.grad(output.sum(), inputs)

def peak_after(tokens):
    assert all(each.cpu().isfinite().all() for each in globals()[sys.argv[1]](tokens))
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

before = peak_after(512)
print(peak_after(4096) - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["logits", "attention", "flex"])
def test_the_largest_value_never_exists_whole(tier, case):
    assert int(run_python(PROGRAM, case).stdout) < 256
