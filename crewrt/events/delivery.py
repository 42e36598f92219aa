"""Carry events to observers in order, without letting an observer slow or break a run."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from inspect import Parameter, isawaitable, iscoroutinefunction, signature
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from crewrt.logs import logger
from crewrt.threads import in_thread, running_loop

if TYPE_CHECKING:
    from crewrt.events.base import BaseEvent, LaggedEvent

E = TypeVar("E", bound="BaseEvent")

BACKLOG = 50_000
"""How many events a subscription or the handlers may fall behind before events are dropped."""

_registrations = count()


@dataclass(eq=False, slots=True)
class Handler:
    function: Callable[..., Any]
    order: int = field(default_factory=_registrations.__next__)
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


Delivery = tuple[Handler, object, "BaseEvent", Context]


class Lane:
    """Calls handlers one at a time, in the order of their events. It has a task only while it has work."""

    def __init__(self, busy: "set[asyncio.Task[None]]", *, threaded: bool) -> None:
        self._busy = busy
        self._threaded = threaded
        self._queue: list[Delivery] = []
        self._task: asyncio.Task[None] | None = None
        self._queued = self._delivered = self._dropped = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._stalled = False

    def put(self, delivery: Delivery) -> int:
        """Queue a call and return its place, for `reach`."""
        if len(self._queue) < BACKLOG:
            self._queue.append(delivery)
            self._queued += 1
        else:
            self._dropped += 1
        if self._task is None:
            context = Context() if self._threaded else delivery[3].copy()
            self._task = asyncio.create_task(self._drain(), name="crewrt handlers", context=context)
            self._busy.add(self._task)
        return self._queued

    async def reach(self, place: int, patience: float) -> None:
        """Wait for the calls up to `place`. Once patience has run out, nobody waits until the lane catches up."""
        if self._delivered >= place or self._stalled:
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
                batch, self._queue = self._queue, []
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
        for handler, source, event, _ in batch:
            try:
                await (handler.function(source, event) if handler.takes_source else handler.function(event))
            except (Exception, asyncio.CancelledError):
                if self._task and self._task.cancelling() and sys.exc_info()[0] is asyncio.CancelledError:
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
    for handler, source, event, context in batch:
        try:
            outcome = context.run(handler.function, *((source, event) if handler.takes_source else (event,)))
        except BaseException:
            _report(handler, event)
        else:
            if outcome is not None and isawaitable(outcome):
                left.append((Handler(lambda _, outcome=outcome: outcome), source, event, context))
    return left


def _report(handler: Handler, event: "BaseEvent") -> None:
    name = getattr(handler.function, "__qualname__", type(handler.function).__name__)
    logger().exception("handler_failed", handler=name, event_type=event.type, run_id=event.run_id)


class Subscription(Generic[E]):
    """Iterates over events while its `async with` block is open. It loses the oldest ones when it falls behind."""

    def __init__(self, run_id: str | None, buffer: int, connect: "Callable[[Self], Callable[[], None]]") -> None:
        self.order = next(_registrations)
        self._run_id = run_id
        self._connect = connect
        self._disconnect: Callable[[], None] | None = None
        self._events: deque[E] = deque()
        self._buffer = buffer
        self._missed = 0
        self._arrived = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._disconnect = self._connect(self)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._disconnect:
            self._disconnect()
        self._disconnect = None
        self._arrived.set()

    def __call__(self, event: E) -> None:
        if self._run_id is not None and event.run_id != self._run_id:
            return
        if running_loop() is not self._loop:
            with suppress(RuntimeError):  # the subscriber's loop has closed
                self._loop.call_soon_threadsafe(self, event)
            return
        if len(self._events) >= self._buffer:
            self._events.popleft()
            self._missed += 1
        self._events.append(event)
        self._arrived.set()

    def __aiter__(self) -> Self:
        if not hasattr(self, "_loop"):
            raise RuntimeError("Open the subscription first: `async with event_bus.subscribe(...) as events:`.")
        return self

    async def __anext__(self) -> "E | LaggedEvent":
        while not self._events:
            if self._disconnect is None:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        if self._missed:
            from crewrt.events.base import LaggedEvent

            missed, self._missed = self._missed, 0
            return LaggedEvent(missed=missed)
        return self._events.popleft()
