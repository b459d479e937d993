"""Repeats a marked module's recorded body, for as long as the Python state that its code can reach stays the same."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record, random_keys
from torch_xla._src.composites.call import CompositeCall
from torch_xla._src.replay.places import Place, Reachable, flatten, is_on_device, is_plain, is_tally, same, value_of
from torch_xla._src.replay.tracing import CodeUse, UnreplayableError

_MOST_KEYS = 256
_MOST_ATTEMPTS = 4  # For one key, without a repeat between them.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
Rebuild = Callable[[Sequence[Tensor]], Any]


class _Kept(NamedTuple):
    call: CompositeCall
    rebuild: Rebuild
    random_keys: list[int]
    values: list[tuple[Place, object]]
    contents: list[tuple[Tensor, Tensor]]  # Each tensor that the body may have closed over, and a copy from then.

    def applies(self) -> bool:
        unchanged = all(same(value_of(place), value) for place, value in self.values)
        return unchanged and all(_XLAC.same_content(*pair) for pair in self.contents)


def _key(arguments: object, count: int, operands: Sequence[Tensor]) -> object:
    """Return None if the body must run: for one, under a mode that expects to see its ops."""
    watched = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if watched or _XLAC.is_capturing() or any(getattr(modules, f"_global{name}") for name in _HOOKS):
        return None
    others = [(path, value) for path, value in flatten(arguments) if not is_on_device(value)]
    given = [path for path, value in flatten(arguments) if is_on_device(value)]
    if len(given) != count or not all(is_plain(value) for _, value in others) or not can_record(operands):
        return None
    modes = torch.is_inference_mode_enabled(), torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled()
    return threading.get_ident(), _XLAC.call_key(operands), modes, repr(others), *given


class Bodies:
    """What one module has recorded. The first call shows what its code uses, and the second that it changes nothing."""

    def __init__(self) -> None:
        self._code = CodeUse("a marked module", ("", 0))
        self._kept: dict[object, _Kept] = {}
        self._attempts: collections.Counter[object] = collections.Counter()

    def call(
        self, module: nn.Module, arguments: object, count: int, operands: Sequence[Tensor], run: Callable[..., Any]
    ) -> Any:
        """Return `run()`, which records the composite. The first `count` operands are the tensors in `arguments`."""
        if (key := _key(arguments, count, operands)) is None:
            return run()
        if (kept := self._kept.get(key)) and kept.applies():
            self._attempts[key] = 1
            keys = dict(zip(kept.random_keys, random_keys(len(kept.random_keys)), strict=True))
            return kept.rebuild(kept.call.repeat(operands, keys))
        self._kept.pop(key, None)
        if len(self._attempts) >= _MOST_KEYS:
            self._attempts.clear()
            self._kept.clear()
        self._attempts[key] += 1
        if not self._code.names:
            with self._code.learning():
                return run()
        has_hooks = any(getattr(each, name) for each in module.modules() if each is not module for name in _HOOKS)
        if 1 < self._attempts[key] <= _MOST_ATTEMPTS and not has_hooks and not self._code.loads["grad"]:
            reachable = None
            with contextlib.suppress(UnreplayableError):
                reachable = Reachable([("self", module)], self._code)
            if reachable is not None:
                return self._record(key, module, reachable, run)
        return run()

    def _record(self, key: object, module: nn.Module, reachable: Reachable, run: Callable[..., Any]) -> Any:
        code, generator = self._code, _XLAC.default_generator()
        places = [place for place in reachable.places if place.variable != "grad"]
        before, known, host = [value_of(place) for place in places], code.size(), code.host_state()
        start, seed, offset = generator.get_state(), generator.initial_seed(), generator.get_offset()
        recorded: list[tuple[CompositeCall, Rebuild]] = []
        with code.learning():
            result = run(keep=recorded.append)
        call, rebuild = recorded[0]
        pairs = [(p, old) for p, old in zip(places, before, strict=True) if not is_tally(code, p, old, value_of(p))]
        draws = generator.get_offset() - offset
        if (
            (code.size(), code.host_state(), generator.initial_seed()) == (known, host, seed)
            and draws >= 0
            and all(each in reachable for each in code.objects)
            and all(same(value_of(place), old) for place, old in pairs)
            and all(is_plain(value) or is_on_device(value) for _, value in flatten(result))
            and sum(is_on_device(value) for _, value in flatten(result)) == len(call.outputs)
            and not call.closed_over
        ):
            generator.set_state(start)
            tables = {id(each._parameters) for each in module.modules()}  # What these hold is an operand.
            others: list[Any] = [old for p, old in pairs if is_on_device(old) and id(p.get.args[0]) not in tables]
            contents = [(each, each.detach().clone()) for each in others]
            self._kept[key] = _Kept(call, rebuild, random_keys(draws), pairs, contents)
        return result
