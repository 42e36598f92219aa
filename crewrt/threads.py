"""Call user code, sync or async, without blocking the event loop."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import TYPE_CHECKING, Any, TypeVar

from crewrt.resources import loop_resources

if TYPE_CHECKING:
    from anyio import CapacityLimiter

T = TypeVar("T")

MAX_THREADS = 100

# A thread may wait for work that needs a thread itself (a sync tool that runs an agent with sync tools).
# Each level has its own limiter, so a full level never waits for itself.
_depth: ContextVar[int] = ContextVar("crewrt_thread_depth", default=0)


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async callable; run any other in a thread."""
    if iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__):
        return await function(*args, **kwargs)
    result = await in_thread(partial(function, *args, **kwargs))
    return await result if isawaitable(result) else result


async def in_thread(function: Callable[..., T], /, *args: Any) -> T:
    """Run with a copy of the caller's context. Cancelling abandons the thread, which can't be killed."""
    from anyio import to_thread

    depth = _depth.get()
    limiter = loop_resources().get((_new_limiter, depth), _new_limiter)
    return await to_thread.run_sync(_one_level_down, depth, function, args, abandon_on_cancel=True, limiter=limiter)


def _one_level_down(depth: int, function: Callable[..., T], args: tuple[Any, ...]) -> T:
    _depth.set(depth + 1)
    return function(*args)


def _new_limiter() -> "CapacityLimiter":
    from anyio import CapacityLimiter

    return CapacityLimiter(MAX_THREADS)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
