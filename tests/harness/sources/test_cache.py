"""Parsed logs are cached, and the cache notices edits."""

from pathlib import Path

from harness.sources import logs
from tests.harness.made_up import write_events
from tests.harness.sources.files import EVENTS, csv, read, refusal, written


def test_the_cache_is_used_until_the_file_changes(monkeypatch):
    monkeypatch.setattr(logs, "CACHE_FROM_BYTES", 0)
    path = write_events(Path("logs/1", EVENTS), [(1, 2)])
    first = read("logs", cache=Path("cache"))
    with monkeypatch.context() as patch:
        patch.setattr(logs, "merge_logs", None)
        assert read("logs", cache=Path("cache")) == first
    write_events(path, [(1, 2), (2, 3)])
    assert read("logs", cache=Path("cache")) == {("env", 1): [[1, 2], [2, 3]]}


def test_the_cache_tells_metrics_steps_and_edits_of_one_size_apart(monkeypatch):
    monkeypatch.setattr(logs, "CACHE_FROM_BYTES", 0)
    for last in (4, 5):
        written("logs/1/metrics.csv", f"step,frames,a,b\n1,2,3,{last}\n")
        curves = [
            read("logs", cache=Path("cache"), metric=metric, step_key=step_key)["env", 1]
            for metric, step_key in (("b", None), ("a", None), ("b", "frames"))
        ]
        assert curves == [[[1], [last]], [[1], [3]], [[2], [last]]]


def test_the_cache_keeps_questions_and_problems(monkeypatch):
    monkeypatch.setattr(logs, "CACHE_FROM_BYTES", 0)
    csv("logs/1/metrics.csv", "step,a,b", [(step, 1, "x") for step in (1, 2, 3, 1, 2, 3)])
    for metric in "ab":
        assert refusal("logs", metric, cache=Path("cache")) == refusal("logs", metric)
    assert len(list(Path("cache").rglob("*.npz"))) == 1
