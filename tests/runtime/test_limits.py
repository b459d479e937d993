"""The limits of the process give exceptions, never aborts, and costs grow with what a program uses."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.backends
from tests.helpers import assert_same_as_cpu, compiles, run_python


@pytest.mark.slow
def test_cached_programs_do_not_use_up_the_memory_maps():
    # The filler stands for hundreds of large programs, and leaves room for some dozens of these.
    result = run_python("""
        import mmap, torch, warnings
        warnings.simplefilter("ignore")
        def run(size):
            return (torch.ones(size).to("xla") + 1).exp().cpu()
        def fill(left):
            free = int(open("/proc/sys/vm/max_map_count").read()) - len(open("/proc/self/maps").readlines())
            return [mmap.mmap(-1, 4096) for _ in range(free - left)]
        run(1)
        filler = fill(150)
        for size in range(2, 70):
            run(size)
        kept = torch.ones(3).to("xla").sin().cos().tan()
        for _ in range(2):
            filler += fill(15)
            try:
                run(100 + len(filler))
            except torch.OutOfMemoryError as error:
                print(error)
        filler.clear()
        kept.cpu()
    """)
    assert "vm.max_map_count" in result.stdout


ABSURD = {
    "randn": lambda: torch.randn(2**60, device="xla"),
    "empty": lambda: torch.empty(2**31, 2**31, dtype=torch.bool, device="xla"),
    "arange": lambda: torch.arange(2**59, device="xla"),
    "repeat": lambda: torch.ones(4, device="xla").repeat(2**58),
    "broadcast": lambda: torch.ones(2**29, 1, device="xla") + torch.ones(2**29, device="xla"),
    "expand": lambda: torch.ones(1, device="xla").expand(2**62).sum(),
    "pad": lambda: F.pad(torch.ones(1, 1, 4, device="xla"), (0, 2**58), mode="replicate"),
    "resize": lambda: torch.ones(4, device="xla").resize_(2**59),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_size_raises_at_the_call(name):
    with pytest.raises(RuntimeError, match=r"out of memory|overflow"):
        ABSURD[name]()


@pytest.mark.slow
@pytest.mark.parametrize("started", [False, True])
def test_a_tight_address_space_raises_and_loses_nothing(started):
    result = run_python(
        """
        import psutil, resource, sys, torch
        x = torch.ones(4)
        if sys.argv[1] == "True":
            x = x.to("xla")
        for mebibytes in (8, 32, 128, 512, 1024):
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (mebibytes << 20), -1))
            try:
                (x.to("xla") + torch.rand(2**27, 1, device="xla")).sort(0).values.cpu()
            except RuntimeError:
                print("refused")
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(x.to("xla").exp().log().sum().round().item())
        """,
        started,
    )
    assert result.stdout.split() == ["refused"] * 5 + ["4.0"]


@pytest.mark.slow
def test_compiles_of_thousands_of_tensors_finish():
    run_python("""
        import resource, torch, torch_xla
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # A quadratic compile would take ten times that.
        parameters = [torch.nn.Parameter(torch.zeros(4).to("xla")) for _ in range(2000)]
        for parameter in parameters:
            parameter.grad = torch.ones(4).to("xla")
        torch.optim.AdamW(parameters, lr=0.5).step()
        torch_xla.sync()
        torch.testing.assert_close(torch.stack(parameters).cpu(), torch.full((2000, 4), -0.5))
    """)


def test_many_parts_are_joined_in_order():
    def program(device):
        parts = [torch.randn(2, 1 + index % 3).to(device) for index in range(150)]
        return torch.cat(parts, 1), torch.stack(parts[::3] * 3, 1)

    assert_same_as_cpu(program)


@pytest.mark.slow
def test_reading_a_few_elements_copies_no_more_and_empty_cache_frees_memory():
    result = run_python("""
        import psutil, resource, torch, torch_xla
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        x = torch.ones(2**13, 2**13, device="xla")  # 256 MiB
        y = x.t() + 1
        torch_xla.sync(wait=True)
        before = peak()
        assert (x[5, 7].item(), x[:, 3].tolist()[0], y[5, 7].item(), y[2].tolist()[0]) == (1, 1, 2, 2)
        print(peak() - before)
        before = psutil.Process().memory_info().rss
        del x, y
        torch.xla.empty_cache()
        print((before - psutil.Process().memory_info().rss) >> 20)
    """)
    copied, freed = map(int, result.stdout.split())
    assert copied < 32
    assert freed > 480


def with_an_unrelated_kernel():
    torch_xla.register_kernel("acme.unrelated", lambda x: x).remove()
    return torch_xla.register_kernel("acme.unrelated", lambda x: x)


SETTINGS_WITHOUT_EFFECT = {
    "the same precision": lambda: torch_xla.backends.set_mat_mul_precision(torch_xla.backends.get_mat_mul_precision()),
    "the same composites": lambda: torch_xla.set_composites(torch_xla.get_composites()),
    "a change taken back": lambda: torch_xla.builtin_kernels(False).remove(),
    "a kernel for another op": with_an_unrelated_kernel,
}


@pytest.mark.parametrize("backend", [None, "openxla"])
@pytest.mark.parametrize("name", SETTINGS_WITHOUT_EFFECT)
def test_a_setting_compiles_nothing_that_it_does_not_affect(name, backend):
    def function(x):
        return torch.logaddexp(x @ x, x).trace()

    function = torch.compile(function, backend=backend) if backend else function
    x = torch.ones(4, 4).to("xla")
    function(x).cpu()
    before, undo = compiles(), SETTINGS_WITHOUT_EFFECT[name]()
    try:
        function(x).cpu()
    finally:
        if undo is not None:
            undo.remove()
    assert compiles() == before


@pytest.mark.cpu_platform("its built-in kernels")
def test_a_graph_keeps_a_program_for_each_setting_that_affects_it():
    x, counts = torch.ones(64, 65).to("xla"), [compiles()]
    for enabled in (True, False, True, False):
        with torch_xla.builtin_kernels(enabled):
            (x @ x.T).cpu()
        counts.append(compiles())
    assert [count - counts[0] for count in counts] == [0, 1, 2, 2, 2]
