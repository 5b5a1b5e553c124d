"""Findings: the facts that a report states beside its verdict, as plain data.

Any layer may create a finding. `judging/blockers.py` lists the findings that block a pass, and
`report/messages.py` has the wording of each. A `side` is the label of one set of runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Names = Sequence[str]
Changes = Sequence[tuple[str, str]]  # the kind and name of each fingerprint mismatch


@dataclass(frozen=True)
class Finding:
    """The base class of all findings."""


# How the logs of a side were read


@dataclass(frozen=True)
class StepsAreRows(Finding):
    """The logs have no step column, so each row counts as one step."""


@dataclass(frozen=True)
class StepColumn(Finding):
    """The step was read from a column with an unusual name."""

    key: str
    is_count: bool  # the column counts something other than env steps, such as epochs


@dataclass(frozen=True)
class ReturnFromMonitor(Finding):
    """A metric was read from the `r` column of Stable-Baselines3's Monitor files."""

    key: str


@dataclass(frozen=True)
class AbandonedAttempts(Finding):
    """The step counter restarts in some runs, and only the last attempt was used."""

    side: str
    runs: Names


@dataclass(frozen=True)
class InputLeftOut(Finding):
    """Some files or runs of a side were not used."""

    side: str
    what: str
    detail: str = ""


@dataclass(frozen=True)
class NewestOfSeed(Finding):
    """Some seeds have several runs, and only the newest was used."""

    side: str
    runs: Names


@dataclass(frozen=True)
class DamagedRecord(Finding):
    """A run record in the store could not be read."""

    message: str


@dataclass(frozen=True)
class FailedAttempts(Finding):
    """Some attempts failed, besides the runs that were used for the same seeds."""

    side: str
    runs: Names


@dataclass(frozen=True)
class SeedsRanTwice(Finding):
    """Some seeds have more than one successful stored run."""

    side: str
    seeds: int


@dataclass(frozen=True)
class LaunchedInParts(Finding):
    """The runs under one tag were launched with different environment variables."""

    side: str


@dataclass(frozen=True)
class TagIsNotRef(Finding):
    """A name is both a run tag and a git ref, and the two refer to different code."""

    side: str


@dataclass(frozen=True)
class RefFoundByTags(Finding):
    """The runs that stand for a git ref were launched under other tags."""

    side: str
    tags: Names


@dataclass(frozen=True)
class SeveralCommits(Finding):
    """The runs of one side come from more than one commit."""

    side: str
    commits: Names


# Why one case is broken, or cannot pass


@dataclass(frozen=True)
class FailedSeeds(Finding):
    """Runs crashed, diverged or stopped early. Each mapping gives the reason by seed."""

    before: Mapping[int, str]
    after: Mapping[int, str]


@dataclass(frozen=True)
class NoHeadRuns(Finding):
    """The base has runs of a case, and the head has none."""


@dataclass(frozen=True)
class UnfinishedSeeds(Finding):
    """Some seeds are still running, or were interrupted."""

    before: Sequence[int]
    after: Sequence[int]


@dataclass(frozen=True)
class AllSeedsEqual(Finding):
    """Every seed of one side produced the same curve."""


@dataclass(frozen=True)
class CopiesHideADrop(Finding):
    """Seeds with equal curves were counted once, and counting each would show the head as worse."""


@dataclass(frozen=True)
class FlatCurves(Finding):
    """The curves of the two sides are equal only because they are constant."""

    others_differ: bool  # other logged metrics differ between the sides


@dataclass(frozen=True)
class TurnedNan(Finding):
    """A logged metric becomes NaN or infinite for good, on one side only."""

    key: str
    side: str  # "before" or "after"
    seed: int
    step: float


@dataclass(frozen=True)
class NoSharedSteps(Finding):
    """No range of steps is covered by every run."""


@dataclass(frozen=True)
class TooFewSteps(Finding):
    """The range of steps that every run covers is a small part of the training."""

    start: float
    end: float
    total: float


@dataclass(frozen=True)
class HeadEndsSooner(Finding):
    """A run of the head ends before the base's runs do, although the budget did not change."""

    before: float
    after: float


@dataclass(frozen=True)
class LostTrainingGain(Finding):
    """The head loses at least half of what the base gains by training."""

    env_id: str
    gain: float
    lost: float
    is_too_small: bool  # the loss is under half of the margin, so it can never be a regression
    can_give_range: bool


@dataclass(frozen=True)
class LoggingGap(Finding):
    """A run of the head logged nothing for most of the scored steps."""

    steps: float
    total: float


@dataclass(frozen=True)
class WorseAfterScoredSteps(Finding):
    """The head gets worse after the last step that is scored."""

    end: float


# What the scores show, and advice


@dataclass(frozen=True)
class RareCollapsePossible(Finding):
    """A check passed, but its seeds could have missed a collapse that affects few seeds."""

    seeds: int
    rate: float  # the largest share of collapsing seeds that could have been missed
    rate_on_one_case: float


