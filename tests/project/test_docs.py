"""The documentation's Python blocks run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import on_a_plugin, run_python
from tests.scaling.jobs import TIME_LIMIT, free_port

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
SCALING = "docs/scaling.md"  # Each of its blocks is a program, whose first line is the command that runs it.


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != SCALING])
def test_the_python_blocks_run(page, monkeypatch):
    if page == "docs/tutorial.md" and on_a_plugin():
        pytest.skip("needs the CPU platform: an FFI handler")
    monkeypatch.delenv("XLA_COMPILE_POLICY")
    monkeypatch.chdir(ROOT)
    assert run_python("\n".join([*blocks(page), "print('done')"])).stdout.endswith("done\n")


@pytest.mark.slow
@pytest.mark.parametrize("program", blocks(SCALING), ids=lambda program: program.splitlines()[0].split()[-1])
@pytest.mark.cpu_platform("collectives between processes, or a count of devices")
def test_the_scaling_examples_run_as_they_say(program, tmp_path):
    command = program.splitlines()[0].removeprefix("# ").split()
    (tmp_path / command[-1]).write_text(program)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = [f"PATH={path}", "PJRT_DEVICE=CPU", f"PET_MASTER_PORT={free_port()}"]
    run = subprocess.run(["env", *settings, *command], cwd=tmp_path, capture_output=True, text=True, timeout=TIME_LIMIT)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
