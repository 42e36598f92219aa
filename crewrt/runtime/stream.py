"""A run's own stream of chunks or events."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from crewrt import events
from crewrt.runtime.chunks import StreamChunk, as_chunks
from crewrt.runtime.jobs import Job, outcome, wait_for
from crewrt.runtime.scope import Pieces
from crewrt.runtime.step import Step
from crewrt.usage import Charge, UsageMetrics, total_usage

BUFFER = 256
"""How many chunks and events may wait for the reader before the run waits too."""


@dataclass(slots=True, eq=False)
class Buffer:
    """The run's end of a stream."""

    drafts: bool
    step: Step[Any] | None = None
    items: "deque[events.BaseEvent | Pieces]" = field(default_factory=deque)
    size: int = 0
    discarding: bool = False
    texts: dict[str, list[str]] = field(default_factory=dict)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    has_room: asyncio.Event = field(default_factory=asyncio.Event)

    def hear(self, event: events.BaseEvent) -> None:
        if event.type == "llm_stream_reset":
            self.texts.pop(event.path, None)
        self._put(event, 1)

    def take(self, pieces: Pieces) -> None:
        if pieces.kind == "text":
            self.texts.setdefault(pieces.scope.path, []).append("".join(pieces.texts))
        self._put(pieces, len(pieces.texts))

    async def room(self) -> None:
        while self.size >= BUFFER:
            self.has_room.clear()
            await self.has_room.wait()

    def drain(self) -> deque[events.BaseEvent | Pieces]:
        items, self.items, self.size = self.items, deque(), 0
        self.has_room.set()
        return items

    def _put(self, item: events.BaseEvent | Pieces, size: int) -> None:
        if not self.discarding:
            self.items.append(item)
            self.size += size
            self.arrived.set()


class RunStream[T]:
    """Iterate over it for chunks, or over `events()`; then `await result()`. Leaving its block cancels the run."""

    def __init__(self, start: Callable[[Buffer], Job], *, drafts: bool = False) -> None:
        self._start = start
        self._buffer = Buffer(drafts)
        self._job: Job | None = None
        self._chunks: deque[StreamChunk] = deque()
        self._events: deque[events.BaseEvent] = deque()

    @property
    def run_id(self) -> str:
        return self.start().run_id

    @property
    def is_completed(self) -> bool:
        return self._job is not None and self._job.task.done()

    @property
    def interrupted(self) -> bool:
        """The run was cancelled, so `get_full_text()` and `token_usage` are partial."""
        return self._job is not None and self._job.task.cancelled()

    @property
    def token_usage(self) -> UsageMetrics:
        """What has been used so far."""
        return total_usage(self.charges)

    @property
    def charges(self) -> Sequence[Charge]:
        """Each request's model and usage."""
        return getattr(self._buffer.step, "charges", ())

    def get_full_text(self) -> str:
        """The answer text so far, less what a reset withdrew."""
        return "".join(text for texts in self._buffer.texts.values() for text in texts)

    def start(self) -> Job:
        if self._job is None:
            job = self._job = self._start(self._buffer)
            arrived = self._buffer.arrived
            # A handle that is dropped in mid-run has no reader left, so its run would wait for ever.
            on_drop = weakref.finalize(self, _abandon, job)
            on_drop.atexit = False
            job.task.add_done_callback(lambda _: on_drop.detach())
            job.task.add_done_callback(lambda _: arrived.set())
        return self._job

    async def __aenter__(self) -> Self:
        self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancel the run, unless it has ended, and wait until it has stopped."""
        if self._job is not None:
            if not self._job.task.done():
                self._job.cancel()
            await wait_for(self._job)

    async def result(self) -> T:
        """Wait for the output, discarding what is left to stream."""
        self._buffer.discarding = True
        self._buffer.drain()
        return await outcome(self.start())  # type: ignore[no-any-return]

    def __aiter__(self) -> Cursor[StreamChunk]:
        return Cursor(self, self._chunks, as_chunks)

    def events(self) -> "Cursor[events.BaseEvent]":
        """The run's events, text included, in place of its chunks."""
        return Cursor(self, self._events, _as_events)

    async def read(self, patience: float | None = None) -> deque[Any] | None:
        """The events and pieces of text since the last read: none if `patience` runs out, and None at the end."""
        job, buffer = self.start(), self._buffer
        if not (buffer.items or job.task.done()):
            buffer.arrived.clear()
            timer = None if patience is None else job.task.get_loop().call_later(patience, buffer.arrived.set)
            try:
                await buffer.arrived.wait()
            finally:
                if timer:
                    timer.cancel()
        return None if job.task.done() and not buffer.items else buffer.drain()


class Cursor[Item]:
    """Not an async generator, so a `break` leaves nothing to finalise and the next loop continues from there."""

    __slots__ = ("_convert", "_ready", "_stream")

    def __init__(self, stream: RunStream[Any], ready: deque[Item], convert: Callable[[Any], Sequence[Item]]) -> None:
        self._stream, self._ready, self._convert = stream, ready, convert

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        ready = self._ready
        while not ready:
            if (items := await self._stream.read()) is None:
                result, buffer = await outcome(self._stream.start()), self._stream._buffer
                is_unsaid = isinstance(result, str) and result and not (buffer.texts or self._stream.charges)
                if not (is_unsaid and buffer.step and self._convert is as_chunks):
                    raise StopAsyncIteration
                buffer.take(Pieces(buffer.step, "text", [result], 0))  # that of a flow which called no model
                continue
            for item in items:
                ready += self._convert(item)
        return ready.popleft()


class BlockingStream[T]:
    """What `kickoff_sync` returns when `stream=True`. The run advances while this is iterated."""

    def __init__(self, stream: RunStream[T]) -> None:
        self._stream = stream
        self._chunks = self._pull()
        self.get_full_text = stream.get_full_text

    def __iter__(self) -> Iterator[StreamChunk]:
        return self._chunks

    @property
    def result(self) -> T:
        deque(self._chunks, maxlen=0)
        return self._stream.start().task.result()  # type: ignore[no-any-return]

    def _pull(self) -> Iterator[StreamChunk]:
        cursor = aiter(self._stream)
        with asyncio.Runner() as runner:
            try:
                with suppress(StopAsyncIteration):
                    while True:
                        yield runner.run(anext(cursor))
                        while cursor._ready:
                            yield cursor._ready.popleft()
            finally:
                runner.run(self._stream.aclose())
                runner.run(events.event_bus.flush())


def _abandon(job: Job) -> None:
    with suppress(RuntimeError):  # the loop has closed
        job.task.get_loop().call_soon_threadsafe(job.cancel)


def _as_events(item: events.BaseEvent | Pieces) -> Sequence[events.BaseEvent]:
    return item.as_events() if isinstance(item, Pieces) else (item,)


CrewStreamingOutput = FlowStreamingOutput = RunStream
