"""TensorBoard event files, with every point: the stock readers sample, and stop at damage."""

import contextlib
import itertools
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

from harness.base.errors import UserError
from harness.base.text import listing
from harness.sources.formats.known import Log, Points, StepQuestion
from harness.sources.options import ReadOptions

OWN_STEP = ("step", "global_step", "time/total_timesteps")  # what libraries call an event's step
RLLIB_STEP = "ray/tune/num_env_steps_sampled_lifetime"  # its events count iterations
HYPERPARAMETER_TABLE = b"|param|value|\n|-|-|\n"  # CleanRL's, which is the first thing it logs
HEAD_BYTES = 2**12
LENGTH = struct.Struct("<Q")
HEADER_SIZE = 12  # the payload's length, and a checksum of that length
FOOTER_SIZE = 4  # the payload's checksum
BATCH_BYTES = 2**20
# The byte that opens each field: its number and its type.
WALL_TIME, STEP, SUMMARY, VALUE, TAG, SIMPLE_VALUE = 0x09, 0x10, 0x2A, 0x0A, 0x0A, 0x15


def read_events(paths: list[Path], options: ReadOptions) -> list[Log]:
    return by_named_step([_read_file(path) for path in paths], options)


def by_named_step(logs: list[Log], options: ReadOptions) -> list[Log]:
    """For logs with steps of their own, in which the step that counts may be another series."""
    step_key = options.step_key or RLLIB_STEP
    clocks = [log.series[step_key] for log in logs if step_key in log.series]
    for log in logs:
        if clocks:
            _count_by(step_key, [log.series[step_key]] if step_key in log.series else clocks, log)
        elif options.step_key and options.step_key not in OWN_STEP:
            question = StepQuestion(
                f"{log.path} has no {step_key!r} to use as the step. Leave out --step-key to use "
                f"its own, or name one of {listing(sorted(log.series), 40)}."
            )
            log.series, log.problems = {}, dict.fromkeys(log.series, question)
    return logs


def _read_file(path: Path) -> Log:
    parts, started = defaultdict(list), None
    for batch in read_records(path):
        try:
            if started is None:
                started = Event.FromString(batch.data[batch.starts[0] : batch.ends[0]]).wall_time
            for tag, points in scalars_by_tag(batch).items():
                parts[tag].append(points)
        except DecodeError:
            raise UserError(f"{path} holds records that are not events. Move it away.") from None
    log = Log(path, started=started)
    for tag, found in parts.items():
        steps, values, times = map(np.concatenate, zip(*found, strict=True))
        log.series[tag] = Points(steps, values, times)
    return log


def _count_by(step_key: str, clocks: list[Points], log: Log) -> None:
    own, counted = np.hstack([(clock.steps, clock.values) for clock in clocks])
    order = np.argsort(own, kind="stable")
    for key, points in log.series.items():
        steps = np.interp(points.steps, own[order], counted[order])
        log.series[key] = points._replace(steps=steps, step_key=step_key)


def settings_in_events(path: Path) -> dict[str, str]:
    with contextlib.closing(read_records(path, HEAD_BYTES)) as batches:
        batch = next(batches, None)
    for payload in batch.slices(batch.starts, batch.ends) if batch else ():
        if HYPERPARAMETER_TABLE in payload:
            texts = Event.FromString(payload).summary.value[0].tensor.string_val
            table = b"".join(texts).partition(HYPERPARAMETER_TABLE)[2].decode(errors="replace")
            return dict(re.findall(r"^\|([^|\n]+)\|(.*)\|$", table, re.M))
    return {}


