"""Runs and sessions in PostgreSQL, for processes on many machines."""

import os
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from crewrt.errors import CheckpointError, ConfigurationError, RunNotFoundError, StoreUnavailableError
from crewrt.postgres import Connection, Database, check_driver, is_postgres
from crewrt.resources import loop_resources
from crewrt.runtime.journal import Header, Record
from crewrt.runtime.values import encode
from crewrt.state.claims import ClaimingStore, Refused, Standing, StoreClaim, Write
from crewrt.state.store import DocumentWrite, RunInfo, Store

# JSON is kept as text, since jsonb refuses the character NUL, which a model or tool may write.
MIGRATIONS = [
    """
    CREATE TABLE crewrt.runs (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        run_id text COLLATE "C" NOT NULL UNIQUE,
        status text NOT NULL,
        epoch bigint NOT NULL,
        holder text NOT NULL,
        writes bigint NOT NULL,
        created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        updated_at timestamptz NOT NULL DEFAULT clock_timestamp()
    ) WITH (fillfactor = 70);
    CREATE TABLE crewrt.headers (
        run bigint PRIMARY KEY REFERENCES crewrt.runs ON DELETE CASCADE, header text NOT NULL, request text NOT NULL
    );
    CREATE TABLE crewrt.commits (
        run bigint REFERENCES crewrt.runs ON DELETE CASCADE,
        epoch bigint,
        number bigint,
        records text NOT NULL,
        PRIMARY KEY (run, epoch, number)
    );
    CREATE TABLE crewrt.documents (key text PRIMARY KEY, version bigint NOT NULL, data text NOT NULL);
    CREATE TABLE crewrt.document_writes (key text, version bigint, token text NOT NULL, PRIMARY KEY (key, version));
    CREATE TABLE crewrt.logs (key text, topic text, version bigint, entries text, PRIMARY KEY (key, topic, version));
    """
]

# Each write has a number within its claim. One that is sent again, as its reply was lost, changes nothing and succeeds.
_WRITE = """
WITH created AS (
    INSERT INTO crewrt.runs (run_id, status, epoch, holder, writes) SELECT $2, $5, $3, $4, $6 WHERE $1 = 'create'
    ON CONFLICT (run_id) DO NOTHING RETURNING key
), moved AS (
    UPDATE crewrt.runs
    SET epoch = $3, holder = $4, status = coalesce($5, status), writes = $6, updated_at = clock_timestamp()
    WHERE run_id = $2::text AND CASE $1::text
        WHEN 'claim' THEN epoch = $3::bigint - 1
        WHEN 'append' THEN epoch = $3 AND holder = $4::text AND writes < $6::bigint
    END
    RETURNING key
), held AS (
    SELECT key FROM created UNION ALL SELECT key FROM moved
), described AS (
    INSERT INTO crewrt.headers SELECT key, $8::text, $9::text FROM created
), saved AS (
    INSERT INTO crewrt.commits SELECT key, $3, $6, $7::text FROM held WHERE $7 IS NOT NULL
)
SELECT EXISTS (SELECT FROM held)
    OR EXISTS (SELECT FROM crewrt.runs WHERE run_id = $2 AND epoch = $3 AND holder = $4 AND writes >= $6)
"""

_STANDINGS = """
SELECT run_id, header, created_at, updated_at, epoch, holder, CASE
    WHEN status = 'running' AND split_part(holder, '/', 1) NOT IN (
        SELECT (classid::bigint << 32 | objid::bigint)::text FROM pg_locks WHERE locktype = 'advisory' AND granted
    ) THEN 'interrupted' ELSE status END AS status, status = 'running' AS is_held
FROM crewrt.runs JOIN crewrt.headers ON run = key WHERE run_id BETWEEN $1 AND $2 ORDER BY key DESC LIMIT $3
"""

_CONTENTS = """
SELECT header, request, ARRAY(SELECT records FROM crewrt.commits WHERE run = key ORDER BY epoch, number)
FROM crewrt.runs JOIN crewrt.headers ON run = key WHERE run_id = $1
"""

# The tokens of the latest writes tell one that is sent again from one that lost a race.
_WRITE_DOCUMENT = """
WITH written AS (
    INSERT INTO crewrt.documents AS old VALUES ($1, $2::bigint + 1, $3)
    ON CONFLICT (key) DO UPDATE SET version = $2 + 1, data = $3 WHERE old.version = $2 RETURNING version
), noted AS (
    INSERT INTO crewrt.document_writes SELECT $1, version, $7 FROM written
), forgotten AS (
    DELETE FROM crewrt.document_writes WHERE key = $1 AND version = $2 - 100
), dropped AS (
    DELETE FROM crewrt.logs WHERE key = $1 AND topic = ANY($6) AND EXISTS (SELECT FROM written)
), logged AS (
    INSERT INTO crewrt.logs SELECT $1, $4, version, $5::text FROM written WHERE $5 != '[]'
)
SELECT EXISTS (SELECT FROM written)
    OR EXISTS (SELECT FROM crewrt.document_writes WHERE key = $1 AND version = $2 + 1 AND token = $7)
"""


