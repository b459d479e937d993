"""The layers of the C++ core depend one way, in the order of the table in docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CORE = ROOT / "csrc"
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
ENTRY_POINTS = dict(re.findall(r"^\| `([\w/]+)/` \|.*\| `([\w.]+)` \|$", ARCHITECTURE, re.MULTILINE))
LAYERS = list(ENTRY_POINTS)
SOURCES = {path.relative_to(CORE): path.read_text() for path in CORE.rglob("*") if path.suffix in (".h", ".cpp")}


def files_matching(pattern):
    return {str(path) for path, text in SOURCES.items() if re.search(pattern, text, re.MULTILINE)}


def test_every_folder_is_a_layer():
    assert {str(path.parent) for path in SOURCES} == set(LAYERS)


def test_layers_include_only_lower_layers():
    upward = [
        (str(path), header)
        for path, text in SOURCES.items()
        for header in re.findall(r'^#include "(.+)"', text, re.MULTILINE)
        if LAYERS.index(str(Path(header).parent)) > LAYERS.index(str(path.parent))
    ]
    assert upward == []


def private_names(text):
    blocks = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.MULTILINE | re.DOTALL))
    return re.findall(r"^(?!\s|//|#|template|using)[^=(\n]*?[ &*](\w+)(?:\(| =| \{|;| final| :)", blocks, re.MULTILINE)


def test_no_private_name_hides_one_that_another_file_of_its_folder_uses():
    # These folders are each compiled as one file, where such a name would silently win.
    apart = ("lowering", "kernels/cuda", "kernels/cpu/math")
    files = {path: text for path, text in SOURCES.items() if path.suffix == ".cpp" and str(path.parent) not in apart}
    code = {path: re.sub(r'//.*|"(\\.|[^"\\\n])*"', "", text) for path, text in files.items()}
    clashes = [
        (name, str(path), other.name)
        for path, text in files.items()
        for name in private_names(text)
        for other in files
        if other != path and other.parent == path.parent
        if re.search(rf"(?<![\w.>:]){name}" + (r"\(" if name.islower() else r"\b"), code[other])
    ]
    assert clashes == []


def test_the_core_imports_no_module_of_the_package():
    assert files_matching(r'"torch_xla[."]') == set()


def test_only_the_bindings_set_callbacks_or_settings():
    assert files_matching(r"\bCallbacks& \w+ =|callbacks\(\)\.\w+ =[^=]") == {"python/config.cpp"}
    assert {Path(path).parts[0] for path in files_matching(r"\bchange_settings\(")} == {"config", "python"}


def test_the_core_takes_no_setting_from_the_environment():
    # It restores the variables that it sets for XLA.
    assert files_matching(r"\bgetenv\(") == {"runtime/jaxlib/client.cpp"}


def test_the_files_that_the_architecture_names_exist():
    named = [f"{folder}/{name}" for folder, name in ENTRY_POINTS.items()]
    named += re.findall(r"`(\w+/[\w/]+\.(?:h|cpp|py))`", ARCHITECTURE)
    roots = (ROOT, CORE, ROOT / "src" / "torch_xla")
    assert [name for name in named if not any((root / name).exists() for root in roots)] == []
