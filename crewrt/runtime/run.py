"""The Run, which holds all that changes during one kickoff, and how work becomes a run or joins one."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from crewrt import events
from crewrt.errors import (
    CheckpointError,
    ConfigurationError,
    HumanFeedbackPending,
    NestingLimitError,
    RunCancelledError,
)
from crewrt.events.bus import Audience, event_bus
from crewrt.logs import standard_logger
from crewrt.runtime.journal import Journal, Status
from crewrt.runtime.keys import next_key
from crewrt.runtime.recording import Failure, Recording
from crewrt.runtime.scope import Scope, active_scope, current_scope
from crewrt.runtime.step import Pause, Step
from crewrt.threads import running_loop

if TYPE_CHECKING:
    from crewrt.runtime.answers import HumanRequest

T = TypeVar("T")

DEEPEST_NESTING = 50

Opening = Callable[[], Awaitable[tuple[Journal, Step[T]]]]
"""Claims a run's journal and plans its top step."""


class Run:
    """One kickoff or resume in progress. `event_bus.runs()` lists them."""

    task: "asyncio.Task[Any]"
    journal: Journal
    depth = 0
    callers: tuple[tuple[str, str], ...] = ()
    """The name and id of each run from inside which it was started."""
    tool_cache: Any = None
    has_budget = False
    is_ending = False
    """Its outcome is settled, and is being saved."""
    status_if_cancelled: Status = "cancelled"

    def __init__(self, run_id: str, name: str, opening: Opening[Any]) -> None:
        self.run_id: str = run_id
        self.name: str = name
        if host := current_scope():
            self.depth, self.callers = _depth_below(host), (*host.run.callers, (host.run.name, host.run.run_id))
        self.started_at = time.time()
        self.seq = 0
        self.cancelled = False
        self.requests: list[HumanRequest] = []
        self.loop = asyncio.get_running_loop()
        token = active_scope.set(None)  # neither this run nor its handlers belong to the step that starts it
        self.audience = Audience(event_bus)
        self.task = asyncio.create_task(self._drive(opening), name=f"crewrt run {run_id}")
        active_scope.reset(token)
        event_bus.own(self)

    def cancel(self) -> None:
        self.cancelled = True
        if running_loop() is self.loop:
            self.task.cancel()
        else:
            self.loop.call_soon_threadsafe(self.task.cancel)

    def stop(self, status: Status) -> None:
        """Cancel it unless its outcome is settled. `interrupted` leaves it on record as still to be finished."""
        if not self.is_ending:
            self.status_if_cancelled = status
            self.cancel()

    async def _drive(self, opening: Opening[T]) -> T:
        self.journal, step = await opening()
        del opening
        root = Scope.root(self)
        if standard_logger.isEnabledFor(logging.INFO):
            from crewrt.runtime.progress import EventLog

            root.observers = (EventLog(),)
        try:
            return await self._perform(root, step)
        except Pause:
            if step.observed():
                step.emit(events.RunPausedEvent, requests=self.requests)
            return step.pause_result(self._pending())
        finally:
            if not self.cancelled:
                await self.audience.catch_up()

    async def _perform(self, root: Scope, step: Step[T]) -> T:
        status: Status = "failed"
        try:
            result = await step.perform(root, step.kind)
            status = "completed"
        except Pause:
            status = "paused"
            raise
        except asyncio.CancelledError:
            status = self.status_if_cancelled
            self.cancelled = True
            raise
        finally:
            self.is_ending = True
            await self.journal.close(status)
        return result

    def _pending(self) -> HumanFeedbackPending:
        in_memory = self.journal.claim is None
        requests = sorted(self.requests, key=lambda request: (len(request.path), request.path))
        handle = "pending" if in_memory else "pending.run_id"
        return HumanFeedbackPending(
            f"Run {self.run_id!r} is paused, waiting for a person: {', '.join(r.kind for r in requests)}. "
            f"Catch this as `pending`, read pending.requests, then call resume({handle}, answers={{request.id: ...}}).",
            run_id=self.run_id,
            requests=requests,
            journal=self.journal if in_memory else None,
        )

    def __repr__(self) -> str:
        return f"Run(run_id={self.run_id!r}, name={self.name!r})"


