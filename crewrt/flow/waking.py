"""Tell which code is running: hear when a task goes on after an await, and whether a thread has done anything."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any


def follow(task: asyncio.Task[Any], before: Callable[[], bool], after: Callable[[], None]) -> None:
    """Call the two around each stretch that the task runs, until `before` says no. Call it while the task waits.

    asyncio has no hook for that, so they join the queue of the future that it waits for.
    """
    is_wanted = True

    def wake(_: object = None) -> None:
        nonlocal is_wanted
        is_wanted = before()

    def rest(_: object = None) -> None:
        if is_wanted:
            after()
            follow(task, before, after)

    awaited: Any = getattr(task, "_fut_waiter", None)
    for callback, context in (awaited is not None and awaited._callbacks) or ():
        if getattr(callback, "__self__", None) is task:
            awaited.remove_done_callback(callback)
            for each in (wake, callback, rest):
                awaited.add_done_callback(each, context=context)
            return
    wake()  # it is in the loop's queue already
    task.get_loop().call_soon(rest)


def own_clock() -> Callable[[], object]:
    """Reads the calling thread's processor time from any thread. Where that can't be had, no two readings are equal."""
    clock = time.pthread_getcpuclockid(threading.get_ident()) if hasattr(time, "pthread_getcpuclockid") else None

    def read() -> object:
        try:
            return object() if clock is None else time.clock_gettime_ns(clock)
        except OSError:  # it has ended
            return object()

    return read
