"""Bad input raises, and nothing aborts, hangs or takes other tensors with it."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import run_python
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

pytestmark = pytest.mark.usefixtures("tier")

MISTAKES = {
    "broadcast": lambda x: x + x[:, 1:],
    "matrix sizes": lambda x: x @ x[1:],
    "batched sizes": lambda x: x[None] @ x[None, 1:],
    "matrix dtypes": lambda x: x @ x.double(),
    "linear sizes": lambda x: F.linear(x, x[:, 1:]),
    "linear dtypes": lambda x: F.linear(x[None], x.bfloat16()),
    "einsum": lambda x: torch.einsum("ij,jk->il", x, x),
    "cat": lambda x: torch.cat([x, x[:, 1:]]),
    "dim": lambda x: x.sum(2),
    "view": lambda x: x.t().view(-1),
    "cast in place": lambda x: x.long().add_(0.5),
    "grow in place": lambda x: x[0].add_(x),
    "overlap": lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
    "integer softmax": lambda x: x.long().softmax(0),
    "integer gelu": lambda x: F.gelu(x.long()),
    "float bits": lambda x: x & x,
    "float index": lambda x: F.embedding(x, x),
    "targets": lambda x: F.cross_entropy(x, x[0, 1:].long()),
    "norm shape": lambda x: F.layer_norm(x, (2,)),
    "norm dtypes": lambda x: F.layer_norm(x, x.shape[1:], x[0].double()),
    "channels": lambda x: F.conv1d(x[None], x[None, 1:]),
    "convolution dtypes": lambda x: F.conv1d(x[None], x[None].double()),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None, :, 1:], x[None]),
}


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes_raise_at_the_call_as_in_eager(mistake, size):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as eager:
        MISTAKES[mistake](torch.ones(size, size))
    x = torch.ones(size, size).to("xla") * 2
    with pytest.raises(eager.type):
        MISTAKES[mistake](x)
    assert torch.equal(x.cpu(), torch.full((size, size), 2.0))


@pytest.mark.parametrize(
    "mix", [torch.add, torch.mm, F.linear, torch.Tensor.add_, lambda a, b: torch.cat([a, b]), lambda a, b: a[None] @ b]
)
def test_mixed_devices_raise_at_the_call(mix):
    host, device = torch.ones(2, 2), torch.ones(2, 2).to("xla")
    for pair in ((host, device), (device, host)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(*pair)
    assert torch.equal(device.cpu(), host)


def test_a_number_that_overflows_raises_after_one_that_fits():
    assert torch.full((2,), 200, dtype=torch.uint8, device="xla").tolist() == [200, 200]
    with pytest.raises(RuntimeError, match="overflow"):
        torch.full((2,), 300, dtype=torch.uint8, device="xla")


def test_a_device_that_does_not_exist_is_an_error():
    with pytest.raises(RuntimeError, match="no device xla:3"):
        torch.ones(1).to("xla:3")


def test_a_failed_check_loses_only_what_it_reached():
    table = torch.arange(3.0).to("xla")
    bad, good = table[torch.tensor([5]).to("xla")] + 1, table * 2
    torch_xla.sync()
    downstream = bad * 2
    with pytest.raises(IndexError, match=r"aten::index: index 5"):
        good.cpu()
    torch_xla.sync()
    assert good.tolist() == [0, 2, 4]
    for lost in (bad, downstream):
        with pytest.raises(RuntimeError, match=r"lost.*index 5"):
            lost.cpu()
    assert bad.copy_(table[:1]).item() == 0
    assert downstream.zero_().item() == 0


def test_integer_division_by_zero_raises():
    with pytest.raises(RuntimeError, match=r"aten::floor_divide.*[Zz]ero"):
        (torch.ones(2, dtype=torch.int64).to("xla") // torch.tensor([1, 0]).to("xla")).cpu()


def test_a_failed_compile_leaves_the_other_tensors_usable():
    x = torch.ones(2).to("xla")
    x += 1
    broken = stablehlo_custom_call([x], "no_such_target", [[2]], [torch.float32], api_version=4)
    for attempt in (torch_xla.sync, broken.cpu):
        with pytest.raises(RuntimeError, match="no_such_target"):
            attempt()
    x += 1
    torch_xla.sync()
    assert x.tolist() == [3, 3]


def test_a_graph_that_cannot_fit_is_refused_before_anything_is_donated():
    x = torch.ones(2).to("xla")
    x += 1
    huge = x[0] * torch.ones(1 << 20, 1 << 20, device="xla")
    with pytest.raises(torch.OutOfMemoryError, match="MiB"):
        torch_xla.sync()
    assert x.tolist() == [2, 2]
    assert huge.numel() == 1 << 40


def test_running_out_of_memory_in_a_run_raises():
    printed = run_python("""
        import resource, torch, torch_xla
        kept = torch.ones(2).to("xla") + 1
        kept.cpu()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30), resource.RLIM_INFINITY))
        big = torch.ones(1 << 29, device="xla") * kept[0]
        for _ in range(2):
            try:
                torch_xla.sync(wait=True)
                big.sum().item()
            except RuntimeError as error:
                print("memory" in str(error).lower())
        print(kept.tolist())
    """).stdout
    assert printed.splitlines() == ["True", "True", "[2.0, 2.0]"]


SLOW_KERNEL = """
    import os, signal, time, torch, torch_xla
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    def slow(x):
        {action}
        time.sleep(1)
        return x
    torch_xla.register_kernel("composite.silu", slow)
    y = torch.nn.functional.silu(torch.ones(512, 512).to("xla").exp().log()).mean()
