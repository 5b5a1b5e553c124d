"""Runs the command line in a process of its own, without paying for its imports each time."""

import gc
import multiprocessing
import os
import sys
import tempfile

from harness.cli import main
from harness.report import folder as report_folder
from harness.report.drawing import Canvas

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "pytest",
        __name__,
        "pandas",
        "matplotlib.backends.backend_agg",
        "harness.sources.formats.csv_logs",
    ]
    + [f"harness.cli.{name}" for name in ("checking", "comparing", "launching")]
    + ["tensorboard.compat.proto.event_pb2", "tensorboard.util.tensor_util"]
)


def _child(argv, env, output, draws):
    gc.freeze()  # a collection would copy every page that was inherited
    if not draws:  # a second or more for each report; the report's own tests draw them
        report_folder.summary_figure = report_folder.env_figure = lambda *_: b""
        report_folder.lockstep_figure = report_folder.env_figure
        Canvas.png = lambda _: b""
    os.environ.clear()
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    sys.exit(main(argv))


def run_forked(argv, env, draws):
    """Returns the exit status, and all that was printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        child = context.Process(target=_child, args=(argv, dict(env), output.name, draws))
        child.start()
        child.join(240)
        child.kill()
        return child.exitcode, output.read()
