"""Copy the containers of a value, and change its parts without running validators."""

from collections import deque
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from operator import attrgetter
from typing import Any
from uuid import UUID
from weakref import WeakSet

from pydantic import BaseModel

from crewrt.errors import ConfigurationError
from crewrt.runtime.codec import parts_of

TOO_DEEP = "A flow's state, input or result holds itself or is nested too deeply. Flatten it, or refer to parts by id."
MOST_VALUES = 50_000_000
CONTAINER = 25
"""How many values a list, dict or model counts as, besides its items."""
TOO_LARGE = (
    f"A flow's state, input or result is over the limit of {MOST_VALUES:,} values or {MOST_VALUES // CONTAINER:,} "
    "lists, dicts and models, where a part that it holds twice counts twice. Keep such data in a file or a database."
)

ATOMS = frozenset({str, int, float, bool, type(None), bytes, Decimal, UUID, datetime, date, time, timedelta})

_SEQUENCES = (list, tuple, set, deque, bytearray)

_fields_of = attrgetter("__dict__")
_judged: WeakSet[type] = WeakSet()
_loosely_equal: WeakSet[type] = WeakSet()
"""Classes whose `==` is not that of all their fields. While there are none, `==` is right, and far faster."""


def clone(value: Any) -> Any:
    """Copy the containers. Any other object, such as a client, is shared."""
    try:
        return value if type(value) in ATOMS else _clone(value, [MOST_VALUES])
    except RecursionError:
        raise ConfigurationError(TOO_DEEP) from None


def _clone(value: Any, room: list[int]) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    parts = None if (is_sequence := isinstance(value, _SEQUENCES)) else parts_of(value)
    if not is_sequence and parts is None:
        return value
    room[0] -= CONTAINER + len(value if parts is None else parts)
    if room[0] < 0:
        raise ConfigurationError(TOO_LARGE)
    if parts is None:
        if kind not in (list, tuple) or ATOMS.issuperset(map(type, value)):
            return value.copy() if kind is list else value if isinstance(value, tuple) else copy(value)
        return kind([_clone(item, room) for item in value])
    if kind is not dict and kind not in _judged:
        _judge_equality(kind)
    duplicate = value.copy() if kind is dict else copy(value)
    if not ATOMS.issuperset(map(type, parts.values())):
        for key, item in parts.items():
            put_part(duplicate, key, _clone(item, room))
    return duplicate


def equal(one: Any, other: Any) -> bool:
    """Whether a value and its clone still hold the same."""
    kind = type(one)
    if kind in ATOMS or kind is not type(other) or one is other:
        return _is_equal(one, other)
    if kind is list and one and isinstance(one[0], BaseModel) and _are_of_one_closed_model(one + other):
        one, other = list(map(_fields_of, one)), list(map(_fields_of, other))  # a model's == costs four times as much
    if not _loosely_equal:
        return _is_equal(one, other)
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(map(equal, one, other))
    if (parts := parts_of(one)) is None or (others := parts_of(other)) is None:
        return _is_equal(one, other)
    return parts.keys() == others.keys() and all(map(equal, parts.values(), map(others.get, parts)))


def _are_of_one_closed_model(items: list[BaseModel]) -> bool:
    return items[0].model_config.get("extra") != "allow" and len(set(map(type, items))) == 1


def _is_equal(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except (TypeError, ValueError):  # arrays and the like compare item by item
        return False


def _judge_equality(kind: Any) -> None:
    _judged.add(kind)
    if fields := getattr(kind, "__dataclass_fields__", None):
        is_generated = getattr(getattr(kind.__eq__, "__code__", None), "co_filename", "") == "<string>"
        compares_all = is_generated and all(field.compare for field in fields.values())
    else:
        compares_all = issubclass(kind, dict) or kind.__eq__ is BaseModel.__eq__
    if not compares_all:
        _loosely_equal.add(kind)


def put_part(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list):
        holder[key] = value
    elif isinstance(holder, BaseModel):
        _storage(holder, key)[key] = value
    else:
        object.__setattr__(holder, key, value)


def remove_part(holder: Any, key: Any) -> None:
    (_storage(holder, key) if isinstance(holder, BaseModel) else holder).pop(key, None)


def _storage(model: BaseModel, key: str) -> dict[str, Any]:
    extra = model.__pydantic_extra__
    return model.__dict__ if extra is None or key in model.__dict__ or key in type(model).model_fields else extra
