"""The one primitive. A kickoff, a task, a model call, a tool call and a question to a person are all steps."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from crewrt import events
from crewrt.errors import ExecutionTimeoutError, FatalError, HumanFeedbackPending
from crewrt.runtime.journal import Record
from crewrt.runtime.recording import Recording
from crewrt.runtime.scope import Cast, Reader, Scope, active_scope, in_service
from crewrt.runtime.values import as_shown


class Pause(BaseException):
    """Unwinds a run that waits for a person. It is no `Exception`, so that user code does not swallow it."""


class Step[T](Recording[T], ABC):
    """Subclasses say what to do and which events to emit. `perform` gives the step a path, a record and an outcome."""

    completed_type: ClassVar[str] = "step_completed"
    """The `type` of the event that ends it well, which `on_events` may name."""

    replayed = False
    """It finished in an earlier attempt, so it emits nothing."""
    options: Mapping[str, Any] = {}
    """Kickoff options that apply from this step down."""
    own_reader: Reader | None = None
    held: dict[str, Any] | None = None
    """A result whose after-hooks wait for a person."""
    _blamed: tuple[int, Step[Any]] | None = None
    _announced = False

    @abstractmethod
    async def execute(self) -> T: ...

    def enter(self) -> None:
        """Change what the step inherited from its parent."""

    async def prepare(self) -> None:
        """Run the hooks that must act before anyone hears of the step."""

    def settle(self, result: T) -> None:
        """Act on the result in the same breath as it is recorded, with no wait between the two."""

    def pause_result(self, pending: HumanFeedbackPending) -> T:
        """What kickoff does when a run with this step at its top pauses."""
        raise pending from None

    def on_pause(self, began: float) -> None:
        """Record what a resume will need to know."""
        if self.held:
            self.record("pause", began=began, held=self.held)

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
        if earlier is not None and self._matches(earlier):
            if "error" in earlier:
                self._fail_as_before(earlier)
            self.replayed = earlier["op"] == "done"
            if self.replayed and self.replayable:
                return self._replay(earlier)
        began, self.own_task = time.time(), asyncio.current_task()
        token = active_scope.set(self)
        try:
            if self.run.held_until and self.replayable:
                await self._hold()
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
            await self._break_off(error, began)
            raise
        finally:
            self.is_open, self.own_task = False, None
            if self.failed_guests:
                self.failed_guests = ()  # their tracebacks lead back here
            active_scope.reset(token)
        if self._announced:
            self.emit_completed(result)
        return result

    async def _hold(self) -> None:
        until = max(self.run.held_until.get(outer.path, 0.0) for outer in self.lineage())
        await asyncio.sleep(until - time.monotonic())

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

    def _replay(self, record: Record) -> T:
        self.is_open = False
        return self.load_result(record)

    def _fail_as_before(self, earlier: Record) -> None:
        try:
            self.fail_again(earlier)
        except Exception as error:
            self._blame(error)
            raise

    def culprit_for(self, error: BaseException) -> Step[Any] | None:
        """The outermost step in it that would be replayed, and so must fail again for the error to come again."""
        return self._blamed[1] if self._blamed and self._blamed[0] == id(error) else None

    def _blame(self, error: BaseException) -> None:
        is_culprit = (self.replayable and self.kind != "question") or isinstance(error, ExecutionTimeoutError)
        if culprit := self if is_culprit else self.culprit_for(error):
            self._blamed = id(error), culprit
            is_guest = self.path.rpartition("/")[2].startswith("inner.")
            if isinstance(self.parent, Step) and not is_guest and isinstance(error, Exception):
                self.parent._blamed = self.parent._blamed or self._blamed

    async def _break_off(self, error: BaseException, began: float) -> None:
        self.broke_off = True
        if isinstance(error, Pause):
            self.go_on_from_failures()
            self.on_pause(began)
        else:
            for failure in self.handled_guests:  # going on from them has led nowhere, so a resume tries them again
                failure.forget()
            self._blame(error)
        self._announce_failure(error)
        if self.held and isinstance(error, Pause):  # its siblings may go on for long
            await self.run.journal.commit()
        if isinstance(error, SystemExit) and in_service.get():
            raise FatalError(f"The run's code called sys.exit({error.code!r}).") from error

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
            self.record("done", began=began, value=self.dump_value(result), **self.dump_effects())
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
        if self.refusal and not cancel:
            raise self.refusal
        if self.unclaimed and self.unclaimed.doubted_since and not cancel:  # a timeout must not hide a mismatch
            await self.unclaimed.wait(self, min(self.unclaimed.doubted_since))
        if self.guest_paused and not cancel:
            raise Pause from None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
