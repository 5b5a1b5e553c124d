"""`demo`, with too few steps for a verdict."""

from pathlib import Path

from harness.cli import main
from harness.commands import demo
from harness.running.sweep import Sweep
from tests.harness.project import report


def test_it_trains_each_side_in_one_batch_and_leaves_only_its_report(monkeypatch):
    batch_sizes, read_side = [], Sweep.side

    def spy(sweep, runs):
        batch_sizes.extend(run.outcome.batch_size for run in runs)
        return read_side(sweep, runs)

    monkeypatch.setattr(demo, "STEPS", 2048)
    monkeypatch.setattr(Sweep, "side", spy)
    assert main(["demo"]) == 0
    assert batch_sizes == [8] * 16
    assert [path.name for path in Path().iterdir()] == ["curvediff-demo"]
    assert [env["env_id"] for env in report("curvediff-demo")["envs"]] == ["CartPole-v1"]
    assert report("curvediff-demo")["runs"] == {"new": 16, "reused": 0}
    assert "| 0.99 | 0.8 |" in Path("curvediff-demo/report.md").read_text()
