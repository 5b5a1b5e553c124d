"""What is scored: a metric, the usual names of the return, and how flags change either."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict

from harness.base.errors import UserError
from harness.base.keys import Expect, Fraction, Keys, ScoreRange
from harness.base.text import listing

DEFAULT_METRIC = "charts/episodic_return"
DEFAULT_MARGIN = 0.1
UNNAMED = ""  # as a key: the return, under whichever usual name the logs have it

# Speeds and durations, which depend on what else the machine is doing.
TIMING = re.compile(
    r"(^|[\W_])(sps|fps|throughput|wall(_?(clock|time))?|elapsed|seconds)($|[\W_])"
    r"|per_?s(ec(ond)?)?$|time.*_m?s$",
    re.I,
)
# Where a run has several, the first counts: the one that its library's authors would plot.
_RETURNS = {
    DEFAULT_METRIC: "training",  # CleanRL, and our name for a Monitor file's `r`
    "train/r": "training",  # Monitor files, where each kind has a folder
    "rollout/ep_rew_mean": "training",  # Stable-Baselines3
    "eprewmean": "training",  # Baselines, PPG
    "env_runners/episode_return_mean": "training",  # RLlib
    "episode_reward_mean": "training",
    "env_runners/episode_reward_mean": "training",
    "ray/tune/env_runners/episode_return_mean": "training",
    "ray/tune/episode_reward_mean": "training",
    "AverageTestEpRet": "evaluation",  # Spinning Up, off-policy
    "AverageEpRet": "training",
    "episode/score": "training",  # DreamerV3
    "eval/episode_reward": "evaluation",  # DrQ-v2, TD-MPC2, Brax
    "train/episode_reward": "training",
    "Train/mean_reward": "training",  # RSL-RL
    "train/reward": "training",  # TorchRL
    "r_training": "training",
    "critic/score/mean": "training",  # verl
    "objective/scores": "training",  # TRL's PPO
    "train/objective/scores": "training",
    "rewards/step": "training",  # rl_games
    "rewards/frame": "training",
    "Reward / Total reward (mean)": "training",  # skrl
    "reward/reward": "training",  # Sample Factory
    "test_return_mean": "evaluation",  # PyMARL
    "evaluation/Average Returns": "evaluation",  # rlkit
    "eval/Average Returns": "evaluation",
    "eval/mean_reward": "evaluation",  # Stable-Baselines3's EvalCallback
    "eval/reward": "evaluation",
    "test/reward": "evaluation",  # Tianshou
    "episodic_return": "either",
    "episode_return": "either",
    "episode_reward": "either",
    "mean_episode_return": "either",  # marl-eval
}
RETURN_KEYS = tuple(_RETURNS)
# In a run's log, `reward` may be that of one step. In a table of results it is the score.
RESULT_KEYS = ("value", *RETURN_KEYS, "return", "reward", "score", "rew")
# These are the return only beside one of their library's other keys.
_PLAIN_RETURNS = {
    "reward": {"reward_std", "epoch"},  # TRL, and other trainers of language models
    "environment": {"loss", "critic_loss", "time_step"},  # d3rlpy
}


HIGHER_IS_BETTER = re.compile(r"return|rew|score|success|acc(uracy)?$|sps|fps|throughput|explained")
LOWER_IS_BETTER = re.compile(
    r"loss(es)?$|^(err|errors?|costs?|r?mse|mae|nll|perplexity|ppl|regret)$"
)
Goal = Annotated[Literal["max", "min"], Expect('"max" or "min"', "max|min")]


def goal_by_name(key: str) -> Goal | None:
    """By the last word of its last part that says: a `reward_loss` is a loss."""
    for word in reversed(words_of(key.rpartition("/")[2])):
        if LOWER_IS_BETTER.search(word) or HIGHER_IS_BETTER.search(word):
            return "min" if LOWER_IS_BETTER.search(word) else "max"
    return None


def words_of(key: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())


class MetricOptions(Keys):
    """An entry of a suite's [metrics]."""

    goal: Goal | None = None
    margin: Fraction | None = None
    timing: Annotated[bool | None, Expect("true or false")] = None


