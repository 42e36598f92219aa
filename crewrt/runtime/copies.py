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
    if kind is list or kind is dict:
        parts = value
    elif kind in ATOMS or (parts := value if isinstance(value, _SEQUENCES) else parts_of(value)) is None:
        return value
    room[0] -= CONTAINER + len(parts)
    if room[0] < 0:
        raise ConfigurationError(TOO_LARGE)
    if kind is list or kind is dict:
        duplicate = value.copy()
        if len(value) < 8 or not ATOMS.issuperset(map(type, value if kind is list else value.values())):
            for key, item in enumerate(duplicate) if kind is list else duplicate.items():
                if type(item) not in ATOMS:
                    duplicate[key] = _clone(item, room, shallow)
        return duplicate
    if isinstance(value, tuple):
        make = tuple if kind is tuple else getattr(kind, "_make", None)  # that of a named tuple
        if make is None or ATOMS.issuperset(map(type, value)):
            return value
        return make([_clone(item, room, shallow) for item in value])
    duplicate = shallow(value)
    if isinstance(value, list):  # such as a batch's output
        list.__init__(duplicate, [_clone(item, room, shallow) for item in value])
    elif isinstance(value, deque):
        deque.__init__(duplicate, [_clone(item, room, shallow) for item in value], value.maxlen)
    elif not isinstance(value, _SEQUENCES):
        note_class(kind)
        for key, item in parts.items():
            if type(item) not in ATOMS:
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
