"""Events as an async iterator, with a bounded buffer."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from crewrt.events.delivery import next_order
from crewrt.threads import running_loop

if TYPE_CHECKING:
    from crewrt.events.base import BaseEvent, LaggedEvent


class Subscription[E: "BaseEvent"]:
    """Iterates over events while its `async with` block is open. It loses the oldest ones when it falls behind."""

    def __init__(self, run_id: str | None, buffer: int, connect: Callable[[Self], Callable[[], None]]) -> None:
        self.order = next_order()
        self._run_id = run_id
        self._connect = connect
        self._disconnect: Callable[[], None] | None = None
        self._events: deque[E] = deque()
        self._buffer = buffer
        self._missed = 0
        self._arrived = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._disconnect = self._connect(self)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._disconnect:
            self._disconnect()
        self._disconnect = None
        self._arrived.set()

    def __call__(self, event: E) -> None:
        if self._run_id is not None and event.run_id != self._run_id:
            return
        if running_loop() is not self._loop:
            with suppress(RuntimeError):  # the subscriber's loop has closed
                self._loop.call_soon_threadsafe(self, event)
            return
        if len(self._events) >= self._buffer:
            self._events.popleft()
            self._missed += 1
        self._events.append(event)
        self._arrived.set()

    def __aiter__(self) -> Self:
        if not hasattr(self, "_loop"):
            raise RuntimeError("Open the subscription first: `async with event_bus.subscribe(...) as events:`.")
        return self

    async def __anext__(self) -> "E | LaggedEvent":
        while not self._events:
            if self._disconnect is None:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        if self._missed:
            from crewrt.events.base import LaggedEvent

            missed, self._missed = self._missed, 0
            return LaggedEvent(missed=missed)
        return self._events.popleft()
