"""Acceptance cases drawn from public bug reports against PyTorch on XLA.

Each test states the behaviour a user expected, and its docstring links the report.
Eager PyTorch on the CPU is the reference.

ACCEPTANCE_DEVICE names the device under test (default "xla"). Setting it to "cpu"
checks the tests themselves: those that use a torch_xla API skip and the rest pass.
"""

import contextlib
import os
import re

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from tests.helpers import run_python

DEVICE = os.environ.get("ACCEPTANCE_DEVICE", "xla")
ON_XLA = DEVICE == "xla"

# Submodules are imported where they are used, so a missing one fails only its cases.
if ON_XLA:
    import torch_xla

needs_backend = pytest.mark.skipif(not ON_XLA, reason="uses a torch_xla API")

EXACT = {"rtol": 0, "atol": 0}
TOLERANCE = {
    torch.float32: {"rtol": 1e-4, "atol": 1e-5},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
}


@pytest.fixture(autouse=True)
def started_and_seeded():
    # Autograd counts devices once, at the first backward pass. Touch the device
    # before any CPU reference runs, so that no case depends on the test order.
    torch.zeros(1).to(DEVICE)
    torch.manual_seed(0)


def sync():
    """End the current step."""
    if ON_XLA:
        torch_xla.sync()


def assert_matches(actual, expected, **tolerance):
    """Compare device tensors with CPU tensors: placement, shape, dtype and values."""
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, **tolerance)
        return
    assert isinstance(actual, torch.Tensor)
    assert actual.device.type == DEVICE
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    tolerance = tolerance or TOLERANCE.get(expected.dtype, EXACT)
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), **tolerance)


def assert_same_as_cpu(program, **tolerance):
    """Run `program(device)` on the CPU, then on the device, and compare the results."""
    torch.manual_seed(0)
    expected = program("cpu")
    torch.manual_seed(0)
    actual = program(DEVICE)
    sync()
    assert_matches(actual, expected, **tolerance)


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def sample_count(metric):
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met

    xm.wait_device_ops()
    data = met.metric_data(metric)
    return data[0] if data else 0


def run_without_recompiling(step, *, steps, warm_up):
    """Run `step(i)` as one step for each i; only the first `warm_up` may compile."""
    compiles = []
    for i in range(steps):
        step(i)
        sync()
        compiles.append(sample_count("CompileTime"))
    assert compiles[0] > 0, "compilations are not being counted"
    assert compiles[-1] == compiles[warm_up - 1], f"compiles so far: {compiles}"


@contextlib.contextmanager
def single_execution():
    """Require the enclosed work to run as one graph, with no fallback to the CPU."""
    import torch_xla.debug.metrics as met

    sync()
    before = sample_count("ExecuteTime")
    met.clear_counters()
    yield
    sync()
    executions = sample_count("ExecuteTime") - before
    fallbacks = {name for name in met.counter_names() if name.startswith("aten::") and met.counter_value(name)}
    assert not fallbacks - {"aten::_local_scalar_dense"}
    assert executions == 1


def stablehlo(*tensors):
    import torch_xla.core.xla_model as xm

    return xm.get_stablehlo(list(tensors))


def op_lines(text, op):
    """The lines of StableHLO `text` that hold an op matching the pattern `op`."""
    return re.findall(rf"^.*\bstablehlo\.(?:{op})\b.*$", text, re.MULTILINE)


def tensor_types(line):
    """The (shape, element type) of each tensor type on a line, operands first."""
    return [
        (tuple(int(size) for size in sizes.split("x")[:-1]), element)
        for sizes, element in re.findall(r"tensor<((?:\d+x)*)(\w+)>", line)
    ]


def dot_operands(text):
    """The two operand types of each matrix product in StableHLO `text`."""
    return [tensor_types(line)[-3:-1] for line in op_lines(text, "dot|dot_general")]


def composite_builder(name, attributes=None):
    from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder

    return StableHLOCompositeBuilder(name, attributes)


def composites(text, name):
    return [line for line in op_lines(text, "composite") if f'"{name}"' in line]


# Autocast


@needs_backend
def test_autocast_runs_einsum_in_bfloat16():
    """https://github.com/pytorch/xla/issues/8405"""
    x, weight = torch.randn(2, 3, 4), torch.randn(5, 4)
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        y = torch.einsum("bsn,mn->bsm", x.to(DEVICE), weight.to(DEVICE))

    dots = dot_operands(stablehlo(y))
    assert {element for dot in dots for _, element in dot} == {"bf16"}
    assert_matches(y, torch.einsum("bsn,mn->bsm", x.bfloat16(), weight.bfloat16()))


