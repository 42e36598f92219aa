"""Hear when a task goes on after an await. asyncio has no hook for that, so this joins the queue of what it awaits."""

import asyncio
from collections.abc import Callable
from typing import Any


def follow(task: "asyncio.Task[Any]", before: Callable[[], bool], after: Callable[[], None]) -> None:
    """Call the two around each stretch that the task runs, until `before` says no. Call it while the task waits."""
    is_wanted = True

    def wake(_: object = None) -> None:
        nonlocal is_wanted
        is_wanted = before()

    def rest(_: object = None) -> None:
        if is_wanted:
            after()
            follow(task, before, after)

    awaited: Any = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():  # it is in the loop's queue already
        wake()
        task.get_loop().call_soon(rest)
        return
    queued = list(awaited._callbacks or ())
    for callback, _ in queued:
        awaited.remove_done_callback(callback)
    for callback, context in queued:
        for each in (wake, callback, rest) if getattr(callback, "__self__", None) is task else (callback,):
            awaited.add_done_callback(each, context=context)
