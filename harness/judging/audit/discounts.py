"""Compares the discount of each reward normalizer with the agent's."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.judging.audit.captures import RunCapture
from harness.judging.audit.results import Judgment, failed, not_applicable, passed, unknown
from harness.probe.audit.protocol import RESET
from harness.probe.audit.recording import reward_after

DIGITS = 4  # to which a discount can be worked out from a return in single precision
FEWEST_RETURNS, MOST_ENVS = 3, 8


def check_discount(reference: RunCapture, rescales_rewards: bool) -> Judgment:
    """`rescales_rewards` is whether the edits showed that rewards are normalized."""
    normalizers = {(fact["name"], fact["discount"]) for fact in reference.all("normalizer")}
    snapshots = defaultdict(list)
    for fact in reference.all("running-return"):
        # A plain variable may only be for logging, unless rewards are seen to be rescaled.
        if fact["owner"] or (rescales_rewards and not normalizers):
            snapshots[fact["owner"] or f"The variable `{fact['name']}`"].append(fact)
    for name, facts in snapshots.items():
        measured = measure_discount(facts, reference.envs)
        is_stated = any(name == n and _same(measured or 0, d) for n, d in normalizers)
        if measured and not is_stated and (facts[0]["owner"] or measured < 1):
            normalizers = {(n, d) for n, d in normalizers if n != name} | {(name, measured)}
    if not normalizers:
        return unknown("normalizer-unread") if rescales_rewards else not_applicable("no-normalizer")

    agent_discounts = reference.first("agent-discounts").get("discounts")
    if not agent_discounts:
        return unknown("agent-discount-unread")
    for name, discount in sorted(normalizers):
        if not any(_same(discount, other) for other in agent_discounts):
            return failed(
                "discounts-differ", name=name, discount=discount, agent=agent_discounts[-1]
            )
    return passed("discounts-agree", name=name, discount=discount)


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, abs_tol=0.6 * 10**-DIGITS)


def measure_discount(
    snapshots: Sequence[Mapping[str, Any]], envs: Mapping[str, np.ndarray]
) -> float | None:
    """Return the discount under which these values are the returns of the episodes so far.

    Each value gives a polynomial in the discount, whose coefficients are the recorded rewards.
    """
    votes: Counter[float] = Counter()
    informative = 0
    for snapshot in snapshots:
        # The envs of a vector env were created in its order.
        names = sorted(snapshot["counts"], key=lambda name: (len(name), name))[:MOST_ENVS]
        episodes = [_rewards_so_far(n, envs[n], snapshot["counts"][n]) for n in names if n in envs]
        for value in snapshot["values"][:MOST_ENVS]:
            # A return of one reward, or of none, is the same under any discount.
            if value and not any(np.isclose(rewards[-1:], value).any() for rewards in episodes):
                informative += 1
                votes.update({root for rewards in episodes for root in _roots(rewards, value)})
    best, count = next(iter(votes.most_common(1)), (None, 0))
    return best if count >= max(FEWEST_RETURNS, 0.8 * informative) else None


def _rewards_so_far(name: str, log: np.ndarray, count: int) -> list[float]:
    start = np.flatnonzero(log["event"][:count] == RESET).max(initial=0)
    return [reward_after(name, number) for number in range(start, count - 1)]


def _roots(rewards: list[float], value: float) -> list[float]:
    if len(rewards) < 2 or not math.isfinite(value):
        return []
    roots = np.roots([*rewards[:-1], rewards[-1] - value])
    real = (round(float(root.real), DIGITS) for root in roots if abs(root.imag) < 1e-9)
    return [root for root in real if 0 < root <= 1]
