"""The command line: parses arguments, shows progress, and turns results into exit codes."""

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
OS_ERROR_ADVICE = {
    errno.ENOSPC: "Free some space and run the same command again; finished runs are kept.",
    errno.EDQUOT: "Free some space and run the same command again; finished runs are kept.",
    errno.EROFS: "Make it writable, or choose another place with CURVEDIFF_STORE or --out.",
    errno.EACCES: "Check its permissions, or choose another place with CURVEDIFF_STORE or --out.",
}
EXIT_CODES = """exit status:
  0  identical, pass or improvement    3  inconclusive
  1  regression                        4  broken, or a run of `launch` failed
  2  a usage or input error            5  changed, under --expect same"""

# Each command's module and summary. The module defines `add_NAME_arguments(parser)` and
# `run_NAME(args)`.
COMMANDS = {
    "demo": ("demo", "show audit, lockstep and a regression on our own PPO"),
    "audit": ("auditing", "find bugs in one version of a script, with no baseline"),
    "init": ("launching", "try a command once, and write a suite.toml for it"),
    "baseline": ("checking", "run many seeds of the base once, and measure the suite's noise"),
    "check": ("checking", "run a suite on two versions until there is a verdict"),
    "launch": ("launching", "run a command on several seeds and environments"),
    "compare": ("comparing", "compare two sets of existing runs, and give a verdict"),
    "plot": ("comparing", "plot any number of sets of runs, without a verdict"),
    "bisect": ("checking", "find the commit that introduced a regression"),
    "history": ("comparing", "plot the scores of all commits that have runs"),
    "runs": ("housekeeping", "list the tags, or the runs that have a tag"),
    "tag": ("housekeeping", "give runs a new tag, or move a tag; no run is deleted"),
    "push": ("housekeeping", "copy finished runs to a folder, S3 or GCS, for a team and its CI"),
    "pull": ("housekeeping", "fetch runs that were pushed to a folder, S3 or GCS"),
    "gc": ("housekeeping", "list or delete the stored runs that are no longer needed"),
    "cancel": ("housekeeping", "stop unfinished runs, here or on Slurm"),
    "comment": ("comment", "post or update a pull request comment, using gh"),
}
AUTO_TAG_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), "--auto-tag"),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), "--no-auto-tag"),
}


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status.

    All errors are caught here, because an uncaught one would exit with 1, which means a regression.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    status = UserError.exit_status
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        command_status = args.run(args)
        sys.stdout.flush()
        return command_status
    except KeyboardInterrupt as interruption:
        print(f"\nInterrupted. {interruption}".rstrip(), file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UserError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        filename = f": {error.filename}" if error.filename else ""
        advice = OS_ERROR_ADVICE.get(error.errno or 0, "Check the path and try again.")
        message = f"{error.strerror or error}{filename}. {advice}"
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
    """Parse the arguments. The result's `run` attribute is the chosen command's function."""
    formatter = argparse.RawDescriptionHelpFormatter
    description = "A diff for learning curves: did this change make the agent learn worse?"
    parser = argparse.ArgumentParser(
        "curvediff", None, description, EXIT_CODES, formatter_class=formatter
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=formatter
        )
        if argv[:1] == [name]:  # Import only the chosen command, to keep start-up fast.
            module = importlib.import_module(f"harness.cli.{module_name}")
            getattr(module, f"add_{name}_arguments")(command)
            command.set_defaults(run=getattr(module, f"run_{name}"))
    return parser.parse_args(_normalize_flags(argv))


def _normalize_flags(argv: list[str]) -> list[str]:
    """Convert the spellings of CleanRL's launcher: underscores in flags, and `--auto-tag False`."""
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
