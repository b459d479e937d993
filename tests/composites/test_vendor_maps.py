"""The maps for vendors' compilers give the text that those match, with eager's values."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from tests.helpers import composite_names, to_cpu
from torch_xla.experimental import vendors
from torch_xla.stablehlo import exported_program_to_stablehlo

PLATFORM = torch_xla.runtime.device_type()


class Block(nn.Module):
    def __init__(self, width=8, **attention):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(width, eps=0.25), attention

    def forward(self, q, k, v, mask=None):
        return F.gelu(self.norm(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **self.attention)))


def heads(tokens=5, width=8):
    return torch.randn(2, 4, tokens, width), torch.randn(2, 2, tokens, width), torch.randn(2, 2, tokens, width)


def line_of(name, text):
    return re.search(rf'stablehlo.composite "{name}".*', text)[0]


@pytest.mark.parametrize("attention", [{}, {"is_causal": True, "scale": 0.1}], ids=str)
def test_tenstorrents_training_ops(attention):
    block, inputs = Block(32, **attention), heads(64, 32)

    def gradients(device):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        return torch.autograd.grad(block.to(device)(*leaves).square().sum(), leaves)

    expected = gradients("cpu")
    with vendors.tenstorrent(PLATFORM), torch_xla.verify_kernels():
        actual, text = gradients("xla"), torch_xla._XLAC.pending_module()
    torch.testing.assert_close(to_cpu(actual), expected, rtol=1e-4, atol=1e-4)
    q, kv, tiles = "tensor<2x4x64x32xf32>", "tensor<2x2x64x32xf32>", "tensor<2x4x64x32xf32>"
    assert f"({q}, {kv}, {kv}) -> ({q}, {tiles})" in line_of("tenstorrent.sdpa_fw", text)
    assert f"({q}, {q}, {q}, {kv}, {kv}, {tiles}) -> ({q}, {kv}, {kv})" in line_of("tenstorrent.sdpa_bw", text)
    assert re.search(rf'mask_type"? = {int(bool(attention))} : i64', line_of("tenstorrent.sdpa_bw", text))
    assert re.search(r'epsilon"? = \S+ : f32', line_of("tenstorrent.rms_norm", text))
    assert "tenstorrent.gelu" in composite_names(text)


@pytest.mark.parametrize(("tokens", "width", "masked"), [(50, 32, False), (32, 80, False), (32, 32, True)])
def test_training_that_tenstorrent_would_get_wrong_stays_ours(tokens, width, masked):
    inputs = [each.to("xla").requires_grad_() for each in heads(tokens, width)]
    mask = torch.randn(tokens, tokens).to("xla") if masked else None
    with vendors.tenstorrent(PLATFORM), torch_xla.builtin_kernels(False):
        F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).sum().backward()
        names = composite_names(torch_xla._XLAC.pending_module())
    assert names == ["composite.scaled_dot_product_attention", "composite.scaled_dot_product_attention_backward"]


@pytest.mark.parametrize("kind", ["causal", "boolean", "additive", "decoding"])
def test_attention_without_a_gradient_is_tenstorrents_with_its_scale(kind):
    q, k, v = heads(50, 80)
    masks = {"boolean": [torch.rand(2, 1, 1, 50) > 0.5], "additive": [torch.randn(50, 50)]}
    inputs = (q[:, :, :1].clone() if kind == "decoding" else q, k, v, *masks.get(kind, []))
    block = Block(80, is_causal=kind == "causal", scale=0.5)
    with vendors.tenstorrent("export"):
        exported = exported_program_to_stablehlo(torch.export.export(block, inputs))
    torch.testing.assert_close(exported(*inputs), block(*inputs), rtol=1e-4, atol=1e-4)
    attention = line_of("tenstorrent.scaled_dot_product_attention", exported.get_stablehlo_text())
    assert f"{{is_causal = {str(kind == 'causal').lower()}, scale = 5.000000e-01 : f32}}" in attention
    assert ("x1x50x50xf32>)" in attention) == (kind in masks)


@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_literts_ops_in_an_export(mask):
    masks = {"boolean": [torch.eye(5).bool() | (torch.rand(2, 1, 5, 5) > 0.5)], "additive": [torch.randn(5, 5)]}
    block, inputs = Block(is_causal=mask == "causal", scale=0.5), (*heads(), *masks.get(mask, []))
    program = torch.export.export(block, inputs)
    with vendors.litert():
        exported = exported_program_to_stablehlo(program)
    torch.testing.assert_close(exported(*inputs), block(*inputs))
    attention = line_of("odml.scaled_dot_product_attention", exported.get_stablehlo_text())
    assert "{scale = 5.000000e-01 : f32}" in attention
    assert re.search(r"\(tensor<2x5x4x8xf32>, (tensor<2x5x2x8xf32>, ){2}tensor<\dx1x5x5xf32>\)", attention)
    assert "{epsilon = 2.500000e-01 : f32}" in line_of("odml.rms_norm", exported.get_stablehlo_text())
    assert "odml." not in exported_program_to_stablehlo(program).get_stablehlo_text()


def test_a_name_alone_renames_a_composite_and_keeps_its_decomposition():
    x = torch.randn(3, 4)
    with torch_xla.register_kernel("composite.layer_norm", "acme.norm", PLATFORM, emits=True):
        y = F.layer_norm(x.to("xla"), (4,), eps=0.25)
        assert re.search(r'eps"? = \S+ : f32', line_of("acme.norm", torch_xla._XLAC.pending_module()))
    torch.testing.assert_close(y.cpu(), F.layer_norm(x, (4,), eps=0.25))
    with pytest.raises(ValueError, match="should have a namespace"):
        torch_xla.register_kernel("composite.layer_norm", "norm", emits=True)


def test_tenstorrents_norms():
    def gradients(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.GroupNorm(2, 4), nn.Linear(3, 6), nn.LayerNorm(6, bias=False)).to(device)
        return torch.autograd.grad(model(torch.randn(2, 4, 3).to(device)).sin().sum(), list(model.parameters()))

    with vendors.tenstorrent(PLATFORM):
        actual, text = gradients("xla"), torch_xla._XLAC.pending_module()
    torch.testing.assert_close(to_cpu(actual), gradients("cpu"), rtol=1e-3, atol=1e-4)
    assert re.search(r'num_groups"? = 2 : i64', line_of("tenstorrent.group_norm", text))
    assert "(tensor<2x4x6xf32>, tensor<6xf32>) ->" in line_of("tenstorrent.layer_norm", text)
