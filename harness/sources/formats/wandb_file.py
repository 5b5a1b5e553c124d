"""Reader for the `run-ID.wandb` file that W&B's client writes, for which it offers no reader.

The file is a LevelDB log of protobuf records. Importing `wandb` for the record classes takes
seconds, and it may not be installed, so the few fields that are needed are declared here.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from harness.base.errors import UserError
from harness.sources.formats.columns import table_to_log
from harness.sources.formats.common import ParsedLog, require_size_limit
from harness.sources.formats.json_logs import DECODER, flatten_record
from harness.sources.formats.table import table_from_records
from harness.sources.options import ReadOptions

MAGIC = b":W&B\xe1\xbe\x00"  # The last byte is the format's version.
BLOCK_BYTES = 2**15  # A record is split into chunks so that no chunk crosses a block's end.
CHUNK_HEADER = struct.Struct("<IHB")  # A CRC-32 of the type and data, the data's length, the type.
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4  # Chunk types: which part of its record a chunk is.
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


def read_wandb(paths: list[Path], options: ReadOptions) -> Iterator[ParsedLog]:
    """Read the history in each file, without W&B's own keys, which start with an underscore."""
    for path in paths:
        require_size_limit(path)
        histories = (record.history for record in _parse_records(path, path.read_bytes()))
        rows = [flatten_record(_decode_items(history)) for history in histories if history.items]
        # Unless the script passes `step=`, `_step` only counts its calls to `log`.
        counts_calls = (np.diff([row.get("_step", 0) for row in rows]) == 1).all()
        step_key = options.step_key if counts_calls else "_step"
        table = table_from_records(path, dict(enumerate(rows, 1)), step_key)
        if counts_calls and options.step_key != "_step":
            table.frame = table.frame.drop(columns="_step", errors="ignore")
        log = table_to_log(table, options)
        log.series = {key: points for key, points in log.series.items() if key[:1] != "_"}
        log.problems = {key: error for key, error in log.problems.items() if key[:1] != "_"}
        yield log


def settings_in_wandb(path: Path) -> dict[str, Any]:
    """Return the config that a run recorded near the start of its file."""
    config: dict[str, Any] = {}
    for record in _first_records(path):
        config |= _decode_items(record.run.config) | _decode_items(record.config)
    return {key: value for key, value in config.items() if not key.startswith("_")}


def wandb_address(path: Path) -> str | None:
    """Return the run's path for W&B's API, `[ENTITY/]PROJECT/ID`, or None if it is not recorded."""
    run = next((record.run for record in _first_records(path) if record.run.run_id), None)
    return "/".join(filter(None, [run.entity, run.project, run.run_id])) if run else None


def _first_records(path: Path) -> Iterator[Any]:
    """Return the records at the start of a file, which describe the run."""
    with path.open("rb") as file:
        return _parse_records(path, file.read(SETTINGS_WITHIN_BYTES))


def _decode_items(message: Any) -> dict[str, Any]:
    """Return the keys and JSON-decoded values of a history or config message."""
    values = {}
    for item in message.items:
        if item.value_json:
            values[item.key or ".".join(item.nested_key)] = DECODER.raw_decode(item.value_json)[0]
    return values


def _parse_records(path: Path, data: bytes) -> Iterator[Any]:
    """Yield the records in a file's bytes, and raise at damage.

    An incomplete last record is not damage, because a killed run leaves one.
    """
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise UserError(
            f"{path} uses a version of W&B's file format that curvediff cannot read. Upload it "
            "with `wandb sync`, and compare its wandb:// address instead."
        )
    offset, chunks = len(MAGIC), []
    while offset + CHUNK_HEADER.size <= len(data):
        left_in_block = BLOCK_BYTES - offset % BLOCK_BYTES
        if left_in_block < CHUNK_HEADER.size:  # The rest of the block is padding.
            offset += left_in_block
            continue
        checksum, length, chunk_type = CHUNK_HEADER.unpack_from(data, offset)
        start = offset + CHUNK_HEADER.size
        end = start + length
        if zlib.crc32(data[start - 1 : end]) != checksum:
            is_cut_off = end > len(data) and CHUNK_HEADER.size + length <= left_in_block
            if is_cut_off or not data[offset:].strip(b"\0"):
                return
            raise UserError(
                f"{path} is damaged at byte {offset:,}. Copy it again, or rerun that seed."
            )
        chunks.append(data[start:end])
        if chunk_type in (WHOLE, LAST):
            yield Record.FromString(b"".join(chunks))
            chunks = []
        offset = end
