"""The server's runs: start, find, answer and cancel them, within its limits."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from crewrt.errors import CrewrtError, RunConflictError, RunNotFoundError
from crewrt.logs import logger
from crewrt.runnable import Starter
from crewrt.server.callers import Caller, Refusal, prefix_of
from crewrt.server.catalog import Catalog, Order
from crewrt.server.ending import Ending
from crewrt.server.schemas import ListRuns
from crewrt.server.served import ServedRun
from crewrt.server.settings import ServerSettings
from crewrt.state.config import CheckpointConfig
from crewrt.state.history import RuntimeState
from crewrt.state.store import RunInfo
from crewrt.threads import call_user


class Runs:
    """They run in this process."""

    def __init__(self, catalog: Catalog, settings: ServerSettings) -> None:
        self.catalog, self.settings = catalog, settings
        self.is_draining = False
        self.live: dict[str, ServedRun] = {}
        self._kept: dict[str, tuple[ServedRun, int]] = {}
        """Those at rest, oldest first, each with its size."""
        self._kept_bytes = 0
        self._being_cancelled: list[str] = []

    async def start(
        self, caller: Caller, order: Order, request: Mapping[str, Any], run_id: str | None = None
    ) -> ServedRun:
        self.catalog.check_inputs(caller, order.name, request.get("inputs") or ())
        return await self._start(caller, order, request, self.catalog.new_run_id(order, request, run_id))

    async def _start(self, caller: Caller, order: Order, request: Mapping[str, Any], run_id: str) -> ServedRun:
        target, sessions = await self.catalog.instance(order), self.catalog.sessions
        session_in_memory = None if self.catalog.checkpoint_of(order.name) else order.session
        if session_in_memory:
            await sessions.check_size(self.settings.max_session_bytes)
        self._admit()  # nothing waits between this and the launch, so the checks hold
        if not self._make_room(for_more=1):
            raise Refusal(429, "too_many_runs", "Too many runs are waiting for answers. Answer or cancel some.")
        run = ServedRun(run_id, order, self.catalog)
        if self._in_memory(run.id):
            raise Refusal(409, "conflict", f"You have a run {run_id!r} already.")
        if session_in_memory:
            orders = (each.order for each in self._all() if not each.can_be_dropped)
            in_use = ((each.owner, each.session) for each in orders if each.session)
            sessions.make_room(order.owner, session_in_memory, self.settings.max_sessions, in_use)
        run.context, run.feed.size = caller.context, len(str(request))
        await self._launch(run, self.catalog.starter(target, order, run.context, request, run.id))
        return run

    @asynccontextmanager
    async def attached(self, caller: Caller, order: Order, request: Mapping[str, Any]) -> AsyncIterator[ServedRun]:
        """A run that is cancelled if it is still going when the block is left."""
        run = await self.start(caller, order, request)
        try:
            yield run
        finally:
            self.abandon(run)

    def abandon(self, run: ServedRun) -> None:
        if run.job:
            run.job.stop("cancelled")

    async def find(self, caller: Caller, run_id: str) -> ServedRun:
        run = await self._find(run_id) if run_id.startswith(prefix_of(caller.owner)) else None
        if run is None:
            raise Refusal(404, "not_found", "There is no such run.")
        return run

    async def follow(self, caller: Caller, run_id: str) -> ServedRun:
        """A run that a restart cut off, and that lacked its context, goes on when its owner comes back."""
        run = await self.find(caller, run_id)
        if run.status == "interrupted" and not run.order.attached and caller.owner == run.order.owner:
            with suppress(CrewrtError):
                await self.resume(caller, run, {})
        return run

    async def summaries(self, caller: Caller, query: ListRuns) -> list[dict[str, Any]]:
        prefix = prefix_of(caller.owner)
        found = [run.summary() for run in self._all() if run.id.startswith(prefix) and not run.checkpoint]
        for config in self.catalog.checkpoints():
            found += await self._stored_summaries(config, prefix, query)
        chosen = sorted(filter(query.takes, found), key=lambda each: -each["created_at"])[: query.limit]
        for each in chosen:
            if each["name"] is None and (known := self._in_memory(each["run_id"]) or await self._find(each["run_id"])):
                each["name"] = known.order.name
        return chosen

    async def _stored_summaries(self, config: CheckpointConfig, prefix: str, query: ListRuns) -> list[dict[str, Any]]:
        """A name is None where several that are served could have made the run."""
        depth = query.limit
        while True:
            found = []
            for info in (infos := await config.store.list_runs(prefix, depth)):
                if names := self.catalog.names_of(info.kind, info.name):
                    where = {"run_id": info.run_id, "name": names[0] if len(names) == 1 else None, "kind": info.kind}
                    found.append({**where, "status": info.status, "created_at": info.created_at.timestamp()})
            if len(infos) < depth or sum(map(query.takes, found)) >= query.limit:
                return found
            depth *= 10

    async def resume(self, caller: Caller | None, run: ServedRun, answers: Mapping[str, Any]) -> None:
        target, context = await self.catalog.instance(run.order), await self._context_of(run, caller)
        self._admit()
        if run.status != "paused" and not (run.checkpoint and run.status in ("failed", "interrupted")):
            raise Refusal(409, "conflict", f"The run is {run.status}, so it takes no answers.")
        if run.id in self.live or run.id in self._being_cancelled:
            raise Refusal(409, "conflict", "Another request is resuming or cancelling the run.")
        handle = run.ending.pending or run.id  # a pause that is stored nowhere carries its journal
        options = self.catalog.live_options(run.order, context)
        await self._launch(run, target.resumer(handle, answers, run.still_waits, options))

    async def _context_of(self, run: ServedRun, caller: Caller | None) -> Any:
        owner = run.order.owner
        if caller is not None and caller.owner == owner:
            return caller.context
        if owner is None or self.settings.context_for is None:
            return run.context
        return await call_user(self.settings.context_for, owner)

    async def cancel(self, run: ServedRun) -> ServedRun:
        """Returns it as it now stands."""
        self._being_cancelled.append(run.id)
        try:
            if job := run.job:
                job.stop("cancelled")
                await asyncio.wait([job.task])
            if run.checkpoint and run.status not in ("completed", "failed"):
                with suppress(RunNotFoundError):  # it was stopped before it was saved
                    # It is refused if another process holds the run, which may also have just ended it.
                    if await run.checkpoint.cancel(run.id) != "cancelled":
                        return await self._find(run.id) or run
        finally:
            self._being_cancelled.remove(run.id)
        if run.status in ("paused", "interrupted", "running"):
            run.end(Ending("cancelled"))
        return run

    async def open(self) -> None:
        """Go on with what the last process left unfinished."""
        for config in self.catalog.checkpoints():
            for info in reversed(await config.list_runs(status="interrupted")):  # a session's turns keep their order
                try:
                    if (run := await self._find(info.run_id)) and not run.order.attached:
                        await self.resume(None, run, {})
                except RunConflictError:  # another server was quicker
                    pass
                except Exception as error:
                    logger().warning("run_not_continued", run_id=info.run_id, reason=str(error))

    async def drain(self) -> None:
        self.is_draining = True
        if tasks := [run.job.task for run in self.live.values() if run.job]:
            await asyncio.wait(tasks, timeout=self.settings.drain_seconds)
            for run in self.live.values():
                if run.job:
                    run.job.stop("interrupted" if run.checkpoint and not run.order.attached else "cancelled")
            await asyncio.wait(tasks)

    def _admit(self) -> None:
        if self.is_draining:
            raise Refusal(503, "shutting_down", "The server is shutting down. Try again shortly.")
        if len(self.live) >= self.settings.max_runs:
            raise Refusal(429, "too_many_runs", f"{self.settings.max_runs} runs are going. Try again shortly.")

    async def _launch(self, run: ServedRun, start: Starter) -> None:
        run.launch(start, self.keep)
        self._forget(run.id)
        self.live[run.id] = run
        try:
            await run.begun()
        except asyncio.CancelledError:
            if run.order.attached:
                self.abandon(run)
            raise

    def keep(self, run: ServedRun) -> None:
        self.live.pop(run.id, None)
        self._forget(run.id)
        if run.order.session:
            self.catalog.sessions.note_turn(run.order.owner, run.order.session)
        if run.feed.entries:
            self._kept[run.id] = run, run.feed.size
            self._kept_bytes += run.feed.size
            self._make_room(for_more=0)

    def _make_room(self, for_more: int) -> bool:
        """Drop the oldest, but never the newest, or a paused one that is stored nowhere else."""
        most, most_bytes = self.settings.max_retained, self.settings.max_retained_bytes
        while len(self._kept) + for_more > most or self._kept_bytes > most_bytes:
            oldest = next((run for run, _ in self._kept.values() if run.can_be_dropped), None)
            if oldest is None or (not for_more and oldest.id == next(reversed(self._kept))):
                return False
            self._forget(oldest.id)
        return True

    def _forget(self, run_id: str) -> None:
        self._kept_bytes -= self._kept.pop(run_id, (None, 0))[1]

    def _all(self) -> Iterator[ServedRun]:
        yield from self.live.values()
        yield from (run for run, _ in self._kept.values())

    def _in_memory(self, run_id: str) -> ServedRun | None:
        return self.live.get(run_id) or self._kept.get(run_id, (None,))[0]

    async def _find(self, run_id: str) -> ServedRun | None:
        """The store has the last word on a run that is not going here, since another process may have moved it on."""
        run = self._in_memory(run_id)
        if run and (run.job or not run.checkpoint):
            return run
        for config in [run.checkpoint] if run and run.checkpoint else self.catalog.checkpoints():
            with suppress(RunNotFoundError):
                info, header, records = await config.store.read(run_id)
                state, run = RuntimeState(header, records, info.status), self._in_memory(run_id)
                return run if run and (run.job or run.matches(state)) else self._rebuilt(state, info, config)
        return None

    def _rebuilt(self, state: RuntimeState, info: RunInfo, config: CheckpointConfig) -> ServedRun | None:
        names = self.catalog.names_of(info.kind, info.name)
        names = [name for name in names if getattr(self.catalog.checkpoint_of(name), "store", 0) is config.store]
        order = Order.of(state) or Order(names[0] if names else "", detailed=True, attached=True)
        if order.name not in names:
            return None
        run = ServedRun.from_journal(state, order, self.catalog, info.created_at.timestamp())
        self.keep(run)
        return run
