"""Measure everything in docs/performance.md, and write its tables and its chart. That takes one to two hours.

Each table lies between a comment with its command and the comment `end`. All must be from one CPU.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import machine

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- python (-m benchmarks[^\n]*) -->\n(.*?)<!-- end -->", re.DOTALL)


def rewrite(page: Path, pattern: str = "") -> None:
    """Run the commands that match. The page is saved after each, so an interruption loses one table at most."""
    blocks = dict(BLOCK.findall(page.read_text()))
    chosen = [command for command in blocks if re.search(pattern, command)]
    kept = (text for command, text in blocks.items() if command not in chosen and " cores, torch " in text)
    if any(machine.cpu_name() not in text for text in kept):
        sys.exit(f"the other tables are not from this CPU, {machine.cpu_name()}, so measure all of them")
    for command in chosen:
        done = subprocess.run(
            [sys.executable, *shlex.split(command)], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
        )
        text = page.read_text()
        start, end = next(block for block in BLOCK.finditer(text) if block[1] == command).span(2)
        page.write_text(f"{text[:start]}\n{done.stdout.strip()}\n\n{text[end:]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.figures", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the commands that match this")
    rewrite(PAGE, parser.parse_args().pattern)