class Batch(NamedTuple):
    data: bytes
    starts: np.ndarray  # of each payload
    ends: np.ndarray

    def at(self, positions: np.ndarray, kind: str = "u1") -> np.ndarray:
        """The number at each position. Past the end, it is the last that fits."""
        count = len(self.data) - np.dtype(kind).itemsize + 1
        numbers = np.ndarray(count, kind, self.data, strides=(1,))
        return numbers[np.minimum(positions, count - 1)]

    def slices(self, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
        data = self.data
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def read_records(path: Path, batch_bytes: int | None = None) -> Generator[Batch, None, None]:
    """A cut-off tail is what a kill leaves, and is no error."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = 0
        while batch := _intact_frames(data, offset, batch_bytes or BATCH_BYTES):
            yield batch
            offset += int(batch.ends[-1]) + FOOTER_SIZE
        if not _is_tail(data, offset):
            raise UserError(
                f"{path} is damaged at byte {offset:,} of {len(data):,}. "
                "Copy it again from its source, or rerun that seed."
            )


def _intact_frames(data: mmap.mmap, first: int, batch_bytes: int) -> Batch | None:
    last, length_at = min(first + batch_bytes, len(data) - HEADER_SIZE), LENGTH.unpack_from
    offset, offsets, overhead = first, [first], HEADER_SIZE + FOOTER_SIZE
    while offset <= last:
        offset += length_at(data, offset)[0] + overhead
        offsets.append(offset)
    if offset > len(data):
        offsets.pop()
    if len(offsets) < 2:
        return None
    frames = np.array(offsets) - first
    batch = Batch(data[first : offsets[-1]], frames[:-1] + HEADER_SIZE, frames[1:] - FOOTER_SIZE)
    lengths, which = np.unique(batch.ends - batch.starts, return_inverse=True)
    is_intact = _checksums([*map(LENGTH.pack, lengths)])[which] == batch.at(batch.starts - 4, "<u4")
    is_intact &= _checksums(batch.slices(batch.starts, batch.ends)) == batch.at(batch.ends, "<u4")
    count = len(is_intact) if is_intact.all() else is_intact.argmin()
    return Batch(batch.data, batch.starts[:count], batch.ends[:count]) if count else None


def _is_tail(data: mmap.mmap, offset: int) -> bool:
    """Whether all that is left is the start of a frame, or the zeros that a power cut leaves."""
    if len(data) - offset < HEADER_SIZE:
        return True
    length, stated = struct.unpack_from("<QI", data, offset)
    is_cut_off = offset + HEADER_SIZE + length + FOOTER_SIZE > len(data)
    if is_cut_off and _checksums([LENGTH.pack(length)])[0] == stated:
        return True
    return not data[offset + HEADER_SIZE :].strip(b"\0")


def _checksums(chunks: list[bytes]) -> np.ndarray:
    """CRC-32C, masked as TFRecord stores it."""
    crcs = np.fromiter(map(crc32c, chunks), np.uint32, len(chunks))
    return (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)


Scalars = tuple[list[bytes], np.ndarray]  # tags, and [4, scalars]: event, step, value and time


def scalars_by_tag(batch: Batch) -> dict[str, np.ndarray]:
    """For each tag, [3, points]: the step, the value and the time."""
    (plain_tags, plain), others = _unpack(batch)
    other_tags, parsed = _parse(batch, others)
    numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
    ids = np.fromiter(map(numbers.__getitem__, plain_tags + other_tags), np.int64)
    scalars = np.hstack([plain, parsed])
    order = np.lexsort((scalars[0], ids))
    by_tag = np.split(scalars[1:, order], np.bincount(ids).cumsum()[:-1], axis=1)
    return {tag.decode(errors="replace"): by_tag[number] for tag, number in numbers.items()}


def _unpack(batch: Batch) -> tuple[Scalars, np.ndarray]:
    """The events that hold only plain scalars, and the numbers of those that do not."""
    is_plain = batch.at(batch.starts) == WALL_TIME
    times = batch.at(batch.starts + 1, "<f8")
    position = batch.starts + 9
    has_step = batch.at(position) == STEP  # a step of 0 is left out
    steps, position = _varints(batch, position + has_step, has_step)
    is_plain &= batch.at(position) == SUMMARY
    size, position = _varints(batch, position + 1, is_plain)
    is_plain &= position + size == batch.ends

    found = [np.empty((3, 0), np.int64)]
    left = np.flatnonzero(is_plain)
    while len(left):  # one turn for each value that an event holds
        start = position[left]
        opener, size, tag_opener, tag_size = batch.at(start + np.arange(4)[:, None]).astype(int)
        end = start + 2 + size
        is_plain[left] = (
            (opener == VALUE)
            & (tag_opener == TAG)
            & (size == tag_size + 7)
            & (size < 0x80)
            & (batch.at(end - 5) == SIMPLE_VALUE)
            & (end <= batch.ends[left])
        )
        found.append(np.array([left, start, end]))
        position[left] = end
        left = left[is_plain[left] & (end < batch.ends[left])]
    values = np.hstack(found)
    events, starts, ends = values[:, is_plain[values[0]]]
    with np.errstate(invalid="ignore"):  # a signalling NaN
        scalars = np.array([events, steps[events], batch.at(ends - 4, "<f4"), times[events]], float)
    return (batch.slices(starts + 4, ends - 5), scalars), np.flatnonzero(~is_plain)


def _varints(batch: Batch, position: np.ndarray, more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The varints that start where `more` is true, and the positions after them."""
    numbers = np.zeros(len(position), np.int64)
    for shift in range(0, 64, 7):
        if not more.any():
            break
        byte = batch.at(position).astype(np.int64)
        numbers |= ((byte & 0x7F) * more) << shift
        position, more = position + more, more & (byte > 0x7F)
    return numbers, position


def _parse(batch: Batch, events: np.ndarray) -> Scalars:
    tags, scalars, event = [], [], Event()
    payloads = batch.slices(batch.starts[events], batch.ends[events])
    for number, payload in zip(events.tolist(), payloads, strict=True):
        event.ParseFromString(payload)
        for item in event.summary.value:
            if (value := _number(item)) is not None:
                tags.append(item.tag.encode())
                scalars.append((number, event.step, value, event.wall_time))
    return tags, np.array(scalars, float).reshape(-1, 4).T


def _number(item: Summary.Value) -> float | None:
    kind, tensor = item.WhichOneof("value"), item.tensor
    if kind == "simple_value":
        return item.simple_value
    if kind != "tensor" or any(dim.size != 1 for dim in tensor.tensor_shape.dim):
        return None
    if tensor.float_val:  # as TensorFlow 2 and torch's `new_style` write scalars
        return tensor.float_val[0]
    if tensor.dtype == types_pb2.DT_BFLOAT16 and tensor.half_val:
        # A float's upper half. TensorFlow stores those 16 bits, and torch the whole float's.
        bits = tensor.half_val[0] & 0xFFFFFFFF
        return float(np.uint32(bits if bits > 0xFFFF else bits << 16).view(np.float32))
    if tensor.dtype != types_pb2.DT_STRING:
        with contextlib.suppress(ValueError, TypeError, OverflowError, KeyError):
            return float(make_ndarray(tensor).item())
    return None
