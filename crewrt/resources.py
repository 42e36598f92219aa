"""The owner of what outlives a run but not its event loop: the HTTP pool, open stores and thread limiters."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, suppress
from typing import Any
from weakref import WeakValueDictionary


class LoopResources:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._held: dict[Hashable, Any] = {}
        self._closers = AsyncExitStack()
        # asyncio has one shutdown hook: it closes the async generators that were started on the loop.
        self._lifetime = self._live()
        with suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    def get[T](
        self, key: Hashable, create: Callable[[], T], close: Callable[[T], Awaitable[object]] | None = None
    ) -> T:
        resource: T | None = self._held.get(key)
        if resource is None:
            resource = self._held[key] = create()
            if close:
                self._closers.push_async_callback(close, resource)
        return resource

    async def _live(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            try:
                await self._closers.aclose()
            finally:
                _by_loop.pop(self.loop, None)


_by_loop: dict[asyncio.AbstractEventLoop, LoopResources] = {}


def loop_resources() -> LoopResources:
    loop = asyncio.get_running_loop()
    resources = _by_loop.get(loop)
    if resources is None:
        for abandoned in [other for other in list(_by_loop) if other.is_closed()]:
            _by_loop.pop(abandoned, None)
        resources = _by_loop[loop] = LoopResources(loop)
    return resources


def lock_for(key: Hashable) -> asyncio.Lock:
    """The same lock for all on this loop that hold or wait for it. After that it is forgotten."""
    locks: WeakValueDictionary[Hashable, asyncio.Lock] = loop_resources().get(lock_for, WeakValueDictionary)
    return locks.setdefault(key, asyncio.Lock())


async def aclose() -> None:
    """Close this loop's connections now. `asyncio.run` does so by itself; later runs open new ones."""
    await loop_resources()._lifetime.aclose()
