"""The Run, which holds all that changes during one kickoff."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.errors import HumanFeedbackPending, NestingLimitError
from crewrt.events.bus import Audience, event_bus
from crewrt.logs import standard_logger
from crewrt.runtime.journal import Journal, Status
from crewrt.runtime.scope import Scope, active_scope, current_scope
from crewrt.runtime.step import Pause, Step
from crewrt.threads import running_loop

if TYPE_CHECKING:
    from crewrt.runtime.answers import HumanRequest


DEEPEST_NESTING = 50

type Opening[T] = Callable[[], Awaitable[tuple[Journal, Step[T]]]]
"""Claims a run's journal and plans its top step."""


class Run:
    """One kickoff or resume in progress. `event_bus.runs()` lists them."""

    task: asyncio.Task[Any]
    journal: Journal
    depth = 0
    callers: tuple[tuple[str, str], ...] = ()
    """The name and id of each run from inside which it was started."""
    tool_cache: Any = None
    has_budget = False
    held_until: Mapping[str, float] = {}
    """Guests that user code had cancelled, by path. Until then they do nothing new, as it may cancel them again."""
    is_ending = False
    """Its outcome is settled, and is being saved."""
    status_if_cancelled: Status = "cancelled"

    def __init__(self, run_id: str, name: str, opening: Opening[Any]) -> None:
        self.run_id: str = run_id
        self.name: str = name
        if host := current_scope():
            self.depth, self.callers = depth_below(host), (*host.run.callers, (host.run.name, host.run.run_id))
        self.started_at = time.time()
        self.seq = 0
        self.cancelled = False
        self.requests: list[HumanRequest] = []
        self.loop = asyncio.get_running_loop()
        token = active_scope.set(None)  # neither this run nor its handlers belong to the step that starts it
        self.audience = Audience(event_bus)
        self.task = asyncio.create_task(self._drive(opening), name=f"crewrt run {run_id}")
        active_scope.reset(token)
        event_bus.own(self)

    def cancel(self) -> None:
        self.cancelled = True
        if running_loop() is self.loop:
            self.task.cancel()
        else:
            self.loop.call_soon_threadsafe(self.task.cancel)

    def stop(self, status: Status) -> None:
        """Cancel it unless its outcome is settled. `interrupted` leaves it on record as still to be finished."""
        if not self.is_ending:
            self.status_if_cancelled = status
            self.cancel()

    async def _drive[T](self, opening: Opening[T]) -> T:
        self.journal, step = await opening()
        del opening
        root = Scope.root(self)
        if standard_logger.isEnabledFor(logging.INFO):
            from crewrt.runtime.progress import EventLog

            root.observers = (EventLog(),)
        try:
            return await self._perform(root, step)
        except Pause:
            if step.observed():
                step.emit(events.RunPausedEvent, requests=self.requests)
            return step.pause_result(self._pending())
        finally:
            if not self.cancelled:
                await self.audience.catch_up()

    async def _perform[T](self, root: Scope, step: Step[T]) -> T:
        status: Status = "failed"
        try:
            result = await step.perform(root, step.kind)
            status = "completed"
        except Pause:
            status = "paused"
            raise
        except asyncio.CancelledError:
            status = self.status_if_cancelled
            self.cancelled = True
            raise
        finally:
            self.is_ending = True
            await self.journal.close(status)
        return result

    def _pending(self) -> HumanFeedbackPending:
        in_memory = self.journal.claim is None
        requests = sorted(self.requests, key=lambda request: (len(request.path), request.path))
        handle = "pending" if in_memory else "pending.run_id"
        return HumanFeedbackPending(
            f"Run {self.run_id!r} is paused, waiting for a person: {', '.join(r.kind for r in requests)}. "
            f"Catch this as `pending`, read pending.requests, then call resume({handle}, answers={{request.id: ...}}).",
            run_id=self.run_id,
            requests=requests,
            journal=self.journal if in_memory else None,
        )

    def __repr__(self) -> str:
        return f"Run(run_id={self.run_id!r}, name={self.name!r})"


def depth_below(host: Scope) -> int:
    """How many kickoffs would lie around one that starts here. Too many are fatal, or each level would try again."""
    depth = host.run.depth + host.path.count("/inner.") + 1
    if depth > DEEPEST_NESTING:
        raise NestingLimitError(
            f"Run {host.run.name!r} nests runs over the limit of {DEEPEST_NESTING} levels. Look for a tool, hook or "
            "flow method that starts what it is part of, and give it a way to stop."
        )
    return depth


def new_run_id() -> str:
    return os.urandom(16).hex()
