"""The wording of every finding. A message gives the cause, the values and the next step."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable

from harness.base import findings as f
from harness.base.findings import Finding
from harness.base.redaction import redact
from harness.base.text import counted, exact_percent, listing, number, ranges


def message(finding: Finding) -> str:
    """Return the sentences that explain a finding to the user, with any secret masked."""
    return redact(_wording(finding))


def messages(findings: Iterable[Finding]) -> list[str]:
    """Return the message of each finding, without duplicates."""
    return list(dict.fromkeys(map(message, findings)))


def untested_clause(finding: Finding) -> str:
    """Return a short clause that names an untested part of the change, for the verdict sentence."""
    match finding:
        case f.UnreachedLines(removed=removed, may_have_run=may_have_run):
            outcome = "is not known to have run" if may_have_run else "never ran"
            return f"{'the removed ' * removed}{_line_numbers(finding)} {outcome}"
        case f.FilesNeverLoaded(files):
            return f"no run loaded {listing(files, 3)}"
        case f.DependencyFilesUnused(files):
            return f"no packages were installed from {listing(files, 3)}"
        case f.BaseSuiteUnreadable():
            return "the base's suite cannot be read"
        case f.CasesDropped(cases):
            return f"the suite no longer has {listing(cases, 3)}"
        case f.SidesSharedFiles(folders):
            return f"the sides shared files in {listing(folders, 3)}"
        case f.UntrackedInputsChanged(files):
            return f"both sides read the changed {listing(files, 3)}"
    raise NotImplementedError(f"{type(finding).__name__} needs a case in `untested_clause`.")


def _wording(finding: Finding) -> str:
    match finding:
        # How the logs of a side were read
        case f.StepsAreRows():
            return "The logs have no step column, so each row counts as one step."
        case f.StepColumn(key):
            return f"Steps are read from the logs' {key} column."
        case f.ReturnFromMonitor(key):
            return f"For runs that logged Monitor files, {key} is read from their column r."
        case f.AbandonedAttempts(side, runs):
            return (
                f"{side}: the step counter restarts in {listing(runs)}, and only the last attempt "
                "is used. If that attempt resumed the earlier one, add --restarts continue."
            )
        case f.InputLeftOut(side, what, detail):
            return f"{side}: left out {what}. {detail}".strip()
        case f.NewestOfSeed(side, runs):
            return f"{side} has several runs of {listing(runs)}; only the newest of each is used."
        case f.DamagedRecord(text) | f.BisectionEnded(text):
            return text
        case f.FailedAttempts(side, runs):
            return (
                f"{side}: besides the runs that are used, {counted(len(runs), 'other attempt')} "
                f"failed ({listing(runs, 3)})."
            )
        case f.SeedsRanTwice(side, seeds):
            return f"{side}: {counted(seeds, 'seed')} ran twice; only one run of each is used."
        case f.LaunchedInParts(side):
            return (
                f"The runs of {side} were launched with different environment variables. If the "
                "script reads any variable that changed, launch the runs again under a new --tag."
            )
        case f.TagIsNotRef(side):
            return (
                f"{side} is both a tag of stored runs and a git ref, with different code. The "
                "tagged runs are used."
            )
        case f.RefFoundByTags(side, tags):
            return f"{side} is represented by runs launched with --tag ({listing(tags)})."
        case f.SeveralCommits(side, commits):
            return f"{side}: its runs come from several commits ({listing(commits)})."

        # Why one case is broken, or cannot pass
        case f.FailedSeeds():
            return _failed_seeds(finding)
        case f.NoHeadRuns():
            return "This environment has no runs after the change."
        case f.UnfinishedSeeds(before, after):
            waiting = [f"{seed} (before)" for seed in before] + [f"{s} (after)" for s in after]
            subject = f"Seeds {listing(waiting)} have" if waiting[1:] else f"Seed {waiting[0]} has"
            return f"{subject} not finished. Wait for the runs to end, or launch those seeds again."
        case f.AllSeedsEqual():
            return (
                "Every seed gave exactly the same curve, so they count as a single seed. Make the "
                "script use its seed."
            )
        case f.CopiesHideADrop():
            return (
                "Several seeds gave exactly the same curve, and count as one. If each were "
                "counted, the change would look worse. Check whether those seeds fail in the same "
                "way, or whether the script ignores its seed."
            )
        case f.FlatCurves(others_differ):
            others = "other metrics differ" if others_differ else "no other logged metric varies"
            return (
                f"The curves of the two sides are equal only because they are flat, and {others}. "
                "Train for longer, or score another --metric."
            )
        case f.TurnedNan(key, side, seed, step):
            return (
                f"{key} is NaN or infinite from step {number(step)} on, in seed {seed} {side} the "
                "change. Training has probably diverged there, whatever the score says. Look at "
                "that run's log."
            )
        case f.NoSharedSteps():
            return "The two sides have no steps in common. Check their step budgets and --step-key."
        case f.TooFewSteps(start, end, total):
            return (
                f"Only steps {number(start)} to {number(end)} of {number(total)} are covered by "
                "every run, which is too few for a pass. Give all runs the same step budget, or "
                "log more often."
            )
        case f.HeadEndsSooner(old_end, new_end):
            return (
                f"A run ends at step {number(new_end)} after the change, while runs reached step "
                f"{number(old_end)} before it. No change to the step budget explains that, so the "
                "run may have stopped or diverged. If the budget was meant to change, give both "
                "sides the same budget."
            )
        case f.LostTrainingGain():
            return _lost_training_gain(finding)
        case f.LoggingGap(steps, total):
            return (
                f"A run after the change logged nothing for {number(steps)} of {number(total)} "
                "steps, so most of its learning curve is unknown. Log equally often on both sides."
            )
        case f.WorseAfterScoredSteps(end):
            return (
                f"Scoring stops at step {number(end)}, where the shortest run ends, but the runs "
                "after the change get worse beyond that step. Give all runs the same step budget."
            )

        # What the scores show, and advice
        case f.RareCollapsePossible(seeds, rate, on_one_case):
            alone = f", or of {on_one_case:.0%} on a single case," if on_one_case > rate else ""
            return (
                f"A collapse of up to {rate:.0%} of seeds{alone} cannot be ruled out by "
                f"{counted(seeds, 'seed')} of the head. To detect rarer training failures, raise "
                "--min-seeds."
            )
        case f.BaselineWouldHelp(stored, wanted):
            return (
                f"A larger baseline would help: the base has {stored} seeds. `curvediff baseline "
                f"SUITE --num-seeds {wanted}` stores more seeds, and later checks reuse them."
            )
        case f.SuiteGateWouldHelp(passes, guard):
            outcome = "these runs would pass" if passes else "a pass would need fewer seeds"
            return (
                f'With gate = "suite" (--gate suite), {outcome}. That setting applies the margin '
                "to the mean over all cases, and on each single case only rules out a drop of "
                f"{exact_percent(guard)}."
            )
        case f.WatchingWouldHelp(cases, already_watched):
            watch = json.dumps([*already_watched, *cases], ensure_ascii=False)
            return (
                f"Scores vary so much between seeds on {listing(cases)} that a pass needs very "
                f"many seeds. With watch = {watch} (--watch), a regression there is still "
                "reported, but an inconclusive result there no longer prevents a pass."
            )
        case f.WatchedCases(cases):
            return (
                "These cases are only watched, so an inconclusive result on them does not prevent "
                f"a pass: {', '.join(cases)}."
            )
        case f.CancelledSeeds(cases):
            return (
                f"Cancelled seeds are left out on {listing(cases)}. If they were cancelled because "
                "they looked bad, the comparison is biased, so launch them again."
            )
        case f.CasesOnlyInHead(cases):
            return (
                f"Only the after side has {listing(cases)}, so there is nothing to compare there."
            )
        case f.DifferentBudgets(cases, ends):
            return (
                f"The step budgets differ on {listing(cases)} (about {ends[0]:,.0f} before, "
                f"{ends[-1]:,.0f} after). Only the steps that both sides cover are scored."
            )
        case f.SeedIgnored(cases):
            return (
                f"Different seeds gave exactly the same curve on {listing(cases)}, and count as "
                "one seed. Check that the script uses its seed."
            )
        case f.BaselineNearZero(cases, env_id):
            advice = f" {_how_to_give_a_range(env_id)}" if env_id else ""
            return (
                f"The baseline is near zero on {listing(cases)}, where a percentage means nothing. "
                f"Changes are shown in the metric's own units, and the margin is tiny.{advice}"
            )
        case f.CurvesFall(cases):
            return (
                f"Both sides' curves fall on {listing(cases)}, and higher values were assumed to "
                "be better. If the metric is a loss or a cost, add --goal min."
            )
        case f.LearnedNothing(cases):
            return (
                f"Neither side's curve improves on {listing(cases)}. If nothing was learned there, "
                "the result says little about the change. Train for longer."
            )

        # The noise analysis of a baseline
        case f.BaselineFailed(cases):
            return (
                f"Seeds of the base failed on {listing(cases)}. Any failed run makes a check "
                "`broken`, so fix the failures first. `curvediff runs` shows each failure."
            )
        case f.BaselineLearnedNothing(cases):
            return (
                f"Runs end no better than they start on {listing(cases)}, so a pass says little "
                "there. Train for longer, or remove such cases from the suite."
            )
        case f.BaselineDoesNotRepeat(cases):
            return (
                f"A seed does not repeat exactly on {listing(cases)}, so even a change with no "
                "effect needs a full statistical comparison there. Seed every random generator, "
                "and turn on deterministic kernels."
            )
        case f.BaselineIsBimodal(cases):
            return (
                f"Final scores fall into two groups on {listing(cases)}, so a few seeds say little "
                "there. Checks are far cheaper if you train until nearly every seed learns."
            )
        case f.BaselineIsSmall(cases):
            return (
                f"The baseline has under 20 seeds on {listing(cases)}, so these figures are rough. "
                "Add more with --num-seeds."
            )
        case f.PassOutOfReach(max_seeds):
            return (
                f"A pass needs more than `check`'s default of {max_seeds} seeds. Train until the "
                "seeds reach similar scores, store a larger baseline, raise --max-seeds, or widen "
                "the margin."
            )

        # The `plot` command
        case f.FewSeedsForBootstrap(seeds, enough):
            return (
                f"Warning: with as few as {counted(seeds, 'seed')}, bootstrap intervals are too "
                f"narrow. They are reliable with {enough} or more. For a verdict, use "
                "`curvediff compare`."
            )
        case f.RunsNotDrawn(side, case, runs):
            return f"Left out of {side} on {case}: {listing(runs, 3)}."
        case f.CasesNotAggregated(cases):
            return (
                f"The summaries leave out {listing(cases)}, where a side has no runs, or the sides "
                "have no steps in common."
            )
        case f.ScoredAtShortestRun(cases):
            return (
                f"The sides' lengths differ on {listing(cases)}. Final scores are taken where the "
                "shortest run ends."
            )

        # What `check`, `compare` and `history` did
        case f.RoundsEnded(rounds, out_of_time, limit):
            text = f"The check took {counted(rounds, 'round')}"
            if out_of_time:
                return f"{text}, and stopped at its time budget. Run it again to continue."
            return f"{text}, and stopped at --max-seeds {limit}." if limit else f"{text}."
        case f.SameCode():
            return "The base and the head are the same code, so they share their runs."
        case f.OnlyIgnoredFiles(files):
            return f"Only files that the suite ignores differ ({listing(files)})."
        case f.BaseIsAhead(base, commits):
            return (
                f"{base} has {counted(commits, 'commit')} that the head lacks, and the comparison "
                f"includes their effect. `--base {base}...` leaves them out."
            )
        case f.RunsReused(side, count, changes):
            return (
                f"{side}: reused {counted(count, 'stored run')} despite {_changes(changes)}, "
                "because the seeds that were run again gave exactly the same results."
            )
        case f.RunsDidNotRepeat(side, count, changes):
            return (
                f"{side}: left out {counted(count, 'stored run')}, because a seed gave different "
                f"results after {_changes(changes)}."
            )
        case f.RunsKeptAsSample(side, count, changes):
            return (
                f"{side}: kept {counted(count, 'stored run')} despite {_changes(changes)}. They do "
                "not repeat exactly here, but only rounding differs, and the seeds that were run "
                "again scored within their spread. Add --fresh to use no stored runs."
            )
        case f.RunsOutsideSpread(side, count, changes):
            return (
                f"{side}: left out {counted(count, 'stored run')}, because the seeds that were run "
                f"again after {_changes(changes)} scored outside their spread."
            )
        case f.CheckDisagrees(verdict):
            return (
                f"`check` called this change {verdict!r}. The two commands can disagree: `compare` "
                "tests every stored seed once, while `check` uses only the seeds that it needs, "
                "requires more evidence because it tests after every round, and does not count "
                "flat curves as identical. If both used the same seeds, trust `check`."
            )
        case f.HeadHasNoRuns(newest):
            return f"HEAD has no runs, so the newest commit judged is {newest}."
        case f.OldestIsBaseline(oldest):
            return (
                f"The baseline is the oldest commit with runs, {oldest}. Choose another with "
                "--baseline NAME."
            )
        case f.OtherCommandsLeftOut(count):
            return (
                f"Left out {counted(count, 'run')} of other commands. Name a suite file to choose "
                "which command is shown."
            )
        case f.PackagesDiffer(packages):
            return f"The sides ran with different packages: {listing(packages)}."
        case f.UpgradeIsToBlame(seeds):
            return (
                "Both sides here are the base's code: its stored runs, and new runs with today's "
                f"packages. To accept the new scores, run `curvediff baseline --num-seeds {seeds}`."
            )
        case f.UpgradeWasJudged(changes, verdict):
            return (
                f"The stored baseline no longer repeats after {_changes(changes)}. New runs of the "
                f"base were judged against it: {verdict}."
            )
        case f.StricterSuiteUsed(keys):
            return (
                f"The change loosens the suite's {listing(keys)}, so the base's stricter setting "
                "was used."
            )
        case f.DropAccepted(row, drop, reason, goal):
            harm = f"{'drop' if goal == 'max' else 'rise'} of {exact_percent(drop)}"
            quoted = " ".join(reason.split())
            return (
                f'The change accepts a {harm} on {row} ("{quoted}"), so only more than that counts.'
            )
        case f.AcceptanceExpired(keys):
            return (
                f"[accept] does not count for {listing(keys)}. An entry counts only in the change "
                "that adds or edits it, and only if git does not ignore the suite file."
            )
        case f.RanWithoutProbe(side):
            return (
                f"A run of the {side} died from a fault signal, and finished when it was repeated "
                "without curvediff's probe. The failed attempt's output.log has the traceback."
            )

        # Parts of the change that the runs did not test
        case f.UnreachedLines():
            return _unreached_lines(finding)
        case f.FilesNeverLoaded(files):
            return (
                f"No run was seen to load these changed files: {listing(files, 50)}. If they do "
                "not affect learning, add them to the suite's `ignore`."
            )
        case f.DependencyFilesUnused(files):
            return (
                f"Dependency files differ ({listing(files)}), but both sides ran with the same "
                "packages."
            )
        case f.BaseSuiteUnreadable(problem):
            return (
                "The base's own suite cannot be read, so a change to the suite would go unnoticed. "
                f"{problem}"
            )
        case f.CasesDropped(cases):
            return f"Only the base's suite has these cases, so they did not run: {listing(cases)}."
        case f.SidesSharedFiles(folders, example):
            return (
                f"One side wrote into {listing(folders)} and the other read from it ({example}), "
                "so one side may have used the other's results. Make the script write under the "
                "working directory, or under $CURVEDIFF_RUN_DIR."
            )
        case f.UntrackedInputsChanged(files, seeds):
            return (
                f"Stored runs no longer repeat after a change to {listing(files, 50)}. This "
                "repository does not track that input, so both sides read its current contents. "
                f"{_how_to_test_or_accept(seeds)}"
            )

        # Reasons why the runs may not have compared the two versions at all
        case f.UntestedInStrictMode():
            return "No drop was found, but --strict requires every part of the change to be tested."
        case f.SuiteChanged(keys):
            return (
                f"The suite's own {listing(keys)} changed, and both sides ran with the new suite, "
                "so that change was not tested. Add --base-suite to run the base with its own."
            )
        case f.RequirementsNotInstalled(packages):
            return (
                f"The requirement of {listing(packages)} changed, but the sides did not each run "
                "with the version that they require. Install the requirements in the suite's "
                "`setup`, use `uv run`, or name an environment for each side with --base-python "
                "and --head-python."
            )
        case f.SharedExtension(file):
            return (
                f"Compiled code changed, and both sides loaded the same build of it, {file}. Build "
                "it in the suite's `setup`, so that each side has its own build."
            )
        case f.BaseIsHead():
            return (
                "There is no change to check: the default base is the head itself. If the change "
                "is committed, name the commit before it, as in --base HEAD~1."
            )
        case f.StaleBaseline(changes, commit, seeds):
            return (
                f"The stored baseline no longer repeats after {_changes(changes)}, which affects "
                f"both sides. {_how_to_test_or_accept(seeds, commit)}"
            )
        case f.PythonNotObserved():
            return (
                "Python files changed, and curvediff could not see which code the command's Python "
                "ran. To see that, it needs Python 3.8 or later, started without -I, -E or -S, and "
                "a command that extends PYTHONPATH rather than replacing it."
            )
        case f.NeverRanWithProbe(side):
            return (
                f"The {side} finished only without curvediff's probe, so nothing shows that it ran "
                "its own version of the changed Python files. To judge the scores alone, `launch` "
                "both versions and `compare` them."
            )
        case f.DifferentGpus(cases, base_models, head_models):
            return (
                f"On {listing(cases)}, the base ran on the GPU model {listing(base_models)} and "
                f"the head on {listing(head_models)}, which can shift scores. Request a single "
                "model, for example with --slurm-options=--constraint=NAME, and add --fresh."
            )
        case f.NestedRepository(folder, is_untracked):
            advice = (
                f"Make it a submodule or, if it is only a dependency, add {folder}/ to .gitignore."
                if is_untracked
                else "It has uncommitted edits. Make it a submodule, or check the edits there."
            )
            return (
                f"Both sides ran the same code from {folder}, which is a separate git repository, "
                f"so a change there would go unnoticed. {advice}"
            )
    raise NotImplementedError(f"{type(finding).__name__} needs a case in `_wording`.")


def _failed_seeds(finding: f.FailedSeeds) -> str:
    seeds_by_failure = defaultdict(list)
    for side, reasons in (("after", finding.after), ("before", finding.before)):
        for seed, reason in reasons.items():
            seeds_by_failure[f"({side}) {reason.rstrip('.')}"].append(seed)
    parts = [
        f"seed{'s' * (len(seeds) > 1)} {listing(seeds)} {failure}"
        for failure, seeds in seeds_by_failure.items()
    ]
    text = "; ".join(parts[:3]) + ("; and more" if len(parts) > 3 else "")
    return f"{text[0].upper()}{text[1:]}."


def _lost_training_gain(finding: f.LostTrainingGain) -> str:
    too_small = "The drop is under half of the margin, and so too small to be called a regression."
    if not finding.is_too_small:
        advice = "More seeds would show whether it is a regression."
    elif finding.can_give_range:
        advice = f"{too_small} {_how_to_give_a_range(finding.env_id)}"
    else:
        advice = f"{too_small} If it matters, lower the margin (--margin)."
    return (
        f"Before the change, training improves the score by {number(finding.gain)}. After it, runs "
        f"end {number(finding.lost)} worse, which is half or more of what is learned. {advice}"
    )


def _line_numbers(finding: f.UnreachedLines) -> str:
    lines = (line for first, last in finding.spans for line in range(first, last + 1))
    return f"{finding.file}:{ranges(lines)}"


def _unreached_lines(finding: f.UnreachedLines) -> str:
    which = "lines that were removed from" if finding.removed else "changed lines at"
    lines = f"{which} {_line_numbers(finding)}"
    if finding.may_have_run:
        return (
            f"The {lines} are not known to have run: tracing was off for part of the time, or they "
            "ran as compiled code. From Python 3.12 on, all interpreted lines are traced."
        )
    return (
        f"No run{' of the base' * finding.removed} was seen to reach the {lines}. Train for "
        "longer, or add a case that executes them."
    )


def _how_to_give_a_range(env_id: str) -> str:
    return (
        "Give the lowest and the highest possible score: with `compare --score-range "
        f"{shlex.quote(env_id)} LOW HIGH`, or for `check` with `score_ranges` in the suite."
    )


def _changes(changes: f.Changes) -> str:
    """Return a phrase that lists how the conditions of stored runs differ from today's."""
    names_by_kind = defaultdict(list)
    for kind, name in changes:
        names_by_kind[kind].append(name)
    if "code" in names_by_kind:  # other code always has other files, so naming them adds nothing
        names_by_kind.pop("file", None)
    phrases = {
        "code": "a change of code since {}",
        "setup": "a change of `setup`",
        "packages": "a change of packages ({})",
        "hardware": "a change of hardware ({})",
        "variable": "a change of variables ({})",
        "file": "a change to {}",
        "untraced": "an incomplete record of the files that they read",
    }
    return " and ".join(
        phrases[kind].format(listing(names, 4)) for kind, names in names_by_kind.items()
    )


def _how_to_test_or_accept(seeds: int, commit: str | None = None) -> str:
    how = "`launch` with and without it, each under its own --tag, and `compare` the two tags"
    how = f"add `--base {commit[:10]}`" if commit else how
    return (
        f"To test that change, {how}. To accept it, run `curvediff baseline --num-seeds {seeds}`."
    )
