"""When graphs are cut, compiled and run."""

import contextlib
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from tests.helpers import assert_matches, assert_program_matches, compiles, gradients_of, run_python, times

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_computes_and_converts(dtype):
    x = torch.tensor([0, 1, 2, 7]).to(dtype)
    with warnings.catch_warnings(action="ignore"):
        expected, actual = ([t * t + t, *(t.to(other) for other in DTYPES)] for t in (x, x.to("xla")))
    torch_xla.sync()
    torch.testing.assert_close([t.cpu() for t in actual], expected, rtol=0, atol=0)


def test_64_bit_values_keep_all_their_bits():
    assert (torch.tensor([2**62]).to("xla") + (2**40 + 1)).item() == 2**62 + 2**40 + 1
    assert (torch.ones(1, dtype=torch.float64).to("xla") * 0.1).item() == 0.1
    assert torch.tensor([2**64 - 1], dtype=torch.uint64).to("xla").item() == 2**64 - 1


def test_an_upload_does_not_follow_later_writes_on_the_host():
    host = torch.zeros(1 << 18)
    device = host.to("xla")
    host += 1
    assert device.sum().item() == 0


@pytest.mark.parametrize("composites", ["default", "all"])
@pytest.mark.parametrize("calls_sync", [True, False])
def test_a_training_loop_stops_compiling_whatever_its_schedule_and_dropout_do(calls_sync, composites):
    dropout = nn.Dropout()
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), dropout, nn.Linear(8, 4)).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    counts = []
    with torch_xla.set_composites(composites):
        for step in range(10):
            dropout.p = 0.1 + step / 20
            optimizer.zero_grad()
            y = model(torch.randn(6, 4).to("xla"))[None]
            F.scaled_dot_product_attention(y, y, y, dropout_p=dropout.p).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0 + step)
            optimizer.step()
            schedule.step()
            if calls_sync:
                torch_xla.sync()
            counts.append((compiles(), times("ExecuteTime")))
    assert counts[-1][0] == counts[3][0]
    assert counts[-1][1] - counts[3][1] == 6


def test_numbers_of_a_decomposed_op_do_not_recompile():
    x, counts = torch.linspace(0.1, 0.9, 5), []
    for weight in (0.3, 0.4, 0.5):
        torch.testing.assert_close(
            torch.heaviside(x.to("xla") - weight, x.to("xla")).cpu(), torch.heaviside(x - weight, x)
        )
        torch.testing.assert_close(
            torch.renorm(x.to("xla")[None], 2, 0, weight).cpu(), torch.renorm(x[None], 2, 0, weight)
        )
        counts.append(compiles())
    assert counts[0] == counts[-1]


@pytest.mark.cpu_platform("a Python kernel")
def test_a_host_read_runs_only_what_it_needs_and_nothing_twice():
    calls = []
    with torch_xla.register_kernel("composite.silu", lambda x: calls.append(1) or F.silu(x)):
        hidden = F.silu(torch.ones(3).to("xla"))
        later = hidden * 3
        assert (torch.ones(2).to("xla") + 1).tolist() == [2, 2]
        assert not calls
        total = hidden.sum()
        del hidden
        assert later.sum().item() == pytest.approx(3 * total.item())
    assert len(calls) == 1


def test_sync_returns_while_the_graph_runs():
    release = threading.Event()
    with torch_xla.register_kernel("composite.silu", lambda x: x if release.wait(30) else None):
        matrix = torch.ones(512, 512).to("xla")
        y = F.silu((matrix * 2).exp().sum(0)) + 1
        torch_xla.sync()
        release.set()
        assert y.shape == (512,)
        xm.wait_device_ops()


def test_an_update_in_place_reuses_the_buffer_unless_the_old_value_is_wanted():
    x = torch.zeros(1 << 20).to("xla")
    for keep in (False, True):
        old = x.clone() if keep else None
        used = torch.xla.memory_allocated()
        x += 1
        torch_xla.sync(wait=True)
        assert torch.xla.memory_allocated() - used in range(keep * x.nbytes - 1024, keep * x.nbytes + 1024)
    assert (old[0].item(), x[0].item()) == (1, 2)


def test_threads_record_and_read_at_once():
    shared, results = torch.arange(4.0).to("xla") * 2, {}

    def work(index):
        weight = torch.full((4,), float(index)).to("xla").requires_grad_()
        for _ in range(15):
            (weight * shared).sum().backward()
            torch_xla.sync() if index % 2 else weight.grad.cpu()
        results[index] = weight.grad.tolist()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: [0, 30, 60, 90] for index in range(4)}


@pytest.mark.slow
def test_a_chain_of_100000_ops_runs_in_a_few_equal_graphs():
    x, before = torch.zeros(4).to("xla"), compiles()
    for _ in range(50_000):
        x = (x + 1).abs()
    assert x.tolist() == [50_000] * 4
    assert compiles() - before <= 4


@pytest.mark.slow
def test_a_long_chain_of_compound_ops_compiles():
    def program(x):
        for _ in range(1500):
            x = F.gelu(x, approximate="tanh").lerp(x, 0.999)
        return x

    torch.testing.assert_close(program(torch.ones(4).to("xla")).cpu(), program(torch.ones(4)), rtol=1e-3, atol=0)


def test_a_long_chain_that_nobody_reads_is_freed():
    @torch_xla.composite("test.chain")  # Nothing cuts the chain inside a composite.
    def chain(x):
        unread = x
        for _ in range(100_000):
            unread = unread.neg()
        return -x

    assert chain(torch.ones(1).to("xla")).item() == -1


