"""What a script written for CUDA uses of PyTorch works with only the device's name changed."""

import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import assert_same_as_cpu, results_and_gradients, run_python, to_cpu
from torch_xla._src.patches import accelerator
from torch_xla.utils import dlpack


@pytest.fixture
def chosen(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "in place"])
def test_torch_compile_trains_with_its_default_backend(mode, chosen):
    def program(device):
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)).to(device)
        if device == "xla":
            torch.compiler.reset()
            model = (model.compile() or model) if mode == "in place" else torch.compile(model, mode=mode)
        losses = [model(torch.randn(rows, 4).to(device)).square().mean() for rows in (3, 5, 7)]
        return losses, torch.autograd.grad(sum(losses), list(model.parameters()))

    met.clear_all()
    assert_same_as_cpu(program)
    assert not met.counter_value("DynamoGraphsRunOpByOp")


@pytest.mark.slow
def test_only_graphs_without_xla_tensors_reach_inductor(monkeypatch):
    graphs = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: graphs.append(1) or module)
    assert torch.compile(lambda: torch.ones(2, device="xla") + 1)().tolist() == [2, 2]
    assert graphs == []
    assert torch.compile(lambda x: x + 1)(torch.ones(2)).tolist() == [2, 2]
    assert graphs == [1]


def test_torch_accelerator_names_the_device_only_once_a_platform_is_chosen(monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    assert torch.accelerator.current_accelerator() != torch.device("xla")
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    api = torch.accelerator
    assert (api.current_accelerator(True).type, api.device_count(), api.current_device_index()) == ("xla", 1, 0)
    api.set_device_index("xla:0")
    api.set_stream(api.current_stream())
    with api.device_index(0):
        x = torch.ones(1000).to(api.current_accelerator()) + 1
    api.synchronize()
    assert api.current_stream().query()
    assert api.max_memory_allocated() >= api.memory_allocated() >= x.nbytes
    assert 0 < api.get_memory_info()[0] <= api.get_memory_info()[1]
    with pytest.raises(IndexError, match="below 1"):
        api.set_device_index(1)


@pytest.mark.parametrize("value", ["0", "false", "off"])
def test_a_hidden_device_is_not_the_accelerator(chosen, monkeypatch, value):
    monkeypatch.setenv("USE_TORCH_XLA", value)
    assert torch.accelerator.current_accelerator() != torch.device("xla")


def test_tensor_type_is_pytorchs_own_until_the_device_is_used():
    source = """
        import torch
        assert torch.Tensor.type is torch._C.TensorBase.type
        name = torch.ones(1, device="xla").long().type()
        assert torch.ones(2).type(name).dtype == torch.int64
    """
    run_python(source)


def test_each_function_behind_torch_accelerator_is_answered_or_concerns_no_device(chosen):
    of_pytorchs_allocator = {"_accelerator_getAllocatorSettings", "_accelerator_setAllocatorSettings"}
    names = {name for name in dir(torch._C) if name.startswith("_accelerator_") and "_hooks_" not in name}
    assert names - of_pytorchs_allocator <= accelerator._ANSWERS.keys()
    assert accelerator._ANSWERS["_accelerator_getDefaultGenerator"](0).get_state().equal(torch.xla.get_rng_state())
    if hasattr(torch.accelerator, "random"):
        assert torch.accelerator.random.get_rng_state().equal(torch.xla.get_rng_state())


def test_a_loader_pins_its_batches(chosen):
    loader = torch.utils.data.DataLoader(torch.arange(4.0), 2, pin_memory=True)
    assert [(x.is_pinned(), x.xla(non_blocking=True).tolist()) for x in loader] == [(True, [0, 1]), (True, [2, 3])]
    assert not torch.ones(1).is_pinned()


@pytest.mark.cpu_platform("a Python kernel")
def test_events_time_the_work_between_them():
    start, end = (torch.xla.Event(enable_timing=True) for _ in range(2))
    calls = []
    with torch_xla.register_kernel("composite.silu", lambda x: calls.append(time.sleep(0.05)) or x):
        before = F.silu(torch.ones(2).to("xla"))
        start.record()
        assert len(calls) == 1  # What came before has run, and is not counted.
        _between = F.silu(before)
        end.record(torch.xla.current_stream())
    torch.xla.Stream().wait_stream(torch.xla.current_stream())
    end.synchronize()
    assert start.elapsed_time(end) >= 50
    assert end.query()


def test_a_query_does_not_wait():
    released, event = threading.Event(), torch.xla.Event()
    x = torch.ones(256, 256).to("xla")
    with (
        torch_xla.register_kernel("composite.silu", lambda x: x * released.wait(30)),
        torch.xla.stream(torch.xla.Stream()),
    ):
        y = F.silu(x @ x @ x) * 2  # XLA would run a smaller graph on this thread.
        event.record()
        assert not event.query()
        released.set()
        event.synchronize()
    assert event.query()
    assert y[0, 0].item() == 2 * 256 * 256


def test_the_peak_memory_can_be_reset():
    torch.ones(2**20).to("xla").sum().item()
    torch.xla.synchronize()
    torch.xla.reset_peak_memory_stats()
    at_reset = torch.xla.max_memory_allocated()
    assert at_reset == torch.xla.memory_allocated() == torch.xla.memory_stats()["allocated_bytes.all.peak"]
    torch.ones(2**10).to("xla")
    assert torch.xla.max_memory_reserved() == at_reset + 2**12


def test_the_amp_of_the_device_module():
    layer, scaler = nn.Linear(2, 2).xla(), torch.xla.amp.GradScaler(init_scale=4.0)
    with torch.xla.amp.autocast(dtype=torch.float16):
        y = layer(torch.ones(1, 2).xla())
    scaler.scale(y.float().sum()).backward()
    assert (y.dtype, layer.bias.grad.tolist()) == (torch.float16, [4, 4])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_types_name_converts_and_moves(dtype):
    converted = torch.ones(2, dtype=torch.float64).type(torch.zeros(1, dtype=dtype).xla().type())
    assert (converted.device.type, converted.dtype, converted.tolist()) == ("xla", dtype, [1, 1])
    assert converted.type("torch.FloatTensor").is_cpu


@pytest.mark.parametrize("options", [{}, {"devices": [torch.device("xla", 0)]}, {"enabled": False}, {"devices": []}])
def test_fork_rng_restores_the_generator(options):
    with torch.random.fork_rng(**options):
        inside = torch.rand(4, device="xla")
    assert inside.equal(torch.rand(4, device="xla")) == all(options.values())


def test_dlpack_copies_both_ways():
    x = (torch.arange(6.0).to("xla") + 1).view(2, 3).t()
    assert np.from_dlpack(x).tolist() == torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)).tolist() == x.tolist()
    for back in (torch.from_dlpack(np.arange(3), device="xla"), dlpack.from_dlpack(dlpack.to_dlpack(x[:, 0] - 1))):
        assert (back.device.type, back.tolist()) == ("xla", [0, 1, 2])
    with pytest.raises(BufferError, match="copy=False"):
        x.__dlpack__(copy=False)


