"""The one primitive. A kickoff, a task, a model call, a tool call and a question to a person are all steps."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Generic, TypeVar

from crewrt import events
from crewrt.errors import FatalError, HumanFeedbackPending, ResumeMismatchError
from crewrt.runtime.journal import Record
from crewrt.runtime.scope import Cast, Reader, Scope, active_scope, in_service
from crewrt.runtime.values import as_shown
from crewrt.usage import Charge, UsageMetrics

T = TypeVar("T")


class Pause(BaseException):
    """Unwinds a run that waits for a person. It is no `Exception`, so that user code does not swallow it."""


class Step(Scope, ABC, Generic[T]):
    """Subclasses say what to do and which events to emit. `perform` gives the step a path, a record and an outcome."""

    kind: ClassVar[str]
    completed_type: ClassVar[str] = "step_completed"
    """The `type` of the event that ends it well, which `on_events` may name."""
    replayable: ClassVar[bool] = False
    """Its result is recorded and returned on resume. Other steps run again, and their children replay."""

    label = ""
    replayed = False
    """It finished in an earlier attempt, so it emits nothing."""
    known_fingerprint: str | None = None
    """Set on steps that user code starts. It is checked even without a checkpoint, as they may come in any order."""
    options: Mapping[str, Any] = {}
    """Kickoff options that apply from this step down."""
    own_reader: Reader | None = None
    held: dict[str, Any] | None = None
    """A result whose after-hooks wait for a person."""
    _announced = False

    @abstractmethod
    async def execute(self) -> T: ...

    def enter(self) -> None:
        """Change what the step inherited from its parent."""

    async def prepare(self) -> None:
        """Run the hooks that must act before anyone hears of the step."""

    def fingerprint(self) -> str | None:
        """A digest of the step's input, asked for only when the run is checkpointed."""
        return self.known_fingerprint

    def settle(self, result: T) -> None:
        """Act on the result in the same breath as it is recorded, with no wait between the two."""

    def pause_result(self, pending: HumanFeedbackPending) -> T:
        """What kickoff does when a run with this step at its top pauses."""
        raise pending from None

    def on_pause(self, began: float) -> None:
        """Record what a resume will need to know."""
        if self.held:
            self.record("pause", began=began, held=self.held)

    def encode(self, result: T) -> Any:
        return result

    def decode(self, value: Any) -> T:
        return value  # type: ignore[no-any-return]

    def keeps_output(self) -> bool:
        """Whether its result is recorded for readers of the journal, though a resume does not need it."""
        return "/" not in self.path

    def emit_started(self) -> None:
        self.emit(events.StepStartedEvent)

    def emit_completed(self, result: T) -> None:
        self.emit(events.StepCompletedEvent)

    def emit_failed(self, error: str) -> None:
        self.emit(events.StepFailedEvent, error=error)

    def emit_cancelled(self) -> None:
        self.emit(events.StepCancelledEvent)

    def emit_paused(self) -> None:
        self.emit(events.StepPausedEvent)

    async def perform(self, parent: Scope, key: str) -> T:
        self._attach(parent, key)
        journal = self.run.journal
        earlier = journal.latest.get(self.path)
        if earlier is not None and self._matches(earlier) and earlier["op"] == "done":
            self.replayed = True
            if self.replayable:
                return self._replay(earlier)
        began = time.time()
        token = active_scope.set(self)
        try:
            await self.prepare()
            if not self.replayed:
                self._announce()
            try:
                result = await self.execute()
            except BaseException as error:
                if self.guests is not None:
                    await self._see_guests_out(error)
                raise
            if self.guests is not None:
                await self._see_guests_out(None)
            if not self.replayed:
                self.settle(result)
                self._record_result(result, began)
                if journal.claim is not None and self._must_commit():
                    await journal.commit()
            if self.run.cancelled:
                raise asyncio.CancelledError  # user code swallowed the first one
        except BaseException as error:
            if isinstance(error, Pause):
                self.on_pause(began)
            self._announce_failure(error)
            if isinstance(error, SystemExit) and in_service.get():
                raise FatalError(f"The run's code called sys.exit({error.code!r}).") from error
            raise
        finally:
            self.is_open = False
            active_scope.reset(token)
        if self._announced:
            self.emit_completed(result)
        return result

    def record(self, op: Any, **fields: Any) -> None:
        record: Any = {"op": op, "path": self.path, "at": time.time(), "kind": self.kind, "label": self.label, **fields}
        if fingerprint := self._checked_fingerprint():
            record["fingerprint"] = fingerprint
        self.run.journal.add(record)

    def dump_result(self, result: T, charges: Sequence[Charge]) -> dict[str, Any]:
        """The fields of a record from which `load_result` gets them back."""
        if self.run.journal.claim is None:
            return {"value": result, "usage": charges}
        usage = [(model, counts.model_dump(exclude_defaults=True)) for model, counts in charges]
        return {"value": self.encode(result), "usage": usage} if usage else {"value": self.encode(result)}

    def load_result(self, fields: Mapping[str, Any]) -> T:
        usage = fields.get("usage", ())
        if self.run.journal.claim is None:
            self.charge(usage)
            return fields["value"]  # type: ignore[no-any-return]
        self.charge([(model, UsageMetrics(**counts)) for model, counts in usage])
        return self.decode(fields["value"])

    def _checked_fingerprint(self) -> str | None:
        return self.known_fingerprint if self.run.journal.claim is None else self.fingerprint()

    def _attach(self, parent: Scope, key: str) -> None:
        self.run = parent.run
        self.parent = parent
        self.path = parent.path_of(key)
        self.cast = parent.cast
        self.observers = parent.observers
        self.readers = parent.readers
        self.withheld = parent.withheld or parent.sees_drafts
        self.charges = []
        self.enter()
        if self.options:
            cast = self.cast
            self.cast = Cast(cast.crew, cast.task, cast.agent, cast.names, {**cast.options, **self.options})
        if self.verbose and not parent.verbose:
            from crewrt.runtime.progress import Progress

            self.observers += (Progress(),)
        elif parent.verbose:
            self.verbose = True
        if self.budget or "budget" in self.options:
            self.run.has_budget = True
        if self.own_reader is not None:
            self.observers += (self.own_reader,)
            self.readers += (self.own_reader,)

    def _matches(self, earlier: Record) -> bool:
        journal = self.run.journal
        if earlier.get("fingerprint") == self._checked_fingerprint():
            return True
        if self.path in journal.inherited:
            journal.add({"op": "forget", "path": self.path, "at": time.time()})
            return False
        names = self.cast.names
        owner = ", ".join(repr(names[name][:60]) for name in ("task_name", "agent_role") if names.get(name))
        raise ResumeMismatchError(
            f"Run {self.run.run_id!r} can't be resumed: the input of step {self.path!r} ({owner or self.label}) "
            "differs from the recorded one, so a prompt, a tool or the order of the work has changed. Put that back, "
            "or fork the run to redo what changed: (await RuntimeState.load(checkpoint, run_id)).fork().",
            path=self.path,
        )

    def _replay(self, record: Record) -> T:
        self.is_open = False
        return self.load_result(record)

    def _announce(self) -> None:
        # In a fork, or after more work was added, a step can be new under a parent that had finished.
        if isinstance(self.parent, Step) and self.parent.replayed:
            self.parent.replayed = False
            self.parent._announce()
        if not self.replayable and (self.run.journal.claim is not None or self.known_fingerprint):
            self.record("start")
        if self.observed():
            self._announced = True
            self.emit_started()

    def _announce_failure(self, error: BaseException) -> None:
        if not self._announced:
            return
        if isinstance(error, Pause):
            self.emit_paused()
        elif isinstance(error, asyncio.CancelledError):
            self.emit_cancelled()
        else:
            self.emit_failed(describe(error))

    def _record_result(self, result: T, began: float) -> None:
        if self.replayable:
            self.record("done", began=began, **self.dump_result(result, self.charges))
        elif self.run.journal.claim is not None and self.keeps_output():
            self.record("done", began=began, output=as_shown(result))
        else:
            self.record("done", began=began)

    def _must_commit(self) -> bool:
        on_events = self.run.journal.on_events
        if on_events is not None and "/" in self.path:
            return self.completed_type in on_events
        return self.replayable or self._announced  # else nothing is lost without it, so it rides with the next commit

    async def _see_guests_out(self, error: BaseException | None) -> None:
        """No work outlives the step that started it, and user code can neither wrap nor swallow a guest's pause."""
        only_pauses = isinstance(error, BaseExceptionGroup) and error.split(Pause)[1] is None
        cancel = not (error is None or only_pauses or isinstance(error, Pause))
        try:
            while self.guests:
                for guest in self.guests if cancel else ():
                    guest.cancel()
                await asyncio.wait(self.guests)
        finally:
            for guest in self.guests or ():
                guest.cancel()
        if self.guest_paused and not cancel:
            raise Pause from None


async def perform_together(parent: Scope, children: Mapping[str, Step[T]]) -> list[T]:
    """Run keyed steps at once. A pause lets the others finish; an error cancels them and surfaces alone."""
    if len(children) == 1:
        [(key, step)] = children.items()
        return [await step.perform(parent, key)]
    paused = False

    async def perform(key: str, step: Step[T]) -> Any:
        nonlocal paused
        try:
            return await step.perform(parent, key)
        except Pause:
            paused = True

    async with task_group() as group:
        tasks = [group.create_task(perform(key, step)) for key, step in children.items()]
    if paused:
        raise Pause
    return [task.result() for task in tasks]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """One whose first error surfaces alone."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return
    raise first_error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
