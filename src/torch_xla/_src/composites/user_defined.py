"""Composites that users define: a function."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record, capturing
from torch_xla._src.composites import markers
from torch_xla._src.composites.attributes import Attributes, check_attributes, check_name
from torch_xla._src.composites.call import WANTED, Backward, CompositeCall, told_if_it_asks
from torch_xla._src.trees import flat_call, tensors_in, with_tensors
from torch_xla._src.util import P, R, is_differentiable


def run_composite(
    name: str,
    version: int,
    attributes: Callable[[], Attributes],
    body: Callable[[Sequence[Tensor]], R],
    operands: list[Tensor],
    backward: Callable[[], Backward] | None = None,
    saves_results: bool = False,
) -> R:
    """Return `body(operands)`, as one composite where that can be recorded."""
    if (backward is not None or saves_results) and torch.compiler.is_dynamo_compiling() and not markers.is_exporting():
        # A marker op cannot say how to differentiate, so Dynamo breaks its graph at this composite.
        outside = torch.compiler.disable(run_composite)
        return cast(R, outside(name, version, attributes, body, operands, backward, saves_results))
    if markers.wanted(operands):
        mark = markers.encode(name, version, attributes(), False)
        result = body(torch.ops.lazuli.mark_inputs.default(operands, mark))
        return with_tensors(result, torch.ops.lazuli.mark_outputs.default(tensors_in(result), mark))
    if not can_record(operands):
        return body(operands)

    for operand in operands:
        if operand.device.type != "xla" and operand.dim() > 0:
            raise RuntimeError(f"{name} expected all tensors on the xla device, but got one on {operand.device}")
    operands = [operand.to("xla") for operand in operands]
    call = CompositeCall(name, version, attributes())
    call.arguments = call.placeholders(operands)
    call.own_backward, call.saves_results = backward() if backward is not None else None, saves_results
    try:
        with capturing(call.capture), torch.set_grad_enabled(torch.is_grad_enabled() and backward is None):
            result = body(call.arguments)
        if not (outputs := tensors_in(result)):
            raise TypeError(f"{name} should return at least one tensor")
        return with_tensors(result, call.finish(operands, outputs))
    except RuntimeError as error:
        # For an operand that needs a gradient, autograd's in-place check fires before the device's own.
        if "leaf Variable" in str(error) and "in-place" in str(error):
            raise RuntimeError(f"the body of {name} writes to an input; it must return all that it changes") from error
        raise
    finally:
        call.capture.set_open(False)


def _with_forward_state(name: str, backward: Callable[..., object], attributes: Attributes) -> Backward:
    """Return the user's backward, to be run with the random state and autocast that are in force now."""
    generator = _XLAC.default_generator()
    state = generator.get_state()
    autocast = torch.autocast("xla", torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla"), False)

    def run(grads: Sequence[Tensor], operands: Sequence[Tensor], saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        floating = [operand for operand in operands if is_differentiable(operand)]
        wanted = {WANTED: [operand.requires_grad for operand in floating]}
        with contextlib.ExitStack() as stack, autocast:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
            returned = told_if_it_asks(backward, [WANTED])(*grads, *operands, *saved, **attributes | wanted)
        found = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(found) != len(floating):
            raise TypeError(
                f"the backward of {name} should return {len(floating)} gradients, one for each floating-point operand, "
                f"but returned {len(found)}"
            )
        gradients = iter(found)
        return [_checked(name, next(gradients), each) if is_differentiable(each) else None for each in operands]

    return run


def _checked(name: str, gradient: object, operand: Tensor) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(gradient, Tensor) or gradient.shape != operand.shape:
        got = list(gradient.shape) if isinstance(gradient, Tensor) else type(gradient).__name__
        shape = list(operand.shape)
        raise TypeError(f"the backward of {name} should return a gradient of shape {shape}, but got {got}")
    return gradient.to(operand.dtype)


def composite(
    name: str, *, version: int = 1, backward: Callable[..., object] | None = None, saves_results: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make each call of a function on xla tensors one `stablehlo.composite` called `name`.

    Tensor arguments are its operands, in the order of the function's parameters. All other arguments, defaults
    included, are its attributes. Its gradient is the composite `<name>_backward`, derived by autograd unless `backward`
    is given. Both take the gradient of each floating-point result, then the operands, then the attributes as keywords,
    and return a gradient for each floating-point operand. On other devices the function simply runs.

    With `saves_results`, they take the results too, after the operands, and need not compute those again.
    """
    check_name(name)
    if isinstance(version, bool) or not isinstance(version, int) or not 0 <= version < 2**31:
        raise ValueError(f"the version of {name} should be an integer from 0 to 2**31 - 1, but got {version!r}")

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = _signature_of(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            operands, body = flat_call(name, function, bound.args, bound.kwargs)

            def attributes() -> Attributes:
                return check_attributes(name, dict(_non_tensors(bound)))

            own = None if backward is None else lambda: _with_forward_state(name, backward, attributes())
            return run_composite(name, version, attributes, body, operands, own, bool(saves_results))

        return wrapper

    return decorate


def _signature_of(function: Callable[..., object]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A built-in function, such as `torch.sin`.
        return inspect.signature(lambda *args, **kwargs: None)


def _non_tensors(bound: Any) -> Iterator[tuple[str, object]]:
    for key, value in bound.arguments.items():
        parameter = bound.signature.parameters[key]
        for each_key, each in value.items() if parameter.kind is parameter.VAR_KEYWORD else [(key, value)]:
            is_empty_rest = parameter.kind is parameter.VAR_POSITIONAL and not each
            if not (is_empty_rest or isinstance(each, nn.Module) or tensors_in(each)):
                yield each_key, each
