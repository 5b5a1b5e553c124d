"""The planner, from tables of records: no git, no store and no process."""

import itertools
from dataclasses import replace

import pytest

from harness.planning.hardware import cases_on_different_gpus
from harness.planning.reuse import CacheState, Target, plan_runs, select
from harness.planning.seeds import plan_round
from harness.store.record import Fingerprint, FingerprintMismatch, Outcome, RunRecord, RunSpec

BEGAN, NEW = "5", "9"
SPEC = RunSpec("train", "A", 0, tree_hash="tree", code_hash="code", describe="v2", commit="c2")
OTHER_COMMIT = dict(tree_hash="old", code_hash="old", describe="v1", commit="c1")
UPGRADE = (FingerprintMismatch("packages", "torch", "2.0"),)
IDS = itertools.count()


def run(seed=1, status="finished", created="1", **changes):
    record = RunRecord(str(next(IDS)), created, [], SPEC, Fingerprint(trace="trace"))
    return record.with_(seed=seed, outcome=Outcome(status), **changes)


def target(cases="A", **target_options):
    return Target({case: replace(SPEC, env_id=case) for case in cases}, BEGAN, **target_options)


@pytest.mark.parametrize(
    ("record", "target_options", "is_reused"),
    [
        (run(), {}, True),
        (run(status="running"), {}, True),
        (run(status="crashed"), {}, False),
        (run(status="crashed", created=NEW), {}, True),  # it has just failed again
        (run(status="cancelled"), {}, False),
        (run(command="train --lr 1"), {}, False),
        (run(arguments="--ablate"), {}, False),
        (run(directory="below"), {}, False),
        (run(suite_variables={"X": "1"}), {}, False),
        (run(scripts="edited"), {}, False),
        (run(**OTHER_COMMIT), {"borrows": True}, False),  # not before it has been tried
        (run(tree_hash="with other docs"), {}, True),
        (run(tree_hash="with other docs", trace=None), {}, False),
        (run(), {"fresh": True}, False),
        (run(created=NEW), {"fresh": True}, True),
        (run(), {"renewed_cases": ["A"]}, False),
        (run(), {"renewed_slots": [("A", 1)]}, False),
        (run(), {"lowest_seed": 2}, False),
        (run(), {"is_launch": True}, True),
        (run(tree_hash="with other docs"), {"is_launch": True}, False),
        (run(environment_hash="other"), {"is_launch": True}, False),
        (run(), {"is_launch": True, "tags": ["mine"]}, False),
        (run(tags=["mine"], environment_hash="x"), {"is_launch": True, "tags": ["mine"]}, True),
    ],
)
def test_which_run_is_reused(record, target_options, is_reused):
    plan = plan_runs(select(target(**target_options), CacheState([record])), [("A", 1)])
    assert (plan.starts, plan.keeps) == (
        ([], {("A", 1): record}) if is_reused else ([("A", 1)], {})
    )


def test_a_doubt_stops_a_check_but_not_a_launch_nor_a_run_of_this_process():
    cache = CacheState([record := run()], {record.id: UPGRADE})
    assert not select(target(), cache).runs
    assert select(target(is_launch=True), cache).runs
    assert select(target(), replace(cache, started_here=[record.id])).runs


def test_a_new_failure_is_not_hidden_by_an_old_success():
    records = [run(), failed := run(status="crashed", created=NEW)]
    assert select(target(), CacheState(records)).runs == {("A", 1): failed}


def carried(retried, mismatches=UPGRADE, old=None, **target_options):
    """The seeds that count, of five stored ones a case. `retried` says which have repeated."""
    cases = sorted({case for case, _ in retried})
    stored = {(c, s): run(s, env_id=c, **old or {}) for c in cases for s in range(1, 6)}
    again = {(case, seed): run(seed, env_id=case, created=NEW) for case, seed in retried}
    cache = CacheState(
        [*stored.values(), *again.values()],
        {record.id: mismatches for record in stored.values()},
        {(stored[slot].id, again[slot].id): repeats for slot, repeats in retried.items()},
    )
    return len(select(target(cases, **target_options), cache).runs) == len(stored)


THREE = {("A", 1): True, ("A", 2): True, ("A", 3): True}


@pytest.mark.parametrize(
    ("retried", "options", "is_carried"),
    [
        (THREE, {}, True),
        (THREE | {("A", 4): False}, {}, False),
        ({("A", 1): True, ("A", 2): True}, {}, False),
        ({("A", 1): True, ("B", 2): True, ("C", 3): True}, {}, True),
        ({("A", 1): True, ("B", 1): True, ("C", 1): True}, {}, False),
        (
            {("A", 1): True},
            {"mismatches": (FingerprintMismatch("file", "a.py", is_cosmetic=True),)},
            True,
        ),
        (THREE, {"old": OTHER_COMMIT}, False),
        (THREE, {"old": OTHER_COMMIT, "borrows": True}, True),
        (THREE, {"old": OTHER_COMMIT, "borrows": True, "under_test": ["c1"]}, False),
        (THREE, {"old": OTHER_COMMIT | {"describe": "v1-dirty-1"}, "borrows": True}, False),
        (THREE, {"fresh": True}, False),
    ],
)
def test_when_doubtful_runs_carry_over(retried, options, is_carried):
    assert carried(retried, **options) == is_carried


