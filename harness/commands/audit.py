"""Find bugs in one version of a script, by experiments on a recorded env."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.base.cases import Case
from harness.base.suite import AuditCheck, Suite
from harness.base.suite_file import load_suite
from harness.base.text import counted
from harness.judging.audit import direct_checks
from harness.judging.audit.captures import RunCapture
from harness.judging.audit.discounts import check_discount
from harness.judging.audit.edits import (
    OBSERVATION_EDITS,
    REWARD_EDITS,
    Edit,
    EditKind,
    choose_recording,
    numbers_by_env,
    plan_edits,
)
from harness.judging.audit.examples import EditExample, choose_examples
from harness.judging.audit.flow_checks import (
    Circumstances,
    FlowChecks,
    bootstraps_at_real_time_limit,
)
from harness.judging.audit.responses import Response, measure_response
from harness.judging.audit.results import CHECKS, FLOW_CHECKS, Judgment, passed, unknown
from harness.judging.audit.rows import UNMATCHED, Reference, identify_rows, needs_more_runs
from harness.probe.audit.protocol import TRUNCATED, Experiment, Recording
from harness.probe.audit.recording import EPISODE_LENGTHS, MAX_CODE_SIZE
from harness.report.audit import AuditReport, CaseAudit, describe_audit
from harness.running.audit_lanes import Lane, open_lanes, run_experiments
from harness.running.driver import Progress
from harness.store.store import Store
from harness.workspace.checkout import Checkout, checked_out
from harness.workspace.machine import cores

# The script as it is, on the real env and with its own seeds, up to its first few updates.
REAL_RUN = Experiment(updates=4, seeds_generators=False)
MOST_REPAIRS = 4
LONGEST_REPLAYED_TIME_LIMIT = 2000
MIN_STEPS_PER_ENV = 48


def load_audited_suite(path: Path | None, flags: Mapping[str, Any]) -> Suite:
    """Load a suite for one seed, so that a command which takes no seed is accepted."""
    return load_suite(path, {**flags, "num_seeds": 1})


def audit_suite(suite: Suite, store: Store, progress: Progress) -> AuditReport:
    """Audit each case of the suite, on the code as it is now."""
    with checked_out(suite, store) as checkout:
        checkout.prepare()
        for notice in checkout.notices:
            progress.warn(notice)
        cases = [_audit_case(checkout, case, progress) for case in checkout.cases.values()]
        return describe_audit(cases, suite.allow, checkout.name)


def _audit_case(checkout: Checkout, case: Case, progress: Progress) -> CaseAudit:
    seed = checkout.suite.start_seed
    takes_seed = case.argv(seed, "") != case.argv(seed + 1, "") or case.trains_in_batches
    seeds = [seed, seed, *([seed + 1] if takes_seed else [])]
    with open_lanes(checkout, case, seeds) as lanes:
        return CaseAuditor(case, lanes, checkout.suite.workers or cores(), progress).audit()


class CaseAuditor:
    """The experiments on one case. The first two lanes have one seed, and any third another."""

    def __init__(self, case: Case, lanes: list[Lane], workers: int, progress: Progress) -> None:
        self.case, self.lanes, self.progress = case, lanes, progress
        self.working_lanes = lanes[: min(2, workers)]

    def audit(self) -> CaseAudit:
        self._say("running the script on the real env")
        for lane in self.working_lanes:  # so that their imports overlap
            lane.launch()
        real_run = self._run([REAL_RUN], self.lanes[:1])[0]
        if real_run.failure:
            untouched = self._run([replace(REAL_RUN, is_passive=True)], self.lanes[:1])[0]
            if untouched.failure:
                return self._unseen(unknown("crashed"), crash=untouched)
            return self._unseen(_disturbed(real_run))
        if obstacle := _obstacle(real_run):
            return self._unseen(obstacle)
        if real_run.first("update")["ranks"] > 1:  # two runs at once would want the same port
            self.working_lanes = self.lanes[:1]

        can_truncate = self._can_truncate(real_run)
        recording = choose_recording(real_run, can_truncate)
        self._say("running it on the recorded env")
        inspection = Experiment(recording, min_steps=MIN_STEPS_PER_ENV, inspects=True)
        reference_run, seed_runs = self._run_beside_seed_runs(inspection)
        reference = self._identify_rows(reference_run, recording)
        seeding = direct_checks.check_seeding(real_run, *seed_runs, _training_envs(reference))
        if obstacle := _obstacle(reference_run):
            return self._unseen(obstacle, seeding=seeding)

        flow, examples, responses = self._check_flow(reference_run, reference, recording, real_run)
        judgments: dict[AuditCheck, Judgment] = {
            **flow,
            "broadcast": self._check_broadcast(reference_run, recording),
            "discount": check_discount(reference_run, _rescales_rewards(responses)),
            "image-layout": direct_checks.check_image_layout(reference_run),
            "optimizer": direct_checks.check_optimizer(reference_run),
            "seeding": seeding,
            "ranks": direct_checks.check_ranks(reference_run),
        }
        return CaseAudit(self.case.name, self.case.command, judgments, examples)

    def _run_beside_seed_runs(
        self, experiment: Experiment
    ) -> tuple[RunCapture, tuple[RunCapture, RunCapture | None]]:
        """Return that run, and the real runs with the same seed and with another.

        Each of those needs a launch of its own, so that it draws its own entropy.
        """
        first, *others = self.lanes
        is_parallel = len(self.working_lanes) > 1
        if is_parallel:
            first.assign(experiment)
            others[-1].launch()
        repeat, *other_seed = (self._run([REAL_RUN], [lane])[0] for lane in others)
        for lane in others:
            if lane not in self.working_lanes:
                lane.close()
        if not is_parallel:
            first.assign(experiment)
        return first.wait(), (repeat, next(iter(other_seed), None))

    def _can_truncate(self, real_run: RunCapture) -> bool:
        if _time_limit(real_run) or any(TRUNCATED in e["event"] for e in real_run.envs.values()):
            return True
        exploration = self._run([replace(REAL_RUN, explores_env=True)], self.lanes[:1])[0]
        return bool(exploration.all("truncation"))

    def _identify_rows(self, run: RunCapture, recording: Recording) -> Reference:
        parts = range(1, MAX_CODE_SIZE) if run.updates and needs_more_runs(run) else ()
        others = [Experiment(replace(recording, code_part=n), updates=run.updates) for n in parts]
        return identify_rows(run, self._run(others))

    def _check_flow(
        self, run: RunCapture, reference: Reference, recording: Recording, real_run: RunCapture
    ) -> tuple[dict[AuditCheck, Judgment], list[EditExample], list[Response]]:
        plans = [*plan_edits(reference, REWARD_EDITS), *plan_edits(reference, OBSERVATION_EDITS)]
        if not plans:
            has_code = any(env["code_size"] and not env["levels"] for env in run.all("env"))
            reason = "rows-unidentified" if has_code else "no-room-for-code"
            return dict.fromkeys(FLOW_CHECKS, unknown(reason if run.envs else "no-env")), [], []
        self._say(f"running it with {counted(sum(map(len, plans)), 'edit')} to the recording")
        edited_runs, responses = self._measure(run, reference, recording, plans)
        if disturbed := next(filter(None, map(_obstacle, edited_runs)), None):
            return dict.fromkeys(FLOW_CHECKS, disturbed), [], []

        checks = FlowChecks(reference, responses, _circumstances(run, edited_runs[0], recording))
        judgments = checks.judge()
        if judgments["time-limit"].status == "failed" and self._counts_to_time_limit(real_run):
            judgments["time-limit"] = passed("time-limit-counted", limit=_time_limit(real_run))
            checks.faults = [f for f in checks.faults if f.reason != "time-limit-is-terminal"]
        return judgments, choose_examples(checks), responses

    def _measure(
        self, run: RunCapture, reference: Reference, recording: Recording, plans: list[list[Edit]]
    ) -> tuple[list[RunCapture], list[Response]]:
        """Run each plan of edits, and return the runs and each network's responses."""
        experiments = []
        for edits in plans:
            numbers = numbers_by_env(edits, reference.episodes)
            rewards, observations = (
                (numbers, {}) if edits[0].kind in REWARD_EDITS else ({}, numbers)
            )
            experiments.append(Experiment(recording, observations, rewards, run.updates))
        edited_runs = self._run(experiments)
        return edited_runs, [
            measure_response(network, reference.episodes, edits, edited_run)
            for edits, edited_run in zip(plans, edited_runs, strict=True)
            for network in reference.networks
        ]

    def _counts_to_time_limit(self, real_run: RunCapture) -> bool:
        """Return whether the script bootstraps when an episode reaches the env's real time limit.

        Many scripts ignore `truncated`, and compare the episode's length with that limit instead.
        """
        limit = _time_limit(real_run)
        if not limit or limit > LONGEST_REPLAYED_TIME_LIMIT:
            return False
        self._say(f"running it with episodes of the real time limit, {limit} steps")
        recording = Recording(time_limit=limit)
        run = self._run([Experiment(recording, min_steps=limit + MIN_STEPS_PER_ENV)])[0]
        reference = self._identify_rows(run, recording)
        plans = plan_edits(reference, [EditKind.TRUNCATED_OBSERVATION])[:1] if run.updates else []
        _, responses = self._measure(run, reference, recording, plans)
        return bool(plans) and bootstraps_at_real_time_limit(responses, plans[0])

    def _check_broadcast(self, reference_run: RunCapture, recording: Recording) -> Judgment:
        places = direct_checks.broadcast_places(reference_run)[:MOST_REPAIRS]
        plain = Experiment(recording, updates=reference_run.all("update")[-1]["number"])
        repairs = [replace(plain, repaired_broadcast=place) for place in places]
        *runs, unrepaired = self._run([*repairs, plain]) if places else [reference_run]
        return direct_checks.check_broadcast(
            reference_run,
            dict(zip(places, runs, strict=True)),
            repeats=direct_checks.train_alike(reference_run, unrepaired),
        )

    def _run(self, experiments: list[Experiment], lanes: Sequence[Lane] = ()) -> list[RunCapture]:
        return run_experiments(experiments, lanes or self.working_lanes)

    def _say(self, activity: str) -> None:
        self.progress.say(f"{self.case.name}: {activity}")

    def _unseen(
        self, obstacle: Judgment, seeding: Judgment | None = None, crash: RunCapture | None = None
    ) -> CaseAudit:
        judgments = dict.fromkeys(CHECKS, obstacle)
        judgments["seeding"] = seeding or obstacle
        return CaseAudit(self.case.name, self.case.command, judgments, [], crash)


