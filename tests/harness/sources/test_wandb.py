"""`wandb://` sides, with the real client against a loopback server."""

import itertools

import pytest

import harness
from harness.base.errors import UserError
from harness.report.messages import message
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side
from tests.harness.made_up import METRIC
from tests.harness.wandb_server import URL, logged_in_server


@pytest.fixture
def server(monkeypatch):
    with logged_in_server(monkeypatch) as server:
        yield server


def seed_runs(server, tag, seeds, level=100, points=10, state="finished", loss=1, **config):
    for seed in seeds:
        top = level + seed % 3
        steps = range(1, points + 1)
        returns = [{METRIC: top * t / points, "global_step": t} for t in steps]
        losses = [{"loss": loss + seed / 1000 + t / 100, "global_step": t} for t in steps]
        history = [*itertools.chain(*zip(returns, losses, strict=True)), {"note": "text"}]
        settings = {"env_id": "A", "seed": seed, "exp_name": "ppo"} | config
        server.add(f"run{len(server.runs)}", [tag], settings, history, state)


def runs_of(tag, **options):
    return load_side(URL + tag, "", ReadOptions(**options)).runs


@pytest.mark.parametrize("padded", [False, True])
def test_whole_histories_are_read_past_one_page_and_then_cached(
    server, monkeypatch, tmp_path, padded
):
    monkeypatch.setattr("harness.sources.remote.RUNS_PER_PAGE", 2)
    monkeypatch.setattr("harness.sources.remote.ROWS_PER_PAGE", 1100)
    server.pad_rows = padded
    # More than the 500 points that the client samples.
    seed_runs(server, "t", range(3), points=600)
    for _ in range(2):
        server.operations.clear()
        first, _, _ = runs_of("t", cache=tmp_path)
        assert first.series([METRIC])[METRIC].values.tolist() == [t / 6 for t in range(1, 601)]
        assert {key: len(curve.steps) for key, curve in first.series(None).items()} == {
            METRIC: 600,
            "loss": 600,
        }
    assert not [name for name in server.operations if "Page" in name or "Files" in name]


def test_a_slow_history_is_not_read_for_its_other_series(server):
    seed_runs(server, "t", [1])
    server.fault = lambda operation: operation == "HistoryPage" and "hang"
    assert runs_of("t&deadline=10")[0].series(None) == {}


def test_a_long_history_is_not_read_for_its_other_series(server, monkeypatch):
    seed_runs(server, "t", [1])
    monkeypatch.setattr("harness.sources.remote.MAX_CELLS", 20)
    (run,) = runs_of("t")
    assert run.series(None) == {}
    assert "HistoryPage" not in server.operations
    assert len(run.series([METRIC])[METRIC].steps) == 10


def test_a_regression_comes_with_the_setting_and_the_metric_that_changed(server):
    seed_runs(server, "old", range(3), optimizer={"lr": 0.1})
    seed_runs(server, "new", range(3), level=50, loss=9, optimizer={"lr": 0.5})
    comparison = harness.compare(URL + "old", URL + "new")
    assert comparison.verdict == "regression"
    assert [(d.name, d.before, d.after) for d in comparison.differences] == [
        ("optimizer.lr", "0.1", "0.5")
    ]
    assert [move.metric for move in comparison.moved] == ["loss"]


def test_an_older_commit_does_not_hide_a_newer_ones_crash(server):
    seed_runs(server, "t", [1, 2])
    seed_runs(server, "t", [1], state="crashed")
    for run, commit in zip(server.runs.values(), "aab", strict=True):
        run["commit"] = commit * 40
    side = load_side(URL + "t", "", ReadOptions())
    assert [bool(run.failure) for run in side.runs] == [True, False]
    assert "several commits (aaaaaaa, bbbbbbb)" in message(side.findings[-1])


def test_a_pull_requests_tag_means_its_newest_push(server):
    seed_runs(server, "pr-7", [1, 2])
    seed_runs(server, "pr-7", [1], state="failed")
    for run, push in zip(server.runs.values(), "aab", strict=True):
        run["tags"].append(f"v{push}")
        run["group"] = f"v{push}-{push * 6}"
    side = load_side(URL + "pr-7", "", ReadOptions())
    assert [(run.seed, bool(run.failure)) for run in side.runs] == [(1, True)]
    assert "left out 2 runs of earlier sweeps" in message(side.findings[0])


def test_odd_runs_are_reported_and_experiments_are_not_pooled(server):
    seed_runs(server, "t", [1])
    seed_runs(server, "t", [1], level=0, state="crashed")
    seed_runs(server, "t", [2], state="running")
    seed_runs(server, "t", [3], state="crashed")
    side = load_side(URL + "t", "", ReadOptions())
    assert [(run.seed, run.unfinished, bool(run.failure)) for run in side.runs] == [
        (1, False, False),
        (2, True, False),
        (3, False, True),
    ]
    assert "repeated seed: A seed 1" in message(side.findings[0])
    seed_runs(server, "t", [1], exp_name="dqn", game="Pong")
    with pytest.raises(UserError, match=r"several experiments on A \(dqn, ppo\)"):
        runs_of("t")
    chosen = "t&config.exp_name=dqn&env_key=game"
    assert [run.env_id for run in runs_of(chosen)] == ["Pong"]
    with pytest.raises(UserError, match="global_step, loss"):
        harness.compare(URL + chosen, URL + chosen, metric="x")


@pytest.mark.parametrize(
    ("fault", "where", "words"),
    [
        (None, "", "No runs match"),
        (401, "", "wandb login"),
        (500, "Runs", "deadline"),
        ("hang", "History", "deadline"),
    ],
)
def test_failures_end_in_a_message(server, fault, where, words):
    seed_runs(server, "t", [1] if fault else [])
    server.fault = lambda operation: where in operation and fault
    with pytest.raises(UserError, match=words):
        harness.load(URL + "t" + "&deadline=1" * (words == "deadline"))


def test_a_passing_failure_is_outlasted(server):
    seed_runs(server, "t", [1])
    faults = iter([429])
    server.fault = lambda operation: operation == "Runs" and next(faults, None)
    assert len(runs_of("t")) == 1
    assert server.operations.count("Runs") > 1
