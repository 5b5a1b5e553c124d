"""Readers that turn what people have (a store, logs, tables, W&B) into a `Side`."""

from typing import TYPE_CHECKING

from harness._lazy import import_on_use

if TYPE_CHECKING:
    from harness.sources.choice import OnProgress, choose_curves, read_curves
    from harness.sources.formats.wandb_file import wandb_address
    from harness.sources.logs import read_logs
    from harness.sources.options import ReadOptions
    from harness.sources.run_folder import (
        Survey,
        logged_keys,
        read_config,
        stored_series,
        survey_run,
    )
    from harness.sources.sides import SideLike, load_side, read_side
    from harness.sources.stored import side_from_attempts
else:
    __getattr__ = import_on_use(__name__)
