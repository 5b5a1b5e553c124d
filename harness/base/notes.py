"""All that a reader may be told beside a verdict. A note's role says what it does to that."""

import enum
import functools
import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec

from harness.base.text import counted, exact_percent, listing, number, ranges

Facts = ParamSpec("Facts")
Names = Sequence[str]
Changes = Sequence[tuple[str, str]]  # the kind and name of each difference between fingerprints


class Role(enum.Enum):
    ROUTINE = enum.auto()  # told with the method
    WARNING = enum.auto()  # shown under the verdict
    CAVEAT = enum.auto()  # said in the verdict's own sentence
    UNTESTED = enum.auto()  # likewise, and it stops a pass under --strict
    BLOCKER = enum.auto()  # stops a pass


class Note(NamedTuple):
    kind: str  # the name of the function below that made it
    role: Role
    text: str
    brief: str = ""  # for the verdict's sentence

    def is_a(self, *kinds: Any) -> bool:
        return self.kind in (make.__name__ for make in kinds)


Words = Callable[Facts, str | tuple[str, str]]  # the text, or that and its brief form


def _note(role: Role) -> Callable[[Words[Facts]], Callable[Facts, Note]]:
    def decorate(words: Words[Facts]) -> Callable[Facts, Note]:
        @functools.wraps(words)
        def make(*args: Facts.args, **kwargs: Facts.kwargs) -> Note:
            said = words(*args, **kwargs)
            return Note(words.__name__, role, *((said,) if isinstance(said, str) else said))

        return make

    return decorate


routine, warning, caveat, untested, blocker = map(_note, Role)


# Reading a side


@warning
def steps_are_rows() -> tuple[str, str]:
    return "The logs have no step column, so a step here is one row.", "row"


@routine
def step_column(key: str, is_count: bool) -> tuple[str, str]:
    """Its brief form is the word for one step."""
    noun = key.rpartition("/")[2].lower().removesuffix("s") if is_count else "step"
    return f"The step is the logs' {key}.", noun


@warning
def return_from_monitor(key: str) -> str:
    return f"Where it is read from Monitor files, {key} is their column r."


@warning
def abandoned_attempts(side: str, runs: Names) -> str:
    return (
        f"{side}: the steps of {listing(runs)} start again, and only the last attempt is used. "
        "If it goes on from the earlier one, add --restarts continue."
    )


@warning
def left_out(side: str, what: str, detail: str = "") -> str:
    return f"{side}: left out {what}. {detail}".strip()


@warning
def newest_of_seed(side: str, runs: Names) -> str:
    return f"{side} has several runs of {listing(runs)}; only the newest of each is used."


@warning
def damaged(message: str) -> str:
    return message


@warning
def failed_attempts(side: str, runs: Names) -> str:
    return f"{side}: {counted(len(runs), 'other attempt')} failed ({listing(runs, 3)})."


@warning
def ran_twice(side: str, seeds: int) -> str:
    return f"{side}: {counted(seeds, 'seed')} ran twice; only one run of each is used."


@warning
def launched_in_parts(side: str) -> str:
    return (
        f"{side} was launched in parts, with different environment variables. If the script reads "
        "any that changed, launch it again under a new --tag."
    )


@warning
def tag_is_not_ref(side: str) -> str:
    return f"{side} is read as a tag of runs, whose code is not git's {side}."


@warning
def ref_by_tags(side: str, tags: Names) -> str:
    return f"{side} is represented by runs launched with --tag ({listing(tags)})."


@warning
def several_commits(side: str, commits: Names) -> str:
    return f"{side}: its runs come from several commits ({listing(commits)})."


# Why one case is broken, or cannot pass


@blocker
def failed_seeds(before: Mapping[int, str], after: Mapping[int, str]) -> str:
    groups = defaultdict(list)
    for side, failed in (("after", after), ("before", before)):
        for seed, reason in failed.items():
            groups[f"({side}) {reason.rstrip('.')}"].append(seed)
    parts = [
        f"seed{'s' * (len(seeds) > 1)} {listing(seeds)} {what}" for what, seeds in groups.items()
    ]
    text = "; ".join(parts[:3]) + ("; and more" if len(parts) > 3 else "")
    return f"{text[0].upper()}{text[1:]}."


@blocker
def missing_after() -> str:
    return "This environment has no runs after the change."


@blocker
def unfinished_seeds(before: list[int], after: list[int]) -> str:
    waiting = [*(f"{seed} (before)" for seed in before), *(f"{seed} (after)" for seed in after)]
    seeds = f"Seed {waiting[0]} has" if len(waiting) == 1 else f"Seeds {listing(waiting)} have"
    return f"{seeds} not finished: let the sweep end, or launch those seeds again."


