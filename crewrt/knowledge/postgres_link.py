"""Blocking transactions on asyncpg, so that the engine is the same code as over SQLite.

The connections live on a loop of their own, since a write may come from no loop, or outlive the one it came from.
"""

import asyncio
import atexit
import os
import socket
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from crewrt.postgres import Connection, Database

# Which plan is best depends on how common a term is, and each statement has an index, whatever stale statistics say.
# A worker that freezes while it writes is cut off, so that the others get its scope.
_SETTINGS = """
SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL enable_seqscan = off; SET LOCAL jit = off;
SET LOCAL idle_in_transaction_session_timeout = '30s'
"""


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        try:
            return await super().getaddrinfo(host, port, **options)
        except RuntimeError:  # thread pools take no work at exit, when queued writes may have yet to connect
            return socket.getaddrinfo(host, port, **options)


class _Process:
    """A fork has its own, since it must neither use nor close its parent's connections."""

    def __init__(self) -> None:
        self.pid, self.loop = os.getpid(), _Loop()
        self.pools: weakref.WeakValueDictionary[str, Pool] = weakref.WeakValueDictionary()
        self.unclosed: set[Database] = set()
        self.closing: set[Future[None]] = set()
        threading.Thread(target=self.loop.run_forever, name="crewrt postgres", daemon=True).start()
        atexit.register(self._close_all)  # which comes after the threads that write have ended

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        # In an empty context, or a pooled connection would keep its first user's run alive.
        return Context().run(asyncio.run_coroutine_threadsafe, work, self.loop)

    def close(self, database: Database) -> None:
        if self.pid == os.getpid() and database in self.unclosed:
            self.unclosed.discard(database)
            self.closing.add(closed := self.start(database.aclose()))
            closed.add_done_callback(self.closing.discard)

    def _close_all(self) -> None:
        if self.pid == os.getpid():
            for database in list(self.unclosed):
                self.close(database)
            wait(list(self.closing))


_processes: dict[int, _Process] = {}
_opening = threading.Lock()


class Link:
    """A connection in a transaction. Each call blocks."""

    def __init__(self, process: _Process, connection: Connection) -> None:
        self._process, self._connection = process, connection

    def call[T](self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def on_loop() -> T:
            return await work(self._connection)

        return self._process.start(on_loop()).result()

    def fetch(self, query: str, *values: Any) -> list[Any]:
        rows: list[Any] = self.call(lambda connection: connection.fetch(query, *values))
        return rows

    def value(self, query: str, *values: Any) -> Any:
        return self.call(lambda connection: connection.fetchval(query, *values))

    def for_each(self, query: str, rows: list[tuple[Any, ...]]) -> None:
        self.call(lambda connection: connection.executemany(query, rows))


class Pool:
    """The connections to one address. They close when the last index that uses them is dropped."""

    def __init__(self, process: _Process, url: str) -> None:
        self.process, self._database = process, Database(url)
        process.unclosed.add(self._database)
        weakref.finalize(self, process.close, self._database).atexit = False

    @staticmethod
    def at(url: str) -> Pool:
        with _opening:
            process = _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())
            return process.pools.get(url) or process.pools.setdefault(url, Pool(process, url))

    def transact[T](self, prepare: Callable[[Database], Awaitable[None]], work: Callable[[Link], T], write: bool) -> T:
        """Do `work` in this thread, and again if the connection is lost. A reader sees one moment throughout."""
        turns: SimpleQueue[tuple[Link, Future[T]] | None] = SimpleQueue()

        async def lend(connection: Connection) -> T:
            async with connection.transaction(isolation=None if write else "repeatable_read", readonly=not write):
                await connection.execute(_SETTINGS)
                outcome: Future[T] = Future()
                outcome.set_running_or_notify_cancel()
                turns.put((Link(self.process, connection), outcome))
                return await asyncio.wrap_future(outcome)

        async def attempts() -> T:
            await prepare(self._database)
            return await self._database.use(lend)

        finished = self.process.start(attempts())
        finished.add_done_callback(lambda _: turns.put(None))
        try:
            for link, outcome in iter(turns.get, None):
                try:
                    outcome.set_result(work(link))
                except Exception as error:
                    outcome.set_exception(error)
            return finished.result()
        finally:
            finished.cancel()  # after Ctrl-C, this rolls back
