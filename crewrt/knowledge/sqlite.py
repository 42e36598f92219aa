"""One SQLite connection, shared by threads and loops: its file, its format and its transactions."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crewrt.errors import ConfigurationError, CrewrtError
from crewrt.knowledge.sqlite_tables import SqliteTables
from crewrt.knowledge.store import Tables

FORMAT = 1
_APPLICATION = 0x63727472
_PATIENCE = 120.0

# Ids are never used twice, so what a process has cached can't come to mean something else.
_SCHEMA = """
CREATE TABLE scopes (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, removals INTEGER DEFAULT 0);
CREATE TABLE documents (scope INTEGER, key TEXT, digest TEXT NOT NULL, PRIMARY KEY (scope, key)) WITHOUT ROWID;
CREATE TABLE entries (id INTEGER PRIMARY KEY AUTOINCREMENT, scope INTEGER, key TEXT, text TEXT, data TEXT);
CREATE INDEX entries_by_scope ON entries (scope);
CREATE INDEX entries_by_key ON entries (scope, key);
CREATE VIRTUAL TABLE terms USING fts5(words, tokenize='porter ascii');
CREATE TABLE embedders (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, probe BLOB);
CREATE TABLE vectors (entry INTEGER, embedder INTEGER, scope INTEGER, vector BLOB, UNIQUE (entry, embedder));
CREATE INDEX vectors_in_order ON vectors (embedder, scope, entry)
"""


class SqliteStorage:
    """It opens on first use, and closes when it is dropped."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._pid = 0

    def transact[T](self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        with self.lock:
            try:
                with _transaction(self._connected(), write) as db:
                    result = work(tables := SqliteTables(db))
                if tables.needs_scrub and self.path:
                    _scrub(db)
                return result
            except sqlite3.Error as error:
                raise CrewrtError(
                    f"The search index {self.path or 'in memory'} can't be used: {error}. Check that path= names a "
                    "writable file of its own, and that this Python's SQLite has FTS5."
                ) from error

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None or (self.path and self._pid != os.getpid()):  # a fork must not share the file
            if self.path:
                _create_private(self.path)
            db = sqlite3.connect(
                self.path or ":memory:", timeout=_PATIENCE, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(db)
            except BaseException:
                db.close()
                raise
            weakref.finalize(self, db.close).atexit = False  # writes that are queued at exit still need it
            self._connection, self._pid = db, os.getpid()
        return self._connection

    def _prepare(self, db: sqlite3.Connection) -> None:
        with _transaction(db, write=False):
            is_ready = self._has_schema(db)
        if self.path:
            _use_wal(db)
            db.execute("PRAGMA secure_delete = ON")
            db.execute("PRAGMA cache_size = -32000")
        if is_ready:
            return
        with _transaction(db, write=True):
            if not self._has_schema(db):
                for statement in _SCHEMA.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION}")
                db.execute(f"PRAGMA user_version = {FORMAT}")

    def _has_schema(self, db: sqlite3.Connection) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            return False
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise ConfigurationError(f"{self.path} is some other database. Give memory or knowledge a file of its own.")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise ConfigurationError(
                f"{self.path} is in format {version}, and this crewrt reads up to {FORMAT}. Upgrade crewrt."
            )
        return True


@contextmanager
def _transaction(db: sqlite3.Connection, write: bool) -> Iterator[sqlite3.Connection]:
    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    with db:
        yield db


def _scrub(db: sqlite3.Connection) -> None:
    """FTS5 only marks words as deleted until it merges its segments, and the log holds the pages as they were."""
    db.execute("INSERT INTO terms (terms) VALUES ('optimize')")
    db.execute("PRAGMA busy_timeout = 1000")  # another program's long read must not stall all who write
    try:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        db.execute(f"PRAGMA busy_timeout = {int(_PATIENCE * 1000)}")


def _create_private(path: Path) -> None:
    """SQLite gives its side files the mode of this one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # closing a file that is in use would drop this process's locks on it
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _use_wal(db: sqlite3.Connection) -> None:
    """This pragma does not wait for other processes by itself."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