def first_round(base, head=None, counts=None, verification_seeds=3, mismatches=()):
    """`base` and `head` have a score for each slot; None is a crash."""
    counts, scores, sides = counts or {"A": 1}, {}, []
    for side in (base, head or {}):
        runs = [
            run(s, "crashed" if v is None else "finished", env_id=c) for (c, s), v in side.items()
        ]
        scores |= {record.id: value for record, value in zip(runs, side.values(), strict=True)}
        cache = CacheState(runs, {record.id: mismatches for record in runs if side is base})
        sides.append(select(target(counts), cache))
    return plan_round(*sides, counts, scores, 1, verification_seeds)


STORED = {("A", seed): score for seed, score in enumerate([40, 0, 50, 90, 60], 1)}


@pytest.mark.parametrize(
    ("arguments", "base_starts", "head_starts"),
    [
        (dict(base={}), [1], [1]),
        (dict(base=STORED), [], [4]),
        (dict(base=STORED, head={("A", 4): 90}), [], [2, 3]),  # the worst, and a middling one
        (dict(base=STORED, head={("A", 4): 90}, verification_seeds=1), [], []),
        (dict(base=STORED, head={("A", 4): 10}), [], []),
        (dict(base=STORED, counts={"A": 7}), [6, 7], [1, 2, 3, 4, 5, 6, 7]),
        (dict(base=STORED, mismatches=UPGRADE), [2, 3, 4], [4]),
        (dict(base=STORED | {("A", 9): None}), [9], [4]),
    ],
)
def test_which_seeds_start(arguments, base_starts, head_starts):
    plan = first_round(**arguments)
    assert [[seed for _, seed in side.starts] for side in (plan.base, plan.head)] == [
        base_starts,
        head_starts,
    ]


def test_a_stored_seed_that_differs_always_comes_along():
    plan = first_round(STORED, {("A", 4): 90, ("A", 5): 1})
    assert (plan.has_work, list(plan.head.keeps)) == (False, [("A", 4), ("A", 5)])


@pytest.mark.parametrize("stored", [0, 20])
def test_cases_get_different_seeds(stored):
    base = {(case, seed): seed for case in "ABC" for seed in range(1, stored + 1)}
    starts = first_round(base, counts=dict.fromkeys("ABC", 5)).head.starts
    assert len({seed for _, seed in starts}) == len(starts) == 15


OTHER_CPU = (FingerprintMismatch("hardware", "cpu", "other"),)
EDITED = (*OTHER_CPU, FingerprintMismatch("file", "train.py"))


def round_elsewhere(
    mismatches=OTHER_CPU, head=1, within=True, retried=(2, 3, 4), old=None, **target_options
):
    """STORED does not repeat here, where each seed scores 0.5, and `head` on the head."""
    stored = {seed: run(seed, **old or {}) for _, seed in STORED}
    again, heads = ({seed: run(seed, created=NEW) for seed in retried} for _ in range(2))
    pairs = tuple((stored[seed].id, again[seed].id) for seed in retried)
    cache = CacheState(
        [*stored.values(), *again.values()],
        {record.id: mismatches for record in stored.values()},
        dict.fromkeys(pairs, False),
        {pairs: within} if within is not None else {},
    )
    scores = {stored[seed].id: score for (_, seed), score in STORED.items()}
    scores |= {r.id: 0.5 for r in again.values()} | {r.id: head for r in heads.values()}
    base = select(target(borrows=True, tracked=["train.py"], **target_options), cache)
    plan = plan_round(base, select(target(), CacheState([*heads.values()])), {"A": 3}, scores, 1)
    return plan.base.starts, [s for s, r in stored.items() if r in plan.base.keeps.values()]


@pytest.mark.parametrize(
    ("arguments", "starts", "kept"),
    [
        ({}, [], [1, 2, 3, 4, 5]),  # with the best and the worst, which ran again
        (dict(head=0.5), [], []),  # so that the sides can be identical
        (dict(within=False), [], []),
        (dict(within=None, retried=[4]), [2, 3], []),
        (
            dict(mismatches=(FingerprintMismatch("variable", "ATEN_CPU_CAPABILITY"),)),
            [],
            [1, 2, 3, 4, 5],
        ),
        (dict(mismatches=(*OTHER_CPU, FingerprintMismatch("hardware", "visible_gpus"))), [], []),
        (dict(mismatches=OTHER_CPU + UPGRADE), [], []),
        (dict(mismatches=EDITED, old=OTHER_COMMIT), [], []),
        (dict(mismatches=EDITED, old=OTHER_COMMIT | {"reused_for": ["tree"]}), [], [1, 2, 3, 4, 5]),
        (
            dict(mismatches=EDITED[1:], old=OTHER_COMMIT | {"reused_for": ["tree"]}),
            [],
            [1, 2, 3, 4, 5],
        ),
        (dict(mismatches=EDITED[1:], old=OTHER_COMMIT), [], []),
        (dict(renewed_cases=["A"], retried=(1, 3, 5)), [], [2, 4]),
    ],
)
def test_when_runs_that_do_not_repeat_are_kept(arguments, starts, kept):
    assert round_elsewhere(**arguments) == ([("A", seed) for seed in starts], kept)


@pytest.mark.parametrize(
    ("base_gpus", "head_score", "cases"),
    [(["V100"], 2, ["A"]), (["V100"], 1, []), (["V100", "H100"], 2, [])],
)
def test_sides_that_share_no_gpu_model_are_noticed(base_gpus, head_score, cases):
    base = [run(seed).with_(hardware={"gpu": gpu}) for seed, gpu in enumerate(base_gpus, 1)]
    head = run(1).with_(id="head", hardware={"gpu": "H100"})
    scores = {record.id: 1 for record in base} | {"head": head_score}
    assert cases_on_different_gpus(base, [head], scores) == cases
