"""Words for what was noticed while reading a side."""

from harness.base.text import counted, listing

WORDS = {
    "steps_are_rows": "The logs have no step column, so a step here is one row.",
    "return_from_monitor": "Where it is read from Monitor files, {key} is their column r.",
    "abandoned_attempts": "{side}: the steps of {runs} start again, and only the last attempt is "
    "used. If it goes on from the earlier one, add --restarts continue.",
    "unread_logs": lambda side, messages: (
        f"{side}: left out {counted(len(messages), 'log')} that cannot be read. {messages[0]}"
    ),
    "unused_logs": "{side}: left out {files}, of no run that was found. A pattern can name them.",
    "newest_of_seed": "{side} has several runs of {runs}; only the newest of each is used.",
    "damaged": "{message}",
    "failed_attempts": lambda side, runs: (
        f"{side}: {counted(len(runs), 'other attempt')} failed ({listing(runs, 3)})."
    ),
    "ran_twice": lambda side, seeds: (
        f"{side}: {counted(seeds, 'seed')} ran twice; only one run of each is used."
    ),
    "launched_in_parts": "{side} was launched in parts, with different environment variables. If "
    "the script reads any that changed, launch it again under a new --tag.",
    "false_starts": lambda side, runs: (
        f"{side}: left out {counted(runs, 'failed or unfinished run')} "
        "of an earlier command or code, none of whose runs succeeded."
    ),
    "tag_is_not_ref": "{side} is read as a tag of runs, whose code is not git's {side}.",
    "ref_by_tags": "{side} is represented by runs launched with --tag ({tags}).",
    "earlier_sweeps": lambda side, runs, groups: (
        f"{side}: left out {counted(runs, 'run')} of earlier sweeps ({listing(groups)})."
    ),
    "repeated_seeds": lambda side, runs: (
        f"{side}: left out {counted(len(runs), 'run')} of a repeated seed: {listing(runs)}."
    ),
    "several_commits": "{side}: its runs come from several commits ({commits}).",
}
