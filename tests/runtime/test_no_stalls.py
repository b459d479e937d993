"""With default settings, a program on a plugin does not wait for a compile at each new shape, nor for each layer."""

import inspect
import json
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import run_python, times

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("it starts plugins of its own")]

HEADER = "import json, torch, torch_xla, torch.nn.functional as F, torch_xla.debug.metrics as met\nfrom torch import nn"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        for _ in range(3):
            q, k, v = self.up(self.norm(x)).chunk(3, -1)
            x = x + self.down(F.gelu(F.scaled_dot_product_attention(q, k, v))) * x.sigmoid()
        return x


def stack(layers, device):
    return nn.Sequential(nn.Embedding(9, 8), *(Block() for _ in range(layers)), nn.Linear(8, 9)).to(device)


def train(model, optimizer, ids):
    loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if ids.is_xla:
        torch_xla.sync()
    return loss.item()


@pytest.fixture
def on_plugin(plugin):
    """`program(device)` returns values, which must be the CPU's, and counts, which this returns."""

    def run(program, aten_device):
        parts = [textwrap.dedent(inspect.getsource(each)) for each in (times, Block, stack, train, program)]
        calls = f"[(torch.manual_seed(0), {program.__name__}(device))[1] for device in ('cpu', 'xla')]"
        environment = {"PJRT_DEVICE": "ACME", "PJRT_LIBRARY_PATH": str(plugin), "XLA_COMPILE_POLICY": "auto"}
        source = "\n".join([HEADER, *parts, f"print(json.dumps({calls}))"])
        printed = run_python(source, XLA_ATEN_DEVICE=aten_device, **environment).stdout
        (expected, _), (values, counts) = json.loads(printed.splitlines()[-1])
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-3)
        return counts

    return run


def test_new_shapes_are_interpreted_and_a_step_that_recurs_is_compiled(on_plugin):
    def program(device):
        model = stack(1, device)
        optimizer = torch.optim.AdamW(model.parameters())
        losses = [train(model, optimizer, torch.randint(9, (2, length)).to(device)) for length in range(3, 12)]
        compiles = times("CompileTime")
        losses += [train(model, optimizer, torch.randint(9, (2, 4)).to(device)) for _ in range(260)][:20]
        return losses, [compiles, met.counter_value("CompiledRuns")]

    compiles, compiled_runs = on_plugin(program, "auto")
    assert compiles == 0
    assert compiled_runs > 0


def test_a_composite_of_ones_own_reaches_the_compiler(on_plugin):
    def program(device):
        y = torch_xla.composite("acme.twice")(lambda x: x * 2)(torch.randn(3).to(device))
        return y.tolist(), met.counter_value("CompiledRuns")

    assert on_plugin(program, "auto") == 1


def test_more_layers_compile_nothing_more_and_the_whole_follows(on_plugin):
    def program(device):
        losses, counts = [], []
        for layers in (4, 12):
            model = stack(layers, device)
            optimizer = torch.optim.AdamW(model.parameters())
            losses += [train(model, optimizer, torch.randint(9, (2, 4)).to(device)) for _ in range(3)]
            counts.append(times("CompileTime"))
        model = stack(2, device)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            train(model, optimizer, torch.randint(9, (2, 4)).to(device))
        counts.append(times("CompileTime"))
        while device == "xla" and not times("BackgroundCompileTime"):
            train(model, optimizer, torch.randint(9, (2, 4)).to(device))
        met.clear_counters()
        train(model, optimizer, torch.randint(9, (2, 4)).to(device))
        return losses, [*counts, times("CompileTime"), met.counter_value("CompiledRuns")]

    shallow, deep, in_segments, in_the_end, runs = on_plugin(program, "none")
    assert deep - shallow <= 4
    assert (in_the_end, runs) == (in_segments, 1)


def test_a_failed_check_stops_the_writes_of_later_segments(on_plugin):
    def program(device):
        model, losses = stack(6, device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for step in range(6):
            try:
                losses.append(train(model, optimizer, (torch.randint(9, (2, 4)) + 9 * (step == 3)).to(device)))
            except IndexError:
                optimizer.zero_grad()
                losses.append(-1.0)
        return losses, met.counter_value("RunsInSegments")

    assert on_plugin(program, "none") >= 6


def test_generate_compiles_a_few_programs_where_nothing_is_interpreted(on_plugin):
    def program(device):
        import transformers

        sizes = {"num_hidden_layers": 6, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            **sizes, vocab_size=50, initializer_range=0.3, eos_token_id=50, pad_token_id=0
        )
        model, tokens, counts = transformers.LlamaForCausalLM(config).to(device).eval(), [], []
        for length in (9, 12):
            prompt = torch.randint(1, 50, (2, length)).to(device)
            tokens += model.generate(prompt, max_new_tokens=32, do_sample=False, repetition_penalty=1.3).tolist()
            counts.append(times("CompileTime"))
        return tokens, counts

    first, both = on_plugin(program, "none")
    assert first <= 12
    assert both - first <= first // 2 + 1


def test_a_tiny_graph_runs_on_the_host(on_plugin):
    def program(device):
        values = [(torch.arange(size).to(device).sin() * 2).softmax(0).max().item() for size in range(1, 20)]
        return values, times("CompileTime")

    assert on_plugin(program, "none") == 0


def test_the_recompile_warning_names_the_line_whose_shape_changes():
    source = """\
        import warnings, torch, torch_xla
        torch_xla._src.diagnostics.explain._SECONDS_BEFORE_WARNING = 0
        with warnings.catch_warnings(record=True) as caught:
            for size in range(1, 5):
                x = torch.randn(8, 4).to("xla")
                x[:size] = x.flip(0)[:size]
                y = x.sin().sum()
                torch_xla.sync()
        print(*(each.lineno for each in caught))
    """
    assert run_python(source, XLA_COMPILE_POLICY="always").stdout.split() == ["6"]
