"""The interpreter agrees with compiled programs: to rounding on values, and exactly on draws, errors and reports."""

import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import EXACT, assert_same_as_cpu, times, to_cpu

pytestmark = pytest.mark.cpu_platform("the interpreter")


def in_both_tiers(program):
    results = []
    for name in ("never", "always"):
        with torch_xla.compile_policy(name):
            torch.manual_seed(0)
            results.append(program())
    return results


def data(*shape, dtype=torch.float32):
    return torch.rand(shape).to(dtype).to("xla")


DRAWS = {
    "rand": lambda n: torch.rand(n, 3, device="xla"),
    "rand in bfloat16": lambda n: torch.rand(n, device="xla", dtype=torch.bfloat16),
    "uniform": lambda n: torch.empty(3, n, device="xla").T.uniform_(-0.3, 1.7),
    "randn": lambda n: torch.randn(n, device="xla"),
    "complex randn": lambda n: torch.randn(n, device="xla", dtype=torch.complex64),
    "normal": lambda n: torch.normal(data(n, 1), data(2)),
    "exponential": lambda n: torch.empty(n, device="xla", dtype=torch.float64).exponential_(2),
    "randint": lambda n: torch.randint(-5, 2**40, (n,), device="xla"),
    "randperm": lambda n: torch.randperm(n, device="xla"),
    "bernoulli": lambda n: torch.bernoulli(data(n)),
    "dropout": lambda n: F.dropout(data(2, n).T, 0.3),
    "dropout in bfloat16": lambda n: F.dropout(data(n, dtype=torch.bfloat16), 0.1),
    "dropout in float64": lambda n: F.dropout(data(n, dtype=torch.float64), 0.6),
    "multinomial": lambda n: torch.multinomial(data(2, 9), min(n, 50), replacement=True),
    "poisson": lambda n: torch.poisson(data(min(n, 50)) * 9),
}


@pytest.mark.parametrize("name", DRAWS)
def test_both_tiers_draw_the_same_bits(name):
    torch.testing.assert_close(*to_cpu(in_both_tiers(lambda: [DRAWS[name](n) for n in (1, 1500, 70_001)])), **EXACT)


def test_draws_of_many_shapes_share_one_program(policy):
    policy("never")
    met.clear_all()
    for rows in range(1, 20):
        torch.empty(rows, 7, device="xla", dtype=torch.float64).cauchy_().cpu()
    assert (times("SingleOpCompileTime"), times("CompileTime")) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kernels", [True, False])
def test_attention_drops_the_same_weights(dtype, kernels):
    def program():
        query, key, value = (data(2, heads, 9, 8, dtype=dtype).requires_grad_() for heads in (4, 2, 2))
        mask = data(1, 4, 9, 9, dtype=dtype).requires_grad_()
        output = F.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.4, enable_gqa=True)
        return output, torch.autograd.grad(output, (query, key, value, mask), data(*output.shape, dtype=dtype))

    with torch_xla.builtin_kernels(kernels):
        torch.testing.assert_close(*to_cpu(in_both_tiers(program)))


def indices(*values):
    return torch.tensor(values).to("xla")


BAD_DATA = {
    "index": lambda: data(4, 2)[indices(1, 9)],
    "index in place": lambda: data(4, 2).index_put_((indices(-5),), data(2)),
    "embedding": lambda: F.embedding(indices(-1), data(4, 2)),
    "gather": lambda: data(4).gather(0, indices(4)),
    "target": lambda: F.cross_entropy(data(2, 3), indices(0, 3)),
    "target of a kernel": lambda: F.cross_entropy(data(2, 4096), indices(-2, 0)),
    "bags": lambda: F.embedding_bag(indices(0, 1, 2), data(4, 2), indices(0, 2, 1)),
    "division": lambda: indices(1, 2) % indices(1, 0),
    "probability": lambda: torch.bernoulli(data(2000) + 0.5),
    "likelihood": lambda: F.binary_cross_entropy(data(3) + 1, data(3)),
    "fallback": lambda: torch.linalg.eig(data(2, 2) / 0)[0].real,
    "inside a composite": lambda: torch_xla.composite("acme.pick")(lambda x, i: (x[i], x + 1))(data(2), indices(2))[1],
}


@pytest.mark.parametrize("name", BAD_DATA)
@pytest.mark.filterwarnings("ignore::torch_xla.FallbackWarning")
def test_both_tiers_raise_the_same_error_and_lose_the_same_tensors(name):
    def outcome(action):
        try:
            action()
        except Exception as error:
            return type(error), str(error)
        return None

    def program():
        before = data(3).exp()
        bad = BAD_DATA[name]()
        tensors = before, bad, bad.sum() + before, before * 2
        return [outcome(torch_xla.sync), outcome(torch.xla.synchronize), *(outcome(each.cpu) for each in tensors)]

    interpreted, compiled = in_both_tiers(program)
    assert interpreted == compiled
    assert any(compiled)