class Guest:
    """A step that user code started inside another. It shares that run's journal, stream, usage and cancellation."""

    _siblings: "set[asyncio.Task[Any]]"

    def __init__(self, host: Scope, step: Step[Any]) -> None:
        _depth_below(host)
        self.run_id = host.run.run_id
        if running_loop() is not host.run.loop:  # user code in a thread has started a loop of its own
            self._siblings = set()
            self.task = asyncio.create_task(_on_loop_of(host, step))
            return
        key = next_key(host, f"inner.{step.kind}", step.known_fingerprint, step.for_whom)
        if host.failed_guests:
            host.go_on_from_failures()
        self.task = asyncio.create_task(self._perform(host, step, key), name=f"crewrt step {host.path_of(key)}")
        self._siblings = host.guests = host.guests or set()
        self._siblings.add(self.task)
        self.task.add_done_callback(self._siblings.discard)

    async def _perform(self, host: Scope, step: Step[Any], key: str) -> Any:
        try:
            return await step.perform(host, key)
        except Pause:
            host.guest_paused = True
            raise
        except Exception as error:
            if step.kind != "question":
                _note_failure(host, Failure(step, error, step.culprit_for(error)))
            raise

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

    def note_outcome(task: "asyncio.Task[Any]") -> None:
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


def _note_failure(host: Scope, failure: Failure) -> None:
    if not isinstance(failure.error, CheckpointError | HumanFeedbackPending):
        host.failed_guests = [*host.failed_guests, failure]


def _depth_below(host: Scope) -> int:
    """How many kickoffs would lie around one that starts here. Too many are fatal, or each level would try again."""
    depth = host.run.depth + host.path.count("/inner.") + 1
    if depth > DEEPEST_NESTING:
        raise NestingLimitError(
            f"Run {host.run.name!r} nests runs over the limit of {DEEPEST_NESTING} levels. Look for a tool, hook or "
            "flow method that starts what it is part of, and give it a way to stop."
        )
    return depth


async def _on_loop_of(host: Scope, step: Step[Any]) -> Any:
    async def join() -> Any:
        return await outcome(Guest(host, step))

    if step.own_reader is not None:
        raise ConfigurationError("A stream can't be read on another event loop than its run's. Make the caller async.")
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(join(), host.run.loop))


Job = Run | Guest


def new_run_id() -> str:
    return os.urandom(16).hex()


def start(step: Step[Any], host: Scope | None, name: str) -> Job:
    """Perform a step inside `host`, or else as a run of its own that is not saved."""
    if host is not None:
        return Guest(host, step)

    async def opening() -> tuple[Journal, Step[Any]]:
        return Journal({}), step

    return Run(new_run_id(), name, opening)


async def wait_for(job: Job) -> None:
    """Wait until the job has ended. If the caller is cancelled, so is the job, and it has stopped when this raises."""
    task, cancelled = job.task, None
    while not task.done():
        ended = task.get_loop().create_future()
        task.add_done_callback(partial(_wake, ended))
        try:
            await ended
        except asyncio.CancelledError as error:
            cancelled = error
            job.cancel()
    if not task.cancelled():
        task.exception()  # marks it as seen
    if cancelled is not None:
        raise cancelled


def _wake(waiter: "asyncio.Future[None]", _: object) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def outcome(job: Job) -> Any:
    await wait_for(job)
    if job.task.cancelled():
        raise RunCancelledError(f"Run {job.run_id!r} was cancelled.")
    if isinstance(job, Guest) and isinstance(job.task.exception(), Pause):
        await job.let_siblings_finish()
    return job.task.result()
