"""What tells a user why a program is slow: explanations of compiles, dumps, profiles and the self-check."""

import gzip
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.profiler as xp
from tests.helpers import run_python
from tests.scaling.jobs import free_port


@pytest.fixture
def explain(monkeypatch, capsys):
    """Return a function that runs a program on each argument, and returns what the last one had explained."""
    monkeypatch.setenv("PT_XLA_DEBUG_LEVEL", "2")

    def run(program, *arguments):
        for argument in arguments:
            capsys.readouterr()
            results = program(argument)
            torch_xla.sync(wait=True)
            del results
        return capsys.readouterr().err

    return run


def ones(*shape, **options):
    return torch.ones(shape, **options).to("xla")


def kept(keep):
    middle = ones(31).cosh()
    return middle.sinh(), middle if keep else None


def updated(keep):
    x = ones(32)
    return x.atan(), x if keep else None


CHANGES = {
    "shape": (
        lambda rows: ones(rows, 8).erf().sum(1),
        (4, 7),
        "an input of aten::erf ('self') was f32[4,8] and is now f32[7,8]",
    ),
    "dtype": (
        lambda dtype: ones(21, dtype=dtype).expm1(),
        (torch.float32, torch.float64),
        "was f32[21] and is now f64[21]",
    ),
    "argument": (lambda dim: ones(22, 22).cumsum(dim), (0, 1), "the argument 'dim' of aten::cumsum was 0 and is now 1"),
    "offset": (lambda i: ones(23)[i : i + 2].log1p(), (0, 4), "the offset of a view was 0 and is now 4"),
    "op": (lambda f: f(ones(24).tan().asinh()), (torch.sin, torch.cos), "op 3 was aten::sin and is now aten::cos"),
    "output": (kept, (False, True), "the result f32[31] of aten::cosh is now kept"),
    "donation": (updated, (False, True), "the memory of an input f32[32] can no longer be reused"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_compile_is_explained_by_what_changed(explain, change):
    program, arguments, sentence = CHANGES[change]
    text = explain(program, *arguments)
    assert sentence in text
    assert text.count("\n    - ") == (3 if change == "op" else 1)
    assert re.search(rf"Triggered by torch_xla.sync\(\), at {re.escape(__file__)}:\d+\n", text)
    assert explain(program, arguments[-1]) == ""


@pytest.mark.cpu_platform("its built-in kernels")
def test_a_changed_setting_and_a_host_read_are_named(explain):
    def program(_):
        return ones(33, 512).softmax(1).cpu()

    assert "Triggered by a host read" in explain(program, None)
    with torch_xla.builtin_kernels(False):
        assert "the composite list or the kernels have changed" in explain(program, None)


@pytest.mark.slow
@pytest.mark.cpu_platform("the interpreter")
def test_seconds_lost_to_recompiles_get_one_warning_that_names_the_costliest_change():
    source = """
        import torch, warnings, torch_xla.debug.metrics as met
        from torch_xla._src.diagnostics import explain
        explain._SECONDS_BEFORE_WARNING = {}
        warnings.simplefilter("always")
        for rows in range(2, 1000):
            x = torch.ones(rows, 2).to("xla")
            for _ in range(20):
                x = x.cumsum(0).sin()
            x.cpu()
            if (met.metric_data("CompileTime") or [0, 0])[1] > 3e9 or rows == 60 and not met.metric_data("CompileTime"):
                break
    """
    assert run_python(source.format(1e-3), XLA_COMPILE_POLICY="auto").stderr == ""
    (line,) = run_python(source.format(1)).stderr.splitlines()
    assert re.match(
        r"<string>:9: RecompileWarning: .* taken 1\.\d s.*was f32\[\d+,2\] and is now.*'always'.*DEBUG_LEVEL=2", line
    )


@pytest.mark.parametrize(
    ("kind", "size", "op"), [("text", 34, "aten::tanh("), ("hlo", 35, " tanh("), ("stablehlo", 36, "stablehlo.tanh")]
)
def test_each_new_graph_is_dumped_once(tmp_path, monkeypatch, kind, size, op):
    monkeypatch.setenv("XLA_SAVE_TENSORS_FILE", str(tmp_path / "graphs"))
    monkeypatch.setenv("XLA_SAVE_TENSORS_FMT", kind)
    for _ in range(3):
        ones(size).tanh().cpu()
    text = (tmp_path / "graphs").read_text()
    assert (text.count("## BEGIN_GRAPH"), text.count(op)) == (1, 1)


def test_torch_profiler_shows_compiles_runs_and_kernels_beside_the_ops(tmp_path):
    layer, x = nn.Linear(67, 67).to("xla"), ones(67, 67)
    with torch.profiler.profile() as profile:
        y = F.relu(layer(x))
        torch_xla.sync()
    y.cpu()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = {event.get("name"): event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"aten::relu", "xla::compile", "xla::run"} <= set(events)
    if torch_xla.runtime.device_type() == "CPU":
        run, kernel = events["xla::run"], events["xla::kernel composite.linear"]
        assert run["ts"] <= kernel["ts"] <= run["ts"] + run["dur"]


@pytest.mark.cpu_platform("the plugin has no profiler")
def test_xlas_profiler_writes_traces_with_spans_and_ops(tmp_path):
    xp.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match="already being recorded"):
        xp.start_trace(tmp_path)
    with xp.StepTrace("train", step_num=3), xp.Trace("forward"):
        y = xp.trace_me("inner")(torch.mm)(ones(64, 64), ones(64, 64))
    assert not torch_xla._XLAC.anything_pending()
    xp.stop_trace()
    assert y[0, 0].item() == 64
    assert next(tmp_path.glob("plugins/profile/*/*.xplane.pb")).stat().st_size > 0
    events = json.loads(gzip.decompress(next(tmp_path.rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]
    assert {"train", "forward", "inner"} <= {event.get("name") for event in events}
    assert any("hlo_op" in event.get("args", {}) for event in events)
    with pytest.raises(RuntimeError, match="no trace is being recorded"):
        xp.stop_trace()


def test_a_detached_trace_records_this_process_and_no_other(tmp_path):
    _server = xp.start_server(port := free_port())
    xp.trace_detached(f"localhost:{port}", tmp_path, duration_ms=10).join()
    assert list(tmp_path.rglob("*.xplane.pb"))
    with pytest.raises(NotImplementedError, match="only this process"):
        xp.trace_detached(f"localhost:{port + 1}", tmp_path)


@pytest.mark.slow
@pytest.mark.cpu_platform("its allocator")
def test_the_package_describes_and_checks_itself():
    run = subprocess.run([sys.executable, "-m", "torch_xla"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    labels = re.findall(r"^(\w[\w -]+):", run.stdout, re.MULTILINE)
    assert labels == ["Versions", "Devices", "CPU", "Kernels", "Disk cache", "Allocator", "Patches", "Self-check"]
    assert "Self-check: passed" in run.stdout
    assert "Allocator:  jaxlib's is patched" in run.stdout


@pytest.mark.slow
def test_the_allocator_patch_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("XLA_CPU_BLOCK_CACHE", "0")
    run = subprocess.run([sys.executable, "-m", "torch_xla"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Allocator:  jaxlib's own, as the patch is off" in run.stdout
