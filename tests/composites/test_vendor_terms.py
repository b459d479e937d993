"""Composites and custom calls in the forms that vendors' compilers match."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import composite_names, stablehlo
from torch_xla import stablehlo as export
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call


def test_a_builders_attributes_have_the_types_that_vendors_match():
    builder = StableHLOCompositeBuilder(
        "acme.f", {"eps": 0.25, "sizes": [1, 2], "scales": [0.5, 2], "none": [], "n": 3}
    )
    text = stablehlo(builder.mark_outputs(builder.mark_inputs(torch.ones(2).to("xla")) + 1))
    assert "eps = 2.500000e-01 : f32, n = 3 : i64, none = dense<> : tensor<0xi64>" in text
    assert "scales = dense<[5.000000e-01, 2.000000e+00]> : tensor<2xf32>, sizes = dense<[1, 2]> : tensor<2xi64>" in text


@pytest.mark.parametrize("returns_it", [True, False])
def test_a_builder_may_write_to_a_marked_cache(returns_it, tier):
    cache, position, new = torch.zeros(4).to("xla"), torch.tensor([1]).to("xla"), torch.ones(1).to("xla")
    builder = StableHLOCompositeBuilder("acme.update")
    marked, position, new = builder.mark_inputs(cache, position, new)
    marked.index_copy_(0, position, new)
    result = builder.mark_outputs(marked if returns_it else marked + 0)
    assert composite_names(stablehlo(result, cache)) == ["acme.update"]
    assert result.tolist() == cache.tolist() == [0, 1, 0, 0]


def test_a_kernel_that_emits_may_give_a_composite_another_name():
    def emit(x):
        builder = StableHLOCompositeBuilder("acme.swish", {"beta": 1.0})
        return builder.mark_outputs(F.silu(builder.mark_inputs(x)))

    x = torch.randn(3)
    with torch_xla.register_kernel("composite.silu", emit, emits=True), torch_xla.verify_kernels():
        y = F.silu(x.to("xla"))
        assert composite_names(torch_xla._XLAC.pending_module()) == ["acme.swish"]
    torch.testing.assert_close(y.cpu(), F.silu(x))


def test_a_kernel_under_a_name_that_never_occurs_gets_a_warning():
    misspelt = torch_xla.register_kernel("acme.dobule", lambda x: x)
    with pytest.warns(UserWarning, match="Did you mean 'acme.double'"), misspelt:
        torch_xla.composite("acme.double")(lambda x: x * 2)(torch.ones(1).to("xla"))


def test_a_custom_call_carries_frontend_attributes():
    x = torch.ones(2).to("xla")
    attributes = {"a": "b", 'quo"te': ""}
    text = stablehlo(stablehlo_custom_call([x], "acme.mark", [x.shape], [x.dtype], frontend_attributes=attributes))
    assert 'mhlo.frontend_attributes = {a = "b", "quo\\22te" = ""}' in text


class Special(torch.nn.Module):
    def forward(self, x):
        return F.gelu(x) + x.asinh() + x.abs().lgamma() + x.topk(2).values.sum() + x.nextafter(-x)


def test_an_export_holds_only_portable_stablehlo():
    x = torch.randn(5)
    exported = export.exported_program_to_stablehlo(torch.export.export(Special(), (x,)))
    assert not any(word in exported.get_stablehlo_text() for word in ("chlo.", "custom_call", "shape."))
    assert b"mhlo.erf" not in exported.get_stablehlo_bytecode()
    torch.testing.assert_close(exported(x), Special()(x))


def test_an_export_says_that_it_fixes_a_dynamic_dimension():
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(torch.nn.Linear(4, 4), (torch.ones(3, 4),), dynamic_shapes=shapes)
    with pytest.warns(UserWarning, match="fixes each dynamic dimension"):
        export.exported_program_to_stablehlo(program)
