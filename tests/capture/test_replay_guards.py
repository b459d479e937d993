"""Whatever a replayed step reads is guarded, is an input, or is refused with its name and line."""

import array
import collections
import contextvars
import copy
import dataclasses
import datetime
import functools
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from tests.capture.forms import as_replayed
from tests.helpers import assert_same_as_cpu, run_python
from torch_xla import ReplayWarning, UnreplayableError

pytestmark = pytest.mark.filterwarnings("ignore::torch_xla.ReplayWarning")

CASES = {}


def case(function):
    """It takes the device, and returns a step and a change of something that the step reads."""
    CASES[function.__name__] = function
    return function


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Plain:
    def __init__(self, **values):
        vars(self).update(values)


def attribute_case(name, make, read):
    def build(_):
        owner = make()
        return lambda x: x * read(owner), lambda: setattr(owner, "scale", 3.0)

    CASES[name] = build


def local():
    owner = threading.local()
    owner.scale = 1.0
    return owner


for kind, make in {
    "slots": Slotted,
    "a namespace": lambda: types.SimpleNamespace(scale=1.0),
    "a thread's own": local,
    "a class": lambda: type("Settings", (), {"scale": 1.0}),
    "a module": lambda: types.ModuleType("settings"),
    "a function": lambda: lambda: None,
    "an nn.Module": nn.Identity,
    "a tensor": lambda: torch.ones(()).to("xla"),
    "a parameter": lambda: nn.Parameter(torch.ones(()).to("xla")),
    "an optimizer": lambda: torch.optim.SGD([nn.Parameter(torch.ones(()))]),
}.items():
    attribute_case(f"computed attribute of {kind}", make, lambda owner: getattr(owner, "".join(["sc", "ale"]), 2.0))
for how, read in {
    "vars": lambda owner: sum(vars(owner).values()),
    "attrgetter": operator.attrgetter("scale"),
    "format": lambda owner: float("{0.scale}".format(owner)),  # noqa: UP030, UP032
    "copy": lambda owner: copy.copy(owner).scale,
    "object's lookup": lambda owner: object.__getattribute__(owner, "scale"),
}.items():
    attribute_case(f"attribute through {how}", lambda: Plain(scale=1.0), read)


def container_case(name, make, read, change):
    def build(_):
        held = make()
        return lambda x: x * read(held), lambda: change(held)

    CASES[name] = build


def set_last(held):
    held[-1] = 7


for name, make in {
    "list": lambda: [1, 2],
    "long list": lambda: [1] * 50_000,
    "deque": lambda: collections.deque([1, 2]),
    "bytearray": lambda: bytearray(2),
    "array": lambda: array.array("i", [1, 2]),
    "NumPy array": lambda: np.ones(2),
}.items():
    container_case(name, make, lambda held: float(held[-1]), set_last)
container_case("set", lambda: {0}, lambda held: 1 + (1 in held), lambda held: held.symmetric_difference_update({0, 1}))
container_case("long dict", lambda: dict.fromkeys(range(-1, 50_000), 1), lambda held: held[-1], set_last)
container_case("order", lambda: {1: 0, 2: 0}, lambda held: next(iter(held)), lambda held: held.update({1: held.pop(1)}))
container_case("view", lambda: ((d := {-1: 1}).values(), d), lambda h: sum(h[0]), lambda h: set_last(h[1]))
container_case("context", lambda: contextvars.ContextVar("v", default=1), lambda v: v.get(), lambda v: v.set(3))


@case
def host_tensor_written_through_numpy(_):
    weights = torch.ones(3)
    return lambda x: x * weights.to(x.device), lambda: weights.numpy().fill(2)


@case
def storage_of_a_tensor_in_a_tuple(device):
    held = (torch.ones(3).to(device),)
    return lambda x: x * held[0], lambda: setattr(held[0], "data", torch.zeros(3).to(device))


@case
def environment(_):
    os.environ.pop("REPLAYED_SCALE", None)
    return lambda x: x * float(os.getenv("REPLAYED_SCALE", "1")), lambda: os.environ.update(REPLAYED_SCALE="2")


@case
def cached_singleton(_):
    settings = functools.cache(lambda: Plain(scale=1.0))
    return lambda x: x * settings().scale, lambda: setattr(settings(), "scale", 2.0)


