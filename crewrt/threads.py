"""Call user code, sync or async, without blocking the event loop.

The threads are our own: a hop through anyio costs twice as much, and `concurrent.futures` would wait at exit for one
that was abandoned.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from crewrt.resources import loop_resources

Inbox = SimpleQueue[Any]

MAX_THREADS = 100
IDLE_SECONDS = 2.0

_idle: dict[Inbox, bool] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)

# A thread may wait for work that needs a thread itself (a sync tool that runs an agent with sync tools).
# Each level has its own limiter, so a full level never waits for itself.
_depth: ContextVar[int] = ContextVar("crewrt_thread_depth", default=0)


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async callable; run any other in a thread."""
    if iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__):
        result = await function(*args, **kwargs)
        return await result if iscoroutine(result) else result  # `return agent.kickoff(...)` lacks an await
    result = await in_thread(partial(function, *args, **kwargs))
    return await result if isawaitable(result) else result


async def in_thread[T](function: Callable[..., T], /, *args: Any) -> T:
    """Run with a copy of the caller's context. Cancelling abandons the thread, which can't be killed."""
    resources, depth = loop_resources(), _depth.get()
    slots = resources.get((in_thread, depth), lambda: asyncio.Semaphore(MAX_THREADS))
    await slots.acquire()
    context, done = copy_context(), resources.loop.create_future()
    context.run(_depth.set, depth + 1)
    try:
        _idle_thread().put((partial(context.run, function, *args), done, slots))
        return await done  # type: ignore[no-any-return]
    except asyncio.CancelledError:
        if done.done() and not done.cancelled() and done.exception() is None:
            _drop(done.result())
        raise
    except RuntimeError:
        if not done.done():  # no thread could be started
            slots.release()
        raise
    finally:
        del done  # or its exception's traceback would hold it, in a cycle


def _idle_thread() -> Inbox:
    try:
        return _idle.popitem()[0]
    except KeyError:
        inbox: Inbox = SimpleQueue()
        Thread(target=_serve, args=(inbox,), name="crewrt thread", daemon=True).start()
        return inbox


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            _work(inbox, *inbox.get(timeout=IDLE_SECONDS))
        except Empty:
            if _idle.pop(inbox, False):  # else a job is on its way
                return


def _work(inbox: Inbox, call: Callable[[], Any], done: asyncio.Future[Any], slots: asyncio.Semaphore) -> None:
    outcome: tuple[Any, BaseException | None] = None, None
    try:
        if not done.cancelled():
            outcome = call(), None
    except BaseException as error:
        outcome = None, error
    _idle[inbox] = True  # first, so that the caller's next call finds this thread
    with suppress(RuntimeError):  # its loop has closed
        done.get_loop().call_soon_threadsafe(_deliver, done, slots, *outcome)
    del outcome, done


def _deliver(done: asyncio.Future[Any], slots: asyncio.Semaphore, result: Any, error: BaseException | None) -> None:
    slots.release()
    if done.cancelled():
        return _drop(result)
    if isinstance(error, StopIteration):  # a future refuses it
        cause, error = error, RuntimeError("The function raised StopIteration.")
        error.__cause__ = cause
    done.set_result(result) if error is None else done.set_exception(error)


def _drop(result: Any) -> None:
    """A sync function may return a coroutine, which warns unless it is awaited or closed."""
    if iscoroutine(result):
        result.close()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
