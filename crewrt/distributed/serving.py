"""A server replica's view of the fleet: it starts, follows, answers and cancels runs, and runs none itself."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from crewrt.distributed.board import order_in
from crewrt.distributed.mirror import Mirror
from crewrt.errors import RunNotFoundError
from crewrt.logs import logger
from crewrt.server.callers import Caller, Refusal, prefix_of
from crewrt.server.catalog import Catalog, Order
from crewrt.server.ending import Ending
from crewrt.server.runs import Runs
from crewrt.server.schemas import ListRuns
from crewrt.server.served import ServedRun
from crewrt.server.settings import ServerSettings
from crewrt.usage import Charge, UsageMetrics

if TYPE_CHECKING:
    from crewrt.distributed.fleet import Fleet


class HandedRun(ServedRun):
    feed: Mirror

    def __init__(self, mirror: Mirror, order: Order, catalog: Catalog) -> None:
        super().__init__(mirror.run_id, order, catalog, mirror)
        self.created_at = mirror.created_at

    @property
    def ending(self) -> Ending:
        return self.feed.ending

    @property
    def charges(self) -> Sequence[Charge]:
        calls = [entry.fields() for entry in self.feed.entries if entry.type == "llm_call_completed"]
        return [(call["model"], UsageMetrics(**call["usage"])) for call in calls]


class HandedRuns(Runs):
    def __init__(self, fleet: "Fleet", targets: Mapping[str, Any] | Iterable[Any], settings: ServerSettings) -> None:
        super().__init__(Catalog(targets, fleet.checkpoint), settings)
        self._fleet = fleet
        self._attached: set[ServedRun] = set()
        self._cancelling: set[asyncio.Task[None]] = set()

    async def _start(self, caller: Caller, order: Order, request: Mapping[str, Any], run_id: str) -> ServedRun:
        target, order = await self.catalog.instance(order), replace(order, has_context=caller.context is not None)
        self._admit()
        self.catalog.starter(target, order, None, request, run_id)  # refuses at once what a worker would
        await self._fleet.hand_over(run_id, order, request, self.settings.max_runs)
        run = await self.find(caller, run_id)
        if order.attached:
            self._attached = {each for each in self._attached if each.feed.is_open} | {run}
        return run

    async def summaries(self, caller: Caller, query: ListRuns) -> list[dict[str, Any]]:
        found = []
        for row in await self._fleet.board.newest(prefix_of(caller.owner), query):
            if name := self._served_name(order_in(row)):
                known = {key: row[key] for key in ("run_id", "status", "created_at")}
                found.append({**known, "name": name, "kind": self.catalog.targets[name].run_kind})
        return found

    async def resume(self, caller: Caller | None, run: ServedRun, answers: Mapping[str, Any]) -> None:
        assert isinstance(run, HandedRun)
        self._admit()
        await self._fleet.reopen(run.feed, answers)
        await run.feed.load()

    async def cancel(self, run: ServedRun) -> ServedRun:
        assert isinstance(run, HandedRun)
        await self._fleet.cancel(run.id)
        await run.feed.load()
        return run

    def abandon(self, run: ServedRun) -> None:
        self._attached.discard(run)
        if run.status == "running":
            self._cancelling.add(task := asyncio.create_task(self._cancel_abandoned(run)))
            task.add_done_callback(self._cancelling.discard)

    async def open(self) -> None:
        await self._fleet.board.prepare()
        await self._fleet.client()

    async def drain(self) -> None:
        """Only runs that live on a connection to this replica are waited for. Other clients reconnect elsewhere."""
        self.is_draining, deadline = True, time.monotonic() + self.settings.drain_seconds
        for run in list(self._attached):
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    while run.feed.is_open:
                        await run.feed.change()
            self.abandon(run)
        await asyncio.gather(*self._cancelling)

    async def _cancel_abandoned(self, run: ServedRun) -> None:
        try:
            await self.cancel(run)
        except Exception as error:
            logger().warning("run_not_cancelled", run_id=run.id, reason=str(error))

    async def _find(self, run_id: str) -> ServedRun | None:
        run = self._in_memory(run_id)
        mirror = run.feed if isinstance(run, HandedRun) else self._fleet.mirror(run_id, with_events=True)
        try:
            await mirror.load()
        except RunNotFoundError:
            self._forget(run_id)
            return await self._find(run_id) if run else None
        if (name := self._served_name(mirror.order)) is None:
            return None
        run = run or HandedRun(mirror, mirror.order.renamed(name), self.catalog)
        self.keep(run)
        return run

    def _served_name(self, order: Order) -> str | None:
        with suppress(Refusal):
            return self.catalog.name_for(order.name)
        return None
