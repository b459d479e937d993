"""The GPU check keeps what it has found when one of its processes crashes or hangs."""

import time

from tests.gpu import check


def test_a_crash_and_a_time_out_lose_no_other_result(tmp_path):
    sources = ["print('3 found')", "import os; os.abort()", "import time; print('1 found'); time.sleep(99)", "exit(1)"]
    checks = [check.Check(f"step {i}", ["-c", source], r"^\d+ found", {}) for i, source in enumerate([*sources, ""])]
    report = check.Report(tmp_path, checks)
    for each, seconds in zip(checks, [60, 60, 2, 60, 0], strict=True):
        check.run(each, time.monotonic() + seconds, report, [])
    assert [each.verdict for each in checks] == ["passed", "CRASHED", "TIMED OUT", "FAILED", "not run"]
    assert "| 3 found |" in (tmp_path / "report.md").read_text()
    assert checks[2].detail == "1 found (see step-2.log)"
