"""A run's values as JSON: to store them, to show them, and to tell whether they have changed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from hashlib import blake2b
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from crewrt.errors import CheckpointError, ConfigurationError

DEEPEST_STORED = 190
_HEADROOM = 200 - DEEPEST_STORED
"""The reader takes 200 levels, and a store or an export may wrap a value in a few more."""


def encode(value: Any, what: str, context: str | None = None) -> bytes:
    try:
        data = to_json(value, context=context)
    except PydanticSerializationError as error:
        raise CheckpointError(f"{what} can't be saved as JSON: {error}. Use plain data or a pydantic model.") from None
    # The writer takes deeper nesting than the reader, and one such value would spoil its whole run.
    if len(data) > 2 * DEEPEST_STORED and data.count(b"[") + data.count(b"{") > DEEPEST_STORED:
        try:
            from_json(b"[" * _HEADROOM + data + b"]" * _HEADROOM)
        except ValueError as error:
            raise CheckpointError(
                f"{what} could not be read back ({error}), so it is not saved. Keep it within {DEEPEST_STORED} levels."
            ) from None
    return data


def as_stored(value: Any, what: str) -> Any:
    """The value as a resumed run would see it."""
    return from_json(encode(value, what, AS_INPUT))


AS_INPUT = "as input"
"""The serialisation context in which an output is the text that it would put in a placeholder."""
FOR_OTHERS = "for others"
"""The serialisation context in which an output gives its answer, and none of its prompts."""


def as_shown(value: Any) -> Any:
    """A result as JSON data for someone outside the process. It never raises."""
    for mode in ("utf8", "base64"):  # the second is for bytes that are not text
        with suppress(ValueError, RecursionError):
            return to_jsonable_python(
                _unread(value), context=FOR_OTHERS, fallback=_shown, inf_nan_mode="null", bytes_mode=mode
            )
    return f"<{type(value).__name__}>"  # it holds itself


def array_as_data(value: Any, otherwise: Callable[[Any], str]) -> Any:
    """The text of an array or a table leaves most of it out."""
    convert = hasattr(value, "__array__") and (getattr(value, "to_dict", None) or getattr(value, "tolist", None))
    return convert() if convert else otherwise(value)


def _shown(value: Any) -> Any:
    return array_as_data(value, _in_words)


def _unread(value: Any) -> Any:
    """Serialising an iterator would use it up."""
    if isinstance(value, dict):
        return {key: _unread(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unread(item) for item in value]
    return _in_words(value) if hasattr(value, "__next__") else value


def _in_words(value: Any) -> str:
    """A repr may hold anything, so only a `__str__` that was written on purpose is used."""
    has_words = any("__str__" in vars(base) for base in type(value).__mro__[:-1])
    return str(value) if has_words else f"<{type(value).__name__}>"


def fingerprint_of(*parts: Any) -> str:
    """A digest of JSON data."""
    return blake2b(to_json(parts, fallback=str), digest_size=12).hexdigest()


def describe_value(value: Any, *, strict: bool = False) -> Any:
    """JSON data that is the same for equal values in any process. It never consumes an iterator or reads a file."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if hasattr(type(value), "stored_as"):  # an output, whose prompts a resume may not have
        return str(value)
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        names = type(value).model_fields if isinstance(value, BaseModel) else [field.name for field in fields(value)]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, Mapping):
        return {str(key): describe_value(item, strict=strict) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [describe_value(item, strict=strict) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if " at 0x" not in (text := repr(value)):
        return text
    if strict:
        raise ConfigurationError(
            f"A {type(value).__name__} can't be told from another on resume, so it can't be an argument of a step. "
            "Pass plain data, such as its id, and let the function reach the object by itself."
        )
    return type(value).__name__
