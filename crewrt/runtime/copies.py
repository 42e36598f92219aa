"""Copy the containers of a value, and change its parts without running validators."""

from collections import deque
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from crewrt.errors import ConfigurationError
from crewrt.runtime.codec import parts_of

TOO_DEEP = "A flow's state, input or result holds itself or is nested too deeply. Flatten it, or refer to parts by id."

ATOMS = frozenset({str, int, float, bool, type(None), bytes, Decimal, UUID, datetime, date, time, timedelta})


def clone(value: Any) -> Any:
    """Copy the containers. Any other object, such as a client, is shared."""
    try:
        return _clone(value)
    except RecursionError:
        raise ConfigurationError(TOO_DEEP) from None


def _clone(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is list:
        return value.copy() if ATOMS.issuperset(map(type, value)) else [_clone(item) for item in value]
    if kind is tuple:
        return tuple(map(_clone, value))
    if isinstance(value, set | deque | bytearray | list):
        return copy(value)
    if (parts := parts_of(value)) is None:
        return value
    duplicate = value.copy() if kind is dict else copy(value)
    if not ATOMS.issuperset(map(type, parts.values())):
        for key, item in parts.items():
            put_part(duplicate, key, _clone(item))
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
