"""A program is lines of Python, so that what runs and what is printed are the same text."""

import dataclasses
import functools
import inspect
import itertools
import re

import torch
import torch.nn.functional as F

import torch_xla
from tests.programs.parts import recorded

SYNC = "torch_xla.sync()"
NAME = re.compile(r"\bv\d+\b")


def data(shape, dtype, seed, scale=1, mean=0, special=False, below=None):
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        low, high = (0, 2) if dtype == torch.bool else (0, below) if below else (-9, 10)
        return torch.randint(low, high, shape, generator=generator).to(dtype)
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) + mean) * scale
    if special and values.numel():
        for value in (0, torch.inf, -torch.inf, torch.nan):
            values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = value
    return values.to(dtype)


def loop(update, start, steps, log=None, lag=0):
    """Update a state in place, with a sync after each step. What `log` gives is read `lag` steps late."""
    state, logged = start.detach().clone(), []
    for step in range(steps):
        state.copy_(update(state).detach())
        logged += [log(state)] if log else []
        if state.is_xla:
            torch_xla.sync()
        if log and step >= lag:
            logged[step - lag] = logged[step - lag].cpu()
    return torch.stack([state, *(each.to(state.device).expand_as(state) for each in logged)])


def fails(device, error, *steps):
    """Take the steps, of which one meets bad data, and catch its error. A step of None is a sync."""
    try:
        for step in steps:
            if step:
                step()
            elif device == "xla":
                torch_xla.sync()
        if device == "xla":
            torch_xla.sync(wait=True)
    except error:
        return
    raise ValueError(f"expected {error.__name__}")


cached_data = functools.lru_cache(64)(data)


def namespace():
    """The globals of a program."""

    def copied_data(*args, **kwargs):
        return cached_data(*args, **kwargs).clone()

    helpers = {"data": copied_data, "loop": loop, "fails": fails, "recorded": recorded}
    return {"torch": torch, "F": F, "torch_xla": torch_xla, **helpers}


@dataclasses.dataclass(frozen=True)
class Statement:
    target: str | None  # None for a write, a backward pass or a sync.
    code: str
    stand_in: str | None = None  # Code for an input with the target's shape and dtype.
    form: str | None = None  # Neighbours that have one are a part, which is recorded in that form.

    def __str__(self):
        return f"{self.target} = {self.code}" if self.target else self.code

    @property
    def operands(self):
        return list(dict.fromkeys(NAME.findall(self.code)))


def lines_of_part(statements):
    targets = [each.target for each in statements]
    operands = list(dict.fromkeys(name for each in statements for name in each.operands if name not in targets))
    return [
        f"def part({', '.join(operands)}):",
        *(f"    {each}" for each in statements),
        f"    return [{', '.join(targets)}]",
        f"[{', '.join(targets)}] = recorded(device, {statements[0].form!r}, part, {', '.join(operands)})",
    ]


@dataclasses.dataclass(frozen=True)
class Program:
    statements: tuple[Statement, ...]
    results: tuple[str, ...]
    kernels: bool

    def source(self):
        """Defines `program(device)`. Only values that are still needed outlive a sync, so that XLA fuses the rest."""
        lines, alive = [], []
        for i, statement in enumerate(self.statements):
            if statement.code == SYNC:
                needed = {*self.results, *(name for later in self.statements[i:] for name in later.operands)}
                if dead := [name for name in alive if name not in needed]:
                    lines.append(f"del {', '.join(dead)}")
                alive = [name for name in alive if name in needed]
            if statement.form is None:
                lines.append(str(statement))
            elif i == 0 or self.statements[i - 1].form != statement.form:
                lines += lines_of_part(list(itertools.takewhile(lambda each: each.form, self.statements[i:])))
            alive += [statement.target] if statement.target else []
        lines.append(f"return [result.detach() for result in [{', '.join(self.results)}]]")
        return "def program(device):\n" + "".join(f"    {line}\n" for line in lines)

    def run(self, device):
        scope = namespace() | ({"torch_xla": Eager} if device == "cpu" else {})
        exec(self.source(), scope)
        if device == "cpu":
            return scope["program"](device)
        with torch_xla.builtin_kernels(self.kernels):
            results = scope["program"](device)
            torch_xla.sync()
            return [result.cpu() for result in results]

    def script(self, comment):
        """A standalone script that reproduces the program's comparison with eager."""
        return f"""\
# {comment}
import torch
import torch.nn.functional as F
import torch_xla


{inspect.getsource(data)}

{inspect.getsource(loop)}

{inspect.getsource(fails)}

{inspect.getsource(recorded)}

{self.source()}

torch_xla.builtin_kernels({self.kernels})
expected, actual = program("cpu"), program("xla")
torch_xla.sync()
torch.testing.assert_close([result.cpu() for result in actual], expected, rtol=0, atol=0, equal_nan=True)
"""


class Eager:
    """A stub of `torch_xla` for a run on the CPU, which must not touch the device."""

    @staticmethod
    def sync():
        pass
