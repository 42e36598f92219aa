"""Tell whether a value and its clone still hold the same, whatever their classes call equal."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pydantic import BaseModel


class Shortcut(NamedTuple):
    """Compare with `==`. It is ten times as fast as the exact way, but blind to a change of type or order in a list."""

    sample: int | None
    """How many items of each list are compared exactly as well. With None, the shortcut is not taken."""
    loose_classes: set[type]
    """Those cloned so far whose `==` is not that of all their fields. One is enough to rule the shortcut out."""


shortcut: ContextVar[Shortcut | None] = ContextVar("crewrt_shortcut", default=None)

_TOLD_BY_REPR = (Decimal, datetime, time)
"""Their `==` does not see places or zones."""
_MODEL_PARTS = ("__dict__", "__pydantic_extra__")
_fields_of = attrgetter("__dict__")
_verdicts: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def note_class(kind: type) -> None:
    if (compares_all := _verdicts.get(kind)) is None:
        compares_all = _verdicts[kind] = _compares_all(kind)
    if not compares_all and (current := shortcut.get()):
        current.loose_classes.add(kind)


def _compares_all(kind: Any) -> bool:
    if not (fields := getattr(kind, "__dataclass_fields__", None)):
        return issubclass(kind, dict) or kind.__eq__ is BaseModel.__eq__
    code = getattr(vars(kind).get("__eq__"), "__code__", None)
    is_generated = code is not None and code.co_filename == "<string>"
    return is_generated and all(field.compare for field in fields.values())


def exactly[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call it with an `equal` that takes no shortcut."""
    context = copy_context()
    if current := shortcut.get():
        context.run(shortcut.set, Shortcut(None, current.loose_classes))
    return context.run(function, *arguments)


def equal(one: Any, other: Any) -> bool:
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if (short := shortcut.get()) is None or short.sample is None or short.loose_classes or kind in _TOLD_BY_REPR:
        return _all_same_of(kind, [one], [other], 0)
    if kind is list and one and isinstance(one[0], BaseModel) and _are_of_one_closed_model(one + other):
        one, other = list(map(_fields_of, one)), list(map(_fields_of, other))  # a model's == costs four times this
    return _compare(one, other) and (not short.sample or _all_same_of(kind, [one], [other], short.sample))


def unequal_places(ones: list[Any], others: list[Any], start: int = 0) -> Iterator[int]:
    """Of two lists of one length. It halves them, as to compare many items at once costs far less."""
    if equal(ones, others):
        return
    if len(ones) <= 16:
        yield from (place for place, same in enumerate(map(equal, ones, others, strict=False), start) if not same)
    else:
        half = len(ones) // 2
        yield from unequal_places(ones[:half], others[:half], start)
        yield from unequal_places(ones[half:], others[half:], start + half)


def _compare(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except TypeError, ValueError:  # arrays and the like compare item by item
        return False


def _are_of_one_closed_model(items: list[BaseModel]) -> bool:
    return items[0].model_config.get("extra") != "allow" and len(set(map(type, items))) == 1


def _all_same(ones: Iterable[Any], others: Iterable[Any], sample: int) -> bool:
    """Compare as many pairs, a level of depth at a time, so that the loops run in C."""
    ones, others = list(ones), list(others)
    if all(map(is_, ones, others, strict=False)):  # a clone shares its texts and numbers
        return True
    kinds = list(map(type, ones))
    if kinds != list(map(type, others)):
        return False
    if len(set(kinds)) == 1:
        return _all_same_of(kinds[0], ones, others, sample)
    are_apart = list(map(is_not, ones, others, strict=False))
    ones, others, kinds = (list(compress(each, are_apart)) for each in (ones, others, kinds))
    masks = ((kind, list(map(is_, kinds, repeat(kind)))) for kind in set(kinds))
    return all(_all_same_of(kind, [*compress(ones, mask)], [*compress(others, mask)], sample) for kind, mask in masks)


def _all_same_of(kind: type, ones: list[Any], others: list[Any], sample: int) -> bool:
    flat = chain.from_iterable
    if issubclass(kind, dict | list | tuple | deque):
        if (sizes := list(map(len, ones))) != list(map(len, others)):
            return False
        if issubclass(kind, dict):
            mine, theirs = (flat(map(kind.values, each)) for each in (ones, others))
            return list(flat(ones)) == list(flat(others)) and _all_same(mine, theirs, sample)
        stride = -(-max(sizes) // sample) | 1 if sample else 1  # odd, as rows often alternate; from the newest
        some, others_too = (islice(flat(map(reversed, each)), 0, None, stride) for each in (ones, others))
        return _all_same(some, others_too, sample)
    if names := _MODEL_PARTS if issubclass(kind, BaseModel) else getattr(kind, "__dataclass_fields__", None):
        return all(_all_same(map(part, ones), map(part, others), sample) for part in map(attrgetter, names))
    if kind in _TOLD_BY_REPR:
        return list(map(repr, ones)) == list(map(repr, others))
    return _compare(ones, others)
