"""Measure how often the verdict is wrong and how many runs it takes, by planting known drops.

    python -m benchmark.calibrate TABLE [POOL ...] [--trials 300]

A pool is a CSV of env_id,seed,step,value, or a tag, with at least 10 seeds of one method for each
environment. --envs chooses the rows of `rounds`, and --plants those of `rounds` and `fixed`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np
import tyro

import harness
from benchmark.pools import (
    SHAPES,
    Pool,
    Rng,
    correlated_pool,
    load_pool,
    lowered,
    made_up_pool,
    planted,
    resampled,
    shuffled,
)
from benchmark.replay import MAX_SEEDS, Outcome, Replay, plain
from harness.base.runs import Curve
from harness.base.suite import Gate
from harness.judging.inference import MeanDifference
from harness.judging.policy import policy_for
from harness.judging.sameness import within_spread
from harness.judging.scores import FINAL, final_score
from harness.judging.sides import judge
from harness.planning.reuse import VERIFICATION_SEEDS
from harness.planning.seeds import choose_seeds

BASELINE = 40
# A task is noisy if its final scores' standard deviation is above this fraction of the mean.
NOISY = 0.1
CHECKS_OF_A_BASELINE = 20
ROUND_COLUMNS = ("Pass", "Regression", "New runs an env", "Watched")
ROUNDS_PLANTS = ("nothing", "10% on all", "50% on one", "a third collapse")
FIXED_PLANTS = ("nothing", "20% on all", "50% on one", "half as fast")
NAIVE_RULES = ("Mean", "Bands", "Bootstrap", "Welch")

Table = Iterator[Sequence[object]]  # The first row is the header.


def pick_envs(pools: list[Pool], envs: int, rng: Rng) -> Pool:
    """Pick one pool at random, and return this many of its environments."""
    large_enough = [pool for pool in pools if len(pool) >= envs]
    if not large_enough:
        raise harness.UserError(f"This table needs a pool with {envs} environments.")
    pool = large_enough[rng.integers(len(large_enough))]
    return {name: pool[name] for name in map(str, rng.choice(list(pool), envs, replace=False))}


def draw(pool: Pool, seeds: int, rng: Rng) -> Pool:
    return {case: resampled(curves, seeds, rng) for case, curves in pool.items()}


def advised(pool: Pool, stored: int, rng: Rng) -> Replay:
    return Replay({"return": draw(pool, max(stored, MAX_SEEDS), rng)}, stored).as_advised()


def check(replay: Replay, head: Pool, plant: str, rng: Rng) -> Outcome:
    return replay.check({"return": planted(head, plant, replay.first_gated, rng)})


def share(verdicts: Sequence[str], verdict: str) -> str:
    return f"{verdicts.count(verdict) / len(verdicts):.1%}"


def summary(outcomes: Sequence[Outcome]) -> list[str]:
    verdicts, runs, watched = zip(*outcomes, strict=True)
    rates = [share(verdicts, verdict) for verdict in ("pass", "regression")]
    return [*rates, f"{np.mean(runs):.1f}", f"{np.mean(watched):.0%}"]


def planted_rows(
    pick: Callable[[], Pool], plants: Sequence[str], trials: int, rng: Rng
) -> Iterator[list[str]]:
    """Yield a summary row for each planted change. Each trial draws a new baseline and heads."""
    outcomes: dict[str, list[Outcome]] = {plant: [] for plant in plants}
    for _ in range(trials):
        pool = pick()
        replay = advised(pool, BASELINE, rng)
        for plant in plants:
            outcomes[plant].append(check(replay, draw(pool, MAX_SEEDS, rng), plant, rng))
    return ([plant, *summary(results)] for plant, results in outcomes.items())


def rounds(
    pools: list[Pool], trials: int, rng: Rng, sizes: Sequence[int], plants: Sequence[str]
) -> Table:
    """Tabulate `check` against a stored baseline, for each suite size and planted change."""
    yield "Envs", "Planted", *ROUND_COLUMNS
    for envs in sizes:
        for row in planted_rows(partial(pick_envs, pools, envs, rng), plants, trials, rng):
            yield envs, *row


def shapes(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate `check` on synthetic scores from each of the distributions in `SHAPES`."""
    yield "Scores", "Planted", *ROUND_COLUMNS
    plants = "nothing", "10% on all", "50% on one"
    for shape in SHAPES:
        pick = partial(pick_envs, [made_up_pool(shape, 3, rng)], 3, rng)
        for row in planted_rows(pick, plants, trials, rng):
            yield shape, *row


