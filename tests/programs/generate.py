"""Makes the program of a seed."""

import dataclasses
import math
import random

import torch

from tests.capture.forms import DIFFERENTIABLE, FORMS
from tests.programs import oracle
from tests.programs.draft import FLOATS, INTEGERS, MAX_RANK, Draft, require
from tests.programs.ops import WEIGHTS
from tests.programs.parts import PURE
from tests.programs.program import SYNC, Program, Statement

STEPS = (5, 30)


def first_shape(d):
    match d.pick("small", "small", "small", "layer", "layer", "long", "long", "high rank"):
        case "small":
            shape = [d.pick(1, 2, 3, 4, 5, 8, 16, 17) for _ in range(d.rng.randint(1, 4))]
        case "layer":
            shape = [d.pick(1, 2, 4), d.pick(2, 3, 16), d.pick(8, 32, 33), d.pick(16, 32, 64)][d.pick(0, 0, 1, 2) :]
        case "long":
            length = d.pick(1000, 4097, 20_000, 32_769, 40_000, 40_000, 65_536, 100_000, d.rng.randint(1000, 100_000))
            shape = [length, d.pick(1, 2, 3, 3, 3, 4)]
            shape = d.rng.sample(shape + [1] * d.chance(0.2), 2)
        case "high rank":
            shape = [d.pick(1, 2, 2, 3, 8, 8) for _ in range(d.rng.randint(5, MAX_RANK))]
            while math.prod(shape) > 50_000:
                shape[shape.index(8)] = 2
    if d.chance(0.03):
        shape[d.rng.randrange(len(shape))] = 0
    return shape


def first_value(d):
    dtype = d.pick(*[torch.float32] * 5, *FLOATS, *FLOATS[2:], d.pick(*INTEGERS))
    large = {"scale": 40 if dtype == torch.float16 else d.pick(100, 1e4, 1e10)}
    options = d.pick({}, {}, {}, {"mean": 3}, large) if dtype.is_floating_point else {}
    return d.input(first_shape(d), dtype, **options)


def backward(d, y):
    """Returns the gradients of some inputs."""
    d.do(f"{y}.backward({d.let(d.input_code(y.shape, y.dtype, requires_grad=False))})")
    leaves = [x for x in d.values if x.is_leaf and x.grad is not None]
    return [d.let(f"{x}.grad") for x in d.rng.sample(leaves, min(len(leaves), 3))]


def training_loop(d, x):
    """On an accelerator its runs overlap, and each is donated the results of the one before."""
    other, dim = d.like(x), d.dim(x)
    update = d.pick(f"s + {other}", f"s * {other}.sign() - s.flip({dim})", f"s.roll(1, {dim}).maximum({other})")
    log = d.pick(None, None, "s.clone()", "s.amax()", f"s * {other}.sign()")
    reads = f", lambda s: {log}, lag={d.rng.randint(0, 3)}" if log else ""
    return f"loop(lambda s: {update}, {x}, {d.rng.randint(4, 6)}{reads})"


