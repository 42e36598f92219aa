"""Runs in one SQLite file."""

import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import aiosqlite
from pydantic_core import from_json

from crewrt.errors import CheckpointError
from crewrt.runtime.journal import Header, Record
from crewrt.runtime.values import encode
from crewrt.state.claims import Refused, Standing, StoreClaim, Write
from crewrt.state.local import BUSY_SECONDS, LocalStore, make_private_folder
from crewrt.state.store import FORMAT_VERSION, DocumentWrite, RunInfo, Store, check_format
from crewrt.threads import in_thread

APPLICATION_ID = 0x43524557
ROWS_A_STATEMENT = 500

_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    holder TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL
);
CREATE TABLE headers (run INTEGER PRIMARY KEY, header TEXT NOT NULL, request TEXT NOT NULL);
CREATE TABLE commits (run INTEGER NOT NULL, records TEXT NOT NULL);
CREATE INDEX commits_by_run ON commits (run);
CREATE TABLE documents (key TEXT PRIMARY KEY, version INTEGER NOT NULL, data TEXT NOT NULL);
CREATE TABLE logs (key TEXT NOT NULL, topic TEXT NOT NULL, entries TEXT NOT NULL);
CREATE INDEX logs_by_topic ON logs (key, topic);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

# A trip to the connection's thread costs more than the SQL. With this view, a whole batch of writes and their
# checks is one INSERT: one trip and one transaction. It is TEMP, so it is no part of the stored format.
_PREPARE = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
CREATE TEMP VIEW writes (action, run_id, epoch, holder, status, at, records, header, request) AS
    SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TEMP TRIGGER apply_write INSTEAD OF INSERT ON writes BEGIN
    INSERT OR IGNORE INTO runs (run_id, status, epoch, holder, created_at, updated_at)
        SELECT NEW.run_id, NEW.status, 1, NEW.holder, NEW.at, NEW.at WHERE NEW.action = 'create';
    UPDATE runs SET epoch = NEW.epoch, holder = NEW.holder
        WHERE NEW.action = 'claim' AND run_id = NEW.run_id AND epoch = NEW.epoch - 1;
    SELECT RAISE(ABORT, 'refused') WHERE NOT EXISTS (
        SELECT 1 FROM runs WHERE run_id = NEW.run_id AND epoch = NEW.epoch AND holder = NEW.holder);
    UPDATE runs SET status = NEW.status, updated_at = NEW.at WHERE NEW.status IS NOT NULL AND run_id = NEW.run_id;
    INSERT INTO headers SELECT key, NEW.header, NEW.request FROM runs
        WHERE NEW.header IS NOT NULL AND run_id = NEW.run_id;
    INSERT INTO commits SELECT key, NEW.records FROM runs WHERE NEW.records IS NOT NULL AND run_id = NEW.run_id;
END;
CREATE TEMP VIEW document_writes (key, version, data, topic, entries, dropped) AS
    SELECT NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TEMP TRIGGER apply_document_write INSTEAD OF INSERT ON document_writes BEGIN
    SELECT RAISE(ABORT, 'refused')
        WHERE NEW.version != coalesce((SELECT version FROM documents WHERE key = NEW.key), 0);
    INSERT OR REPLACE INTO documents VALUES (NEW.key, NEW.version + 1, NEW.data);
    DELETE FROM logs WHERE key = NEW.key AND topic IN (SELECT value FROM json_each(NEW.dropped));
    INSERT INTO logs SELECT NEW.key, NEW.topic, NEW.entries WHERE NEW.entries != '[]';
END;
CREATE TEMP TRIGGER erase_run AFTER DELETE ON runs BEGIN
    DELETE FROM headers WHERE run = OLD.key;
    DELETE FROM commits WHERE run = OLD.key;
END;
"""

_STANDINGS = """
SELECT run_id, json_extract(header, '$.kind'), json_extract(header, '$.name'), status, created_at, updated_at,
    json_extract(header, '$.parent_id'), epoch, holder
