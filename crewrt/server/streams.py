"""Turn `x.stream(...)` into what any web framework can send."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from contextvars import copy_context
from typing import Any

from anyio import CancelScope

from crewrt.errors import ConfigurationError
from crewrt.logs import logger
from crewrt.runtime.jobs import Job
from crewrt.runtime.scope import Pieces, in_service
from crewrt.runtime.step import describe
from crewrt.runtime.stream import RunStream
from crewrt.server.ending import Ending
from crewrt.server.wire import Encoder, Entry

SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
HEARTBEAT = b": heartbeat\n\n"


def sse_events(run: RunStream[Any], *, heartbeat_seconds: float = 15, detailed: bool = False) -> AsyncGenerator[bytes]:
    """The body of a server-sent event stream. Reading it starts the run, and closing it cancels the run."""
    if heartbeat_seconds <= 0:
        raise ConfigurationError(f"heartbeat_seconds must be more than 0, but is {heartbeat_seconds}.")
    return _frames(_batches(run, heartbeat_seconds, detailed))


async def json_events(run: RunStream[Any], *, detailed: bool = False) -> AsyncGenerator[str]:
    """Each event as JSON text, for a WebSocket. Reading it starts the run, and closing it cancels the run."""
    async with aclosing(_batches(run, None, detailed)) as batches:
        async for entries in batches:
            for entry in entries:
                for text in entry.as_json():
                    yield text


async def _frames(batches: AsyncGenerator[list[Entry]]) -> AsyncGenerator[bytes]:
    next_id = 1
    async with aclosing(batches):
        async for entries in batches:
            for entry in entries:
                entry.first_id, next_id = next_id, next_id + entry.count
            yield "".join([entry.as_sse() for entry in entries]).encode() or HEARTBEAT


async def _batches(run: RunStream[Any], patience: float | None, detailed: bool) -> AsyncGenerator[list[Entry]]:
    """An empty batch means that nothing came in time. The last one says how the run ended."""
    try:
        job = _start_without_console(run)
    except Exception as error:  # the response has begun, so this too must be an event
        logger().error("run_failed", exc_info=error)
        await run.aclose()
        yield [Ending("failed", error=describe(error)).entry("", run.token_usage, detailed=detailed)]
        return
    encoder, reader = Encoder(detailed=detailed), _Reader(job)
    try:
        reader.note()
        while (items := await run.read(patience)) is not None:
            yield _entries(items, encoder)
            reader.note()
    finally:
        reader.forget()
        # Starlette cancels again at each wait, which would cut short the `finally` blocks of the run's tools.
        with CancelScope(shield=True):
            await run.aclose()
    yield [Ending.of(job.task, job.run_id).entry(job.run_id, run.token_usage, detailed=detailed)]


class _Reader:
    """Cancels the run when the task that reads it ends. Starlette drops a generator without closing it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._task: asyncio.Task[Any] | None = None
        self._is_watched = False

    def note(self) -> None:
        """A task counts from its second read, since `wait_for(anext(...))` makes a new one for each."""
        if (task := asyncio.current_task()) is not self._task:
            self.forget()
            self._task = task
        elif task and not self._is_watched:
            task.add_done_callback(self._cancel_run)
            self._is_watched = True

    def forget(self) -> None:
        if self._task:
            self._task.remove_done_callback(self._cancel_run)
        self._is_watched = False

    def _cancel_run(self, _: object) -> None:
        self._job.cancel()


def _start_without_console(run: RunStream[Any]) -> Job:
    """Mark the run as served, so that it never prompts on the terminal. A run that has begun stays as it is."""
    context = copy_context()
    context.run(in_service.set, True)
    return context.run(run.start)


def _entries(items: Iterable[Any], encoder: Encoder) -> list[Entry]:
    entries = []
    for item in items:
        if type(item) is Pieces:
            if item.texts:
                entries.append(encoder.pieces(item))
        elif item.type != "run_paused":  # the last entry says so
            entries.append(encoder.event(item))
    return entries
