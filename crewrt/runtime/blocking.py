"""Wait for async work from sync code."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError

from crewrt.errors import ConfigurationError, RunCancelledError
from crewrt.events.bus import event_bus
from crewrt.runtime.scope import Scope, active_scope
from crewrt.threads import running_loop


def block_on[T](work: Callable[[], Awaitable[T]], instead: str) -> T:
    """From a thread of a run, join that run on its loop. From anywhere else, use a loop of our own."""
    refuse_to_block(instead)
    scope = active_scope.get()

    async def joined(host: Scope) -> T:
        host.own_task = asyncio.current_task()  # it stands for the thread
        return await work()

    async def alone(results: list[T]) -> None:
        try:
            results.append(await work())  # asyncio.run would take the repr of a returned value, twice
        finally:
            await event_bus.flush()

    if scope is None:
        results: list[T] = []
        asyncio.run(alone(results))
        return results[0]
    try:
        if not scope.is_open:  # an abandoned thread starts nothing new
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(joined(scope), scope.run.loop).result()
    except CancelledError:
        raise RunCancelledError(f"The step of run {scope.run.run_id!r} that this thread worked for is over.") from None


def refuse_to_block(instead: str) -> None:
    if running_loop() is not None:
        raise ConfigurationError(f"This call would block the running event loop. Use `await {instead}(...)` here.")
