"""Composites and custom calls in the forms that vendors' compilers match."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import composite_names, op_lines, stablehlo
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
    with (
        torch_xla.register_kernel("composite.silu", emit, torch_xla.runtime.device_type(), emits=True),
        torch_xla.verify_kernels(),
    ):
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


class Caching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((4,), 2.0))
        self.register_buffer("cache", torch.zeros(4))

    def forward(self, x):
        builder = StableHLOCompositeBuilder("acme.cached", {"eps": 0.25})
        cache, x, weight = builder.mark_inputs(self.cache, x, self.weight)
        cache.add_(x)
        return builder.mark_outputs((cache * weight).sin()) + 1


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("way", ["export", "strict export", "eager", "aot_eager", "openxla", "export on the CPU"])
def test_a_builder_survives_any_tracer(way, grad):
    torch.compiler.reset()
    device = "cpu" if "CPU" in way else "xla"
    model, x = Caching().to(device), torch.ones(4).to(device)
    if "export" in way:
        model = torch.export.export(model, (x,), strict="strict" in way).module()
    with torch.set_grad_enabled(grad):
        y = (model if "export" in way else torch.compile(model, backend=way, fullgraph=True))(x)
    if device == "xla":
        assert composite_names(stablehlo(y)) == ["acme.cached"]
        assert "eps = 2.500000e-01 : f32" in stablehlo(y)
    two = torch.full((4,), 2.0)
    torch.testing.assert_close((y.cpu(), model.cache.cpu()), (two.sin() + 1, two / 2))
    if grad:
        y.sum().backward()
        torch.testing.assert_close(model.weight.grad.cpu(), two.cos())


def test_mark_tensor_makes_one_composite_of_several_outputs():
    def mark(x, position, is_input, attributes=None):
        return torch.ops.xla.mark_tensor(x, "acme.pair", position, "0", is_input, attributes)

    x, y = torch.ones(2).to("xla").requires_grad_(), torch.full((2,), 3.0).to("xla")
    b, a = mark(y, 1, True), mark(x, 0, True)
    first, second = mark(a * b, 0, False, (("k", 2),)), mark(a - b, 1, False)
    assert composite_names(stablehlo(first, second)) == ["acme.pair"]
    assert "k = 2 : i64" in stablehlo(first)
    (first + second).sum().backward()
    assert (first.tolist(), second.tolist(), x.grad.tolist()) == ([3, 3], [-2, -2], [4, 4])
    assert torch.ops.xla.dynamo_set_buffer_donor_(y, True).tolist() == [3, 3]


@torch.library.custom_op("acme_kept::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x[1:] * factor


scale.register_fake(lambda x, factor: torch.empty_like(x[1:]))


def test_an_allowed_custom_op_is_exported_as_a_custom_call():
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: scale(x, 2.5).exp()})()
    options = export.StableHLOExportOptions(custom_ops_allowed_in_graph={"acme_kept"})
    text = export.exported_program_to_stablehlo(
        torch.export.export(model, (torch.ones(3),)), options
    ).get_stablehlo_text()
    (line,) = op_lines(text, "custom_call")
    assert all(part in line for part in ("@acme_kept.scale.default", 'factor = "2.5"', "-> tensor<2xf32>"))


def test_numbers_can_be_made_constants_and_ops_renamed():
    x = torch.ones(2).to("xla")
    torch_xla._XLAC._set_xla_all_numbers_special_scalars(True)
    try:
        y = x * 2.5
        assert "2.5" in torch_xla._XLAC.pending_module()
        assert [y.tolist(), (x * 3.5).tolist()] == [[2.5] * 2, [3.5] * 2]
    finally:
        torch_xla._XLAC._set_xla_all_numbers_special_scalars(False)
    y = x.exp()
    assert torch_xla._XLAC._set_xla_custom_op_name_prefix(y, "block3/", 0)
    assert "block3/" in torch_xla._XLAC.pending_module()
