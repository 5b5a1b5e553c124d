"""The run-ID.wandb file that W&B's client keeps, online or offline. The client has no reader.

It is a LevelDB log of protobuf records. Importing `wandb` for their classes takes seconds, and it
may not be installed, so the few fields that are read are declared here.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from harness.base.errors import UserError
from harness.sources.formats.columns import as_log
from harness.sources.formats.json_logs import DECODER, cells
from harness.sources.formats.known import Log, require_small
from harness.sources.formats.table import table_of
from harness.sources.options import ReadOptions

MAGIC = b":W&B\xe1\xbe\x00"  # the last byte is the version
BLOCK_BYTES = 2**15
CHUNK = struct.Struct("<IHB")  # a CRC-32 of the kind and the data, the data's length, and the kind
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4
SETTINGS_WITHIN_BYTES = 2**18
SCHEMA = """
name: "wandb_file.proto"
message_type { name: "Item"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "nested_key" number: 2 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "value_json" number: 16 type: TYPE_STRING } }
message_type { name: "Items"
  field { name: "items" number: 1 type_name: "Item" label: LABEL_REPEATED } }
message_type { name: "Run"
  field { name: "run_id" number: 1 type: TYPE_STRING }
  field { name: "entity" number: 2 type: TYPE_STRING }
  field { name: "project" number: 3 type: TYPE_STRING }
  field { name: "config" number: 4 type_name: "Items" } }
message_type { name: "Record"
  field { name: "history" number: 2 type_name: "Items" }
  field { name: "config" number: 5 type_name: "Items" }
  field { name: "run" number: 17 type_name: "Run" } }
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Record = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Record"))


def read_wandb(paths: list[Path], options: ReadOptions) -> Iterator[Log]:
    for path in paths:
        require_small(path)
        histories = (record.history for record in _records(path, path.read_bytes()))
        rows = [cells(_values(history)) for history in histories if history.items]
        # Unless the script passes `step=`, `_step` only counts its calls to `log`.
        counts_calls = (np.diff([row.get("_step", 0) for row in rows]) == 1).all()
        carried = options.step_key if counts_calls else "_step"
        table = table_of(path, dict(enumerate(rows, 1)), carried)
        if counts_calls and options.step_key != "_step":
            table.frame = table.frame.drop(columns="_step", errors="ignore")
        log = as_log(table, options)
        log.series = {key: points for key, points in log.series.items() if key[:1] != "_"}
        log.problems = {key: error for key, error in log.problems.items() if key[:1] != "_"}
        yield log


def settings_in_wandb(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for record in _first_records(path):
        found |= _values(record.run.config) | _values(record.config)
    return {key: value for key, value in found.items() if not key.startswith("_")}


def wandb_address(path: Path) -> str | None:
    """[ENTITY/]PROJECT/ID, as the client's API takes it."""
    run = next((record.run for record in _first_records(path) if record.run.run_id), None)
    return "/".join(filter(None, [run.entity, run.project, run.run_id])) if run else None


def _first_records(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        return _records(path, file.read(SETTINGS_WITHIN_BYTES))


def _values(group: Any) -> dict[str, Any]:
    values = {}
    for item in group.items:
        if item.value_json:
            values[item.key or ".".join(item.nested_key)] = DECODER.raw_decode(item.value_json)[0]
    return values


def _records(path: Path, data: bytes) -> Iterator[Any]:
    """A cut-off tail is what a kill leaves, and is no error."""
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise UserError(
            f"{path} is not in the version of W&B's format that curvediff reads. Upload it with "
            "`wandb sync`, and compare its wandb:// address."
        )
    offset, pieces = len(MAGIC), []
    while offset + CHUNK.size <= len(data):
        if (left := BLOCK_BYTES - offset % BLOCK_BYTES) < CHUNK.size:
            offset += left
            continue
        checksum, length, kind = CHUNK.unpack_from(data, offset)
        end = offset + CHUNK.size + length
        if zlib.crc32(data[offset + CHUNK.size - 1 : end]) != checksum:
            is_cut_off = end > len(data) and CHUNK.size + length <= left
            if is_cut_off or not data[offset:].strip(b"\0"):
                return
            raise UserError(
                f"{path} is damaged at byte {offset:,}. Copy it again, or rerun that seed."
            )
        pieces.append(data[offset + CHUNK.size : end])
        if kind in (WHOLE, LAST):
            yield Record.FromString(b"".join(pieces))
            pieces = []
        offset = end
