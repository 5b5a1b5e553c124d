"""Published results in general shapes: wide tables, arrays and nested JSON."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import UserError
from tests.harness.sources.files import advised, both, csv, lines, read, refusal, side, written

STEPS = [10, 20, 30]
SCORES = {1: [1, 2, 3], 2: [4, 5, 6]}


def expected(env_id="env", steps=STEPS):
    return {(env_id, seed): [steps, scores] for seed, scores in SCORES.items()}


@pytest.mark.parametrize(
    "header",
    ["Timestep,Seed 1,Seed 2", "step,run_1,run_2", "step,1,2", "step,reward_seed1,reward_seed2"],
)
@pytest.mark.parametrize("source", ["logs", "logs/results.csv"])
def test_a_column_for_each_seed(header, source):
    csv("logs/results.csv", header, zip(STEPS, *SCORES.values(), strict=True))
    assert read(source) == expected()


def test_seed_columns_skip_empty_cells_and_summary_columns():
    csv("side.csv", "step,Seed 1,Seed 2,reward", [(1, 5, "", 5), (2, "", 6, 6), (3, 7, "", 7)])
    assert read("side.csv") == {("env", 1): [[1, 3], [5, 7]], ("env", 2): [[2], [6]]}
    assert "Pick a key" in refusal("side.csv", "reward")


def test_a_bad_cell_is_reported_under_its_seeds_column():
    csv("side.csv", "step,Seed 1,Seed 2", [(1, 5, "high")])
    assert "line 2: Seed 2 is 'high'" in refusal("side.csv")


def test_seed_columns_may_name_their_environment():
    csv("side.csv", "step,A-v0 seed 1,B-v0 seed 2", [(1, 5, 6)])
    assert read("side.csv") == {("A-v0", 1): [[1], [5]], ("B-v0", 2): [[1], [6]]}


@pytest.mark.parametrize("header", ["step\t\ta\t\tb", "step\ta\tb", "step\ta\t\tb"])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_tabs_that_align_columns_do_not_shift_them(header, ending):
    written("side.tsv", f"{header}\n1\t\t2\t\t3\n2\t\t4\t5\n3\t6\t7{ending}")
    assert read("side.tsv", "b") == {("env", 0): [[1, 2, 3], [3, 5, 7]]}


def test_repeated_tabs_are_empty_cells_unless_they_align_and_both_at_once_is_refused():
    written("side.tsv", "step\ta\tb\n1\t\t3\n2\t4\t5\n")
    assert read("side.tsv", "a") == {("env", 0): [[2], [4]]}
    written("side.tsv", "step\t\ta\t\tb\n1\t2\t3\n2\t\t\t5\n")
    assert "line 3 has 2 values for 3 columns" in refusal("side.tsv", "b")


def save_array(name, values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    np.save(name, values)


@pytest.mark.parametrize("name", ["TD3_Hop-v0_{}", "Hop-v0/seed{}", "Hop-v0/{}/returns"])
def test_an_array_for_each_run(name):
    for seed, scores in SCORES.items():
        save_array(f"logs/{name.format(seed)}.npy", scores)
    assert read("logs") == read("logs/**/*.npy") == expected("Hop-v0", [1, 2, 3])


@pytest.mark.parametrize(
    ("values", "cause"),
    [(np.array([{}, {}]), "pickled"), (np.ones((2, 3)), "shape (2, 3)"), (["a"], "<U1 values")],
)
def test_an_array_that_is_not_a_curve_is_refused(values, cause):
    save_array("logs/seed1.npy", values)
    assert cause in refusal("logs")


def test_arrays_beside_other_logs_are_not_scored():
    csv("logs/seed1/log.csv", "step,reward", [(1, 2)])
    save_array("logs/seed1/weights_1.npy", [9])
    assert read("logs") == {("env", 1): [[1], [2]]}


def evaluations(seed):
    points = enumerate(zip(STEPS, SCORES[seed], strict=True))
    rows = {f"step_{i}": {"step_count": s, "return": [v - 1, v + 1]} for i, (s, v) in points}
    return {"absolute_metrics": {"return": [99]}} | rows


def columns(seed):
    return {"env_steps": STEPS, "reward": SCORES[seed]}


DOCUMENTS = [
    [{"hyperparams": {"env": "hop", "seed": seed}} | columns(seed) for seed in SCORES],
    {"runs": [{"env_id": "hop", "seed": seed, "log": columns(seed)} for seed in SCORES]},
    {"suite": {"hop": {"mine": {f"seed_{seed}": evaluations(seed) for seed in SCORES}}}},
    {"ppo": {"hop": {str(seed): columns(seed) for seed in SCORES}}},
    {"hop": {f"seed_{seed}": columns(seed) for seed in SCORES}},
    {"env": "hop", "steps": STEPS, "seed_1": SCORES[1], "seed_2": SCORES[2]},
    {"env": "hop", "steps": STEPS, "reward": list(SCORES.values())},
]


@pytest.mark.parametrize("document", DOCUMENTS)
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("source", ["logs", "logs/metrics.json"])
def test_runs_nested_in_json(document, indent, source):
    written("logs/metrics.json", json.dumps(document, indent=indent))
    assert read(source) == expected("hop")


def test_a_run_on_each_line_of_json():
    assert read(lines("side.jsonl", DOCUMENTS[0])) == expected("hop")


def test_experiments_in_one_json_file_are_not_pooled():
    runs = [
        {"hyperparams": {"seed": seed, "lr": lr}} | columns(seed)
        for lr in (1, 2)
        for seed in SCORES
    ]
    assert read(advised(refusal(written("a.json", json.dumps(runs))), "as in")) == expected()
    algorithms = {"one": {"seed_1": evaluations(1)}, "two": {"seed_2": evaluations(2)}}
    assert "algo = one, two" in refusal(written("b.json", json.dumps({"s": {"hop": algorithms}})))
    assert list(read("b.json?algo=two")) == [("hop", 2)]


def test_a_nan_among_an_evaluations_episodes_is_kept():
    rows = evaluations(1)
    rows["step_2"]["return"][0] = float("nan")
    (curve,) = read(written("side.json", json.dumps({"seed_1": rows}))).values()
    np.testing.assert_array_equal(curve[1], [1, 2, np.nan])


@pytest.mark.parametrize("metric", ["gain_{env_id}", "gain_A-v0", ["gain_A-v0", "gain_B-v0"]])
def test_a_metric_whose_name_includes_the_environment(metric):
    for env_id, score in (("A-v0", 1), ("B-v0", 2)):
        csv(f"logs/{env_id}/seed1/progress.csv", f"step,gain_{env_id}", [(1, score)])
    assert read("logs", metric) == {("A-v0", 1): [[1], [1]], ("B-v0", 1): [[1], [2]]}
    assert [len(metrics) for metrics in side("logs", metric).metrics.values()] == [1, 1]


def test_an_algorithm_is_not_part_of_the_environment():
    for name in ("SAC", "TD3", "Mine"):
        csv(f"{name}/{name}-Hop-v2/seed1/progress.csv", "step,AverageEpRet", [(1, 1)])
    assert [list(one.by_case()) for one in both("SAC", "TD3")] == [["Hop-v2"]] * 2
    with pytest.raises(UserError, match=r"logs/Mine-\{env_id\}/\*"):
        both("SAC", "Mine")
    assert list(both("SAC", "Mine/Mine-{env_id}/*")[0].by_case()) == ["Hop-v2"]


def write_returns(lacks_test_return):
    for name in ("before", "after"):
        for env_id in ("A-v0", "B-v0"):
            for seed in (1, 2):
                width = 2 if lacks_test_return(name, env_id, seed) else 3
                header = ",".join(["step", "AverageEpRet", "AverageTestEpRet"][:width])
                csv(f"{name}/{env_id}/seed{seed}/progress.csv", header, [(1, 2, 3)[:width]])


@pytest.mark.parametrize("name", ["before", "after"])
@pytest.mark.parametrize("seeds", [{1}, {2}, {1, 2}])
def test_runs_without_the_test_return_do_not_change_the_metric(name, seeds):
    write_returns(
        lambda own_name, env_id, seed: (own_name, env_id) == (name, "B-v0") and seed in seeds
    )
    keys = {metrics[0].key for one in both("before", "after") for metrics in one.metrics.values()}
    assert keys == {"AverageTestEpRet"}


def test_an_environment_without_the_test_return_is_asked_about():
    write_returns(lambda name, env_id, seed: env_id == "B-v0")
    with pytest.raises(UserError, match="a comparison uses one metric"):
        both("before", "after")