def test_autocast_attention_accepts_float32_mask():
    """https://github.com/pytorch/xla/issues/7177"""

    def program(device):
        attention = nn.MultiheadAttention(8, 2, batch_first=True).to(device)
        x, mask = torch.randn(2, 3, 8).to(device), torch.randn(3, 3).to(device)
        outputs = []
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype=dtype):
                y, _ = attention(x, x, x, attn_mask=mask, need_weights=False)
            assert y.dtype == dtype
            outputs.append(y)
        return outputs

    assert_same_as_cpu(program)


@needs_backend
def test_autocast_computes_cross_entropy_in_float32():
    """https://github.com/pytorch/xla/pull/8094"""
    linear, x = nn.Linear(4, 6).to(DEVICE), torch.randn(3, 4).to(DEVICE)
    target = torch.randn(3, 6).softmax(1)
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        logits = linear(x)
        sync()
        loss = F.cross_entropy(logits, target.to(DEVICE))

    assert logits.dtype == torch.bfloat16
    lines = op_lines(stablehlo(loss), "exponential|log|log_plus_one")
    assert {element for line in lines for _, element in tensor_types(line)} == {"f32"}
    assert_matches(loss, F.cross_entropy(logits.detach().cpu().float(), target))


# Result types


def test_power_with_python_exponent_keeps_bfloat16():
    """https://github.com/pytorch/xla/pull/6745"""
    x = torch.linspace(0, 9, 10).bfloat16()
    assert_same_as_cpu(lambda device: x.to(device) ** 3.0)


def test_module_cast_after_move_changes_output_dtype():
    """https://github.com/pytorch/xla/issues/4167"""

    def program(device):
        embedding = nn.Embedding(5, 3).to(device).to(torch.bfloat16)
        return embedding(torch.tensor([4, 0, 2]).to(device))

    assert_same_as_cpu(program, **EXACT)


def test_cumsum_of_bool_mask_counts_in_int64():
    """https://github.com/tenstorrent/tt-forge-models/pull/619"""
    mask = torch.tensor([[False, True, True, True], [True, False, True, False]])
    assert_same_as_cpu(lambda device: mask.to(device).cumsum(1) - 1)


def test_bitwise_and_of_bool_and_uint8_is_uint8():
    """https://github.com/pytorch/xla/issues/3234"""

    def program(device):
        flags = torch.tensor([True, True, True, False]).to(device)
        numbers = torch.tensor([1, 2, 255, 3], dtype=torch.uint8).to(device)
        return flags & numbers, numbers & flags

    assert_same_as_cpu(program)


# Views and indexing


def test_uneven_split_of_last_dimension_yields_columns():
    """https://github.com/pytorch/xla/issues/8640"""

    def program(device):
        pieces = torch.arange(12.0).view(3, 4).to(device).split([3, 1], dim=-1)
        return *pieces, torch.cat(pieces, dim=-1)

    assert_same_as_cpu(program)


def test_write_through_view_after_sync_reaches_base():
    """https://github.com/pytorch/xla/issues/3291"""

    def program(device):
        base = torch.zeros(6, device=device)
        view = base.view(2, 3)
        sync()
        view[1, 1] = 5
        return base, view

    assert_same_as_cpu(program)


def test_as_strided_reads_overlapping_windows():
    """https://github.com/pytorch/xla/issues/2238"""
    x = torch.arange(5.0)
    assert_same_as_cpu(lambda device: x.to(device).as_strided((3, 3), (1, 1)))


def test_view_given_as_out_argument_fills_base():
    """https://github.com/pytorch/xla/issues/1128"""

    def program(device):
        table = torch.randn(4, 3).to(device)
        buffer = torch.zeros(6, device=device)
        rows = torch.tensor([3, 1]).to(device)
        torch.index_select(table, 0, rows, out=buffer.view(2, 3))
        return buffer

    assert_same_as_cpu(program)


def test_in_place_write_to_expanded_tensor_raises():
    """https://github.com/pytorch/xla/issues/8917"""
    rows = torch.arange(4.0).to(DEVICE).expand(3, 4)
    with pytest.raises(RuntimeError, match=r"(?i)memory location|overlap"):
        rows[:, :2] += 1


