"""Each library's logs, in the layout that it leaves them in."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import UserError
from tests.harness.made_up import METRIC, write_events
from tests.harness.project import curvediff, report
from tests.harness.sources.files import EVENTS, advised, both, csv, read, refusal, side, written


def test_evaluation_logs_stay_out_of_the_training_curve():
    for name, score in (("0.monitor.csv", 1), ("eval/monitor.csv", 9), ("test.monitor.csv", 7)):
        written(f"logs/1/{name}", f"r,l,t\n{score},1,1\n")
    assert read("logs/{seed}") == {("env", 1): [[1], [1]]}
    assert read("logs/{seed}", metric="eval/r") == {("env", 1): [[1], [9]]}
    write_events(Path("tb/1/train", EVENTS), [(1, 1), (2, 1), (3, 1)])
    write_events(Path("tb/1/eval", EVENTS), [(2, 9), (3, 9)], started=1)
    with pytest.raises(UserError, match="not one run"):
        read("tb/{seed}")


def test_monitor_files_of_one_run_are_merged_by_time():
    for index, rows in enumerate(["1,10,1\n3,30,3", "2,20,1"]):
        header = json.dumps({"t_start": 100.0 + index, "env_id": "Acrobot-v1"})
        written(f"logs/seed4/{index}.monitor.csv", f"#{header}\nr,l,t\n{rows}\n")
    assert read("logs") == {("Acrobot-v1", 4): [[10, 30, 60], [1, 2, 3]]}


ZOO_ARGS = """!!python/object/apply:collections.OrderedDict
- - [algo, {algo}]
  - [env, ALE/Pong-v5]
  - [n_timesteps, -1]
  - [seed, {seed}]
  - [log_folder, logs]
"""
ZOO_CONFIG = """!!python/object/apply:collections.OrderedDict
- - [n_timesteps, 1000]
  - [policy_kwargs, {activation_fn: !!python/name:torch.nn.ReLU ''}]
  - [trap, !!python/object/apply:os.mkdir [made]]