def _obstacle(run: RunCapture) -> Judgment | None:
    """Return why nothing can be learned from a run, if that is so."""
    if run.failure:
        return _disturbed(run)
    if run.has_timed_out:
        return unknown("timed-out")
    if run.stop_reason == "jax":
        return unknown("jax")
    return None if run.updates else unknown("no-optimizer")


def _disturbed(run: RunCapture) -> Judgment:
    errors = (line.strip() for line in reversed(run.output) if "Error" in line)
    return unknown("disturbed", error=next(errors, run.failure))


def _time_limit(run: RunCapture) -> int | None:
    return min(filter(None, (env["time_limit"] for env in run.all("env"))), default=None)


def _training_envs(reference: Reference) -> Collection[str]:
    episodes = reference.episodes
    steps = (network.step[network.step != UNMATCHED] for network in reference.networks)
    return {episodes.env_names[env] for each in steps for env in np.unique(episodes.env[each])}


def _circumstances(
    run: RunCapture, reward_edited: RunCapture, recording: Recording
) -> Circumstances:
    shown = run.first("shown")
    # If the training envs are in other processes, the probe may have seen few steps.
    saw_most_steps = shown.get("steps", 0) > sum(map(len, run.envs.values())) / 2
    return Circumstances(
        can_truncate=recording.truncates,
        wrappers_replace_rewards=saw_most_steps
        and shown["rewards"] == reward_edited.first("shown").get("rewards"),
        wrappers_hide_endings=saw_most_steps
        and shown["ends"] < shown["steps"] / (3 * max(EPISODE_LENGTHS)),
        relabels_goals=any(env["has_goals"] for env in run.all("env")),
    )


def _rescales_rewards(responses: list[Response]) -> bool:
    """Return whether an edited reward spreads over all steps, in every network that it reaches."""
    reached = [r for r in responses if r.edits_rewards and r.resolves(8)]
    has_critic = any(r.network.outputs == 1 for r in reached)
    return has_critic and not any(response.is_exact for response in reached)
