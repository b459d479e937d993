"""Which code is a step's own, and which variables each of its lines uses."""

import collections
import dis
import functools
import os
import sysconfig
from types import CodeType, FrameType
from typing import NamedTuple

# The variables of these packages are not a step's state: what matters of PyTorch's is among the modes, and the others
# only write messages or serve PyTorch. What they read from the step's objects is still seen.
_FRAMEWORK = (
    "torch.",
    "torch_xla.",
    "torchgen.",
    "jaxlib.",
    "sympy.",
    "mpmath.",
    "logging.",
    "warnings.",
    "linecache.",
)
_FOLLOWED_ALL_THE_SAME = ("torch.nn.", "torch.serialization.")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF", "DELETE_DEREF")
_ATTRIBUTE_WRITES = ("STORE_ATTR", "DELETE_ATTR")


def is_framework(module: object) -> bool:
    """Return whether the module of this name is one whose variables are not followed."""
    name = f"{module}."
    return name.startswith(_FRAMEWORK) and not name.startswith(_FOLLOWED_ALL_THE_SAME)


def is_standard(code: CodeType) -> bool:
    """Return whether the code is part of Python's own library."""
    return code.co_filename.startswith(_STANDARD_LIBRARY) and "-packages" not in code.co_filename


def is_followed(frame: FrameType | None) -> bool:
    """Return whether the frame is the step's own, wherever it is installed. Python's library is so if its caller is."""
    while frame is not None and not is_framework(frame.f_globals.get("__name__")):
        if not is_standard(frame.f_code):
            return True
        frame = frame.f_back
    return False


class Use(NamedTuple):
    """One instruction's use of a global variable, a closure's variable or, if it writes, an attribute."""

    scope: str  # "global", "cell" or "attribute".
    name: str
    writes: bool
    only_adds: bool


class Uses(NamedTuple):
    """`only_adding` has the offsets of the loads that are there only to count, or to append."""

    by_line: dict[int, list[Use]]
    only_adding: set[int]


def _only_adding(instructions: list[dis.Instruction]) -> set[int]:
    """The loads that make up `x` in `x += ...` and `x.append`, and that of `x` in `x = x + 1`."""

    def start(each: dis.Instruction) -> object:
        return each.positions and each.positions.col_offset is not None and each.positions[::2]

    adding = [each for each in instructions if each.argrepr == "+=" or (each.argval, each.opname[0]) == ("append", "L")]
    starts = set(filter(None, map(start, adding)))
    offsets = {each.offset for each in instructions if start(each) in starts}
    for index, load in enumerate(instructions):
        rest = instructions[index + 1 : index + 5]
        if len(rest) > 2 and type(rest[0].argval) is int and rest[1].argrepr == "+":
            store = next((each for each in rest[2:] if not each.opname.startswith("LOAD_")), load)
            if store.opname == load.opname.replace("LOAD_", "STORE_") and store.argval == load.argval:
                offsets.add(load.offset)
    return offsets


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    """Return what the code's instructions use."""
    instructions = list(dis.get_instructions(code))
    uses = Uses(collections.defaultdict(list), _only_adding(instructions))
    for each in instructions:
        for scope, opnames in (("global", _GLOBALS), ("cell", _CELLS), ("attribute", _ATTRIBUTE_WRITES)):
            if each.opname in opnames and each.positions and each.positions.lineno is not None:
                use = Use(scope, each.argval, not each.opname.startswith("LOAD"), each.offset in uses.only_adding)
                uses.by_line[each.positions.lineno].append(use)
    return uses
