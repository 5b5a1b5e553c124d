"""The commands that manage the store: runs, tag, push, pull, gc and cancel."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from itertools import groupby

from harness.base.errors import UserError
from harness.base.text import counted, listing
from harness.cli.progress import print_table, time_taken
from harness.commands.gc import Collection, Reason, Retention, collect_garbage
from harness.commands.transfer import Transfer, pull, push
from harness.running.driver import cancel
from harness.store.record import RunRecord
from harness.store.store import Store

SHOWN_SWEEPS = 30
KEPT_BECAUSE: dict[Reason, str] = {
    "in_use": "in use by a running sweep",
    "named": "with a tag that you chose",
    "baseline": "in the baseline of a branch or a git tag",
    "recent": "made or reused in the last {days:g} days (see --older-than)",
    "foreign": "of commits that this repository does not have (see --include-foreign)",
    "history": "that `curvediff history` draws (see --include-history)",
}


def add_runs_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tag", nargs="?", metavar="TAG")


def run_runs(args: Namespace) -> int:
    store = Store.here()
    if args.tag:
        _print_attempts(store.named(args.tag))
        print(f"Folders are in {store.root / 'runs'}")
    elif runs := store.all_runs():
        _print_tags(runs)
    else:
        print(f"There are no runs in {store.root}. Start some with: curvediff launch")
    for message in store.damaged.values():
        print(f"warning: {message}", file=sys.stderr)
    return 0


def _state(run: RunRecord) -> str:
    """Return a run's status, which is "failed" if it finished without logging its metric."""
    return "failed" if run.status == "finished" and run.failure else run.status


def _print_attempts(runs: list[RunRecord]) -> None:
    """Print a table of runs for each command."""
    ordered = sorted(runs, key=lambda run: (run.spec.command, run.spec.env_id, run.seed))
    for command, members in groupby(ordered, lambda run: run.spec.command):
        rows = [
            [run.case, str(run.seed), _state(run), time_taken(run), run.id, run.failure or ""]
            for run in members
        ]
        print(command)
        print_table([["ENVIRONMENT", "SEED", "STATUS", "TIME", "FOLDER", ""], *rows])
        print()


def _print_tags(runs: list[RunRecord]) -> None:
    """Print one row for each combination of tag and command."""
    sweeps: dict[tuple[str, str], list[RunRecord]] = defaultdict(list)
    for run in runs:
        for name in run.tags:
            sweeps[name, run.spec.command].append(run)
    rows = [
        [
            name,
            ", ".join(f"{n} {state}" for state, n in Counter(map(_state, members)).items()),
            listing(dict.fromkeys(run.case for run in members), 3),
            members[-1].created[:16].replace("T", " "),
            command,
        ]
        for (name, command), members in sweeps.items()
    ]
    print_table([["TAG", "RUNS", "ENVIRONMENTS", "LAUNCHED (UTC)", "COMMAND"], *rows])


def add_tag_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("existing", metavar="EXISTING")
    parser.add_argument("new", metavar="NEW")


def run_tag(args: Namespace) -> int:
    tagged, untagged = Store.here().move_tag(args.existing, args.new)
    print(f"{args.new} now names the {counted(len(tagged), 'run')} of {args.existing}.")
    if untagged:
        other_tags = listing(dict.fromkeys(name for run in untagged for name in run.tags))
        print(
            f"It no longer names {counted(len(untagged), 'other run')}, still there as "
            f"{other_tags}."
        )
    return 0


def add_push_arguments(parser: ArgumentParser) -> None:
    _add_address(parser)
    parser.add_argument(
        "tags", nargs="*", metavar="TAG", help="tags or git refs (default: all runs)"
    )


def run_push(args: Namespace) -> int:
    return _print_transfer(push(Store.here(), args.url, args.tags, args.artifacts), "Pushed")


def add_pull_arguments(parser: ArgumentParser) -> None:
    _add_address(parser)
    parser.add_argument(
        "--baselines", help="only the newest baseline of each case", action="store_true"
    )


def run_pull(args: Namespace) -> int:
    return _print_transfer(pull(Store.here(), args.url, args.artifacts, args.baselines), "Pulled")


def _add_address(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="a folder, s3://BUCKET/PATH or gs://BUCKET/PATH")
    parser.add_argument("--artifacts", help="also copy checkpoints and videos", action="store_true")