def test_slice_start_before_beginning_is_clamped():
    """https://github.com/huggingface/diffusers/pull/13480"""
    x = torch.randn(3, 2, 4)
    assert_same_as_cpu(lambda device: x.to(device)[:, -5:])


# Buffer reuse and the compilation cache


def test_updating_scalar_tensor_leaves_equal_constant_intact():
    """https://github.com/pytorch/xla/issues/8499"""

    def program(device):
        counters = []
        for _ in range(2):
            counter = torch.tensor(7.0, device=device)
            sync()
            counter += 1
            sync()
            counters.append(counter)
        return counters

    assert_same_as_cpu(program)


def test_addition_after_in_place_twin_keeps_its_inputs():
    """https://github.com/pytorch/xla/issues/8464"""

    def program(device):
        a, b = torch.tensor([10]).to(device), torch.tensor([20]).to(device)
        sync()
        b += a
        sync()
        c = b + a
        sync()
        return a, b, c

    assert_same_as_cpu(program)


def test_same_ops_wired_differently_are_different_programs():
    """https://github.com/pytorch/xla/issues/8353"""

    def program(device):
        a, b, c = (torch.randn(3, 3).to(device) for _ in range(3))
        sync()
        first = [a.t(), b.t(), c.t(), a * b + c]
        sync()
        second = [a.t(), b.t(), c.t(), a * c + b]
        sync()
        return first, second

    assert_same_as_cpu(program)


# Recompilation, graph cuts and fallbacks


@needs_backend
def test_scalars_that_coincide_do_not_recompile():
    """https://github.com/pytorch/xla/issues/3604"""
    fixed, sweep = 3.5, [2.0, 2.5, 3.0, 3.5, 4.0]

    def chain(a, b, alpha):
        return torch.add(a, torch.add(a, b, alpha=fixed), alpha=alpha)

    inputs = [torch.randn(2, 3), torch.randn(2, 3)]
    on_device = [x.to(DEVICE) for x in inputs]
    results = []
    run_without_recompiling(
        lambda i: results.append(chain(*on_device, sweep[i])),
        steps=len(sweep),
        warm_up=2,
    )
    assert_matches(results, [chain(*inputs, alpha) for alpha in sweep])


@needs_backend
def test_adamw_does_not_recompile_when_bias_correction_reaches_one():
    """https://github.com/pytorch/pytorch/pull/102858"""
    steps = 30

    def trainer(device):
        torch.manual_seed(0)
        model, x = nn.Linear(3, 2).to(device), (torch.rand(4, 3) + 1).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.1, 0.2))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

        def step(_):
            optimizer.zero_grad()
            (model(x) - 10).square().mean().backward()
            optimizer.step()
            schedule.step()

        return model, step

    reference, step = trainer("cpu")
    for i in range(steps):
        step(i)
    model, step = trainer(DEVICE)
    run_without_recompiling(step, steps=steps, warm_up=3)
    assert_matches(model.parameters(), reference.parameters())


@needs_backend
def test_moving_slice_offset_does_not_recompile():
    """https://github.com/pytorch/xla/issues/1368"""
    data = torch.randn(16)
    source, window = data.to(DEVICE), torch.zeros(4, device=DEVICE)

    def step(i):
        window.copy_(source[i : i + 4])
        sync()
        assert_matches(window, data[i : i + 4])

    run_without_recompiling(step, steps=12, warm_up=4)


@needs_backend
def test_one_hot_does_not_cut_the_step():
    """https://github.com/pytorch/xla/issues/2432"""

    def forward(scores):
        encoded = F.one_hot(scores.argmax(1), 10)
        return encoded, (encoded * scores).sum()

    scores = torch.randn(4, 10)
    on_device = scores.to(DEVICE)
    with single_execution():
        results = forward(on_device)
    assert_matches(results, forward(scores))


@needs_backend
def test_weight_norm_padding_and_upsampling_in_1d_stay_on_device():
    """https://github.com/pytorch/xla/issues/4985"""

    def build(device):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)),
            nn.ReflectionPad1d(2),
            nn.Upsample(scale_factor=2, mode="nearest"),
        )
        return model.to(device), torch.randn(2, 2, 6).to(device).requires_grad_()

    def train(model, x):
        y = model(x)
        y.square().mean().backward()
        return y, x.grad, gradients(model)

    model, x = build(DEVICE)
    with single_execution():
        results = train(model, x)
    assert_matches(results, train(*build("cpu")))


