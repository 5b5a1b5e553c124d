"""Words for what `check`, `bisect`, `compare` and `history` did."""

from collections.abc import Mapping, Sequence

from harness.base.git import Commit
from harness.base.text import counted, listing


def rounds_ended(rounds: int, out_of_time: bool, max_seeds: int | None) -> str:
    text = f"`check` took {counted(rounds, 'round')}"
    if out_of_time:
        return f"{text}, and stopped at its time budget. The same command goes on from here."
    return f"{text}, and stopped at --max-seeds {max_seeds}." if max_seeds else f"{text}."


def suspects(verdicts: Mapping[Commit, str], confirmed: bool) -> str:
    reasons = {"broken": "does not run", "inconclusive": "the seeds cannot tell"}
    lines = (f"\n  {commit} ({reasons.get(v, 'bad')})" for commit, v in verdicts.items())
    again = "" if confirmed else ", though fresh seeds did not confirm it"
    return f"The regression came with one of these commits{again}:{''.join(lines)}"


def what_changed(changes: Sequence[tuple[str, str]]) -> str:
    names = {kind: [name for k, name in changes if k == kind] for kind, _ in changes}
    if "code" in names:  # its files differ as a matter of course
        names.pop("file", None)
    phrases = {
        "code": "a change of code since {}",
        "setup": "a change of `setup`",
        "packages": "a change of packages ({})",
        "hardware": "a change of hardware",
        "variable": "a change of variables ({})",
        "file": "a change to {}",
        "untraced": "no full record of what they read",
    }
    return " and ".join(phrases[kind].format(listing(found, 4)) for kind, found in names.items())


def how_to_test_or_accept(seeds: int, commit: str | None = None) -> str:
    how = (
        f"add `--base {commit[:10]}`"
        if commit
        else "`launch` with and without it, each under a --tag, and `compare` those"
    )
    return (
        f"To test that change, {how}; to accept it, run `curvediff baseline --num-seeds {seeds}`."
    )


def stale_baseline(changes: Sequence[tuple[str, str]], commit: str | None, seeds: int) -> str:
    return (
        f"The stored baseline no longer repeats after {what_changed(changes)}, which is on both "
        f"sides. {how_to_test_or_accept(seeds, commit)}"
    )


WORDS = {
    "stale_baseline": stale_baseline,
    "rounds_ended": rounds_ended,
    "same_code": "The base and the head are the same code, so they share their runs.",
    "only_ignored_files": "Only files that are not code differ ({files}).",
    "base_is_ahead": lambda base, commits: (
        f"{base} has {counted(commits, 'commit')} that the head lacks, and those are compared too; "
        f"`--base {base}...` leaves them out."
    ),
    "carried_over": lambda side, runs, changes: (
        f"{side}: reused {counted(runs, 'stored run')} since one seed came out exactly the same, "
        f"despite {what_changed(changes)}."
    ),
    "not_carried_over": lambda side, runs, changes: (
        f"{side}: left out {counted(runs, 'stored run')}, since one seed did not repeat after "
        f"{what_changed(changes)}."
    ),
    "check_disagrees": "`check` called this change {verdict!r}. It uses only the seeds that it "
    "needs, asks for more evidence because it looks several times, and will not take flat curves "
    "for identical. `compare` looks once, at every stored seed; on the same seeds, trust `check`.",
    "nothing_to_bisect": "{bad} shows no regression from {good} to look for.",
    "suspects": suspects,
    "culprit": "The first bad commit is {commit}. Fresh seeds confirm it against its parent.",
    "unconfirmed": "The search ended at {commit}, but fresh seeds did not confirm it against its "
    "parent. The drop may be spread over several commits: see `curvediff history`.",
    "head_has_no_runs": "HEAD has no runs, so the newest commit judged is {newest}.",
    "other_commands": lambda runs: (
        f"Left out {counted(runs, 'run')} of other commands. Name a suite to choose the command."
    ),
}
