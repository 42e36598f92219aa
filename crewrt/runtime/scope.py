"""A place in a run's tree of steps: whose work it is, who watches it, and what it has used."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import time
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from crewrt import events
from crewrt.errors import RunCancelledError
from crewrt.events.building import template_of
from crewrt.threads import running_loop
from crewrt.usage import Charge

if TYPE_CHECKING:
    from crewrt.events.registry import Receivers
    from crewrt.runtime.line import Line
    from crewrt.runtime.recording import Ledger
    from crewrt.runtime.run import Run
    from crewrt.runtime.unclaimed import Unclaimed

TextKind = Literal["text", "reasoning"]


@dataclass(slots=True)
class Cast:
    """The definitions at work, and the names that events and chunks give them."""

    crew: Any = None
    task: Any = None
    agent: Any = None
    names: dict[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """What kickoff was given, such as `context`."""


@dataclass(slots=True)
class Pieces:
    """The text that one network read brought. It becomes chunks or events only when someone reads it."""

    scope: Scope
    kind: TextKind
    texts: Sequence[str]
    first_seq: int

    def event_class(self) -> type[events.LLMStreamChunkEvent | events.LLMThinkingChunkEvent]:
        return events.LLMStreamChunkEvent if self.kind == "text" else events.LLMThinkingChunkEvent

    def as_events(self) -> list[events.BaseEvent]:
        template, scope = template_of(self.event_class()), self.scope
        shared, build = {**template.defaults, **scope.place(), "call_id": scope.call_id, "time": time()}, template.build
        return [build({**shared, "chunk": text, "seq": seq}) for seq, text in enumerate(self.texts, self.first_seq)]


class Observer(Protocol):
    """Hears the events of one step and of all below it, at once. It must neither block nor raise."""

    def hear(self, event: events.BaseEvent) -> None: ...


class Reader(Protocol):
    """A stream's buffer: the one kind of observer that takes live text and may make a run wait."""

    drafts: bool
    step: Any
    """The one that it reads, once that is planned."""

    def hear(self, event: events.BaseEvent) -> None: ...
    def take(self, pieces: Pieces) -> None: ...
    async def room(self) -> None: ...


class Setback(Protocol):
    """A guest's failure or cancellation. It is recorded once the code around it goes on."""

    def record(self) -> None: ...
    def forget(self) -> None: ...


