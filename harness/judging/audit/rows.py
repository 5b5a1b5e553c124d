"""Finds out which step each row of a training batch is, from the code in its observation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
    def rows_by_pass(self) -> dict[int, np.ndarray]:
        numbers, starts = np.unique(self.backward_pass, return_index=True)
        return dict(zip(numbers, np.split(np.arange(len(self.step)), starts[1:]), strict=True))

    @cached_property
    def is_saturated(self) -> np.ndarray:
        """Return which rows have the largest gradient that their loss gives, as under Huber's."""
        sizes = np.linalg.norm(self.gradient, axis=1)
        saturated = np.zeros(len(sizes), bool)
        for rows in self.rows_by_pass.values():
            largest = rows[sizes[rows] >= sizes[rows].max() * (1 - 1e-6)]
            saturated[largest] = len(set(self.step[largest])) > 1
        return saturated


class Reference(NamedTuple):
    """The run that the edited runs are compared with."""

    episodes: Episodes
    networks: list[NetworkRows]
    unidentified_networks: int  # that are trained, but on inputs which show no code


def needs_more_runs(capture: RunCapture) -> bool:
    """Return whether the env is discrete, so that a run shows only one number of each code."""
    return any(env["levels"] > 1 for env in capture.all("env"))


def identify_rows(capture: RunCapture, other_parts: Sequence[RunCapture] = ()) -> Reference:
    """For a discrete env, `other_parts` are the runs that show the other numbers of each code."""
    episodes, batches = Episodes(capture.envs), _batches_by_network(capture)
    code_size = max((env["code_size"] for env in capture.all("env")), default=0)
    if not code_size or not episodes.size:
        return Reference(episodes, [], len(batches))
    codes_by_env = [
        CodeSequence(name, code_size).at(np.arange(len(capture.envs[name])))
        for name in episodes.env_names
    ]
    codes = np.concatenate(codes_by_env)
    levels = max(env["levels"] for env in capture.all("env"))
    tree = KDTree(np.floor(codes * levels) if other_parts else codes)
    normalized_tree = KDTree(np.concatenate(list(map(_as_normalized, codes_by_env))))
    other_batches = list(map(_batches_by_network, other_parts))
    newest = np.array([episodes.newest(each.observation_counts) for each in capture.passes])

    networks = []
    for name, rows in batches.items():
        gradient = np.concatenate([part.gradient for part in rows.values()])
        is_trained = gradient.any(axis=1) & np.isfinite(gradient).all(axis=1)
        features = _features(rows)
        if other_parts:
            others = [_features(other.get(name, {})) for other in other_batches]
            code_columns, step = _match_discrete_rows([features, *others], levels, tree)
        else:
            matches = (
                _match_continuous_rows(features, is_trained, t) for t in (tree, normalized_tree)
            )
            code_columns, step = max(matches, key=lambda match: np.sum(match[1] != UNMATCHED))
        if code_columns is None:
            continue
        backward_pass = np.repeat(list(rows), [len(part.gradient) for part in rows.values()])
        row_newest = newest[backward_pass, episodes.env[step]]
        is_judged = is_trained & (step <= row_newest) & (episodes.number[step] >= FIRST_JUDGED_STEP)
        network = NetworkRows(
            name,
            next(iter(rows.values())).outputs,
            code_columns,
            code_columns.decode(features),
            gradient,
            backward_pass,
            step=np.where(is_judged, step, UNMATCHED),
            newest=row_newest,
            is_at_edge=row_newest - step <= 1 + episodes.is_last_step[step],
        )
        networks.append(network)
    return Reference(episodes, networks, len(batches) - len(networks))


def _as_normalized(codes: np.ndarray) -> np.ndarray:
    """Return one env's codes as they are decoded after a running normalizer of that env alone.

    Such a normalizer sees so few observations that its errors can exceed the gaps between codes.
    """
    counts = np.arange(1, len(codes) + 1)[:, None]
    mean = codes.cumsum(axis=0) / counts
    variance = (codes**2).cumsum(axis=0) / counts - mean**2
    return (codes - mean) / np.sqrt(12 * variance + 1e-9) + 0.5


def _batches_by_network(capture: RunCapture) -> dict[str, dict[int, BatchRows]]:
    """Return each network's rows, by the number of the backward pass."""
    batches: dict[str, dict[int, BatchRows]] = defaultdict(dict)
    for number, backward_pass in enumerate(capture.passes):
        for name, rows in backward_pass.networks.items():
            # A target network may get a gradient too, but nothing is learned from that.
            if rows.is_optimized and len(rows.gradient):
                batches[name][number] = rows
    return batches


def _features(batches: dict[int, BatchRows]) -> list[np.ndarray]:
    entries = zip(*(rows.features for rows in batches.values()), strict=True)
    return [np.concatenate(parts) for parts in entries]


def _match_continuous_rows(
    features: list[np.ndarray], is_trained: np.ndarray, tree: KDTree
) -> tuple[CodeColumns | None, np.ndarray]:
    step = np.full(len(is_trained), UNMATCHED)
    code_columns = find_code_columns([entry[is_trained] for entry in features], tree)
    if code_columns:
        step[is_trained] = match_codes(code_columns.decode(features)[is_trained], tree)
    return code_columns, step


def _match_discrete_rows(
    features_by_run: list[list[np.ndarray]], levels: int, tree: KDTree
) -> tuple[CodeColumns | None, np.ndarray]:
    for entry, inputs in enumerate(zip(*features_by_run, strict=False)):
        if len({values.shape for values in inputs}) == 1 and len(inputs[0]) >= MIN_ROWS:
            shown = _levels_in(np.concatenate(inputs), levels).reshape(len(inputs), -1).T
            distances, indices = tree.query(shown, k=2)
            step = np.where(
                (distances[:, 0] == 0) & (distances[:, 1] > 0), indices[:, 0], UNMATCHED
            )
            # Random levels would match as often as the recording fills their space.
            if np.mean(distances[:, 0] == 0) >= max(0.95, 2 * tree.n / levels**tree.m):
                return CodeColumns(entry, slice(None), np.zeros(1), np.ones(1)), step
    return None, np.zeros(0, int)


def _levels_in(values: np.ndarray, levels: int) -> np.ndarray:
    """Return the level of each row, from a one-hot encoding or the first column that varies."""
    varying = values[:, np.ptp(values, axis=0) > 0]
    if varying.shape[1] >= levels:
        return varying[:, :levels].argmax(axis=1)
    return np.unique(varying[:, :1].sum(axis=1), return_inverse=True)[1]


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
