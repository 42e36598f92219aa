"""An index in PostgreSQL: its schema, and writes that take effect once however often they are sent."""

import os
import threading
import uuid
from collections.abc import Callable, Iterable

from crewrt.knowledge.postgres_link import Link, Pool
from crewrt.knowledge.postgres_tables import PostgresTables
from crewrt.knowledge.store import Entry, Tables
from crewrt.postgres import Database, check_driver

# What users wrote is bytea, as text refuses NUL. Names are indexed by their hash, as a B-tree refuses long ones.
MIGRATIONS = [
    """
    CREATE TEXT SEARCH DICTIONARY crewrt.search_stems (TEMPLATE = snowball, LANGUAGE = english);
    CREATE TABLE crewrt.search_scopes (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name bytea NOT NULL,
        removals bigint NOT NULL DEFAULT 0,
        entries bigint NOT NULL DEFAULT 0,
        words bigint NOT NULL DEFAULT 0
    );
    CREATE UNIQUE INDEX ON crewrt.search_scopes (sha256(name));
    CREATE TABLE crewrt.search_documents (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        scope bigint NOT NULL REFERENCES crewrt.search_scopes,
        key bytea NOT NULL,
        digest bytea NOT NULL,
        entries bigint NOT NULL,
        words bigint NOT NULL
    );
    CREATE UNIQUE INDEX ON crewrt.search_documents (scope, sha256(key));
    CREATE TABLE crewrt.search_entries (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        scope bigint NOT NULL,
        document bigint NOT NULL REFERENCES crewrt.search_documents ON DELETE CASCADE,
        text bytea NOT NULL,
        data text NOT NULL
    );
    CREATE INDEX ON crewrt.search_entries (document);
    CREATE INDEX ON crewrt.search_entries (scope, id);
    CREATE TABLE crewrt.search_terms (
        entry bigint PRIMARY KEY REFERENCES crewrt.search_entries ON DELETE CASCADE,
        scope bigint NOT NULL,
        words int NOT NULL,
        terms bigint[] NOT NULL,
        counts int[] NOT NULL
    ) WITH (toast_tuple_target = 8160);
    CREATE INDEX ON crewrt.search_terms (scope, entry);
    CREATE INDEX ON crewrt.search_terms USING gin (terms) WITH (gin_pending_list_limit = 256);
    CREATE TABLE crewrt.search_embedders (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name bytea NOT NULL,
        probe bytea NOT NULL,
        in_pgvector boolean NOT NULL
    );
    CREATE TABLE crewrt.search_vectors (
        entry bigint REFERENCES crewrt.search_entries ON DELETE CASCADE,
        embedder bigint,
        scope bigint NOT NULL,
        vector bytea NOT NULL,
        PRIMARY KEY (entry, embedder)
    );
    CREATE INDEX ON crewrt.search_vectors (embedder, scope, entry);
    CREATE TABLE crewrt.search_writes (token uuid PRIMARY KEY, made_at timestamptz NOT NULL DEFAULT now());
    CREATE INDEX ON crewrt.search_writes (made_at);
    """
]

# If an earlier attempt is still open on the server, the insert waits to learn how it ends.
_NOTE_WRITE = """
WITH forgotten AS (
    DELETE FROM crewrt.search_writes WHERE token = ANY(ARRAY(
        SELECT token FROM crewrt.search_writes WHERE made_at < now() - interval '1 day'
        ORDER BY made_at LIMIT 10 FOR UPDATE SKIP LOCKED
    ))
)
INSERT INTO crewrt.search_writes VALUES ($1) ON CONFLICT DO NOTHING RETURNING true
"""


class _EntriesFailed(Exception):
    """Carries an error of the caller's past the code that would take an OSError for a lost connection."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class PostgresStorage:
    def __init__(self, url: str) -> None:
        check_driver()
        self._pool = Pool.at(url)  # now, since its thread could not be started at exit
        self._url, self.lock = url, threading.RLock()

    def transact[T](self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        if self._pool.process.pid != os.getpid():
            self._pool = Pool.at(self._url)
        try:
            return self._pool.transact(_migrate, _Attempts(work, write).make, write)
        except _EntriesFailed as failure:
            raise failure.error from None


class _Attempts[T]:
    """What the attempts at one transaction share."""

    def __init__(self, work: Callable[[Tables], T], write: bool) -> None:
        self._work, self._token = work, uuid.uuid4() if write else None
        self._listed: dict[int, list[Entry]] = {}

    def make(self, link: Link) -> T:
        if self._token is None or link.value(_NOTE_WRITE, self._token):
            self._result = self._work(PostgresTables(link, self._list))
        return self._result

    def _list(self, entries: Iterable[Entry]) -> list[Entry]:
        """An iterator can be read only once. A list may be made anew by each attempt, and get an earlier one's id."""
        if isinstance(entries, list):
            return entries
        if id(entries) not in self._listed:
            try:
                self._listed[id(entries)] = list(entries)
            except Exception as error:
                raise _EntriesFailed(error) from None
        return self._listed[id(entries)]


async def _migrate(database: Database) -> None:
    await database.migrate("search", MIGRATIONS)