@blocker
def one_curve() -> str:
    return (
        "Every seed gave the very same curve, so there is one seed's worth of evidence; make the "
        "script use its seed."
    )


@blocker
def flat_curves(others_differ: bool) -> str:
    others = "other metrics differ" if others_differ else "no other logged metric changes either"
    return (
        f"The curves are equal only by being flat, and {others}; train for longer, or score "
        "another --metric."
    )


@blocker
def turned_nan(key: str, side: str, seed: int, step: float) -> str:
    return (
        f"{key} is NaN or infinite from step {number(step)} on, in seed {seed} {side} the change. "
        "Training has probably diverged there, whatever the score says; look at that run's log."
    )


@blocker
def no_shared_steps() -> str:
    return "The two sides have no steps in common; check the budgets and --step-key."


@blocker
def too_few_steps(start: float, end: float, of: float) -> str:
    return (
        f"Only steps {number(start)} to {number(end)} of {number(of)} are covered by every run, "
        "too few to pass on; give all runs the same budget, or log more often."
    )


@blocker
def ends_sooner(before: float, after: float) -> str:
    return (
        f"A run ends at step {number(after)} after the change, and runs went to {number(before)} "
        "before it. No change of budget explains that, so it may have stopped or diverged; if the "
        "budget was meant to change, give both sides the same one."
    )


@blocker
def lost_what_was_learned(
    env_id: str, gain: float, lost: float, is_too_small: bool, can_give_range: bool
) -> str:
    """`is_too_small`: the loss is under half of the margin, so no seeds make it a regression."""
    too_small = "It is under half of the margin, and so too small to be called a regression."
    if not is_too_small:
        advice = "More seeds would tell whether it is a regression."
    elif can_give_range:
        advice = f"{too_small} {_how_to_give_a_range(env_id)}"
    else:
        advice = f"{too_small} If it matters, lower the margin (--margin)."
    return (
        f"Training gains {number(gain)} before the change, and the after side ends {number(lost)} "
        f"worse, which is half or more of what is learned. {advice}"
    )


@blocker
def gap(steps: float, of: float) -> str:
    return (
        f"A run after the change logged nothing for {number(steps)} of {number(of)} steps, so most "
        "of how it learns is unseen; log as often on both sides."
    )


@blocker
def worse_beyond(end: float) -> str:
    return (
        f"The after side gets worse beyond step {number(end)}, where the shortest run ends and "
        "scoring stops; give all runs the same budget."
    )


# What the scores show


@warning
def collapse_unseen(seeds: int, rate: float, on_one: float) -> str:
    alone = f", or of {on_one:.0%} on a single case," if on_one > rate else ""
    return (
        f"A collapse of up to {rate:.0%} of seeds{alone} cannot be ruled out by "
        f"{counted(seeds, 'seed')} of the head. To look for a rarer one, raise --min-seeds."
    )


@warning
def baseline_would_help(stored: int, wanted: int) -> str:
    return (
        f"A larger baseline would help: the base has {stored} seeds. `curvediff baseline SUITE "
        f"--num-seeds {wanted}` stores more once, and every later check uses them."
    )


@warning
def suite_gate_would_help(passes: bool, guard: float) -> str:
    outcome = "these runs would pass" if passes else "fewer seeds would do"
    return (
        f'With gate = "suite" (--gate suite), {outcome}. That rules out the margin in the mean '
        f"over cases, and only {exact_percent(guard)} on each."
    )


@warning
def watching_would_help(cases: Names, already_watched: Names) -> str:
    watch = json.dumps([*already_watched, *cases], ensure_ascii=False)
    return (
        f"Seeds spread so far on {listing(cases)} that a pass needs very many. With "
        f"watch = {watch} (--watch), a regression there still "
        "counts, but a pass does not wait for one to be ruled out."
    )


@warning
def watched(cases: Names) -> str:
    return f"Watched only, so unable to hold up a pass: {', '.join(cases)}."


@warning
def cancelled_seeds(cases: Names) -> str:
    return (
        f"Cancelled seeds are left out on {listing(cases)}. If they were cancelled for looking "
        "bad, launch them again."
    )


@warning
def only_after(cases: Names) -> str:
    return f"Only the after side has {listing(cases)}, so there is nothing to compare there."


@warning
def different_budgets(cases: Names, ends: tuple[float, ...]) -> str:
    return (
        f"The step budgets differ on {listing(cases)} (about {ends[0]:,.0f} before, "
        f"{ends[1]:,.0f} after). Only the steps that both cover are scored."
    )


