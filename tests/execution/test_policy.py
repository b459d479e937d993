"""Which tier runs a graph: it is interpreted until it has recurred enough to repay a compile."""

import threading

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import compiles, run_python, times

MOST_RUNS = 5000


@pytest.fixture(autouse=True)
def _auto(policy):
    policy("auto")
    met.clear_all()


def runs():
    return met.counter_value("InterpretedRuns") or 0, met.counter_value("CompiledRuns") or 0


def chain(x):
    """Work that fusion speeds up, so that it soon repays a compile."""
    for _ in range(10):
        x = (x * 0.5).sin()
    return x


def large(rows):
    return torch.randn(rows, 1024).to("xla")


def repeat_until_compiled(step):
    for count in range(1, MOST_RUNS):
        step(count)
        if runs()[1]:
            return count
    raise AssertionError("it was never compiled")


@pytest.mark.cpu_platform("the interpreter")
def test_a_step_of_small_ops_is_never_due_for_a_compile():
    small, big = torch.randn(8, 8).to("xla"), large(256)
    for _ in range(3):
        for _ in range(200):
            small = (small * 0.5 + 1).tanh()
        torch_xla.sync()
    assert met.counter_value("RunsTowardsCompile") is None
    big = chain(big)
    torch_xla.sync()
    assert met.counter_value("RunsTowardsCompile") == 1


def test_the_default_is_auto_and_a_bad_policy_is_named(monkeypatch):
    monkeypatch.delenv("XLA_COMPILE_POLICY")
    assert run_python("import torch_xla; print(torch_xla.get_compile_policy())").stdout == "auto\n"
    assert "XLA_COMPILE_POLICY" in run_python("import torch_xla", check=False, XLA_COMPILE_POLICY="soon").stderr
    with pytest.raises(ValueError, match="expected one of auto, always, never, got 'soon'"):
        torch_xla.compile_policy("soon")


@pytest.mark.cpu_platform("the interpreter")
def test_xla_is_not_even_loaded_until_a_graph_is_compiled():
    source = """
        import sys, torch, torch_xla
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).to("xla")
        model(torch.ones(2, 4).to("xla")).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        torch_xla.sync(wait=True)
        print("jaxlib" in sys.modules)
        with torch_xla.compile_policy("always"):
            print(model[0].weight.sum().isfinite().item(), "jaxlib" in sys.modules)
    """
    assert run_python(source).stdout.split() == ["False", "True", "True"]


@pytest.mark.cpu_platform("the interpreter")
def test_a_block_runs_its_work_under_its_policy():
    x = large(3)
    with torch_xla.compile_policy("always"):
        compiled = x.tan()
    with torch_xla.compile_policy("never"):
        interpreted = x.tan()  # Although it has a program.
    assert (runs(), compiles(), torch_xla.get_compile_policy()) == ((1, 1), 1, "auto")
    torch.testing.assert_close(compiled.cpu(), interpreted.cpu())
    assert "Tiers:      1 interpreted, 1 compiled" in met.metrics_report()


@pytest.mark.cpu_platform("the interpreter")
def test_new_shapes_compile_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in range(1, 30):
        model(torch.randn(rows, 8).to("xla")).square().mean().backward()
        optimizer.step()
        torch_xla.sync()
    assert (runs(), compiles(), times("SingleOpCompileTime"), times("ExecuteTime")) == ((29, 0), 0, 0, 29)


@pytest.mark.cpu_platform("the interpreter")
def test_a_graph_is_compiled_at_the_run_that_is_announced_and_for_the_reason_given(monkeypatch, capsys):
    monkeypatch.setenv("PT_XLA_DEBUG_LEVEL", "2")
    x = large(256)
    results = []
    count = repeat_until_compiled(lambda _: results.append(chain(x).sum().item()))
    text = capsys.readouterr().err
    assert count > 10
    assert text.count("a new graph is interpreted") == 1
    assert f"It will be compiled if it reaches run {count}\n" in text
    assert f"Compiled because it has been interpreted {count - 1} times" in text
    assert results[-1] == pytest.approx(results[0], rel=1e-3, abs=1e-3)
    chain(x).sum().item()
    assert (runs(), compiles()) == ((count - 1, 2), 1)


@pytest.mark.cpu_platform("the interpreter")
def test_a_graph_that_a_program_would_not_speed_up_is_never_compiled():
    x = torch.ones(3).to("xla")
    for _ in range(MOST_RUNS):
        (x + 1).sum().item()
    assert runs() == (MOST_RUNS, 0)


@pytest.mark.cpu_platform("the interpreter")
def test_offsets_that_have_moved_are_inputs_of_the_first_program():
    data = large(1000)
    repeat_until_compiled(lambda i: chain(data[i % 700 :][:257]).sum().item())
    for i in range(3):
        torch.testing.assert_close(
            chain(data[i:][:257]).sum().cpu(), chain(data.cpu()[i:][:257]).sum(), rtol=0, atol=1e-3
        )
    assert compiles() == 1


@pytest.mark.slow
@pytest.mark.cpu_platform("the interpreter")
def test_a_seed_gives_the_same_bits_whatever_the_clock_the_cores_and_the_disk_cache(tmp_path):
    source = """
        import sys, time, torch, torch_xla, torch_xla.debug.metrics as met
        torch.manual_seed(0)
        x = torch.randn(256, 1024, device="xla")
        for step in range(250):
            for _ in range(10):
                x = (x * 3 + torch.rand((), device="xla")).sin()
            torch_xla.sync()
            time.sleep(float(sys.argv[1]))
        print(x.cpu().double().sum().item().hex(), *map(met.counter_value, ["InterpretedRuns", "CompiledRuns"]))
    """
    cache = {"XLA_PERSISTENT_CACHE_PATH": str(tmp_path)}
    first = run_python(source, 0, OMP_NUM_THREADS="1", **cache).stdout  # That leaves a core for an early compile.
    assert "None" not in first
    assert run_python(source, 0.01, **cache).stdout == first