class Metric(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str = UNNAMED
    goal: Goal = "max"
    goal_is_default: bool = True
    margin: Fraction = DEFAULT_MARGIN
    score_range: ScoreRange | None = None  # what 100% is, in place of the baseline's score
    timing: bool = False

    @classmethod
    def named(cls, key: str, margin: float) -> "Metric":
        return cls(key=key, margin=margin, timing=bool(TIMING.search(key)))

    def with_(self, **changes: Any) -> "Metric":
        """None leaves a field as it is."""
        changes = {name: value for name, value in changes.items() if value is not None}
        return self.model_copy(
            update=changes | ({"goal_is_default": False} if "goal" in changes else {})
        )

    def with_plain_goal(self) -> "Metric":
        """Where none was given, a loss is minimized, and what may be one is asked about."""
        if not self.goal_is_default or goal_by_name(self.key) == "max":
            return self
        if not goal_by_name(self.key) and any(map(LOWER_IS_BETTER.search, words_of(self.key))):
            raise UserError(
                f"Is {self.key!r} better higher or lower? Say with --goal max or --goal min, or "
                "with its `goal` in the suite."
            )
        return self.with_(goal=goal_by_name(self.key))

    @property
    def range_width(self) -> float | None:
        return self.score_range[1] - self.score_range[0] if self.score_range else None

    @property
    def sign(self) -> int:
        """Times this, higher is better."""
        return 1 if self.goal == "max" else -1


Metrics = tuple[Metric, ...]  # of one case, the main one first


def ranged_metric(metrics: Metrics) -> Metric:
    """Return the metric that a score range applies to: the first that is no timing and no loss."""
    return min(metrics, key=lambda metric: (metric.timing, -metric.sign))


def with_score_range(metrics: Metrics, score_range: tuple[float, float] | None) -> Metrics:
    """Return the metrics with this range on the one that it applies to."""
    ranged = ranged_metric(metrics)
    return tuple(m.with_(score_range=score_range) if m is ranged else m for m in metrics)


@dataclass(frozen=True)
class MetricChoice:
    """What flags or arguments say. Whatever they leave open stays as the suite has it."""

    keys: Mapping[str, Goal | None] = field(default_factory=dict)
    goal: Goal | None = None  # for metrics that were given none of their own
    margin: float | None = None

    def __post_init__(self) -> None:
        if self.margin is not None and not (isinstance(self.margin, float) and 0 < self.margin < 1):
            raise UserError(
                f"The margin is a fraction between 0 and 1, not {self.margin!r}. For 10%, use 0.1."
            )
        for goal in (self.goal, *self.keys.values()):
            if goal not in (None, "max", "min"):
                raise UserError(f"A goal is 'max' or 'min', not {goal!r}.")

    @classmethod
    def of(
        cls,
        metric: str | Sequence[str] | None,
        goal: Any,  # one for all, or a mapping from key to goal
        margin: float | None,
    ) -> "MetricChoice":
        goals = goal if isinstance(goal, Mapping) else {}
        keys = [metric] if isinstance(metric, str) else list(metric or goals)
        if strangers := goals.keys() - set(keys):
            raise UserError(f"`goal` names {listing(strangers)}, and `metric` does not. Add it.")
        return cls({key: goals.get(key) for key in keys}, None if goals else goal, margin)

    def applied_to(self, usual: Metrics) -> Metrics:
        if self.goal == "min" and not self.keys and len(usual) > 1:
            raise UserError(
                f"--goal min could mean any of {listing(m.key for m in usual)}. "
                "Put it after a --metric."
            )
        known = {metric.key: metric for metric in usual}
        margin = min(metric.margin for metric in usual)
        metrics = tuple(
            (known.get(key) or Metric.named(key, margin))
            .with_(goal=goal or self.goal, margin=self.margin)
            .with_plain_goal()
            for key, goal in (self.keys or dict.fromkeys(known)).items()
        )
        # Another name for the return keeps its score range. A loss or a speed does not.
        first, ranged = metrics[0], next((m for m in usual if m.score_range), None)
        if ranged and not known.keys() & self.keys.keys() and self.keys:
            is_alike = (first.goal, first.timing) == (ranged.goal, ranged.timing)
            return with_score_range(metrics, ranged.score_range) if is_alike else metrics
        return metrics


def missing_metric(key: str, logged: Collection[str]) -> str:
    key = key or DEFAULT_METRIC
    if not logged:
        return f"logged nothing, so there is no {key!r}"
    return f"did not log {key!r}; it logged {listing(sorted(logged), 40)}"


@functools.lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """A name without its case or spacing: `Env ID` is `env_id`."""
    return re.sub(r"[\s_/-]+", "", str(name)).casefold()


def usual_returns(logged: Collection[str], keys: Sequence[str] = RETURN_KEYS) -> list[str]:
    """Those of `keys` that were logged, as the log spells them."""
    spelled = {fold(name): name for name in logged}
    plain = [key for key, beside in _PLAIN_RETURNS.items() if not beside.isdisjoint(logged)]
    wanted = dict.fromkeys([*keys, *(plain if DEFAULT_METRIC in keys else ())])
    found = [key if key in logged else spelled[fold(key)] for key in wanted if fold(key) in spelled]
    return sorted(found, key=lambda key: key == "eval_reward" and "reward" in plain)  # TRL's


def usual_return(logged: Collection[str], keys: Sequence[str] = RETURN_KEYS) -> str | None:
    return next(iter(usual_returns(logged, keys)), None)


def are_alike_returns(first: str, second: str) -> bool:
    """False if one is the return in training and the other that in evaluation."""
    kinds = {kind for key, kind in _RETURNS.items() if fold(key) in (fold(first), fold(second))}
    return not kinds >= {"training", "evaluation"}
