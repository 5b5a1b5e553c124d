"""Which column is the step, in one run and across both sides."""

import pytest

import harness
from harness import UserError
from tests.harness.made_up import METRIC
from tests.harness.sources.files import advised, both, csv, lines, read, refusal

RUN = "env", 1
STEPS = range(2, 21, 2)


def log(folder, at=STEPS, **columns):
    """Write a log in which each column is a function of the step."""
    rows = [{METRIC: s} | {name: value(s) for name, value in columns.items()} for s in at]
    lines(f"{folder}/metrics.jsonl", rows)


def steps_of(sides):
    return [run.curves[METRIC].steps.tolist() for side in sides for run in side.runs]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"total_steps": lambda s: 20, "current_steps": lambda s: s}, STEPS),
        ({"step": lambda s: 0, "num_timesteps": lambda s: s}, STEPS),
        ({"total_steps": lambda s: 20, "epoch": lambda s: s / 8}, [s / 8 for s in STEPS]),
        ({"total_timesteps": lambda s: 20}, range(1, 11)),
        ({"global_step/max_steps": lambda s: f"{s}/20", "epoch": lambda s: s / 8}, STEPS),
        ({"iteration": lambda s: f"{s} / 20"}, STEPS),
        ({"step": lambda s: (s - 1) % 6, "global_step": lambda s: s}, STEPS),
        ({"timing_s/step": lambda s: s * 7 % 11 + 0.5, "training/global_step": lambda s: s}, STEPS),
    ],
)
def test_a_column_is_the_step_only_if_it_behaves_as_one(columns, expected):
    log("logs/seed1", **columns)
    assert read("logs")[RUN] == [list(expected), list(STEPS)]


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"step": lambda s: 0}, "step"),
        ({"steps": lambda s: min(50 * s, 300), "episode": lambda s: s}, "episode"),
        ({"steps": lambda s: s * 7 % 11, "episode": lambda s: s}, "episode"),
        ({"progress": lambda s: s / 40}, "progress"),
        ({"batch": lambda s: f"{s}/20"}, "batch"),
    ],
)
def test_a_doubtful_step_is_asked_about(columns, answer):
    log("logs/seed1", **columns)
    assert advised(refusal("logs"), "--step-key") == answer


def test_both_sides_use_the_column_that_they_share_and_the_report_names_it():
    for seed in (1, 2):
        for name, explored, evaluated in (("old", 1000, 1000), ("new", 0, 5000)):
            rows = [(e * explored, e * evaluated, e + seed, e) for e in range(1, 11)]
            keys = "exploration/num steps total,evaluation/num steps total"
            csv(f"{name}/seed{seed}/progress.csv", f"{keys},evaluation/Average Returns,Epoch", rows)
    result = harness.compare("old", "new")
    assert (result.verdict, result.envs[0].span) == ("identical", (1, 10))
    assert "Steps are read from the logs' Epoch column." in result.notes


def test_steps_under_two_names_count_before_shared_iterations():
    log("old/seed1", total_timesteps=lambda s: 10 * s, iteration=lambda s: s)
    log("new/seed1", range(1, 11), env_steps=lambda s: 20 * s, iteration=lambda s: s)
    assert steps_of(both("old", "new")) == [list(range(20, 201, 20))] * 2


def test_seeds_that_end_at_one_iteration_and_at_different_steps_are_read_by_iteration():
    for seed, length in enumerate((100, 150)):
        log(f"logs/seed{seed}", env_steps=lambda s, n=length: n * s, epoch=lambda s: s)
    assert steps_of(both("logs", "logs")) == [list(STEPS)] * 4


def test_epochs_are_not_held_against_steps_unless_the_user_says_so():
    log("old/seed1", epoch=lambda s: s * 0.75)
    log("new/seed1", step=lambda s: s)
    with pytest.raises(UserError, match="--before-step-key epoch --after-step-key step"):
        both("old", "new")
    result = harness.compare("old", "new", before_step_key="epoch", after_step_key="step")
    assert result.envs[0].span == (2, 15)


def test_rows_are_not_held_against_each_other_at_different_rates():
    log("old/seed1", range(5, 51, 5), epoch=lambda s: s / 50)
    log("new/seed1", range(1, 51), epoch=lambda s: s / 50)
    with pytest.raises(UserError, match="Use --step-key epoch"):
        both("old", "new", step_key="rows")


@pytest.mark.parametrize("take_turns", [False, True])
def test_several_rows_for_each_iteration_are_never_one_long_run(take_turns):
    rows = [
        (i, 10 * seed + i, agent) for agent in ("A", "B") for seed in range(3) for i in range(8)
    ]
    csv("pong.csv", "Iteration,Value,Agent", sorted(rows, key=lambda row: row[0] * take_turns))
    one_agent = advised(refusal("pong.csv"), "as in")
    assert read(advised(refusal(one_agent), "say so with")) == {
        ("env", seed + 1): [[*range(8)], [10 * seed + i for i in range(8)]] for seed in range(3)
    }
    assert "Agent = A, B" in refusal("pong.csv?repeats=seeds")


def test_a_constant_that_only_the_first_row_of_a_step_has_names_no_run():
    """SB3's off-policy algorithms write such rows when two envs finish at the same step."""
    rows = [row for step in STEPS for row in ((step, step, 0.001), (step, step + 1, ""))]
    csv(
        "a/seed1/progress.csv", "time/total_timesteps,rollout/ep_rew_mean,train/learning_rate", rows
    )
    assert read("a") == {RUN: [[row[0] for row in rows], [row[1] for row in rows]]}