@warning
def seed_ignored(cases: Names) -> str:
    return (
        f"Different seeds gave the very same curve on {listing(cases)}, and count as one. Check "
        "that the script uses its seed."
    )


@warning
def near_zero(cases: Names, env_id: str | None) -> str:
    """`env_id` is an environment where a score range would apply to that metric, if any."""
    advice = f" {_how_to_give_a_range(env_id)}" if env_id else ""
    return (
        f"The baseline is near zero on {listing(cases)}, where a percentage means nothing: changes "
        f"are in the metric's units, and the margin is tiny.{advice}"
    )


@warning
def curves_fall(cases: Names) -> str:
    return (
        f"Both sides' curves fall on {listing(cases)}, and higher was taken to be better. If this "
        "is a loss or a cost, add --goal min."
    )


@warning
def learned_nothing(cases: Names) -> str:
    return (
        f"Neither side's curve improves on {listing(cases)}. If nothing was learned there, the "
        "result says little about the change: train for longer."
    )


# The noise analysis of a baseline


@warning
def baseline_failed(cases: Names) -> str:
    return (
        f"Seeds of the base failed on {listing(cases)}. A check is `broken` whenever that happens "
        "to one of its runs, so mend it first: `curvediff runs` shows each failure."
    )


@warning
def baseline_learned_nothing(cases: Names) -> str:
    return (
        f"Seeds end no better than they start on {listing(cases)}, so a pass says little there. "
        "Train for longer, or leave it out of the suite."
    )


@warning
def baseline_does_not_repeat(cases: Names) -> str:
    return (
        f"A seed does not repeat exactly on {listing(cases)}, so even a change that alters nothing "
        "costs a full pass there. Seed every generator, and turn on deterministic kernels."
    )


@warning
def baseline_two_peaks(cases: Names) -> str:
    return (
        f"Seeds fall into two groups on {listing(cases)}. A few seeds say little there; a budget "
        "at which nearly all of them learn makes checks far cheaper."
    )


@warning
def baseline_small(cases: Names) -> str:
    return (
        f"The baseline has under 20 seeds on {listing(cases)}, so these figures are rough. Add "
        "more with --num-seeds."
    )


@warning
def pass_out_of_reach(max_seeds: int) -> str:
    return (
        f"A pass needs more than `check`'s default of {max_seeds} seeds. Train until seeds agree, "
        "store a larger baseline, raise --max-seeds, or widen the margin."
    )


# `plot`


@warning
def few_seeds(seeds: int, enough: int) -> str:
    return (
        f"Warning: with as few as {counted(seeds, 'seed')}, bootstrap intervals are too narrow. "
        f"Trust them with {enough} or more. For a verdict, use `curvediff compare`."
    )


@warning
def not_drawn(side: str, case: str, runs: Names) -> str:
    return f"Left out of {side} on {case}: {listing(runs, 3)}."


@warning
def not_aggregated(cases: Names) -> str:
    return (
        f"The summaries leave out {listing(cases)}, where a side has no runs, or the sides have no "
        "steps in common."
    )


@warning
def scored_where_shortest_ends(cases: Names) -> str:
    return (
        f"The sides' lengths differ on {listing(cases)}. Final scores are taken where the shortest "
        "run ends."
    )


# What `check`, `compare` and `history` did


@routine
def rounds_ended(rounds: int, out_of_time: bool, max_seeds: int | None) -> str:
    text = f"The check took {counted(rounds, 'round')}"
    if out_of_time:
        return f"{text}, and stopped at its time budget. The same command goes on from here."
    return f"{text}, and stopped at --max-seeds {max_seeds}." if max_seeds else f"{text}."


@caveat
def same_code() -> str:
    return "The base and the head are the same code, so they share their runs."


@caveat
def only_ignored_files(files: Names) -> str:
    return f"Only files that the suite ignores differ ({listing(files)})."


@caveat
def base_is_ahead(base: str, commits: int) -> str:
    return (
        f"{base} has {counted(commits, 'commit')} that the head lacks, and those are compared too; "
        f"`--base {base}...` leaves them out."
    )


@routine
def carried_over(side: str, runs: int, changes: Changes) -> str:
    return (
        f"{side}: reused {counted(runs, 'stored run')} despite {_what_changed(changes)}, since the "
        "seeds that ran again came out exactly the same."
    )


@warning
def not_carried_over(side: str, runs: int, changes: Changes) -> str:
    return (
        f"{side}: left out {counted(runs, 'stored run')}, since a seed did not repeat after "
        f"{_what_changed(changes)}."
    )


