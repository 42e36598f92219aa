"""Writes to the state by tools, callbacks and other steps inside a method.

A method that is resumed runs again from its top, but those steps do not, so each one's record holds its writes. They
all share the method's view, which this only watches: a change is put down to the task that is running, if that has
asked for the state, and otherwise to whoever asked last.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

from crewrt.errors import ConfigurationError, ResumeMismatchError
from crewrt.flow.changes import Change, Path, applied, differences, name_of, pack_changes, unpack_changes
from crewrt.flow.redoing import anchor_of, as_count, fits, list_edits, redo_change
from crewrt.flow.waking import follow, own_clock
from crewrt.runtime.copies import TOO_DEEP
from crewrt.runtime.recording import Recording, replayable_below
from crewrt.runtime.scope import Scope
from crewrt.threads import running_loop

if TYPE_CHECKING:
    from crewrt.flow.method import MethodRun

Entry = tuple[int, Any, list[str | None]]
"""When some changes were made, those changes, and the anchor of each."""
Writers = list[Recording[Any]]
"""A step, and then the replayable ones around it. The method's own code has none."""


class InnerWrites:
    def __init__(self, method: "MethodRun") -> None:
        self._method, self._view, self._seen = method, method.view, method.firing.base.value
        self._is_stored = method.run.journal.claim is not None
        self._lock = Lock()
        self._writers: Writers = []
        self._waiting: list[Writers] = []
        """Those that asked before, and may still hold a part of the state."""
        self._followed: dict[asyncio.Task[Any], Scope] = {}
        self._clocks: dict[Scope, Callable[[], object]] = {}
        """Of each step that has asked from a thread."""
        self._interrupted: tuple[Writers, object] | None = None
        """The thread that had the state when the running task woke, and what its clock read."""
        self._entries: dict[Recording[Any], dict[int, Entry]] = {}
        self._made: set[int] = set()
        self._set_at: dict[Path, int] = {}
        self._clock = 0
        self._saved: dict[str, list[Entry]] | None = None

    def hand_to(self, scope: Scope) -> None:
        writers = self._writers_at(scope)
        with self._lock:
            self._return_to_thread()
            if writers == self._writers:
                return
            self._switch_to(writers)
            if self._waiting and not writers and (loop := running_loop()):
                loop.call_soon(self._give_back)

    def note_caller(self, scope: Scope) -> None:
        if running_loop() is not scope.run.loop:
            if steps := self._writers_at(scope):
                self._clocks[steps[0]] = own_clock()
        elif task := asyncio.current_task():
            self.follow(task, scope)

    def follow(self, task: asyncio.Task[Any], scope: Scope) -> None:
        """It may hold a part of the state across an await, as in `self.state.items.append(await fetch())`."""
        is_new, self._followed[task] = task not in self._followed, scope
        if is_new:
            task.get_loop().call_soon_threadsafe(follow, task, partial(self._wake, task), self._rest)

    def _wake(self, task: asyncio.Task[Any]) -> bool:
        if not (scope := self._followed[task]).is_open or task.done():
            del self._followed[task]
            return False
        writers = self._writers_at(scope)
        with self._lock:
            self._return_to_thread()
            if writers != self._writers:
                if self._writers and (clock := self._clocks.get(self._writers[0])):
                    self._interrupted = self._writers, clock()
                self._switch_to(writers)
        return True

    def _rest(self) -> None:
        with self._lock:
            self._return_to_thread()
        self._give_back()

    def _return_to_thread(self) -> None:
        """If it has run beside the task, what has changed is likelier its work."""
        if self._interrupted:
            (writers, reading), self._interrupted = self._interrupted, None
            if self._clocks[writers[0]]() != reading:
                self._writers = writers
            self._switch_to(writers)

    def entries_of(self, step: Recording[Any]) -> list[Entry]:
        with self._lock:
            self._return_to_thread()
            if step in self._writers:
                others = [each for each in self._waiting if each[0].is_open and step not in each]
                self._switch_to(others[-1] if others else self._replayable_around(step)[1:])
            self._waiting = [each for each in self._waiting if step not in each]
            entries = list(self._entries.get(step, {}).values())
        return [(at, pack_changes(changes) if self._is_stored else changes, ties) for at, changes, ties in entries]

    def _switch_to(self, writers: Writers) -> None:
        self._catch_up()
        self._waiting = [each for each in (*self._waiting, self._writers) if each and each != writers]
        self._writers = writers
        self._credit(writers, None)

    def _give_back(self) -> None:
        """The method's code has reached an await. What is written before anyone asks again is likelier a step's."""
        with self._lock:
            self._waiting = [each for each in self._waiting if each[0].is_open]
            if self._waiting and not self._writers:
                self._switch_to(self._waiting[-1])

    def redo(self, step: Recording[Any], entries: list[Entry]) -> None:
        """Also the earlier writes of its siblings: parallel calls are replayed in another order than they ended."""
        with self._lock:
            self._catch_up()
            last, siblings = max(entry[0] for entry in entries), self._saved_under(step.path.rpartition("/")[0])
            due = [*entries, *(entry for entry in siblings if entry[0] < last)]
            for at, changes, anchors in sorted(due, key=lambda entry: entry[0]):
                if at not in self._made:
                    self._made.add(at)
                    self._redo_changes(step, at, self._loaded(changes), anchors)
            for at, changes, anchors in entries:
                self._credit(self._replayable_around(step), (at, self._loaded(changes), anchors))
            writers, self._writers = self._writers, []
            self._catch_up()
            self._writers = writers

    def _redo_changes(self, step: Scope, at: int, changes: list[Change], anchors: list[str | None]) -> None:
        due = [
            (change, anchor)
            for change, anchor in zip(changes, anchors, strict=True)
            if all(self._set_at.get(change[1][:depth], 0) < at for depth in range(len(change[1]) + 1))
        ]
        for change, anchor in due:
            if anchor is not None and anchor_of(self._view, change) != anchor:
                raise self._misfit(step, change)
        for change, _ in due:
            if not fits(self._view, change):
                raise self._misfit(step, change)
            redo_change(self._view, change)
            if change[0] == "set":
                self._set_at[change[1]] = at

    def _misfit(self, step: Scope, change: Change) -> ResumeMismatchError:
        return ResumeMismatchError(
            f"Run {step.run.run_id!r} can't be resumed: step {step.path!r} wrote {name_of(change[1])}, and "
            f"{self._method.label} has not put the same thing there this time. Make that part of the state in an "
            "earlier method, keep it in a dict by key, or have the step return its result for the method to write.",
            path=step.path,
        )

    def _catch_up(self) -> None:
        before, changes = self._seen, self._changes()
        if not changes:
            return
        self._seen = applied(before, changes)
        if self._writers:
            self._clock = max(self._clock + 1, time.time_ns())
            self._made.add(self._clock)
            if self._waiting or any(scope.has_branches for scope in self._writers[0].lineage()):
                changes = [as_count(before, change) for change in changes]
            self._credit(self._writers, (self._clock, changes, [anchor_of(before, change) for change in changes]))

    def _changes(self) -> list[Change]:
        for _ in range(100):
            with suppress(RuntimeError):  # a thread changed a dict meanwhile, or the state holds itself
                return list(differences(self._seen, self._view, lists=list_edits))
        raise ConfigurationError(TOO_DEEP)

    def _credit(self, writers: Writers, entry: Entry | None) -> None:
        for writer in writers:
            writer.ledgers = {**writer.ledgers, self._method.path: self}
            if entry:
                self._entries.setdefault(writer, {})[entry[0]] = entry

    def _writers_at(self, scope: Scope) -> Writers:
        return [step for step in self._replayable_around(scope) if step.is_open]

    def _replayable_around(self, scope: Scope) -> Writers:
        return replayable_below(self._method.path, scope)

    def _saved_under(self, parent: str) -> list[Entry]:
        if self._saved is None:
            self._saved = {}
            for path, record in self._method.run.journal.latest.items():
                result: Any = record.get("held", record)
                if record["kind"] == "tool" and (entries := result.get("writes", {}).get(self._method.path)):
                    self._saved.setdefault(path.rpartition("/")[0], []).extend(entries)
        return self._saved.get(parent, [])

    def _loaded(self, changes: Any) -> Any:
        return unpack_changes(changes) if self._is_stored else changes
