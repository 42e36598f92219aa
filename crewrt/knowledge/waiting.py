"""Ways to wait that belong to no one event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

from crewrt.logs import standard_logger


class SharedLock:
    """An async lock that tasks of several loops can share."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._is_held = False
        self._waiters: deque[Future[None]] = deque()

    async def __aenter__(self) -> None:
        with self._mutex:
            if not self._is_held:
                self._is_held = True
                return
            turn: Future[None] = Future()
            self._waiters.append(turn)
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            if not turn.cancel():  # its turn had just come
                self._release()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._mutex:
            while self._waiters:
                if (turn := self._waiters.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._is_held = False


class Write[T](Coroutine[Any, Any, T]):
    """A change that is made whether or not it is awaited. Awaiting it gives its result, or its error."""

    def __init__(self, *parts: Future[Any]) -> None:
        self.parts = parts

    async def _result(self) -> Any:
        results = [await asyncio.wrap_future(part) for part in self.parts]
        return results[0] if len(results) == 1 else None

    @cached_property
    def _waiting(self) -> Coroutine[Any, Any, T]:
        return self._result()

    def __await__(self) -> Generator[Any, None, T]:
        return self._result().__await__()

    def send(self, value: Any) -> Any:
        return self._waiting.send(value)

    def throw(self, *error: Any) -> Any:
        return self._waiting.throw(*error)

    def close(self) -> None:
        self._waiting.close()


def report_failure(write: Future[Any]) -> None:
    """Log the error, since the write may never be awaited."""
    if error := write.exception():
        standard_logger.error("A change to memory or knowledge was not stored: %s", error)