@case
def weak_reference(_):
    reference = weakref.ref(owner := Plain(scale=1.0))
    return lambda x: x * reference().scale, lambda: setattr(owner, "scale", 2.0)


@case
def replaced_code(_):
    def helper(x):
        return x + 1

    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: x - 1).__code__)


@case
def replaced_default(_):
    def helper(x, scale=1.0):
        return x * scale

    return helper, lambda: setattr(helper, "__defaults__", (2.0,))


@case
def replaced_operator(_):
    kind = type("Shift", (), {"__radd__": lambda _, x: x + 1})
    shift = kind()
    return lambda x: x + shift, lambda: setattr(kind, "__radd__", lambda _, x: x + 2)


@case
def replaced_method_of_a_base(_):
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) * 2

    return Derived(), lambda: setattr(Base, "forward", lambda _, x: x + 2)


@case
def replaced_class(_):
    module = nn.ReLU()
    return module, lambda: setattr(module, "__class__", nn.Tanh)


@case
def class_attribute_of_a_temporary(_):
    kind = type("Temporary", (), {"scale": 1.0})
    return lambda x: x * kind().scale, lambda: setattr(kind, "scale", 2.0)


@case
def overridden_lookup(_):
    class Renaming(Plain):
        def __getattribute__(self, name):
            return super().__getattribute__({"width": "size"}.get(name, name))

    owner = Renaming(size=1.0)
    return lambda x: x * owner.width, lambda: setattr(owner, "size", 2.0)


@case
def gradient_hook(device):
    weight = nn.Parameter(torch.randn(3).to(device))
    return lambda x: torch.autograd.grad((weight * x).sum(), weight)[0], lambda: weight.register_hook(torch.neg)


@case
def state_of_a_hook(device):
    weight, owner = nn.Parameter(torch.randn(3).to(device)), Plain(scale=1.0)
    weight.register_hook(lambda grad: grad * owner.scale)
    return lambda x: torch.autograd.grad((weight * x).sum(), weight)[0], lambda: setattr(owner, "scale", 2.0)


@case
def state_of_a_backward_pass(device):
    class Reverse(torch.autograd.Function):
        scale = 1.0
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * -Reverse.scale)

    weight = nn.Parameter(torch.randn(3).to(device))
    return lambda x: torch.autograd.grad(Reverse.apply(weight) @ x, weight)[0], lambda: setattr(Reverse, "scale", 2.0)


@case
def state_of_a_custom_op(device):
    owner = Plain(scale=1.0)
    library = torch.library.Library("replayed", "FRAGMENT")
    library.define(f"scaled_{device}(Tensor x) -> Tensor")
    library.impl(f"scaled_{device}", lambda x: x * owner.scale, "CompositeImplicitAutograd")
    op = getattr(torch.ops.replayed, f"scaled_{device}")
    return lambda x: op(x), lambda: setattr(owner, "scale", 2.0) or library


@case
def state_of_a_compiled_function(device):
    owner = Plain(scale=1.0)
    compiled = torch.compile(lambda x: x * owner.scale, backend="eager")
    compiled(torch.ones(3).to(device))
    return lambda x: compiled(x) + 1, lambda: setattr(owner, "scale", 2.0)


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight) * self.scale


@case
def attribute_of_a_scripted_module(device):
    (layer := Scaled(3, 3)).scale = 1.0
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(nn.Sequential(layer).to(device))
    return lambda x: model(x), lambda: setattr(getattr(model, "0"), "scale", 2.0)


@case
def flag_that_the_step_sets(_):
    owner = Plain(flag=True)

    def step(x):
        owner.flag = True
        return x

    return (lambda x: (step(x), owner)[0] * owner.flag), lambda: setattr(owner, "flag", False)


@pytest.mark.parametrize("verifying", [False, True], ids=["replayed", "verified"])
@pytest.mark.parametrize("name", CASES)
def test_a_change_of_what_the_step_reads_is_seen(name, verifying):
    def program(device):
        (function, change), x = CASES[name](device), torch.randn(3).to(device)
        step = function if device == "cpu" else as_replayed(function)
        before = [step(x) for _ in range(4)]
        change()
        return before, [step(x) for _ in range(3)]

    met.clear_all()
    with torch_xla.verify_replay(verifying):
        assert_same_as_cpu(program)
    assert met.counter_value("VerifiedSteps" if verifying else "ReplayedSteps") >= 3


