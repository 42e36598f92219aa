"""A flow's state while it runs: each method works on its own view, and their changes merge as they finish."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import Lock
from typing import Annotated, Any

from pydantic import BaseModel

from crewrt.errors import ConfigurationError, StateConflictError
from crewrt.flow.changes import ABSENT, Change, Path, applied, differences, name_of, overlooked, value_at
from crewrt.runtime.copies import TOO_DEEP, clone_within
from crewrt.runtime.equality import exactly


class FlowState(BaseModel):
    """An optional base for a flow's state. Any other model gets an `id` added."""

    id: str = ""


@dataclass(frozen=True)
class Merge:
    """Says how overlapping writes to a field combine: `function(current, base, mine)` returns the new value."""

    function: Callable[[Any, Any, Any], Any]


SUM = Merge(lambda current, base, mine: (current or 0) + mine - (base or 0))
LAST = Merge(lambda current, base, mine: mine)
Counter = Annotated[int, SUM]


@dataclass(frozen=True, slots=True)
class Version:
    """Its value is never changed, so holding on to one costs nothing."""

    number: int
    value: Any


class SharedState:
    def __init__(self, value: Any, rules: Mapping[str, Merge]) -> None:
        self.version = Version(0, clone_within(value))
        self._rules = rules
        self.lock = Lock()
        self._stray: tuple[Any, Any] | None = None
        self._spare: Any = value
        """A copy of the latest version that no method is using. One that runs alone takes it, so it copies nothing."""
        self._may_lag = False
        """The latest version may lack changes that `==` is blind to. They are in the copy that is handed on."""
        self._replaced: dict[Path, tuple[int, str]] = {}
        self._touched: dict[Path, tuple[int, str]] = {}
        """The last writer of each path: in whole, and in whole or in part."""

    def outside_view(self) -> Any:
        if self._spare is None:
            self._spare = clone_within(self.version.value)
        return self._spare

    def view_of(self, base: Version) -> Any:
        """Call it with the lock held."""
        if base is self.version and (spare := self._spare) is not None:
            self._spare = None
            return spare
        return clone_within(base.value)

    def stray_view(self) -> Any:
        """For a thread that belongs to no method that we know of."""
        with self.lock:
            self._stray = self._stray or (self.version.value, clone_within(self.version.value))
            return self._stray[1]

    def check_strays(self) -> None:
        stray, self._stray = self._stray, None
        for _, path, _ in differences(*stray) if stray else ():
            raise StateConflictError(
                f"A thread wrote {name_of(path)} while several methods were running, so the write belongs to none of "
                "them. Read `state = self.state` in the method, and let its threads use that."
            )

    def catch_up(self, view: Any) -> list[Change]:
        """Call it before the latest version has to stand in for the copy. `view` is that, if a method has taken it."""
        view = self._spare if view is None else view
        changes = list(overlooked(self.version.value, view)) if self._may_lag and view is not None else []
        self._may_lag = False
        if changes:
            self.version = Version(self.version.number + 1, applied(self.version.value, changes))
        return changes

    def resolve(self, base: Version, view: Any, writer: str, *, alone: bool) -> list[Change]:
        """What `writer` changed, as it applies to the latest version."""
        self._may_lag = alone and base is self.version
        try:
            changes = (
                list(differences(base.value, view)) if self._may_lag else exactly(list, differences(base.value, view))
            )
        except RecursionError:
            raise ConfigurationError(TOO_DEEP) from None
        if base is self.version:
            return changes
        resolved: list[Change] = []
        merged = set()
        for change in changes:
            field = change[1][:1]
            if field and (rule := self._rules.get(field[0])) and self._touched.get(field, (0,))[0] > base.number:
                if field not in merged:
                    merged.add(field)
                    values = (value_at(state, field) for state in (self.version.value, base.value, view))
                    resolved.append(
                        ("set", field, rule.function(*(None if v is ABSENT else clone_within(v) for v in values)))
                    )
            else:
                self._check(change, base, writer)
                resolved.append(change)
        return resolved

    def _check(self, change: Change, base: Version, writer: str) -> None:
        action, path, value = change
        rivals = [self._replaced.get(path[:depth]) for depth in range(len(path) + 1)]
        clashes = action == "create" and type(value_at(self.version.value, path)) not in (object, type(value))
        if action in ("set", "delete") or clashes:
            rivals.append(self._touched.get(path))
        for number, rival in filter(None, rivals):
            if number > base.number:
                raise StateConflictError(
                    f"{rival} and {writer} overlapped and both wrote {name_of(path)}, so one write would be lost. "
                    "Have them write different keys or append to a list; or say how to merge, with a field typed "
                    f"Counter or Annotated[..., Merge(function)], or with state_merge = {{{(*path, 'key')[0]!r}: SUM}}."
                )

    def commit(self, changes: list[Change], writer: str, base: Version, view: Any, *, alone: bool) -> None:
        with self.lock:
            if view is not None and base is self.version:
                self._spare = view
            elif changes:
                self._spare = None
            if not changes:
                return
            self.version = Version(self.version.number + 1, applied(self.version.value, changes))
        if alone:  # no method could clash with it, as any that starts later sees its writes
            return
        mark = self.version.number, writer
        for action, path, _ in changes:
            if action in ("set", "delete"):
                self._replaced[path] = mark
            for depth in range(len(path) + 1):
                self._touched[path[:depth]] = mark
