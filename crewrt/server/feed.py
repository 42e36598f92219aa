"""All that a run has sent, kept once for any number of clients. A slow one holds only its place."""

import asyncio
from bisect import bisect_right
from operator import attrgetter
from typing import Any

from crewrt import events
from crewrt.runtime.scope import Pieces
from crewrt.server.wire import Encoder, Entry

TEXTS_AN_ENTRY = 256
TEXT_OVERHEAD = 64
"""About how many bytes a text or an entry costs beyond its characters."""


class Feed:
    """It is the run's reader, and never makes the run wait."""

    drafts = False
    step: Any = None

    def __init__(self, *, detailed: bool, last_id: int = 0) -> None:
        self.entries: list[Entry] = []
        self.last_id = last_id
        self.is_open = False
        self.size = 0
        self.prompts: dict[str, list[Any]] = {}
        self.encoder = Encoder(detailed=detailed)
        self._waiters: list[asyncio.Future[None]] = []

    def hear(self, event: events.BaseEvent) -> None:
        if event.type == "llm_call_started":
            self.prompts[event.path] = event.messages  # type: ignore[attr-defined]
        if event.type != "run_paused":  # it is sent once the run can be resumed
            self.add(self.encoder.event(event))

    def take(self, pieces: Pieces) -> None:
        if pieces.texts:
            self.add(self.encoder.pieces(pieces))

    async def room(self) -> None: ...

    def add(self, entry: Entry) -> None:
        last = self.entries[-1] if self.entries else None
        # An object kept for each chunk would set off the garbage collector, which stops every stream.
        if entry.texts and last and last.data == entry.data and len(last.texts) < TEXTS_AN_ENTRY:
            last.texts.extend(entry.texts)
        else:
            entry.first_id, entry.texts = self.last_id + 1, list(entry.texts)
            self.entries.append(entry)
            self.size += len(entry.data)
        self.last_id += entry.count
        self.size += TEXT_OVERHEAD * entry.count + sum(map(len, entry.texts))
        self._wake()

    def close(self) -> None:
        self.is_open, self.step = False, None
        messages = {id(message): message for prompt in self.prompts.values() for message in prompt}
        self.size += sum(len(str(message["content"])) for message in messages.values())
        self._wake()

    def knows(self, event_id: int) -> bool:
        return bool(self.entries) and self.entries[0].first_id <= event_id <= self.last_id

    def after(self, event_id: int, most: int = 1_000) -> list[Entry]:
        """The next entries, with about `most` events among them."""
        entries = self.entries
        if event_id >= self.last_id:
            return []
        start = max(bisect_right(entries, event_id + 1, key=_first_id) - 1, 0)
        found = entries[start : bisect_right(entries, entries[start].first_id + most, start, key=_first_id)]
        found[0] = found[0].since(event_id + 1)
        if len(found) > 1:
            found[-1] = found[-1].since(0)  # a copy, as the last may grow
        return found

    def change(self) -> asyncio.Future[None]:
        """Done at the next entry or the close. Its holder may also finish it, to stop waiting."""
        waiter = asyncio.get_running_loop().create_future()
        if len(self._waiters) % 64 == 63:  # in a silent run, each heartbeat leaves a finished waiter behind
            self._waiters = [each for each in self._waiters if not each.done()]
        self._waiters.append(waiter)
        return waiter

    def _wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)


_first_id = attrgetter("first_id")
