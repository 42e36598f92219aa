"""A run on a worker as any other process sees it: a feed that fills from the board while someone waits on it."""

import asyncio
from typing import Any

from crewrt.distributed.board import EVENTS, Board, order_in, unpack_ending, unpack_entries
from crewrt.distributed.watch import Watch
from crewrt.errors import RunNotFoundError
from crewrt.server.catalog import Order
from crewrt.server.ending import Ending
from crewrt.server.feed import Feed
from crewrt.usage import UsageMetrics

_ALL_SEEN = 2**62


class Mirror(Feed):
    order: Order
    created_at = 0.0

    def __init__(self, mirrors: Mirrors, run_id: str, *, with_events: bool) -> None:
        super().__init__(detailed=False)
        self._mirrors, self.run_id, self.with_events = mirrors, run_id, with_events
        self.ending, self.usage = Ending("running"), UsageMetrics()
        self.exists = False

    def change(self) -> asyncio.Future[None]:
        self._mirrors.watch.add(self.run_id, self)
        return super().change()

    def let_go(self) -> None:
        self._mirrors.watch.discard(self.run_id, self)

    async def load(self) -> Mirror:
        if self.run_id.isprintable():
            await self._mirrors.refresh([self])
        return self.check()

    def check(self) -> Mirror:
        if not self.exists:
            raise RunNotFoundError(f"No run {self.run_id!r} has been submitted to this fleet, or it was deleted.")
        return self

    def apply(self, row: Any) -> None:
        if row is None or self.created_at not in (0, row["created_at"]):  # deleted; another run may have its id
            self.exists = self.is_open = False
        elif row["last_id"] < self.last_id:  # a later read has overtaken this one
            return
        else:
            if not self.exists:
                self.order, self.created_at = order_in(row), row["created_at"]
            for last_id, packed in row["batches"]:
                if int(last_id) > self.last_id:
                    self._add_all(packed)
            self.last_id, (self.ending, self.usage) = row["last_id"], unpack_ending(row)
            self.exists, self.is_open = True, row["status"] == "running"
        if not self.is_open:
            self.let_go()
            self.close()

    def _add_all(self, packed: str) -> None:
        for entry in unpack_entries(packed):
            if entry.type == "reset":
                self.entries, self.size = [], 0
            self.add(entry)


class Mirrors:
    """Those of one event loop, which share a connection to listen on."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self.watch = Watch(board.database, EVENTS, self.refresh)

    async def refresh(self, mirrors: list[Mirror]) -> None:
        seen = [mirror.last_id if mirror.with_events else _ALL_SEEN for mirror in mirrors]
        rows = await self._board.read([mirror.run_id for mirror in mirrors], seen)
        for place, mirror in enumerate(mirrors):
            mirror.apply(rows.get(place))

    async def aclose(self) -> None:
        await self.watch.aclose()