class Scope:
    run: "Run"
    path: str
    parent: Scope | None
    cast: Cast
    observers: tuple[Observer, ...]
    readers: tuple[Reader, ...]
    charges: list[Charge]
    """The model requests made here and below, replayed ones included."""

    withheld = False
    """Text produced here may yet be changed or rejected, so it is not streamed."""
    sees_drafts = False
    """What runs inside it, such as a hook's agent, may quote text that has not passed yet."""
    verbose = False
    budget: Any = None
    accounts: Any = None
    """Spending against its budgets, once a model is called below it."""
    is_open = True
    guests: set[asyncio.Task[Any]] | None = None
    """Kickoffs and steps that user code started from here, and that are still going."""
    line: "Line | None" = None
    """Those of them that had finished in an earlier attempt, in the order that they did."""
    guest_paused = False
    failed_guests: Sequence[Setback] = ()
    """Those whose errors its code may yet let through."""
    handled_guests: Sequence[Setback] = ()
    """Those whose errors its code has gone on from, so that a resume raises them again."""
    broke_off = False
    own_task: object = None
    """The one in which its own code runs. Guests that start from there come in a fixed order."""
    has_branches = False
    """Its code has started guests from other tasks than that."""
    turn_key: Any = None
    """The discussion in which it is taking a turn."""
    turn_ledger: "Ledger | None" = None
    """Of that turn, if its session is in memory."""
    child_keys: dict[str, int] | None = None
    """Those that `keys.next_key` has given out, and for each name the lowest number that may be free."""
    unclaimed: "Unclaimed | None" = None
    refusal: Exception | None = None
    """A guest's mismatch with its record, from which its code must not go on."""
    contexts: dict[int, tuple[Any, str]] | None = None
    """Those that its guests were given, by id, each with a digest."""

    @classmethod
    def root(cls, run: "Run") -> Self:
        scope = cls()
        scope.run, scope.path, scope.parent, scope.cast = run, "", None, Cast()
        scope.observers, scope.readers, scope.charges = (), (), []
        return scope

    @property
    def call_id(self) -> str:
        return f"{self.run.run_id}/{self.path}"

    @property
    def source(self) -> object:
        """What a two-argument handler gets as its first."""
        return self.cast.agent or self.cast.task or self.cast.crew

    def path_of(self, key: str) -> str:
        return f"{self.path}/{key}" if self.path else key

    def receive_guest(self) -> None:
        """A guest is about to start."""

    def take_over(self) -> None:
        """A guest has ended, and its own code is about to go on."""

    def go_on_from_failures(self) -> None:
        for failure in self.failed_guests:
            failure.record()
        self.handled_guests, self.failed_guests = [*self.handled_guests, *self.failed_guests], ()

    def lineage(self) -> Iterator[Scope]:
        """This scope, then each one around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def charge(self, charges: Sequence[Charge]) -> None:
        for scope in self.lineage():
            scope.charges += charges

    def hook_fields(self) -> dict[str, Any]:
        cast = self.cast
        context = cast.options.get("context")
        return {
            "run_id": self.run.run_id,
            "context": context,
            "agent": cast.agent,
            "task": cast.task,
            "crew": cast.crew,
        }

    def observed(self) -> bool:
        """Events are built only when this is true."""
        return bool(self.observers) or self.run.audience.listening()

    def place(self) -> dict[str, Any]:
        parent = self.parent.path if self.parent else None
        return {"run_id": self.run.run_id, "path": self.path, "parent": parent or None, **self.cast.names}

    def emit(self, cls: type[events.BaseEvent], **fields: Any) -> None:
        run = self.run
        run.seq += 1
        receivers = run.audience.receivers(cls)
        if receivers or self.observers:
            template = template_of(cls)
            values = {**template.defaults, **self.place(), **fields}
            values["seq"], values["time"] = run.seq, time()
            self._deliver(receivers, self.source, template.build(values))

    def adopt(self, source: object, event: events.BaseEvent) -> None:
        """Emit a user's own event as one of this step's, from any thread."""
        if running_loop() is not self.run.loop:
            self.run.loop.call_soon_threadsafe(self.adopt, source, event)
            return
        self.run.seq += 1
        event = event.model_copy(update={"seq": self.run.seq, **self.place()})
        self._deliver(self.run.audience.receivers(type(event)), source, event)

    def _deliver(self, receivers: "Receivers | None", source: object, event: events.BaseEvent) -> None:
        for observer in self.observers:
            observer.hear(event)
        if receivers:
            self.run.audience.deliver(receivers, source, (event,))

    async def publish(self, kind: TextKind, texts: Sequence[str], *, wait: bool = True) -> None:
        """Send text to the streams and the bus, then `wait` until the streams have room for more."""
        run = self.run
        pieces = Pieces(self, kind, texts, run.seq + 1)
        run.seq += len(texts)
        if run.audience.listening() and (receivers := run.audience.receivers(pieces.event_class())):
            run.audience.deliver(receivers, self.source, pieces.as_events())
        for reader in self.readers:
            reader.take(pieces)
        for reader in self.readers if wait else ():
            await reader.room()

    def withdraw(self) -> None:
        """Take back the text published here."""
        if self.observed():
            self.emit(events.LLMStreamResetEvent, call_id=self.call_id)

    def shows_drafts(self) -> bool:
        return bool(self.readers) and all(reader.drafts for reader in self.readers)


active_scope: ContextVar[Scope | None] = ContextVar("crewrt_scope", default=None)
in_service: ContextVar[bool] = ContextVar("crewrt_in_service", default=False)
"""The run is a guest in a server or worker, so it may neither use the terminal nor end the process."""


def current_scope() -> Scope | None:
    """The step that the calling code runs in. A background task that has outlived its step is in none."""
    scope = active_scope.get()
    return scope if scope is not None and scope.is_open else None


def host_scope() -> Scope | None:
    """`current_scope` for work that is about to start. After a pause or an error, a resume would do that work again."""
    scope = active_scope.get()
    if scope is not None and scope.broke_off:
        raise RunCancelledError(
            f"This task was started in step {scope.path!r} of run {scope.run.run_id!r}, which has paused, failed or "
            "been cancelled, so it starts nothing new. If it is meant to outlive that, create it with "
            "asyncio.create_task(..., context=contextvars.Context())."
        )
    return scope if scope is not None and scope.is_open else None
