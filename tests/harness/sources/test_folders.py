"""How runs are found in folders and path patterns, and assigned an env and a seed."""

import json
from pathlib import Path

import pytest

from harness import UserError
from harness.report.messages import message
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side
from tests.harness.made_up import METRIC, write_events
from tests.harness.sources.files import EVENTS, advised, csv, read, refusal, side, written


@pytest.mark.parametrize(
    ("folder", "env_id"),
    [
        ("CartPole-v1__ppo__3__1700000000", "CartPole-v1"),
        ("ALE/Pong-v5__ppo_atari__3__1700000000", "ALE/Pong-v5"),
        ("CartPole-v1/seed_3/PPO_1", "CartPole-v1"),
        ("ppo/CartPole-v1_3", "CartPole-v1"),
        ("walker_walk/3", "walker_walk"),
    ],
)
def test_a_folder_says_which_run_is_which(folder, env_id):
    write_events(Path("logs", folder, EVENTS), [(1, 2)])
    assert read("logs") == {(env_id, 3): [[1], [2]]}


def test_cleanrl_reruns_use_the_newest_and_experiments_are_not_pooled():
    for time, value in ((100, 1), (200, 2)):
        write_events(Path(f"runs/A__ppo__1__{time}", EVENTS), [(1, value)])
    assert read("runs") == {("A", 1): [[1], [2]]}
    assert "only the newest" in message(load_side("runs", "", ReadOptions()).findings[0])
    write_events(Path("runs/A__dqn__2__300", EVENTS), [(1, 3)])
    with pytest.raises(UserError, match=r"several experiments on A \(dqn, ppo\)"):
        read("runs")
    assert read("runs/*__dqn__*") == {("A", 2): [[1], [3]]}


@pytest.mark.parametrize("source", ["logs", "logs/{env_id}/seed_{seed}"])
def test_no_seed_of_a_folder_goes_missing(source):
    write_events(Path("logs/A-v1/seed_1", EVENTS), [(1, 2)])
    write_events(Path("elsewhere", EVENTS), [(1, 3)])
    Path("logs/A-v1/seed_2").symlink_to(Path("elsewhere").resolve())
    written("logs/A-v1/seed_3/stderr.txt", "Traceback")
    runs = read(source)
    assert runs["A-v1", 2] == [[1], [3]]
    assert runs["A-v1", 3] is None


def test_two_experiments_in_one_seeds_folder_are_not_merged():
    for name in ("a2c", "ppo"):
        written(f"tables/1/{name}/metrics.csv", f"step,{METRIC}\n1,2")
        write_events(Path(f"events/1/{name}", EVENTS), [(1, 2)])
    for kind in ("tables", "events"):
        with pytest.raises(UserError, match="Pick one with a path pattern"):
            read(kind + "/{seed}")
    rows = [f"A,1,{step},5,{algo}" for algo in ("a2c", "ppo") for step in (1, 2)]
    with pytest.raises(UserError, match="algo = a2c, ppo"):
        read(written("side.csv", "\n".join(["env_id,seed,step,value,algo", *rows])))


def test_the_advised_pattern_misses_no_namespace_and_no_dead_run():
    for env_id in ("A-v1", "ALE/Pong-v5", "dm_control/hopper-hop-v0"):
        write_events(Path(f"runs/{env_id}__ppo__1__100", EVENTS), [(1, 2)])
    Path("runs/A-v1__ppo__2__100").mkdir()
    assert read("runs/*__ppo__*") == read("runs") == read("runs/{env_id}__ppo__{seed}__*")
    assert len(read("runs")) == 4


@pytest.mark.parametrize(
    "folders",
    [("A-v1/PPO_1", "A-v1/DQN_2"), ("ppo/A-v1/seed1", "dqn/A-v1/seed2"), ("ant_s1", "hopper_s2")],
)
def test_experiments_are_not_pooled_just_because_their_seeds_differ(folders):
    for folder in folders:
        write_events(Path("logs", folder, EVENTS), [(1, 2)])
    with pytest.raises(UserError, match="several experiments"):
        read("logs")


@pytest.mark.parametrize("name", ["A-v1_{}.monitor.csv", "run{}.monitor.csv", "progress_run{}.csv"])
def test_files_that_are_named_for_their_seeds(name):
    for seed in (1, 2):
        written(Path("A-v1", name.format(seed)), "r,l,t\n5,1,1\n")
    assert read("A-v1") == {("A-v1", seed): [[1], [5]] for seed in (1, 2)}


