"""Reader for TensorBoard event files.

TensorBoard's own readers sample the points and stop silently at damage, so the files are parsed
here. A file is a series of TFRecord frames: a length, its checksum, an `Event` protobuf, and its
checksum. For speed, events that hold only plain scalars are decoded with NumPy, many at a time.
The protobuf library parses the rest.
"""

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
from harness.sources.formats.common import AmbiguousStepError, ParsedLog, Points
from harness.sources.options import ReadOptions

# The names that libraries give to an event's built-in step.
BUILT_IN_STEP_NAMES = ("step", "global_step", "time/total_timesteps")
# RLlib's built-in step counts iterations, so this series is used as the step where it exists.
RLLIB_STEP = "ray/tune/num_env_steps_sampled_lifetime"
HYPERPARAMETER_TABLE = b"|param|value|\n|-|-|\n"  # CleanRL logs this table before anything else.
SETTINGS_WITHIN_BYTES = 2**12
LENGTH_FIELD = struct.Struct("<Q")
HEADER_SIZE = 12  # The payload's length, and a checksum of that length.
FOOTER_SIZE = 4  # The payload's checksum.
BATCH_BYTES = 2**20
# The first byte of each protobuf field, which encodes the field's number and its wire type.
WALL_TIME, STEP, SUMMARY, VALUE, TAG, SIMPLE_VALUE = 0x09, 0x10, 0x2A, 0x0A, 0x0A, 0x15

# A tag for each scalar, and an array of shape [4, scalars]: event index, step, value and time.
Scalars = tuple[list[bytes], np.ndarray]


