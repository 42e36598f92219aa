"""Turn `x.stream(...)` into what any web framework can send."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from crewrt.runtime.scope import Pieces
from crewrt.runtime.stream import RunStream
from crewrt.server.ending import Ending
from crewrt.server.wire import Encoder, Entry

SSE_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
HEARTBEAT = b": heartbeat\n\n"


async def sse_events(
    run: RunStream[Any], *, heartbeat_seconds: float = 15, detailed: bool = False
) -> AsyncGenerator[bytes, None]:
    """The body of a server-sent event stream. Closing it cancels the run."""
    async with aclosing(_batches(run, heartbeat_seconds, detailed)) as batches:
        async for entries in batches:
            yield "".join([entry.as_sse() for entry in entries]).encode() or HEARTBEAT


async def json_events(run: RunStream[Any], *, detailed: bool = False) -> AsyncGenerator[str, None]:
    """Each event as JSON text, for a WebSocket. Closing it cancels the run."""
    async with aclosing(_batches(run, None, detailed)) as batches:
        async for entries in batches:
            for entry in entries:
                for text in entry.as_json():
                    yield text


async def _batches(run: RunStream[Any], patience: float | None, detailed: bool) -> AsyncGenerator[list[Entry], None]:
    """An empty batch means that nothing came in time. The last one says how the run ended."""
    encoder, next_id = Encoder(detailed=detailed), 1
    try:
        task, run_id = run.start().task, run.run_id
    except Exception as error:  # the response has begun, so this too must be an event
        task, run_id = asyncio.create_task(_fail_with(error)), ""
        await asyncio.wait([task])
    try:
        while run_id and (items := await run.read(patience)) is not None:
            entries = [
                encoder.pieces(item) if type(item) is Pieces else encoder.event(item)
                for item in items
                if (item.texts if type(item) is Pieces else item.type != "run_paused")
            ]
            for entry in entries:
                entry.first_id, next_id = next_id, next_id + entry.count
            yield entries
    finally:
        await run.aclose()
    last = Ending.of(task, run_id).entry(run_id, run.token_usage, detailed=detailed)
    last.first_id = next_id
    yield [last]


async def _fail_with(error: Exception) -> None:
    raise error
