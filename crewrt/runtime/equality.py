"""Tell whether a value and its clone still hold the same, whatever their classes call equal."""

from collections import deque
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from crewrt.runtime.codec import parts_of

loose_classes: ContextVar[set[type] | None] = ContextVar("crewrt_loose_classes", default=None)
"""Those cloned in this flow whose `==` is not that of all their fields. Without any, `==` is right, and far faster."""

_NUMBERS = (int, float, bool)
_fields_of = attrgetter("__dict__")
_verdicts: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def note_class(kind: type) -> None:
    if (compares_all := _verdicts.get(kind)) is None:
        compares_all = _verdicts[kind] = _compares_all(kind)
    if not compares_all and (loose := loose_classes.get()) is not None:
        loose.add(kind)


def _compares_all(kind: Any) -> bool:
    if not (fields := getattr(kind, "__dataclass_fields__", None)):
        return issubclass(kind, dict) or kind.__eq__ is BaseModel.__eq__
    code = getattr(vars(kind).get("__eq__"), "__code__", None)
    is_generated = code is not None and code.co_filename == "<string>"
    return is_generated and all(field.compare for field in fields.values())


def equal(one: Any, other: Any) -> bool:
    kind = type(one)
    if one is other or kind is not type(other):
        return one is other
    if kind is Decimal or kind is datetime:  # == does not see places or zones
        return repr(one) == repr(other)
    if kind is list and one:
        if type(one[0]) in _NUMBERS and list(map(type, one)) != list(map(type, other)):
            return False  # 2.5 equals Decimal("2.5")
        if isinstance(one[0], BaseModel) and _are_of_one_closed_model(one + other):
            one, other = list(map(_fields_of, one)), list(map(_fields_of, other))  # a model's == costs four times this
    loose = loose_classes.get()
    if loose is None or loose:  # a thread with no context can't know
        if isinstance(one, list | tuple | deque):
            return len(one) == len(other) and all(map(equal, one, other))
        if (parts := parts_of(one)) is not None and (others := parts_of(other)) is not None:
            return parts.keys() == others.keys() and all(map(equal, parts.values(), map(others.get, parts)))
    try:
        return bool(one == other)
    except (TypeError, ValueError):  # arrays and the like compare item by item
        return False


def _are_of_one_closed_model(items: list[BaseModel]) -> bool:
    return items[0].model_config.get("extra") != "allow" and len(set(map(type, items))) == 1
