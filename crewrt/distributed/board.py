"""The tables through which clients and workers talk: what was submitted, how it stands, and its events.

Each change to a run adds an event, so `last_id` is also the version of its row. Each statement is safe to repeat.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.postgres import Database
from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.values import encode
from crewrt.server.callers import prefix_of
from crewrt.server.catalog import Order
from crewrt.server.ending import Ending
from crewrt.server.schemas import ListRuns
from crewrt.server.wire import Entry
from crewrt.state import postgres as journal
from crewrt.usage import UsageMetrics

EVENTS, STOPS = "crewrt_events", "crewrt_stops"
"""The channels on which a run's id is announced."""

LARGEST = 32 * 2**20
"""Bytes of a request or of answers. Each worker that takes the run reads them whole."""

MIGRATIONS = [
    """
    CREATE TABLE crewrt.submissions (
        run_id text COLLATE "C" PRIMARY KEY,
        terms text NOT NULL,
        request text NOT NULL,
        token text NOT NULL,
        queue text NOT NULL,
        session text,
        created_at float8 NOT NULL DEFAULT extract(epoch FROM clock_timestamp()),
        status text NOT NULL DEFAULT 'running',
        queued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        woken_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        ending text,
        answers text,
        last_id bigint NOT NULL DEFAULT 0,
        attempt bigint NOT NULL DEFAULT 0,
        tries int NOT NULL DEFAULT 0,
        scheduled_at timestamptz NOT NULL DEFAULT '-infinity'
    ) WITH (fillfactor = 70);
    CREATE INDEX ON crewrt.submissions (created_at);
    CREATE INDEX ON crewrt.submissions (status) WHERE status = 'running';
    CREATE INDEX ON crewrt.submissions (session, queued_at) WHERE status = 'running' AND session IS NOT NULL;
    CREATE UNIQUE INDEX one_turn_at_a_time ON crewrt.submissions (session)
        WHERE status = 'running' AND tries > 0 AND session IS NOT NULL;
    CREATE TABLE crewrt.fleet AS SELECT left(md5(random()::text), 8) AS id;
    CREATE TABLE crewrt.events (
        run_id text COLLATE "C" REFERENCES crewrt.submissions ON DELETE CASCADE,
        last_id bigint,
        author text NOT NULL,
        entries text NOT NULL,
        PRIMARY KEY (run_id, last_id)
    );
    CREATE FUNCTION crewrt.drop_submission() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN DELETE FROM crewrt.submissions WHERE run_id = OLD.run_id; RETURN NULL; END
    $$;
    CREATE TRIGGER drop_submission AFTER DELETE ON crewrt.runs FOR EACH ROW EXECUTE FUNCTION crewrt.drop_submission();
    """
]

_SUBMIT = """
WITH verdict AS (
    SELECT CASE
        WHEN EXISTS (SELECT FROM crewrt.submissions WHERE run_id = $1 AND token = $4) THEN 'done'
        WHEN EXISTS (SELECT FROM crewrt.runs WHERE run_id = $1) THEN 'exists'
        WHEN $5::int IS NULL THEN NULL
        WHEN (SELECT count(*) FROM crewrt.submissions WHERE status = 'running') >= $5 THEN 'full'
    END AS refusal
), added AS (
    INSERT INTO crewrt.submissions SELECT $1, $2::text, $3::text, $4, $6::text, $7::text FROM verdict
    WHERE refusal IS NULL ON CONFLICT DO NOTHING RETURNING 'done'
)
SELECT coalesce((SELECT refusal FROM verdict), (SELECT * FROM added), 'exists')
"""

# The turn whose time it is in the session of `run`: one that has begun, or else the one that has waited longest.
_TURN = """
SELECT turn.run_id, turn.queue FROM crewrt.submissions AS turn
WHERE turn.session = run.session AND turn.status = 'running'
ORDER BY turn.tries = 0, turn.queued_at, turn.run_id LIMIT 1
"""
_IS_DUE = f"(session IS NULL OR run_id = (SELECT run_id FROM ({_TURN}) AS due))"

# Temporal's clock orders the attempts, so one that a frozen worker starts late can't displace its successor.
# If two turns each believe that they are first, the unique index fails one, and Temporal tries that again.
_TAKE = f"""
UPDATE crewrt.submissions AS run SET attempt = attempt + 1, tries = tries + 1, scheduled_at = $2
WHERE run_id = $1 AND status = 'running' AND scheduled_at <= $2 AND {_IS_DUE} RETURNING *
"""

