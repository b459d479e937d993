"""The saved form of an export. docs/export.md describes it.

Every file that the manifest names is named after its content, and the manifest is replaced last, in one step. So an
interrupted save leaves the previous export whole.
"""

import hashlib
import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_xla import _XLAC
from torch_xla._export.program import KINDS, Port, Program

FORMAT, VERSION = "lazuli.stablehlo", 1
MANIFEST = "functions/forward.meta"
_STORED_NAME = re.compile(r"(?:functions|data|constants)/([0-9a-f]{64})\.(?:bytecode|npy)")
# NumPy lacks these dtypes, so their bits are stored as integers.
_STORED_AS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8, torch.float8_e5m2: torch.uint8}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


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
    dtype = vars(torch).get(entry["dtype"])
    if not isinstance(dtype, torch.dtype) or entry["kind"] not in (*KINDS, "result"):
        raise ValueError(f"its manifest has the unknown entry {entry}")
    return Port(entry["kind"], str(entry["name"]), dtype, [int(size) for size in entry["shape"]])


def save(program: Program, root: Path, *, text: bool, weights: bool) -> None:
    """Write the program into the folder, replacing an export that is there."""
    bytecode = _XLAC.portable_bytecode(program.text)
    inputs = [_describe(port) for port in program.inputs]
    for port, entry in zip(program.inputs, inputs, strict=True):
        if port.name in program.values and (weights or port.kind == "constant"):
            value, content = program.values[port.name].cpu().resolve_conj().contiguous(), io.BytesIO()
            np.save(content, value.view(_STORED_AS.get(port.dtype, port.dtype)).numpy(), allow_pickle=False)
            entry["file"] = _store(root, "data" if port.kind == "state" else "constants", "npy", content.getvalue())
    module = _store(root, "functions", "bytecode", bytecode)
    outputs = [_describe(port) for port in program.outputs]
    manifest = {"format": FORMAT, "version": VERSION, "module": module, "inputs": inputs, "outputs": outputs}
    _write(root / MANIFEST, json.dumps(manifest, indent=1).encode())

    # Copies under the names that other tools expect.
    _write(root / "functions/forward.bytecode", bytecode)
    if text:
        _write(root / "functions/forward.mlir", program.text.encode())
    else:
        (root / "functions/forward.mlir").unlink(missing_ok=True)
    wanted = {module, *(entry.get("file") for entry in inputs)}
    for path in root.glob("*/*"):
        name = path.relative_to(root).as_posix()
        if _STORED_NAME.fullmatch(name) and name not in wanted:
            path.unlink()


def load(root: Path) -> Program:
    """Read an export. Raise ValueError if the folder holds none that is whole."""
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
            port.name: torch.from_numpy(np.load(io.BytesIO(_fetch(root, entry["file"])), allow_pickle=False)).view(
                port.dtype
            )
            for port, entry in zip(inputs, manifest["inputs"], strict=True)
            if "file" in entry
        }
        return Program(_XLAC.pretty_text(_fetch(root, manifest["module"])), inputs, outputs, values)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RuntimeError) as error:
        cause = (
            f"{MANIFEST} is not a manifest ({error})"
            if isinstance(error, json.JSONDecodeError | KeyError | TypeError)
            else error
        )
        raise ValueError(f"{root} does not hold a whole StableHLO export: {cause}") from error
