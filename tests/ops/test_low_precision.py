"""Products of int8 and float8 matrices, quantization, and torchao on top of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.experimental.quantized
from tests.helpers import assert_matches, assert_matches_eager, composite_names, op_lines, stablehlo, tensor_types
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def product_types(*tensors):
    return [[dtype for _, dtype in tensor_types(line)] for line in op_lines(stablehlo(*tensors), "dot_general")]


def test_int_mm(tier):
    a, b = int8(19, 300), int8(300, 7)
    assert_matches_eager(torch._int_mm, a, b)
    y = torch._int_mm(a.to("xla"), b.to("xla"))
    assert composite_names(stablehlo(y)) == ["composite.int_mm"]
    assert product_types(y) == [["i8", "i8", "i32"]]


@pytest.mark.parametrize("rowwise", [False, True], ids=["tensorwise", "rowwise"])
@pytest.mark.parametrize(("left", "name"), [(torch.float8_e4m3fn, "f8E4M3FN"), (torch.float8_e5m2, "f8E5M2")])
def test_scaled_mm(tier, left, name, rowwise):
    if rowwise and torch.__version__ < "2.12":
        pytest.skip("this torch takes a scale for each row on CUDA alone")
    a, b, bias = torch.randn(16, 32).to(left), torch.randn(48, 32).to(torch.float8_e4m3fn).t(), torch.randn(48)
    scales = (torch.rand(16, 1), torch.rand(1, 48)) if rowwise else (torch.rand(()), torch.rand(()))
    met.clear_all()
    y = torch._scaled_mm(*(each.to("xla") for each in (a, b, *scales, bias.bfloat16())), out_dtype=torch.bfloat16)
    assert composite_names(stablehlo(y)) == ["composite.scaled_mm"]
    assert product_types(y) == [[name, "f8E4M3FN", "f32"]]
    assert_matches(y, ((a.float() * scales[0]) @ (b.float() * scales[1]) + bias.bfloat16()).bfloat16())
    assert not met.executed_fallback_ops()


def test_a_float8_result_is_scaled_as_in_eager(tier):
    def product(a, b, *scales):
        return torch._scaled_mm(a, b.t(), *scales[:2], scale_result=scales[2], out_dtype=torch.float8_e4m3fn).float()

    a, b = (torch.randint(-2, 3, (16, 16)).to(torch.float8_e4m3fn) for _ in range(2))
    assert_matches_eager(product, a, b, *map(torch.tensor, (0.5, 2.0, 4.0)), gradients=False)


def test_the_public_scaled_mm(tier):
    a, b, scale = *(torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2)), torch.tensor([[0.5]])
    kind, given = F.ScalingType.TensorWise, scale.to("xla")
    y = F.scaled_mm(a.to("xla"), b.to("xla").t(), given, kind, given, kind, output_dtype=torch.float32)
    assert composite_names(stablehlo(y)) == ["composite.scaled_mm_v2"]
    assert_matches(y, a.float() @ b.float().t() / 4)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("options", [{}, {"quantize_activation": True}, {"block_size": 8}], ids=str)
def test_a_quantized_linear(options, symmetric):
    layer, x = XlaQuantizedLinear(24, 5, symmetric, **options), torch.randn(2, 3, 24) * torch.tensor([[0], [1], [9]])
    scale, offset = torch.rand_like(layer.weight_scaler) / 100, torch.randn_like(layer.weight_scaler) * (not symmetric)
    layer.load_quantized_weight(int8(*layer.weight.shape), scale, None if symmetric else offset)
    in_blocks = "block_size" in options
    weight = layer.weight * scale[:, None] - offset[:, None]
    expected = x @ (weight.flatten(0, 1) if in_blocks else weight.t())
    y = copy.deepcopy(layer).to("xla")(x.to("xla"))
    assert composite_names(stablehlo(y))[0] == "xla.quantized_matmul"
    assert product_types(y) == [["i8", "i8", "i32"] if "quantize_activation" in options else ["f32"] * 3]
    assert_matches(y, layer(x), rtol=1e-4, atol=1e-4)
    assert (y.cpu() - expected).abs().max() < 0.02 * expected.abs().max()
    with pytest.raises(ValueError, match="quantized_matmul expected an int8 weight"):
        layer(torch.ones(2, 16))


@pytest.mark.parametrize("kind", ["tensor", "channel"])
def test_quantize_and_dequantize(tier, kind):
    def round_trip(x, scales, zeros):
        ops, how = torch.ops.quantized_decomposed, (0.02, 3) if kind == "tensor" else (scales, zeros, 1)
        q = getattr(ops, f"quantize_per_{kind}")(x, *how, -128, 127, torch.int8)
        return q, getattr(ops, f"dequantize_per_{kind}")(q, *how, -128, 127, torch.int8)

    inputs = torch.randn(5, 4) * 2, torch.rand(4) / 20, torch.randint(-5, 5, (4,))
    assert_matches_eager(round_trip, *inputs, gradients=False)
    names = composite_names(stablehlo(*round_trip(*(each.to("xla") for each in inputs))))
    assert names == [f"quantized_decomposed.{op}_per_{kind}" for op in ("quantize", "dequantize")]


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchaos_int8_inference(config):
    from torchao import quantization

    def infer(model, x):
        quantization.quantize_(model, getattr(quantization, config)())
        with torch.no_grad():
            return model(x)

    model, x = network(), torch.randn(24, 32)
    with torch_xla.strict():
        actual = infer(copy.deepcopy(model).to("xla"), x.to("xla"))
    assert_matches(actual, infer(model, x))


@pytest.mark.slow
def test_torchaos_float8_training():
    from torchao.float8 import convert_to_float8_training

    def train(model, x):
        model, losses = convert_to_float8_training(model), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        return [*losses, *model.parameters()]

    model, x = network(), torch.randn(16, 32)
    met.clear_all()
    with torch_xla.strict():
        actual = train(copy.deepcopy(model).to("xla"), x.to("xla"))
    assert_matches(actual, train(model, x))
    assert met.counter_value("Composite::composite.scaled_mm")
