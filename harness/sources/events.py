"""TensorBoard event files, read frame by frame: the stock readers sample, and hide damage."""

import mmap
import struct
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.util.tensor_util import make_ndarray

from harness.errors import UserError
from harness.runs import Curve

HEADER = struct.Struct("<QI")  # the payload's length, and a checksum of that length
FOOTER = struct.Struct("<I")  # the payload's checksum


class Series(NamedTuple):
    steps: array
    values: array
    times: array


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _payloads(path: Path) -> Iterator[bytes]:
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        size, offset = len(data), 0
        headers: dict[bytes, int] = {}  # most frames share a few lengths, which are checked once
        while offset + 12 <= size:
            header = data[offset : offset + 12]
            length = headers.get(header)
            if length is None:
                length, checksum = HEADER.unpack(header)
                if _masked(crc32c(header[:8])) != checksum:
                    break
                headers[header] = length
            end = offset + 12 + length
            if end + 4 > size:
                return  # a cut-off tail is what a kill leaves
            payload = data[offset + 12 : end]
            if _masked(crc32c(payload)) != FOOTER.unpack_from(data, end)[0]:
                break
            yield payload
            offset = end + 4
        if offset + 12 <= size and data[offset + 12 :].strip(b"\0"):  # a power cut leaves zeros
            raise UserError(
                f"{path} is damaged at byte {offset:,} of {size:,}. "
                "Copy it again from its source, or rerun that seed."
            )


def read_event_file(path: Path, tags: Collection[str] | None) -> dict[str, Series]:
    """Every point of these scalar tags, or of all if None."""
    found: dict[str, Series] = {}
    needles = [tag.encode() for tag in tags or ("",)]
    event = Event()
    for payload in _payloads(path):
        for needle in needles:
            if needle in payload:  # far cheaper than parsing
                break
        else:
            continue
        event.ParseFromString(payload)
        for item in event.summary.value:
            tag = item.tag
            if tags and tag not in tags:
                continue
            value = item.simple_value
            if not value and (kind := item.WhichOneof("value")) != "simple_value":
                is_number = kind == "tensor" and item.tensor.dtype != types_pb2.DT_STRING
                if not is_number or any(dim.size != 1 for dim in item.tensor.tensor_shape.dim):
                    continue
                value = make_ndarray(item.tensor).item()  # as TensorFlow 2 writes scalars
            series = found.get(tag)
            if series is None:
                series = found[tag] = Series(array("d"), array("d"), array("d"))
            series.steps.append(event.step)
            series.values.append(value)
            series.times.append(event.wall_time)
    return found


def read_events(paths: list[Path], tags: Collection[str] | None) -> dict[str, Curve]:
    """The scalars of one run, which may have been resumed or have several writers."""
    parts: dict[str, list[Series]] = {}
    starts: dict[tuple[str, float], Path] = {}
    for path in paths:
        for tag, series in read_event_file(path, tags).items():
            other = starts.setdefault((tag, series.steps[0]), path.parent)
            if tags and other != path.parent:
                raise UserError(
                    f"{other} and {path.parent} each log {tag!r} from the same step, so they are "
                    "not one run. Pick one with a path pattern."
                )
            parts.setdefault(tag, []).append(series)
    return {tag: _join(series) for tag, series in parts.items()}


def _join(parts: list[Series]) -> Curve:
    steps = values = times = np.empty(0)
    for part in sorted(parts, key=lambda part: part.times[0]):
        # A resumed run repeats the steps since its checkpoint, and the repeat is what happened.
        is_resumption = len(times) and part.times[0] >= times.max()
        keep = steps < part.steps[0] if is_resumption else slice(None)
        steps, values, times = (
            np.concatenate([old[keep], new])
            for old, new in zip((steps, values, times), part, strict=True)
        )
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])
