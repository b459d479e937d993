"""Export to StableHLO: a model, or a whole training step."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from torch_xla import _XLAC
from torch_xla._src.export import files, from_graph, from_step
from torch_xla._src.export.program import Port, Program
from torch_xla._src.trees import tensors_in

PathLike = str | os.PathLike[str]


@dataclass
class StableHLOExportOptions:
    """How to export and save. `inline_all_constant` and `export_node_metadata` are PyTorch/XLA's, and have no effect.

    The ops of each namespace in `custom_ops_allowed_in_graph` become custom calls, such as `@acme.op.default`. Their
    arguments that are not tensors become frontend attributes.
    """

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    export_weights: bool = True
    inline_composites: bool = False
    inline_all_constant: bool = True
    export_node_metadata: bool = False
    custom_ops_allowed_in_graph: set[str] = field(default_factory=set)


class StableHLOGraphModule:
    """An exported program with its weights. Calling it runs it on the xla device, and updates its state."""

    def __init__(self, program: Program, options: StableHLOExportOptions | None = None) -> None:
        self._program = program
        self._options = options or StableHLOExportOptions()
        self._compiled: dict[str, _XLAC.ForeignProgram] = {}  # By the module's text.

    def __call__(self, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
        """Return the results, flattened, on the device of the first argument: one tensor, or a tuple."""
        program, given = self._program, tensors_in((args, kwargs))
        ports = [port.name for port in program.inputs if port.kind == "argument"]
        if len(given) != len(ports):
            raise TypeError(f"the exported program expected {len(ports)} tensors, but got {len(given)}")
        arguments = dict(zip(ports, given, strict=True))
        operands = [self._operand(port, arguments) for port in program.inputs]
        if program.checks:
            program.checks.raise_first(*self._run(program.checks.text, [program.checks.result()], operands))

        results = []
        for port, output in zip(program.outputs, self._run(program.text, program.outputs, operands), strict=True):
            if port.kind == "state":
                program.values[port.name] = output
            elif port.kind == "argument":
                arguments[port.name].detach().copy_(output)
            else:
                results.append(output.to(given[0].device if given else "cpu"))
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, module: str, outputs: list[Port], operands: list[Tensor]) -> list[Tensor]:
        if module not in self._compiled:
            like = [torch.empty(port.shape, dtype=port.dtype, device="meta") for port in outputs]
            self._compiled[module] = _XLAC.ForeignProgram(module, like)
        return self._compiled[module](operands)

    def _operand(self, port: Port, arguments: Mapping[str, Tensor]) -> Tensor:
        values = self._program.values
        if port.kind == "random_key":
            return torch.tensor(_XLAC.next_random_key(), device="xla")
        tensor = (arguments if port.kind == "argument" else values).get(port.name)
        if tensor is None:
            raise ValueError(f"the export has no value for {port.name}; give it one with load_state_dict")
        port.check(tensor)
        tensor = tensor.detach().to("xla")
        if port.kind != "argument":
            values[port.name] = tensor
        return tensor

    def state_dict(self) -> dict[str, Tensor]:
        """Return copies of the parameters, buffers and optimizer state, on the CPU."""
        values = self._program.values
        return {name: values[name].to("cpu", copy=True) for name in self._state_names() if name in values}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace the export's tensors with those of the same names in `state`. Others are ignored."""
        self._program.values |= {name: state[name].detach().clone() for name in self._state_names() if name in state}

    def _state_names(self) -> list[str]:
        return [port.name for port in self._program.inputs if port.kind == "state"]

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        """Return the module as MLIR text."""
        if method_name not in (None, "forward"):
            raise ValueError(f"an export has only the method 'forward', but got {method_name!r}")
        return self._program.text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """Return the module as a versioned portable artifact."""
        return _XLAC.portable_bytecode(self.get_stablehlo_text(method_name))

    def save(self, directory_path: PathLike, options: StableHLOExportOptions | None = None) -> None:
        """Write the program and its current state into a folder."""
        options = options or self._options
        weights = options.save_weights and options.export_weights
        files.save(self._program, Path(directory_path), text=options.include_human_readable_text, weights=weights)

    @staticmethod
    def load(directory_path: PathLike) -> "StableHLOGraphModule":
        """Read what `save` wrote. It runs no code from the folder."""
        return StableHLOGraphModule(files.load(Path(directory_path)))


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Convert the result of `torch.export.export`, for the shapes of its example inputs."""
    if not isinstance(exported_model, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, but got a {type(exported_model).__name__}")
    if exported_model.range_constraints:
        warnings.warn("the export fixes each dynamic dimension at its size in the example inputs", stacklevel=2)
    options = options or StableHLOExportOptions()
    args, kwargs = exported_model.example_inputs or ((), {})
    example = (options.override_tracing_arguments or args, dict(options.override_tracing_kwargs or kwargs))
    program = from_graph.capture_exported(
        exported_model, example, options.inline_composites, options.custom_ops_allowed_in_graph
    )
    return StableHLOGraphModule(program, options)


def export_training_step(
    step: Callable[..., object],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    args: tuple[object, ...],
    options: StableHLOExportOptions | None = None,
) -> StableHLOGraphModule:
    """Export `step(*args)`, which runs the model forward and backward and steps the optimizer.

    The optimizer must have taken a step already, if it has state. Its settings, such as the learning rate, become
    constants. Neither it nor the model is changed: the export has its own copy of their state.
    """
    inline = options is not None and options.inline_composites
    return StableHLOGraphModule(from_step.capture_step(step, model, optimizer, args, inline), options)


def save_as_stablehlo(
    exported_model: ExportedProgram, stablehlo_dir: PathLike, options: StableHLOExportOptions | None = None
) -> None:
    """Convert the result of `torch.export.export`, and save it."""
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module, args: tuple[Any, ...], path: PathLike, options: StableHLOExportOptions | None = None
) -> None:
    """Export a model for inputs like `args`, and save it."""
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
