"""`demo`, with real training."""

from pathlib import Path

import pytest

from harness.cli import main
from tests.harness.project import report

pytestmark = pytest.mark.slow


def test_it_shows_all_three_jobs_and_leaves_only_its_reports(capsys):
    assert main(["demo"]) == 0
    assert [path.name for path in Path().iterdir()] == ["curvediff-demo"]

    checks = report("curvediff-demo/audit")["checks"]
    assert [check["name"] for check in checks if check["status"] == "failed"] == ["discount"]

    bug, rewrite = report("curvediff-demo/bug"), report("curvediff-demo/rewrite")
    assert (rewrite["verdict"], rewrite["computation"]["status"]) == ("pass", "rounding")
    first = bug["computation"]["first_difference"]
    assert (bug["verdict"], first["update"], first["confirmed"]) == ("changed", 1, True)
    assert {"obs", "values"} <= set(first["agreeing"])
    assert "+ args.ent_coef * entropy" in first["line"]
    assert first["where"] in Path("curvediff-demo/bug/report.md").read_text().replace("\\", "")

    regression = report("curvediff-demo")
    assert (regression["verdict"], len(regression["envs"])) == ("regression", 2)

    listed = capsys.readouterr().out.partition("Pictures to open:\n")[2].splitlines()
    pictures = [Path(line.partition(":")[0].strip()).read_bytes() for line in listed]
    assert [picture[:4] for picture in pictures] == [b"\x89PNG"] * 4