def baselines(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate how much error rates vary between baselines, for each baseline size."""
    yield "Baseline", *ROUND_COLUMNS, "Baselines that pass under half", "That alarm on a fifth"
    suites = [pick_envs(pools, 3, rng) for _ in range(trials)]
    for stored in (10, 20, 40):
        outcomes = []
        for pool in suites:
            replay = advised(pool, stored, rng)
            heads = (draw(pool, MAX_SEEDS, rng) for _ in range(CHECKS_OF_A_BASELINE))
            outcomes += [check(replay, head, "nothing", rng) for head in heads]
        verdicts = np.reshape([outcome.verdict for outcome in outcomes], (trials, -1))
        seldom_pass = (verdicts == "pass").mean(1) < 0.5
        often_alarm = (verdicts == "regression").mean(1) >= 0.2
        yield stored, *summary(outcomes), f"{seldom_pass.mean():.1%}", f"{often_alarm.mean():.1%}"


def metrics(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate unchanged code in a suite with three commands and two metrics.

    Three pools stand in for the commands, and other tasks of those pools for the second metric.
    """
    yield "3 commands x 3 envs x 2 metrics", *ROUND_COLUMNS
    if len(pools) < 3:
        raise harness.UserError("This table needs the pools of three methods.")
    in_rounds, at_once = [], []
    for _ in range(trials):
        logs: dict[str, Pool] = {"return": {}, "other": {}}
        for method in rng.permutation(len(pools))[:3]:
            tasks = iter(pick_envs([pools[method]], 6, rng).values())
            for pool in logs.values():
                pool |= {f"{method}/{env}": next(tasks) for env in range(3)}
        base, head = ({k: draw(pool, MAX_SEEDS, rng) for k, pool in logs.items()} for _ in range(2))
        replay = Replay(base, MAX_SEEDS).as_advised()
        in_rounds.append(replay.check(head))
        sides = [replay.side(side, replay.first_seeds(5)) for side in (base, head)]
        verdict = judge(sides[0], sides[1], policy_for(sides[0], sides[1])).verdict
        at_once.append(Outcome(plain(verdict), 10, in_rounds[-1].watched))
    yield f"`check`, baseline of {MAX_SEEDS}", *summary(in_rounds)
    yield "`compare`, 5 seeds a side", *summary(at_once)


def real(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate `check` without resampling. The head is a second pool, or unused seeds."""
    yield "Baseline", "Planted", *ROUND_COLUMNS
    seeds = min(len(runs) for pool in pools for runs in pool.values()) if pools else 0
    largest = seeds - MAX_SEEDS * (len(pools) == 1)
    if largest < MAX_SEEDS:
        raise harness.UserError(f"This table needs {MAX_SEEDS} seeds an environment for each side.")
    for stored in sorted({0, MAX_SEEDS, largest}):
        for plant in ("nothing", "20% on all"):
            outcomes = []
            for _ in range(trials):
                drawn = [{e: shuffled(runs, rng) for e, runs in pool.items()} for pool in pools]
                head = {env: runs[-MAX_SEEDS:] for env, runs in drawn[-1].items()}
                replay = Replay({"return": drawn[0]}, stored, gate="suite")
                outcomes.append(check(replay.as_advised() if stored else replay, head, plant, rng))
            yield stored or "none", plant, *summary(outcomes)


def fixed(pools: list[Pool], trials: int, rng: Rng, plants: Sequence[str]) -> Table:
    """Tabulate `compare` and four naive rules on two disjoint sets of a pool's own seeds."""
    yield "Planted", "Envs x seeds", "Regression", "Pass", *NAIVE_RULES
    noisy = [{env: runs for env, runs in pool.items() if is_noisy(runs)} for pool in pools]
    sizes = [(pools, envs, seeds, "") for seeds in (3, 5) for envs in (1, 3, 12)]
    for plant in plants:
        for source, envs, seeds, label in [*sizes, (noisy, 3, 5, ", noisy")]:
            picks = (pick_envs(source, envs, rng) for _ in range(trials))
            verdicts, alarms = zip(*(split(p, seeds, plant, rng) for p in picks), strict=True)
            rates = [share(verdicts, verdict) for verdict in ("regression", "pass")]
            naive = [f"{rate:.0%}" for rate in np.mean(alarms, axis=0)]
            yield plant, f"{envs} x {seeds}{label}", *rates, *naive


def correlated(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate synthetic cases whose scores, or whose collapses, are correlated by seed."""
    yield "Situation", "Command", "Pass", "Regression", "New runs an env"

    def checked(base: Pool, head: Pool, stored: int) -> Outcome:
        return Replay({"return": base}, stored, "suite", by_seed=True).check({"return": head})

    def compared(base: Pool, head: Pool, seeds: int) -> Outcome:
        base, head = ({case: runs[:seeds] for case, runs in pool.items()} for pool in (base, head))
        return Outcome(compare_pools(base, head, "suite"), 2 * seeds, 0)

    commands: dict[str, Callable[[Pool, Pool], Outcome]] = {
        "`check`, no baseline": partial(checked, stored=0),
        f"`check`, baseline of {MAX_SEEDS}": partial(checked, stored=MAX_SEEDS),
        "`compare`, 3 seeds": partial(compared, seeds=3),
        "`compare`, 5 seeds": partial(compared, seeds=5),
    }
    situations = {  # Each value is (cases, spread, correlation, fraction of seeds that collapse).
        "6 cases correlated by 0.6, no change": (6, 0.2, 0.6, 0),
        "3 cases, the same third of seeds collapses": (3, 0.02, 0, 1 / 3),
    }
    for situation, (envs, spread, correlation, collapsing) in situations.items():
        for name, command in commands.items():
            if collapsing and "compare" in name:  # `compare` cannot ask for more seeds.
                continue
            pool = partial(correlated_pool, envs, envs * MAX_SEEDS, spread, correlation, rng)
            outcomes = [command(pool(0), pool(collapsing)) for _ in range(trials)]
            yield situation, name, *summary(outcomes)[:3]


def large_baseline(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate `compare` with gate = "suite" on 12 synthetic cases, with 40 seeds against 8."""
    yield "Spread", "Correlation of base; head", "Planted", "Pass", "Regression"
    situations = [
        (0.25, 0, 0, "nothing"),
        (0.25, 0, 0, "40% on one"),  # Half of what these curves gain in training.
        (0.2, 0.6, 0.6, "nothing"),
        (0.2, 0.6, 0.6, "10% on all"),
        (0.2, 0, 0.2, "10% on all"),
    ]
    for spread, base_correlation, head_correlation, plant in situations:
        verdicts = []
        for _ in range(trials):
            base = correlated_pool(12, BASELINE, spread, base_correlation, rng, collapsing=0)
            head = correlated_pool(12, 8, spread, head_correlation, rng, collapsing=0)
            verdicts.append(compare_pools(base, planted(head, plant, "env0", rng), "suite"))
        rates = [share(verdicts, verdict) for verdict in ("pass", "regression")]
        yield f"{spread:.0%}", f"{base_correlation}; {head_correlation}", plant, *rates


def few_seeds(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate false alarms with three seeds per version, where lucky splits are most likely."""
    yield "Scores", "Envs", "Regression"
    for shape in ("two peaks", "at a ceiling", "rare collapse", "normal, 10%"):
        for envs in (3, 12):
            sides = ([made_up_pool(shape, envs, rng, 3) for _ in range(2)] for _ in range(trials))
            verdicts = [compare_pools(base, head) for base, head in sides]
            yield shape, envs, share(verdicts, "regression")


def monotonic(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Make a change worse step by step, and count the steps that get a milder verdict.

    The base is three runs of the first pool, and the head starts as three others, or as those of
    the second pool. Each step lowers all of the head's scores on one environment.
    """
    yield "Envs", "Steps from a pass or inconclusive", "Steps from a regression", "Milder"
    if not pools:
        raise harness.UserError("This table needs a pool.")
    severity = ["pass", "inconclusive", "regression", "broken"]
    for envs in (3, 12):
        steps: list[tuple[int, int]] = []
        for _ in range(trials):
            runs = {env: shuffled(c, rng) for env, c in pick_envs(pools[:1], envs, rng).items()}
            base = {env: curves[:3] for env, curves in runs.items()}
            head = {env: (pools[1] if pools[1:] else runs)[env][-3:] for env in base}
            verdicts = [compare_pools(base, head)]
            for env in rng.choice(list(base), 6):
                drop = rng.uniform(0.05, 0.6)
                head[env] = [lowered(curve, drop) for curve in head[env]]
                verdicts.append(compare_pools(base, head))
            steps += itertools.pairwise(map(severity.index, verdicts))
        alarms = sum(first >= severity.index("regression") for first, _ in steps)
        yield envs, len(steps) - alarms, alarms, sum(second < first for first, second in steps)


def compare_pools(base: Pool, head: Pool, gate: Gate = "each") -> str:
    """Return `compare`'s verdict on all runs of two pools. A run's position is its seed."""
    replay = Replay({"return": base}, gate=gate)
    before, after = (
        replay.side({"return": pool}, {case: range(len(runs)) for case, runs in pool.items()})
        for pool in (base, head)
    )
    return plain(judge(before, after, policy_for(before, after)).verdict)


def hardware(pools: list[Pool], trials: int, rng: Rng) -> Table:
    """Tabulate `check` against a baseline from another machine.

    The two pools hold the same seeds, run on the other machine and on this one. If a case's stored
    runs fail verification, it gets a new baseline from this machine.
    """
    yield "Baseline", "Kept", "Planted", *ROUND_COLUMNS
    if len(pools) != 2:
        raise harness.UserError("This table needs two pools: from another machine, and this one.")
    other_machine, this_machine = pools
    sources = {"This machine": this_machine, "Other machine": other_machine}
    for shift in (0.1, -0.1, 0.3, -0.3):
        shifted = {
            case: [lowered(c, shift) for c in curves] for case, curves in other_machine.items()
        }
        sources[f"Other, which scores {-shift:+.0%}"] = shifted
    for name, source in sources.items():
        kept, outcomes = [], {"nothing": list[Outcome](), "10% on all": [], "20% on all": []}
        for _ in range(trials):
            base, head = {}, {}
            for case, curves in this_machine.items():
                seeds, others = np.split(rng.permutation(len(curves)).tolist(), [MAX_SEEDS])
                stored = {seed: source[case][seed] for seed in seeds}
                stored_scores = {
                    s: final_score(c, c.steps[0], c.steps[-1]) for s, c in stored.items()
                }
                verification_seeds = choose_seeds(
                    {case: stored_scores}, {case: ()}, {case: VERIFICATION_SEEDS}, 0
                )[case]
                kept.append(
                    within_spread(stored, {seed: curves[seed] for seed in verification_seeds})
                )
                base[case] = [(source[case] if kept[-1] else curves)[seed] for seed in seeds]
                head[case] = [curves[seed] for seed in others[:MAX_SEEDS]]
            for plant, results in outcomes.items():
                results.append(
                    check(Replay({"return": base}, MAX_SEEDS, "suite"), head, plant, rng)
                )
        for plant, results in outcomes.items():
            yield name, f"{np.mean(kept):.0%}", plant, *summary(results)


def is_noisy(curves: list[Curve]) -> bool:
    finals = [final_score(curve, curve.steps[0], curve.steps[-1]) for curve in curves]
    return bool(np.std(finals) > NOISY * abs(np.mean(finals)))


def split(pool: Pool, seeds: int, plant: str, rng: Rng) -> tuple[str, np.ndarray]:
    """Compare two disjoint sets of seeds. Return the verdict, and each naive rule's alarm."""
    base = {case: shuffled(curves, rng) for case, curves in pool.items()}
    replay = Replay({"return": base})
    head = planted(
        {case: runs[-seeds:] for case, runs in base.items()}, plant, replay.cases[0], rng
    )
    before, after = (
        replay.side({"return": side}, replay.first_seeds(seeds)) for side in (base, head)
    )
    result = judge(before, after, policy_for(before, after))
    finals = [(env.before.scores[:, FINAL], env.after.scores[:, FINAL]) for env in result.rows]
    alarms = [naive_alarms(*pair, rng) for pair in finals if min(map(len, pair)) > 1]
    return plain(result.verdict), np.array([[False] * len(NAIVE_RULES), *alarms]).max(0)


def naive_alarms(before: np.ndarray, after: np.ndarray, rng: Rng) -> list[bool]:
    """Return whether each of `NAIVE_RULES` reports a drop in one environment's final scores."""
    drop = before.mean() - after.mean()
    old, new = (rng.choice(side, (1000, len(side))).mean(1) for side in (before, after))
    return [
        drop >= 0.1 * abs(before.mean()),
        drop > before.std(ddof=1) + after.std(ddof=1),
        (new >= old).mean() < 0.025,
        MeanDifference.between(before, after).p_drop() < 0.05,
    ]


def main(
    table: tyro.conf.Positional[
        Literal[
            "rounds",
            "baselines",
            "shapes",
            "metrics",
            "real",
            "fixed",
            "correlated",
            "hardware",
            "large_baseline",
            "few_seeds",
            "monotonic",
        ]
    ],
    pools: tyro.conf.Positional[tuple[str, ...]] = (),
    trials: int = 300,
    seed: int = 0,
    envs: tuple[int, ...] = (3, 12),
    plants: tuple[str, ...] = (),
) -> None:
    tables: dict[str, Callable[..., Table]] = {
        "rounds": partial(rounds, sizes=envs, plants=plants or ROUNDS_PLANTS),
        "fixed": partial(fixed, plants=plants or FIXED_PLANTS),
        **{make.__name__: make for make in (baselines, shapes, metrics, real, hardware)},
        **{make.__name__: make for make in (correlated, large_baseline, few_seeds, monotonic)},
    }
    rows = tables[table](list(map(load_pool, pools)), trials, np.random.default_rng(seed))
    for number, cells in enumerate(rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        if number == 0:
            print("|---" * len(cells) + "|")


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except harness.UserError as error:
        raise SystemExit(f"error: {error}") from None
