"""Make a recorded change again in a state that is in use, so that what the method holds of it stays part of it."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

from crewrt.flow.changes import ABSENT, Change, Path, apply_to, differences, value_at
from crewrt.runtime.copies import clone
from crewrt.runtime.equality import equal, unequal_places
from crewrt.runtime.values import describe_value, fingerprint_of

_NUMBERS = (int, float, Decimal)


def list_edits(old: list[Any], new: list[Any], path: Path) -> Iterator[Change]:
    """An edit inside one item, with what was appended; or else the stretch that has changed."""
    new = new[:]  # a thread may be at work on it
    shared = min(len(old), len(new))
    changed = list(islice(unequal_places(old[:shared], new[:shared]), 2))
    if len(changed) <= 1 and len(new) >= len(old):
        for index in changed:
            yield from differences(old[index], new[index], (*path, index), lists=list_edits)
        if len(new) > len(old):
            yield "extend", path, clone(new[shared:])
        return
    start, tail = changed[0] if changed else shared, 0
    while tail < shared - start and equal(old[-1 - tail], new[-1 - tail]):
        tail += 1
    yield "splice", path, (start, len(old) - tail, clone(new[start : len(new) - tail]))


def as_count(before: Any, change: Change) -> Change:
    """Where writers overlap, a number may include the part of one that is to run again, so its rise is kept."""
    action, path, new = change
    if action == "set" and type(new) in _NUMBERS and type(old := value_at(before, path)) in _NUMBERS:
        return "count", path, (old, new)
    return change


def anchor_of(state: Any, change: Change) -> str | None:
    """A digest of what a change by position applies to. Another item may stand there on resume, such as another's."""
    action, path, _ = change
    ties, value = [], state
    with suppress(LookupError, TypeError):
        for key in path:
            holder, value = value, value_at(value, (key,))
            if type(holder) is list:
                ties.append(describe_value(value))
        if action == "splice":
            ties.append(len(value))
        return fingerprint_of(ties) if ties else None
    return ""


def fits(state: Any, change: Change) -> bool:
    action, path, _ = change
    with suppress(LookupError, TypeError):
        return value_at(state, path[:-1] if action in ("set", "count", "delete", "create") else path) is not ABSENT
    return False


def redo_change(state: Any, change: Change) -> None:
    action, path, value = change
    if action == "splice":  # items that have only moved stay the same objects
        start, stop, items = value
        spare = value_at(state, path)[start:stop]
        value = start, stop, [_taken(spare, item) for item in items]
    elif action == "count":
        (old, new), now = value, value_at(state, path)
        action, value = "set", new if now == old or type(now) not in (type(old), type(new)) else now + new - old
    else:
        value = clone(value)
    apply_to([state], [(action, path, value)], lambda holder, key: value_at(holder, (key,)))


def _taken(spare: list[Any], item: Any) -> Any:
    index = next((index for index, each in enumerate(spare) if equal(each, item)), None)
    return clone(item) if index is None else spare.pop(index)