@warning
def kept_as_a_sample(side: str, runs: int, changes: Changes) -> str:
    return (
        f"{side}: kept {counted(runs, 'stored run')} despite {_what_changed(changes)}. They do not "
        "repeat here, but only rounding differs, and the seeds that ran again fell within their "
        "spread. --fresh uses none of them."
    )


@warning
def outside_the_spread(side: str, runs: int, changes: Changes) -> str:
    return (
        f"{side}: left out {counted(runs, 'stored run')}, since the seeds that ran again after "
        f"{_what_changed(changes)} fell outside their spread."
    )


@warning
def check_disagrees(verdict: str) -> str:
    return (
        f"`check` called this change {verdict!r}. It uses only the seeds that it needs, asks for "
        "more evidence because it looks several times, and will not take flat curves for "
        "identical. `compare` looks once, at every stored seed; on the same seeds, trust `check`."
    )


@warning
def search_ended(conclusion: str) -> str:
    return conclusion


@warning
def head_has_no_runs(newest: str) -> str:
    return f"HEAD has no runs, so the newest commit judged is {newest}."


@warning
def oldest_is_the_baseline(oldest: str) -> str:
    return f"The baseline is the oldest commit with runs, {oldest}. --baseline NAME picks another."


@warning
def other_commands(runs: int) -> str:
    return f"Left out {counted(runs, 'run')} of other commands. Name a suite to choose the command."


# What part of a change was not run


@untested
def unreached_lines(
    file: str, spans: Sequence[tuple[int, int]], removed: bool, may_have_run: bool
) -> tuple[str, str]:
    lines = f"{file}:{ranges(line for first, last in spans for line in range(first, last + 1))}"
    what = (
        f"the lines that were removed from {lines}" if removed else f"the changed lines at {lines}"
    )
    brief = f"the removed {lines}" if removed else lines
    if may_have_run:
        return (
            f"{what[0].upper()}{what[1:]} are not known to have run: tracing was off for part of "
            "the time, or they ran as compiled code. From Python 3.12 on, all interpreted lines "
            "are traced.",
            f"{brief} is not known to have run",
        )
    return (
        f"No run{' of the base' * removed} was seen to reach {what}. Train for longer, or add a "
        "case that takes that path.",
        f"{brief} never ran",
    )


@untested
def never_loaded(files: Names) -> tuple[str, str]:
    return (
        f"No run was seen to load these changed files: {listing(files, 50)}. If they do not affect "
        "learning, add them to the suite's `ignore`.",
        f"no run loaded {listing(files, 3)}",
    )


@untested
def dependencies(files: Names) -> tuple[str, str]:
    return (
        f"Dependency files differ ({listing(files)}), but both sides ran with the same packages.",
        f"{listing(files, 3)} was not installed from",
    )


@untested
def base_suite_unreadable(problem: str) -> tuple[str, str]:
    return (
        f"The base's own suite cannot be read, so a change to it would not show. {problem}",
        "the base's suite cannot be read",
    )


@untested
def cases_dropped(cases: Names) -> tuple[str, str]:
    return (
        f"Only the base's suite has these cases, so they did not run: {listing(cases)}.",
        f"the suite no longer has {listing(cases, 3)}",
    )


@untested
def shared_files(folders: Names, example: str) -> tuple[str, str]:
    return (
        f"One side wrote into {listing(folders)} and the other read from it ({example}), so it may "
        "have used the other's results. Write under the working directory, or $CURVEDIFF_RUN_DIR.",
        f"the sides shared files in {listing(folders, 3)}",
    )


@untested
def changed_inputs(files: Names, seeds: int) -> tuple[str, str]:
    return (
        f"Stored runs no longer repeat after a change to {listing(files, 50)}. Git does not track "
        f"that here, so both sides read it as it is now. {_how_to_test_or_accept(seeds)}",
        f"both sides read the changed {listing(files, 3)}",
    )


@blocker
def strict() -> str:
    return "No drop was found, and --strict asks for a change that was tested whole."


@blocker
def suite_changed(keys: Names) -> str:
    return (
        f"The suite's own {listing(keys)} changed, and both sides ran with the new one, so that "
        "change was not run. Add --base-suite."
    )


@blocker
def requirements_not_installed(packages: Names) -> str:
    return (
        f"The requirement of {listing(packages)} changed, and the sides did not each run with "
        "their own. Install the requirements in the suite's `setup`, use `uv run`, or name an "
        "environment for each side with --base-python and --head-python."
    )