"""


@pytest.mark.cpu_platform("a Python kernel")
def test_ctrl_c_during_a_run_loses_nothing():
    source = (
        SLOW_KERNEL.format(action="os.kill(os.getpid(), signal.SIGINT)")
        + """
    try:
        torch_xla.sync(wait=True)
        time.sleep(5)
    except KeyboardInterrupt:
        print("interrupted", round(y.item(), 3))
    """
    )
    assert run_python(source).stdout == "interrupted 1.0\n"


def test_exiting_with_work_in_flight_is_clean():
    result = run_python(SLOW_KERNEL.format(action="pass") + "    torch_xla.sync()")
    assert not result.stderr


def test_exiting_waits_for_the_autograd_thread():
    # That thread frees the pass's Python objects after backward() has returned, and may still be at it on exit.
    result = run_python("""
        import torch
        x = torch.ones(4, device="xla", requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            (x * x).sum().backward()
    """)
    assert not result.stderr


def test_a_forked_child_raises_where_it_would_hang():
    printed = run_python("""
        import os, torch
        x = torch.ones(2).to("xla") + 1
        if os.fork() == 0:
            for use in (x.cpu, x.neg, lambda: torch.ones(1).to("xla")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            del x
            os._exit(0)
        os.wait()
        print(x.tolist())
    """).stdout
    assert printed.split("\n") == ["True", "True", "True", "[2.0, 2.0]", ""]


@pytest.mark.parametrize(
    "variable", ["XLA_HLO_DEBUG", "XLA_STRICT", "XLA_VERIFY_KERNELS", "XLA_COMPOSITE_OP", "PJRT_DEVICE"]
)
def test_a_bad_variable_is_an_error_that_names_it(variable):
    environment = {"PJRT_DEVICE": "CPU", "PJRT_LIBRARY_PATH": "", variable: "perhaps"}
    result = run_python("import torch; torch.ones(1).to('xla')", check=False, **environment)
    assert result.returncode == 1
    assert variable in result.stderr.splitlines()[-1]
    assert "perhaps" in result.stderr.splitlines()[-1].lower()


def test_another_torch_is_an_import_error():
    source = "import torch; torch.__version__ = '2.99.0+cpu'; import torch_xla"
    result = run_python(source, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert "ImportError: torch_xla was built against torch" in result.stderr
    assert "torch 2.99.0 is installed" in result.stderr
