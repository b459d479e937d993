"""`torch_xla.compile(step, replay=True)` gives lazy mode's results without running the step's Python code."""

import copy
import dataclasses
import random
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from tests.helpers import compiles, to_cpu
from torch_xla import ReplayWarning, UnreplayableError

pytestmark = pytest.mark.filterwarnings("error::torch_xla.ReplayWarning")


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 3)).to("xla")


def batches(count=8, size=5):
    return [(torch.randn(size, 6).to("xla"), torch.randint(3, (size,)).to("xla")) for _ in range(count)]


def replay(step):
    return torch_xla.compile(step, replay=True)


def assert_same_as_lazy(program, replays):
    """`program(wrap)` wraps its step, and returns tensors. At least this many of its calls must be replays."""
    results = []
    for wrap in (torch_xla.compile, replay):
        torch.manual_seed(0)
        met.clear_all()
        results.append(to_cpu([program(wrap), torch.rand(2, device="xla")]))
    torch.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)
    assert (met.counter_value("ReplayedSteps") or 0) >= replays


def state_of(model, optimizer):
    return model.state_dict(), [each.grad for each in model.parameters()], optimizer.state_dict()["state"]


def two_groups(parameters):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first], "weight_decay": 0.0}, {"params": rest, "lr": 0.02}], lr=0.01)


OPTIMIZERS = {
    "AdamW": two_groups,
    "Adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.01, amsgrad=True),
    "fused AdamW": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "RAdam": lambda p: torch.optim.RAdam(p, 0.01),  # Its rule changes at the sixth step.
}


@pytest.mark.parametrize("inside", [True, False], ids=["scheduler inside", "scheduler outside"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_with_a_scheduler_dropout_and_clipping(name, inside):
    def program(wrap):
        model = network()
        model[0].bias = None  # Batch norm leaves it a gradient of rounding errors, which Adam would scale up.
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if inside:
                scheduler.step()
            return {"loss": loss, "norm": norm}

        results = []
        for batch in batches():
            results.append(step(*batch))
            if not inside:
                scheduler.step()
        return results, state_of(model, optimizer), torch.tensor(scheduler.get_last_lr())

    assert_same_as_lazy(program, replays=5)


def training(model, optimizer):
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def test_replays_run_no_python_code_and_compile_nothing(tier):
    model, calls = network(), []
    model.register_forward_hook(lambda *_: calls.append("forward"))
    step = replay(training(model, torch.optim.AdamW(model.parameters())))
    with pytest.warns(ReplayWarning, match=r"changes len\(calls\) only when it records"):
        before = [step(*batch) and compiles() for batch in batches(2)][-1]
    losses = [step(*batch) for batch in batches()]
    assert calls == ["forward"] * 2
    assert compiles() == before
    assert len({loss.item() for loss in losses}) == len(losses)


@pytest.mark.parametrize("how", ["argument", "counter", "loop"])
def test_gradient_accumulation(how):
    def program(wrap):
        model, position = network(), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y, update):
            nonlocal position
            for part in zip(x.chunk(2), y.chunk(2), strict=True) if how == "loop" else [(x, y)]:
                F.cross_entropy(model(part[0]), part[1]).backward()
            position = (position + 1) % 3
            if update if how == "argument" else how == "loop" or position == 0:
                optimizer.step()
                optimizer.zero_grad()

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReplayWarning)
            for index, batch in enumerate(batches(14, size=6)):
                step(*batch, how == "argument" and index % 3 == 2)
        return state_of(model, optimizer), torch.tensor(position)

    assert_same_as_lazy(program, replays=7)


@dataclasses.dataclass
class Options:
    scale: float = 1.0