def test_what_jupyter_and_macos_leave_behind_is_no_log():
    write_events(Path("logs/1", EVENTS), [(1, 2)])
    written(f"logs/1/._{EVENTS}", "resource fork" * 9)
    written("logs/1/.ipynb_checkpoints/progress-checkpoint.csv", "step,x\n1,2")
    assert read("logs") == {("env", 1): [[1], [2]]}


def test_patterns():
    for name in ("a[1]/run0/progress-chaser.csv", "a[1]/run1/progress-chaser.csv"):
        written(name, "EpRewMean\nnan\n3\n")
    runs = read("a[1]/run{seed}/progress-{env_id}.csv", metric="EpRewMean")
    assert list(runs) == [("chaser", 0), ("chaser", 1)]
    for folder in ("ALE/Pong-v5/7", "Ant-v4/7"):
        write_events(Path("b", folder, "tb", EVENTS), [(1, 2)])
    assert set(read("b/{env_id}/{seed}")) == {("ALE/Pong-v5", 7), ("Ant-v4", 7)}
    with pytest.raises(UserError, match="no logs at"):
        read("c/{env_id}/{seed}")


def logs_in(*folders, root="logs", config=None):
    for number, folder in enumerate(folders, 1):
        csv(f"{root}/{folder}/progress.csv", f"step,{METRIC}", [(1, number)])
        if config:
            written(f"{root}/{folder}/config.json", json.dumps(config[number - 1]))


def values(source, **options):
    return sorted(curve[1][0] for curve in read(source, **options).values())


@pytest.mark.parametrize(
    "folders",
    [
        ("Hop-v0/gamma_90", "Hop-v0/gamma_99"),
        ("Hop-v0/layers_1", "Hop-v0/layers_2"),
        ("Hop-v0/lr_1e-3", "Hop-v0/lr_1e-4"),
        ("Hop-v0/lr0.001_seed1", "Hop-v0/lr0.1_seed2"),
        ("walker/seed1_dqn", "walker/seed2_ppo"),
        ("walker/seed1_new", "walker/seed2_old"),
        ("Hop-v0/seed1/dqn", "Hop-v0/seed2/ppo"),
        ("new/Hop-v0/seed1", "old/Hop-v0/seed2"),
        ("2026-03-04_10-20-15_a2c", "2026-03-04_10-20-16_ppo"),
        ("Hop-v0__a__1__1700000000", "Hop-v0__b__1__1700000001"),
        ("brave", "calm"),
    ],
)
def test_different_experiments_are_refused_with_advice_that_works(folders):
    logs_in(*folders)
    message = refusal("logs")
    assert values(advised(message, "such as")) == [2]
    assert values(advised(message, "say so with")) == [1, 2]
    assert len({case for case, _ in read(advised(message, "say so with"))}) == 1


def test_numbers_that_may_be_settings_are_asked_about():
    logs_in("net_64", "net_256")
    assert set(read(advised(refusal("logs"), "say so with"))) == {("env", 64), ("env", 256)}
    logs_in("net_1", "net_2", "net_3", root="counted")
    assert [seed for _, seed in read("counted")] == [1, 2, 3]


@pytest.mark.parametrize(
    "folders",
    [
        ("hop/2026-03-04_10-20-15", "hop/2026-03-04_11-20-15"),
        ("hop/2026-03-04/10-20-15", "hop/2026-03-05/10-20-15"),
        ("hop/20260304-102015/PPO_1", "hop/20260304-112015/PPO_1"),
        ("hop/Mar04_10-20-15_node7", "hop/Mar04_11-20-15_node8"),
        ("hop/ppo_1700000000", "hop/ppo_1700000999"),
        ("hop/seed1_2026-03-04_10-20-15", "hop/seed2_2026-03-04_11-20-15"),
        ("hop/seed1_4839201", "hop/seed2_4839207"),
        ("hop/ppo-seed1-9f3ab2c1", "hop/ppo-seed2-0c77de12"),
        ("hop/version_1", "hop/version_2"),
    ],
)
def test_dates_and_ids_tell_repeats_apart_and_are_no_seeds(folders):
    logs_in(*folders)
    assert read("logs") == {("hop", 1): [[1], [1]], ("hop", 2): [[1], [2]]}