FROM (SELECT * FROM runs WHERE run_id BETWEEN ? AND ? ORDER BY created_at DESC LIMIT ?) JOIN headers ON run = key
"""


class SqliteProvider:
    """The default. A location is a file, or a folder to keep `runs.db` in."""

    def locate(self, location: str | None) -> str:
        path = Path(location or ".checkpoints").expanduser().resolve()
        return str(path / "runs.db" if path.is_dir() or not (path.suffix or path.exists()) else path)

    def store(self, location: str) -> Store:
        return SqliteStore.at(location)

    def __repr__(self) -> str:
        return "SqliteProvider()"


class SqliteStore(LocalStore):
    failures = (OSError, sqlite3.Error)

    def __init__(self, path: Path) -> None:
        super().__init__(path, path.with_name(path.name + "-locks"))

    async def _open(self) -> None:
        # A thread inherits being a daemon. Made in one of ours, the connection's thread can't hang the exit.
        self._db = await in_thread(aiosqlite.Connection, self._connect, 64)
        await in_thread(self._set_up)
        await self._db

    def _set_up(self) -> None:
        make_private_folder(self.path.parent)
        # Processes take turns: SQLite does not wait its turn for the switch to WAL.
        with self._lock("setup"):
            # Never open and close an existing file here, which would drop SQLite's locks on it in this process.
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            db = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            try:
                self._check_or_create(db)
                db.executescript(_PREPARE)
            except BaseException:
                db.close()
                raise
            self._ready = db

    def _connect(self) -> sqlite3.Connection:
        return self._ready

    def _check_or_create(self, db: sqlite3.Connection) -> None:
        queries = ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
        application, version, tables = (db.execute(query).fetchone()[0] for query in queries)
        if application == APPLICATION_ID:
            check_format(version, self.path)
        elif application or version or tables:
            raise CheckpointError(f"{self.path} is another program's database. Give checkpoints a file of their own.")
        else:
            self.path.chmod(0o600)
            db.executescript(_CREATE)

    def _explain(self, error: BaseException) -> CheckpointError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return CheckpointError(f"{self.path} is not a checkpoint store. Name another file or a folder.")
        return super()._explain(error)

    async def _close(self) -> None:
        await self._db.close()

    async def _write(self, batch: list[Write]) -> Sequence[Exception | None]:
        if len(batch) <= ROWS_A_STATEMENT:
            now = time.time()
            statement = "INSERT INTO writes VALUES " + ",".join(["(?,?,?,?,?,?,?,?,?)"] * len(batch))
            try:
                await self._db.execute_fetchall(statement, [value for write in batch for value in _row(write, now)])
                return [None] * len(batch)
            except sqlite3.Error as error:
                is_refusal = isinstance(error, sqlite3.IntegrityError)
                if len(batch) == 1 or error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    return [Refused() if is_refusal else error] * len(batch)
        half = len(batch) // 2  # the batch is too large, or one write's fault must not fail the others
        return [*await self._write(batch[:half]), *await self._write(batch[half:])]

    async def _standings(self, run_id: str, *, exact: bool, limit: int | None) -> list[Standing]:
        last = run_id if exact else run_id + chr(0x10FFFF)
        rows = await self._db.execute_fetchall(_STANDINGS, (run_id, last, limit or -1))
        return [
            Standing(RunInfo(**dict(zip(RunInfo.model_fields, row, strict=False))), row[-2], row[-1]) for row in rows
        ]

    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]:
        query = """
            SELECT 0, '[' || header || ',' || request || ']' FROM headers JOIN runs ON run = key WHERE run_id = ?
            UNION ALL SELECT commits.rowid, records FROM commits JOIN runs ON run = key WHERE run_id = ? ORDER BY 1
        """
        try:
            (header, request), *commits = (
                from_json(row[1]) for row in await self._db.execute_fetchall(query, (run_id, run_id))
            )
        except ValueError as error:
            raise CheckpointError(f"Run {run_id!r} in {self.path} is damaged or was just deleted: {error}") from None
        return {**header, "request": request}, [record for records in commits for record in records]

    async def read_document(self, key: str) -> tuple[int, Any]:
        rows = await self._select("SELECT version, data FROM documents WHERE key = ?", key)
        return next(((version, from_json(data)) for version, data in rows), (0, None))

    async def write_document(self, write: DocumentWrite) -> bool:
        data, entries, dropped = (
            encode(part, "The session").decode() for part in (write.data, write.entries, write.dropped_topics)
        )
        values = write.key, write.version, data, write.topic, entries, dropped
        async with self._using():
            try:
                await self._db.execute_fetchall("INSERT INTO document_writes VALUES (?,?,?,?,?,?)", values)
            except sqlite3.IntegrityError:
                return False
        return True

    async def read_log(self, key: str, topic: str) -> list[Any]:
        rows = await self._select("SELECT entries FROM logs WHERE key = ? AND topic = ? ORDER BY rowid", key, topic)
        return [entry for (entries,) in rows for entry in from_json(entries)]

    async def _select(self, query: str, *values: str) -> Iterable[Any]:
        if not await self._exists():
            return ()
        async with self._using():
            return await self._db.execute_fetchall(query, values)

    async def _erase(self, claim: StoreClaim) -> None:
        await self._db.execute_fetchall(
            "DELETE FROM runs WHERE run_id = ? AND holder = ?", (claim.run_id, claim.holder)
        )


def _row(write: Write, now: float) -> tuple[Any, ...]:
    claim = write.claim
    return write.action, claim.run_id, claim.epoch, claim.holder, write.status, now, *write.as_text()
