"""`demo`, with fewer steps."""

from pathlib import Path

from harness.cli import main
from harness.commands import demo
from tests.harness.project import report


def test_it_finds_the_bug_passes_the_rewrite_and_leaves_only_its_reports(monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 2048)
    assert main(["demo"]) == 0
    assert [path.name for path in Path().iterdir()] == ["curvediff-demo"]

    bug, rewrite = report("curvediff-demo"), report("curvediff-demo/rewrite")
    first = bug["computation"]["first_difference"]
    assert (bug["verdict"], first["update"]) == ("changed", 1)
    assert {"rewards", "advantages"} <= set(first["variables"])
    assert {"obs", "values"} <= set(first["agreeing"])
    assert "0.9 * self.returns" in first["line"]
    assert first["where"] in Path("curvediff-demo/report.md").read_text().replace("\\", "")
    assert Path("curvediff-demo/lockstep.png").read_bytes().startswith(b"\x89PNG")
    assert (rewrite["verdict"], rewrite["computation"]["status"]) == ("pass", "rounding")