def _print_transfer(transfer: Transfer, verb: str) -> int:
    """Print the result of a push or a pull, and raise if any part of it failed."""
    present = f", and skipped {transfer.present:,} already there" if transfer.present else ""
    print(f"{verb} {counted(transfer.moved, 'run')}{present}.", *transfer.notices, sep="\n")
    if transfer.failures:
        raise UserError(
            "\n".join(
                [*transfer.failures, "Repair or delete the files named above, and try again."]
            )
        )
    return 0


def add_gc_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--older-than",
        help="only sweeps that were not run or reused for this many days (default: %(default)s)",
        type=float,
        default=Retention.older_than_days,
        metavar="DAYS",
    )
    for flag, meaning in {
        "--yes": "really delete; without this flag nothing is changed",
        "--artifacts-only": (
            "delete only checkpoints and videos, and keep the runs and their curves"
        ),
        "--include-history": "also delete the runs of earlier commits, which `history` plots",
        "--include-foreign": "also delete the runs of other repositories that share this store",
    }.items():
        parser.add_argument(flag, help=meaning, action="store_true")


def run_gc(args: Namespace) -> int:
    if not args.older_than >= 0:
        raise UserError(
            f"--older-than must be a number of days, 0 or more, not {args.older_than:g}."
        )
    store = Store.here()
    if not (store.root / "runs").is_dir():
        print(f"Nothing to delete: there is no store at {store.root}.")
        return 0
    retention = Retention(
        args.older_than, args.artifacts_only, args.include_history, args.include_foreign
    )
    collection = collect_garbage(store, retention, delete=args.yes)
    if collection.runs:
        _print_sweeps(collection.runs)
    for reason, because in KEPT_BECAUSE.items():
        if kept := collection.kept.get(reason):
            print(f"Keeping {counted(len(kept), 'run')} {because.format(days=args.older_than)}.")
    print(_summary(collection, retention, args.yes))
    for message in store.damaged.values():
        print(f"warning: {message}", file=sys.stderr)
    return 0


def _print_sweeps(runs: list[tuple[RunRecord, int]]) -> None:
    """Print the largest sweeps among these runs, each of which comes with its size in bytes."""
    members, sizes = defaultdict(list), defaultdict[tuple[str, str], int](int)
    for run, size in runs:
        sweep = (listing(run.tags, 1), run.spec.command)
        members[sweep].append(run)
        sizes[sweep] += size
    rows = [["TAG", "RUNS", "SIZE", "LAUNCHED", "COMMAND"]]
    for sweep in sorted(sizes, key=sizes.__getitem__, reverse=True)[:SHOWN_SWEEPS]:
        (tag, command), sweep_runs = sweep, members[sweep]
        rows.append(
            [tag, f"{len(sweep_runs):,}", _size(sizes[sweep]), sweep_runs[-1].created[:10], command]
        )
    print_table(rows)
    if len(sizes) > SHOWN_SWEEPS:
        print(f"and {counted(len(sizes) - SHOWN_SWEEPS, 'smaller sweep')}")
    print()


def _summary(collection: Collection, retention: Retention, deleted: bool) -> str:
    """Return the closing sentence of `gc`, which says what was or would be deleted."""
    parts = []
    if collection.runs:
        prefix = "the checkpoints and videos of " if retention.artifacts_only else ""
        parts.append(prefix + counted(len(collection.runs), "run"))
    if collection.leftover_files:
        parts.append(f"unneeded caches, reports and records ({_size(collection.leftover_bytes)})")
    items = " and ".join(parts)
    size = _size(sum(size for _, size in collection.runs) + collection.leftover_bytes)
    if not parts:
        summary = "Nothing to delete."
    elif deleted:
        summary = f"Deleted {items}, which freed {size}."
    else:
        summary = f"Would delete {items}, and free {size}. To do so, add --yes."
    if collection.is_busy and not retention.artifacts_only:
        summary += " Caches and reports are kept while a sweep is running."
    return summary


def _size(count: float) -> str:
    """Format a number of bytes with a decimal unit."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def add_cancel_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tag", nargs="?", metavar="TAG", help="default: all unfinished runs")


def run_cancel(args: Namespace) -> int:
    runs = cancel(Store.here(), args.tag)
    print(f"Cancelled {counted(len(runs), 'run')}. Finished runs are kept.")
    return 0
