"""A step that fails did not happen: each tensor that existed before the failing op is as eager would have left it."""

# An error is raised some statements after its op.
# ruff: noqa: PT012

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from tests.helpers import assert_same_as_cpu, compiles, run_python
from torch_xla.experimental.scan import scan

pytestmark = pytest.mark.usefixtures("tier")

BAD = {"token": ([1, 10, 2], [0, 1, 2]), "target": ([1, 3, 2], [0, 4, 2])}
GOOD = [1, 3, 2], [0, 1, 2]
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "fused Adam": partial(torch.optim.Adam, fused=True),
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "RMSprop": partial(torch.optim.RMSprop, foreach=False),
}


def on(device, *lists):
    return [torch.tensor(each).to(device) for each in lists]


def bad_lookup():
    table, index = on("xla", [1.0, 2.0], [5])
    return table[index]


def network(device):
    return nn.Sequential(nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)).to(device)


def state_of(model, optimizer):
    states = optimizer.state_dict()["state"].values()
    return model.state_dict(), [{name: x for name, x in each.items() if name != "step"} for each in states]


def step_of(model, optimizer):
    def step(tokens, target):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens), target).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize(
    ("optimizer", "bad", "before", "after"),
    [
        ("AdamW", "token", 0, 0),
        ("AdamW", "target", 2, 0),
        ("AdamW", "token", 2, 3),
        ("fused Adam", "target", 2, 3),
        ("SGD", "target", 0, 3),
        ("SGD", "token", 2, 0),
        ("RMSprop", "target", 2, 3),
    ],
)
def test_a_bad_batch_leaves_the_model_and_the_optimizer_as_in_eager(optimizer, bad, before, after):
    """On an accelerator, the steps after it are queued behind it."""

    def program(device):
        model = network(device)
        trainer = OPTIMIZERS[optimizer](model.parameters())
        step = step_of(model, trainer)
        with pytest.raises(IndexError):
            for batch in [GOOD] * before + [BAD[bad]] + [GOOD] * after:
                step(*on(device, *batch))
                torch_xla.sync()
            torch_xla.sync(wait=True)
        if before == 0 or optimizer == "SGD":  # Otherwise the host has counted the steps.
            step(*on(device, *GOOD))
        return state_of(model, trainer)

    assert_same_as_cpu(program, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_a_bad_batch_under_replay(optimizer, bad):
    def program(device):
        model = network(device)
        trainer = OPTIMIZERS[optimizer](model.parameters())
        step = step_of(model, trainer)
        step = torch_xla.compile(step, replay=True) if device == "xla" else step
        with pytest.raises(IndexError):
            for batch in [GOOD] * 4 + [BAD[bad]] + [GOOD] * 3:
                step(*on(device, *batch))
        if optimizer == "SGD":
            step(*on(device, *GOOD))
        return state_of(model, trainer)

    assert_same_as_cpu(program, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("set_to_none", [True, False])
def test_skipping_a_bad_micro_batch_keeps_the_gradient_of_the_others(position, set_to_none):
    def program(device):
        model = network(device)
        F.cross_entropy(model(*on(device, GOOD[0])), *on(device, GOOD[1])).backward()
        model.zero_grad(set_to_none)
        for i in range(3):
            tokens, target = on(device, *(BAD["target"] if i == position else GOOD))
            with pytest.raises(IndexError) if i == position else contextlib.nullcontext():
                F.cross_entropy(model(tokens), target).backward()
                if i >= position:
                    torch_xla.sync(wait=True)
        return [each.grad for each in model.parameters()]

    assert_same_as_cpu(program)


def test_a_scaler_outlives_a_bad_first_batch():
    def program(device):
        model, scaler = network(device), torch.amp.GradScaler(device)
        trainer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in (BAD["token"], GOOD):
            tokens, target = on(device, *batch)
            with contextlib.suppress(IndexError):
                scaler.scale(F.cross_entropy(model(tokens), target)).backward()
                scaler.step(trainer)
                scaler.update()
                torch_xla.sync(wait=True)
        return model.state_dict()

    assert_same_as_cpu(program)


def dropped(x, index):
    x[index]
    return x * 2


WRAPPERS = {
    "plain": dropped,
    "composite": torch_xla.composite("acme.dropped")(dropped),
    "replay": torch_xla.compile(dropped, replay=True),
    "branch": lambda x, index: torch.cond(x.sum() > 0, dropped, lambda x, _: x * 3, (x, index)),
    "loop": lambda x, index: scan(lambda carry, row: (dropped(carry, row), row * 1), x, index[None])[0],
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_check_is_made_although_its_result_is_dropped(name):
    x, good, bad = on("xla", [1.0, 2.0], [1], [2])
    for _ in range(3):
        assert WRAPPERS[name](x, good).tolist() == [2, 4]
    with pytest.raises(IndexError, match="index 2"):
        WRAPPERS[name](x, bad).cpu()


def test_a_branch_that_is_not_taken_makes_no_check():
    x, bad = on("xla", [-1.0, -2.0], [2])
    assert WRAPPERS["branch"](x, bad).tolist() == [-3, -6]


def test_a_read_of_a_gradient_raises_for_its_loss():
    probabilities, target = on("xla", [1.5, 0.5], [0.0, 1.0])
    F.binary_cross_entropy(probabilities.requires_grad_(), target).backward()
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        probabilities.grad.cpu()
    assert probabilities.grad is None


def test_a_bad_number_raises_at_the_call_after_a_good_one():
    (x,) = on("xla", [4, 6])
    for call, good in ((x.floor_divide, 2), (x.float().exponential_, 1.0)):
        call(good)
        with pytest.raises(RuntimeError):
            call(good * 0)


WRITES = {
    "in place": lambda x: x.mul_(3),
    "out": lambda x: torch.ones(x.shape, out=x),
    "upload": lambda x: x.copy_(torch.ones(x.shape)),
    "copy": lambda x: x.copy_(x.t().clone()),
    "transposed": lambda x: x.t().copy_(x.clone()),
    "flat": lambda x: x.view(-1).add_(1),
    "row": lambda x: x[1].zero_(),
    "column": lambda x: x[::2, 1].add_(1),
    "index": lambda x: x.index_add_(0, torch.tensor([1, 1], device=x.device), x[:2] + 1),
    "index of a view": lambda x: x.view(-1).index_fill_(0, torch.tensor([1], device=x.device), 7),
    "index of a slice": lambda x: x[1:].index_fill_(0, torch.tensor([1], device=x.device), 7),
    "foreach": lambda x: torch._foreach_add_([x], 1),
}


@pytest.mark.parametrize("size", [3, 512])
@pytest.mark.parametrize("launched", [False, True])
def test_each_kind_of_write_holds_before_a_failure_and_not_after_it(launched, size):
    def program(device):
        tensors = [torch.randint(9, (size, size)).float().to(device) for _ in WRITES]
        with pytest.raises(IndexError):
            for index in ([0], [size]):
                tensors[0][on(device, index)[0]]
                if launched:
                    torch_xla.sync()
                for write, x in zip(WRITES.values(), tensors, strict=True):
                    write(x)
            torch_xla.sync(wait=True)
        return tensors

    assert_same_as_cpu(program)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, index: x.index_put_((index,), x[0] + 1),
        lambda x, index: x.index_add_(0, index, x[:2] + 1),
        lambda x, index: x.index_copy_(0, index, x[:2] + 1),
        lambda x, index: x.scatter_(0, index[:, None], 5.0),
        lambda x, index: x.put_(index * 2, x[0] + 1),
        lambda x, index: x[1:].index_fill_(0, index, 5),
    ],
)
def test_an_update_with_one_bad_index_writes_nothing(update):
    x = torch.ones(3, 2).to("xla")
    update(x, *on("xla", [0, 3]))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        x.cpu()
    assert x.tolist() == [[1, 1]] * 3


def test_a_buffer_that_was_never_written_outlives_a_bad_first_row():
    buffer = torch.empty(2, 1, device="xla")
    buffer[0] = bad_lookup()
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    buffer[1] = 3
    assert buffer[1].item() == 3


def test_the_closures_of_a_failed_step_do_not_run():
    bad = bad_lookup()
    torch_xla.sync()
    xm.add_step_closure(print, [bad + 1])
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    torch_xla.sync()


def test_a_small_write_that_is_read_waits_for_the_checks_before_it():
    (count,) = on("xla", 0)
    bad_lookup()
    count += 1
    with pytest.raises(IndexError):
        count.item()
    assert count.item() == 0


def test_a_tensor_that_is_made_after_the_failure_is_right_or_lost():
    (old,) = on("xla", [1.0])
    bad_lookup()
    independent, from_write = torch.ones(1, device="xla").mul_(5), old.add_(1) * 2
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    assert (old.item(), independent.item()) == (1, 5)
    for use in (from_write.cpu, partial(old.add_, from_write), partial(old.copy_, from_write)):
        with pytest.raises(RuntimeError, match="lost"):
            use()
    assert old.item() == 1


@pytest.mark.cpu_platform("a Python kernel, and a fallback inside the graph")
@pytest.mark.filterwarnings("ignore:.*has no lowering")
@pytest.mark.parametrize("culprit", ["kernel", "kernel in a composite", "fallback"])
def test_a_function_that_throws_stops_the_writes_after_it(culprit):
    def kernel(x):
        raise RuntimeError("out of range")

    weight, target = on("xla", [1.0, 2.0], 7)
    call = {
        "kernel": F.silu,
        "kernel in a composite": torch_xla.composite("acme.outer")(F.silu),
        "fallback": lambda x: torch.ops.aten.multi_margin_loss.out(x, target, 1, 1, out=x.new_empty(())),
    }[culprit]
    with torch_xla.register_kernel("composite.silu", kernel), pytest.raises(RuntimeError, match="out of"):
        weight += 1
        weight -= call(weight)
        torch_xla.sync(wait=True)
    assert weight.tolist() == [2, 3]


def test_a_failure_stops_only_the_writes_of_its_own_thread():
    mine, theirs = on("xla", [0.0], [0.0])
    with ThreadPoolExecutor(1) as worker:
        worker.submit(lambda: (bad_lookup(), theirs.add_(1))).result()
        mine += 1
        torch_xla.sync(wait=True)
        worker.submit(theirs.add_, 1).result()
        assert (mine.item(), theirs.item()) == (1, 0)
        with pytest.raises(IndexError):
            worker.submit(torch_xla.sync, wait=True).result()


def test_a_thread_whose_write_was_taken_back_gets_the_error_after_another_has():
    (x,) = on("xla", [0.0])
    with ThreadPoolExecutor(1) as worker:
        lost, _ = worker.submit(lambda: (bad_lookup(), x.add_(1))).result()
        with pytest.raises(IndexError):
            lost.cpu()
        with pytest.raises(IndexError):
            worker.submit(torch_xla.sync, wait=True).result()


def test_a_bad_batch_compiles_nothing_new():
    model = network("xla")
    step = step_of(model, torch.optim.AdamW(model.parameters()))

    def train(*batches):
        for batch in batches:
            with contextlib.suppress(IndexError):
                step(*on("xla", *batch))
                torch_xla.sync()
        torch_xla.sync(wait=True)

    train(*[GOOD] * 4)
    before = compiles()
    train(BAD["token"], *[GOOD] * 4)
    assert compiles() == before


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_smaller_batch_trains_after_one_that_was_too_large(steps_before):
    def program(device):
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(device)
        trainer, x = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.randn(1, 64).to(device)

        def step(size):
            model(x.expand(size, 64) + torch.arange(size, device=device)[:, None]).square().mean().backward()
            trainer.step()
            trainer.zero_grad()

        for _ in range(steps_before):
            step(4)
        with torch.no_grad():
            model[0].bias.add_(1)  # Pending, and before the failure.
        if device == "xla":
            with pytest.raises(torch.OutOfMemoryError):
                step(2**31)
                torch_xla.sync()
        step(4)
        return state_of(model, trainer)

    assert_same_as_cpu(program)


@pytest.mark.slow
def test_accelerate_finds_a_batch_that_fits():
    source = """
        import torch, torch_xla
        from accelerate import find_executable_batch_size
        model = torch.nn.Linear(64, 64).to("xla")
        optimizer = torch.optim.AdamW(model.parameters())

        @find_executable_batch_size(starting_batch_size=5)
        def train(size):
            rows = 2**31 if size > 3 else size
            for _ in range(3):
                optimizer.zero_grad()
                loss = model(torch.arange(rows, device="xla")[:, None].expand(rows, 64).float()).tanh().square().mean()
                loss.backward()
                optimizer.step()
                loss.item()
            return size

        print(train() <= 3, optimizer.state[model.weight]["step"].item(), model.weight.isfinite().all().item())
    """
    assert run_python(source).stdout == "True 3.0 True\n"


def test_the_error_is_the_ops_own_beside_a_view_that_autograd_refuses():
    base = torch.ones(4, device="xla", requires_grad=True) * 2
    chunks = base.chunk(2)
    base.mul_(2)
    with pytest.raises(IndexError):
        base.detach()[torch.tensor([9], device="xla")].cpu()
    assert chunks[0].data.tolist() == [4, 4]
