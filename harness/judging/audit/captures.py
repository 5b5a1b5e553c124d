"""What the probe captured in one run, and the episodes that its envs played."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.probe.audit.protocol import RESET, STEP

ENV_EVENTS = np.dtype([("event", "u1"), ("action", "<f4"), ("checksum", "<u4")])


class BatchRows(NamedTuple):
    """The rows of one network in one backward pass."""

    gradient: np.ndarray  # [rows, columns], at its last layer
    features: list[np.ndarray]  # [rows, columns] for each layer that was given an observation
    outputs: int
    is_optimized: bool


class BackwardPass(NamedTuple):
    observation_counts: Mapping[str, int]  # of each env, by then
    networks: Mapping[str, BatchRows]


@dataclass(frozen=True)
class RunCapture:
    envs: Mapping[str, np.ndarray] = field(default_factory=dict)  # of `ENV_EVENTS`
    passes: Sequence[BackwardPass] = ()
    facts: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # by kind
    image: np.ndarray | None = None  # flat, as the first convolution got it
    rank_logs: Sequence[Sequence[Mapping[str, Any]]] = ()
    stop_reason: str | None = None  # if the probe ended the run
    failure: str | None = None  # how the script failed, if it did
    has_timed_out: bool = False
    output: Sequence[str] = ()  # the last lines, if it failed

    def all(self, kind: str) -> Sequence[Mapping[str, Any]]:
        return self.facts.get(kind, ())

    def first(self, kind: str) -> Mapping[str, Any]:
        return next(iter(self.all(kind)), {})

    @property
    def updates(self) -> int:
        return self.first("end").get("updates", 0)


class Episodes:
    """The observations of all envs of a run, in one numbering.

    A step has the index of the observation that it starts from. Each array has an element for each
    observation.
    """

    def __init__(self, envs: Mapping[str, np.ndarray]) -> None:
        self.env_names = sorted(envs)
        logs = [envs[name] for name in self.env_names]
        sizes = [len(log) for log in logs]
        self.starts = dict(zip(self.env_names, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.size = sum(sizes)
        self.env = np.repeat(np.arange(len(logs)), sizes)
        self.number = np.concatenate([np.arange(size) for size in [0, *sizes]])  # within its env
        events = np.concatenate([np.zeros(0, ENV_EVENTS), *logs])
        self.action = np.roll(events["action"], -1)
        self.is_first = events["event"] == RESET
        self.episode = np.cumsum(self.is_first) - 1
        self.first_of = np.flatnonzero(self.is_first)  # these two are by episode
        self.last_of = np.append(self.first_of[1:], self.size) - 1
        last = self.last_of[self.episode]
        # TERMINATED or TRUNCATED; STEP if the script or the end of the run cut the episode short.
        self.ending = np.where(events["event"][last] == RESET, STEP, events["event"][last])
        index = np.arange(self.size)
        self.is_step = index < last
        self.is_final = (index == last) & (self.ending != STEP)
        self.is_last_step = (index == last - 1) & (self.ending != STEP)

    def previous_last_step(self, first_step: int) -> int | None:
        """Return the last step of the episode before, if that episode came to its end."""
        is_there = self.number[first_step] > 1 and self.is_last_step[first_step - 2]
        return first_step - 2 if is_there else None

    def next_first_step(self, last_step: int) -> int | None:
        following = last_step + 2
        is_there = following < self.size and self.env[following] == self.env[last_step]
        return following if is_there and self.is_step[following] else None

    def newest(self, observation_counts: Mapping[str, int]) -> np.ndarray:
        """Return the index of each env's newest observation, at the time of these counts."""
        names = self.env_names
        return np.array([self.starts[n] + observation_counts.get(n, 0) - 1 for n in names], int)
