"""Hear from PostgreSQL that runs have changed, and look at all of those in one query."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from crewrt.logs import logger
from crewrt.postgres import Connection, Database

POLL_SECONDS = 2.0
"""A notification is lost with its connection, so all are also looked at this often."""


class Watch[T]:
    def __init__(self, database: Database, channel: str, refresh: Callable[[list[T]], Awaitable[None]]) -> None:
        self._database, self._channel, self._refresh = database, channel, refresh
        self._watched: dict[str, set[T]] = {}
        self._changed: set[str] = set()
        self._news = asyncio.Event()
        self._line: Connection = None
        self._task: asyncio.Task[None] | None = None

    def add(self, run_id: str, watcher: T) -> None:
        if watcher not in (watchers := self._watched.setdefault(run_id, set())):
            watchers.add(watcher)
            self._hear(run_id)
        if self._task is None:
            self._task = asyncio.create_task(self._keep_watch(), name="crewrt watch", context=Context())

    def discard(self, run_id: str, watcher: T) -> None:
        self._watched.get(run_id, set()).discard(watcher)
        if not self._watched.get(run_id):
            self._watched.pop(run_id, None)

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        if self._line:
            self._line.terminate()

    def _hear(self, *notification: Any) -> None:
        if (run_id := notification[-1]) in self._watched:
            self._changed.add(run_id)
            self._news.set()

    async def _keep_watch(self) -> None:
        poll_at = time.monotonic() + POLL_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(poll_at - time.monotonic()):
                    await self._news.wait()
            self._news.clear()
            if time.monotonic() >= poll_at:
                self._changed.update(self._watched)
                poll_at = time.monotonic() + POLL_SECONDS
            try:
                await self._look()
            except Exception as error:
                logger().warning("watch_failed", reason=str(error))

    async def _look(self) -> None:
        if self._changed and (self._line is None or self._line.is_closed()):
            await self._database.patiently(self._listen)
            self._changed.update(self._watched)
        changed, self._changed = self._changed, set()
        if watchers := [watcher for run_id in changed for watcher in self._watched.get(run_id, ())]:
            await self._refresh(watchers)

    async def _listen(self) -> None:
        if self._line:
            self._line.terminate()
        self._line = await self._database.connect()
        await self._line.add_listener(self._channel, self._hear)