@pytest.mark.parametrize("wrap", [torch_xla.compile, torch.compile(backend="openxla")], ids=["torch_xla", "torch"])
@pytest.mark.cpu_platform("the interpreter")
def test_a_function_that_asks_for_a_compile_gets_it_at_the_second_call(wrap, request):
    x = torch.ones(len(request.node.name)).to("xla")
    function = wrap(lambda x: x.sinh() + 1)
    seen = []
    for _ in range(3):
        function(x).cpu()
        seen.append(runs())
    assert seen == [(1, 0), (1, 1), (1, 2)]


@pytest.mark.cpu_platform("the interpreter")
def test_a_custom_call_is_compiled_under_any_policy(policy):
    policy("never")
    with torch_xla.register_kernel("composite.silu", "no_such_target"):
        y = nn.functional.silu(torch.ones(5).to("xla"))
        with pytest.raises(RuntimeError, match=r"(?s)XLA failed to .*no_such_target"):
            y.cpu()
        del y


@pytest.mark.cpu_platform("the interpreter")
def test_a_graph_too_large_to_interpret_is_refused_under_never(policy):
    def total():
        x = torch.ones(1 << 20, dtype=torch.uint8).to("xla")
        return (x[:, None] * x).sum(0)[:1].clone()

    policy("never")
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory\. A graph needs"):
        total().cpu()


def test_other_threads_run_during_a_compile(policy):
    policy("always")
    x, small = large(5), torch.ones(7).to("xla")
    small.exp().cpu()
    done, reads = threading.Event(), []

    def read():
        while not done.is_set():
            small.exp().cpu()
            reads.append(1)

    slow = x
    for i in range(150):
        slow = (slow.roll(1, i % 2) + x).cumsum(i % 2).tanh()
    reader = threading.Thread(target=read)
    reader.start()
    before = len(reads)
    slow.cpu()
    during = len(reads) - before
    done.set()
    reader.join()
    assert during > 100  # With the launch lock held, it would be a few.


@pytest.mark.cpu_platform("the interpreter")
def test_a_thread_that_runs_part_of_a_graph_during_its_compile_leaves_the_rest(policy):
    policy("always")
    calls = []
    with torch_xla.register_kernel("composite.gelu", lambda x, **_: calls.append(1) or x + 1):
        part = nn.functional.gelu(large(6))
        rest = part
        for i in range(100):
            rest = rest.cumsum(i % 2).cos()
        reader = threading.Timer(0.1, part.cpu)
        reader.start()
        torch_xla.sync(wait=True)
        reader.join()
    assert len(calls) == 1
    assert rest.cpu().isfinite().all()


@pytest.mark.cpu_platform("the interpreter")
def test_ops_whose_shape_depends_on_values_do_not_warn_and_strict_mode_refuses_them():
    source = """
        import torch, torch_xla, warnings
        warnings.simplefilter("error")
        def program(device):
            x = torch.arange(12.0).reshape(3, 4).to(device).requires_grad_()
            labels = torch.tensor([2, 0, 2]).to(device)
            picked = x.T[x.T > 4] * 2
            picked.sum().backward()
            y = x.detach().clone()
            y[y < 3] = picked.detach()[:3]
            return picked, x.grad, y, x.nonzero(), labels.unique(), labels.bincount(), x.masked_select(x > 8)
        torch.testing.assert_close([each.cpu() for each in program("xla")], list(program("cpu")))
    """
    run_python(source)
    with torch_xla.strict(), pytest.raises(RuntimeError, match="strict mode"):
        torch.ones(2).to("xla").nonzero()


@pytest.mark.cpu_platform("the interpreter")
def test_the_profile_names_the_tier():
    x = large(64)
    with torch.profiler.profile() as profile:
        (x @ x.T).cpu()
    names = {event.name for event in profile.events()}
    assert {"xla::interpret", "xla::kernel composite.mm"} <= names
    assert not names & {"xla::run", "xla::compile"}


@pytest.mark.slow
@pytest.mark.cpu_platform("the interpreter")
def test_thousands_of_shapes_leave_memory_flat():
    source = """
        import itertools, psutil, random, torch
        weight = torch.randn(16, 16).to("xla").requires_grad_()
        shapes = list(itertools.product(range(1, 19), repeat=3))
        for count, shape in enumerate(random.Random(0).sample(shapes, 5000), 1):
            x = torch.randn(*shape, 16).to("xla")
            (x @ weight).softmax(-1).transpose(0, 1).square().mean().backward()
            weight.grad.sum().item()
            if count in (2500, 5000):
                print(psutil.Process().memory_info().rss >> 20)
    """
    earlier, later = map(int, run_python(source).stdout.split())
    assert later - earlier < 12


@pytest.mark.slow
@pytest.mark.cpu_platform("the interpreter")
def test_interpreting_takes_no_more_memory_than_eager():
    source = """
        import sys, torch
        from benchmarks.machine import memory_mib
        layers = [layer for _ in range(6) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
        model = torch.nn.Sequential(*layers).to(sys.argv[1])
        optimizer = torch.optim.Adam(model.parameters())
        x = torch.randn(8192, 1024).to(sys.argv[1])
        before = memory_mib()
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
        print(memory_mib(peak=True) - before)
    """
    eager, ours = (float(run_python(source, device).stdout) for device in ("cpu", "xla"))
    assert ours <= eager
