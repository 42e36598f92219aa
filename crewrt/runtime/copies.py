"""Copy the containers of a value, and change its parts without running validators."""

from collections import deque
from collections.abc import Callable
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from crewrt.errors import ConfigurationError
from crewrt.runtime.codec import parts_of
from crewrt.runtime.equality import note_class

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


def clone(value: Any, shallow: Callable[[Any], Any] = copy) -> Any:
    """Copy the containers. Any other object, such as a client, is shared."""
    try:
        return value if type(value) in ATOMS else _clone(value, [MOST_VALUES], shallow)
    except RecursionError:
        raise ConfigurationError(TOO_DEEP) from None


def clone_within(value: Any) -> Any:
    """For the copies of one run's state, which share the private attributes of its models."""
    return clone(value, twin)


def twin(value: Any) -> Any:
    duplicate = copy(value)
    if isinstance(value, BaseModel):
        object.__setattr__(duplicate, "__pydantic_private__", value.__pydantic_private__)
    return duplicate


def _clone(value: Any, room: list[int], shallow: Callable[[Any], Any]) -> Any:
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
        make = kind if kind in (list, tuple) else getattr(kind, "_make", None)  # that of a named tuple
        if make and not ATOMS.issuperset(map(type, value)):
            return make([_clone(item, room, shallow) for item in value])
        if kind is not list and isinstance(value, list):  # such as a batch's output
            duplicate = copy(value)
            list.__init__(duplicate, [_clone(item, room, shallow) for item in value])
            return duplicate
        return value.copy() if kind is list else value if isinstance(value, tuple) else copy(value)
    if kind is not dict:
        note_class(kind)
    duplicate = value.copy() if kind is dict else shallow(value)
    if not ATOMS.issuperset(map(type, parts.values())):
        for key, item in parts.items():
            put_part(duplicate, key, _clone(item, room, shallow))
    return duplicate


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
