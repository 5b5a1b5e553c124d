"""The command line: arguments, progress and exit codes."""

import argparse
import errno
import importlib
import io
import os
import re
import signal
import sys

from harness.base import redaction
from harness.base.errors import UserError

INTERRUPTED = 130
ADVICE = {
    errno.ENOSPC: "Free some space and run the same command again; finished runs are kept.",
    errno.EDQUOT: "Free some space and run the same command again; finished runs are kept.",
    errno.EROFS: "Make it writable, or choose another place with CURVEDIFF_STORE or --out.",
    errno.EACCES: "Check its permissions, or choose another place with CURVEDIFF_STORE or --out.",
}
EXIT_CODES = """exit status:
  0  identical, pass or improvement    3  inconclusive
  1  regression                        4  broken, or a run of `launch` failed
  2  a usage or input error            5  changed, under --expect same"""

# Each has a module here with `add_NAME_arguments(parser)` and `run_NAME(args)`.
COMMANDS = {
    "demo": ("checking", "tell a bug in PPO from a harmless rewrite, in under a minute"),
    "init": ("launching", "try a command once, and write a suite.toml for it"),
    "baseline": ("checking", "run many seeds of the base once, and measure the noise of the suite"),
    "check": ("checking", "run a suite on two versions until there is a verdict"),
    "launch": ("launching", "run a command across seeds and environments"),
    "compare": ("comparing", "judge two sets of runs"),
    "plot": ("comparing", "draw any number of sides, without a verdict"),
    "bisect": ("checking", "find the commit that brought a regression"),
    "history": ("comparing", "draw the scores over the commits that have runs"),
    "runs": ("housekeeping", "list the tags, or the runs of one"),
    "tag": ("housekeeping", "name a baseline, or move the name; deletes no run"),
    "push": ("housekeeping", "copy finished runs to a folder, S3 or GCS, for a team and its CI"),
    "pull": ("housekeeping", "fetch the runs that were pushed there"),
    "gc": ("housekeeping", "show, or delete, the stored runs that nothing needs"),
    "cancel": ("housekeeping", "stop unfinished runs, here or on Slurm"),
    "comment": ("comment", "keep one pull request comment up to date, through gh"),
}
AUTO_TAG_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "--auto-tag"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "--no-auto-tag"),
}


def main(argv: list[str] | None = None) -> int:
    """The one place that catches errors. Exit 1 is left to mean a regression and nothing else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    status = UserError.exit_status
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        outcome = args.run(args)
        sys.stdout.flush()
        return outcome
    except KeyboardInterrupt as interruption:
        print(f"\nInterrupted. {interruption}".rstrip(), file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UserError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        advice = ADVICE.get(error.errno or 0, "Check the path and try again.")
        message = f"{error.strerror or error}{place}. {advice}"
    except Exception as error:
        if os.environ.get("CURVEDIFF_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        message = (
            f"curvediff itself failed ({type(error).__name__}: {error}). Please report it, with "
            "the traceback that CURVEDIFF_DEBUG=1 shows."
        )
    print(f"error: {redaction.redact(message)}", file=sys.stderr)
    return status


def parse(argv: list[str]) -> argparse.Namespace:
    plain = argparse.RawDescriptionHelpFormatter
    about = "A diff for learning curves: did this change make the agent learn worse?"
    parser = argparse.ArgumentParser("curvediff", None, about, EXIT_CODES, formatter_class=plain)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=plain
        )
        if argv[:1] == [name]:  # only this one is imported, to keep start-up quick
            module = importlib.import_module(f"harness.cli.{module_name}")
            getattr(module, f"add_{name}_arguments")(command)
            command.set_defaults(run=getattr(module, f"run_{name}"))
    return parser.parse_args(_respelled(argv))


def _respelled(argv: list[str]) -> list[str]:
    """CleanRL's launcher also takes underscores in flags, and `--auto-tag False`."""
    words: list[str] = []
    for word in argv:
        word = re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)
        if words[-1:] == ["--auto-tag"] and word.lower() in AUTO_TAG_VALUES:
            words[-1] = AUTO_TAG_VALUES[word.lower()]
        elif word.startswith("--auto-tag="):
            words.append(AUTO_TAG_VALUES.get(word.partition("=")[2].lower(), word))
        else:
            words.append(word)
    return words
