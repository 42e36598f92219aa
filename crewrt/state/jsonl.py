"""Runs as readable files in a folder: one file a run, one JSON object a line."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from crewrt.errors import CheckpointError
from crewrt.runtime.journal import Header, Record
from crewrt.runtime.values import encode
from crewrt.state.claims import Refused, Standing, StoreClaim, Write
from crewrt.state.json_lines import (
    as_lines,
    parse_line,
    read_contents,
    read_document,
    standing_in,
    status_line,
    whole_lines,
)
from crewrt.state.local import LocalStore, make_private_folder
from crewrt.state.store import FORMAT_VERSION, DocumentWrite, Store
from crewrt.threads import in_thread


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
        self._marks: WeakKeyDictionary[StoreClaim, tuple[int, bytes, int]] = WeakKeyDictionary()
        """For each claim: where its own status line is, that line, and where the file should end."""

    async def _open(self) -> None:
        await in_thread(make_private_folder, self.path)
        self._thread = ThreadPoolExecutor(1, "crewrt checkpoints")

    async def _close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)  # lets a write whose waiter was cancelled land first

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
        data, mark = first + as_lines(write.records), status_line(write)
        self._replace(file, data + mark)
        self._marks[write.claim] = len(data), mark, len(data) + len(mark)

    def _replace(self, file: Path, data: bytes) -> None:
        draft = self.locks / "draft"
        try:
            with open(draft, "wb", opener=_private) as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        _sync_folder(file.parent)

    def _append(self, write: Write) -> None:
        file, claim = self._file(write.claim.run_id), write.claim
        if not file.exists():
            raise Refused
        with open(file, "r+b", buffering=0) as stream:
            status = status_line(write) if write.status else b""
            if write.action == "claim":
                whole = whole_lines(stream.readall())
                if standing_in(whole, file).epoch != claim.epoch - 1:
                    raise Refused
                place, mark, end = len(whole), status, len(whole)
                stream.truncate(end)  # drops a torn last line
            else:
                # Any later claim has added a line, so the file would end elsewhere.
                place, mark, end = self._marks.get(claim, (0, b"", -1))
                stream.seek(place)
                if stream.read(len(mark)) != mark or stream.seek(0, os.SEEK_END) != end:
                    raise Refused
            data = as_lines(write.records) + status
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

    async def _standings(self, run_id: str, *, exact: bool, limit: int | None) -> list[Standing]:
        standings = await in_thread(self._read_standings, run_id, exact)
        return [standing for standing in standings if standing.info.run_id.startswith(run_id)]

    def _read_standings(self, run_id: str, exact: bool) -> list[Standing]:
        standings = []
        for file in [self._file(run_id)] if exact else self.path.glob(f"{_readable(run_id)}*.{'[0-9a-f]' * 12}.jsonl"):
            with suppress(FileNotFoundError):
                standings.append(standing_in(whole_lines(file.read_bytes()), file))
        return standings

    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]:
        return await in_thread(read_contents, self._file(run_id))

    async def read_document(self, key: str) -> tuple[int, Any]:
        document = await self._on_disk(self._document, key)
        return document["version"], document["data"]

    async def write_document(self, write: DocumentWrite) -> bool:
        return await self._on_disk(self._write_document, write)

    async def read_log(self, key: str, topic: str) -> list[Any]:
        def read() -> list[Any]:
            size, file = self._document(key)["log_sizes"].get(topic), self._document_file(key, topic)
            lines = file.read_bytes()[:size].splitlines() if size else []
            return [parse_line(line, file, number) for number, line in enumerate(lines, 1)]

        return await self._on_disk(read)

    async def _on_disk[T](self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await in_thread(work, *arguments)
        except OSError as error:
            raise self._explain(error) from error

    def _document_file(self, key: str, topic: str | None = None) -> Path:
        name = self._file(key).stem
        return self.path / "sessions" / (f"{name}.json" if topic is None else f"{name}.{_readable(topic)}.jsonl")

    def _document(self, key: str) -> Any:
        if not (file := self._document_file(key)).exists():
            return {"version": 0, "data": None, "log_sizes": {}}
        return read_document(file)

    def _write_document(self, write: DocumentWrite) -> bool:
        make_private_folder(self.path / "sessions")
        with self._lock("write"):
            old = self._document(write.key)
            if old["version"] != write.version:
                return False
            # The document says how much of each log counts, so a crash between the two writes leaves no trace.
            sizes = {topic: size for topic, size in old["log_sizes"].items() if topic not in write.dropped_topics}
            if write.entries:
                with open(self._document_file(write.key, write.topic), "ab", opener=_private) as log:
                    size = log.truncate(sizes.get(write.topic, 0))
                    sizes[write.topic] = size + log.write(as_lines([encode(each, "A turn") for each in write.entries]))
                    log.flush()
                    os.fsync(log.fileno())
            new = {"format": FORMAT_VERSION, "key": write.key, "version": write.version + 1, "log_sizes": sizes}
            self._replace(self._document_file(write.key), encode({**new, "data": write.data}, "The session"))
            for topic in write.dropped_topics:
                self._document_file(write.key, topic).unlink(missing_ok=True)
        return True

    async def _erase(self, claim: StoreClaim) -> None:
        def erase() -> None:
            with self._lock("write"):
                self._append(Write("append", claim, (), None))  # refused if someone has taken it over since
                self._file(claim.run_id).unlink()

        with suppress(Refused):
            await in_thread(erase)


def _readable(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", run_id)[:64]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