"""


def zoo_run(root, algo, number):
    folder = Path(root, algo, f"ALE-Pong-v5_{number}")
    csv(folder / "0.monitor.csv", '#{"t_start": 1.0, "env_id": "None"}\nr,l,t', [(1, 10, 1)])
    write_events(
        folder / "ALE-Pong-v5" / f"{algo.upper()}_1" / EVENTS, [(10, 2)], "rollout/ep_rew_mean"
    )
    np.savez(folder / "evaluations.npz", timesteps=[10], results=[[2, 4]], ep_lengths=[[5, 5]])
    written(folder / "ALE-Pong-v5/args.yml", ZOO_ARGS.format(algo=algo, seed=1000 + number))
    written(folder / "ALE-Pong-v5/config.yml", ZOO_CONFIG)


def test_the_rl_zoo():
    zoo_run("logs", "ppo", 1)
    for metric, value in ((None, 1), ("rollout/ep_rew_mean", 2), ("eval/mean_reward", 3)):
        assert read("logs", metric) == {("ALE/Pong-v5", 1001): [[10], [value]]}
    flags = side("logs").runs[0].facts["flags"]
    assert (flags["n_timesteps"], flags["policy_kwargs.activation_fn"]) == (1000, "torch.nn.ReLU")
    assert not Path("made").exists()
    assert list(read("logs/ppo/{env_id}_{seed:1-3}")) == [("ALE/Pong-v5", 1)]


def test_the_zoos_algorithms_are_cases():
    for root, algo in (("before", "ppo"), ("after", "ppo"), ("after", "dqn")):
        zoo_run(root, algo, 1)
    before, after = both("before", "after")
    assert list(before.by_case()) == ["ppo/ALE/Pong-v5"]
    assert list(after.by_case()) == ["dqn/ALE/Pong-v5", "ppo/ALE/Pong-v5"]
    assert list(read("after", command="dqn")) == [("ALE/Pong-v5", 1001)]


def test_stable_baselines3s_own_loggers():
    import gymnasium
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.monitor import Monitor

    for kind in ("csv", "json", "tensorboard"):
        logger = configure(f"{kind}/seed1", [kind])
        for step in (100, 200):
            logger.record("rollout/ep_rew_mean", step / 100)
            logger.record("time/total_timesteps", step, exclude="tensorboard")
            logger.dump(step)
        logger.close()
        assert read(kind) == {("env", 1): [[100, 200], [1, 2]]}

    # Told not to overwrite, Monitor writes no header, even to a new file.
    with Monitor(gymnasium.make("Pendulum-v1"), "bare/seed1/0", override_existing=False) as env:
        env.reset(seed=0)
        total = sum(env.step([0.0])[1] for _ in range(200))
    assert read("bare") == {("env", 1): [[200], [pytest.approx(total)]]}


def test_evaluations_are_never_unpickled():
    Path("logs/seed1").mkdir(parents=True)
    ragged = np.array([[1], [2, 3]], object)
    np.savez("logs/seed1/evaluations.npz", timesteps=[1, 2], results=[[1], [2]], successes=ragged)
    assert read("logs") == {("env", 1): [[1, 2], [1, 2]]}
    assert "pickled" in refusal("logs", "eval/success_rate")
    written("logs/seed1/evaluations.npz", "cut off")
    assert "evaluations.npz cannot be read" in refusal("logs")


def rllib_trial(name, **params):
    folder = Path("ray_results/PPO_2026-03-04_10-20-15", name)
    # The CSV keeps the columns of the first result, in which no episode had ended.
    csv(
        folder / "progress.csv",
        "num_env_steps_sampled_lifetime,training_iteration",
        [(400, 1), (800, 2)],
    )
    results = [{"env_runners": {}}, {"env_runners": {"episode_return_mean": 5}}]
    lines = [
        json.dumps(r | {"num_env_steps_sampled_lifetime": 400 * n, "config": params})
        for n, r in enumerate(results, 1)
    ]
    written(folder / "result.json", "\n".join(lines) + "\n")
    written(folder / "params.json", json.dumps({"env": "corridor", "seed": None} | params))


@pytest.mark.parametrize(
    "name",
    [
        "PPO_corridor_a1b2c_0000{0}_{0}_2026-03-04_10-20-1{0}",
        "PPO_corridor_{0}_2018-08-21_02-43-09SiGL4s",
    ],
)
def test_rllibs_trials(name):
    for trial in (0, 1):
        rllib_trial(name.format(trial), use_critic=True)
    assert read("ray_results") == {("corridor", seed): [[800], [5]] for seed in (1, 2)}
    rllib_trial(name.format(2), use_critic=False)
    assert len(read(advised(refusal("ray_results"), "as in"))) == 2


def test_spinning_up_scores_the_test_episodes_where_there_are_any():
    for seed in (0, 10):
        folder = Path(f"data/sac_hop/sac_hop_s{seed}")
        written(
            folder / "progress.txt",
            "Epoch\tAverageEpRet\tAverageTestEpRet\tTotalEnvInteracts\tTime\n1\t2\t3\t4000\t9.5\n",
        )
        written(folder / "config.json", json.dumps({"exp_name": "sac_hop", "seed": seed}))
    assert read("data/sac_hop") == {("env", seed): [[4000], [3]] for seed in (0, 10)}


def test_drq_v2s_hydra_folders():
    for seed in (1, 2):
        folder = Path(f"exp_local/2026.03.04/10201{seed}_task=cheetah_run,seed={seed}")
        csv(
            folder / "eval.csv",
            "episode,episode_reward,frame,step",
            [(0, 9, 0, 0), (4, 9, 4000, 2000)],
        )
        csv(folder / "train.csv", "episode,episode_reward,frame,step", [(1, 1, 1000, 500)])
        written(
            folder / ".hydra/config.yaml",
            f"task_name: cheetah_run\nseed: {seed}\nagent:\n  lr: 1e-4\n",
        )
    assert read("exp_local") == {("cheetah_run", seed): [[0, 4000], [9, 9]] for seed in (1, 2)}
    assert "--metric train/episode_reward" in refusal("exp_local", "episode_reward")
    assert read("exp_local", "train/episode_reward")["cheetah_run", 1] == [[1000], [1]]


def test_json_lines():
    lines = [
        '{"step": 5, "loss": NaN, "note": "x", "list": [1]}',
        '{"episode": {"score": 2}}',
        "",
        '{"step": 9, "epis',
    ]
    written("logs/seed1/metrics.jsonl", "\n".join(lines))
    curves = side("logs").runs[0].series(None)
    assert set(curves) == {"loss", "episode/score"}
    np.testing.assert_array_equal(
        [curves["loss"], curves["episode/score"]], [[[5], [np.nan]], [[5], [2]]]
    )


def test_torchrls_scalars():
    for name in ("PPO_Hop-v0_9f3ab2c1_26_03_04-10_20_15", "PPO_Hop-v0_01234567_26_03_04-10_20_16"):
        written(f"logs/{name}/scalars/train/reward.csv", "1000,1.5\n2000,2.5\n")
        written(f"logs/{name}/scalars/loss.csv", "0,what\n")
    assert read("logs") == {("Hop-v0", seed): [[1000, 2000], [1.5, 2.5]] for seed in (1, 2)}


def test_downloads_from_tensorboard():
    for name in ("run-PPO_1-tag-rollout_ep_rew_mean", "run-PPO_1-tag-train_loss"):
        csv(f"old/{name}.csv", "Wall time,Step,Value", [(1.7e9, 10, len(name))])
    assert read("old") == read("old", "rollout/ep_rew_mean") == {("env", 1): [[10], [33]]}
    assert "Pick a key" in refusal("old/*loss.csv")
    assert read("old/*loss.csv", "Value") == {("env", 1): [[10], [24]]}
    csv("new/PPO_2.csv", "Wall time,Step,Value", [(1.7e9, 10, 5)])
    assert read("new") == {("env", 2): [[10], [5]]}


def chart(*names, axis="global_step"):
    keys = [key + end for key in ("_step", METRIC) for end in ("", "__MIN", "__MAX")]
    header = ",".join(
        f'"{column}"' for column in [axis, *(f"{n} - {k}" for n in names for k in keys)]
    )
    rows = [
        [10 * (n + 1), *(f'"{n}"' if name == own else '""' for name in names for _ in keys)]
        for n, own in enumerate(names)
    ]
    return csv("export.csv", header, rows)


def test_charts_exported_from_wandb():
    assert read(chart("A__ppo__1__100", "A__ppo__2__100")) == {
        ("A", 1): [[10], [0]],
        ("A", 2): [[20], [1]],
    }
    assert list(read(chart("brave-sun-3", "calm-sea-4"))) == [("env", 3), ("env", 4)]
    message = refusal(chart("A__dqn__1__100", "A__ppo__1__100", "A__ppo__2__101"))
    assert list(read(advised(message, "such as"))) == [("A", 1), ("A", 2)]
    assert "Turn grouping off" in refusal(chart("exp_name: ppo"))
    assert "against steps" in refusal(chart("A__ppo__1__100", axis="Relative Time (Process)"))


def test_wandbs_own_files():
    import wandb

    for seed, passes_step in ((1, True), (2, False)):
        config = {"env_id": "Hop-v0", "seed": seed, "optim": {"lr": 0.1}}
        with wandb.init(mode="offline", config=config, dir=".") as run:
            for n in range(1, 301):
                if not passes_step:
                    run.log({"global_step": 10 * n})
                run.log({METRIC: n, "note": "x" * 200}, step=10 * n if passes_step else None)
    wandb.teardown()
    whole = [[*range(10, 3001, 10)], [*range(1, 301)]]
    assert read("wandb") == read(".") == {("Hop-v0", 1): whole, ("Hop-v0", 2): whole}
    assert side(".").runs[0].facts["flags"] == {"env_id": "Hop-v0", "optim.lr": 0.1}

    path = min(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime)
    data = path.read_bytes()
    path.write_bytes(data[:70_000])
    assert 0 < len(read("wandb")["Hop-v0", 1][0]) < 300
    path.write_bytes(data[:70_000] + b"?" * 9 + data[70_009:])
    assert "is damaged at byte" in refusal("wandb")
    path.write_bytes(data[:6] + b"\1" + data[7:])
    assert "wandb sync" in refusal("wandb")


def test_what_a_script_printed():
    pattern = r"step (?P<step>[\d,]+): (?P<value>\S+)( loss (?P<loss>\S+))?"
    written(
        "logs/seed1.out",
        "hello\n\x1b[32mstep 1,000: 1.5\x1b[0m loss 3\nstep 2,000: -2e1\rstep 3,000: 1",
    )
    assert read("logs", log_pattern=pattern) == {("env", 1): [[1000, 2000], [1.5, -20]]}
    assert read("logs", "loss", log_pattern=pattern) == {("env", 1): [[1000], [3]]}
    assert "matches nothing" in refusal("logs", log_pattern=pattern.replace("step ", "iter "))
    written("logs/seed1.out", "step 1: high\n")
    assert "line 1: log_pattern finds" in refusal("logs", log_pattern=pattern)


def test_wall_time():
    write_events(Path("events/seed1", EVENTS), [(10, 1), (20, 2)], started=1.7e9)
    csv("table/seed1/progress.csv", f"step,{METRIC},time/time_elapsed", [(10, 1, 0), (20, 2, 1)])
    csv("monitor/seed1/monitor.csv", "r,l,t", [(1, 10, 0), (2, 10, 1)])
    for kind in ("events", "table", "monitor"):
        assert read(kind, wall_time=True) == {("env", 1): [[0, 1], [1, 2]]}
    csv("table/seed1/progress.csv", f"step,{METRIC}", [(10, 1)])
    assert "does not say when" in refusal("table", wall_time=True)


def test_the_sides_share_a_return_where_they_can_and_ask_where_kinds_differ():
    def keys(before, after):
        for name, header in (("before", before), ("after", after)):
            csv(f"{name}/seed1/progress.csv", f"step,{header}", [[1] * (2 + header.count(","))])
        return [loaded.metrics["env"][0].key for loaded in both("before", "after")]

    assert (
        keys("rollout/ep_rew_mean,eval/mean_reward", "eval/mean_reward") == ["eval/mean_reward"] * 2
    )
    assert keys(METRIC, "rollout/ep_rew_mean") == [METRIC, "rollout/ep_rew_mean"]
    with pytest.raises(
        UserError, match=f"--before-metric {METRIC} --after-metric eval/mean_reward"
    ):
        keys(METRIC, "eval/mean_reward")


def test_one_library_against_another():
    for seed in (1, 2, 3):
        for name, level in (("ppo", 200), ("dqn", 5)):
            points = [(100 * n, level + seed) for n in range(1, 21)]
            write_events(Path(f"cleanrl/Hop-v0__{name}__{seed}__1700000000", EVENTS), points)
        rows = [(n, 100 * n, 100 + seed) for n in range(1, 21)]
        csv(f"sb3/Hop-v0/PPO_{seed}/progress.csv", "step,seen,rollout/ep_rew_mean", rows)
    flags = "--before-command ppo --after-step-key seen --after-metric rollout/ep_rew_mean"
    curvediff("compare", "cleanrl", "sb3", *flags.split(), "--out", "out", expect=1)
    (case,) = report()["envs"]
    assert case["metric"] == f"{METRIC} / rollout/ep_rew_mean"
    assert case["final"]["relative"] == pytest.approx(-100 / 202)