# Moving modules


def test_tied_weights_stay_tied_after_move():
    """https://github.com/Lightning-AI/pytorch-lightning/issues/2705"""

    def program(device):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        model.to(device)
        assert model[1].weight is model[0].weight
        assert len(list(model.parameters())) == 1
        model(torch.tensor([0, 3, 3]).to(device)).square().mean().backward()
        return gradients(model)

    assert_same_as_cpu(program)


def test_parameters_held_before_move_follow_the_module():
    """https://github.com/pytorch/xla/issues/6861"""

    def program(device):
        model = nn.Linear(3, 2)
        held = list(model.parameters())
        optimizer = torch.optim.SGD(held, lr=0.1)
        model.to(device)
        assert [parameter.device.type for parameter in held] == [device] * 2
        model(torch.randn(4, 3).to(device)).sum().backward()
        optimizer.step()
        return held, list(model.parameters())

    assert_same_as_cpu(program)


# Random numbers


def test_manual_seed_makes_device_draws_repeat():
    """https://github.com/pytorch/xla/issues/2092"""

    def draw(seed):
        torch.manual_seed(seed)
        return torch.rand(16, device=DEVICE).cpu()

    assert torch.equal(draw(3), draw(3))
    assert not torch.equal(draw(3), draw(4))


def test_device_generator_repeats_under_same_seed():
    """https://github.com/vllm-project/vllm/pull/16172"""
    generator = torch.Generator(device=DEVICE)

    def draw():
        return torch.rand(16, device=DEVICE, generator=generator).cpu()

    generator.manual_seed(3)
    first, second = draw(), draw()
    assert not torch.equal(first, second)
    generator.manual_seed(3)
    assert torch.equal(draw(), first)
    assert torch.equal(draw(), second)
    generator.manual_seed(4)
    assert not torch.equal(draw(), first)


# Stock PyTorch utilities


def test_stock_checkpoint_gives_plain_gradients():
    """https://github.com/aws-neuron/aws-neuron-sdk/issues/1317"""

    def train(device, **checkpoint_options):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)
        x = torch.randn(5, 3).to(device).requires_grad_()
        y = torch.utils.checkpoint.checkpoint(block, x, **checkpoint_options) if checkpoint_options else block(x)
        y.square().sum().backward()
        sync()
        return y, x.grad, gradients(block)

    for use_reentrant in (False, True):
        assert_matches(train(DEVICE, use_reentrant=use_reentrant), train("cpu"))


def test_load_maps_checkpoint_onto_device(tmp_path):
    """https://github.com/pytorch/xla/issues/5774"""
    state = {"weight": torch.randn(2, 3), "step": torch.tensor(4)}
    torch.save(state, tmp_path / "state.pt")

    loaded = torch.load(tmp_path / "state.pt", map_location=DEVICE)
    assert list(loaded) == list(state)
    assert_matches(loaded.values(), state.values())


def test_saved_device_state_loads_without_backend(tmp_path):
    """https://github.com/pytorch/xla/issues/2858"""
    model = nn.Linear(3, 2)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    torch.save(expected, tmp_path / "expected.pt")
    torch.save(model.to(DEVICE).state_dict(), tmp_path / "device.pt")

    run_python(
        """
        import sys

        sys.modules["torch_xla"] = None  # Importing it now raises ImportError.
        import torch

        loaded = torch.load(sys.argv[1], map_location="cpu")
        torch.testing.assert_close(loaded, torch.load(sys.argv[2]), rtol=0, atol=0)
        """,
        tmp_path / "device.pt",
        tmp_path / "expected.pt",
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )


def test_storage_pointer_identifies_shared_memory():
    """https://github.com/huggingface/transformers/issues/27578"""
    base = torch.randn(2, 3).to(DEVICE)
    view, copy = base[1], base.clone()

    def pointer(tensor):
        return tensor.untyped_storage().data_ptr()

    assert pointer(view) == pointer(base)
    assert pointer(copy) != pointer(base)


def test_module_moved_earlier_runs_in_inference_mode():
    """https://github.com/cambrian-mllm/cambrian/issues/76"""

    def program(device):
        linear, x = nn.Linear(3, 2).to(device), torch.randn(2, 4, 3).to(device)
        with torch.inference_mode():
            return linear(x), linear(x[0])

    assert_same_as_cpu(program)


# Edge cases of single operators


