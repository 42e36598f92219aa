"""On resume, tell a step that is new from one whose input has changed, where steps come in no fixed order."""

import asyncio
import time
from contextlib import suppress
from contextvars import ContextVar

from crewrt.runtime.recording import mismatch_at
from crewrt.runtime.scope import Scope

PATIENCE = 10.0
"""Seconds for which a resume waits for user code to do again what it did before."""

_reached: ContextVar[tuple[str, float]] = ContextVar("crewrt_reached", default=("", 0.0))


def note_reached(host: Scope, at: float) -> None:
    _reached.set((host.call_id, at))


def reached_in(host: Scope) -> float:
    """When the last guest that this task awaited had ended. A record that began before is not that of its next one."""
    where, at = _reached.get()
    return at if where == host.call_id else 0.0


class Unclaimed:
    """Records that new steps have passed over. Another branch may yet come for them, or else an input has changed."""

    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._claimed = asyncio.Event()
        self._deadline = 0.0
        self.doubted_since: list[float] = []
        """For each step that was cancelled while it waited."""

    def add(self, key: str, began: float) -> None:
        self._began[key], self._deadline = began, time.monotonic() + PATIENCE

    def claim(self, key: str) -> None:
        if self._began.pop(key, None) is not None:
            self._deadline = time.monotonic() + PATIENCE
            self._claimed.set()

    async def wait(self, host: Scope, since: float) -> None:
        self.doubted_since.append(since)
        while key := next((key for key, began in self._began.items() if began >= since), None):
            if (left := self._deadline - time.monotonic()) <= 0:
                raise mismatch_at(host, host.path_of(key), host.run.journal.latest[host.path_of(key)]["label"])
            self._claimed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._claimed.wait(), left)
        self.doubted_since.remove(since)
