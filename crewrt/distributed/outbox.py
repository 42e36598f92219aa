"""A worker's events on their way to the board. One transaction carries those of all its runs."""

import asyncio
from contextvars import Context

from crewrt import events
from crewrt.distributed.board import Board, pack_ending
from crewrt.errors import RunConflictError
from crewrt.server.ending import Ending
from crewrt.server.feed import Feed
from crewrt.server.wire import Entry
from crewrt.usage import UsageMetrics

PACE_SECONDS = 0.02
"""The least time between two writes, which bounds the rows that a fast model makes."""
DISPLACED = "The run was cancelled, or taken over by another worker."


class Outbox(Feed):
    """It keeps only what has yet to be written."""

    def __init__(self, courier: Courier, run_id: str, attempt: int, last_id: int, *, detailed: bool) -> None:
        super().__init__(detailed=detailed, last_id=last_id)
        self._courier, self.run_id, self.attempt, self.written_id = courier, run_id, attempt, last_id
        self.ending: tuple[str | None, str | None] = None, None
        self.outcome: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        """Done once the ending is written, or with the error that has stopped the writing."""

    def hear(self, event: events.BaseEvent) -> None:
        super().hear(event)
        self.prompts.clear()

    def add(self, entry: Entry) -> None:
        if not self.outcome.done():
            super().add(entry)
            self._courier.call_for(self)

    async def end(self, ending: Ending, usage: UsageMetrics) -> None:
        self.add(ending.entry(self.run_id, usage, detailed=self.encoder.detailed))
        self.ending = ending.status, pack_ending(ending, usage)
        if error := await asyncio.shield(self.outcome):
            raise error


class Courier:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._waiting: set[Outbox] = set()
        self._task: asyncio.Task[None] | None = None

    def call_for(self, outbox: Outbox) -> None:
        self._waiting.add(outbox)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._carry(), name="crewrt events", context=Context())

    async def aclose(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    async def _carry(self) -> None:
        while self._waiting:
            # All workers lock rows in one order, so they can't deadlock.
            boxes, self._waiting = sorted(self._waiting, key=lambda box: box.run_id), set()
            await self._write([box for box in boxes if not box.outcome.done()])
            await asyncio.sleep(PACE_SECONDS)

    async def _write(self, boxes: list[Outbox]) -> None:
        reports = [(box.run_id, box.attempt, box.written_id, box.entries, *box.ending) for box in boxes]
        for box in boxes:
            box.written_id, box.entries = box.last_id, []
        errors: list[Exception | None]
        try:
            refusal = RunConflictError(DISPLACED)
            errors = [None if is_done else refusal for is_done in await self._board.report(reports)]
        except Exception as failure:
            errors = [failure] * len(boxes)
        for box, report, error in zip(boxes, reports, errors, strict=True):
            if error or report[-1]:
                box.outcome.set_result(error)
