"""The base of what users define once and runs only read: agents, tasks, crews, tools and models."""

import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self
from uuid import UUID, uuid4

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, SecretStr, ValidationError

from crewrt.errors import ConfigurationError
from crewrt.security import Fingerprint, SecurityConfig

if TYPE_CHECKING:
    Secret = Any  # a checker would refuse the plain text that the field is given
else:
    Secret = SecretStr

_GUARDS_ANYWHERE = frozenset({"guardrail", "guardrails", "requires_approval"})
_GUARDS = _GUARDS_ANYWHERE | {"human_input", "confirmation_handler", "budget", "checkpoint", "max_usage_count"}
_GUARDS |= {"before_model", "after_model", "before_tool", "after_tool"}
_STRUCTURE = ("output_type", "result_type", "output_schema")
_OTHER_NAMES = {
    "llm": ("model", "model_name", "model_client", "llm_config"),
    "instructions": ("system_prompt", "system_message", "instruction"),
    "tools": ("functions", "toolsets"),
    "mcps": ("mcp_servers",),
    "sub_agents": ("handoffs", "managed_agents"),
    "response_format": (*_STRUCTURE, "output_pydantic", "output_json", "response_model"),
    "output_pydantic": (*_STRUCTURE, "response_format"),
}
"""What other libraries, or our other classes, call a field."""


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

    not_honoured: ClassVar[Mapping[str, str | None]] = {}
    """Keywords that are accepted and have no effect, each with why; or None where nothing is lost."""

    def __init__(self, /, **fields: Any) -> None:
        cls = type(self)
        if cls.model_config.get("extra") is None:
            for stray in sorted(fields.keys() - _keywords(cls)):
                if stray not in cls.not_honoured:
                    if fields[stray] and (ours := _our_name(stray, _keywords(cls))) and not _has(fields, ours, cls):
                        raise ConfigurationError(f"{cls.__name__} has no option {stray!r}. Use {ours}= in its place.")
                    warn_user(explain_stray(cls.__name__, stray, fields[stray], _keywords(cls)))
                elif fields[stray] and (reason := cls.not_honoured[stray]):
                    warn_user(f"The option {stray!r} of {cls.__name__} has no effect: {reason}")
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
    """An agent, task or crew. Fields may also come in `config`, where a keyword that is not None wins."""

    id: UUID = Field(default_factory=uuid4, repr=False)
    security_config: InstanceOf[SecurityConfig] | None = Field(default=None, repr=False)

    def __init__(self, /, config: Mapping[str, Any] | None = None, **fields: Any) -> None:
        if not isinstance(config, Mapping | None):
            raise ConfigurationError(f"The config of a {type(self).__name__} is a dict of its fields.")
        # None means "not set", except that it is how a task asks for no context.
        given = [(name, value) for source in (config or {}, fields) for name, value in source.items()]
        chosen = {name: value for name, value in given if value is not None}
        super().__init__(**{"context": None, **chosen} if ("context", None) in given else chosen)

    @cached_property
    def id_text(self) -> str:
        return str(self.id)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return self.security_config.fingerprint if self.security_config else Fingerprint(self.id_text)

    def source_names(self, kind: str) -> dict[str, Any]:
        fingerprint = self.fingerprint
        names = {"source_type": kind, "source_fingerprint": fingerprint.uuid_str}
        return {**names, "fingerprint_metadata": fingerprint.metadata or None}

    def copy(self) -> Self:  # type: ignore[override]
        """Never needed for concurrent runs. Its fields and lists are its own, but not the agents and tasks in them."""
        return self.model_copy(
            update={name: list(value) for name in self.model_fields_set if type(value := getattr(self, name)) is list}
        )


def checked_id(given: Any, what: str) -> str:
    if isinstance(given, str) and 0 < len(given) <= 512 and given.isprintable():
        return given
    raise ConfigurationError(f"{what} is printable text of 1 to 512 characters, but got {given!r:.80}.")


def warn_user(message: str) -> None:
    """Point at the user's line, however many constructors lie between."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("crewrt."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def explain_stray(owner: str, stray: str, value: Any, accepted: Collection[str]) -> str:
    """The warning for an unknown option. One that was meant as a guard raises, or the work would go unguarded."""
    from difflib import get_close_matches

    said = f"{owner} has no option {stray!r}"
    hint = did_you_mean(_our_name(stray, accepted) or stray.lower(), accepted)
    meant = get_close_matches(stray.lower(), {*accepted, *_GUARDS_ANYWHERE}, n=1, cutoff=0.8)
    if value and meant and meant[0] in _GUARDS:
        fix = hint if meant[0] in accepted else " Tasks and agents take guardrails, and tools take requires_approval."
        raise ConfigurationError(f"{said}, so it would guard nothing.{fix}")
    return f"{said}, so it is ignored.{hint}"


def _our_name(stray: str, accepted: Collection[str]) -> str | None:
    return next((ours for ours, others in _OTHER_NAMES.items() if stray in others and ours in accepted), None)


def _has(fields: Mapping[str, Any], ours: str, cls: type[Definition]) -> bool:
    same = ("output_json", "response_model") if ours == "output_pydantic" else ()
    return any(fields.get(name) for name in (ours, *same) if name in _keywords(cls))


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