class RecordBatch(NamedTuple):
    """Consecutive records of an event file, with the offsets of their payloads in `data`."""

    data: bytes
    starts: np.ndarray
    ends: np.ndarray

    def numbers_at(self, offsets: np.ndarray, dtype: str = "u1") -> np.ndarray:
        """Return the number at each byte offset. Offsets past the end are clamped."""
        count = len(self.data) - np.dtype(dtype).itemsize + 1
        number_at_each_byte = np.ndarray(count, dtype, self.data, strides=(1,))
        return number_at_each_byte[np.minimum(offsets, count - 1)]

    def slices(self, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
        """Return the bytes between each pair of offsets."""
        data = self.data
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def read_events(paths: list[Path], options: ReadOptions) -> list[ParsedLog]:
    """Read every scalar in one run's event files."""
    return apply_step_key([_read_file(path) for path in paths], options)


def apply_step_key(logs: list[ParsedLog], options: ReadOptions) -> list[ParsedLog]:
    """Replace the built-in steps of these logs with the series that --step-key names, if any."""
    step_key = options.step_key or RLLIB_STEP
    step_series = [log.series[step_key] for log in logs if step_key in log.series]
    for log in logs:
        if step_series:
            own_series = [log.series[step_key]] if step_key in log.series else step_series
            _convert_steps(log, step_key, own_series)
        elif options.step_key and options.step_key not in BUILT_IN_STEP_NAMES:
            error = AmbiguousStepError(
                f"{log.path} has no {step_key!r} to use as the step. Leave out --step-key to use "
                f"the log's built-in step, or name one of {listing(sorted(log.series), 40)}."
            )
            log.series, log.problems = {}, dict.fromkeys(log.series, error)
    return logs


def _convert_steps(log: ParsedLog, step_key: str, step_series: list[Points]) -> None:
    """Map the built-in steps of every series in a log to the values of the step series."""
    built_in, wanted = np.hstack([(series.steps, series.values) for series in step_series])
    order = np.argsort(built_in, kind="stable")
    for key, points in log.series.items():
        steps = np.interp(points.steps, built_in[order], wanted[order])
        log.series[key] = points._replace(steps=steps, step_key=step_key)


def _read_file(path: Path) -> ParsedLog:
    """Read all the scalars in one event file."""
    chunks_by_tag, started = defaultdict(list), None
    for batch in _read_batches(path):
        try:
            if started is None:
                started = Event.FromString(batch.data[batch.starts[0] : batch.ends[0]]).wall_time
            for tag, chunk in _scalars_by_tag(batch).items():
                chunks_by_tag[tag].append(chunk)
        except DecodeError:
            raise UserError(
                f"{path} holds records that are not TensorBoard events. Move it out of the logs."
            ) from None
    log = ParsedLog(path, started=started)
    for tag, chunks in chunks_by_tag.items():
        steps, values, times = map(np.concatenate, zip(*chunks, strict=True))
        log.series[tag] = Points(steps, values, times)
    return log


def settings_in_events(path: Path) -> dict[str, str]:
    """Return the table of hyperparameters that CleanRL writes at the start of an event file."""
    with contextlib.closing(_read_batches(path, SETTINGS_WITHIN_BYTES)) as batches:
        batch = next(batches, None)
    for payload in batch.slices(batch.starts, batch.ends) if batch else ():
        if HYPERPARAMETER_TABLE in payload:
            texts = Event.FromString(payload).summary.value[0].tensor.string_val
            table = b"".join(texts).partition(HYPERPARAMETER_TABLE)[2].decode(errors="replace")
            return dict(re.findall(r"^\|([^|\n]+)\|(.*)\|$", table, re.M))
    return {}


# Frames


def _read_batches(path: Path, batch_bytes: int | None = None) -> Generator[RecordBatch, None, None]:
    """Yield a file's records in batches, and raise at damage.

    An incomplete last record is not damage, because a killed run leaves one.
    """
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        offset = 0
        while batch := _next_intact_batch(data, offset, batch_bytes or BATCH_BYTES):
            yield batch
            offset += int(batch.ends[-1]) + FOOTER_SIZE
        if not _is_truncated_tail(data, offset):
            raise UserError(
                f"{path} is damaged at byte {offset:,} of {len(data):,}. "
                "Copy it again from its source, or rerun that seed."
            )


def _next_intact_batch(data: mmap.mmap, start: int, batch_bytes: int) -> RecordBatch | None:
    """Return about `batch_bytes` of records from `start`, up to the first with a bad checksum."""
    last_start = min(start + batch_bytes, len(data) - HEADER_SIZE)
    length_at, overhead = LENGTH_FIELD.unpack_from, HEADER_SIZE + FOOTER_SIZE
    offset, offsets = start, [start]
    while offset <= last_start:
        offset += length_at(data, offset)[0] + overhead
        offsets.append(offset)
    if offset > len(data):
        offsets.pop()
    if len(offsets) < 2:
        return None
    boundaries = np.array(offsets) - start
    starts, ends = boundaries[:-1] + HEADER_SIZE, boundaries[1:] - FOOTER_SIZE
    batch = RecordBatch(data[start : offsets[-1]], starts, ends)
    # Few lengths are distinct, so each one's checksum is computed only once.
    lengths, length_indices = np.unique(ends - starts, return_inverse=True)
    length_checksums = _checksums([*map(LENGTH_FIELD.pack, lengths)])[length_indices]
    is_intact = length_checksums == batch.numbers_at(starts - 4, "<u4")
    is_intact &= _checksums(batch.slices(starts, ends)) == batch.numbers_at(ends, "<u4")
    count = len(is_intact) if is_intact.all() else is_intact.argmin()
    return RecordBatch(batch.data, starts[:count], ends[:count]) if count else None


def _is_truncated_tail(data: mmap.mmap, offset: int) -> bool:
    """Return whether the rest of a file is only an unfinished frame, or zeros from a power cut."""
    if len(data) - offset < HEADER_SIZE:
        return True
    length, length_checksum = struct.unpack_from("<QI", data, offset)
    is_cut_off = offset + HEADER_SIZE + length + FOOTER_SIZE > len(data)
    if is_cut_off and _checksums([LENGTH_FIELD.pack(length)])[0] == length_checksum:
        return True
    return not data[offset + HEADER_SIZE :].strip(b"\0")


def _checksums(chunks: list[bytes]) -> np.ndarray:
    """Return the CRC-32C of each chunk, masked as TFRecord stores it."""
    crcs = np.fromiter(map(crc32c, chunks), np.uint32, len(chunks))
    return (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)


# Events


def _scalars_by_tag(batch: RecordBatch) -> dict[str, np.ndarray]:
    """Return an array of shape [3, points] for each tag in a batch: steps, values and times."""
    (plain_tags, plain_scalars), other_events = _decode_plain_events(batch)
    other_tags, other_scalars = _decode_with_protobuf(batch, other_events)
    tag_ids: dict[bytes, int] = defaultdict(itertools.count().__next__)
    scalar_tag_ids = np.fromiter(map(tag_ids.__getitem__, plain_tags + other_tags), np.int64)
    scalars = np.hstack([plain_scalars, other_scalars])
    order = np.lexsort((scalars[0], scalar_tag_ids))  # By tag, and then by position in the file.
    groups = np.split(scalars[1:, order], np.bincount(scalar_tag_ids).cumsum()[:-1], axis=1)
    return {tag.decode(errors="replace"): groups[tag_id] for tag, tag_id in tag_ids.items()}


def _decode_plain_events(batch: RecordBatch) -> tuple[Scalars, np.ndarray]:
    """Decode the events that hold only plain scalars, and return the indices of the others too.

    A plain event is a wall time, an optional step, and a summary in which each value is a short
    tag followed by a `simple_value`.
    """
    is_plain = batch.numbers_at(batch.starts) == WALL_TIME
    times = batch.numbers_at(batch.starts + 1, "<f8")
    offsets = batch.starts + 9
    has_step = batch.numbers_at(offsets) == STEP  # Protobuf leaves out a step of 0.
    steps, offsets = _read_varints(batch, offsets + has_step, has_step)
    is_plain &= batch.numbers_at(offsets) == SUMMARY
    summary_sizes, offsets = _read_varints(batch, offsets + 1, is_plain)
    is_plain &= offsets + summary_sizes == batch.ends

    value_spans = [np.empty((3, 0), np.int64)]  # Rows: event index, start offset and end offset.
    pending = np.flatnonzero(is_plain)
    while len(pending):  # Each pass reads the next value of every event that has one left.
        start = offsets[pending]
        first_bytes = batch.numbers_at(start + np.arange(4)[:, None]).astype(int)
        value_field, value_size, tag_field, tag_size = first_bytes
        end = start + 2 + value_size
        is_plain[pending] = (
            (value_field == VALUE)
            & (tag_field == TAG)
            & (value_size == tag_size + 7)  # Two bytes before the tag, and five for the float.
            & (value_size < 0x80)  # The size fits in a varint of one byte.
            & (batch.numbers_at(end - 5) == SIMPLE_VALUE)
            & (end <= batch.ends[pending])
        )
        value_spans.append(np.array([pending, start, end]))
        offsets[pending] = end
        pending = pending[is_plain[pending] & (end < batch.ends[pending])]
    spans = np.hstack(value_spans)
    events, starts, ends = spans[:, is_plain[spans[0]]]
    values = batch.numbers_at(ends - 4, "<f4")
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
        scalars = np.array([events, steps[events], values, times[events]], float)
    return (batch.slices(starts + 4, ends - 5), scalars), np.flatnonzero(~is_plain)


def _read_varints(
    batch: RecordBatch, offsets: np.ndarray, is_present: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the varint at each offset, or 0 where none is present, and the offsets after them."""
    numbers = np.zeros(len(offsets), np.int64)
    has_more = is_present
    for shift in range(0, 64, 7):
        if not has_more.any():
            break
        byte = batch.numbers_at(offsets).astype(np.int64)
        numbers |= ((byte & 0x7F) * has_more) << shift
        offsets, has_more = offsets + has_more, has_more & (byte > 0x7F)
    return numbers, offsets


def _decode_with_protobuf(batch: RecordBatch, event_indices: np.ndarray) -> Scalars:
    """Decode these events one by one, and return the scalars among their values."""
    tags, scalars, event = [], [], Event()
    payloads = batch.slices(batch.starts[event_indices], batch.ends[event_indices])
    for index, payload in zip(event_indices.tolist(), payloads, strict=True):
        event.ParseFromString(payload)
        for item in event.summary.value:
            if (value := _scalar_value(item)) is not None:
                tags.append(item.tag.encode())
                scalars.append((index, event.step, value, event.wall_time))
    return tags, np.array(scalars, float).reshape(-1, 4).T


def _scalar_value(item: Summary.Value) -> float | None:
    """Return a summary value as a float, or None if it is text, an image or a larger tensor."""
    kind, tensor = item.WhichOneof("value"), item.tensor
    if kind == "simple_value":
        return item.simple_value
    if kind != "tensor" or any(dim.size != 1 for dim in tensor.tensor_shape.dim):
        return None
    if tensor.float_val:  # TensorFlow 2, and torch with `new_style`, write scalars this way.
        return tensor.float_val[0]
    if tensor.dtype == types_pb2.DT_BFLOAT16 and tensor.half_val:
        # A bfloat16 is the upper half of a float32. TensorFlow stores those 16 bits, and torch
        # stores all 32.
        bits = tensor.half_val[0] & 0xFFFFFFFF
        return float(np.uint32(bits if bits > 0xFFFF else bits << 16).view(np.float32))
    if tensor.dtype != types_pb2.DT_STRING:
        with contextlib.suppress(ValueError, TypeError, OverflowError, KeyError):
            return float(make_ndarray(tensor).item())
    return None
