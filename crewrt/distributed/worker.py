"""A worker: Temporal hands it a run's id, and it advances that run until it ends or pauses."""

import asyncio
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from crewrt.extras import needs_extra

try:
    from temporalio import activity
    from temporalio.exceptions import ApplicationError
    from temporalio.worker import Worker
except ImportError as error:
    raise ImportError(needs_extra("A worker", "temporal", error)) from error

from crewrt.distributed.board import STOPS, order_in
from crewrt.distributed.outbox import DISPLACED, Courier, Outbox
from crewrt.distributed.watch import Watch
from crewrt.distributed.workflow import ADVANCE, RunWorkflow
from crewrt.errors import (
    ConfigurationError,
    CrewrtError,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    StoreUnavailableError,
)
from crewrt.flow.persistence import flow_id_of
from crewrt.logs import logger
from crewrt.runnable import Starter
from crewrt.runtime.run import Run
from crewrt.runtime.scope import in_service
from crewrt.runtime.step import describe
from crewrt.server.answers import as_answer
from crewrt.server.callers import Refusal
from crewrt.server.catalog import Catalog, Order
from crewrt.server.ending import Ending
from crewrt.server.recorded import recorded_entries
from crewrt.server.wire import Entry
from crewrt.state.config import shared_store
from crewrt.state.history import RuntimeState
from crewrt.threads import call_user, in_thread
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.distributed.fleet import Fleet

MOST_TRIES = 50
"""A run that has lost this many workers in a row is probably what kills them."""

OVERDUE_SECONDS = 10


async def run_worker(
    fleet: "Fleet",
    targets: Mapping[str, Any] | Iterable[Any],
    *,
    context_for: Callable[..., Any] | None = None,
    max_runs: int = 500,
    drain_seconds: float = 8,
    on_ready: Callable[[], object] | None = None,
) -> None:
    """Work until cancelled. Runs that are still going `drain_seconds` after that pass to other workers."""
    advancer = Advancer(fleet, await in_thread(Catalog, targets, fleet.checkpoint), context_for)
    await fleet.board.prepare()
    worker = Worker(
        await fleet.client(),
        task_queue=await fleet.in_temporal(fleet.task_queue),
        workflows=[RunWorkflow],
        activities=[advancer.advance],
        max_concurrent_activities=max_runs,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),  # how long an answer waits for a dead worker
        max_heartbeat_throttle_interval=timedelta(seconds=0.1),
        graceful_shutdown_timeout=timedelta(seconds=drain_seconds),
    )
    try:
        async with worker:
            if on_ready:
                on_ready()
            await _wake_the_overlooked(fleet)
    finally:
        await advancer.aclose()


async def _wake_the_overlooked(fleet: "Fleet") -> None:
    """A client saves a run or an answer, then tells Temporal. This covers for one that stopped between the two."""
    while True:
        try:
            for run_id in await fleet.board.overdue(fleet.task_queue, OVERDUE_SECONDS):
                await fleet.wake(run_id, fleet.task_queue)
        except CrewrtError as error:
            logger().warning("runs_not_woken", reason=str(error))
        await asyncio.sleep(OVERDUE_SECONDS / 2)


