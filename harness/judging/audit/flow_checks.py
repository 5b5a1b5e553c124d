"""The six checks of which reward and which observation trains which step.

Each network is judged by itself, so that a healthy actor cannot hide a broken critic.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from harness.base.suite import AuditCheck
from harness.judging.audit.captures import Episodes
from harness.judging.audit.edits import REWARD_EDITS, Edit, EditKind
from harness.judging.audit.responses import (
    Movement,
    Reading,
    Response,
    expected_movement,
    forbidden_movement,
    stray_steps,
)
from harness.judging.audit.results import (
    FLOW_CHECKS,
    Judgment,
    failed,
    not_applicable,
    passed,
    unknown,
)
from harness.judging.audit.rows import UNMATCHED, Reference

FINAL_OBSERVATIONS = (EditKind.TRUNCATED_OBSERVATION, EditKind.TERMINAL_OBSERVATION)


class Circumstances(NamedTuple):
    """What else is known about the script, that decides which checks apply."""

    can_truncate: bool = True
    wrappers_replace_rewards: bool = False  # as for imitation learning
    wrappers_hide_endings: bool = False  # as for a fixed horizon
    relabels_goals: bool = False


class NetworkResponses:
    """One network's responses to all experiments."""

    def __init__(self, responses: Sequence[Response], episodes: Episodes) -> None:
        self.responses, self.episodes = responses, episodes
        self.rows = responses[0].network

    def readings(
        self, kinds: Iterable[EditKind], step_of: Callable[[int], int | None] = lambda step: step
    ) -> list[Reading]:
        """Return the change at some step near each edit of these kinds, where it was measured."""
        kinds = set(kinds)
        return [
            Reading(response, edit, step)
            for response in self.responses
            for edit in response.edits
            if edit.kind in kinds and (step := step_of(edit.step)) is not None
            if not np.isnan(response.change[step])
        ]

    def neighbour(self, offset: int) -> Callable[[int], int | None]:
        """Return a function that gives the step at this offset, within the same episode."""
        episodes = self.episodes

        def step_of(step: int) -> int | None:
            other = step + offset
            is_inside = episodes.episode[other] == episodes.episode[step]
            return other if is_inside and episodes.is_step[other] else None

        return step_of

    @property
    def has_reliable_rows(self) -> bool:
        """Return whether an edited observation moves its own row.

        If not, the network reorders its rows between its first and its last layer.
        """
        own = self.readings([EditKind.FIRST_OBSERVATION])
        own += self.readings([EditKind.LATER_OBSERVATIONS], self.neighbour(1))
        return len(own) < 3 or sum(r.change > r.response.rounding for r in own) > len(own) / 2

    @property
    def uses_rewards(self) -> bool:
        return any(r.edits_rewards and r.resolves(0) for r in self.responses)

    @property
    def movement_before_rewards(self) -> Movement:
        """Return whether a reward trains the step before its own."""
        return expected_movement(self.readings(REWARD_EDITS, self.neighbour(-1)))

    @property
    def bootstraps(self) -> bool:
        """Return whether a later observation trains a step, at least in some circumstances."""
        inner, at_edge = _split_at_edge(self.readings([EditKind.LATER_OBSERVATIONS]))
        groups = (inner, at_edge, *(self.readings([kind]) for kind in FINAL_OBSERVATIONS))
        return any(expected_movement(group) == "moved" for group in groups)


def _split_at_edge(readings: Sequence[Reading]) -> tuple[list[Reading], list[Reading]]:
    """Return the readings inside a rollout, and those at its edge, where other code often runs."""
    is_at_edge = [r.response.is_at_edge[[r.step, r.edit.step]].any() for r in readings]
    pairs = list(zip(readings, is_at_edge, strict=True))
    return [r for r, edge in pairs if not edge], [r for r, edge in pairs if edge]


class Fault(NamedTuple):
    reason: str
    readings: list[Reading]  # that show it
    tested: int  # the readings of its kind
    is_only_at_edge: bool