@pytest.mark.slow
def test_a_loop_that_never_syncs_or_reads_does_not_hoard_its_uploads():
    printed = run_python("""
        import torch, torch_xla.debug.metrics as met
        total, batch = torch.zeros((), device="xla"), torch.ones(1 << 22)
        for _ in range(400):
            total += batch.to("xla").mean()
        print(total.item(), torch.xla.max_memory_allocated() >> 20, met.metric_data("CompileTime")[0])
    """).stdout.split()
    assert float(printed[0]) == 400
    assert int(printed[1]) < 1200  # Of 6,400 MiB uploaded.
    assert int(printed[2]) <= 4


def test_a_fallback_is_right_counted_and_warned_about_once_at_the_users_line():
    printed = run_python("""
        import warnings, torch, torch_xla.debug.metrics as met
        warnings.simplefilter("always")
        x = torch.tensor([[2.0, 0.0], [0.0, 3.0]]).to("xla")
        print([torch.linalg.eigvals(x * n).real.tolist() for n in (1, 2)], x.nonzero().tolist())
        print(met.counter_value("aten::_linalg_eigvals"), met.counter_value("aten::nonzero"))
    """)
    assert printed.stdout.splitlines() == ["[[2.0, 3.0], [4.0, 6.0]] [[0, 0], [1, 1]]", "2 1"]
    assert printed.stderr.count("<string>:5: FallbackWarning: aten::_linalg_eigvals") == 1


def test_strict_mode_makes_a_fallback_an_error():
    x = torch.ones(2).to("xla")
    met.clear_all()
    with torch_xla.strict():
        with pytest.raises(RuntimeError, match=r"aten::nonzero.*strict"):
            x.nonzero()
        x[x > 0] = 5
    assert x.tolist() == [5, 5]
    assert not met.executed_fallback_ops()


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def sample_count(metric):
    xm.wait_device_ops()
    data = met.metric_data(metric)
    return data[0] if data else 0


def run_without_recompiling(step, *, steps, warm_up):
    """Run `step(i)` as one step for each i; only the first `warm_up` may compile."""
    compiles = []
    for i in range(steps):
        step(i)
        torch_xla.sync()
        compiles.append(sample_count("CompileTime"))
    assert compiles[0] > 0, "compilations are not being counted"
    assert compiles[-1] == compiles[warm_up - 1], f"compiles so far: {compiles}"


@contextlib.contextmanager
def single_execution():
    """Require the enclosed work to run as one graph, with no fallback to the CPU."""
    torch_xla.sync()
    before = sample_count("ExecuteTime")
    met.clear_counters()
    yield
    torch_xla.sync()
    executions = sample_count("ExecuteTime") - before
    fallbacks = {name for name in met.counter_names() if name.startswith("aten::") and met.counter_value(name)}
    assert not fallbacks - {"aten::_local_scalar_dense"}
    assert executions == 1


def test_updating_scalar_tensor_leaves_equal_constant_intact():
    """https://github.com/pytorch/xla/issues/8499"""

    def program(device):
        counters = []
        for _ in range(2):
            counter = torch.tensor(7.0, device=device)
            torch_xla.sync()
            counter += 1
            torch_xla.sync()
            counters.append(counter)
        return counters

    assert_program_matches(program)


def test_addition_after_in_place_twin_keeps_its_inputs():
    """https://github.com/pytorch/xla/issues/8464"""

    def program(device):
        a, b = torch.tensor([10]).to(device), torch.tensor([20]).to(device)
        torch_xla.sync()
        b += a
        torch_xla.sync()
        c = b + a
        torch_xla.sync()
        return a, b, c

    assert_program_matches(program)


def test_same_ops_wired_differently_are_different_programs():
    """https://github.com/pytorch/xla/issues/8353"""

    def program(device):
        a, b, c = (torch.randn(3, 3).to(device) for _ in range(3))
        torch_xla.sync()
        first = [a.t(), b.t(), c.t(), a * b + c]
        torch_xla.sync()
        second = [a.t(), b.t(), c.t(), a * c + b]
        torch_xla.sync()
        return first, second

    assert_program_matches(program)


def test_scalars_that_coincide_do_not_recompile():
    """https://github.com/pytorch/xla/issues/3604"""
    fixed, sweep = 3.5, [2.0, 2.5, 3.0, 3.5, 4.0]

    def chain(a, b, alpha):
        return torch.add(a, torch.add(a, b, alpha=fixed), alpha=alpha)

    inputs = [torch.randn(2, 3), torch.randn(2, 3)]
    on_device = [x.to("xla") for x in inputs]
    results = []
    run_without_recompiling(
        lambda i: results.append(chain(*on_device, sweep[i])),
        steps=len(sweep),
        warm_up=2,
    )
    assert_matches(results, [chain(*inputs, alpha) for alpha in sweep])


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
    model, step = trainer("xla")
    run_without_recompiling(step, steps=steps, warm_up=3)
    assert_matches(model.parameters(), reference.parameters())


def test_moving_slice_offset_does_not_recompile():
    """https://github.com/pytorch/xla/issues/1368"""
    data = torch.randn(16)
    source, window = data.to("xla"), torch.zeros(4, device="xla")

    def step(i):
        window.copy_(source[i : i + 4])
        torch_xla.sync()
        assert_matches(window, data[i : i + 4])

    run_without_recompiling(step, steps=12, warm_up=4)


def test_one_hot_does_not_cut_the_step():
    """https://github.com/pytorch/xla/issues/2432"""

    def forward(scores):
        encoded = F.one_hot(scores.argmax(1), 10)
        return encoded, (encoded * scores).sum()

    scores = torch.randn(4, 10)
    on_device = scores.to("xla")
    with single_execution():
        results = forward(on_device)
    assert_matches(results, forward(scores))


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
        return y, x.grad, gradients_of(model)

    model, x = build("xla")
    with single_execution():
        results = train(model, x)
    assert_matches(results, train(*build("cpu")))
