"""Each way to record a function of tensors, as a wrapper that leaves the function's meaning as it is."""

import torch

import torch_xla
from torch_xla.experimental.scan import scan


def as_composite(function):
    return torch_xla.composite("tests.function")(lambda *tensors: function(*tensors))


def as_scan(function):
    """One iteration, with a carry that nothing uses."""

    def call(*tensors):
        _, ys = scan(lambda carry, _: (carry, function(*carry)), tensors, torch.zeros(1, device="xla"))
        return tuple(each[0] for each in ys)

    return call


def as_cond(function):
    def call(*tensors):
        def other(*tensors):
            return tuple(map(torch.zeros_like, function(*tensors)))

        return torch.cond(torch.ones((), device="xla") > 0, function, other, tensors)

    return call


def as_while_loop(function):
    """One iteration, whose body closes over the tensors."""

    def call(*tensors):
        with torch.no_grad():
            start = tuple(map(torch.zeros_like, function(*tensors)))
        count = torch.zeros((), dtype=torch.int64, device="xla")
        return torch.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, function(*tensors)), (count, start))[1]

    return call


def as_compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="openxla")


def as_replayed(function):
    return torch_xla.compile(function, replay=True)


DIFFERENTIABLE = {
    "composite": as_composite,
    "scan": as_scan,
    "cond": as_cond,
    "while_loop": as_while_loop,
    "torch.compile": as_compiled,
}
FORMS = DIFFERENTIABLE | {"replay": as_replayed}
