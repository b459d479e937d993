"""The saved form of an export. docs/export.md describes it.

Every file that the manifest names is content-addressed, and the manifest is replaced last, atomically. So an
interrupted save leaves the previous export intact.
"""

import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from torch_xla import _XLAC
from torch_xla._src.data import atomic
from torch_xla._src.export.program import KINDS, Checks, Port, Program

FORMAT, VERSION = "lazuli.stablehlo", 1
MANIFEST = "functions/forward.meta"
_STORED_NAME = re.compile(r"(?:functions|data|constants)/([0-9a-f]{64})\.(?:bytecode|npy)")
# NumPy lacks these dtypes, so their bits are stored as integers.
_STORED_AS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as file:
        file.write(content)


def _store(root: Path, folder: str, suffix: str, content: bytes) -> str:
    name = f"{folder}/{hashlib.sha256(content).hexdigest()}.{suffix}"
    _write(root / name, content)
    return name


def _fetch(root: Path, name: str) -> bytes:
    match = _STORED_NAME.fullmatch(name)
    if match is None:
        raise ValueError(f"its manifest names the file {name!r}, which is not part of an export")
    content = (root / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != match[1]:
        raise ValueError(f"the file {name} is truncated or has been changed")
    return content


def _describe(port: Port) -> dict[str, Any]:
    return {"kind": port.kind, "name": port.name, "dtype": str(port.dtype).removeprefix("torch."), "shape": port.shape}


def _port(entry: dict[str, Any]) -> Port:
    dtype, shape = vars(torch).get(entry["dtype"]), entry["shape"]
    is_shape = isinstance(shape, list) and all(type(size) is int for size in shape)
    if not isinstance(dtype, torch.dtype) or not is_shape or entry["kind"] not in (*KINDS, "result"):
        raise ValueError(f"its manifest has the unknown entry {entry}")
    return Port(entry["kind"], str(entry["name"]), dtype, shape)


def _value(root: Path, port: Port, name: str) -> torch.Tensor:
    value = torch.from_numpy(np.load(io.BytesIO(_fetch(root, name)), allow_pickle=False))
    return value.view(port.dtype) if value.dtype == _STORED_AS.get(port.dtype) else value


def _checksum(manifest: dict[str, Any]) -> str:
    """Return the manifest's digest. It detects edits that the type checks miss, such as two swapped weights."""
    covered = [manifest[key] for key in ("module", "inputs", "outputs")]
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def save(program: Program, root: Path, *, text: bool, weights: bool) -> None:
    """Write the program into the folder, replacing an export that is there."""
    program.check()  # What `load` would refuse must not replace a good export.
    bytecode = _XLAC.portable_bytecode(program.text)

    def write(index: BinaryIO) -> list[Path]:
        inputs = [_describe(port) for port in program.inputs]
        for port, entry in zip(program.inputs, inputs, strict=True):
            if port.name in program.values and (weights or port.kind == "constant"):
                value, content = program.values[port.name].cpu().resolve_conj().contiguous(), io.BytesIO()
                np.save(content, value.view(_STORED_AS.get(port.dtype, port.dtype)).numpy(), allow_pickle=False)
                entry["file"] = _store(root, "data" if port.kind == "state" else "constants", "npy", content.getvalue())
        module = _store(root, "functions", "bytecode", bytecode)
        outputs = [_describe(port) for port in program.outputs]
        manifest = {"format": FORMAT, "version": VERSION, "module": module, "inputs": inputs, "outputs": outputs}
        names = [module, *(entry["file"] for entry in inputs if "file" in entry)]
        if program.checks:
            names.append(_store(root, "functions", "bytecode", _XLAC.portable_bytecode(program.checks.text)))
            manifest["checks"] = {"module": names[-1], "errors": program.checks.errors}
        index.write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())
        return [root / name for name in names]

    def stored() -> list[Path]:
        return [path for path in root.glob("*/*") if _STORED_NAME.fullmatch(path.relative_to(root).as_posix())]

    (root / MANIFEST).parent.mkdir(parents=True, exist_ok=True)
    atomic.replace_index(root / MANIFEST, write, stored)
    for folder in ("data", "constants"):
        atomic.remove_abandoned(root / folder)

    # Copies under the names that other tools expect.
    _write(root / "functions/forward.bytecode", bytecode)
    if text:
        _write(root / "functions/forward.mlir", program.text.encode())
    else:
        (root / "functions/forward.mlir").unlink(missing_ok=True)


def load(root: Path) -> Program:
    """Read an export. Raise ValueError if it is missing, incomplete or corrupt."""
    if not root.is_dir():
        raise FileNotFoundError(f"expected a folder with a StableHLO export, but {root} is not a folder")
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError(f"its format is {manifest['format']!r}, not {FORMAT!r}")
        if manifest["version"] != VERSION:
            raise ValueError(f"it has version {manifest['version']!r}, and this release reads version {VERSION}")
        inputs, outputs = ([_port(entry) for entry in manifest[key]] for key in ("inputs", "outputs"))
        values = {
            port.name: _value(root, port, entry["file"])
            for port, entry in zip(inputs, manifest["inputs"], strict=True)
            if "file" in entry
        }
        program = Program(_XLAC.pretty_text(_fetch(root, manifest["module"])), inputs, outputs, values)
        if checks := manifest.get("checks"):
            errors = [(str(message), bool(is_index_error)) for message, is_index_error in checks["errors"]]
            program.checks = Checks(_XLAC.pretty_text(_fetch(root, checks["module"])), errors)
        program.check()
        if "checksum" in manifest and manifest["checksum"] != _checksum(manifest):
            raise ValueError(f"{MANIFEST} has been changed since it was saved")
        return program
    except (FileNotFoundError, NotADirectoryError, EOFError, ValueError, KeyError, TypeError, RuntimeError) as error:
        malformed = isinstance(error, json.JSONDecodeError | KeyError | TypeError)
        cause = f"{MANIFEST} is not a manifest ({error})" if malformed else error
        raise ValueError(f"{root} does not hold a whole StableHLO export: {cause}") from error
