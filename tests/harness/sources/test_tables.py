"""Tables: their cells, their steps, and the runs that they hold."""

import json

import numpy as np
import pandas as pd
import pytest

from harness import UserError
from harness.base.findings import StepsAreRows
from harness.report.messages import message
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side
from tests.harness.made_up import METRIC
from tests.harness.sources.files import advised, both, csv, read, refusal, side, written

CLEAN = "env_id,seed,step,value\nNA,1,1000,1.5\nNA,1,2000,-2.25\n"
LOG = "logs/seed1/progress.csv"
RUN = "env", 1


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("env_id,seed,step,value", "Env ID,Seed,STEP,Value"),
        "My results, March\n\n" + CLEAN.replace("\nNA", "\n,,,\n\nNA"),
        CLEAN.replace("1000", '"1,000"').replace("2000", '"2,000"'),
        CLEAN + "NA,1,1500,\n",
        "env_id\tseed\tstep\tvalue\nNA\t1\t1.000\t1,5\nNA\t1\t2.000\t-2,25\n",
        'env_id,seed,step,value\nNA,1,1.000,"1,5"\nNA,1,2.000,"-2,25"\n',
        ",value,step,seed,env_id\n0,-2.25,2e3,1.0,NA\n1,1.5,1000,1,NA\n",
    ],
)
def test_a_csv_as_people_save_it(text):
    assert read(written("metrics.csv", text)) == {("NA", 1): [[1000, 2000], [1.5, -2.25]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("value", "regret"), "Pick a key with --metric: regret"),
        (CLEAN.replace("1.5", "high"), "line 2: value is 'high'"),
        (CLEAN.replace("2000", ""), "line 3: step is ''"),
        (CLEAN.replace("NA,1,2", ",1,2"), "line 3: env_id is ''"),
        (CLEAN.replace("1.5", "1,5"), "line 2 has more cells"),
        ("env_id;seed;step;value\nA;1;1;1,234\n", "thousands or decimals"),
        (CLEAN + "Total,2,3000,-0.75\n", "line 4.*spreadsheet's sum"),
        ("value,env_id,seed,step\n#DIV/0!,A,1,1\n", "line 2: value is '#DIV/0!'"),
        ("env_id,seed,step,value\n", "no rows"),
        ("", "needs the columns"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_csv_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(written("side.csv", text))


@pytest.mark.parametrize("label", ["Total", "Grand total", "MEAN", "Average:"])
@pytest.mark.parametrize("first_column", ["Wall time", "", "epoch"])
def test_a_spreadsheets_summary_row_is_not_the_last_point(label, first_column):
    csv(LOG, f"{first_column},step,{METRIC}", [(1, 100, 5), (2, 200, 6), (label, 300, 11)])
    assert read("logs")[RUN] == [[100, 200], [5, 6]]


def test_a_setting_called_mean_is_no_summary_row():
    rows = [(pooling, 1, step, 7) for pooling in ("max", "mean") for step in (100, 200)]
    csv("results.csv", "pooling,seed,step,value", rows)
    assert read("results.csv?pooling=mean")[RUN] == [[100, 200], [7, 7]]


def test_exports_are_recognized_after_columns_are_added_or_moved():
    for extra_name, extra_cell in (("", ""), ("Remarks", "checked")):
        path = csv(
            "run-a-tag-eval_score.csv",
            f"Wall time,Step,Value,{extra_name}",
            [(1.7e9, 10, 5, extra_cell)],
        )
        assert list(read(path, "eval_score").values()) == [[[10], [5]]]
    header = f"Remarks,A-v0__ppo__1__17 - {METRIC},global_step"
    path = csv("wandb_export_1.csv", header, [("checked", 5, 100), ("", 6, 200)])
    assert read(path) == {("A-v0", 1): [[100, 200], [5, 6]]}


def test_a_monitor_file_keeps_its_env_below_excels_separator_line():
    written("logs/seed1/monitor.csv", 'sep=,\n#{"t_start": 1, "env_id": "A-v0"}\nr,l,t\n5,100,1\n')
    assert read("logs") == {("A-v0", 1): [[100], [5]]}


def test_progress_files_and_a_wrong_metric():
    written(
        "logs/seed1/progress.csv",
        "rollout/ep_rew_mean,time/total_timesteps,n\n,64,1\n5,128,2\n,,\n",
    )
    assert read("logs", metric="rollout/ep_rew_mean") == {("env", 1): [[128], [5]]}
    assert read("logs", metric="rollout/ep_rew_mean", step_key="n") == {("env", 1): [[2], [5]]}
    with pytest.raises(UserError, match="--metric: n, rollout/ep_rew_mean"):
        read("logs", metric="rollout/ep_reward")


@pytest.mark.parametrize(
    "name",
    [
        "timesteps_total",
        "num_env_steps_sampled_lifetime",
        "TotalEnvInteracts",
        "frame",
        "train/env_steps",
    ],
)
def test_steps_in_the_environment_count_before_iterations(name):
    csv(LOG, f"training_iteration,{METRIC},{name}", [(1, 5, 400), (2, 6, 800)])
    assert read("logs")[RUN] == [[400, 800], [5, 6]]
    assert [message(note) for note in side("logs").findings] == [
        f"Steps are read from the logs' {name} column."
    ]


def test_a_column_that_could_be_the_step_is_asked_about():
    csv(LOG, f"epoch,seen,{METRIC}", [(1, 400, 5), (2, 800, 6), (3, 1200, 7)])
    assert read("logs", step_key=advised(refusal("logs"), "--step-key"))[RUN][0] == [400, 800, 1200]
    assert read("logs", step_key="rows")[RUN][0] == [1, 2, 3]


def test_the_lengths_of_episodes_are_not_taken_for_the_step():
    csv(LOG, f"episode,steps,{METRIC}", [(n, 200, -n) for n in range(1, 6)])
    assert read("logs", step_key=advised(refusal("logs"), "--step-key"))[RUN][0] == [1, 2, 3, 4, 5]


def test_rows_are_counted_only_without_a_step_and_never_held_against_steps():
    csv(LOG, "EpRewMean,loss", [(1, 0.5), (2, 0.4)])
    csv("other/seed1/progress.csv", "EpRewMean,step", [(1, 1), (2, 2)])
    assert [type(f) for f in side("logs").findings] == [StepsAreRows]
    assert not side("other").findings
    csv("other/seed1/progress.csv", "EpRewMean,step", [(1, 100), (2, 200)])
    with pytest.raises(UserError, match="--step-key rows"):
        both("logs", "other")
    assert both("logs", "other", step_key="rows")


def test_a_metric_that_is_named_is_that_metric_or_an_error():
    csv("side.csv", "env_id,seed,step,value,eval_return", [("A", 1, 1, 2, 3)])
    assert read("side.csv", "Eval Return") == {("A", 1): [[1], [3]]}
    assert "Did you mean 'eval_return'" in refusal("side.csv", "eval_retrun")


@pytest.mark.parametrize("source", ["results", "results/{env_id}.csv"])
def test_a_table_for_each_environment(source):
    for env_id in ("cheetah-run", "dog-trot"):
        csv(f"results/{env_id}.csv", "step,reward,seed", [(0, 1, 3), (9, 2, 3), (9, 4, 1)])
    runs = read(source)
    assert len(runs) == 4
    assert (runs["cheetah-run", 3], runs["dog-trot", 1]) == ([[0, 9], [1, 2]], [[9], [4]])


def test_any_table_may_name_its_task_and_seed():
    rows = [(task, seed, 2, 7) for task in ("walk", "run") for seed in (1, 2)]
    csv("curves/metrics.csv", "task,seed,frame,episode_reward", rows)
    lines = [json.dumps(dict(env=task, seed=seed, step=2, score=7)) for task, seed, *_ in rows]
    written("lines.jsonl", "\n".join(lines))
    expected = {(task, seed): [[2], [7]] for task, seed, *_ in rows}
    assert read("curves") == read("curves/metrics.csv") == read("lines.jsonl") == expected


def test_the_seeds_of_episodes_and_the_numbers_of_envs_are_of_one_run():
    csv(LOG, f"step,env,seed,{METRIC}", [(n // 2, n % 2, 100 + n, n) for n in range(12)])
    assert list(read("logs")) == [RUN]


@pytest.mark.parametrize("column", ["lr", "mystery"])
@pytest.mark.parametrize("order", ["label", "step"])
def test_runs_that_another_column_tells_apart_are_not_averaged(column, order):
    rows = [("A", 1, step, 100 * rate, rate) for rate in (0.01, 0.02) for step in range(1, 9)]
    csv(
        "side.csv",
        f"env_id,seed,step,value,{column}",
        sorted(rows, key=lambda row: row[2] * (order == "step")),
    )
    assert f"{column} = 0.01, 0.02" in refusal("side.csv")
    assert read(advised(refusal("side.csv"), "as in"))["A", 1][1] == [1] * 8


def test_runs_that_nothing_tells_apart_are_not_averaged_but_episodes_are():
    rows = [("A", 1, step, level + step) for level in (100, 300) for step in range(1, 9)]
    assert "goes back from 8 to 1" in refusal(csv("side.csv", "env_id,seed,step,value", rows))
    rows.sort(key=lambda row: row[2])
    assert "several runs of one seed" in refusal(csv("side.csv", "env_id,seed,step,value", rows))
    rows[:8] = [rows[position ^ 1] for position in range(8)]
    assert len(read(csv("side.csv", "env_id,seed,step,value", rows))["A", 1][0]) == 16


def test_rows_in_any_order_are_sorted():
    rows = [("A", seed, step, step % 7) for seed in (1, 2) for step in range(1, 41)]
    expected = read(csv("side.csv", "env_id,seed,step,value", rows))
    for order in (
        rows[::-1],
        sorted(rows, key=lambda row: row[3]),
        np.random.default_rng(0).permutation(rows),
    ):
        assert read(csv("side.csv", "env_id,seed,step,value", order)) == expected


@pytest.mark.parametrize(
    "tail", ["4", "400,", "400,1", "400,1e", '400,"1', "400,1\0\0\0", '400,"[1\n 2\n']
)
def test_a_half_written_last_row_is_left_out(tail):
    text = f"step,{METRIC}\n100,150.5\n200,160.5\n300,170.5\n"
    written(LOG, text + tail)
    assert read("logs")[RUN][0] == [100, 200, 300]
    written(LOG, text + "400,1.5")
    assert read("logs")[RUN][0] == [100, 200, 300, 400]


def test_a_row_that_is_cut_inside_quotes_is_left_out_but_a_stray_quote_drops_nothing():
    rows = [(step, 1, '"[1, ""a"",\n 2]"') for step in (1, 2, 3)]
    whole = csv(LOG, f"step,{METRIC},recent", rows).read_text()
    for end in range(whole.index('3,1,"') + 5, len(whole) - 1):
        if whole[:end].count('"') % 2:
            written(LOG, whole[:end])
            assert read("logs")[RUN][0] == [1, 2], whole[:end]
    csv(LOG, f"step,{METRIC},note", [(1, 1, '"oops'), (2, 1, "b"), (3, 1, "c")])
    assert "does not fit its header" in refusal("logs")


def test_a_column_that_is_not_scored_cannot_fail_a_file():
    csv(
        LOG,
        f"step,{METRIC},note,twice,twice,loss",
        [(1, 2, '"[1, 2]"', 0, 0, 3), (2, 3, "x", 0, 0, 4)],
    )
    assert set(side("logs").runs[0].series(None)) == {METRIC, "loss"}
    assert "line 2: note is '[1, 2]'" in refusal("logs", "note")


def test_empty_cells_at_the_end_are_nan_only_in_a_regular_column():
    rows = [
        (n, n if n <= 27 else "", "" if n % 8 else n, n if n < 30 else "") for n in range(1, 31)
    ]
    csv(LOG, "step,diverges,evaluated,stops_before_the_summary", rows)
    curves = load_side("logs", "", ReadOptions()).runs[0].series(None)
    assert np.isnan(curves["diverges"].values).tolist() == [False] * 27 + [True] * 3
    assert curves["evaluated"].values.tolist() == [8, 16, 24]
    assert not np.isnan(curves["stops_before_the_summary"].values).any()


def test_a_data_frame_gives_all_its_numbers():
    frame = pd.DataFrame(dict(env_id="A", seed=1, step=[1, 2], value=[1, None], loss=3, note="x"))
    curves = side(frame).runs[0].series(None)
    assert set(curves) == {"value", "loss"}
    np.testing.assert_array_equal(curves["value"], [[1, 2], [1, np.nan]])