@blocker
def shared_extension(file: str) -> str:
    return (
        f"Compiled code changed, and both sides loaded the same build of it, {file}. Build it in "
        "the suite's `setup`, so that each side has its own."
    )


@blocker
def base_is_the_head() -> str:
    return (
        "There is no change to check: the default base is the head itself. If the change is "
        "committed, name the commit before it, as in --base HEAD~1."
    )


@caveat
def packages_differ(changes: Names) -> str:
    return f"The sides ran with different packages: {listing(changes)}."


@caveat
def upgrade_is_to_blame(seeds: int) -> str:
    return (
        "Both are the base's code: its stored runs, and today's. To accept that, run "
        f"`curvediff baseline --num-seeds {seeds}`."
    )


@warning
def upgrade_was_judged(changes: Changes, verdict: str) -> str:
    return (
        f"The stored baseline no longer repeats after {_what_changed(changes)}. Today's runs of "
        f"the base were judged against it: {verdict}."
    )


@caveat
def judged_by_the_stricter_suite(keys: Names) -> str:
    return (
        f"The change loosens the suite's {listing(keys)}, so the base's stricter setting was used."
    )


@caveat
def accepted(row: str, drop: float, reason: str, goal: str) -> str:
    harm = f"{'drop' if goal == 'max' else 'rise'} of {exact_percent(drop)}"
    quoted = " ".join(reason.split())
    return f'The change accepts a {harm} on {row} ("{quoted}"), so only more than that counts.'


@routine
def accepted_earlier(keys: Names) -> str:
    return (
        f"[accept] does not count for {listing(keys)}: only an entry that this change adds or "
        "edits does, in a suite that git does not ignore."
    )


@blocker
def stale_baseline(changes: Changes, commit: str | None, seeds: int) -> str:
    return (
        f"The stored baseline no longer repeats after {_what_changed(changes)}, which is on both "
        f"sides. {_how_to_test_or_accept(seeds, commit)}"
    )


@blocker
def python_unseen() -> str:
    return (
        "Python files changed, and curvediff could not see which code the command's Python ran. "
        "That takes Python 3.8 or later, started without -I, -E or -S, and a PYTHONPATH that is "
        "added to rather than replaced."
    )


@caveat
def ran_without_probe(side: str) -> str:
    return (
        f"A run of the {side} died from a fault signal, and finished when it was repeated without "
        "curvediff's probe. The failed attempt's output.log has the traceback."
    )


@blocker
def never_ran_with_probe(side: str) -> str:
    return (
        f"The {side} finished only without curvediff's probe, so nothing shows that it ran its own "
        "version of the changed Python files. To judge the scores alone, `launch` both versions "
        "and `compare` them."
    )


@blocker
def different_gpus(cases: Names, base: Names, head: Names) -> str:
    return (
        f"On {listing(cases)}, the base ran on the GPU model {listing(base)} and the head on "
        f"{listing(head)}, which can shift scores. Ask for one model, as with "
        "--slurm-options=--constraint=NAME, and add --fresh."
    )


@blocker
def nested_clone(folder: str, is_untracked: bool) -> str:
    advice = (
        f"Make it a submodule or, if it is only a dependency, add {folder}/ to .gitignore."
        if is_untracked
        else "It has uncommitted edits: make it a submodule, or check them in that repository."
    )
    return (
        f"Both sides ran the same code from {folder}, a repository of its own, so a change there "
        f"would not show. {advice}"
    )


def _how_to_give_a_range(env_id: str) -> str:
    return (
        "Say which scores are the lowest and the highest: with `compare --score-range "
        f"{shlex.quote(env_id)} LOW HIGH`, or for `check` with `score_ranges` in the suite."
    )


def _what_changed(changes: Changes) -> str:
    names = {kind: [name for k, name in changes if k == kind] for kind, _ in changes}
    if "code" in names:  # its files differ as a matter of course
        names.pop("file", None)
    phrases = {
        "code": "a change of code since {}",
        "setup": "a change of `setup`",
        "packages": "a change of packages ({})",
        "hardware": "a change of hardware ({})",
        "variable": "a change of variables ({})",
        "file": "a change to {}",
        "untraced": "no full record of what they read",
    }
    return " and ".join(phrases[kind].format(listing(found, 4)) for kind, found in names.items())


def _how_to_test_or_accept(seeds: int, commit: str | None = None) -> str:
    how = "`launch` with and without it, each under a --tag, and `compare` those"
    how = f"add `--base {commit[:10]}`" if commit else how
    return (
        f"To test that change, {how}; to accept it, run `curvediff baseline --num-seeds {seeds}`."
    )
