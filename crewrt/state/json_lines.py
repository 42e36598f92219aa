"""The lines of a JSON store's files, and what counts as damage to one."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from crewrt.errors import CheckpointError
from crewrt.runtime.journal import Header, Record
from crewrt.state.claims import Standing, Write
from crewrt.state.store import RunInfo, check_format

_STATUS_LINE = b'{"op":"status"'
_RECORDS: dict[str, dict[str, Any]] = {
    **{op: {"path": str} for op in ("start", "done", "pause", "ask", "forget", "fork")},
    "status": {"status": str, "epoch": int, "holder": str, "at": int | float},
}
"""For each `op`, the fields that its line must have. So too for a run's first line, and for a document."""
_HEADER = {"run_id": str, "kind": str, "name": str, "created_at": int | float}
_DOCUMENT = {"version": int, "data": object, "log_sizes": dict}


def read_contents(file: Path) -> tuple[Header, list[Record]]:
    first, *lines = whole_lines(file.read_bytes()).split(b"\n")
    header = _parse_versioned(first, file, _HEADER)
    del header["format"], header["created_at"]
    records = (_parse_record(line, file, number) for number, line in enumerate(lines, 2) if line.strip())
    return header, [record for record in records if record["op"] != "status"]


def read_document(file: Path) -> Any:
    return _parse_versioned(file.read_bytes(), file, _DOCUMENT)


def standing_in(whole: bytes, file: Path) -> Standing:
    first = _parse_versioned(whole.partition(b"\n")[0], file, _HEADER)
    start = whole.rfind(b"\n" + _STATUS_LINE) + 1
    number = whole.count(b"\n", 0, start) + 1
    if start:
        last = _parse_record(whole[start:].partition(b"\n")[0], file, number)
    else:
        last = {"status": "interrupted", "at": first["created_at"], "epoch": 0, "holder": ""}
    try:
        info = RunInfo.model_validate({**first, "status": last["status"], "updated_at": last["at"]})
    except ValidationError as error:
        raise _damaged(file, number if error.errors()[0]["loc"][0] in ("status", "updated_at") else 1) from None
    return Standing(info, last["epoch"], last["holder"])


def _parse_versioned(line: bytes, file: Path, fields: Mapping[str, Any]) -> Any:
    value = _checked(parse_line(line, file, 1), {"format": int}, file, 1)
    check_format(value["format"], file)
    return _checked(value, fields, file, 1)


def _parse_record(line: bytes, file: Path, number: int) -> Any:
    record = parse_line(line, file, number)
    if not (fields := _RECORDS.get(str(record.get("op")))):
        raise _damaged(file, number)
    return _checked(record, fields, file, number)


def parse_line(line: bytes, file: Path, number: int) -> Any:
    try:
        value = from_json(line)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise _damaged(file, number)
    return value


def _checked(value: dict[str, Any], fields: Mapping[str, Any], file: Path, number: int) -> Any:
    for name, kind in fields.items():
        if name not in value or not isinstance(value[name], kind):
            raise _damaged(file, number)
    return value


def _damaged(file: Path, number: int) -> CheckpointError:
    return CheckpointError(
        f"Line {number} of {file} is damaged, so this run can't be read. Restore the file or move it away; "
        "each other run has a file of its own."
    )


def whole_lines(data: bytes) -> bytes:
    """A last line with no end was torn by a crash, and was never reported as saved."""
    return data[: data.rfind(b"\n") + 1]


def as_lines(records: Sequence[bytes]) -> bytes:
    return b"".join(record + b"\n" for record in records)


def status_line(write: Write) -> bytes:
    claim = write.claim
    line = {"op": "status", "status": write.status, "epoch": claim.epoch, "holder": claim.holder, "at": time.time()}
    return to_json(line) + b"\n"
