"""Chooses the recording, and the values in it that each experiment edits."""

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from harness.judging.audit.captures import Episodes, RunCapture
from harness.judging.audit.rows import UNMATCHED, Reference
from harness.probe.audit import recording as recorded
from harness.probe.audit.protocol import RESET, STEP, TERMINATED, TRUNCATED, Recording

# Between the edited episodes of an env, so that each effect has one cause. A run of few episodes
# takes the narrow spacing.
EPISODE_SPACING, NARROW_SPACING, FEW_EPISODES = 4, 2, 120
MOST_OF_A_KIND, FEWEST_OF_A_KIND = 12, 4  # in one experiment, and in all of them
MOST_EXPERIMENTS = 3  # for the rewards, and again for the observations
SKIPPED_SHARE = 0.15  # of each env's steps, in which an edit would still sway a normalizer
VARIANTS, PLANNED_ENVS = 64, 4


class EditKind(Enum):
    FIRST_REWARD = "first reward"
    MIDDLE_REWARD = "middle reward"
    LAST_REWARD = "last reward"
    FIRST_OBSERVATION = "first observation"
    LATER_OBSERVATIONS = "later observations"
    TRUNCATED_OBSERVATION = "truncated observation"
    TERMINAL_OBSERVATION = "terminal observation"


REWARD_EDITS = (EditKind.FIRST_REWARD, EditKind.MIDDLE_REWARD, EditKind.LAST_REWARD)
OBSERVATION_EDITS = tuple(kind for kind in EditKind if kind not in REWARD_EDITS)
# The few edges of rollouts go first to the edit that needs them most.
FIRST_CHOICE = sorted(EditKind, key=lambda kind: kind is not EditKind.LATER_OBSERVATIONS)


class Edit(NamedTuple):
    kind: EditKind
    step: int  # whose reward or observation is edited, or which the edited observations follow

    def indices(self, episodes: Episodes) -> range:
        """Return the indices of the edited values. A reward has the index of its step."""
        if self.kind in REWARD_EDITS or self.kind is EditKind.FIRST_OBSERVATION:
            return range(self.step, self.step + 1)
        last = episodes.last_of[episodes.episode[self.step]]
        is_inner = self.kind is EditKind.LATER_OBSERVATIONS
        return range(self.step + 1, last + 1 - (is_inner and episodes.ending[last] == TERMINATED))


def numbers_by_env(edits: Sequence[Edit], episodes: Episodes) -> dict[str, list[int]]:
    """Return the edited values as the probe numbers them."""
    numbers = defaultdict(list)
    for index in itertools.chain.from_iterable(edit.indices(episodes) for edit in edits):
        numbers[episodes.env_names[episodes.env[index]]].append(int(episodes.number[index]))
    return dict(numbers)


def plan_edits(reference: Reference, kinds: Collection[EditKind]) -> list[list[Edit]]:
    """Return the edits of each experiment. They aim at steps that the reference run trained on."""
    episodes, candidates = reference.episodes, _candidates(reference, kinds)
    spacing = EPISODE_SPACING if len(episodes.first_of) > FEW_EPISODES else NARROW_SPACING
    experiments: list[list[Edit]] = []
    placed: dict[tuple[EditKind, int], list[EditCandidate]] = {group: [] for group in candidates}
    while len(experiments) < MOST_EXPERIMENTS:
        edits: list[Edit] = []
        taken: set[int] = set()
        for _, (group, waiting) in itertools.product(range(MOST_OF_A_KIND), candidates.items()):
            free = (c for c in waiting if episodes.episode[c.edit.step] not in taken)
            if chosen := next(free, None):
                waiting.remove(chosen)
                edits.append(chosen.edit)
                placed[group].append(chosen)
                episode = episodes.episode[chosen.edit.step]
                taken.update(range(episode - spacing + 1, episode + spacing))
        experiments += [edits] if edits else []
        if not any(_needs_more(placed[group], waiting) for group, waiting in candidates.items()):
            break
    return experiments


class EditCandidate(NamedTuple):
    edit: Edit
    is_at_edge: bool


def _needs_more(placed: list[EditCandidate], waiting: list[EditCandidate]) -> bool:
    """Return whether a kind of edit has been tried too seldom to leave it at that."""
    if not waiting:
        return False
    # Code for the edge of a rollout differs in which observation it bootstraps from.
    has_untried_edge = waiting[0].is_at_edge and waiting[0].edit.kind in OBSERVATION_EDITS
    lacks_edge = has_untried_edge and not any(candidate.is_at_edge for candidate in placed)
    return lacks_edge or len(placed) < FEWEST_OF_A_KIND