@dataclass(frozen=True)
class BaselineWouldHelp(Finding):
    """Advice that more stored seeds of the base would help to settle an inconclusive verdict."""

    stored: int
    wanted: int


@dataclass(frozen=True)
class SuiteGateWouldHelp(Finding):
    """Judging the mean over cases would need fewer seeds than judging each case."""

    passes: bool
    guard: float


@dataclass(frozen=True)
class WatchingWouldHelp(Finding):
    """A pass would need far fewer seeds if the noisiest cases were only watched."""

    cases: Names
    already_watched: Names


@dataclass(frozen=True)
class WatchedCases(Finding):
    """Some cases can report a regression, but cannot prevent a pass by being inconclusive."""

    cases: Names


@dataclass(frozen=True)
class CancelledSeeds(Finding):
    """Cancelled seeds were left out of the comparison."""

    cases: Names


@dataclass(frozen=True)
class CasesOnlyInHead(Finding):
    """Some cases have no runs of the base to be compared with."""

    cases: Names


@dataclass(frozen=True)
class DifferentBudgets(Finding):
    """The two sides trained for different numbers of steps."""

    cases: Names
    ends: tuple[float, ...]  # the last step of the base, and of the head


@dataclass(frozen=True)
class SeedIgnored(Finding):
    """Different seeds produced the same curve."""

    cases: Names


@dataclass(frozen=True)
class BaselineNearZero(Finding):
    """The base scores so near zero that a percentage of its score is meaningless."""

    cases: Names
    env_id: str | None  # an environment where a score range would help, if there is one


@dataclass(frozen=True)
class CurvesFall(Finding):
    """Both sides get worse during training, so the metric may be one to minimize."""

    cases: Names


@dataclass(frozen=True)
class LearnedNothing(Finding):
    """Neither side improves during training."""

    cases: Names


# The noise analysis of a baseline


@dataclass(frozen=True)
class BaselineFailed(Finding):
    """Some seeds of the baseline failed."""

    cases: Names


@dataclass(frozen=True)
class BaselineLearnedNothing(Finding):
    """The baseline does not improve during training."""

    cases: Names


@dataclass(frozen=True)
class BaselineDoesNotRepeat(Finding):
    """Running one seed twice gave different curves."""

    cases: Names


@dataclass(frozen=True)
class BaselineIsBimodal(Finding):
    """The baseline's final scores fall into two separate groups."""

    cases: Names


@dataclass(frozen=True)
class BaselineIsSmall(Finding):
    """The baseline has too few seeds for precise estimates of its noise."""

    cases: Names


@dataclass(frozen=True)
class PassOutOfReach(Finding):
    """A pass would need more seeds than `check` runs by default."""

    max_seeds: int


# The `plot` command


@dataclass(frozen=True)
class FewSeedsForBootstrap(Finding):
    """There are too few seeds for bootstrap intervals to be reliable."""

    seeds: int
    enough: int


@dataclass(frozen=True)
class RunsNotDrawn(Finding):
    """Some runs failed or are incomplete, and were left out of the figure."""

    side: str
    case: str
    runs: Names


@dataclass(frozen=True)
class CasesNotAggregated(Finding):
    """Some cases were left out of the aggregates, because the sides cannot be compared there."""

    cases: Names


@dataclass(frozen=True)
class ScoredAtShortestRun(Finding):
    """The sides differ in length, so final scores were taken where the shortest run ends."""

    cases: Names


# What `check`, `compare`, `bisect` and `history` did


@dataclass(frozen=True)
class RoundsEnded(Finding):
    """How many rounds a check took, and which limit stopped it, if any did."""

    rounds: int
    out_of_time: bool
    max_seeds: int | None


@dataclass(frozen=True)
class SameCode(Finding):
    """The base and the head are the same code."""


@dataclass(frozen=True)
class OnlyIgnoredFiles(Finding):
    """The base and the head differ only in files that the suite ignores."""

    files: Names


@dataclass(frozen=True)
class BaseIsAhead(Finding):
    """The base has commits that the head lacks."""

    base: str
    commits: int


@dataclass(frozen=True)
class ReuseFinding(Finding):
    """The base class of findings about stored runs that were made under other conditions."""

    side: str
    runs: int
    changes: Changes


@dataclass(frozen=True)
class RunsReused(ReuseFinding):
    """The stored runs were used, because the seeds that ran again repeated exactly."""


@dataclass(frozen=True)
class RunsDidNotRepeat(ReuseFinding):
    """The stored runs were left out, because a seed that ran again did not repeat."""


@dataclass(frozen=True)
class RunsKeptAsSample(ReuseFinding):
    """The stored runs were used as a sample of the scores, because only rounding differs."""


