"""Writes to the state by tools, callbacks and other steps inside a method.

A method that is resumed runs again from its top, but those steps do not. So each step's record holds its writes.
"""

import time
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING, Any

from crewrt.flow.changes import apply_in_place, clone, differences, pack_changes, unpack_changes
from crewrt.runtime.recording import Recording
from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Step

if TYPE_CHECKING:
    from crewrt.flow.method import MethodRun

Entry = tuple[int, Any]
"""When some changes were made, and those changes."""


class InnerWrites:
    """What changes in the method's view is put down to the step that asked for the state last."""

    def __init__(self, method: "MethodRun") -> None:
        self._method, self._view = method, method.view
        self._is_stored = method.run.journal.claim is not None
        self._lock = Lock()
        self._writers: list[Recording[Any]] = []
        self._before: Any = None
        self._entries: dict[Recording[Any], dict[int, Any]] = {}
        self._applied: set[int] = set()
        self._clock = 0
        self._saved: list[Entry] | None = None
        """Those of earlier attempts that are still to be made, the first one last."""

    def hand_to(self, scope: Scope) -> None:
        with self._lock:
            self._switch(self._replayable_around(scope))

    def entries_of(self, step: Recording[Any]) -> list[Entry]:
        with self._lock:
            if step in self._writers:
                self._switch([])
            entries = self._entries.get(step, {}).items()
        return [(at, pack_changes(changes) if self._is_stored else changes) for at, changes in entries]

    def redo(self, step: Recording[Any], entries: list[Entry]) -> None:
        """Also those of steps that wrote before it, since steps that overlapped may be replayed in another order."""
        with self._lock:
            writers, saved, last = self._writers, self._earlier_entries(), max(at for at, _ in entries)
            self._switch([])
            while saved and saved[-1][0] <= last:
                at, changes = saved.pop()
                if at not in self._applied:
                    self._applied.add(at)
                    apply_in_place(self._view, self._loaded(changes))
            for at, changes in entries:
                self._credit(self._replayable_around(step), at, self._loaded(changes))
            self._switch(writers)

    def _switch(self, writers: list[Recording[Any]]) -> None:
        if writers == self._writers:
            return
        now = self._snapshot()
        if self._writers and (changes := list(differences(self._before, now))):
            self._clock = max(self._clock + 1, time.time_ns())
            self._applied.add(self._clock)
            self._credit(self._writers, self._clock, changes)
        self._writers, self._before = writers, now if writers else None
        for writer in writers:
            writer.ledgers = {**writer.ledgers, self._method.path: self}

    def _credit(self, writers: list[Recording[Any]], at: int, changes: Any) -> None:
        for writer in writers:
            writer.ledgers = {**writer.ledgers, self._method.path: self}
            self._entries.setdefault(writer, {})[at] = changes

    def _snapshot(self) -> Any:
        while True:
            with suppress(RuntimeError):  # a sync tool changed a dict while it was being copied
                return clone(self._view)

    def _replayable_around(self, scope: Scope) -> list[Recording[Any]]:
        steps: list[Recording[Any]] = []
        for outer in scope.lineage():
            if outer is self._method:
                break
            if isinstance(outer, Step) and outer.replayable:
                steps.append(outer)
        return steps

    def _earlier_entries(self) -> list[Entry]:
        if self._saved is None:
            path, records = self._method.path, self._method.run.journal.latest.values()
            results: list[Any] = [record.get("held", record) for record in records]
            written = (result.get("writes", {}).get(path, ()) for result in results)
            self._saved = sorted((entry for each in written for entry in each), key=lambda entry: -entry[0])
        return self._saved

    def _loaded(self, changes: Any) -> Any:
        return unpack_changes(changes) if self._is_stored else changes
