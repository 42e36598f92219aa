"""Writes to the state by tools, callbacks and other steps inside a method.

A method that is resumed runs again from its top, but those steps do not. So each works on a view of its own, which
shows just what it wrote, and its record holds that. The views catch up with each other whenever one is asked for.
"""

import time
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from threading import Lock
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt.flow.changes import Change, apply_in_place, differences, pack_changes, unpack_changes, value_at
from crewrt.runtime.copies import clone
from crewrt.runtime.recording import Recording
from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Step

if TYPE_CHECKING:
    from crewrt.flow.method import MethodRun

Entry = tuple[int, Any]
"""When some changes were made, and those changes."""

_NUMBERS = (int, float, Decimal)


@dataclass(eq=False)
class View:
    writers: list[Recording[Any]]
    """Its step, and then the replayable ones around that."""
    value: Any
    published: Any


class InnerWrites:
    def __init__(self, method: "MethodRun") -> None:
        self._method, self._state = method, method.view
        self._is_stored = method.run.journal.claim is not None
        self._lock = Lock()
        self._views: dict[Recording[Any], View] = {}
        self._current: View | None = None
        """The one that was asked for last, unless the method's state has moved on since."""
        self._entries: dict[Recording[Any], dict[int, list[Change]]] = {}
        self._made: set[int] = set()
        self._clock = 0
        self._saved: list[Entry] | None = None
        """Those of earlier attempts that are still to be made, the first one last."""

    def view_for(self, scope: Scope) -> Any:
        writers = [step for step in self._replayable_around(scope) if step.is_open]
        with self._lock:
            view = self._views.get(writers[0]) if writers else None
            if view is None or view is not self._current:
                self._publish(self._current)
                self._current = self._caught_up(view, writers) if writers else None
            return self._current.value if self._current else self._state

    def entries_of(self, step: Recording[Any]) -> list[Entry]:
        with self._lock:
            self._publish(self._current)
            if (view := self._views.get(step)) is not self._current:
                self._publish(view)
            self._current, entries = None, list(self._entries.get(step, {}).items())
        return [(at, pack_changes(changes) if self._is_stored else changes) for at, changes in entries]

    def finish(self) -> None:
        with self._lock:
            while self._views:
                self._publish(self._views.popitem()[1])
            self._current = None

    def redo(self, step: Recording[Any], entries: list[Entry]) -> None:
        """Also those of steps that wrote before it, since steps that overlapped may be replayed in another order."""
        with self._lock:
            self._publish(self._current)
            self._current, saved, last = None, self._earlier_entries(), max(at for at, _ in entries)
            while saved and saved[-1][0] <= last:
                at, changes = saved.pop()
                if at not in self._made:
                    self._made.add(at)
                    apply_in_place(self._state, [_as_of(self._state, change) for change in self._loaded(changes)])
            for at, changes in entries:
                self._credit(self._replayable_around(step), at, self._loaded(changes))

    def _caught_up(self, view: View | None, writers: list[Recording[Any]]) -> View:
        for ended in [step for step in self._views if not step.is_open]:
            self._publish(self._views.pop(ended))
        self._publish(view)
        latest = _snapshot(self._state)
        if view is None:
            view = self._views[writers[0]] = View(writers, clone(latest), latest)
            if isinstance(latest, BaseModel):  # private attributes are not tracked, so they are shared
                object.__setattr__(view.value, "__pydantic_private__", self._state.__pydantic_private__)
            self._credit(writers, 0, [])
        else:
            apply_in_place(view.value, list(differences(view.published, latest)), refill=True)
            view.published = latest
        return view

    def _publish(self, view: View | None) -> None:
        if view is None:
            return
        before, view.published = view.published, _snapshot(view.value)
        if changes := list(differences(before, view.published)):
            apply_in_place(self._state, changes)
            self._clock = max(self._clock + 1, time.time_ns())
            self._made.add(self._clock)
            self._credit(view.writers, self._clock, [_with_origin(before, change) for change in changes])

    def _credit(self, writers: list[Recording[Any]], at: int, changes: list[Change]) -> None:
        for writer in writers:
            writer.ledgers = {**writer.ledgers, self._method.path: self}
            if changes:
                self._entries.setdefault(writer, {})[at] = changes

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


def _snapshot(value: Any) -> Any:
    while True:
        with suppress(RuntimeError):  # a thread changed a dict while it was being copied
            return clone(value)


def _with_origin(before: Any, change: Change) -> Change:
    """A number that was counted up may include the part of a step that is to run again, so its old value is kept."""
    action, path, new = change
    if action == "set" and type(new) in _NUMBERS and type(old := value_at(before, path)) in _NUMBERS:
        return "count", path, (old, new)
    return change


def _as_of(state: Any, change: Change) -> Change:
    action, path, value = change
    if action != "count":
        return change
    (old, new), now = value, value_at(state, path)
    with suppress(TypeError):
        return "set", path, new if now == old else now + new - old
    return "set", path, new
