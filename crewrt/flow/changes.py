"""Find what a method changed in a flow's state, and apply such changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import dropwhile
from typing import Any, Literal

from crewrt.runtime.codec import pack, parts_of, unpack
from crewrt.runtime.copies import ATOMS, clone_within, put_part, remove_part, twin
from crewrt.runtime.equality import equal, exactly, unequal_places

Path = tuple[Any, ...]
Action = Literal["set", "delete", "create", "extend", "add", "remove", "order", "splice", "count"]
Change = tuple[Action, Path, Any]
"""`create` puts an empty container where there is none; `extend` is for lists, `add` and `remove` for sets.
`order` moves keys to the end of a dict.

`splice` replaces a stretch of a list, and `count` moves a number. Only the records of steps inside a method hold those.
"""

ListDifferences = Callable[[list[Any], list[Any], Path], Iterator[Change]]

ABSENT: Any = object()


def differences(old: Any, new: Any, path: Path = (), lists: ListDifferences | None = None) -> Iterator[Change]:
    """The values in the changes are copies. `lists` is another way to compare two lists."""
    kind = type(new)
    if old is ABSENT and kind in (list, dict, set):  # so that two methods may both begin it
        yield "create", path, kind()
        old = kind()
    if type(old) is not kind:
        yield "set", path, clone_within(new)
    elif kind is list and (lists or len(new) >= len(old)):
        yield from (lists or _list_differences)(old, new, path)
    elif kind is set:
        if old - new:
            yield "remove", path, old - new
        if new - old:
            yield "add", path, new - old
    elif kind in ATOMS or (parts := parts_of(new)) is None:
        if not equal(old, new):
            yield "set", path, clone_within(new)
    else:
        yield from _part_differences(parts_of(old) or {}, parts, path, lists, isinstance(new, dict))


def overlooked(old: Any, new: Any, path: Path = ()) -> Iterator[Change]:
    """Only the changes that `==` is blind to, such as of `1` to `1.0` in a row."""
    if equal(old, new):
        yield from exactly(list, differences(old, new, path))
    elif type(old) is type(new) is list:
        for place, pair in enumerate(zip(old, new, strict=False)):
            yield from overlooked(*pair, (*path, place))
    elif type(old) is type(new) and (parts := parts_of(new)):
        for key, earlier in (parts_of(old) or {}).items():
            yield from overlooked(earlier, parts.get(key, ABSENT), (*path, key))


def _part_differences(
    old: Mapping[Any, Any], new: Mapping[Any, Any], path: Path, lists: ListDifferences | None, is_ordered: bool
) -> Iterator[Change]:
    keys, count = list(new), len(old)
    is_in_order = keys[:count] == list(old)
    if is_in_order and count >= 64:
        keys[:count] = [keys[place] for place in unequal_places(list(old.values()), list(new.values())[:count])]
    for key in keys:
        if (item := new.get(key, ABSENT)) is not ABSENT and (earlier := old.get(key, ABSENT)) is not item:
            if type(item) not in ATOMS:
                yield from differences(earlier, item, (*path, key), lists)
            elif not equal(earlier, item):
                yield "set", (*path, key), item
    if is_in_order:
        return
    for key in old.keys() - new.keys():
        yield "delete", (*path, key), None
    if is_ordered:
        rest = iter(old)
        if not old.keys().isdisjoint(last := list(dropwhile(lambda key: key in rest, keys))):
            yield "order", path, last


def _list_differences(old: list[Any], new: list[Any], path: Path) -> Iterator[Change]:
    if len(new) > len(old):
        is_appended = equal(old, new[: len(old)])
        yield ("extend", path, clone_within(new[len(old) :])) if is_appended else ("set", path, clone_within(new))
    else:
        for place in unequal_places(old, new):
            yield from differences(old[place], new[place], (*path, place))


def applied(state: Any, changes: Sequence[Change]) -> Any:
    """A new state that shares all that did not change with the old one."""
    root = [state]
    owned: dict[int, Any] = {}

    def own(holder: Any, key: Any) -> Any:
        value = value_at(holder, (key,))
        if id(value) not in owned:
            value = value.copy() if type(value) in (dict, list, set) else twin(value)
            owned[id(value)] = value
            put_part(holder, key, value)
        return value

    apply_to(root, changes, own)
    return root[0]


def apply_to(root: list[Any], changes: Sequence[Change], own: Callable[[Any, Any], Any]) -> None:
    """`own` gives the part of a holder that may be changed."""
    for action, path, value in changes:
        holder, key = root, 0
        for step in path:
            holder, key = own(holder, key), step
        if action == "set" or (action == "create" and value_at(holder, (key,)) is ABSENT):
            put_part(holder, key, value)
        elif action == "delete":
            remove_part(holder, key)
        elif action == "order":
            parts = own(holder, key)
            for name in filter(parts.__contains__, value):
                parts[name] = parts.pop(name)
        elif action == "splice":
            own(holder, key)[value[0] : value[1]] = value[2]
        elif action != "create":
            getattr(own(holder, key), _METHODS[action])(value)


_METHODS = {"extend": "extend", "add": "update", "remove": "difference_update"}


def value_at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key] if type(value) is list else (parts_of(value) or {}).get(key, ABSENT)
    return value


def pack_changes(changes: Sequence[Change]) -> list[Any]:
    return [[action, pack(list(path), "A key"), pack(value, name_of(path))] for action, path, value in changes]


def unpack_changes(packed: Sequence[Any]) -> list[Change]:
    return [(action, tuple(unpack(path)), unpack(value)) for action, path, value in packed]


def name_of(path: Path) -> str:
    return "state" + "".join(f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in path)
