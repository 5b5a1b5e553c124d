"""The metrics that are judged: their settings, the usual names of the return, and overrides."""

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
UNNAMED = ""  # the key that means "the episodic return, under whichever usual name it has"

# Speeds and durations, which depend on what else the machine is doing.
TIMING = re.compile(
    r"(^|[\W_])(sps|fps|throughput|wall(_?(clock|time))?|elapsed|seconds)($|[\W_])"
    r"|per_?s(ec(ond)?)?$|time.*_m?s$",
    re.I,
)
# Usual names of the return. If a run logs several, the first is used, as in its library's plots.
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
# These names mean the return only if the run also logs one of the keys listed with them.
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
    """Guess from a metric's name whether it is maximized or minimized, or return None.

    The last word that suggests a goal decides, so `reward_loss` is minimized.
    """
    for word in reversed(words_of(key.rpartition("/")[2])):
        if LOWER_IS_BETTER.search(word) or HIGHER_IS_BETTER.search(word):
            return "min" if LOWER_IS_BETTER.search(word) else "max"
    return None


def words_of(key: str) -> list[str]:
    """Split a snake_case or camelCase name into lower-case words."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())


class MetricOptions(Keys):
    """An entry of a suite's [metrics]."""

    goal: Goal | None = None
    margin: Fraction | None = None
    timing: Annotated[bool | None, Expect("true or false")] = None


class Metric(BaseModel):
    """A logged quantity that is judged, with its goal and the drop that matters."""

    model_config = ConfigDict(frozen=True)

    key: str = UNNAMED
    goal: Goal = "max"
    goal_is_default: bool = True
    margin: Fraction = DEFAULT_MARGIN
    score_range: ScoreRange | None = None  # its width is 100%, instead of the base's score
    timing: bool = False

    @classmethod
    def named(cls, key: str, margin: float) -> "Metric":
        return cls(key=key, margin=margin, timing=bool(TIMING.search(key)))

    def with_(self, **changes: Any) -> "Metric":
        """Return a copy with the given fields changed. None leaves a field as it is."""
        changes = {name: value for name, value in changes.items() if value is not None}
        return self.model_copy(
            update=changes | ({"goal_is_default": False} if "goal" in changes else {})
        )

    def with_inferred_goal(self) -> "Metric":
        """Infer the goal from the name, unless one was given. Raises if the name is unclear."""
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
        """1 or -1: multiplying a score by this makes higher values better."""
        return 1 if self.goal == "max" else -1


Metrics = tuple[Metric, ...]  # the metrics of one case, with the main metric first


def ranged_metric(metrics: Metrics) -> Metric:
    """Return the metric that a score range applies to: the first that is no timing and no loss."""
    return min(metrics, key=lambda metric: (metric.timing, -metric.sign))


def with_score_range(metrics: Metrics, score_range: tuple[float, float] | None) -> Metrics:
    """Return the metrics with this range on the one that it applies to."""
    ranged = ranged_metric(metrics)
    return tuple(m.with_(score_range=score_range) if m is ranged else m for m in metrics)


@dataclass(frozen=True)
class MetricChoice:
    """The metrics, goals and margin given by flags or arguments, which override the suite's."""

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
        """Build a choice from the `metric`, `goal` and `margin` arguments of the Python API."""
        goals = goal if isinstance(goal, Mapping) else {}
        keys = [metric] if isinstance(metric, str) else list(metric or goals)
        if unknown := goals.keys() - set(keys):
            raise UserError(f"`goal` names {listing(unknown)}, and `metric` does not. Add it.")
        return cls({key: goals.get(key) for key in keys}, None if goals else goal, margin)

    def applied_to(self, usual: Metrics) -> Metrics:
        """Return a case's metrics after applying this choice to the suite's `usual` metrics."""
        if self.goal == "min" and not self.keys and len(usual) > 1:
            raise UserError(
                f"--goal min could mean any of {listing(m.key for m in usual)}. "
                "Put it after a --metric."
            )
        by_key = {metric.key: metric for metric in usual}
        margin = min(metric.margin for metric in usual)
        metrics = tuple(
            (by_key.get(key) or Metric.named(key, margin))
            .with_(goal=goal or self.goal, margin=self.margin)
            .with_inferred_goal()
            for key, goal in (self.keys or dict.fromkeys(by_key)).items()
        )
        # Another name for the return keeps its score range. A loss or a speed does not.
        first, ranged = metrics[0], next((m for m in usual if m.score_range), None)
        if ranged and not by_key.keys() & self.keys.keys() and self.keys:
            is_alike = (first.goal, first.timing) == (ranged.goal, ranged.timing)
            return with_score_range(metrics, ranged.score_range) if is_alike else metrics
        return metrics


def missing_metric(key: str, logged: Collection[str]) -> str:
    """Return the reason to report for a run that did not log a metric."""
    key = key or DEFAULT_METRIC
    if not logged:
        return f"logged nothing, so there is no {key!r}"
    return f"did not log {key!r}; it logged {listing(sorted(logged), 40)}"


@functools.lru_cache(maxsize=4096)
def fold(name: object) -> str:
    """Normalize a name's case and separators, so that `Env ID` matches `env_id`."""
    return re.sub(r"[\s_/-]+", "", str(name)).casefold()


def usual_returns(logged: Collection[str], keys: Sequence[str] = RETURN_KEYS) -> list[str]:
    """Return those of `keys` that were logged, as the log spells them, in order of preference."""
    spelled = {fold(name): name for name in logged}
    plain = [key for key, companions in _PLAIN_RETURNS.items() if not companions.isdisjoint(logged)]
    wanted = dict.fromkeys([*keys, *(plain if DEFAULT_METRIC in keys else ())])
    present = [
        key if key in logged else spelled[fold(key)] for key in wanted if fold(key) in spelled
    ]
    return sorted(present, key=lambda key: key == "eval_reward" and "reward" in plain)  # TRL's


def usual_return(logged: Collection[str], keys: Sequence[str] = RETURN_KEYS) -> str | None:
    """Return the logged metric that is most likely to be the episodic return, if there is one."""
    return next(iter(usual_returns(logged, keys)), None)


def are_alike_returns(first: str, second: str) -> bool:
    """Return False if one key is a training return and the other is an evaluation return."""
    kinds = {kind for key, kind in _RETURNS.items() if fold(key) in (fold(first), fold(second))}
    return not kinds >= {"training", "evaluation"}