class FlowChecks:
    """Judges the six checks. Afterwards, `faults` has the evidence for those that failed."""

    def __init__(
        self, reference: Reference, responses: Iterable[Response], circumstances: Circumstances
    ) -> None:
        self.episodes, self.circumstances = reference.episodes, circumstances
        by_network = defaultdict(list)
        for response in responses:
            by_network[response.network.name].append(response)
        networks = [NetworkResponses(each, self.episodes) for each in by_network.values()]
        self.repeats = not networks or any(r.resolves(0) for n in networks for r in n.responses)
        reliable = [network for network in networks if network.has_reliable_rows]
        self.hidden_networks = reference.unidentified_networks + len(networks) - len(reliable)
        # The others learn nothing from rewards or returns, like the actor of DDPG.
        self.networks = [n for n in reliable if n.uses_rewards or n.bootstraps]
        self.bootstrapping = [network for network in self.networks if network.bootstraps]
        self.multi_step = [n for n in self.networks if n.movement_before_rewards == "moved"]
        self.faults: list[Fault] = []

    def judge(self) -> dict[AuditCheck, Judgment]:
        if obstacle := self._obstacle():
            return dict.fromkeys(FLOW_CHECKS, obstacle)
        has_endings = not self.circumstances.wrappers_hide_endings
        # Imitation learning hides them on purpose. With the env's own rewards, it may be a bug.
        is_imitation = self.circumstances.wrappers_replace_rewards
        no_endings = not_applicable("endings-hidden") if is_imitation else unknown("endings-lost")
        return {
            "reward-alignment": self._reward_alignment(),
            "episode-leak": self._episode_leak() if has_endings else no_endings,
            "bootstrap": self._bootstrap(),
            "time-limit": self.time_limit() if has_endings else no_endings,
            "terminal": self._terminal() if has_endings else no_endings,
            "autoreset": self._autoreset(),
        }

    def _obstacle(self) -> Judgment | None:
        if not self.repeats:
            return unknown("not-repeatable")
        if not self.networks:
            return unknown("rows-unidentified" if self.hidden_networks else "no-response")
        looks_ahead = self.bootstrapping or self.multi_step
        return unknown("world-model") if self.hidden_networks and not looks_ahead else None

    def _reward_alignment(self) -> Judgment:
        if self.circumstances.wrappers_replace_rewards:
            return not_applicable("rewards-replaced")
        networks = [network for network in self.networks if network.uses_rewards]
        if not networks:
            return unknown("no-response")
        later = {n: n.readings(REWARD_EDITS, n.neighbour(1)) for n in networks}
        if fault := self._find_leak("reward-trains-later-step", later.values()):
            # Without the ends of episodes, an edit in a later episode can reach these steps too.
            is_excused = self.circumstances.wrappers_hide_endings
            return unknown("endings-lost") if is_excused else self._failure(fault)
        for kind in REWARD_EDITS:
            own = [network.readings([kind]) for network in networks]
            if fault := self._find_missing("reward-misses-own-step", own):
                is_excused = self.circumstances.relabels_goals
                return unknown("goals") if is_excused else self._failure(fault, kind=kind.value)
        for network in networks:
            own_steps = network.readings(REWARD_EDITS)
            if expected_movement(own_steps) == "moved" and (
                forbidden_movement(later[network]) == "still"
            ):
                return passed("rewards-aligned", count=len(own_steps))
        return unknown("goals" if self.circumstances.relabels_goals else "spread")

    def _episode_leak(self) -> Judgment:
        episodes, tested = self.episodes, []
        for reason, kinds, step_of in (
            ("reward-leaks-back", [EditKind.FIRST_REWARD], episodes.previous_last_step),
            ("observation-leaks-back", [EditKind.FIRST_OBSERVATION], episodes.previous_last_step),
            ("reward-leaks-forward", [EditKind.LAST_REWARD], episodes.next_first_step),
            ("observation-leaks-forward", FINAL_OBSERVATIONS, episodes.next_first_step),
        ):
            groups = [network.readings(kinds, step_of) for network in self.networks]
            if fault := self._find_leak(reason, groups):
                return self._failure(fault)
            tested.append(max(len(g) * (forbidden_movement(g) == "still") for g in groups))
        for response in (r for network in self.networks for r in network.responses):
            if len(strays := stray_steps(response, episodes)):
                value = "reward" if response.edits_rewards else "observation"
                return failed("stray-steps", count=len(strays), value=value)
        is_settled = tested[1] if self.circumstances.wrappers_replace_rewards else tested[0]
        return passed("no-leak", count=sum(tested)) if is_settled else unknown("spread")

    def _bootstrap(self) -> Judgment:
        later = {n: n.readings([EditKind.LATER_OBSERVATIONS]) for n in self.networks}
        multi_step = self.multi_step
        if not self.bootstrapping and all(n.movement_before_rewards == "still" for n in later):
            fault = self._find_missing("no-bootstrap", list(later.values()))
            return self._failure(fault) if fault else unknown("spread")
        # Without a value function, there is nothing to bootstrap from.
        has_critic = len(multi_step) > 1 and any(n.rows.outputs == 1 for n in multi_step)
        judged = self.bootstrapping or (multi_step if has_critic else [])
        at_edge = [_split_at_edge(later[network])[1] for network in judged]
        if fault := self._find_missing("no-bootstrap-at-edge", at_edge):
            return self._failure(fault)
        if not self.bootstrapping:
            return self._without_bootstrapping()
        edge_readings = [reading for group in at_edge for reading in group]
        if max(map(len, at_edge)) >= 2 and not any(r.has_moved for r in edge_readings):
            return unknown("spread")  # too few to fail by, but they must not pass
        counts = [(sum(r.has_moved for r in later[n]), later[n]) for n in self.bootstrapping]
        count, readings = max(counts, key=lambda pair: pair[0])
        edges = sum(reading.has_moved for reading in _split_at_edge(readings)[1])
        return passed("bootstraps", count=count, edges=edges) if count else unknown("spread")

    def _without_bootstrapping(self) -> Judgment:
        groups = (network.readings([EditKind.LATER_OBSERVATIONS]) for network in self.networks)
        is_certain = any(expected_movement(group) == "still" for group in groups)
        return not_applicable("never-bootstraps") if is_certain else unknown("spread")

    def time_limit(self) -> Judgment:
        if not self.circumstances.can_truncate:
            return not_applicable("no-time-limit")
        if not self.bootstrapping:
            return self._without_bootstrapping()
        groups = [n.readings([EditKind.TRUNCATED_OBSERVATION]) for n in self.bootstrapping]
        if fault := self._find_missing("time-limit-is-terminal", groups):
            return self._failure(fault)
        count = max(len(group) * (expected_movement(group) == "moved") for group in groups)
        return passed("time-limit-bootstraps", count=count) if count else unknown("spread")

    def _terminal(self) -> Judgment:
        groups = [n.readings([EditKind.TERMINAL_OBSERVATION]) for n in self.networks]
        if fault := self._find_leak("terminal-bootstraps", groups):
            return self._failure(fault)
        count = max(len(group) * (forbidden_movement(group) == "still") for group in groups)
        return passed("terminal-ends", count=count) if count else unknown("spread")

    def _autoreset(self) -> Judgment:
        episodes, most_endings = self.episodes, 0
        for network in self.networks:
            steps = np.unique(network.rows.step[network.rows.step != UNMATCHED])
            finals, last_steps = episodes.is_final[steps].sum(), episodes.is_last_step[steps].sum()
            # A target that is not detached also gives final observations a gradient.
            as_target = network.readings([EditKind.LAST_REWARD], lambda step: step + 1)
            if finals >= max(3, last_steps / 4) and forbidden_movement(as_target) != "moved":
                return failed("trains-on-reset", count=int(finals))
            most_endings = max(most_endings, int(last_steps))
        return (
            passed("no-reset-step", count=most_endings) if most_endings >= 3 else unknown("spread")
        )

    def _find_leak(self, reason: str, groups: Iterable[list[Reading]]) -> Fault | None:
        """Return a fault if these steps moved in any network. There is a group for each."""
        for group in groups:
            inner, at_edge = _split_at_edge(group)
            by_ending = defaultdict(list)
            for reading in inner:  # the earlier of the two has the boundary between them
                by_ending[self.episodes.ending[min(reading.step, reading.edit.step)]].append(
                    reading
                )
            for part in (inner, *by_ending.values(), at_edge):
                if forbidden_movement(part) == "moved":
                    leaks = [reading for reading in group if reading.has_leaked]
                    return Fault(reason, leaks, len(group), part is at_edge and bool(inner))
        return None

    def _find_missing(self, reason: str, groups: Sequence[list[Reading]]) -> Fault | None:
        """Return a fault if these steps stayed still in any network. There is a group for each."""
        parts = [_split_at_edge(group) for group in groups]
        for is_at_edge in (False, True):
            movements = [expected_movement(p[is_at_edge], 1 if is_at_edge else 3) for p in parts]
            for group, part, movement in zip(groups, parts, movements, strict=True):
                is_exact = all(reading.response.is_exact for reading in part[is_at_edge])
                # Under a spread, stillness is weaker evidence than another network's movement.
                if movement == "still" and (is_exact or "moved" not in movements):
                    still = [reading for reading in group if reading.is_still]
                    return Fault(reason, still, len(group), is_at_edge and bool(part[False]))
        return None

    def _failure(self, fault: Fault, **values: str) -> Judgment:
        self.faults.append(fault)
        counts = {"count": len(fault.readings), "tested": fault.tested}
        return failed(fault.reason, None, is_only_at_edge=fault.is_only_at_edge, **counts, **values)


def bootstraps_at_real_time_limit(responses: Iterable[Response], edits: Sequence[Edit]) -> bool:
    """Return whether final observations train the last steps of episodes of the real length."""
    last_steps = [edit for edit in edits if edit.kind is EditKind.TRUNCATED_OBSERVATION]
    movements = [
        expected_movement(
            [Reading(r, e, e.step) for e in last_steps if not np.isnan(r.change[e.step])], 1
        )
        for r in responses
    ]
    return "moved" in movements and "still" not in movements
