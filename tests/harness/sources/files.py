"""Helpers that write small logs, and read them back as plain lists."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from harness import UserError
from harness.base.metrics import MetricChoice
from harness.sources.choice import choose_curves
from harness.sources.options import ReadOptions
from harness.sources.sides import load_side, read_side

EVENTS = "events.out.tfevents.1"


def side(source, metric=None, **options):
    source = str(source) if isinstance(source, Path) else source
    return read_side(source, ReadOptions(**options), MetricChoice.of(metric, None, None))


def read(source, metric=None, **options):
    """Return [steps, values] for each (case, seed) of a source."""
    return {
        (run.case, run.seed): next((np.array(c).tolist() for c in run.curves.values()), None)
        for run in side(source, metric, **options).runs
    }


def both(before, after, **options):
    sides = [load_side(source, "", ReadOptions(**options)) for source in (before, after)]
    return choose_curves(*sides, MetricChoice())


def refusal(source, metric=None, **options):
    with pytest.raises(UserError) as raised:
        read(source, metric, **options)
    return str(raised.value)


def advised(message, lead):
    """Return the word that follows `lead` in a message, unquoted as a shell would."""
    return shlex.split(re.search(rf"{lead} ('[^']*'|\S*[^\s.,])", message)[1])[0]


def written(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def csv(name, header, rows):
    return written(name, header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def lines(name, records):
    return written(name, "".join(json.dumps(record) + "\n" for record in records))
