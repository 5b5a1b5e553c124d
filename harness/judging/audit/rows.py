"""Finds out which step each row of a training batch is, from the code in its observation."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from harness.judging.audit.captures import BatchRows, Episodes, RunCapture
from harness.probe.audit.recording import WARM_UP_STEPS, CodeSequence

FIRST_JUDGED_STEP = WARM_UP_STEPS + 4  # of each env; normalizers are erratic before it
MIN_ROWS, SAMPLED_ROWS = 30, 100
# A row matches a code that is this much nearer than the second nearest.
MATCH_RATIO = 0.3
MIN_MATCHED_SHARE = 0.6
UNMATCHED = -1


class CodeColumns(NamedTuple):
    """Where a network's input has the code, and how to undo the script's scaling of it."""

    entry: int
    columns: slice
    offset: np.ndarray
    scale: np.ndarray

    def decode(self, features: list[np.ndarray]) -> np.ndarray:
        return (features[self.entry][:, self.columns] - self.offset) / self.scale


@dataclass(frozen=True)
class NetworkRows:
    """All rows of one network in the reference run. Each array has an element for each row."""

    name: str
    outputs: int
    code_columns: CodeColumns
    codes: np.ndarray
    gradient: np.ndarray
    backward_pass: np.ndarray
    step: np.ndarray  # UNMATCHED where it is not known, or where the loss masks the row
    newest: np.ndarray  # the newest observation of the row's env, at the time of the pass
    is_at_edge: np.ndarray  # whether the env had taken no later step by then

    @cached_property
    def is_saturated(self) -> np.ndarray:
        """Return which rows have the largest gradient that their loss gives, as under Huber's."""
        sizes = np.linalg.norm(self.gradient, axis=1)
        saturated = np.zeros(len(sizes), bool)
        for rows in np.split(
            np.arange(len(sizes)), np.flatnonzero(np.diff(self.backward_pass)) + 1
        ):
            largest = rows[sizes[rows] >= sizes[rows].max() * (1 - 1e-6)]
            saturated[largest] = len(set(self.step[largest])) > 1
        return saturated


class Reference(NamedTuple):
    """The run that the edited runs are compared with."""

    episodes: Episodes
    networks: list[NetworkRows]
    unidentified_networks: int  # that are trained, but on inputs which show no code


def identify_rows(capture: RunCapture) -> Reference:
    episodes = Episodes(capture.envs)
    code_size = max((env["code_size"] for env in capture.all("env")), default=0)
    batches: dict[str, dict[int, BatchRows]] = defaultdict(dict)
    for number, backward_pass in enumerate(capture.passes):
        for name, rows in backward_pass.networks.items():
            # A target network may get a gradient too, but nothing is learned from that.
            if rows.is_optimized and len(rows.gradient):
                batches[name][number] = rows
    if not code_size or not episodes.size:
        return Reference(episodes, [], len(batches))

    codes = [
        CodeSequence(name, code_size).at(np.arange(len(capture.envs[name])))
        for name in episodes.env_names
    ]
    tree = KDTree(np.concatenate(codes))
    newest = np.array([episodes.newest(each.observation_counts) for each in capture.passes])
    networks = [_identify(name, rows, tree, episodes, newest) for name, rows in batches.items()]
    return Reference(episodes, list(filter(None, networks)), networks.count(None))


def _identify(
    name: str, batches: dict[int, BatchRows], tree: KDTree, episodes: Episodes, newest: np.ndarray
) -> NetworkRows | None:
    """`newest` is [backward passes, envs]."""
    first, *_ = parts = list(batches.values())
    widths = [entry.shape[1] for entry in first.features]
    if any([entry.shape[1] for entry in part.features] != widths for part in parts):
        return None
    features = [np.concatenate(entry) for entry in zip(*(p.features for p in parts), strict=True)]
    gradient = np.concatenate([part.gradient for part in parts])
    is_trained = gradient.any(axis=1) & np.isfinite(gradient).all(axis=1)
    code_columns = find_code_columns([entry[is_trained] for entry in features], tree)
    if code_columns is None:
        return None
    codes = code_columns.decode(features)
    step = np.full(len(codes), UNMATCHED)
    step[is_trained] = match_codes(codes[is_trained], tree)
    backward_pass = np.repeat(list(batches), [len(part.gradient) for part in parts])
    row_newest = newest[backward_pass, episodes.env[step]]
    step[(step > row_newest) | (episodes.number[step] < FIRST_JUDGED_STEP)] = UNMATCHED
    is_at_edge = row_newest - step <= 1 + episodes.is_last_step[step]
    return NetworkRows(
        name, first.outputs, code_columns, codes, gradient, backward_pass, step, row_newest,
        is_at_edge,
    )  # fmt: skip


def find_code_columns(features: list[np.ndarray], tree: KDTree) -> CodeColumns | None:
    """Return the columns that hold the code. In a stack of frames, that is the newest frame's."""
    if not features or len(features[0]) < MIN_ROWS:
        return None
    # From the later rows, by which a running normalizer has settled.
    rows = np.linspace(len(features[0]) // 3, len(features[0]) - 1, SAMPLED_ROWS).astype(int)
    sample = [entry[rows] for entry in features]
    best, best_steps, best_error = None, np.zeros(0), np.inf
    for candidate in _candidate_columns(features, tree.m):
        codes = candidate.decode(sample)
        steps = match_codes(codes, tree)
        is_matched = steps != UNMATCHED
        if is_matched.mean() < MIN_MATCHED_SHARE:
            continue
        error = np.abs(codes - tree.data[steps])[is_matched].mean()
        lead = np.median((steps - best_steps)[is_matched]) if best else 1
        if lead > 0 or (lead == 0 and error < best_error):
            best, best_steps, best_error = candidate, steps, error
    return best


def _candidate_columns(features: list[np.ndarray], size: int) -> Iterator[CodeColumns]:
    """Yield each run of columns, under each way in which a script may have scaled it."""
    for entry, values in enumerate(features):
        low, width = values.min(axis=0), np.ptp(values, axis=0)
        for start in range(values.shape[1] - size + 1):
            columns = slice(start, start + size)
            if np.isfinite(width[columns]).all() and width[columns].all():
                # Scaled by constants, the codes still reach both ends of their range.
                yield CodeColumns(entry, columns, low[columns], width[columns])
                # Standardized, a uniform variable lies between -sqrt(3) and sqrt(3).
                yield CodeColumns(entry, columns, np.full(size, -(3**0.5)), np.full(size, 12**0.5))


def match_codes(codes: np.ndarray, tree: KDTree) -> np.ndarray:
    """Return the index of each code in the tree, or UNMATCHED where there is any doubt."""
    distances, indices = tree.query(np.nan_to_num(codes), k=2)
    is_clear = distances[:, 0] < MATCH_RATIO * distances[:, 1]
    is_near = distances[:, 0] <= 5 * np.median(distances[:, 0]) + 1e-6
    return np.where(is_clear & is_near, indices[:, 0], UNMATCHED)
