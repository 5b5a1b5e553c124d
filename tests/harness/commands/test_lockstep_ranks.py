"""`check --expect same` on real ranks, which meet over gloo on loopback."""

from pathlib import Path

import psutil
import pytest

from tests.harness.commands.test_lockstep import SAME, check
from tests.harness.probe.test_lockstep import edited
from tests.harness.project import report

pytestmark = pytest.mark.slow

EXAMPLE = (Path(__file__).parents[3] / "docs/examples/reinforce_ranks.py").read_text()
# Forking saves each rank the import of torch. The fixed port is the same on both sides.
LAUNCHER = """import os, runpy, torch, torch._dynamo
RANKS = 2

def run(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    runpy.run_path("train.py")

torch.multiprocessing.start_processes(run, nprocs=RANKS, start_method="fork")
"""
TORCHRUN = "-m torch.distributed.run --master-port 29500 --nproc-per-node 2 train.py"
FOUR_STEPS = 'steps", type=int, default=1', 'steps", type=int, default=4'
UNSYNCHRONIZED = "sum_over_ranks(*moments)", "moments"
STEP = "    optimizer.step()\n"


def check_ranks(project, *edits, ranks=(2, 2), before=(), command="launch.py", expect):
    suite = f'command = "python {command} --updates 8"\nenv_ids = ["CartPole-v1"]\n'
    Path("suite.toml").write_text(suite + 'metric = "episodic_return"\n')
    Path("train.py").write_text(source := edited(EXAMPLE, before))
    Path("launch.py").write_text(LAUNCHER.replace("RANKS = 2", f"RANKS = {ranks[0]}"))
    project.commit("a learner")
    Path("train.py").write_text(edited(source, edits))
    Path("launch.py").write_text(LAUNCHER.replace("RANKS = 2", f"RANKS = {ranks[1]}"))
    check(*SAME, "--max-seeds", "1", expect=expect)
    return report()["computation"]


def test_two_ranks_under_torchrun_accumulate_the_same_update(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    computation = check_ranks(project, FOUR_STEPS, command=TORCHRUN, expect=0)
    assert (computation["status"], computation["updates"]) == ("rounding", 8)
    assert (computation["ranks"], computation["rank_drift"]) == ({"base": 2, "head": 2}, [])


@pytest.mark.parametrize("ranks", [(1, 2), (2, 1)])
def test_the_same_global_batch_passes_on_another_number_of_ranks(project, ranks):
    computation = check_ranks(project, ranks=ranks, expect=0)
    assert (computation["status"], computation["updates"]) == ("rounding", 8)


def test_a_mean_of_each_ranks_mean_is_changed(project):
    own_mean = ".sum() * ranks / samples", ".mean()"
    first = check_ranks(project, ranks=(1, 2), before=[own_mean], expect=5)["first_difference"]
    assert (first["update"], first["quantity"], first["where"]) == (1, "gradient", "launch.py:2")


def test_another_global_batch_is_inconclusive(project):
    more_data = "range(args.episodes)[rank::ranks]", "range(args.episodes * ranks)[rank::ranks]"
    check_ranks(project, ranks=(1, 2), before=[more_data], expect=3)
    assert "do not train on the same global batch" in report()["sentence"]


def test_a_bug_on_the_second_rank_alone_is_seen(project):
    edit = STEP, STEP + "    network[0].bias.data += 0.1 * (rank == 1 and update == 3)\n"
    computation = check_ranks(project, edit, expect=5)
    assert (computation["first_difference"]["update"], computation["rank_drift"]) == (
        4,
        [{"side": "head", "update": 4, "normalizer": None}],
    )


def test_a_difference_stands_although_the_ranks_then_wait_for_each_other(project):
    same_episodes = "range(args.episodes)[rank::ranks]", "range(args.episodes)[::ranks]"
    first = check_ranks(project, same_episodes, expect=5)["first_difference"]
    assert "[::ranks]" in first["line"]


def test_a_normalizer_that_is_not_synchronized_is_named(project):
    check_ranks(project, ranks=(1, 2), before=[UNSYNCHRONIZED], expect=5)
    sentence = "The head's ranks drift apart in the statistics of their normalizer Normalizer"
    assert sentence in report()["sentence"]


def test_dropout_makes_different_accumulation_incomparable(project):
    dropout = "nn.Tanh(),", "nn.Tanh(), nn.Dropout(0.5), nn.Linear(32, 32), nn.Dropout(0.5),"
    check_ranks(project, FOUR_STEPS, ranks=(1, 1), before=[dropout], expect=3)
    assert "turn dropout off" in report()["sentence"]


@pytest.mark.parametrize(
    ("fault", "status"),
    [("1 / 0", 4), ("os.kill(os.getpid(), 9)", 4), ("__import__('time').sleep(999)", 3)],
    ids=["crash", "kill", "hang"],
)
def test_a_fault_on_one_rank_ends_all_of_them(project, fault, status):
    check_ranks(project, (STEP, STEP + f"    rank and update == 3 and {fault}\n"), expect=status)
    processes = psutil.process_iter(["environ"])
    run_folders = [(p.info["environ"] or {}).get("CURVEDIFF_RUN_DIR", "") for p in processes]
    assert not [folder for folder in run_folders if folder.startswith(str(Path.cwd()))]


def test_sharded_parameters_are_refused(project):
    zero = "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\noptimizer = Zero("
    shard = (
        "optimizer = torch.optim.Adam(model.parameters(),",
        zero + "model.parameters(), torch.optim.Adam,",
    )
    check_ranks(project, ("import os", "import os  # a comment"), before=[shard], expect=0)
    assert "Only the logs were compared" in report()["sentence"]
    assert "only a shard of the parameters (ZeRO)" in report()["sentence"]
