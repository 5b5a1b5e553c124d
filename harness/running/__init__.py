"""What to run, the copy of the code that runs, and seeing each run to its end."""

from typing import TYPE_CHECKING

from harness._lazy import import_on_use

if TYPE_CHECKING:
    from harness.running.changes import changed_files, changed_statements
    from harness.running.checkout import LOG_FOLDERS, Checkout, checked_out
    from harness.running.doubts import Doubt
    from harness.running.executors import cancel_runs
    from harness.running.executors.slurm_job import run_slurm_job
    from harness.running.launcher import Progress, launch, run_sweeps
    from harness.running.layout import Layout
    from harness.running.observer import Observer
    from harness.running.setup_command import SetupError
    from harness.running.sweep import Sweep
    from harness.running.trace import Lines, Trace, logs_elsewhere
    from harness.running.tracking import Tracking, pull_request_in_ci
    from harness.running.tracking_settings import OFFLINE_MODES
else:
    __getattr__ = import_on_use(__name__)
