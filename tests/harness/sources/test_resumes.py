"""Resumed runs, whose steps go backwards, are handled the same way in every format."""

import json
from pathlib import Path

import pytest

from harness import UserError
from harness.report.messages import message
from tests.harness.made_up import METRIC, write_events
from tests.harness.sources.files import EVENTS, both, csv, read, refusal, written


def test_a_resumed_run_replaces_the_steps_that_it_repeats():
    write_events(Path("seed1", "events.out.tfevents.9"), [(1, 1), (2, 1), (3, 1)])
    write_events(Path("seed1", "events.out.tfevents.10"), [(2, 5), (4, 5)], started=99)
    assert read(".") == {("env", 1): [[1, 2, 4], [1, 5, 5]]}


def write(kind, folder, *attempts):
    """Write a log from lists of steps, one list per attempt. Each value is its attempt's number."""
    rows = [(step, number) for number, steps in enumerate(attempts, 1) for step in steps]
    if kind == "event files":
        for number, steps in enumerate(attempts, 1):
            points = [(step, number) for step in steps]
            write_events(Path(folder, f"{EVENTS}.{number}"), points, started=1000 * number)
    elif kind == "one event file":
        write_events(Path(folder, EVENTS), rows)
    elif kind == "csv":
        csv(f"{folder}/metrics.csv", f"step,{METRIC}", rows)
    elif kind == "json":
        lines = [json.dumps({"step": step, METRIC: value}) + "\n" for step, value in rows]
        written(f"{folder}/metrics.jsonl", "".join(lines))
    else:
        csv(f"{folder}/scalars/{METRIC}.csv", "", rows)


every_format = pytest.mark.parametrize(
    "kind", ["event files", "one event file", "csv", "json", "torchrl"]
)


@every_format
def test_a_run_resumed_from_a_checkpoint(kind):
    write(kind, "logs/seed1", range(1, 16), range(11, 21))
    assert read("logs")["env", 1] == [[*range(1, 21)], [1] * 10 + [2] * 10]
    assert read("logs", restarts="continue") == read("logs")


@every_format
def test_a_counter_that_starts_again_is_a_question(kind):
    write(kind, "logs/seed1", range(1, 11), range(1, 11))
    assert "--restarts continue" in refusal("logs")
    assert read("logs", restarts="continue")["env", 1] == [[*range(1, 21)], [1] * 10 + [2] * 10]
    assert read("logs", restarts="replace")["env", 1] == [[*range(1, 11)], [2] * 10]


@every_format
def test_a_rerun_is_known_by_getting_as_far_as_the_other_runs(kind):
    write(kind, "before/seed1", range(1, 21))
    write(kind, "rerun/seed1", range(1, 7), range(1, 21))
    write(kind, "resumed/seed1", range(1, 7), range(1, 15))
    _, after = both("before", "rerun")
    assert after.runs[0].curves[METRIC].values.tolist() == [2] * 20
    assert "only the last attempt" in message(after.findings[0])
    with pytest.raises(UserError, match="goes back from 6 to 1"):
        both("before", "resumed")


def test_a_short_last_attempt_does_not_silently_discard_the_end():
    write("csv", "logs/seed1", range(1, 21), range(10, 13))
    assert "goes back from 20 to 10" in refusal("logs")


def test_a_late_row_discards_nothing():
    write("csv", "logs/seed1", [*range(1, 9), 10, 9, *range(11, 20), 0])
    assert read("logs")["env", 1][0] == [*range(20)]


@pytest.mark.parametrize("subfolder", ["1700000100.5", "hparams", "."])
def test_a_lone_point_never_replaces_a_curve(subfolder):
    write("one event file", "logs/seed1", range(1, 5))
    write_events(Path("logs/seed1", subfolder, f"{EVENTS}.2"), [(0, 9)], started=1000)
    assert read("logs") == {("env", 1): [[1, 2, 3, 4], [1] * 4]}


def test_a_subfolder_has_keys_of_its_own():
    write("one event file", "logs/seed1", range(1, 5))
    write_events(Path("logs/seed1/final", EVENTS), [(1, 9), (2, 9)], started=1000)
    assert read("logs")["env", 1][1] == [1] * 4
    assert read("logs", f"final/{METRIC}")["env", 1][1] == [9, 9]


def test_writers_at_once_are_merged_unless_they_are_different_runs():
    write_events(Path("logs/seed1", EVENTS), [(1, 10), (3, 10), (5, 10)])
    write_events(Path("logs/seed1", f"{EVENTS}.2"), [(2, 11), (4, 11)], started=0.5)
    assert read("logs")["env", 1] == [[1, 2, 3, 4, 5], [10, 11, 10, 11, 10]]
    write_events(Path("logs/seed1", f"{EVENTS}.2"), [(2, 30), (4, 30)], started=0.5)
    assert "not one run" in refusal("logs")


def test_a_monitor_clock_that_starts_again_goes_on():
    for env in (0, 1):
        rows = [(2 * n + env, 10, time + env / 10) for n, time in enumerate([1, 2, 3, 1, 2])]
        csv(f"logs/seed1/{env}.monitor.csv", '#{"t_start": 5.0}\nr,l,t', rows)
    assert read("logs")["env", 1] == [[*range(10, 101, 10)], [*range(10)]]


def test_attempts_in_files_or_folders_of_their_own_are_a_question():
    for number, name in enumerate(("metrics.csv", "metrics_2.csv")):
        csv(f"tables/seed1/{name}", f"step,{METRIC}", [(1, number), (2, number)])
        folder = Path("events/seed1", "resumed" * number)
        write_events(folder / EVENTS, [(1, number), (2, number)], started=100 * number)
    for source in ("tables", "events"):
        assert "--restarts continue" in refusal(source)
        assert read(source, restarts="continue") == {("env", 1): [[1, 2, 3, 4], [0, 0, 1, 1]]}
