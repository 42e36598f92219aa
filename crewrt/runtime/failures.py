"""An error that user code has dealt with, kept so that a resume takes the same way round it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from crewrt.runtime.codec import pack, unpack
from crewrt.runtime.values import as_stored


def dump_error(error: Exception) -> Any:
    """None unless it comes back as it is."""
    with suppress(Exception):  # its class may do anything
        fields = {name: value for name, value in vars(error).items() if name != "tasks_output"}  # a crew adds it again
        parts = {"class": _name_of(type(error)), "args": _built_in(type(error)).__reduce__(error)[1], "fields": fields}
        saved = as_stored(pack(parts, "An error"), "An error")
        if type(twin := load_error(saved)) is type(error) and str(twin) == str(error):
            return saved
    return None


def load_error(saved: Any) -> Exception | None:
    """It imports nothing, and runs no constructor but a built-in one."""
    parts = unpack(saved)
    for cls in _subclasses(Exception):
        if _name_of(cls) == parts["class"]:
            error: Exception = _built_in(cls).__new__(cls, *parts["args"])
            _built_in(cls).__init__(error, *parts["args"])
            vars(error).update(parts["fields"])
            return error
    return None


def _built_in(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    for cls in reversed(base.__subclasses__()):  # of classes that share a name, the newest
        yield from _subclasses(cls)
    yield base


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
