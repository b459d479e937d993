"""The benchmark's rules, and one short run of it. Nothing here depends on a time."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, figures, machine, report, whole_jobs


def result(loss=2.0, fallbacks=()):
    xla = report.Run(1.0, loss, rounds=[1.0, 2.0, 10.0], fallbacks=list(fallbacks))
    return report.Result("mlp", False, 1.0, {"xla": xla, "eager": report.Run(1.0, 2.0, rounds=[3.0, 8.0, 5.0])})


def test_speed_is_the_median_of_the_rounds_ratios():
    assert "| **3.00** (0.50 to 4.00) |" in report.render([result()], 100)


@pytest.mark.parametrize("faulty", [result(loss=2.01), result(loss=float("nan")), result(fallbacks=["aten::sort"])])
def test_a_wrong_loss_or_a_fallback_voids_the_time(faulty):
    text = report.render([faulty], 100)
    assert "| void |" in text
    assert "`mlp` does not count" in text


def test_the_chart_has_a_labelled_bar_for_each_backend():
    labels = [element.text for element in ElementTree.fromstring(chart.render([result()], "A <CPU>")) if element.text]
    assert labels == ["Speed over eager. A <CPU>", "eager", "xla", "mlp", "1.00", "3.00"]


def test_a_job_counts_only_if_its_results_are_eagers():
    def rounds(*values):
        run = {"seconds": 4.0, "compiles": 0, "mib": 1.0, "values": [1.0, 500]}
        return [(run, run | {"seconds": 2.0, "values": list(values)})]

    text = whole_jobs.render({"close": rounds(1.001, 500), "token": rounds(1.0, 501), "short": rounds(1.0)})
    assert "| `close` | **2.00**" in text
    assert text.count("void") == 2
    assert text.endswith("the 1 that take eager 3 s or more: 2.00.")


def test_the_page_has_a_table_for_each_command():
    tables = figures.BLOCK.findall(figures.PAGE.read_text())
    assert tables
    assert [command for command, text in tables if "| --- |" not in text] == []


@pytest.mark.slow
def test_figures_are_rewritten_in_place_and_for_one_cpu(tmp_path):
    page, block = tmp_path / "page.md", "<!-- python -m benchmarks --help -->\n{}<!-- end -->"
    page.write_text(f"Before.\n{block.format('An old table.')}\nAfter.")
    figures.rewrite(page)
    ((_, table),) = figures.BLOCK.findall(page.read_text())
    assert table.startswith("\nusage: python -m benchmarks")
    assert page.read_text() == f"Before.\n{block.format(table)}\nAfter."

    page.write_text(block.format("Another CPU, 2 cores, torch 2."))
    with pytest.raises(SystemExit, match="not from this CPU"):
        figures.rewrite(page, "another command")


@pytest.mark.slow
def test_the_command_times_a_whole_job():
    command = [sys.executable, "-m", "benchmarks", "--jobs", "notebook", "--rounds=1"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| `notebook` | **" in run.stdout


def test_gflop_counts_attention_unmasked():
    tokens, weights = 128, 4 * 12 * 256**2 + 8192 * 256
    assert machine.step_gflop("gpt2", 1 / 8) == pytest.approx(6 * tokens * (weights + 4 * 2 * tokens * 256) / 1e9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "processes",
    ["--processes=1", pytest.param("--processes=2", marks=pytest.mark.cpu_platform("collectives between processes"))],
)
def test_the_command_prints_its_tables(processes):
    command = [sys.executable, "-m", "benchmarks", "mlp", "--peers=eager", "--rounds=2", "--burst=0.01", processes]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "xla speed over eager" in run.stdout
    assert run.stdout.count("| `mlp` |") == 2


@pytest.mark.slow
@pytest.mark.cpu_platform("the plugin has no profiler")
def test_the_profile_names_phases_kernels_and_fusions():
    command = [sys.executable, "-m", "benchmarks", "mlp", "--profile"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for row in ("| Recording |", "| Launch |", "| kernel `composite.linear_backward` | 8 |", "_fusion` |"):
        assert row in run.stdout


@pytest.mark.slow
def test_the_table_of_scales_has_a_row_for_each_mesh():
    command = [sys.executable, "-m", "benchmarks.scale", "16", "--width=256", "--layers=1", "--tokens=16"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| 16 | 16 x 1 |" in run.stdout
    assert "| 16 | 4 x 4 |" in run.stdout
