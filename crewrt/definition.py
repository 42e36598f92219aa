"""The base of what users define once and runs only read: agents, tasks, crews, tools and models."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Self
from uuid import UUID, uuid4

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from crewrt.errors import ConfigurationError


class Definition(BaseModel):
    """Validated on creation and assignment, and compared by identity.

    What is derived from the fields goes in a `cached_property`, which an assignment or a copy forgets.
    """

    model_config = ConfigDict(
        arbitrary_types_allowed=True,
        defer_build=True,
        hide_input_in_errors=True,
        populate_by_name=True,
        validate_assignment=True,
    )

    def __init__(self, /, **fields: Any) -> None:
        cls = type(self)
        if cls.model_config.get("extra") is None:
            for stray in sorted(fields.keys() - _keywords(cls)):
                hint = did_you_mean(stray, _keywords(cls))
                warnings.warn(f"{cls.__name__} has no option {stray!r}, so it is ignored.{hint}", stacklevel=2)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise _explain(cls, error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self._forget_derived()
        try:
            super().__setattr__(_keywords(type(self)).get(name, name), value)
        except ValidationError as error:
            raise _explain(type(self), error) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        copy._forget_derived()
        return copy

    def _forget_derived(self) -> None:
        for name in [name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)]:
            del self.__dict__[name]

    __eq__ = object.__eq__
    __hash__ = object.__hash__


class Identified(Definition):
    id: UUID = Field(default_factory=uuid4, repr=False)

    @cached_property
    def id_text(self) -> str:
        return str(self.id)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    from difflib import get_close_matches

    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, list(choices), n=1))


def list_problems(error: ValidationError, most: int = 10) -> str:
    """Say on one line what is wrong and where, without repeating the values."""
    problems = [
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()[:most]
    ]
    return "; ".join(f"{place}: {text}" if place else text for place, text in problems)


def _explain(cls: type[Definition], error: ValidationError) -> ConfigurationError:
    cause = error.errors()[0].get("ctx", {}).get("error")
    if isinstance(cause, ConfigurationError):
        return cause
    return ConfigurationError(f"{cls.__name__} is not valid. {list_problems(error)}")


@lru_cache(maxsize=256)
def _keywords(cls: type[Definition]) -> dict[str, str]:
    """Map each accepted keyword to its field."""
    return {key: name for name, field in cls.model_fields.items() for key in (name, field.alias or name)}
