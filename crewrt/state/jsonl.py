"""Runs as readable files in a folder: one file a run, one JSON object a line."""

import asyncio
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_core import from_json, to_json

from crewrt.errors import CheckpointError
from crewrt.runtime.journal import Header, Record
from crewrt.state.local import LocalClaim, LocalStore, Refused, Standing, Write, make_private_folder
from crewrt.state.store import FORMAT_VERSION, RunInfo, Store, check_format
from crewrt.threads import in_thread

_STATUS_LINE = b'{"op":"status"'


class JsonProvider:
    """A location is a folder."""

    def locate(self, location: str | None) -> str:
        return str(Path(location or ".checkpoints").expanduser().resolve())

    def store(self, location: str) -> Store:
        return JsonStore.at(location)

    def __repr__(self) -> str:
        return "JsonProvider()"


class JsonStore(LocalStore):
    def __init__(self, path: Path) -> None:
        super().__init__(path, path / ".locks")
        self._marks: WeakKeyDictionary[LocalClaim, tuple[int, bytes, int]] = WeakKeyDictionary()
        """For each claim: where its own status line is, that line, and where the file should end."""

    async def _open(self) -> None:
        await in_thread(make_private_folder, self.path)
        self._thread = ThreadPoolExecutor(1, "crewrt checkpoints")

    async def _close(self) -> None:
        thread = self._thread
        await asyncio.wrap_future(thread.submit(int))  # lets a write whose waiter was cancelled land first
        thread.shutdown()

    def _file(self, run_id: str) -> Path:
        # The digest keeps apart ids that differ only in case or in characters that file names can't hold.
        return self.path / f"{_readable(run_id)}.{sha256(run_id.encode()).hexdigest()[:12]}.jsonl"

    async def _write(self, batch: list[Write]) -> Sequence[Exception | None]:
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(self._write_all, batch)))

    def _write_all(self, batch: list[Write]) -> list[Exception | None]:
        errors: list[Exception | None] = []
        with self._lock("write"):
            for write in batch:
                try:
                    self._create(write) if write.action == "create" else self._append(write)
                    errors.append(None)
                except (OSError, Refused, CheckpointError) as error:
                    errors.append(error)
        return errors

    def _create(self, write: Write) -> None:
        file = self._file(write.claim.run_id)
        if file.exists():
            raise Refused
        first = to_json({"format": FORMAT_VERSION, "created_at": time.time(), **(write.header or {})}) + b"\n"
        data, mark = first + _lines(write.records), _status_line(write)
        draft = self.locks / "draft"
        try:
            with open(draft, "wb", opener=_private) as stream:
                stream.write(data + mark)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(self.path)
        self._marks[write.claim] = len(data), mark, len(data) + len(mark)

    def _append(self, write: Write) -> None:
        file, claim = self._file(write.claim.run_id), write.claim
        if not file.exists():
            raise Refused
        with open(file, "r+b", buffering=0) as stream:
            status = _status_line(write) if write.status else b""
            if write.action == "claim":
                whole = _whole_lines(stream.readall())
                if _standing(whole, file).epoch != claim.epoch - 1:
                    raise Refused
                place, mark, end = len(whole), status, len(whole)
                stream.truncate(end)  # drops a torn last line
            else:
                # Any later claim has added a line, so the file would end elsewhere.
                place, mark, end = self._marks.get(claim, (0, b"", -1))
                stream.seek(place)
                if stream.read(len(mark)) != mark or stream.seek(0, os.SEEK_END) != end:
                    raise Refused
            data = _lines(write.records) + status
            stream.seek(end)
            try:
                written = 0
                while written < len(data):
                    written += stream.write(data[written:])
                os.fsync(stream.fileno())
            except OSError:
                stream.truncate(end)
                raise
        self._marks[claim] = place, mark, end + len(data)

    async def _standings(self, run_id: str, *, exact: bool) -> list[Standing]:
        standings = await in_thread(self._read_standings, run_id, exact)
        return [standing for standing in standings if standing.info.run_id.startswith(run_id)]

    def _read_standings(self, run_id: str, exact: bool) -> list[Standing]:
        standings = []
        for file in [self._file(run_id)] if exact else self.path.glob(f"{_readable(run_id)}*.{'[0-9a-f]' * 12}.jsonl"):
            with suppress(FileNotFoundError):
                standings.append(_standing(_whole_lines(file.read_bytes()), file))
        return standings

    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]:
        return await in_thread(_read_contents, self._file(run_id))

    async def _erase(self, claim: LocalClaim) -> None:
        def erase() -> None:
            with self._lock("write"):
                self._append(Write("append", claim, (), None))  # refused if someone has taken it over since
                self._file(claim.run_id).unlink()

        with suppress(Refused):
            await in_thread(erase)


def _readable(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", run_id)[:64]


def _read_contents(file: Path) -> tuple[Header, list[Record]]:
    first, *lines = _whole_lines(file.read_bytes()).splitlines()
    header = {key: value for key, value in _parse(first, file, 1).items() if key not in ("format", "created_at")}
    records = (_parse(line, file, number) for number, line in enumerate(lines, 2) if line.strip())
    return header, [record for record in records if record.get("op") != "status"]


def _standing(whole: bytes, file: Path) -> Standing:
    first = _parse(whole.partition(b"\n")[0], file, 1)
    check_format(first.get("format"), file)
    start = whole.rfind(b"\n" + _STATUS_LINE) + 1
    if start:
        last = _parse(whole[start:].partition(b"\n")[0], file, whole.count(b"\n", 0, start) + 1)
    else:
        last = {"status": "interrupted", "at": first["created_at"], "epoch": 0, "holder": ""}
    return Standing(RunInfo(**first, status=last["status"], updated_at=last["at"]), last["epoch"], last["holder"])


def _parse(line: bytes, file: Path, number: int) -> Any:
    try:
        value = from_json(line)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise CheckpointError(
            f"Line {number} of {file} is damaged, so this run can't be read. Restore the file or move it away; "
            "each other run has a file of its own."
        )
    return value


def _whole_lines(data: bytes) -> bytes:
    """A last line with no end was torn by a crash, and was never reported as saved."""
    return data[: data.rfind(b"\n") + 1]


def _lines(records: Sequence[bytes]) -> bytes:
    return b"".join(record + b"\n" for record in records)


def _status_line(write: Write) -> bytes:
    claim = write.claim
    line = {"op": "status", "status": write.status, "epoch": claim.epoch, "holder": claim.holder, "at": time.time()}
    return to_json(line) + b"\n"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