def failed_step(d):
    """Writes before and after an op that meets bad data, and whose result may be dropped. Returns what is written."""
    targets = [y for y in d.values if y.numel() and y.ndim and y.is_floating_point() and 0 not in y.stride()]
    require(targets)
    targets = d.rng.sample(targets, min(3, len(targets)))

    def indices(*values):
        return f"torch.tensor({list(values)}, device=device)"

    def write(y, value="2"):
        part = d.pick("", "", "[0]", "[..., -1]", "[::2]", ".transpose(0, -1)")
        update = d.pick(f"add_({value})", f"fill_({value})", "neg_()", "zero_()", f"copy_({y}.data{part} * {value})")
        indexed = f"index_fill_({d.dim(y)}, {indices(0)}, 3)"
        return f"lambda: {y}.data{d.pick(f'{part}.{update}', f'{part}.{update}', f'.{indexed}')}"

    y = d.pick(*targets)
    row, size = f"{y}.data.flatten().float()", y.numel()
    error, bad = d.pick(
        ("IndexError", f"{row}[{indices(0, size)}]"),
        ("IndexError", f"F.embedding({indices(-1)}, {row}[:, None])"),
        ("IndexError", f"F.cross_entropy({row}[None], {indices(size)})"),
        ("IndexError", f"{y}.data.index_fill_(0, {indices(y.shape[0])}, 1)"),
        ("RuntimeError", f"{row}.gather(0, {indices(size)})"),
        ("RuntimeError", f"{indices(1, 2)} // {indices(1, 0)}"),
        ("RuntimeError", f"F.binary_cross_entropy({indices(2)}.float(), {indices(1)}.float())"),
    )

    def writes():
        return [d.pick(*[write(d.pick(*targets))] * 3, None) for _ in range(d.rng.randint(0, 4))]

    using = write(d.pick(*targets), f"({bad}).sum().float()")
    # Autograd does not see these writes, so one that happens would reach a gradient only if an op saves that tensor.
    before = [] if d.differentiable else writes()
    steps = [*before, using if bad in using and d.chance(0.5) else f"lambda: {bad}", *writes()]
    d.do(f"fails(device, {error}, {', '.join(map(str, steps))})")
    return targets


def with_recorded_part(d, program):
    """Some steps that write nothing become a recorded function. The inputs among them come before it."""
    statements, form = list(program.statements), d.pick(*(DIFFERENTIABLE if d.differentiable else FORMS))
    first = last = d.rng.randrange(1, len(statements))
    inputs, part = [], []
    for each in statements[first : first + d.rng.randint(1, 12)]:
        if each.target and each.code.startswith("data("):
            inputs.append(each)
        elif each.target and each.operands and PURE.match(each.code):
            part.append(dataclasses.replace(each, form=form))
        else:
            break
        last += 1
    statements[first:last] = inputs + part
    changed = dataclasses.replace(program, statements=tuple(statements))
    return changed if oracle.runs_in_eager(changed) else program


def generate(seed):
    rng = random.Random(seed)
    d = Draft(rng, differentiable=rng.random() < 0.3, special=rng.random() < 0.2)
    # Each program leaves out some kinds of step, so that the others combine more often (swarm testing).
    weights = [weight if d.chance(0.6) else weight / 100 for weight in WEIGHTS.values()]
    chain, length = [first_value(d)], rng.randint(*STEPS)
    sync_at = rng.randrange(1, length) if d.chance(0.2) else None
    loop_at = rng.randrange(1, length) if d.chance(0.2) else None
    fail_at, survivors = rng.randrange(1, length) if d.chance(0.3) else None, []
    while len(chain) <= length:
        x = chain[-1] if d.chance(0.8 if chain[-1].numel() > 1 else 0.3) else d.pick(*chain)
        if y := d.attempt(rng.choices(list(WEIGHTS), weights)[0], x):
            chain.append(y)
            if len(chain) - 1 == sync_at:
                d.statements.append(Statement(None, SYNC))
            if len(chain) - 1 == fail_at and (written := d.attempt(failed_step)):
                survivors = [*written, *chain]
            if len(chain) - 1 == loop_at and (looped := d.attempt(training_loop, y)):
                chain.append(looped)

    # Unused values are results, or they would be dead code. Few others are, so that XLA can fuse their ops.
    used = {name for statement in d.statements for name in statement.operands}
    results = [y for y in chain[1:] if y is chain[-1] or y.name not in used or d.chance(0.08)]
    results += survivors
    if outputs := [y for y in chain if y.grad_fn]:
        results += d.attempt(backward, outputs[-1]) or []
    program = Program(tuple(d.statements), tuple(dict.fromkeys(y.name for y in results)), kernels=d.chance(0.5))
    return with_recorded_part(d, program) if d.chance(0.5) else program
