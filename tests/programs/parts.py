"""Runs a part of a program as a recorded function, which is called again after Python state has changed."""

import re

import torch

PURE = re.compile(r"(?!.*(_\(|\bout=|\bdata\(|\bloop\(|\.grad\b))")  # It writes nothing, and makes no input.


def recorded(device, form, part, *operands):
    """What `part(*operands)` returns, as contiguous copies. The earlier calls return other values."""

    class Settings:
        __slots__ = ("last_call",)

    settings = Settings()

    def function(*tensors):
        results = (each.clone(memory_format=torch.contiguous_format) for each in part(*tensors))
        return tuple(each if settings.last_call else torch.zeros_like(each) for each in results)

    call = function
    if device != "cpu":
        from tests.capture.forms import FORMS

        call = FORMS[form](function)
    try:
        for settings.last_call in (False, False, True, True):
            results = call(*operands)
    except RuntimeError as error:  # The part needs values, or Dynamo refuses it on any device.
        if "reads a tensor's value" not in str(error) and "making fake tensor call" not in str(error):
            raise
        settings.last_call = True
        return function(*operands)
    return results