class PostgresProvider:
    """A `postgresql://` location chooses it. Its tables are in the schema `crewrt`."""

    def locate(self, location: str | None) -> str:
        if location is None or not is_postgres(location):
            raise ConfigurationError("PostgresProvider needs a location such as postgresql://user@host/database.")
        check_driver()
        return location

    def store(self, location: str) -> Store:
        database = Database.at(location)  # first, so that it closes after the store's last write
        return loop_resources().get((PostgresStore, location), lambda: PostgresStore(database), PostgresStore.aclose)

    def __repr__(self) -> str:
        return "PostgresProvider()"


class PostgresStore(ClaimingStore):
    """A process shows that it lives by an advisory lock on the connection that it writes with."""

    def __init__(self, database: Database) -> None:
        super().__init__(database.name)
        self.database, self.owner = database, str(secrets.randbits(62))
        self._line: Connection = None

    async def _write(self, batch: list[Write]) -> Sequence[Exception | None]:
        # In one order for all, so that two processes never wait for each other's rows.
        order = sorted(range(len(batch)), key=lambda index: batch[index].claim.run_id)
        rows = [_row(batch[index]) for index in order]

        async def attempt() -> list[Any]:
            line = self._line if self._line and not self._line.is_closed() else await self._reconnect()
            try:
                return await line.fetchmany(_WRITE, rows)  # type: ignore[no-any-return]
            except TimeoutError:
                line.terminate()
                raise

        await self.database.migrate("runs", MIGRATIONS)
        try:
            done = dict(zip(order, await self.database.patiently(attempt), strict=True))
        except CheckpointError as error:
            if len(batch) == 1 or isinstance(error, StoreUnavailableError):
                return [error] * len(batch)
            half = len(batch) // 2  # one write's fault must not fail the others
            return [*await self._write(batch[:half]), *await self._write(batch[half:])]
        return [None if done[index][0] else Refused() for index in range(len(batch))]

    async def _reconnect(self) -> Connection:
        line = await self.database.connect()
        try:
            # Shared, so that a connection that the server has yet to find dead does not keep its successor waiting.
            await line.execute(f"SELECT pg_advisory_lock_shared({self.owner})")
        except BaseException:
            line.terminate()
            raise
        line.add_termination_listener(self._show_life_again)
        self._line = line
        return line

    def _show_life_again(self, _: object) -> None:
        """Runs that are in a long tool would write nothing for a while, and look abandoned."""
        for claim in list(self._claims)[:1] if self._writer is None else ():
            claim.append([]).cancel()

    async def _standings(self, run_id: str, *, exact: bool, limit: int | None) -> list[Standing]:
        if not (run_id.isprintable() and len(run_id) <= 512):
            return []
        ours = {claim.holder for claim in self._claims}
        rows = await self._fetch(_STANDINGS, run_id, run_id if exact else run_id + chr(0x10FFFF), limit)
        ours |= {claim.holder for claim in self._claims}
        standings = [
            Standing(RunInfo(**from_json(row["header"]) | dict(row)), row["epoch"], row["holder"]) for row in rows
        ]
        for standing, row in zip(standings, rows, strict=True):
            if row["is_held"] and standing.holder.startswith(f"{self.owner}/"):
                standing.info.status = "running" if standing.holder in ours else "interrupted"
        return standings

    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]:
        for header, request, commits in await self._fetch(_CONTENTS, run_id):
            records = [record for commit in commits for record in from_json(commit)]
            return {**from_json(header), "request": from_json(request)}, records
        raise RunNotFoundError(f"Run {run_id!r} in {self.name} was just deleted.")

    async def _erase(self, claim: StoreClaim) -> None:
        await self._fetch("DELETE FROM crewrt.runs WHERE run_id = $1 AND holder = $2", claim.run_id, claim.holder)

    async def read_document(self, key: str) -> tuple[int, Any]:
        rows = await self._fetch("SELECT version, data FROM crewrt.documents WHERE key = $1", key)
        return next(((version, from_json(data)) for version, data in rows), (0, None))

    async def write_document(self, write: DocumentWrite) -> bool:
        data, entries = (encode(part, "The session").decode() for part in (write.data, write.entries))
        values = write.key, write.version, data, write.topic, entries, list(write.dropped_topics), os.urandom(8).hex()
        return bool((await self._fetch(_WRITE_DOCUMENT, *values))[0][0])

    async def read_log(self, key: str, topic: str) -> list[Any]:
        query = "SELECT entries FROM crewrt.logs WHERE key = $1 AND topic = $2 ORDER BY version"
        return [entry for (entries,) in await self._fetch(query, key, topic) for entry in from_json(entries)]

    async def _fetch(self, query: str, *values: Any) -> list[Any]:
        await self.database.migrate("runs", MIGRATIONS)
        return await self.database.fetch(query, *values)

    async def _close(self) -> None:
        if line := self._line:
            line.remove_termination_listener(self._show_life_again)
            line.terminate()


def _row(write: Write) -> tuple[Any, ...]:
    claim = write.claim
    return write.action, claim.run_id, claim.epoch, claim.holder, write.status, write.number, *write.as_text()
