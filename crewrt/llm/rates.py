"""Rates of requests and tokens, which concurrent runs share."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from threading import Lock

from crewrt.errors import ConfigurationError


@dataclass(slots=True, eq=False)
class Slot:
    weight: int
    at: float = inf
    """When it was granted."""
    wake: Callable[[], object] | None = None


class RateLimiter:
    """At most `limit` units in any `seconds`, first come first served, across threads and loops."""

    def __init__(self, limit: int, seconds: float = 60.0) -> None:
        if limit < 1 or seconds <= 0:
            raise ConfigurationError("A rate limit and its period must be above zero.")
        self.limit, self.seconds = limit, seconds
        self._granted: deque[Slot] = deque()
        self._waiting: deque[Slot] = deque()
        self._used = 0
        self._lock = Lock()

    async def acquire(self, weight: int = 1) -> Slot:
        slot, woken = Slot(min(weight, self.limit)), asyncio.Event()
        slot.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        with self._lock:
            self._waiting.append(slot)
        try:
            while (wait := self._wait_for(slot)) is not None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await woken.wait()
                woken.clear()
        except asyncio.CancelledError:
            self.correct(slot, None)
            raise
        return slot

    def correct(self, slot: Slot, weight: int | None) -> None:
        """Set what a slot really used, or give it back. Those who wait get the difference at once."""
        with self._lock:
            if slot.at == inf:
                self._waiting.remove(slot)
            elif self._granted and slot.at >= self._granted[0].at:  # else it has expired
                self._used += (weight or 0) - slot.weight
                slot.weight = weight or 0
            self._grant(slot)
            if self._waiting:
                _wake(self._waiting[0])

    def _wait_for(self, slot: Slot) -> float | None:
        """Seconds until it is worth looking again, or None once the slot is granted."""
        with self._lock:
            if self._grant(slot) and self._waiting and self._waiting[0] is not slot:
                _wake(self._waiting[0])
            if slot.at != inf:
                return None
            # The first in line keeps the time. The others look only in case its loop has stopped.
            if self._waiting[0] is not slot:
                return self.seconds
            return self._granted[0].at + self.seconds - time.monotonic()

    def _grant(self, caller: Slot) -> bool:
        """Let in all that now fit, and say whether any did."""
        granted, waiting, now = self._granted, self._waiting, time.monotonic()
        while granted and granted[0].at + self.seconds <= now:
            self._used -= granted.popleft().weight
        before = len(waiting)
        while waiting and self._used + waiting[0].weight <= self.limit:
            slot = waiting.popleft()
            slot.at = now
            self._used += slot.weight
            granted.append(slot)
            if slot is not caller:
                _wake(slot)
            slot.wake = None
        return len(waiting) < before

    def __deepcopy__(self, memo: object) -> RateLimiter:
        return self


def _wake(slot: Slot) -> None:
    if slot.wake is not None:
        with suppress(RuntimeError):  # its loop has closed
            slot.wake()


class Quota:
    """One model's limits on requests and tokens."""

    def __init__(self, requests: int | RateLimiter | None, tokens: int | RateLimiter | None) -> None:
        self._requests, self._tokens = (RateLimiter(n) if isinstance(n, int) else n for n in (requests, tokens))

    async def reserve(self, estimate: int) -> Slot | None:
        """Wait for room for one request of about this many tokens."""
        slot = await self._tokens.acquire(estimate) if self._tokens else None
        try:
            if self._requests:
                await self._requests.acquire()
        except asyncio.CancelledError:
            self.settle(slot, 0)
            raise
        return slot

    def settle(self, slot: Slot | None, tokens: int) -> None:
        if self._tokens and slot:
            self._tokens.correct(slot, tokens)