_NEXT_TURN = f"SELECT due.* FROM crewrt.submissions AS run, LATERAL ({_TURN}) AS due WHERE run.run_id = $1"


def _with_event(change: str, *channels: str) -> str:
    """Change run $1 and add the entries $3 by the author $2. It yields whether that has happened, now or before."""
    return f"""
    WITH moved AS (
        UPDATE crewrt.submissions {change} AND run_id = $1 RETURNING last_id
    ), saved AS (
        INSERT INTO crewrt.events SELECT $1, last_id, $2::text, $3::text FROM moved
    )
    SELECT CASE WHEN EXISTS (SELECT FROM moved) THEN true
        ELSE EXISTS (SELECT FROM crewrt.events WHERE run_id = $1 AND author = $2) END,
        {", ".join(f"pg_notify('{channel}', $1)" for channel in channels)}
    """


_REPORT = _with_event(
    """SET last_id = last_id + $4, status = coalesce($5, status), ending = $6
    WHERE status = 'running' AND attempt = $7 AND last_id = $8""",
    EVENTS,
)
_REOPEN = _with_event(
    """SET last_id = last_id + 1, status = 'running', ending = NULL, tries = 0, answers = coalesce($4, answers),
        queued_at = clock_timestamp(), woken_at = clock_timestamp()
    WHERE status IN ('paused', 'failed') AND last_id = $5""",
    EVENTS,
)
_CANCEL = _with_event(
    """SET last_id = last_id + 1, status = 'cancelled', ending = $4, attempt = attempt + 1, request = '{}'
    WHERE status IN ('running', 'paused')""",
    EVENTS,
    STOPS,
)

_OVERDUE = f"""
UPDATE crewrt.submissions SET woken_at = clock_timestamp() WHERE run_id IN (
    SELECT run_id FROM crewrt.submissions AS run
    WHERE status = 'running' AND tries = 0 AND queue = $1 AND woken_at < clock_timestamp() - $2 * interval '1 second'
        AND {_IS_DUE}
    ORDER BY woken_at LIMIT 100 FOR UPDATE SKIP LOCKED
) RETURNING run_id
"""

_READ = """
SELECT place, terms, created_at, status, ending, run.last_id, ARRAY(
    SELECT ARRAY[last_id::text, entries] FROM crewrt.events
    WHERE run_id = run.run_id AND last_id > seen ORDER BY last_id
) AS batches
FROM unnest($1::text[], $2::bigint[]) WITH ORDINALITY AS wanted (run_id, seen, place)
JOIN crewrt.submissions AS run ON run.run_id = wanted.run_id COLLATE "C"
"""

_LIST = """
SELECT run_id, terms, status, created_at FROM crewrt.submissions
WHERE run_id BETWEEN $1 AND $2 AND created_at < $3 AND status = coalesce($4, status) ORDER BY created_at DESC LIMIT $5
"""


