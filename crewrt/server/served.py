"""One run as the server knows it, across its pauses and restarts."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, Self

from crewrt.runnable import Starter
from crewrt.runtime.journal import Status
from crewrt.runtime.run import Run
from crewrt.runtime.scope import active_scope, in_service
from crewrt.server.catalog import Catalog, Order
from crewrt.server.ending import Ending
from crewrt.server.feed import Feed
from crewrt.server.recorded import recorded_feed
from crewrt.state.history import RuntimeState
from crewrt.usage import Charge, total_usage


class ServedRun:
    job: Run | None = None
    """The attempt that is going on in this process."""
    recorded_length = -1
    """How many records its journal had, if it was rebuilt from that and has not run since."""

    context: Any = None
    """Kept while it may go on, for a resume by someone other than its owner."""

    def __init__(self, id: str, order: Order, catalog: Catalog, feed: Feed | None = None) -> None:
        self.id, self.order = id, order
        self.target, self.checkpoint = catalog.targets[order.name], catalog.checkpoint_of(order.name)
        self.feed = feed or Feed(detailed=order.detailed)
        self._ending = Ending("running")
        self.created_at = time.time()
        self._charges: Sequence[Charge] = ()

    @classmethod
    def from_journal(cls, state: RuntimeState, order: Order, catalog: Catalog, created_at: float) -> Self:
        run = cls(state.run_id, order, catalog, recorded_feed(state, detailed=order.detailed))
        run.created_at, run.recorded_length = created_at, len(state.records)
        run._charges = [(step.label, step.usage) for step in state.steps.values() if step.kind == "llm"]
        run._ending = Ending(state.status, state.output, requests=state.requests if state.status == "paused" else [])
        if state.status == "failed":
            run.ending.error = "Error: The cause is in the log of the process that ran it."
        if state.status not in ("running", "interrupted"):
            run.end(run.ending)
        return run

    @property
    def ending(self) -> Ending:
        """Of its latest attempt."""
        return self._ending

    @property
    def status(self) -> Status:
        return "running" if self.job else self.ending.status

    @property
    def charges(self) -> Sequence[Charge]:
        return getattr(self.feed.step, "charges", self._charges)

    @property
    def can_be_dropped(self) -> bool:
        return not self.job and (self.status != "paused" or bool(self.checkpoint))

    def matches(self, state: RuntimeState) -> bool:
        """Whether the store has nothing newer."""
        if self.status != state.status or self.recorded_length not in (-1, len(state.records)):
            return False
        return self.status != "paused" or {each.id for each in self.ending.requests} == {
            each.id for each in state.requests
        }

    async def still_waits(self) -> bool:
        """Asked as it is claimed, since another request or process may have cancelled it meanwhile."""
        infos = await self.checkpoint.store.list_runs(self.id) if self.checkpoint else []
        return any(info.run_id == self.id and info.status in ("paused", "failed", "interrupted") for info in infos)

    def launch(self, start: Starter, on_end: Callable[[Self], None]) -> None:
        context = copy_context()
        context.run(in_service.set, True)
        context.run(active_scope.set, None)
        job = context.run(start, self.feed)
        assert isinstance(job, Run)
        self.job, self.feed.is_open, first_id = job, True, self.feed.last_id

        def ended(task: asyncio.Task[Any]) -> None:
            self.job = None
            if self.feed.last_id == first_id and not task.cancelled() and task.exception():
                self.feed.close()  # it never began, and `begun` raises why
            else:
                ending, self._charges, self.recorded_length = Ending.of(task, self.id), self.charges, -1
                ending.status = job.status_if_cancelled if task.cancelled() else ending.status
                self.end(ending)
            on_end(self)

        job.task.add_done_callback(ended)

    async def begun(self) -> None:
        """Wait until the attempt that was just launched holds its claim, or raise why it can't."""
        assert self.job is not None
        task, first_id = self.job.task, self.feed.last_id
        await self.feed.change()
        if self.feed.last_id == first_id:
            task.result()

    def end(self, ending: Ending) -> None:
        self._ending = ending
        if self.checkpoint:
            ending.pending = None
        if ending.status in ("completed", "cancelled"):
            self.context = None
        self.feed.add(ending.entry(self.id, total_usage(self._charges), detailed=self.order.detailed))
        self.feed.close()

    def summary(self) -> dict[str, Any]:
        name, kind = self.order.name, self.target.run_kind
        return {"run_id": self.id, "name": name, "kind": kind, "status": self.status, "created_at": self.created_at}

    def view(self, *, detailed: bool) -> dict[str, Any]:
        ending = Ending("running") if self.job else self.ending
        progress = {"usage": total_usage(self.charges).model_dump(), "last_event_id": str(self.feed.last_id)}
        return {**self.summary(), "session": self.order.session, **ending.fields(detailed=detailed), **progress}
