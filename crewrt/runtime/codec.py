"""Values as JSON that comes back with the same types. It never imports a module or runs code that the data names."""

import base64
import collections
import pathlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib import import_module
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary
from zoneinfo import ZoneInfo

from pydantic import BaseModel

import crewrt
from crewrt.errors import CheckpointError, ResumeMismatchError


def _write_datetime(value: datetime) -> list[Any]:
    """Without a zone, only the fold tells apart the two times of an hour that the clocks repeat."""
    zone = getattr(value.tzinfo, "key", None)
    return [value.isoformat(), zone, 1] if value.fold and not zone else [value.isoformat(), zone]


def _read_datetime(data: list[Any]) -> datetime:
    value = datetime.fromisoformat(data[0])
    return value.astimezone(ZoneInfo(data[1])) if data[1] else value.replace(fold=len(data) - 2)


_PLAIN = frozenset({str, int, float, bool, type(None)})
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: ("datetime", _write_datetime, _read_datetime),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    timedelta: (
        "timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda data: timedelta(*data),
    ),
    UUID: ("uuid", str, UUID),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, lambda text: Fraction(*map(int, text.split("/")))),
    bytes: ("bytes", lambda value: base64.b64encode(value).decode(), base64.b64decode),
    type(pathlib.Path()): ("path", str, pathlib.Path),
}
_READERS = {tag: read for tag, _, read in _SCALARS.values()}
_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_OWN_LISTS = {"BatchOutput": "crewrt.batch", "MapOutput": "crewrt.documents.output"}

_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


class _Unstorable(Exception):
    def __init__(self, value: Any) -> None:
        self.kind, self.path = type(value).__name__, ""


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a dict, model or dataclass."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return {**value.__dict__, **value.__pydantic_extra__} if value.__pydantic_extra__ else value.__dict__
    if fields := getattr(type(value), "__dataclass_fields__", None):
        return {name: getattr(value, name) for name in fields}
    return None


def pack(value: Any, name: str) -> Any:
    """`name` is what an error calls the value."""
    try:
        return _pack(value)
    except _Unstorable as error:
        raise CheckpointError(
            f"{name}{error.path} is a {error.kind}, which a checkpoint can't store. Use plain data, dates, sets, "
            "enums, dataclasses or pydantic models; give clients and secrets to kickoff as its `context`."
        ) from None
    except RecursionError:
        raise CheckpointError(f"{name} holds itself or is nested too deeply for a checkpoint. Flatten it.") from None


def _pack(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return _pack_items(value)
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return _pack_parts(value)
    if scalar := _SCALARS.get(kind):
        return {"$": scalar[0], "value": scalar[1](value)}
    if _SEQUENCES.get(kind.__name__) is kind:
        return {"$": kind.__name__, "value": _pack_items(value)}
    if _MAPPINGS.get(kind.__name__) is kind:
        return {"$": kind.__name__, "value": _pack_pairs(value)}
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return {"$": "defaultdict", "of": value.default_factory.__name__, "value": _pack_pairs(value)}
    if kind is collections.deque:
        return {"$": "deque", "maxlen": value.maxlen, "value": _pack_items(value)}
    if _OWN_LISTS.get(kind.__name__) == kind.__module__:
        return {"$": kind.__name__, "value": _pack_items(value), "attributes": _pack_parts(vars(value))}
    if isinstance(value, Enum):
        return {"$": "enum", "class": remember_class(kind), "value": _pack(value.value)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return {"$": "namedtuple", "class": remember_class(kind), "value": _pack_items(value)}
    if isinstance(value, dict) or (parts := parts_of(value)) is None:
        raise _Unstorable(value)
    if blanks := getattr(kind, "stored_as", None):
        parts = {name: blanks.get(name, item) for name, item in parts.items()}
    try:
        return {"$": "object", "class": remember_class(kind), "value": _pack_parts(parts)}
    except _Unstorable:
        if isinstance(value, BaseModel) and (text := _as_json_if_whole(value)):
            return {"$": "model", "class": remember_class(kind), "value": text}
        raise


def _as_json_if_whole(model: BaseModel) -> str | None:
    """For fields that only pydantic knows, such as URLs. A secret does not come back whole."""
    with suppress(ValueError, TypeError):
        text = model.model_dump_json(by_alias=True)
        if type(model).model_validate_json(text).__dict__ == model.__dict__:
            return text
    return None


def _pack_items(items: Any) -> list[Any]:
    if _PLAIN.issuperset(map(type, items)):
        return list(items)
    return [_pack_at(index, item) for index, item in enumerate(items)]


def _pack_parts(parts: Any) -> dict[str, Any]:
    return {key: item if type(item) in _PLAIN else _pack_at(key, item) for key, item in parts.items()}


def _pack_pairs(mapping: Any) -> list[Any]:
    return [[_pack(key), _pack_at(key, item)] for key, item in mapping.items()]


def _pack_at(key: Any, item: Any) -> Any:
    try:
        return _pack(item)
    except _Unstorable as error:
        error.path = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]") + error.path
        raise


def unpack(data: Any) -> Any:
    try:
        return _unpack(data)
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"A saved value is damaged, or its class has changed ({type(error).__name__}: {error!s:.200}). "
            "Restore the store or the class, or start a new run."
        ) from error


