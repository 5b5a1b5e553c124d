"""Words for what a check did not exercise, or could not verify."""

from collections.abc import Callable, Sequence

from harness.base.text import listing, ranges
from harness.report.words.commands import how_to_test_or_accept

Spans = Sequence[tuple[int, int]]


def _lines(file: str, spans: Spans) -> str:
    return f"{file}:{ranges(line for first, last in spans for line in range(first, last + 1))}"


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


WORDS = {
    "unreached_lines": lambda file, spans: (
        f"No run reached the changed lines at {_lines(file, spans)}. Train for longer, or add a "
        "case that takes that path."
    ),
    "never_loaded": lambda files: (
        f"No run was seen to load these changed files: {listing(files, 50)}. If they do not affect "
        "learning, add them to the suite's `ignore`."
    ),
    "dependencies": "Dependency files differ ({files}), but the suite has no `setup` command, so "
    "both sides ran with the packages installed now.",
    "suite_changed": "The suite's own {keys} changed, and both sides ran with the head's. To test "
    "that change, add --base-suite.",
    "cases_dropped": "Only the base's suite has these cases, so they did not run: {cases}.",
    "shared_files": "One side wrote into {folders} and the other read from it ({example}), so it "
    "may have used the other's results. Write under $CURVEDIFF_RUN_DIR, or name the folder as "
    "`log_dir`.",
    "changed_inputs": lambda files, seeds: (
        f"Stored runs no longer repeat after a change to {listing(files, 50)}. Git does not track "
        f"that here, so both sides read it as it is now. {how_to_test_or_accept(seeds)}"
    ),
    "strict": "No drop was found, and --strict asks for a change that was tested whole.",
    "python_unseen": "Python files changed, and curvediff could not see which code the command's "
    "Python ran. Do not start it with -I, -E or -S, and add to PYTHONPATH rather than replace it.",
    "nested_clone": nested_clone,
}

# For the verdict's own sentence.
BRIEFLY: dict[str, Callable[..., str]] = {
    "unreached_lines": lambda file, spans: f"{_lines(file, spans)} never ran",
    "never_loaded": lambda files: f"no run loaded {listing(files, 3)}",
    "dependencies": lambda files: f"{listing(files, 3)} was not installed from",
    "suite_changed": lambda keys: f"both sides ran the suite's new {listing(keys)}",
    "cases_dropped": lambda cases: f"the suite no longer has {listing(cases, 3)}",
    "shared_files": lambda folders, example: f"the sides shared files in {listing(folders, 3)}",
    "changed_inputs": lambda files, seeds: f"both sides read the changed {listing(files, 3)}",
}
