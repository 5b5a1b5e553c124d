"""What every layer shares: suites, runs, errors, files and git."""

from typing import TYPE_CHECKING

from harness._lazy import import_on_use

if TYPE_CHECKING:
    from harness.base.cases import Case, case_name, with_seeds
    from harness.base.errors import UserError, counted, listing, nearest, ranges, require_wandb
    from harness.base.files import (
        digest,
        file_hash,
        is_locked,
        log_tail,
        path_matcher,
        safe_name,
        try_lock,
        write_atomically,
    )
    from harness.base.git import Commit, Repository
    from harness.base.keys import Fraction, ScoreRange, declared, expectation, validated
    from harness.base.metrics import (
        DEFAULT_MARGIN,
        DEFAULT_METRIC,
        TIMING,
        Goal,
        Metric,
        MetricChoice,
        Metrics,
        missing_metric,
        with_score_range,
    )
    from harness.base.reading import LOST_MIDDLE, LogPattern, Restarts, is_log_name
    from harness.base.returns import (
        RESULT_KEYS,
        RETURN_KEYS,
        are_alike_returns,
        fold,
        usual_return,
        usual_returns,
    )
    from harness.base.runs import (
        CaseSeed,
        Curve,
        Finding,
        Run,
        Series,
        Side,
        require_one_experiment,
    )
    from harness.base.slurm_options import SlurmOptions
    from harness.base.suite import DEFAULT_GUARD, Gate, Suite
    from harness.base.suite_file import SUITE_NAME, find_suite, load_suite
    from harness.base.tags import DIRTY, check_tag, command_tag, short_tag
else:
    __getattr__ = import_on_use(__name__)