def test_both_tiers_report_the_same_composites_and_kernels():
    norm = torch_xla.composite("acme.block")(lambda x: F.layer_norm(x, (256,)).relu())

    def program():
        model = nn.TransformerEncoderLayer(256, 4, 64, activation="gelu").to("xla")
        met.clear_all()
        with torch_xla.composite_report() as report, torch_xla.register_kernel("composite.gelu", F.gelu):
            loss = F.cross_entropy(norm(model(data(20, 2, 256)))[:, 0], indices(*range(20)))
            loss.backward()
            torch.optim.Adam(model.parameters()).step()
        return report, {name: met.counter_value(name) for name in met.counter_names() if "::" in name}

    interpreted, compiled = in_both_tiers(program)
    assert interpreted == compiled
    assert {use.kernel for use in compiled[0]} == {True, False}


def test_a_users_kernel_sees_eagers_memory_order_after_one_of_ours():
    def program():
        strides = []
        with torch_xla.register_kernel("composite.gelu", lambda x, **_: strides.append(x.stride()) or x):
            F.gelu(F.conv2d(data(2, 16, 8, 8), data(16, 16, 3, 3))).cpu()
        return strides

    assert in_both_tiers(program) == [[(576, 36, 6, 1)]] * 2


def test_ctrl_c_inside_a_python_kernel_loses_nothing(policy, request):
    policy("never")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    calls = []

    def kernel(x, **_):
        calls.append(1)
        signal.raise_signal(signal.SIGINT)
        return x + 1

    with torch_xla.register_kernel("composite.gelu", kernel):
        y = F.gelu(torch.ones(2).to("xla")) * 3
        with pytest.raises(KeyboardInterrupt):
            torch_xla.sync()
    assert (y.tolist(), calls) == ([6, 6], [1])


VIEWS = {
    "permute": lambda y: y.permute(0, 2, 3, 1),
    "flatten pixels": lambda y: y.flatten(2),
    "flatten all": lambda y: y.flatten(1),
    "groups": lambda y: y.view(2, 4, 4, 6, 6)[:, 1:, ::2, 2],
    "across rows": lambda y: y.view(-1)[5:500:7],
    "diagonal": lambda y: y.diagonal(1, 2, 3),
    "bits": lambda y: y[1].view(torch.int32) >> 31,
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_of_a_value_in_another_memory_order(name, policy):
    def program(device):
        x, weight = (torch.randint(-3, 4, shape).float().to(device) for shape in [(2, 16, 8, 8), (16, 16, 3, 3)])
        read, written = VIEWS[name](F.conv2d(x, weight) + 0.5) + 1, F.conv2d(x, weight)
        VIEWS[name](written).mul_(2)
        return read, written

    policy("never")
    assert_same_as_cpu(program, **EXACT)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("then", ["never", "always"])
def test_a_value_keeps_its_memory_order_between_graphs(name, then, policy):
    def program(device):
        x, weight = (torch.randint(-3, 4, shape).float().to(device) for shape in [(2, 16, 8, 8), (16, 16, 3, 3)])
        with torch_xla.compile_policy("never"):
            y = F.conv2d(x, weight) + 0.5
        view = VIEWS[name](y)
        read = [each.to("cpu", copy=True) for each in (view, y[1, 2, 3])]
        return read, y[y > 9], y[:, y[0, :, 0, 0] > 0].stride(), view + 1, y.mul_(2)

    policy(then)
    assert_same_as_cpu(program, **EXACT)


@pytest.mark.parametrize("groups", [2, 40])
def test_kernels_that_call_onednn_from_several_threads(groups, policy):
    def program(device):
        layer = nn.Conv2d(40, 40, 7, padding=3, groups=groups).to(device)
        for _ in range(3):
            layer(torch.randn(8, 40, 32, 32).to(device)).square().mean().backward()
            torch_xla.sync()
        return layer.weight.grad, layer.bias.grad

    policy("never")
    assert_same_as_cpu(program)


def test_backward_runs_on_the_callers_thread():
    """Another thread would start a second OpenMP pool, and then neither pool's threads spin between ops."""
    threads = []
    x = data(3).requires_grad_()
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.exp().sum().backward()
    assert threads == [threading.current_thread()]


def test_no_tensor_that_is_still_in_use_is_overwritten(policy):
    def program(device):
        source = torch.arange(6.0)
        x = source.to(device, copy=True)
        kept, row = x.clone(), x[:3].clone()
        same = [(x * 2).view(2, 3).clone(), (x * 2).clone()]
        torch_xla.sync()
        source.add_(100)
        for _ in range(2):
            x.mul_(x).add_(x.flip(0))
            row.neg_()
            same[0][1] = -1
            torch_xla.sync()
        return x, kept, row, same

    policy("never")
    assert_same_as_cpu(program, **EXACT)


def test_state_passes_between_the_tiers():
    def program(device):
        model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for forward, backward in [
            ("never", "always"),
            ("always", "never"),
            ("never", "never"),
            ("always", "always"),
        ] * 2:
            with torch_xla.compile_policy(forward):
                loss = model(torch.randn(8, 16).to(device)).square().mean()
            with torch_xla.compile_policy(backward):
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model.state_dict()

    assert_same_as_cpu(program)


def test_a_number_keeps_the_default_dtype_of_its_recording(policy):
    policy("never")
    torch.set_default_dtype(torch.float64)
    try:
        third = indices(1) / 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert third.item() == 1 / 3
