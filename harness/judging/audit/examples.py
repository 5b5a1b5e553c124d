"""Picks one edit of each kind for the figure, with the steps around it."""

from typing import Literal, NamedTuple

import numpy as np

from harness.judging.audit.captures import Episodes
from harness.judging.audit.edits import REWARD_EDITS, Edit, EditKind
from harness.judging.audit.flow_checks import FlowChecks
from harness.judging.audit.responses import Reading
from harness.probe.audit.protocol import TERMINATED, TRUNCATED

NEIGHBOURING_STEPS = 3  # of the episodes before and after
Expectation = Literal["must", "may", "never"]


class ShownStep(NamedTuple):
    change: float | None  # as a share of a direct effect; None if the step was not trained on
    expectation: Expectation
    is_faulty: bool
    is_edited: bool  # its reward, or the observation that it starts from
    # What follows it.
    boundary: Literal["terminated", "truncated", "rollout"] | None


class EditExample(NamedTuple):
    kind: EditKind
    steps: list[ShownStep]
    position: int  # of the edit's step among them


def choose_examples(checks: FlowChecks) -> list[EditExample]:
    """Return an example of each kind of edit: one that shows a fault, or else a clear one."""
    faulty = [reading for fault in checks.faults for reading in fault.readings]
    examples = []
    for kind in EditKind:
        readings = [reading for reading in faulty if reading.edit.kind is kind] or [
            reading for network in checks.networks for reading in network.readings([kind])
        ]
        if readings:
            best = max(readings, key=lambda reading: _clarity(reading, checks.episodes))
            examples.append(_example(best, checks, faulty))
    return examples


def _window(edit: Edit, episodes: Episodes) -> list[int]:
    episode = episodes.episode[edit.step]
    start = episodes.first_of[episode] - NEIGHBOURING_STEPS - 1
    stop = min(episodes.last_of[episode] + NEIGHBOURING_STEPS + 1, episodes.size)
    same_env = episodes.env[edit.step]
    return [i for i in range(start, stop) if episodes.is_step[i] and episodes.env[i] == same_env]


def _clarity(reading: Reading, episodes: Episodes) -> tuple[bool, bool, bool, float]:
    response, window = reading.response, _window(reading.edit, episodes)
    is_measured = ~np.isnan(response.change[window])
    has_both_neighbours = len(set(episodes.episode[window])) == 3
    is_critic = response.network.outputs == 1  # whose rows all have the same scale
    return response.is_exact, is_critic, has_both_neighbours, is_measured.mean()


def _example(reading: Reading, checks: FlowChecks, faulty: list[Reading]) -> EditExample:
    response, edit, episodes = reading.response, reading.edit, checks.episodes
    endings = {TERMINATED: "terminated", TRUNCATED: "truncated"}
    faulty_steps = {r.step for r in faulty if r.response is response and r.edit == edit}
    steps = []
    for step in _window(edit, episodes):
        change = response.change[step]
        boundary = endings.get(episodes.ending[step]) if episodes.is_last_step[step] else None
        steps.append(
            ShownStep(
                None if np.isnan(change) else float(change / (response.effect or 1)),
                _expectation(edit, step, checks),
                step in faulty_steps,
                step in edit.indices(episodes),
                boundary or ("rollout" if response.is_at_edge[step] else None),  # type: ignore[arg-type]
            )
        )
    return EditExample(edit.kind, steps, _window(edit, episodes).index(edit.step))


def _expectation(edit: Edit, step: int, checks: FlowChecks) -> Expectation:
    """Return whether a correct algorithm trains this step with the edited value."""
    episodes = checks.episodes
    if episodes.episode[step] != episodes.episode[edit.step]:
        return "may" if checks.circumstances.wrappers_hide_endings else "never"
    if edit.kind in REWARD_EDITS:
        if checks.circumstances.wrappers_replace_rewards or step > edit.step:
            return "never"
        return "must" if step == edit.step else "may"
    if edit.kind is EditKind.TERMINAL_OBSERVATION:
        return "never"
    if step in edit.indices(episodes):
        return "must"
    is_bootstrapped = checks.bootstrapping and not checks.circumstances.wrappers_hide_endings
    return "must" if step == edit.step and is_bootstrapped else "may"