def _unpack(data: Any) -> Any:
    if type(data) is list:
        return [_unpack(item) for item in data]
    if type(data) is not dict:
        return data
    if (tag := data.get("$")) is None:
        return {key: _unpack(item) for key, item in data.items()}
    if tag in _READERS:
        return _READERS[tag](data["value"])
    if tag == "object":
        return build(find_class(data["class"]), {key: _unpack(item) for key, item in data["value"].items()})
    value = _unpack(data["value"])
    if tag in _OWN_LISTS:
        output = list.__new__(getattr(import_module(_OWN_LISTS[tag]), tag))
        output += value
        vars(output).update(_unpack(data["attributes"]))
        return output
    if tag == "enum":
        return find_class(data["class"])(value)
    if tag == "model":
        return find_class(data["class"]).model_validate_json(value)
    if tag == "namedtuple":
        return find_class(data["class"])._make(value)
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[data["of"]], value)
    if tag == "deque":
        return collections.deque(value, data["maxlen"])
    return _SEQUENCES[tag](value) if tag in _SEQUENCES else _MAPPINGS[tag](dict(value))


def build(cls: Any, parts: dict[str, Any]) -> Any:
    """A model or dataclass with exactly these values. Its validators have run on them once already."""
    is_model = issubclass(cls, BaseModel)
    fields = cls.model_fields if is_model else cls.__dataclass_fields__
    unknown = [] if is_model and cls.model_config.get("extra") == "allow" else sorted(parts.keys() - fields.keys())
    missing = [name for name, field in fields.items() if name not in parts and is_model and field.is_required()]
    if unknown or missing:
        raise ResumeMismatchError(
            f"{cls.__name__} has changed since the run was saved: it has lost the fields {unknown}, and newly "
            f"requires {missing}. Put the old fields back and give new ones a default, or start a new run."
        )
    if is_model:
        return cls.model_construct(**parts)
    instance = object.__new__(cls)
    for name, value in parts.items():
        object.__setattr__(instance, name, value)
    return instance


def remember_class(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _classes[name] = cls
    return name


def find_class(name: str) -> Any:
    if found := _classes.get(name):
        return found
    module, _, qualname = name.partition(":")
    if module.startswith("crewrt."):  # ours may have moved, or not be imported yet
        getattr(crewrt, qualname, None)
    namesakes = [cls for cls in _loaded_classes() if cls.__qualname__ == qualname]
    # The module may go by another name now, such as `__main__`.
    matches = [cls for cls in namesakes if cls.__module__ == module] or (namesakes if len(namesakes) == 1 else [])
    if not matches:
        raise ResumeMismatchError(f"The saved run holds a {qualname} of {module}. Import that class before resuming.")
    _classes[name] = matches[-1]
    return matches[-1]


def _loaded_classes() -> Iterator[type]:
    todo: list[type] = [object]
    seen = set()
    while todo:
        subclasses: list[type] = type.__subclasses__(todo.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                todo.append(cls)
                is_record = issubclass(cls, tuple) and hasattr(cls, "_fields")
                is_model = type.__subclasscheck__(BaseModel, cls)  # runs no code of the metaclasses
                if is_record or is_model or issubclass(cls, Enum) or hasattr(cls, "__dataclass_fields__"):
                    yield cls