def test_cummax_of_empty_vector_is_empty():
    """https://github.com/pytorch/xla/issues/8610"""
    assert_same_as_cpu(lambda device: torch.empty(0, device=device).cummax(0))


def test_cummax_reports_latest_index_among_ties():
    """https://github.com/pytorch/xla/issues/8675"""
    assert_same_as_cpu(lambda device: torch.full((4,), 2.0).to(device).cummax(0))


def test_bilinear_upsampling_honours_fractional_scale():
    """https://github.com/pytorch/xla/issues/8897"""

    def program(device):
        ramp = torch.arange(9.0).view(1, 1, 3, 3).to(device)
        return F.interpolate(ramp, scale_factor=1.5, mode="bilinear", align_corners=False)

    assert_same_as_cpu(program)


def test_cross_entropy_rejects_negative_target():
    """https://github.com/pytorch/xla/issues/4552"""
    logits = torch.randn(2, 4)

    def loss(device, targets):
        return F.cross_entropy(logits.to(device), torch.tensor(targets).to(device))

    assert_same_as_cpu(lambda device: loss(device, [1, -100]))
    # A lazy backend may raise as late as the read.
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)bound|range|index"):
        loss(DEVICE, [1, -1]).item()


def test_einsum_differentiates_three_operands_and_repeated_index():
    """https://github.com/pytorch/xla/issues/4032"""

    def differentiate(device, equation, *shapes):
        operands = [torch.randn(s).to(device).requires_grad_() for s in shapes]
        y = torch.einsum(equation, *operands)
        return y, torch.autograd.grad(y.square().sum(), operands)

    def program(device):
        return (
            differentiate(device, "ab,bc,cd->ad", (2, 3), (3, 4), (4, 2)),
            differentiate(device, "abb,c->ac", (2, 3, 3), (4,)),
        )

    assert_same_as_cpu(program)


# Composites


@needs_backend
def test_gradients_flow_through_composite():
    """https://github.com/tenstorrent/tt-xla/pull/4731"""

    def marked_gelu(x):
        builder = composite_builder("example.gelu")
        y = builder.mark_outputs(F.gelu(builder.mark_inputs(x)))
        assert composites(stablehlo(y), "example.gelu")
        return y

    def train(device, activation):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)]).to(device)
        y = layers[1](activation(layers[0](torch.randn(5, 3).to(device))))
        y.square().sum().backward()
        return gradients(layers), y

    assert_matches(train(DEVICE, marked_gelu), train("cpu", F.gelu))


@needs_backend
def test_composite_nests_inside_composite_with_three_outputs():
    """https://github.com/pytorch/xla/pull/9385"""
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    outer = composite_builder("example.outer")
    inner = composite_builder("example.inner")
    x, y = outer.mark_inputs(a.to(DEVICE), b.to(DEVICE))
    squashed = inner.mark_outputs(inner.mark_inputs(x * y).tanh())
    results = outer.mark_outputs(squashed + x, squashed - y, x + y)

    text = stablehlo(*results)
    (call,) = composites(text, "example.outer")
    assert len(tensor_types(call.rpartition("->")[2])) == 3
    symbol = re.search(r"decomposition = (@[^\s,}]+)", call)[1]
    (body,) = (part for part in text.split("func.func") if f"{symbol}(" in part)
    assert composites(body, "example.inner")
    expected = (a * b).tanh()
    assert_matches(results, [expected + a, expected - b, a + b])


# SPMD


@needs_backend
def test_spmd_can_be_enabled_after_device_was_touched():
    """https://github.com/pytorch/xla/issues/9735"""
    run_python(
        """
        import torch
        import torch_xla
        import torch_xla.distributed.spmd as xs
        import torch_xla.runtime as xr

        torch_xla.manual_seed(0)
        torch_xla.device()
        xr.use_spmd()
        assert xr.global_runtime_device_count() == 2
        mesh = xs.Mesh([0, 1], (2,), ("model",))

        torch.manual_seed(0)
        x, weight = torch.randn(3, 4), torch.randn(4, 6)
        sharded = weight.to("xla")
        xs.mark_sharding(sharded, mesh, (None, "model"))
        y = x.to("xla") @ sharded
        torch_xla.sync()
        torch.testing.assert_close(y.cpu(), x @ weight, rtol=1e-4, atol=1e-5)
        """,
        PJRT_DEVICE="CPU",
        CPU_NUM_DEVICES="2",
    )
