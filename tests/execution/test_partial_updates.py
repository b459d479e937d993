"""Work on a small part of a large tensor costs that part."""

import pytest
import torch

import torch_xla
from tests.helpers import EXACT, assert_same_as_cpu, compiles, run_python

STEPS = [
    "table[i] += row",
    "table[i] = table[i + 1]",
    "table[i] = row * i; seen += table[i, 0].item()",
    "table[i] = row * i; seen += table[i - 2 : i + 2].sum()",
    "seen += table[index].sum(); table[i] = row * i",
    "old = table[i].clone(); table[i] = row * i; seen += old.sum()",
    "seen += table[i + 1].sum(); table[i] = row * i; table[i, 0].item()",
    "table[:, i] += 1",
    "table[i : i + 8 : 2] = row",
    "table[4:12:2] += row",
    "table.view(8, -1, 1024)[:, i] += row",
    "table[index] += row",
    "table.index_add_(0, index, row.expand(2, -1))",
    "table.view(-1).index_fill_(0, index, i)",
    "table[i] = row[index].sum()",
]
NOT_FOR_XLA = ["table[:-8][index] = row"]


def take_steps(step, table, count):
    device = table.device
    names = {"table": table, "row": torch.ones(1024).to(table), "seen": torch.zeros((), device=device)}
    for i in range(2, 2 + count):
        exec(step, names, names.update(i=i, index=torch.tensor([0, i]).to(device)))
        torch_xla.sync()
    return table, names["seen"]


@pytest.mark.parametrize("step", STEPS + NOT_FOR_XLA)
def test_the_values_are_eagers(tier, step):
    assert_same_as_cpu(lambda device: take_steps(step, torch.randint(9, (256, 1024)).float().to(device), 4), **EXACT)


def peak_growth(*works):
    """For each statement, by how many MiB it raises the peak memory of a process."""
    source = """
        import sys, torch, torch_xla
        from tests.execution.test_partial_updates import take_steps

        def peak():
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) >> 10

        table = torch.ones(2**16, 1024).to("xla")
        with torch_xla.compile_policy("always"):  # Starting XLA takes memory of its own.
            table.add_(1).sum().item()
        for work in sys.argv[1:]:
            torch.xla.empty_cache()
            open("/proc/self/clear_refs", "w").write("5")
            before = peak()
            exec(work)
            torch_xla.sync(wait=True)
            print(peak() - before)
    """
    return dict(zip(works, map(int, run_python(source, *works).stdout.split()), strict=True))


@pytest.mark.slow
def test_no_step_copies_the_table(tier):
    steps = STEPS + NOT_FOR_XLA * (tier == "never")
    growth = peak_growth(*(f"take_steps({step!r}, table, 4)" for step in steps))
    assert {work: size for work, size in growth.items() if size >= 128} == {}


@pytest.mark.cpu_platform("the interpreter")
@pytest.mark.parametrize(("step", "dtype"), [(STEPS[0], torch.bfloat16), (NOT_FOR_XLA[0], torch.float32)])
def test_a_step_that_xla_would_slow_down_stays_interpreted(policy, step, dtype):
    policy("auto")
    step += "; " + "; ".join(["seen = seen.sin().exp()"] * 100)  # Alone, these are compiled after about 1,600 runs.
    before = compiles()
    take_steps(
        step.replace("[i]", "[i % 8]").replace("index", "index % 8"), torch.ones(4096, 1024).to("xla", dtype), 1800
    )
    assert compiles() == before


def test_a_chain_of_views_takes_little_memory():
    loops = (
        "rest = rest[1:]",
        "rest = rest.t()",
        "rest = rest.view(-1, 1024)",
        "rest = rest.split([1, len(rest) - 1])[1]",
    )
    growth = peak_growth(*(f"rest = table\nfor _ in range(4000): {loop}" for loop in loops))
    assert max(growth.values()) < 32


def test_a_write_at_the_end_of_a_chain_of_views_has_eagers_gradient():
    def program(device):
        x = torch.randn(12, 6).to(device).requires_grad_()
        y = x[1:].exp() * 2
        part = y[1:][::2].t()[1:].unsqueeze(0)[:, :, 1:]
        part.mul_(x[0, :4])
        y += 1
        (part.square().sum() + y.sum()).backward()
        return part, x.grad

    assert_same_as_cpu(program)