class Advancer:
    def __init__(self, fleet: "Fleet", catalog: Catalog, context_for: Callable[..., Any] | None) -> None:
        self._fleet, self._catalog, self._context_for = fleet, catalog, context_for
        self._board = fleet.board
        self._courier = Courier(self._board)
        self._stops = Watch(self._board.database, STOPS, self._stop_displaced)

    async def aclose(self) -> None:
        await self._stops.aclose()
        await self._courier.aclose()

    @activity.defn(name=ADVANCE)
    async def advance(self, run_id: str) -> str:
        """Return the run's status. An exception has Temporal try again, on any worker."""
        beating = asyncio.create_task(_beat())
        in_service.set(True)
        shared_store.set(self._fleet.checkpoint)
        try:
            return await self._advance(run_id)
        except Exception as error:
            logger().warning("attempt_given_up", run_id=run_id, reason=describe(error))
            failure = ApplicationError(type(error).__name__)  # its text may hold the run's data
        finally:
            beating.cancel()
        raise failure

    async def _advance(self, run_id: str) -> str:
        refusal: Exception = RunConflictError("A later attempt holds the run.")
        if row := await self._take(run_id):
            try:
                ended_as = await self._attempt(row)
                await self._fleet.pass_turn(row)
                return ended_as
            except RunConflictError as error:
                refusal = error
        standing = await self._board.standing(run_id)
        if row and not standing:  # it was deleted while this attempt began its journal
            await self._fleet.erase_journal(run_id)
        status: str = standing.get("status", "cancelled")
        if status == "running":
            if (turn := await self._board.next_turn(run_id)) and turn["run_id"] != run_id:
                return "queued"  # the turn before it wakes it, so it holds no worker's slot meanwhile
            raise refusal
        if status == "cancelled":
            await self._fleet.close_journal(run_id)
        return status

    async def _take(self, run_id: str) -> Any:
        """The runs on a persisted id stand in line, so none overtakes one that is passing to another worker."""
        scheduled_at = activity.info().current_attempt_scheduled_time
        row = await self._board.take(run_id, scheduled_at)
        if row and row["session"] is None:
            with suppress(Refusal):  # an unknown name fails the attempt
                target = self._catalog.targets[self._catalog.name_for(order_in(row).name)]
                if getattr(target, "persistence", None):
                    await self._board.join_line(row, f"{target.run_name}\t{flow_id_of(run_id) or run_id}")
                    return await self._board.take(run_id, scheduled_at)
        return row

    async def _attempt(self, row: Any) -> str:
        order = order_in(row)
        outbox = Outbox(self._courier, row["run_id"], row["attempt"], row["last_id"], detailed=order.detailed)
        try:
            job = (await self._starter(row, order, outbox))(outbox)
        except StoreUnavailableError:
            raise
        except RunCancelledError:
            ending = Ending("cancelled")
        except Exception as error:
            logger().error("run_failed", run_id=outbox.run_id, exc_info=error)
            ending = Ending("failed", error=describe(error))
        else:
            assert isinstance(job, Run)
            ending = await self._see_through(job, outbox)
        await outbox.end(ending, total_usage(getattr(outbox.step, "charges", ())))
        return ending.status

    async def _starter(self, row: Any, order: Order, outbox: Outbox) -> Starter:
        run_id, catalog = outbox.run_id, self._catalog
        if row["tries"] > MOST_TRIES:
            raise ConfigurationError(
                f"The run was cut off {MOST_TRIES} times. See why its workers die, then resume it."
            )
        order = order.renamed(catalog.name_for(order.name))
        state = await self._saved(run_id) if row["attempt"] > 1 else None
        if state and state.status == "cancelled":  # through its checkpoint
            raise RunCancelledError
        if row["tries"] > 1 and row["last_id"]:  # the last worker's final events may be lost, or never be completed
            outbox.add(Entry.of("reset", run_id=run_id))
            for entry in recorded_entries(state, detailed=order.detailed) if state else ():
                outbox.add(entry)
        target, context = await catalog.instance(order), await self._context(order)
        if state is None:
            return catalog.starter(target, order, context, json.loads(row["request"]), run_id)
        given = json.loads(row["answers"] or "{}")
        answers = {asked.id: as_answer(asked, given[asked.id]) for asked in state.requests if asked.id in given}

        async def is_still_ours() -> bool:
            return bool((await self._board.standing(run_id)).get("attempt") == row["attempt"])

        # Temporal has given up on the last holder. If that one is only frozen, this fences it off.
        return target.resumer(run_id, answers, is_still_ours, catalog.live_options(order, context))

    async def _saved(self, run_id: str) -> RuntimeState | None:
        try:
            return await RuntimeState.load(self._fleet.checkpoint, run_id)
        except RunNotFoundError:
            return None

    async def _context(self, order: Order) -> Any:
        if self._context_for is None and order.has_context:
            raise ConfigurationError("The run's caller has a context, which is never stored. Give workers context_for.")
        return self._context_for and await call_user(self._context_for, order.owner)

    async def _see_through(self, job: Run, outbox: Outbox) -> Ending:
        self._stops.add(job.run_id, (job, outbox.attempt))
        try:
            await asyncio.wait([job.task, outbox.outcome], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._stops.discard(job.run_id, (job, outbox.attempt))
            if not job.task.done():  # this worker is shutting down, or can't report any more
                job.stop("interrupted")
                await asyncio.wait([job.task])
            error = None if job.task.cancelled() else job.task.exception()
        has_lost_claim = not hasattr(job, "journal") or job.journal.is_broken
        if isinstance(error, StoreUnavailableError) or (isinstance(error, RunConflictError) and has_lost_claim):
            raise error
        if job.status_if_cancelled == "interrupted":
            raise RunConflictError(DISPLACED)
        return Ending.of(job.task, job.run_id)

    async def _stop_displaced(self, attempts: list[tuple[Run, int]]) -> None:
        standings = await self._board.standings([job.run_id for job, _ in attempts])
        for job, attempt in attempts:
            if standings.get(job.run_id, {}).get("attempt") != attempt:
                job.stop("interrupted")


async def _beat() -> None:
    timeout = activity.info().heartbeat_timeout
    while timeout:
        await asyncio.sleep(timeout.total_seconds() / 4)
        activity.heartbeat()
