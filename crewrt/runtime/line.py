"""Replayed guests end in the order that they first did, as what the code does next may depend on it."""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Any

LATENESS = 1.0
"""Seconds for which they wait for one that the code has not started yet. It may never do so."""

Place = tuple[float, str]
"""When a guest ended, and its key."""


class Line:
    def __init__(self, places: Iterable[Place]) -> None:
        self._places = sorted(places)
        self._expected = set(self._places)
        self._turns: dict[Place, asyncio.Event] = {}

    def join(self, place: Place, task: asyncio.Task[Any]) -> None:
        if place not in self._expected:
            insort(self._places, place)
        self._expected.discard(place)
        self._turns[place] = asyncio.Event()
        task.add_done_callback(lambda _: self._leave(place))

    async def wait_for_turn(self, place: Place) -> None:
        while (first := self._places[0]) != place:
            try:
                async with asyncio.timeout(LATENESS if self._expected else None):
                    await self._turns[place].wait()
                self._turns[place].clear()
            except TimeoutError:
                if self._places[0] == first and first in self._expected:
                    self._places, self._expected = sorted(self._turns), set()
                    self._call_first()

    def _leave(self, place: Place) -> None:
        del self._places[bisect_left(self._places, place)], self._turns[place]
        self._call_first()

    def _call_first(self) -> None:
        if self._places and (turn := self._turns.get(self._places[0])):
            turn.set()
