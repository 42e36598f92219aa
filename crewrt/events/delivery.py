"""Carry events to handlers in order, without letting a handler slow or break a run."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from inspect import Parameter, isawaitable, iscoroutinefunction
from itertools import count, product
from typing import TYPE_CHECKING, Any

from crewrt.introspection import signature
from crewrt.logs import logger
from crewrt.threads import in_thread

if TYPE_CHECKING:
    from crewrt.events.base import BaseEvent

BACKLOG = 50_000
"""How many events a subscription or the handlers may fall behind before events are dropped."""

next_order = count().__next__


@dataclass(eq=False, slots=True)
class Handler:
    function: Callable[..., Any]
    order: int = field(default_factory=next_order)
    is_async: bool = field(init=False)
    takes_source: bool = field(init=False)

    def __post_init__(self) -> None:
        function = self.function
        self.is_async = iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)
        try:
            parameters = list(signature(function).parameters.values())
        except ValueError:  # some built-ins have no signature
            parameters = []
        required = [p for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD and p.default is p.empty]
        self.takes_source = len(required) > 1


Delivery = tuple[Sequence[Handler], object, Sequence["BaseEvent"], Context]


class Lane:
    """Calls handlers one at a time, in the order of their events. It has a task only while it has work."""

    def __init__(self, busy: set[asyncio.Task[None]], *, threaded: bool) -> None:
        self._busy = busy
        self._threaded = threaded
        self._queue: list[Delivery] = []
        self._task: asyncio.Task[None] | None = None
        self._queued = self._delivered = self._behind = self._dropped = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._stalled = False

    def put(self, delivery: Delivery) -> int:
        """Queue the calls and return their place, for `reach`."""
        if self._behind < BACKLOG:
            self._queue.append(delivery)
            self._queued += 1
            self._behind += len(delivery[2])
        else:
            self._dropped += len(delivery[2])
        if self._task is None:
            context = Context() if self._threaded else delivery[3].copy()
            self._task = asyncio.create_task(self._drain(), name="crewrt handlers", context=context)
            self._busy.add(self._task)
        return self._queued

    async def reach(self, place: int, patience: float) -> None:
        """Wait for the calls up to `place`. Once patience has run out, nobody waits until the lane catches up."""
        if self._delivered >= place or self._stalled:
            return
        await asyncio.sleep(0)  # quick handlers are done by now, which spares a timer
        if self._delivered >= place:
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append((place, waiter))
        try:
            async with asyncio.timeout(patience):
                await waiter
        except TimeoutError:
            self._stalled = self._task is not None

    async def _drain(self) -> None:
        try:
            while self._queue:
                batch, self._queue, self._behind = self._queue, [], 0
                await self._deliver(batch)
                self._delivered += len(batch)
                if self._waiters:
                    self._wake_waiters()
                if self._dropped:
                    logger().warning("handlers_lagged", dropped_events=self._dropped)
                    self._dropped = 0
        finally:
            self._busy.discard(self._task)
            self._task = None
            self._stalled = False

    async def _deliver(self, batch: list[Delivery]) -> None:
        if self._threaded:  # one hop to a thread serves the whole batch; it costs as much as a hundred calls
            batch = await in_thread(_call_in_order, batch)
        for handlers, source, events, _ in batch:
            for event in events:
                for handler in handlers:
                    try:
                        await (handler.function(source, event) if handler.takes_source else handler.function(event))
                    except (Exception, asyncio.CancelledError) as error:
                        if isinstance(error, asyncio.CancelledError) and self._task and self._task.cancelling():
                            raise
                        _report(handler, event)

    def _wake_waiters(self) -> None:
        waiters, self._waiters = self._waiters, deque()
        for place, waiter in waiters:
            if waiter.done():
                continue
            if place <= self._delivered:
                waiter.set_result(None)
            else:
                self._waiters.append((place, waiter))


def _call_in_order(batch: list[Delivery]) -> list[Delivery]:
    """Call sync handlers, and return what some of them left to be awaited on the loop."""
    left: list[Delivery] = []
    for handlers, source, events, context in batch:
        for event, handler in product(events, handlers):
            try:
                outcome = context.run(handler.function, *((source, event) if handler.takes_source else (event,)))
            except BaseException:
                _report(handler, event)
            else:
                if outcome is not None and isawaitable(outcome):
                    left.append(([Handler(lambda _, outcome=outcome: outcome)], source, [event], context))
    return left


def _report(handler: Handler, event: "BaseEvent") -> None:
    name = getattr(handler.function, "__qualname__", type(handler.function).__name__)
    logger().exception("handler_failed", handler=name, event_type=event.type, run_id=event.run_id)