def test_what_a_run_says_of_itself_counts_before_its_path():
    logs_in("Ant-v4/seed1", "calm", config=[{"env": "ALE/Pong-v5", "seed": s} for s in (7, 8)])
    assert set(read("logs")) == {("ALE/Pong-v5", 7), ("ALE/Pong-v5", 8)}
    assert set(read("logs/{env_id}/seed{seed}")) == {("Ant-v4", 1)}


def test_the_settings_of_a_whole_sweep_name_no_one_run():
    logs_in("PPO_1", "PPO_2")
    written("logs/config.json", '{"env_id": "A", "seed": 0}')
    assert [seed for _, seed in read("logs")] == [1, 2]


def test_settings_tell_experiments_apart():
    logs_in("a", "b", config=[{"env": "A", "seed": n, "optim": {"lr": n / 10}} for n in (1, 2)])
    assert values(advised(refusal("logs"), "as in")) == [1]
    assert "0.1, 0.2" in refusal("logs?optim.lr=5")


def test_a_runs_own_seed_folder_and_time_are_no_settings():
    config = {
        "env_id": "A", "seed": 3, "exp_name": "ppo_seed3", "log_dir": "x/y", "at": "2026-03-04",
        "env_fn": "<function <lambda> at 0x7f3a>", "agent": {"lr": 0.1, "env_seed": 3},
    }  # fmt: skip
    logs_in("a", config=[config])
    assert side("logs").runs[0].facts["flags"] == {
        "env_id": "A", "exp_name": "ppo_seedN", "env_fn": "<function <lambda>>", "agent.lr": 0.1,
    }  # fmt: skip


def test_two_runs_of_one_seed_are_a_question():
    logs_in("2026-03-04_10-20-15", "2026-03-05_10-20-15", config=[{"env": "A", "seed": 1}] * 2)
    assert values(advised(refusal("logs"), "say so with")) == [1, 2]
    assert values("logs", restarts="replace") == [2]


@pytest.mark.parametrize("source", ["logs/PPO_{seed:%s}", "logs?seed=%s"])
def test_ranges_of_seeds(source):
    logs_in(*(f"PPO_{seed}" for seed in range(1, 13)))
    assert values(source % "1-3") == [1, 2, 3]
    assert values(source % "4,10-12") == [4, 10, 11, 12]
    assert "not a valid range of seeds" in refusal(source % "3-1")


def test_a_file_that_cannot_be_read_is_named():
    for seed, text in enumerate(['{"step": 1, "episode/score": 2}\n', '{"step": 1}\nnot json\n']):
        written(f"logs/seed{seed}/metrics.jsonl", text)
    assert "seed1/metrics.jsonl, line 2 is not JSON" in refusal("logs")


def test_other_tables_add_to_runs_and_never_fail_them():
    logs_in("seed1", "seed2")
    csv("logs/summary.csv", "seed,step,return", [("all", 1, 2)])
    csv("logs/seed1/losses.csv", "step,loss", [(1, 2)])
    written("logs/seed2/losses.csv", b"step,loss\n\xff")
    loaded = side("logs")
    assert [set(run.series(None)) for run in loaded.runs] == [{METRIC, "loss"}, {METRIC}]
    assert "logs/summary.csv" in message(loaded.findings[0])
    assert "seed2/losses.csv is not UTF-8" in refusal("logs", "loss")


def test_a_command_picks_an_experiment():
    logs_in("A-v1__ppo__1__100", "A-v1__ppo_lstm__1__100", "A-v1__dqn__1__100")
    assert (values("logs", command="ppo"), values("logs", command="lstm")) == ([1], [2])
    assert "It has: dqn, ppo, ppo_lstm" in refusal("logs", command="sac")


def test_a_stray_table_hides_no_runs():
    csv("logs/metrics.csv", f"step,{METRIC}", [(1, 9)])
    for seed in (1, 2):
        written(f"logs/seed{seed}/scores.jsonl", json.dumps({"step": 1, METRIC: seed}))
    assert values("logs") == [1, 2]
    assert "left out logs/metrics.csv" in message(side("logs").findings[0])


def test_names_that_are_environments():
    logs_in("ant_s1", "hopper_s1")
    assert list(read(advised(refusal("logs"), "environments, use"))) == [("ant", 1), ("hopper", 1)]


def test_files_of_one_run_have_the_same_keys_for_every_seed():
    for seed in (1, 2):
        for value, kind in enumerate(("train", "eval")):
            csv(f"logs/hop_seed{seed}_{kind}.csv", "step,episode_reward", [(1, value)])
    assert values("logs") == [1, 1]
