"""Entry points of PyTorch's that were written for other devices."""

import io
import os

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan
from torch.autograd import forward_ad

import torch_xla.debug.metrics as met
from tests.helpers import assert_same_as_cpu, run_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch_xla.FallbackWarning")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 2, 2), nn.ConvTranspose1d(2, 3, 2)
        self.norm, self.rnn, self.cell = nn.LayerNorm(5), nn.LSTM(5, 4), nn.GRUCell(4, 2)

    def forward(self, x):
        x = self.norm(self.second(self.first(x).flatten(2)))
        return self.cell(self.rnn(nn.functional.scaled_dot_product_attention(x, x, x))[0][-1])


def test_a_traced_network_computes_on_each_new_input():
    def program(device):
        model, (example, x) = Network().to(device), torch.randn(2, 2, 1, 3, 3).to(device)
        y = torch.jit.trace(model, example.clone())(x)
        return y, torch.autograd.grad(y.sum(), model.first.weight)

    assert_same_as_cpu(program)


class Shifted(nn.Linear):
    def __init__(self, device):
        super().__init__(3, 2)
        self.to(device)
        self.shift = torch.randn(2).to(device)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + self.shift


@pytest.mark.parametrize("saved_from", ["cpu", "the device"])
@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_saved_module_loads_onto_the_device(how, saved_from):
    def program(device):
        start = "cpu" if saved_from == "cpu" else device
        model = Shifted(start)
        module = torch.jit.script(model) if how == "script" else torch.jit.trace(model, torch.ones(3).to(start))
        torch.jit.save(module, file := io.BytesIO())
        file.seek(0)
        return torch.jit.load(file, device if saved_from == "cpu" else None)(torch.randn(3).to(device))

    assert_same_as_cpu(program)


def test_events_streams_and_a_name_imported_before_the_first_use():
    source = """
        import torch
        from torch.utils.dlpack import from_dlpack, to_dlpack

        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        y = torch.ones(2, device="xla") + 1
        end.record()
        end.synchronize()
        print(start.elapsed_time(end) >= 0, torch.Stream().device.type, torch.Stream("cpu").device.type)
        print(from_dlpack(to_dlpack(y)).tolist(), from_dlpack(torch.to_dlpack(y)).tolist())
    """
    printed = run_python(source, PJRT_DEVICE=os.environ.get("PJRT_DEVICE", "CPU")).stdout
    assert printed.splitlines() == ["True xla cpu", "[2.0, 2.0] [2.0, 2.0]"]


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_runs_in_its_default_mode(reverse):
    def program(device):
        xs = [torch.randn(2, 7).to(device).requires_grad_() for _ in range(2)]
        mode = {"combine_mode": "generic"} if device == "cpu" else {}
        _, y = associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), tuple(xs), 1, reverse=reverse, **mode)
        return y, torch.autograd.grad(y.sum(), xs)

    assert_same_as_cpu(program)


@pytest.mark.parametrize("options", [{}, {"device_type": "xla"}])
def test_activations_can_be_saved_in_pinned_memory(options):
    def program(device):
        x = torch.randn(3).to(device).requires_grad_()
        with torch.autograd.graph.save_on_cpu(device == "xla", **options):
            y = x.sin().square()
        return torch.autograd.grad(y.sum(), x)

    assert_same_as_cpu(program)


def test_an_extensions_ops_with_only_cpu_kernels_fall_back_and_are_listed():
    library = torch.library.Library("entry_points", "DEF")
    library.define("split(Tensor x, int n) -> (Tensor, Tensor[])")
    library.impl("split", lambda x, n: (x * 2, [x[:n] + 1]), "CPU")
    library.define("bump(Tensor(a!) x) -> ()")
    library.impl("bump", lambda x: x.add_(1) is None or None, "CPU")

    def program(device):
        x = torch.ones(3).to(device)
        torch.ops.entry_points.bump(x[1:])
        return torch.ops.entry_points.split(x, 2)

    met.clear_all()
    assert_same_as_cpu(program)
    assert set(met.executed_fallback_ops()) == {"entry_points::split", "entry_points::bump"}


def test_a_dual_tensor_goes_through_ops_that_have_not_seen_its_shape():
    def program(device):
        model = nn.Sequential(nn.Linear(13, 7), nn.Tanh(), nn.LayerNorm(7), nn.Conv1d(11, 2, 3), nn.GELU()).to(device)
        x, direction = torch.randn(2, 11, 13).to(device)
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction)).softmax(1)))

    assert_same_as_cpu(program)


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_a_quantized_tensor_is_refused_and_not_left_on_the_cpu():
    quantized = torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)
    with pytest.raises(NotImplementedError, match="no sparse or quantized tensors"):
        quantized.to("xla")
    assert quantized.to("cpu", copy=True).dequantize().tolist() == [1, 1]
