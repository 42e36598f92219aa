"""Send a run's feed to one client, with heartbeats, and notice when that client stalls or leaves."""

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from aiohttp import web

from crewrt.server.feed import Feed
from crewrt.server.sending import RUNS
from crewrt.server.streams import HEARTBEAT, SSE_HEADERS
from crewrt.server.wire import Entry

GLANCE_SECONDS = 0.25
"""How often a client's connection is looked at. An aiohttp app is not told when one closes."""
STALL_BEATS = 4
"""A client that takes nothing for this many heartbeats is dropped."""


class Follower:
    """One client of a feed. Use as `async with`. A client that has left raises `ConnectionResetError`."""

    def __init__(self, request: web.Request, feed: Feed, *, after: int = 0, watchful: bool = False) -> None:
        """A `watchful` one notices at once that its client has left; others at the next heartbeat."""
        self.response = web.StreamResponse(headers=SSE_HEADERS)
        self._request, self._feed, self._last_id = request, feed, after
        self._loop = asyncio.get_running_loop()
        self._beat = request.app[RUNS].settings.heartbeat_seconds
        self._interval = min(self._beat, GLANCE_SECONDS) if watchful else self._beat
        self._waiter: asyncio.Future[None] | None = None
        self._is_writing = False
        self._active_at = self._loop.time()

    async def __aenter__(self) -> Self:
        self._timer = self._loop.call_later(self._interval, self._tick)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._timer.cancel()

    async def batches(self) -> AsyncIterator[list[Entry]]:
        """Until the run ends or pauses. An empty batch means that a heartbeat is due."""
        feed = self._feed
        while True:
            if entries := feed.after(self._last_id):
                self._last_id = entries[-1].first_id + entries[-1].count - 1
                yield entries
            elif not feed.is_open:
                return
            else:
                self._waiter = feed.change()
                await self._waiter
                if (transport := self._request.transport) is None or transport.is_closing():
                    raise ConnectionResetError
                if self._loop.time() - self._active_at >= self._beat * 0.9 and feed.last_id == self._last_id:
                    self._active_at = self._loop.time()
                    yield []

    async def send(self, text: str) -> None:
        """Empty text sends a heartbeat."""
        if not self.response.prepared:
            await self.response.prepare(self._request)
        self._is_writing, self._active_at = True, self._loop.time()
        await self.response.write(text.encode() or HEARTBEAT)
        self._is_writing = False

    def _tick(self) -> None:
        """One timer for a connection costs less than a timeout on each wait."""
        self._timer = self._loop.call_later(self._interval, self._tick)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        is_stalled = self._is_writing and self._loop.time() - self._active_at > STALL_BEATS * self._beat
        if is_stalled and (transport := self._request.transport):
            transport.abort()