def _candidates(
    reference: Reference, kinds: Collection[EditKind]
) -> dict[tuple[EditKind, int], list[EditCandidate]]:
    """Return the possible edits, best first, by kind and by the ending of the nearest boundary."""
    episodes = reference.episodes
    is_trained, is_at_edge = np.zeros((2, episodes.size + 2), bool)
    for network in reference.networks:
        is_known = network.step != UNMATCHED
        is_trained[network.step[is_known]] = True
        is_at_edge[network.step[is_known & network.is_at_edge]] = True
    env_sizes = np.bincount(episodes.env)[episodes.env]
    is_late = episodes.number >= SKIPPED_SHARE * env_sizes
    steps = np.flatnonzero(is_trained[:-2] & episodes.is_step & is_late).tolist()
    random.Random(0).shuffle(steps)

    groups = defaultdict(list)
    for step in steps:
        for kind, ending, witness in _possible_edits(step, episodes, bool(is_at_edge[step])):
            if kind in kinds:
                is_edge = bool(
                    is_at_edge[step] or (episodes.is_first[step] and is_at_edge[witness])
                )
                candidate = EditCandidate(Edit(kind, step), is_edge)
                groups[kind, ending].append((not is_trained[witness], candidate))
    ordered = {}
    for group in sorted(groups, key=lambda group: (FIRST_CHOICE.index(group[0]), group[1])):
        best_first = [candidate for _, candidate in sorted(groups[group], key=lambda c: c[0])]
        edges = [candidate for candidate in best_first if candidate.is_at_edge]
        others = [candidate for candidate in best_first if not candidate.is_at_edge]
        half = MOST_OF_A_KIND // 2
        ordered[group] = [*edges[:half], *others[: 20 * MOST_OF_A_KIND], *edges[half:]]
    return ordered


def _possible_edits(
    step: int, episodes: Episodes, is_at_edge: bool
) -> Iterator[tuple[EditKind, int, int]]:
    """Yield each kind of edit that fits a step, an ending, and the neighbour that may respond."""
    ending = int(episodes.ending[step])
    if episodes.is_last_step[step]:
        yield EditKind.LAST_REWARD, ending, step + 2
        is_terminal = ending == TERMINATED
        kind = EditKind.TERMINAL_OBSERVATION if is_terminal else EditKind.TRUNCATED_OBSERVATION
        yield kind, ending, step
        return
    if not episodes.is_first[step]:
        yield EditKind.MIDDLE_REWARD, STEP, step + 1
    elif (previous := episodes.previous_last_step(step)) is not None:
        yield EditKind.FIRST_REWARD, int(episodes.ending[previous]), previous
        yield EditKind.FIRST_OBSERVATION, int(episodes.ending[previous]), previous
    # A target of several steps needs the rest of the episode to be long enough.
    steps_left = episodes.last_of[episodes.episode[step]] - step
    if is_at_edge or 4 <= steps_left <= max(recorded.EPISODE_LENGTHS):
        yield EditKind.LATER_OBSERVATIONS, STEP, step + 1


def choose_recording(real_run: RunCapture, truncates: bool) -> Recording:
    """Return the recording whose episodes meet the edges of the script's rollouts in most ways.

    A fault at the end of a rollout shows only if that falls inside an episode, or only if it falls
    on a boundary. The first update of a run on the real env gives the length of a rollout.
    """
    counts: Mapping[str, int] = real_run.first("update").get("counts", {})
    names = sorted(counts, key=lambda name: -counts[name])[:PLANNED_ENVS]

    def score(variant: int) -> float:
        total = 0.0
        for reset_takes_a_step in (False, True):
            edges = []
            for name in names:
                events = real_run.envs[name]["event"][1 : counts[name]]
                length = len(events) if reset_takes_a_step else int((events != RESET).sum())
                episodes = recorded.episodes(Recording(variant, truncates), name)
                edges += _edges(episodes, length, reset_takes_a_step)
            inside = sum(edge in ("first", "inner") for edge in edges)
            total += 3 * min(inside, 1) + min(inside, 5) / 2 + len(set(edges) - {"reset"})
        return total

    return Recording(max(range(VARIANTS), key=score), truncates)


def _edges(episodes: Iterator[tuple[int, int]], length: int, has_reset_step: bool) -> list[str]:
    """Return what kind of step ends each of the first rollouts."""
    rollouts = min(4, 1 + 4000 // (length + 1))  # about as many as a run will see
    kinds: list[str] = []
    while len(kinds) < min(length * rollouts, 10_000):
        steps, ending = next(episodes)
        last = "truncated" if ending == TRUNCATED else "terminated"
        kinds += ["first", *["inner"] * (steps - 2), last, *["reset"] * has_reset_step]
    return kinds[length - 1 :: length][:rollouts] if length else []
