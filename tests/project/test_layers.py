"""The source's layers depend one way."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "torch_xla"
PRIVATE = PACKAGE / "_src"
PYTHON_LAYERS = re.findall(r"\w+", re.search(r"\w+(\s+< \w+)+", (PRIVATE / "__init__.py").read_text())[0])


def python_files(folder):
    return sorted(folder.rglob("*.py"))


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    """Yield the full name of all that the file imports from this package, at any depth of nesting."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in nodes(path):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [each.value for each in node.args[:1] if isinstance(each, ast.Constant)]
        yield from (name for name in names if name.partition(".")[0] == "torch_xla")


def layer_of(path):
    return path.relative_to(PRIVATE).parts[0].removesuffix(".py")


def test_every_private_python_module_is_in_a_layer():
    assert {layer_of(path) for path in python_files(PRIVATE)} - {"__init__"} == set(PYTHON_LAYERS)
    private = {
        path.relative_to(PACKAGE).as_posix()
        for path in python_files(PACKAGE)
        if PRIVATE not in path.parents and re.search(r"(^|/)_[a-z]", path.relative_to(PACKAGE).as_posix())
    }
    assert private - {"_built_for.py"} == {"_internal/__init__.py", "_internal/tpu.py"}  # Lightning imports these.


def test_python_layers_import_only_lower_layers_and_no_public_module():
    upward = []
    for path in python_files(PRIVATE):
        below = PYTHON_LAYERS[: PYTHON_LAYERS.index(layer_of(path)) + 1] if layer_of(path) != "__init__" else []
        allowed = ("torch_xla._XLAC.", "torch_xla._built_for.", *(f"torch_xla._src.{layer}." for layer in below))
        upward += [(str(path), name) for name in imports(path) if not f"{name}.".startswith(allowed)]
    assert upward == []


def test_no_other_python_module_imports_experimental():
    others = [path for path in python_files(PACKAGE) if PACKAGE / "experimental" not in path.parents]
    assert [str(path) for path in others if any(".experimental" in name for name in imports(path))] == []


def test_only_config_touches_the_environment():
    names = {"environ", "environb", "getenv", "getenvb", "putenv", "unsetenv"}

    def touches(node):
        if isinstance(node, ast.ImportFrom) and node.module == "os":
            return any(alias.name in names for alias in node.names)
        return isinstance(node, ast.Attribute) and node.attr in names and ast.unparse(node.value) == "os"

    assert [path for path in python_files(ROOT / "src") if any(map(touches, nodes(path)))] == [PRIVATE / "config.py"]
