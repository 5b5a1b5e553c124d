"""Measures how far one experiment's edits moved each step's gradient, and says how far is enough.

With frozen weights, a step that does not depend on an edit keeps its gradient bit for bit, unless
the script normalizes by statistics that include the edit. Then every step moves a little. That
spread is measured in the same run, on steps that cannot depend on an edit in any other way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from harness.judging.audit.captures import Episodes, RunCapture
from harness.judging.audit.edits import REWARD_EDITS, Edit
from harness.judging.audit.rows import UNMATCHED, NetworkRows

ROUNDING = 2e-5  # of a typical row's gradient
SAME_ROW = 0.05  # the largest distance between its codes in two runs
SMALL_BATCH = 16  # rows; normalizing fewer can spread an edit at its full size
FEWEST_CONTROLS, CONTROL_SHARE = 12, 0.05


@dataclass(frozen=True)
class Response:
    """How one network responded to one experiment. Each array has an element for each step."""

    network: NetworkRows
    edits: Sequence[Edit]
    change: np.ndarray  # of the gradient; NaN where the step was not trained on in both runs
    batch_spread: np.ndarray  # the spread in the step's own batches
    is_at_edge: np.ndarray
    is_saturated: np.ndarray
    effect: float  # the typical change of a step that an edit reaches directly
    spread: float  # the typical change of a step that none reaches
    rounding: float

    @property
    def edits_rewards(self) -> bool:
        return self.edits[0].kind in REWARD_EDITS

    @property
    def is_exact(self) -> bool:
        return self.spread <= self.rounding

    def resolves(self, ratio: float) -> bool:
        """Return whether the direct effect stands out from the spread by this factor."""
        return self.effect > 100 * self.rounding and self.effect >= ratio * self.spread

    @cached_property
    def is_step_exact(self) -> np.ndarray:
        """Return which steps no spread can have reached. Batches with few edits can hide one."""
        return self.is_exact & (self.batch_spread <= self.rounding)

    @cached_property
    def spread_tail(self) -> np.ndarray:
        """Return, for each step, a change that the spread reaches in none of thousands of steps."""
        return 40 * np.maximum(self.spread, 2 * self.batch_spread)

    @cached_property
    def leak_threshold(self) -> np.ndarray:
        """Return how much each step's gradient must change for an edit to count as training it."""
        share = np.where(self.is_step_exact, 0.05, 0.25)
        threshold = np.maximum(max(10 * self.rounding, 6 * self.spread), share * self.effect)
        is_small = np.median(list(map(len, self.network.rows_by_pass.values()))) < SMALL_BATCH
        return np.maximum(threshold, 3 * self.batch_spread) if is_small else threshold


class Reading(NamedTuple):
    """The change of one step, which an edit should or should not have caused."""

    response: Response
    edit: Edit
    step: int

    @property
    def change(self) -> float:
        return float(self.response.change[self.step])

    @property
    def has_moved(self) -> bool:
        return self.change > max(self.response.rounding, 5 * self.response.spread)

    @property
    def is_still(self) -> bool:
        return self.change <= max(self.response.rounding, 3 * self.response.spread)

    @property
    def has_leaked(self) -> bool:
        return self.change >= self.response.leak_threshold[self.step]


Movement = Literal["moved", "still", "unclear"]


def expected_movement(readings: Sequence[Reading], fewest: int = 3) -> Movement:
    """Return whether steps that should depend on their edits do.

    One step may stay still by chance, as when its value happens not to change. Under a spread, that
    is far more likely.
    """
    readings = [r for r in readings if r.has_moved or not r.response.is_saturated[r.step]]
    if not readings:
        return "unclear"
    if np.mean([reading.has_moved for reading in readings]) >= 0.5:
        return "moved"
    still_share = np.mean([reading.is_still for reading in readings])
    if all(reading.response.is_exact for reading in readings):
        return "still" if len(readings) >= fewest and still_share >= 0.9 else "unclear"
    for ratio, count, share in ((20, 6, 0.8), (100, 3, 1)):  # the smaller the spread, the fewer
        is_resolved = all(reading.response.resolves(ratio) for reading in readings)
        if is_resolved and len(readings) >= count and still_share >= share:
            return "still"
    return "unclear"


def forbidden_movement(readings: Sequence[Reading]) -> Movement:
    """Return whether steps that must not depend on their edits do."""
    resolved = [reading for reading in readings if reading.response.resolves(8)]
    leaks = [reading for reading in resolved if reading.has_leaked]
    clear_leaks = [leak for leak in leaks if leak.change >= leak.response.spread_tail[leak.step]]
    # One step is enough only where few can be tried, as at the edge of a long rollout.
    is_rare = len(resolved) <= 2 and any(r.response.is_step_exact[r.step] for r in leaks)
    if is_rare or len(clear_leaks) >= 2 or len(leaks) >= max(5, 0.7 * len(resolved)):
        return "moved"
    unchanged = [reading for reading in readings if reading.change <= reading.response.rounding]
    return "still" if max(len(resolved), len(unchanged)) >= 2 else "unclear"


