"""Work that user code starts inside a step."""

import asyncio
import time
from typing import Any

from crewrt.errors import CheckpointError, ConfigurationError, HumanFeedbackPending, ResumeMismatchError
from crewrt.runtime.journal import Journal, is_within
from crewrt.runtime.keys import next_key
from crewrt.runtime.line import Line, Place
from crewrt.runtime.recording import Failure, Recording
from crewrt.runtime.run import Opening, Run, depth_below
from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Pause, Step
from crewrt.runtime.unclaimed import PATIENCE, note_reached, reached_in
from crewrt.threads import running_loop


class Guest:
    """A step that user code started inside another. It shares that run's journal, stream, usage and cancellation."""

    _siblings: set[asyncio.Task[Any]]
    _path = ""
    _place: Place | None = None

    def __init__(self, host: Scope, step: Step[Any]) -> None:
        depth_below(host)
        self.host, self.run_id = host, host.run.run_id
        if running_loop() is not host.run.loop:  # user code in a thread has started a loop of its own
            self._siblings = set()
            self.task = asyncio.create_task(_on_loop_of(host, step))
            return
        host.has_branches = host.has_branches or host.own_task is not asyncio.current_task()
        key = next_key(host, f"inner.{step.kind}", step.known_fingerprint, step.for_whom)
        if host.failed_guests:
            host.go_on_from_failures()
        host.receive_guest()
        self.task = asyncio.create_task(self._perform(host, step, key), name=f"crewrt step {host.path_of(key)}")
        self._path = host.path_of(key)
        self._siblings = host.guests = host.guests or set()
        self._siblings.add(self.task)
        self.task.add_done_callback(self._siblings.discard)
        journal = host.run.journal
        if (cut := journal.latest.get(host.path_of(f"cut.{key}"))) and (lasted := cut.get("lasted")):
            host.run.held_until = {**host.run.held_until, self._path: time.monotonic() + lasted + PATIENCE}
        if (earlier := journal.latest.get(host.path_of(key))) and earlier["op"] == "done" and not journal.inherited:
            host.line = host.line or Line(journal.finished_guests.get(host.path, ()))
            self._place = earlier["at"], key
            host.line.join(self._place, self.task)

    async def _perform(self, host: Scope, step: Step[Any], key: str) -> Any:
        began = time.monotonic()
        try:
            if host.unclaimed and host.path_of(key) not in host.run.journal.latest:
                await host.unclaimed.wait(host, reached_in(host))
            if host.refusal:
                raise host.refusal
            if self._place and host.line:
                await host.line.wait_for_turn(self._place)
            return await step.perform(host, key)
        except Pause:
            host.guest_paused = True
            raise
        except asyncio.CancelledError:
            if not (host.run.cancelled or host.guest_paused or step.own_reader or step.kind == "question"):
                host.failed_guests = [*host.failed_guests, Cancellation(host, key, time.monotonic() - began)]
            raise
        except Exception as error:
            if isinstance(error, ResumeMismatchError) and is_within(error.path or "", host.path):
                host.refusal = error
            elif step.kind != "question":
                _note_failure(host, Failure(step, error, step.culprit_for(error)))
            raise

    def hand_back(self) -> None:
        """Call it in the task that awaited it, as that goes on."""
        journal = self.host.run.journal
        if journal.is_resumed and (record := journal.latest.get(self._path)) and record["op"] == "done":
            note_reached(self.host, record["at"])
        self.host.take_over()

    def cancel(self) -> None:
        self.task.cancel()

    async def let_siblings_finish(self) -> None:
        """The caller may be in a task group, which would cancel them as soon as it heard of a pause."""
        while self._siblings:
            await asyncio.wait(self._siblings)


def run_apart(host: Scope, key: str, run_id: str, name: str, opening: Opening[Any]) -> Run:
    """A run of its own that user code starts inside a step. Of that, only a failure is kept in the step's journal."""
    host.go_on_from_failures()
    trace: Recording[Any] = _Trace(host, key, name)

    async def open_unless_failed() -> tuple[Journal, Step[Any]]:
        if (earlier := host.run.journal.latest.get(trace.path)) and "error" in earlier:
            trace.fail_again(earlier)
        return await opening()

    def note_outcome(task: asyncio.Task[Any]) -> None:
        if host.is_open and not task.cancelled() and isinstance(error := task.exception(), Exception):
            _note_failure(host, Failure(trace, error, trace))

    run = Run(run_id, name, open_unless_failed)
    run.task.add_done_callback(note_outcome)
    return run


class _Trace(Recording[None]):
    kind = "step"
    replayable = True

    def __init__(self, host: Scope, key: str, label: str) -> None:
        self.run, self.parent, self.path, self.label, self.charges = host.run, host, host.path_of(key), label, []


class Cancellation:
    """User code cancelled a guest and went on, as after a timeout or a race. A resume lets it do that again."""

    def __init__(self, host: Scope, key: str, lasted: float) -> None:
        self._trace, self._lasted = _Trace(host, f"cut.{key}", "cancelled"), lasted

    def record(self) -> None:
        self._trace.record("pause", lasted=self._lasted)

    def forget(self) -> None:
        self._trace.record("pause")


def _note_failure(host: Scope, failure: Failure) -> None:
    if not isinstance(failure.error, CheckpointError | HumanFeedbackPending):
        host.failed_guests = [*host.failed_guests, failure]


async def _on_loop_of(host: Scope, step: Step[Any]) -> Any:
    from crewrt.runtime.jobs import outcome

    async def join() -> Any:
        return await outcome(Guest(host, step))

    if step.own_reader is not None:
        raise ConfigurationError("A stream can't be read on another event loop than its run's. Make the caller async.")
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(join(), host.run.loop))