CHANGES = {
    r"args\[0\] was a tensor float32\[5, 6\], and is now a tensor float32\[4, 6\]": lambda s: s.update(size=4),
    r"model.1.training was True, and is now False": lambda s: s["model"].eval(),
    r"requires_grad was True, and is now False": lambda s: s["model"][4].bias.requires_grad_(False),
    r"model.3.p was 0.25, and is now 0.5": lambda s: setattr(s["model"][3], "p", 0.5),
    r"options.scale was 1.0, and is now 3.0": lambda s: setattr(s["options"], "scale", 3.0),
    r"autocast has changed": lambda s: s.update(autocast=True),
    r"the content of weights": lambda s: s["weights"].mul_(2),
    r"len\(model._forward_hooks\)": lambda s: s["model"].register_forward_hook(lambda _, __, y: y * 2),
    r"optimizer.param_groups was a list": lambda s: s["optimizer"].load_state_dict(s["saved"]),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_failed_guard_records_anew_and_says_why(reason):
    def program(wrap):
        model, options, weights = network(), Options(), torch.tensor([1.0, 2.0, 3.0])
        model[0].bias = None
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        setting = {"model": model, "options": options, "weights": weights, "optimizer": optimizer}

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            loss = (F.cross_entropy(model(x), y) * weights.to("xla")).sum() * options.scale
            loss.backward()
            optimizer.step()
            return loss

        def run(count):
            with torch.autocast("xla", enabled=setting.get("autocast", False), cache_enabled=False):
                return [step(*batch) for batch in batches(count, setting.get("size", 5))]

        losses = run(3)
        setting["saved"] = copy.deepcopy(optimizer.state_dict())
        losses += run(1)
        CHANGES[reason](setting)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            losses += run(5)
        assert wrap is not replay or re.search(f"records anew, because .*{reason}", str(caught[0].message))
        return losses, state_of(model, optimizer)

    assert_same_as_lazy(program, replays=4)


def test_state_that_the_step_rebinds_or_writes_in_place():
    class Trainer:
        def __init__(self):
            self.cell, self.hidden = nn.GRUCell(6, 4).to("xla"), torch.zeros(5, 4, device="xla")
            self.average = copy.deepcopy(self.cell).requires_grad_(False)
            self.seen = torch.zeros(2, 3, dtype=torch.int64, device="xla")

        def step(self, x, y):
            hidden = checkpoint(lambda x: F.dropout(self.cell(x, self.hidden)), x, use_reentrant=False)
            hidden.square().sum().backward()
            for weight, average in zip(self.cell.parameters(), self.average.parameters(), strict=True):
                weight.data = weight.data - 0.1 * weight.grad
                average.lerp_(weight.detach(), 0.1)
                weight.grad.zero_()
            self.seen[1].index_add_(0, y, torch.ones_like(y))
            self.hidden = hidden.detach()
            return self.seen[1], hidden.t()

    def program(wrap):
        trainer = Trainer()
        trainer.average.weight_ih.data.copy_(trainer.cell.weight_ih.data)  # Two storages with one content.
        step = wrap(trainer.step)
        results = [step(*batch) for batch in batches()]
        return results, trainer.hidden, trainer.cell.state_dict(), trainer.average.state_dict()

    assert_same_as_lazy(program, replays=5)


def test_arguments_on_the_host_in_views_and_in_records():
    @dataclasses.dataclass
    class Batch:
        rows: torch.Tensor
        extra: dict

    def program(wrap):
        data = torch.randn(16, 3).to("xla")

        @wrap
        def step(batch, *, factor):
            batch.rows.mul_(factor)
            return Batch(batch.rows + batch.extra["host"].to("xla"), {"label": "done"})

        results = [step(Batch(data[i : i + 2], {"host": torch.randn(3)}), factor=2) for i in range(0, 16, 2)]
        assert [each.extra for each in results] == [{"label": "done"}] * 8
        return [each.rows for each in results], data

    assert_same_as_lazy(program, replays=6)


def test_arguments_that_come_to_share_a_storage():
    step = replay(lambda a, b: a.add_(1) + b)
    for _ in range(3):
        assert step(torch.ones(1, device="xla"), torch.ones(1, device="xla")).item() == 3
    with pytest.warns(ReplayWarning, match="share them"):
        assert step(*[torch.ones(1, device="xla")] * 2).item() == 4


def test_earlier_results_and_gradients_are_not_overwritten():
    weight = nn.Parameter(torch.ones(2, device="xla"))

    @replay
    def step(x):
        weight.grad = None
        (weight * x).sum().backward()
        return x * 2

    kept = [(step(torch.full((2,), float(i), device="xla")), weight.grad) for i in range(5)]
    assert [(doubled[0].item(), grad[0].item()) for doubled, grad in kept] == [(2 * i, i) for i in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
def test_a_transformer_that_reads_its_mask(padded):
    import transformers

    def program(wrap):
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, use_cache=False)
        model = transformers.GPT2LMHeadModel(config).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(batch):
            loss = model(**batch, labels=batch["input_ids"]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        masks = [{"attention_mask": (torch.arange(8) < 9 - i).expand(2, 8).long()} if padded else {} for i in range(6)]
        ids = torch.randint(32, (2, 8))
        return [step(transformers.BatchEncoding({"input_ids": ids, **mask}).to("xla")) for mask in masks]

    assert_same_as_lazy(program, replays=4)


def offenders():
    log, items, generator = [], iter(range(100)), torch.Generator("xla")
    return {
        "item": ("reads a tensor's value", lambda x: x * x.sum().item()),
        "branch": ("reads a tensor's value", lambda x: x if x.sum() > 0 else -x),
        "nonzero": ("reads a tensor's value", lambda x: x.nonzero()),
        "torch": ("draws random numbers", lambda x: x + torch.randn(2).to("xla")),
        "random": ("draws random numbers", lambda x: x + random.random()),
        "numpy": ("draws random numbers", lambda x: x + np.random.rand()),
        "generator": ("generator of its own", lambda x: x + torch.rand(2, generator=generator, device="xla")),
        "iterator": ("takes from the iterator items", lambda x: x + next(items)),
        "append": (r"changes len\(log\) at each call", lambda x: log.append(x + 1)),
        "closure": ("adds a step closure", lambda x: xm.add_step_closure(id, (x,))),
        "object": ("its result is a object", lambda x: object()),
    }


@pytest.mark.parametrize("name", offenders())
def test_what_cannot_be_replayed_is_an_error_that_names_the_line(name):
    message, function = offenders()[name]
    step, x = replay(function), torch.ones(2, device="xla")
    with pytest.raises(UnreplayableError, match=message) as raised:
        [step(x) for _ in range(3)]
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in str(raised.value)
    assert (x + 1).tolist() == [2, 2]


def test_a_counter_that_the_step_uses_is_never_stale():
    count = 0

    @replay
    def step(x):
        nonlocal count
        count += 1
        return x * count

    x = torch.ones((), device="xla")
    assert [step(x).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    with pytest.raises(UnreplayableError, match="changes count to a new value at each call"):
        [step(x) for _ in range(64)]


def test_an_error_keeps_what_the_step_did_before_it():
    total = torch.zeros(2, device="xla")

    @replay
    def step(x):
        total.add_(x)
        raise KeyError("the step's own")

    with pytest.raises(KeyError, match="the step's own"):
        step(torch.ones(2, device="xla"))
    assert total.tolist() == [1, 1]


def test_a_replay_checks_its_indices():
    table = torch.arange(3.0).to("xla")
    step = replay(lambda index: table[index])
    assert [step(torch.tensor([i])).item() for i in range(3)] == [0, 1, 2]
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        step(torch.tensor([3])).item()


def test_replay_needs_a_function():
    with pytest.raises(TypeError, match="expected a function"), torch_xla.compile(replay=True):
        pass
