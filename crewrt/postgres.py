"""One PostgreSQL database as the stores share it: a pool, migrations, and patience with a lost connection."""

import asyncio
import re
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from crewrt.errors import CheckpointError, ConfigurationError, StoreUnavailableError
from crewrt.extras import require_extra
from crewrt.resources import loop_resources

if TYPE_CHECKING:
    import asyncpg

Connection = Any

POOL_SIZE = 8
PATIENCE = 60.0
"""Seconds for which a database that has answered before is waited for."""

_MIGRATION_LOCK = 0x63726577
_SETTINGS = {
    "default_transaction_isolation": "read committed",
    # The server notices a dead machine in half a minute, and frees the lock that shows it alive.
    "tcp_keepalives_idle": "15",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}


def is_postgres(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("postgresql://", "postgres://"))


def without_password(location: str) -> str:
    if not is_postgres(location):
        return location
    location = re.sub(r"(?<=[?&])(ssl)?password=[^&]*&?", "", location)
    return re.sub(r"^(\w+://[^:/@]*):.*@", r"\1@", location)


def check_driver() -> None:
    require_extra("PostgreSQL", "postgres", "asyncpg")


class Database:
    """For one event loop. It connects on first use, and closes with that loop."""

    def __init__(self, url: str) -> None:
        self._url, self.name = url, without_password(url)
        self.patience = PATIENCE
        self._pool: asyncpg.Pool | None = None
        self._migrated: set[str] = set()
        self._turn = asyncio.Lock()

    @staticmethod
    def at(url: str) -> Database:
        return loop_resources().get((Database, url), lambda: Database(url), Database.aclose)

    async def migrate(self, part: str, steps: Sequence[str]) -> None:
        """Bring one part of the schema up to date. A step that has been released never changes."""
        if part not in self._migrated:
            await self.use(lambda connection: self._migrate(connection, part, steps))
            self._migrated.add(part)

    async def use[T](self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Do it on a pooled connection. It may be done again after it took effect, so it must be safe to repeat."""

        async def attempt() -> T:
            async with (self._pool or await self._open()).acquire() as connection:
                return await work(connection)

        return await self.patiently(attempt)

    async def fetch(self, query: str, *values: Any) -> list[Any]:
        rows: list[Any] = await self.use(lambda connection: connection.fetch(query, *values))
        return rows

    async def connect(self) -> Connection:
        """A connection of the caller's own, for what belongs to a session: a lock, or listening."""
        import asyncpg

        connection = await asyncpg.connect(self._url, **self._options())
        try:
            await _configure(connection)
        except BaseException:
            connection.terminate()
            raise
        return connection

    async def patiently[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        import asyncpg

        lost = (
            OSError,
            asyncpg.PostgresConnectionError,
            asyncpg.OperatorInterventionError,
            asyncpg.InternalClientError,
        )
        passing = (*lost, asyncpg.TransactionRollbackError, asyncpg.TooManyConnectionsError)
        deadline, delay = time.monotonic() + self.patience, 0.02
        while True:
            try:
                return await _noticing_loss(attempt)
            except (asyncpg.PostgresError, asyncpg.InterfaceError, *lost) as error:
                is_closed = type(error) is asyncpg.InterfaceError and re.search("closed|released", str(error))
                if not (is_closed or isinstance(error, passing)):
                    raise CheckpointError(f"Can't use {self.name}: {self._scrubbed(error)}") from None
                if self._pool is None or time.monotonic() > deadline:  # at first, a wrong address is likelier
                    raise StoreUnavailableError(
                        f"Can't reach {self.name}: {self._scrubbed(error)} Check the address, and that the server is "
                        "running. What was saved before is intact."
                    ) from None
            await asyncio.sleep(delay)
            delay = min(2 * delay, 1)

    async def aclose(self) -> None:
        if pool := self._pool:
            self._pool = None
            try:
                await asyncio.wait_for(pool.close(), 2)
            except TimeoutError:
                pool.terminate()

    async def _open(self) -> "asyncpg.Pool":
        import asyncpg

        async with self._turn:
            if self._pool is None:
                try:
                    await (await self.connect()).close()  # a pool that keeps no connection would not notice
                    self._pool = await asyncpg.create_pool(
                        self._url,
                        min_size=0,
                        max_size=POOL_SIZE,
                        init=_configure,
                        reset=_nothing_to_reset,
                        **self._options(),
                    )
                except ValueError:  # its message may quote a part of the password
                    raise ConfigurationError(
                        f"{self.name} is not a valid address. Write postgresql://user:password@host:port/database, "
                        "with the signs in the password percent-encoded."
                    ) from None
            return self._pool

    def _options(self) -> Mapping[str, Any]:
        return {"timeout": 10, "command_timeout": self.patience, "server_settings": {"application_name": "crewrt"}}

    def _scrubbed(self, error: Exception) -> str:
        return f"{str(error).replace(self._url, self.name).rstrip('.') or type(error).__name__}."

    async def _migrate(self, connection: Connection, part: str, steps: Sequence[str]) -> None:
        """With nothing to do it only reads, so a role that may not change the schema can work."""
        if await self._version(connection, part, len(steps)) == len(steps):
            return
        async with connection.transaction():
            await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = 'crewrt'"):
                await connection.execute("CREATE SCHEMA crewrt")
            await connection.execute("CREATE TABLE IF NOT EXISTS crewrt.versions (part text PRIMARY KEY, version int)")
            for step in steps[await self._version(connection, part, len(steps)) :]:
                await connection.execute(step)
            note = "INSERT INTO crewrt.versions VALUES ($1, $2) ON CONFLICT (part) DO UPDATE SET version = $2"
            await connection.execute(note, part, len(steps))

    async def _version(self, connection: Connection, part: str, newest: int) -> int:
        if not await connection.fetchval(
            "SELECT 1 FROM pg_tables WHERE (schemaname, tablename) = ('crewrt', 'versions')"
        ):
            return 0
        version: int = await connection.fetchval("SELECT version FROM crewrt.versions WHERE part = $1", part) or 0
        if version > newest:
            raise CheckpointError(
                f"{self.name} has {part} in format {version}, which is newer than the {newest} that this crewrt "
                "reads. Upgrade crewrt to open it. Nothing in it was changed."
            )
        return version


async def _noticing_loss[T](attempt: Callable[[], Awaitable[T]]) -> T:
    try:
        return await attempt()
    except TypeError as error:
        # asyncio raises this when a batch is written to a socket that has just closed.
        if traceback.extract_tb(error.__traceback__)[-1].name == "writelines":
            raise ConnectionResetError("the connection was closed") from None
        raise


async def _configure(connection: Connection) -> None:
    """A pooler would refuse these as start-up parameters."""
    await connection.execute("".join(f"SET {name} = '{value}';" for name, value in _SETTINGS.items()))


async def _nothing_to_reset(connection: Connection) -> None:
    """Pooled connections keep no session state, so each use is spared a round trip."""
