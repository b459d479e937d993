"""An exported program, and how a function becomes one."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.trees import tensors_in

KINDS = ("state", "argument", "constant", "random_key")
_MAIN = re.compile(r"^ *func\.func (?:public )?@main(\(.*)\{$", re.MULTILINE)
_TYPE = re.compile(r"!?[a-z][\w.]*<[^ ,()]*>|![\w.]+")
_MLIR_NAMES = {
    torch.bool: "i1",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


@dataclass
class Port:
    """An input or an output of the program's `main`. An output that is named after an input is its new value."""

    kind: str
    name: str
    dtype: torch.dtype
    shape: list[int]

    @staticmethod
    def like(kind: str, name: str, tensor: Tensor) -> "Port":
        """Return a port of this tensor's type."""
        return Port(kind, name, tensor.dtype, list(tensor.shape))

    def mlir_type(self) -> str:
        """Return the type as MLIR spells it."""
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{_MLIR_NAMES.get(self.dtype, self.dtype)}>"

    def check(self, tensor: Tensor) -> None:
        """Raise unless the tensor has this port's type."""
        if (tensor.dtype, list(tensor.shape)) != (self.dtype, self.shape):
            raise ValueError(
                f"the exported program expected {self.name} to be {self.dtype} {self.shape}, "
                f"but got {tensor.dtype} {list(tensor.shape)}"
            )


@dataclass
class Checks:
    """A module with the program's inputs, whose result has a row for each check: whether it fails, and at which value.

    Each error is a message, in which that value replaces `{}`, and whether it is an IndexError.
    """

    text: str
    errors: list[tuple[str, bool]]

    def result(self) -> Port:
        """Return the port of the module's one output."""
        return Port("result", "checks", torch.int32, [len(self.errors), 2])

    def raise_first(self, result: Tensor) -> None:
        """Raise the error of the first check that has failed, if any has."""
        for (message, is_index_error), (failed, value) in zip(self.errors, result.tolist(), strict=True):
            if failed:
                raise (IndexError if is_index_error else RuntimeError)(message.replace("{}", str(value)))


@dataclass
class Program:
    """A StableHLO module with the meaning of its inputs and outputs. `values` holds state and constants, by name."""

    text: str
    inputs: list[Port]
    outputs: list[Port]
    values: dict[str, Tensor]
    checks: Checks | None = None

    def check(self) -> None:
        """Raise unless the ports agree with the module, each other and the values. XLA does not check their types."""
        input_types, output_types = _signature(self.text)
        if self.checks and _signature(self.checks.text) != (input_types, [self.checks.result().mlir_type()]):
            raise ValueError("expected checks that take the module's inputs, and give a row for each of their errors")
        for side, ports, types in (("input", self.inputs, input_types), ("output", self.outputs, output_types)):
            if len(ports) != len(types):
                raise ValueError(f"the module has {len(types)} {side}s, but the manifest lists {len(ports)}")
            for index, (port, expected) in enumerate(zip(ports, types, strict=True)):
                if port.mlir_type() != expected:
                    raise ValueError(
                        f"the module's {side} {index} is {expected}, "
                        f"but the manifest gives {port.name} as {port.mlir_type()}"
                    )
            _check_names(side, ports)
        inputs = {port.name: port for port in self.inputs}
        for port in self.outputs:
            if port.kind != "result" and (port.kind not in ("state", "argument") or inputs.get(port.name) != port):
                raise ValueError(f"expected the output {port.name} to be a result, or to update an input like it")
        for port in self.inputs:
            has_value = port.name in self.values
            if port.kind not in KINDS or (port.kind == "random_key" and port.mlir_type() != "tensor<i64>"):
                raise ValueError(f"the input {port.name}, a {port.mlir_type()}, cannot be of the kind {port.kind}")
            if port.kind != "state" and has_value != (port.kind == "constant"):
                raise ValueError(f"expected {'no' if has_value else 'a'} stored value for {port.name}")
            if has_value:
                port.check(self.values[port.name])


def _signature(text: str) -> tuple[list[str], list[str]]:
    """Return the types of `main`'s arguments and results. `text` is as MLIR prints it, with these on one line."""
    main = _MAIN.search(text)
    if main is None:
        raise ValueError("the module has no function named main")
    line, removed = re.sub(r'"(?:[^"\\]|\\.)*"', "", main[1]), 1
    while removed:  # Attributes, from the innermost out.
        line, removed = re.subn(r"\{[^{}]*\}", "", line)
    arguments, _, results = line.partition("->")
    return _TYPE.findall(arguments), _TYPE.findall(results)


def _check_names(side: str, ports: Sequence[Port]) -> None:
    """Raise unless the names are unique and, except for the state's, numbered as `capture_program` numbers them."""
    seen: set[str] = set()
    counts: collections.Counter[str] = collections.Counter()
    for port in ports:
        if port.name in seen:
            raise ValueError(f"expected each {side} once, but got {port.name} twice")
        seen.add(port.name)
        if port.kind == "result" or (side == "input" and port.kind != "state"):
            series = "constant" if port.kind == "random_key" else port.kind
            expected = f"{port.kind.replace('_', ' ')} {counts[series]}"
            counts[series] += 1
            if port.name != expected:
                raise ValueError(f"expected the {side} {expected}, but got {port.name} in its place")


def capture_program(
    function: Callable[[dict[str, Tensor], list[Tensor]], object],
    state: Mapping[str, Tensor],
    arguments: Sequence[Tensor],
    inline_composites: bool,
) -> Program:
    """Record `function(state, arguments)` on placeholders. It may write to both, or replace entries of `state`."""
    inputs = [Port.like("state", name, tensor) for name, tensor in state.items()]
    inputs += [Port.like("argument", f"argument {index}", tensor) for index, tensor in enumerate(arguments)]
    capture = _XLAC.Capture("the exported function")
    placeholders = [capture.argument(tensor) for tensor in (*state.values(), *arguments)]
    try:
        with capturing(capture):
            writable = [placeholder.clone() for placeholder in placeholders]
            inner_state, inner_arguments = dict(zip(state, writable, strict=False)), writable[len(state) :]
            results = [result.to("xla") for result in tensors_in(function(inner_state, inner_arguments))]
            outputs = [Port.like("result", f"result {index}", result) for index, result in enumerate(results)]
            final = [*inner_state.values(), *inner_arguments]
            for port, before, after in zip(inputs, placeholders, final, strict=True):
                if not _XLAC.same_content(before, after):
                    results.append(after.to(port.dtype).reshape(port.shape))
                    outputs.append(port)
        if not results:
            raise ValueError("the exported function should return or change at least one tensor")
        text, others, checks, errors = capture.export(placeholders, results, inline_composites)
    finally:
        capture.set_open(False)

    values = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
    for index, constant in enumerate(others):
        if constant is None:
            inputs.append(Port("random_key", f"random key {index}", torch.int64, []))
        else:
            inputs.append(Port.like("constant", f"constant {index}", constant))
            values[inputs[-1].name] = constant.cpu()
    return Program(text, inputs, outputs, values, Checks(checks, errors) if errors else None)