def stray_steps(response: Response, episodes: Episodes) -> np.ndarray:
    """Return the steps of unedited episodes that moved far more than the spread can explain."""
    if not response.resolves(8):
        return np.zeros(0, int)
    edited = episodes.episode[[edit.step for edit in response.edits]]
    is_elsewhere = episodes.is_step & ~np.isin(episodes.episode, edited)
    strays = np.flatnonzero(
        is_elsewhere
        & (response.change >= np.maximum(response.leak_threshold, response.spread_tail))
    )
    # Behind a normalizer, a few rows may be taken for the wrong step.
    fewest = 2 if response.is_step_exact[strays].all() else max(5, len(response.edits) // 3)
    return strays if len(strays) >= fewest else strays[:0]


def measure_response(
    network: NetworkRows, episodes: Episodes, edits: Sequence[Edit], edited_run: RunCapture
) -> Response:
    edited_episodes = episodes.episode[[edit.step for edit in edits]]
    edits_rewards = edits[0].kind in REWARD_EDITS
    is_in_edited_episode = np.isin(episodes.episode[network.step], edited_episodes)
    row_change = _row_changes(network, edited_run, is_in_edited_episode & (not edits_rewards))
    # A normalizer's spread can tip the choice of an action, and with it the whole gradient.
    other_actions = Episodes(edited_run.envs).action
    if len(other_actions) == episodes.size:
        is_tipped = (other_actions != episodes.action)[network.step]
        row_change[is_tipped & ~is_in_edited_episode] = np.nan
    rows = np.flatnonzero((network.step != UNMATCHED) & ~np.isnan(row_change))

    def by_step(values: np.ndarray) -> np.ndarray:
        return _medians(network.step[rows], values[rows].astype(float), episodes.size)

    change = by_step(row_change)
    if edits_rewards:  # wherever they land, since a fault may put them in the wrong place
        direct = np.sort(change[~np.isnan(change)])[-len(edits) :]
    else:
        direct = change[[index for edit in edits for index in edit.indices(episodes)]]
    controls = np.unique(network.step[_control_rows(network, rows, episodes, edits)])
    return Response(
        network,
        edits,
        change,
        batch_spread=by_step(_batch_spreads(network, row_change, is_in_edited_episode)),
        is_at_edge=by_step(network.is_at_edge) > 0.5,
        is_saturated=by_step(network.is_saturated) >= 0.5,
        effect=_median(direct),
        spread=_median(change[controls]),
        rounding=ROUNDING * _median(np.linalg.norm(network.gradient[rows], axis=1)),
    )


def _row_changes(network: NetworkRows, run: RunCapture, may_differ: np.ndarray) -> np.ndarray:
    """Return the change of each row's gradient, or NaN where the run trained on another step.

    Prioritized replay, for example, samples other steps as soon as an edit changes a priority.
    """
    change = np.full(len(network.step), np.nan)
    for number, rows in network.rows_by_pass.items():
        batch = run.passes[number].networks.get(network.name) if number < len(run.passes) else None
        if batch is None or batch.gradient.shape != network.gradient[rows].shape:
            continue
        distance = np.abs(network.code_columns.decode(batch.features) - network.codes[rows])
        is_same = (distance.max(axis=1) < SAME_ROW) | may_differ[rows]
        if is_same.mean() >= 0.9:
            sizes = np.linalg.norm(batch.gradient - network.gradient[rows], axis=1)
            change[rows] = np.where(is_same, sizes, np.nan)
    return change


def _batch_spreads(
    network: NetworkRows, row_change: np.ndarray, is_edited: np.ndarray
) -> np.ndarray:
    """Return, for each row, a typical change in its batch, or 0 if a row there did not change.

    Normalizing a batch moves all of its rows, and the further, the more edits happen to be in it.
    Rows of edited episodes count only in a batch that has few others.
    """
    spreads = np.zeros(len(row_change))
    is_measured = ~np.isnan(row_change) & network.gradient.any(axis=1)
    for rows in network.rows_by_pass.values():
        measured = rows[is_measured[rows]]
        unedited = measured[~is_edited[measured]]
        changes = np.sort(row_change[unedited if len(unedited) >= 4 else measured])
        if len(changes) > 1 and changes[0] > 0:
            spreads[rows] = changes[len(changes) // (2 if len(rows) < SMALL_BATCH else 4)]
    return spreads


def _control_rows(
    network: NetworkRows, rows: np.ndarray, episodes: Episodes, edits: Sequence[Edit]
) -> np.ndarray:
    """Return the rows that a normalizer would move, but that a return would not.

    A running normalizer moves the steps after an edit, and a batch's normalizer those in its batch.
    A return that ignores the ends of episodes moves the steps before an edit, so the controls are
    the steps with the longest way to the next one.
    """
    edited = np.sort([edit.step for edit in edits])
    steps = network.step[rows]
    position = np.searchsorted(edited, steps)
    before, ahead = edited[position - 1], edited[position % len(edited)]
    follows_edit = (position > 0) & (episodes.env[before] == episodes.env[steps])
    is_edit_ahead = (position < len(edited)) & (ahead <= network.newest[rows])
    may_depend = is_edit_ahead & (episodes.episode[ahead] == episodes.episode[steps])
    if edits[0].kind not in REWARD_EDITS:  # a stack of frames or a memory carries it forward
        may_depend |= follows_edit & (episodes.episode[before] == episodes.episode[steps])
    is_control = follows_edit & ~may_depend & episodes.is_step[steps]

    passes = network.backward_pass[rows]
    shares_batch = np.isin(passes, passes[may_depend])
    if (is_control & shares_batch).sum() >= FEWEST_CONTROLS:
        is_control &= shares_batch
    distance = np.where(is_edit_ahead, ahead - steps, episodes.size)[is_control]
    if len(distance) <= FEWEST_CONTROLS:
        return rows[is_control]
    count = max(FEWEST_CONTROLS, int(CONTROL_SHARE * len(distance)))
    return rows[is_control][distance >= np.sort(distance)[-count]]


def _medians(groups: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Return the median of the values of each group from 0 to `size`, or NaN if it has none."""
    order = np.lexsort((values, groups))
    present, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    medians = np.full(size, np.nan)
    medians[present] = values[order][starts + counts // 2]
    return medians


def _median(values: np.ndarray) -> float:
    values = values[~np.isnan(values)]
    return float(np.median(values)) if len(values) else 0.0