def test_what_the_step_does_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.model, self.step, self.history = nn.Linear(3, 1).to("xla"), 0, []
            self.optimizer, self.batches = torch.optim.AdamW(self.model.parameters()), iter(range(9))

        def train(self, x):
            if self.model is None:
                time.time()
            (loss := self.model(x).sum()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.last = loss

    trainer = Trainer()
    step = as_replayed(trainer.train)
    met.clear_all()
    with warnings.catch_warnings(action="error", category=ReplayWarning):
        for index in range(9):
            trainer.step = next(trainer.batches)
            step(torch.ones(3))
            trainer.history.append(trainer.last.item())
            trainer.model.seen = index
    assert met.counter_value("RecordedSteps") == 2
    assert len(set(trainer.history)) == 9


def test_an_attribute_of_an_argument_is_guarded():
    step = as_replayed(lambda x: x * getattr(x, "weight", 1))
    tensors = [torch.ones((), device="xla") for _ in range(4)]
    tensors[2].weight, tensors[3].weight = 2, 3
    assert [step(each).item() for each in tensors] == [1, 1, 2, 3]


def test_a_count_whose_value_is_used_is_no_tally():
    owner = Plain(count=0)

    @as_replayed
    def step(x):
        before = owner.count
        owner.count = before + 1
        return x * before

    assert [step(torch.ones(())).item() for _ in range(5)] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("how", ["get_last_lr", "group", "local"])
def test_a_rate_that_is_read_after_the_scheduler_is_never_stale(how):
    weight = nn.Parameter(torch.ones(1, device="xla"))
    optimizer = torch.optim.SGD([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

    @as_replayed
    def step():
        group = optimizer.param_groups[0] if how == "local" else None
        optimizer.step()
        scheduler.step()
        return scheduler.get_last_lr()[0] if how == "get_last_lr" else (group or optimizer.param_groups[0])["lr"]

    assert [step() for _ in range(7)] == [1, 1, 1, 1, 0.5, 0.5, 0.5]


def test_a_number_of_the_step_is_not_taken_for_one_of_adams():
    def program(device):
        weight = nn.Parameter(torch.ones(2).to(device))
        optimizer = torch.optim.Adam([weight], 0.5)

        def train(x):
            weight.grad = x * 0.5 + torch.full_like(x, 2.0)  # The first rate, and the count when it is recorded.
            optimizer.step()
            return weight * 0.5

        step, results = train if device == "cpu" else as_replayed(train), []
        for _ in range(5):
            results.append(step(torch.randn(2).to(device)))
            optimizer.param_groups[0]["lr"] *= 0.9 if len(results) > 1 else 1
        return results

    assert_same_as_cpu(program)


def test_a_global_hook_of_optimizers_runs_at_each_step():
    weight, calls = nn.Parameter(torch.ones(1, device="xla")), []
    optimizer = torch.optim.Adam([weight])
    step = as_replayed(lambda: (weight.sum().backward(), optimizer.step()))
    for _ in range(4):
        step()
    with sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        for _ in range(4):
            step()
    assert len(calls) == 4


def refused(tmp_path):
    (path := tmp_path / "scale").write_text("2")
    generators = random.Random(0), np.random.default_rng(0), torch.Generator()
    count, file, lock = itertools.count(), path.open(), contextvars.copy_context()
    hidden = torch.ones(2, device="xla", requires_grad=True) + 1
    return {
        "Random": ("draws random numbers", lambda x: x * generators[0].random()),
        "default_rng": ("draws random numbers", lambda x: x * float(generators[1].random())),
        "Generator": ("draws random numbers", lambda x: x * torch.rand((), generator=generators[2])),
        "a new generator": ("draws random numbers", lambda x: x * random.Random().random()),
        "clock": (r"calls time.time\b", lambda x: x * time.time()),
        "date": ("calls datetime.now", lambda x: x * datetime.datetime.now().year),
        "path": (r"calls io\.", lambda x: x * float(path.read_text())),
        "file": ("takes from the iterator file", lambda x: x * len(file.read())),
        "count": ("takes from the iterator count", lambda x: x * next(count)),
        "globals": ("calls globals", lambda x: x * len(globals())),
        "opaque": ("uses lock, a Context", lambda x: x * len(lock)),
        "history": ("differentiates through hidden", lambda x: (hidden * x).sum().backward()),
    }


@pytest.mark.parametrize(
    "name",
    "Random,default_rng,Generator,a new generator,clock,date,path,file,count,globals,opaque,history".split(","),  # noqa: SIM905
)
def test_what_cannot_be_guarded_is_refused_with_its_name_and_line(name, tmp_path):
    message, function = refused(tmp_path)[name]
    step, tracer = as_replayed(function), sys.gettrace()
    with pytest.raises(UnreplayableError, match=message) as raised:
        [step(torch.ones(2)) for _ in range(3)]
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in str(raised.value)
    assert sys.gettrace() is tracer


def test_a_failure_in_the_optimizer_leaves_nothing_behind():
    model, tracer = nn.Linear(2, 1).to("xla"), sys.gettrace()
    optimizer = torch.optim.LBFGS(model.parameters())
    with pytest.raises(UnreplayableError, match="passes arguments"):
        as_replayed(lambda x: optimizer.step(lambda: model(x).sum()))(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        as_replayed(lambda x: (model(x).sum().backward(), optimizer.step()))(torch.ones(2))
    assert sys.gettrace() is tracer
    assert model.bias.grad.tolist() == [1]


def test_verification_finds_what_no_guard_covers():
    step, x = as_replayed(lambda x: x * torch.get_num_interop_threads() * sys.getrecursionlimit()), torch.ones(())
    limit = sys.getrecursionlimit()
    step(x)
    sys.setrecursionlimit(limit + 1)
    try:
        with torch_xla.verify_replay(), pytest.raises(RuntimeError, match="now records other ops or numbers"):
            step(x)
    finally:
        sys.setrecursionlimit(limit)


def test_the_variable_turns_verification_on():
    source = """
        import torch, torch_xla, torch_xla.debug.metrics as met
        step = torch_xla.compile(lambda x: x + 1, replay=True)
        print([step(torch.ones(())).item() for _ in range(3)], met.counter_value("VerifiedSteps"))
    """
    assert run_python(source, XLA_VERIFY_REPLAY="1").stdout.strip() == "[2.0, 2.0, 2.0] 2"


def test_a_replaced_function_of_pytorchs_is_seen(monkeypatch):
    step, x = as_replayed(nn.ReLU()), -torch.ones(())
    assert [step(x).item() for _ in range(3)] == [0, 0, 0]
    monkeypatch.setattr(F, "relu", lambda x, inplace: x.abs())
    assert step(x).item() == 1


@pytest.mark.slow
@pytest.mark.parametrize("verifying", [False, True], ids=["replayed", "verified"])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma2", "BertFor", "T5For"])
def test_the_steps_of_transformers_replay(family, verifying):
    import transformers

    task = {"BertFor": "MaskedLM", "T5For": "ConditionalGeneration"}.get(family, "ForCausalLM")
    kind = getattr(transformers, family + task)
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 50}
    more = {"intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8, "decoder_start_token_id": 0}

    def program(device):
        model = kind(kind.config_class(**sizes, **more)).to(device).eval()
        if device == "xla" and family in ("Llama", "Qwen3"):
            torch_xla.mark_composites(model)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 9)

        def train(ids):
            loss = model(ids, attention_mask=ids > 3, labels=ids).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss

        step = train if device == "cpu" else as_replayed(train)
        return [step(torch.randint(4, 50, (2, 6)).to(device)) for _ in range(6)]

    met.clear_all()
    with torch_xla.verify_replay(verifying):
        assert_same_as_cpu(program, rtol=1e-3, atol=1e-3)
    assert met.counter_value("VerifiedSteps" if verifying else "ReplayedSteps") >= 3


@pytest.mark.slow
def test_a_forward_pass_is_replayed_inside_generate():
    import transformers

    def program(device):
        sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, vocab_size=50, eos_token_id=None, initializer_range=0.5)
        model = transformers.LlamaForCausalLM(config).to(device).eval()
        if device == "xla":
            model.forward = as_replayed(model.forward)
        options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
        return [model.generate(torch.randint(1, 50, (2, 8)).to(device), **options) for _ in range(2)]

    met.clear_all()
    assert_same_as_cpu(program)
    assert met.counter_value("ReplayedSteps") >= 18
