"""Trainers of language models, and the other libraries that log records in JSON or in text."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import harness
from tests.harness.made_up import write_events
from tests.harness.sources.files import EVENTS, advised, lines, read, refusal, side, written

CURVE = [[10, 20, 30], [0.25, 0.5, 0.75]]
POINTS = list(zip(*CURVE, strict=True))


def trainer_state(folder, steps, ends=False):
    history = []
    for step, reward in POINTS[:steps]:
        history.append({"epoch": step / 30, "grad_norm": 1.5, "reward": reward, "step": step})
        history.append({"epoch": step / 30, "eval_reward": -reward, "step": step})
    history += [{"epoch": 1.0, "step": 30, "train_loss": 0.1}] * ends
    state = {"global_step": 10 * steps, "log_history": history, "max_steps": 30}
    written(f"{folder}/trainer_state.json", json.dumps(state, indent=2))
    written(f"{folder}/config.json", '{"hidden_size": 8}')


@pytest.mark.parametrize("source", ["out", "out/seed{seed}", "out/seed{seed}/**/*_state.json"])
def test_the_trainers_state_is_read_once_from_its_last_copy(source):
    for seed in (1, 2):
        for steps, name in enumerate(("checkpoint-9", "checkpoint-20", "checkpoint-100"), 1):
            trainer_state(f"out/seed{seed}/{name}", steps)
    trainer_state("out/seed2", 3, ends=True)
    assert read(source) == {("env", 1): CURVE, ("env", 2): CURVE}
    assert read(source, "eval_reward")["env", 2][1] == [-0.25, -0.5, -0.75]


def test_a_checkpoints_number_is_no_seed():
    trainer_state("out/checkpoint-30", 3)
    trainer_state("other", 3, ends=True)
    Path("other/trainer_state.json").rename("other/grpo_seed4.json")
    assert read("out") == read("out/checkpoint-30/trainer_state.json") == {("env", 0): CURVE}
    assert read("other") == {("env", 4): CURVE}


def verl_console(name, wrap="{}"):
    rows = (
        f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - actor/lr(1e-4):1e-06 - "
        f"critic/score/mean:{wrap.format(score)} - timing_s/step:{9 - score}\rProgress: 1/3\n"
        for step, score in POINTS
    )
    noise = "loading a, b\nsizes: 1, 2, 3\n" * 10_000
    return written(name, f"{noise}{''.join(rows)}step:30 - val/acc@1:nan\nstep:40 - critic/sc")


def test_verls_console_and_file():
    verl_console("console/seed1.log")
    verl_console("console/seed2/slurm-17.out", "np.float64({})")
    for seed in (1, 2):
        rows = [{"step": step, "data": {"critic/score/mean": score}} for step, score in POINTS]
        lines(f"file/gsm8k_seed{seed}.jsonl", rows)
        lines(f"file/rollouts/{seed}.jsonl", [{"input": "q", "score": 1, "step": seed}])
    assert read("console") == read("file") == {("env", 1): CURVE, ("env", 2): CURVE}
    curves = side(verl_console("nohup")).runs[0].series(None)
    assert curves["actor/lr(1e-4)"].values.tolist() == [1e-6] * 3
    assert np.isnan(curves["val/acc@1"].values).tolist() == [True]


def test_console_logs_with_any_names_are_each_a_run():
    verl_console("logs/monday.log")
    verl_console("logs/tuesday.log")
    assert list(read(advised(refusal("logs"), "say so with")).values()) == [CURVE, CURVE]


@pytest.mark.parametrize("file", ["info", "metrics", "both"])
def test_sacred(file):
    for number, name in enumerate(("vdn", "vdn", "vdn2"), 1):
        boxed = [{"dtype": "float64", "py/object": "numpy.float64", "value": v} for v in CURVE[1]]
        info = {"test_return_mean": boxed, "test_return_mean_T": CURVE[0]}
        info |= {
            "episode": [1, 2, 3],
            "episode_T": [5, 6, 7],
            "norm": [{"py/reduce": []}],
            "norm_T": [1],
        }
        metrics = {"test_return_mean": {"steps": CURVE[0], "values": CURVE[1], "timestamps": []}}
        config = {"env": "sc2", "env_args": {"map_name": "3m"}, "name": name, "seed": 70 + number}
        written(f"sacred/{number}/config.json", json.dumps(config))
        written(f"sacred/{number}/info.json", json.dumps(info if file != "metrics" else {}))
        written(
            f"sacred/{number}/metrics.json", json.dumps({} if file == "info" else metrics, indent=2)
        )
    assert read(advised(refusal("sacred"), "as in")) == {("3m", 71): CURVE, ("3m", 72): CURVE}


def test_d3rlpy():
    for name in ("hop_1", "hop_2", "ant_1"):
        folder = f"logs/CQL_{name}_20260304102015"
        written(f"{folder}/environment.csv", "".join(f"{s // 10},{s},{v}\n" for s, v in POINTS))
        written(f"{folder}/critic_loss.csv", "1,10,7\n")
        written(f"{folder}/params.json", '{"gamma": 0.99}')
    expected = dict.fromkeys([("ant", 1), ("hop", 1), ("hop", 2)], CURVE)
    assert read("logs/CQL_{env_id}_{seed}_*") == expected
    assert read(advised(refusal("logs"), "environments, use")) == expected
    assert read("logs/*hop*", "critic_loss") == {("env", seed): [[10], [7]] for seed in (1, 2)}


ROWS = [{"seed": 1, "step": step, "value": value} for step, value in POINTS]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=1).replace("\n", "\r\n"),
        json.dumps({"results": {"curve": ROWS}, "authors": [{"name": "x"}]}),
        json.dumps({"seed": 1, "step": CURVE[0], "value": CURVE[1]}),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        "".join(map(json.dumps, ROWS)),
    ],
)
@pytest.mark.parametrize("name", ["side.json", "side.jsonl", "side.txt"])
def test_rows_anywhere_in_json(text, name):
    assert read(written(name, text)) == {("env", 1): CURVE}


def test_json_that_is_no_log_is_passed_over_and_a_cut_document_is_named():
    written("logs/seed1/curve.json", json.dumps(ROWS))
    written("logs/seed1/setup.json", '{"steps": 100, "layers": [{"width": 3}]}')
    written("logs/meta/info.json", '{"frames": 100}')
    assert read("logs") == {("env", 1): CURVE}
    assert not side("logs").findings
    assert "side.json, line 1 is not JSON" in refusal(written("side.json", json.dumps(ROWS)[:-9]))


@pytest.mark.parametrize(
    ("folder", "tag"),
    [
        ("Ant_04-10-20-1{}/summaries", "rewards/step"),
        ("26-03-04_10-20-15-12345{}_PPO", "Reward / Total reward (mean)"),
        ("ant_seed{}/.summary/0", "reward/reward"),
    ],
    ids=["rl_games", "skrl", "Sample Factory"],
)
def test_usual_returns_in_events(folder, tag):
    for seed in (1, 2):
        write_events(Path("runs", folder.format(seed), EVENTS), POINTS, tag)
    assert read("runs") == {("env", 1): CURVE, ("env", 2): CURVE}


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("step:{0}/30 val_loss:{1} train_time:9ms\nstep:{0}/30 loss:7", "val_loss"),
        ("[12:00:01] INFO iter {0}, lr 0.1, mean reward = {1}.", "reward"),
        ("{{'loss': '0.1', 'reward': '{1}', 'epoch': '{0}'}}", "reward"),
        ("| ep_rew_mean | {1} |\n| fps | 9 |\n| total_timesteps | {0} |", "ep_rew_mean"),
        ("Episode {0}\tScore: {1:e}", "Score"),
    ],
)
@pytest.mark.parametrize("source", ["logs", "logs/seed1.log"])
def test_text_that_is_not_understood_gets_a_pattern_that_reads_it(line, key, source):
    written("logs/seed1.log", "sizes: 1, 2\n" + "".join(line.format(*p) + "\n" for p in POINTS))
    _, pattern, _, metric = shlex.split(re.search("--log-pattern.*", refusal(source))[0])
    assert metric == key
    (curve,) = (
        harness.compare(source, source, metric=key, log_pattern=pattern).envs[0].after.good.values()
    )
    assert np.array(curve).tolist() == CURVE
