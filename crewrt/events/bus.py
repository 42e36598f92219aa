"""The event bus: who listens, and which runs are in progress."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from crewrt import events
from crewrt.events.delivery import BACKLOG, Handler, Lane
from crewrt.events.registry import Receivers, Registry
from crewrt.events.subscription import Subscription
from crewrt.resources import loop_resources
from crewrt.threads import running_loop

if TYPE_CHECKING:
    from crewrt.events.base import BaseEvent
    from crewrt.runtime.run import Run


HANDLER_PATIENCE = 1.0
"""Seconds that a finished run waits for its handlers before it returns anyway."""


class Audience:
    """Those who hear one run through the bus: its global receivers, and the scoped ones where the run started."""

    __slots__ = ("_async_lane", "_context", "_places", "_scoped", "_shared", "_sync_lane")

    def __init__(self, bus: EventBus) -> None:
        self._shared = bus._shared
        self._scoped = bus._scopes.get()
        self._context: Context = copy_context()
        self._async_lane: Lane | None = None
        self._sync_lane: Lane | None = None
        self._places: dict[Lane, int] = {}

    def listening(self) -> bool:
        return bool(self._shared.size or self._scoped)

    def receivers(self, cls: type) -> Receivers | None:
        found = self._shared.receivers(cls)
        for registry in self._scoped:
            if more := registry.receivers(cls):
                found = found + more if found else more
        return found

    def deliver(self, receivers: Receivers, source: object, batch: "Sequence[BaseEvent]") -> None:
        if receivers.awaited:
            lane = self._async_lane or self._open_lane(threaded=False)
            self._places[lane] = lane.put((receivers.awaited, source, batch, self._context))
        if receivers.threaded:
            lane = self._sync_lane or self._open_lane(threaded=True)
            self._places[lane] = lane.put((receivers.threaded, source, batch, self._context))
        for receiver in receivers.immediate:
            for event in batch:
                receiver(event)

    async def catch_up(self) -> None:
        for lane, place in list(self._places.items()):
            await lane.reach(place, HANDLER_PATIENCE)

    def _open_lane(self, *, threaded: bool) -> Lane:
        # Sync handlers share a thread, so they need no locks. Async ones get a lane a run, so runs overlap.
        if threaded:
            self._sync_lane = loop_resources().get(Lane, lambda: Lane(_busy_lanes(), threaded=True))
            return self._sync_lane
        self._async_lane = Lane(_busy_lanes(), threaded=False)
        return self._async_lane


def _busy_lanes() -> set[asyncio.Task[None]]:
    return loop_resources().get(_busy_lanes, set)


class EventBus:
    def __init__(self) -> None:
        self._shared = Registry()
        self._scopes: ContextVar[tuple[Registry, ...]] = ContextVar("crewrt_handler_scopes", default=())
        self._runs: dict[Run, None] = {}

    def on[F: Callable[..., Any]](self, *classes: "type[BaseEvent]") -> Callable[[F], F]:
        """Register a sync or async `handler(event)` or `handler(source, event)` for these classes and subclasses."""
        classes = _event_classes(classes)

        def register(function: F) -> F:
            registry = (self._shared, *self._scopes.get())[-1]
            known = [handler for cls in classes for handler in registry.handlers_calling(function, cls)]
            registry.connect(known[0] if known else Handler(function), classes)
            return function

        return register

    def off(self, cls: "type[BaseEvent]", function: Callable[..., Any]) -> None:
        """Remove a handler that hears `cls`."""
        for registry in (self._shared, *self._scopes.get()):
            for handler in registry.handlers_calling(function, cls):
                registry.disconnect(handler)

    @contextmanager
    def scoped_handlers(self) -> Iterator[None]:
        """Handlers registered in the block hear only the runs started in it, and are removed at its end."""
        registry = Registry()
        outer = self._scopes.get()
        self._scopes.set((*outer, registry))
        try:
            yield
        finally:
            registry.clear()
            self._scopes.set(outer)

    def subscribe[E: "BaseEvent"](
        self, *classes: type[E], run_id: str | None = None, buffer: int = BACKLOG
    ) -> Subscription[E]:
        """Use as `async with event_bus.subscribe(...) as events: async for event in events`."""
        if buffer < 1:
            raise ValueError("A subscription's buffer must hold at least one event.")
        wanted = _event_classes(classes)

        def connect(subscription: Subscription[E]) -> Callable[[], None]:
            self._shared.connect(subscription, wanted)
            return lambda: self._shared.disconnect(subscription)

        return Subscription(run_id, buffer, connect)

    def attach(self, receiver: "Callable[[BaseEvent], None]", *classes: "type[BaseEvent]") -> Callable[[], None]:
        """Call it in each step's own task, by its `order`, and return what ends that. It must not block or raise."""
        self._shared.connect(receiver, _event_classes(classes))
        return lambda: self._shared.disconnect(receiver)

    def emit(self, source: object, event: "BaseEvent") -> None:
        """Send an event of your own. Inside a run it becomes one of that run's events."""
        from crewrt.runtime.scope import current_scope

        if scope := current_scope():
            scope.adopt(source, event)
        elif running_loop():
            audience = self._audience_of_task()
            if receivers := audience.receivers(type(event)):
                audience.deliver(receivers, source, (event,))
        else:
            asyncio.run(self._emit_and_flush(source, event))

    def _audience_of_task(self) -> Audience:
        """Outside a run, a task's events share a lane, so they keep their order and count against one backlog."""
        audience = Audience(self)
        if task := asyncio.current_task():
            lanes: WeakKeyDictionary[object, Lane] = loop_resources().get(EventBus, WeakKeyDictionary)
            audience._async_lane = lanes.setdefault(task, Lane(_busy_lanes(), threaded=False))
        return audience

    async def _emit_and_flush(self, source: object, event: "BaseEvent") -> None:
        self.emit(source, event)
        await self.flush()

    async def flush(self) -> None:
        """Wait until the handlers, sync and async, have dealt with every event of this loop."""
        while busy := [task for task in _busy_lanes() if not task.done() and task is not asyncio.current_task()]:
            await asyncio.wait(busy)

    def runs(self) -> "list[Run]":
        """The runs in progress, oldest first."""
        return list(self._runs)

    def cancel(self, run_id: str) -> bool:
        """Cancel a run, from any thread, and say whether there was one. Its caller gets `RunCancelledError`."""
        matching = [run for run in self.runs() if run.run_id == run_id]
        for run in matching:
            run.cancel()
        return bool(matching)

    async def drain(self, timeout: float | None = None) -> None:
        """Wait for this loop's runs and their handlers. Runs still going after `timeout` seconds are cancelled."""
        loop = asyncio.get_running_loop()

        def going() -> "list[Run]":
            return [run for run in self.runs() if run.loop is loop]

        try:
            async with asyncio.timeout(timeout):
                while runs := going():
                    await asyncio.wait([run.task for run in runs])
                await self.flush()
        except TimeoutError:
            if late := going():
                for run in late:
                    run.cancel()
                await asyncio.wait([run.task for run in late])

    def own(self, run: "Run") -> None:
        self._runs[run] = None
        run.task.add_done_callback(lambda _: self._runs.pop(run))


def _event_classes(classes: tuple[Any, ...]) -> "tuple[type[BaseEvent], ...]":
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, events.BaseEvent)):
            raise TypeError(f"Expected an event class, as in `@event_bus.on(TaskCompletedEvent)`, but got {cls!r}.")
    return classes or (events.BaseEvent,)


event_bus = crewai_event_bus = EventBus()


class BaseEventListener(ABC):
    """A group of handlers. Creating an instance registers them."""

    def __init__(self) -> None:
        self.setup_listeners(event_bus)

    @abstractmethod
    def setup_listeners(self, crewai_event_bus: EventBus) -> None: ...
