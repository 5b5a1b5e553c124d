"""Reads the files that the audit's probe has left in an experiment's folder."""

import contextlib
import io
import json
import marshal
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.judging.audit.captures import ENV_EVENTS, BackwardPass, BatchRows, RunCapture
from harness.probe.audit.protocol import ENV_PREFIX, read_file
from harness.probe.ranks import read_rank_logs
from harness.workspace.workdir import TOP

# What precedes the name of a file in a run's private copy, or in an installed package.
FILE_PREFIX = re.compile(rf"^.*(/work-\d+/{TOP}/|-packages/)")


def read_capture(folder: Path) -> RunCapture:
    """Return all that was captured. The run may have been ended in the middle of a record."""
    facts = defaultdict(list)
    for line in dict.fromkeys(_read(folder / "facts").split(b"\n")[:-1]):
        kind, details = json.loads(line)
        if details.get("where"):
            details["where"] = FILE_PREFIX.sub("", details["where"])
        facts[kind].append(details)
    envs = {}
    for path in folder.glob(f"{ENV_PREFIX}*"):
        data = path.read_bytes()
        if count := len(data) // ENV_EVENTS.itemsize:
            envs[path.name.removeprefix(ENV_PREFIX)] = np.frombuffer(data, ENV_EVENTS, count)
    image = _read(folder / "image")
    return RunCapture(
        envs,
        list(_backward_passes(_read(folder / "batches"))),
        dict(facts),
        np.frombuffer(image, "<f4") if image else None,
        list(read_rank_logs(str(folder))),
        stop_reason=read_file(str(folder / "stopped")),
    )


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _backward_passes(data: bytes) -> Iterator[BackwardPass]:
    stream = io.BytesIO(data)
    with contextlib.suppress(EOFError):
        while True:
            entry = marshal.load(stream)
            networks = {network["name"]: _rows(network) for network in entry["networks"]}
            yield BackwardPass(entry["counts"], networks)


def _rows(network: dict[str, Any]) -> BatchRows:
    gradient, *features = (
        np.frombuffer(data, "<f4").reshape(-1, columns)
        for columns, data in (network["gradient"], *network["features"])
    )
    return BatchRows(gradient, features, network["outputs"], network["is_optimized"])