@dataclass(frozen=True)
class RunsOutsideSpread(ReuseFinding):
    """The stored runs were left out, because the seeds that ran again scored unlike them."""


@dataclass(frozen=True)
class CheckDisagrees(Finding):
    """An earlier `check` of the same two versions gave another verdict than `compare` does."""

    verdict: str


@dataclass(frozen=True)
class BisectionEnded(Finding):
    """The conclusion of `bisect`."""

    conclusion: str


@dataclass(frozen=True)
class HeadHasNoRuns(Finding):
    """`history` found no runs of the current commit."""

    newest: str


@dataclass(frozen=True)
class OldestIsBaseline(Finding):
    """`history` used the oldest commit with runs as its baseline."""

    oldest: str


@dataclass(frozen=True)
class OtherCommandsLeftOut(Finding):
    """`history` left out the runs of less common commands."""

    runs: int


@dataclass(frozen=True)
class PackagesDiffer(Finding):
    """The two sides imported different versions of some packages."""

    changes: Names


@dataclass(frozen=True)
class UpgradeIsToBlame(Finding):
    """The report compares the base with its own stored runs, after a package upgrade."""

    seeds: int


@dataclass(frozen=True)
class UpgradeWasJudged(Finding):
    """After a package upgrade, new runs of the base were compared with its stored runs."""

    changes: Changes
    verdict: str


@dataclass(frozen=True)
class StricterSuiteUsed(Finding):
    """The change loosens settings of the suite, so the base's settings were used."""

    keys: Names


@dataclass(frozen=True)
class DropAccepted(Finding):
    """The change declares, in the suite's [accept] table, that a drop is intended."""

    row: str
    drop: float
    reason: str
    goal: str


@dataclass(frozen=True)
class AcceptanceExpired(Finding):
    """Some [accept] entries were ignored, because this change did not add or edit them."""

    keys: Names


@dataclass(frozen=True)
class RanWithoutProbe(Finding):
    """A run crashed with the probe loaded, and finished when it was repeated without it."""

    side: str


# Parts of the change that the runs did not test


@dataclass(frozen=True)
class UnreachedLines(Finding):
    """No run was seen to execute some changed lines."""

    file: str
    spans: Sequence[tuple[int, int]]  # the first and last line of each statement
    removed: bool  # the lines are the base's, and the change deletes them
    may_have_run: bool  # tracing was incomplete


@dataclass(frozen=True)
class FilesNeverLoaded(Finding):
    """No run imported or read some changed files."""

    files: Names


@dataclass(frozen=True)
class DependencyFilesUnused(Finding):
    """Dependency files changed, but both sides ran with the same packages."""

    files: Names


@dataclass(frozen=True)
class BaseSuiteUnreadable(Finding):
    """The suite file of the base commit is invalid, so it cannot be compared with the head's."""

    problem: str


@dataclass(frozen=True)
class CasesDropped(Finding):
    """The change removes cases from the suite."""

    cases: Names


@dataclass(frozen=True)
class SidesSharedFiles(Finding):
    """One side read files that the other side wrote."""

    folders: Names
    example: str


@dataclass(frozen=True)
class UntrackedInputsChanged(Finding):
    """Input files outside git changed, and both sides read the new contents."""

    files: Names
    seeds: int


# Reasons why the runs may not have compared the two versions at all


@dataclass(frozen=True)
class UntestedInStrictMode(Finding):
    """Part of the change is untested, which --strict does not allow."""


@dataclass(frozen=True)
class SuiteChanged(Finding):
    """The suite's command, variables or setup changed, and both sides ran with the new ones."""

    keys: Names


@dataclass(frozen=True)
class RequirementsNotInstalled(Finding):
    """Package requirements changed, but the sides did not each run with their own."""

    packages: Names


@dataclass(frozen=True)
class SharedExtension(Finding):
    """The source of a compiled extension changed, and both sides loaded the same build."""

    file: str


@dataclass(frozen=True)
class BaseIsHead(Finding):
    """No base was named, and the default base is the head itself."""


@dataclass(frozen=True)
class StaleBaseline(Finding):
    """The stored baseline no longer repeats, because of a change that affects both sides."""

    changes: Changes
    commit: str | None  # the commit of the stored runs, if it is not the base
    seeds: int


@dataclass(frozen=True)
class PythonNotObserved(Finding):
    """Python files changed, and the probe was not loaded by the command's interpreter."""


@dataclass(frozen=True)
class NeverRanWithProbe(Finding):
    """Python files changed, and every run of one side had to run without the probe."""

    side: str


@dataclass(frozen=True)
class DifferentGpus(Finding):
    """The two sides ran on different GPU models."""

    cases: Names
    base: Names
    head: Names


@dataclass(frozen=True)
class NestedRepository(Finding):
    """Both sides ran the same code from a git repository nested inside the project."""

    folder: str
    is_untracked: bool
