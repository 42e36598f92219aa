"""An error that user code has dealt with, kept so that a resume takes the same way round it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PLAIN = (str, int, float, bool, type(None))


def dump_error(error: Exception) -> dict[str, Any]:
    is_plain = all(type(argument) in _PLAIN for argument in error.args)
    return {
        "class": _name_of(type(error)),
        "args": list(error.args) if is_plain and error.args else [str(error)],
        "fields": {name: value for name, value in vars(error).items() if type(value) in _PLAIN},
    }


def load_error(saved: Any) -> Exception | None:
    """None if it can't be made again. It imports nothing, and runs no constructor that the data names."""
    if isinstance(saved, Exception):
        return saved
    for cls in _subclasses(Exception):
        if _name_of(cls) == saved["class"]:
            with suppress(TypeError):
                error: Exception = cls.__new__(cls)
                error.args = tuple(saved["args"])
                vars(error).update(saved["fields"])
                return error
    return None


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    for cls in reversed(base.__subclasses__()):  # of classes that share a name, the newest
        yield from _subclasses(cls)
    yield base


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