class Board:
    def __init__(self, database: Database) -> None:
        self.database = database

    async def submit(self, run_id: str, order: Order, request: Mapping[str, Any], queue: str, most: int | None) -> str:
        """`done`, `exists`, or `full` if `most` runs are going."""
        terms, asked = json.dumps(asdict(order)), _as_text(request, "What submit was given")
        session = order.session and prefix_of(order.owner) + order.session
        return str((await self._fetch(_SUBMIT, run_id, terms, asked, _token(), most, queue, session))[0][0])

    async def withdraw(self, run_id: str) -> bool:
        """Unless a worker has taken it."""
        query = "DELETE FROM crewrt.submissions WHERE run_id = $1 AND attempt = 0 RETURNING 1"
        return bool(await self._fetch(query, run_id))

    async def erase(self, run_id: str) -> None:
        await self._fetch("DELETE FROM crewrt.submissions WHERE run_id = $1", run_id)

    async def overdue(self, queue: str, seconds: float) -> list[str]:
        """Runs that no worker has taken in this time. Each is given to one caller, once in that time."""
        return [run_id for (run_id,) in await self._fetch(_OVERDUE, queue, seconds)]

    async def fleet_id(self) -> str:
        """It tells this database from any other."""
        return str((await self._fetch("SELECT id FROM crewrt.fleet"))[0][0])

    async def take(self, run_id: str, scheduled_at: datetime) -> Any:
        """The run's row, which from now on only this attempt can report to; or None."""
        return next(iter(await self._fetch(_TAKE, run_id, scheduled_at)), None)

    async def join_line(self, row: Any, line: str) -> None:
        """Give a taken run back, to wait behind the others of that line as the turns of a session do."""
        query = "UPDATE crewrt.submissions SET session = $3, tries = 0 WHERE run_id = $1 AND attempt = $2"
        await self._fetch(query, row["run_id"], row["attempt"], line)

    async def next_turn(self, run_id: str) -> Any:
        """The id and queue of the run whose turn it is in this one's session; or None."""
        return next(iter(await self._fetch(_NEXT_TURN, run_id)), None)

    async def report(self, reports: Sequence[tuple[str, int, int, list[Entry], str | None, str | None]]) -> list[bool]:
        """Each is a run's id, attempt, last event id, new entries, and any status and ending. False is a refusal."""
        rows = [
            (run_id, _token(), _pack(entries), sum(entry.count for entry in entries), status, ending, attempt, last_id)
            for run_id, attempt, last_id, entries, status, ending in reports
        ]
        return [row[0] for row in await self.database.use(lambda connection: connection.fetchmany(_REPORT, rows))]

    async def reopen(self, run_id: str, last_id: int, answers: Mapping[str, Any]) -> bool:
        """False if the run has changed since the event `last_id`."""
        given = _as_text(answers, "The answers") if answers else None
        entries = _pack([Entry.of("run_resumed", run_id=run_id)])
        return bool((await self._fetch(_REOPEN, run_id, _token(), entries, given, last_id))[0][0])

    async def cancel(self, run_id: str, usage: UsageMetrics) -> None:
        ending = Ending("cancelled")
        entries = _pack([ending.entry(run_id, usage, detailed=False)])
        await self._fetch(_CANCEL, run_id, _token(), entries, pack_ending(ending, usage))

    async def read(self, run_ids: Sequence[str], seen: Sequence[int]) -> dict[int, Any]:
        """By place in the list, each run that exists, with its events after those seen."""
        return {row["place"] - 1: row for row in await self._fetch(_READ, run_ids, seen)}

    async def standings(self, run_ids: Sequence[str]) -> dict[str, Any]:
        query = "SELECT run_id, status, attempt, queue, session FROM crewrt.submissions WHERE run_id = ANY($1)"
        return {row["run_id"]: row for row in await self._fetch(query, run_ids)}

    async def standing(self, run_id: str) -> Any:
        """Empty if there is no such run."""
        return (await self.standings([run_id])).get(run_id, {})

    async def newest(self, prefix: str, query: ListRuns) -> list[Any]:
        return await self._fetch(_LIST, prefix, prefix + chr(0x10FFFF), query.before, query.status, query.limit)

    async def prepare(self) -> None:
        await self.database.migrate("runs", journal.MIGRATIONS)
        await self.database.migrate("fleet", MIGRATIONS)

    async def _fetch(self, query: str, *values: Any) -> list[Any]:
        await self.prepare()
        return await self.database.fetch(query, *values)


def order_in(row: Any) -> Order:
    return Order(**json.loads(row["terms"]))


def pack_ending(ending: Ending, usage: UsageMetrics) -> str:
    requests = [request.model_dump() for request in ending.requests]
    return json.dumps(
        {"output": ending.output, "error": ending.error, "requests": requests, "usage": usage.model_dump()}
    )


def unpack_ending(row: Any) -> tuple[Ending, UsageMetrics]:
    if row["ending"] is None:
        return Ending(row["status"]), UsageMetrics()
    saved = json.loads(row["ending"])
    requests = [HumanRequest(**request) for request in saved["requests"]]
    return Ending(row["status"], saved["output"], saved["error"], requests), UsageMetrics(**saved["usage"])


def _as_text(value: Any, what: str) -> str:
    if len(data := encode(value, what)) > LARGEST:
        raise ConfigurationError(
            f"{what} would take {len(data):,} bytes as JSON, over the limit of {LARGEST >> 20} MB. "
            "Put large data where the workers can read it, and pass its name."
        )
    return data.decode()


def _pack(entries: Sequence[Entry]) -> str:
    return json.dumps([(entry.type, entry.path, entry.data, entry.texts) for entry in entries], separators=(",", ":"))


def unpack_entries(text: str) -> list[Entry]:
    return [Entry(*fields) for fields in json.loads(text)]


def _token() -> str:
    """Tells a statement that is sent again from another that asks the same."""
    return os.urandom(8).hex()