def echo(inbox, outbox):
    got = inbox.get()
    outbox.put((got["view"].device.type, type(got["weight"]).__name__, (got["view"] * got["weight"]).tolist()))


@pytest.mark.slow
def test_a_tensor_goes_to_another_process():
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    (child := context.Process(target=echo, args=(inbox, outbox))).start()
    inbox.put({"view": (torch.arange(4.0).xla() + 1)[1::2], "weight": nn.Parameter(torch.full((2,), 3.0).xla())})
    assert outbox.get(timeout=120) == ("xla", "Parameter", [6, 12])
    child.join()


@pytest.mark.quotes
def test_a_custom_op_needs_no_fake_kernel(tier):
    @torch.library.custom_op(f"scripts::twice_{tier}", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op(f"scripts::positive_{tier}", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.cpu().numpy()[x.cpu().numpy() > 0]).to(x.device)

    twice.register_autograd(lambda _, grad: grad * 2)
    x = torch.ones(2).xla().requires_grad_()
    assert torch.autograd.grad(twice(twice(x)).sum(), x)[0].tolist() == [4, 4]
    with warnings.catch_warnings(action="ignore"):
        assert [positive(torch.tensor(each).xla()).tolist() for each in ([1, -1], [2, 3])] == [[1], [2, 3]]


def test_a_built_in_function_can_be_a_composite():
    x = torch.zeros(2, 2).xla()
    assert torch_xla.composite("acme.cosine")(torch.cos)(x).sum().item() == 4
    softmax = torch_xla.composite("acme.softmax")(torch.softmax)
    assert [softmax(x[:1], dim).tolist() for dim in (0, 1)] == [[[1, 1]], [[0.5, 0.5]]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("how", ["plain", "compiled", "autocast"])
def test_flex_attention_forward_and_backward(how):
    def by_flex(query, key, value, slopes):
        mask = flex.create_block_mask(lambda _, __, row, column: row >= column, None, None, 8, 8, "xla")
        attend = torch.compile(flex.flex_attention) if how == "compiled" else flex.flex_attention
        with torch.autocast("xla", enabled=how == "autocast"):
            return attend(query, key, value, lambda s, _, h, i, j: s + slopes[h] * (j - i), mask).float()

    def plainly(query, key, value, slopes):
        distances = torch.arange(8) - torch.arange(8)[:, None]
        bias = (slopes[:, None, None] * distances).masked_fill(distances > 0, -torch.inf)
        return F.scaled_dot_product_attention(query, key, value, bias)

    inputs = [*torch.randn(3, 1, 2, 8, 16), torch.rand(2)]
    actual, expected = (results_and_gradients(f, inputs, on, True) for f, on in ((by_flex, "xla"), (plainly, "cpu")))
    tolerance = 5e-2 if how == "autocast" else 1e-4
    torch.testing.assert_close(to_cpu(actual), to_cpu(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_embedding_trains(kind, optimizer):
    def program(device):
        table = kind(9, 4, sparse=True).to(device)
        trainer = optimizer(table.parameters(), lr=0.1)
        for _ in range(3):
            trainer.zero_grad()
            table(torch.randint(9, (2, 2)).to(device)).sin().sum().backward()
            trainer.step()
        return table.weight

    assert_same_as_cpu(program)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_adam_updates_the_rows_that_were_looked_up_even_without_a_gradient(kind, set_to_none):
    def program(device):
        table = kind(6, 2, sparse=True, padding_idx=5).to(device)
        trainer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for batches in ([([0, 1, 2, 3], 1)], [([0, 5], 0)], [([1], 1), ([1], -1), ([2], 0)], [([4], 0)]):
            trainer.zero_grad(set_to_none)
            for rows, weight in batches:
                (table(torch.tensor([rows]).to(device)).sum() * weight).backward()
            trainer.step()
        return table.weight, trainer.state[table.weight]["exp_avg"]

    assert_same_as_cpu(program)


def test_a_sparse_tensor_gets_one_sentence():
    with pytest.raises(NotImplementedError, match=r"^aten::\w+: the xla device has no sparse[^\n]*CPU$"):
        torch.ones(2).to_sparse().to("xla")


def test_an_ignored_variable_gets_a_warning():
    run = run_python("import torch; print(torch.ones(1).to('xla').dtype)", XLA_USE_BF16="1", XLA_IR_DEBUG="0")
    assert run.stderr.count("has no effect") == 1
    assert "XLA_USE_BF16 has no effect on the xla device; use torch.autocast" in run.stderr
