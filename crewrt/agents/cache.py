"""Keep tool results for calls that repeat."""

import json
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from hashlib import sha256
from inspect import ismethod
from threading import Lock
from typing import TYPE_CHECKING, Any

from crewrt.errors import ConfigurationError
from crewrt.runtime.keys import outline_of
from crewrt.runtime.values import describe_value, fingerprint_of

if TYPE_CHECKING:
    from crewrt.agents.tools import BaseTool
    from crewrt.runtime.scope import Scope

Key = tuple[Hashable, str]


class InMemoryToolCache:
    """Results by tool and arguments. All runs that are given one cache see each other's results."""

    def __init__(self, max_entries: int = 1024, max_characters: int = 50_000_000) -> None:
        if max_entries < 1:
            raise ConfigurationError("A cache must hold at least one entry.")
        self.max_entries, self.max_characters = max_entries, max_characters
        self._entries: OrderedDict[Key, str] = OrderedDict()
        self._characters = 0
        self._lock = Lock()

    def read(self, tool: Hashable, arguments: Mapping[str, Any]) -> str | None:
        key = _key(tool, arguments)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add(self, tool: Hashable, arguments: Mapping[str, Any], result: str) -> None:
        key = _key(tool, arguments)
        with self._lock:
            self._drop(key)
            self._entries[key] = result
            self._characters += len(key[1]) + len(result)
            while len(self._entries) > self.max_entries or self._characters > self.max_characters:
                self._drop(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._characters = 0

    def _drop(self, key: Key) -> None:
        if key in self._entries:
            self._characters -= len(key[1]) + len(self._entries.pop(key))

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True  # an empty cache is still a cache


def check_caching(given: Any) -> Any:
    if isinstance(given, bool | InMemoryToolCache | None):
        return given
    raise ConfigurationError("A cache is True, False or an InMemoryToolCache.")


def cache_for(tool: "BaseTool", scope: "Scope") -> InMemoryToolCache | None:
    """One that the user shares, or else the run's own, if anyone asks for caching and nobody forbids it."""
    agent, crews = scope.cast.agent, getattr(scope.cast.crew, "cache", None)
    if not (tool.cache or tool.cache_function or crews or agent.cache_handler or agent.cache is not True):
        return None
    choices = (tool.cache, agent.cache_handler, agent.cache, crews)
    # Nothing validates a tool's field once it is assigned to or redeclared, so any other value counts as False.
    allowed = all(choice is True or isinstance(choice, InMemoryToolCache | None) for choice in choices)
    if not allowed or tool.requires_approval:
        return None
    if shared := next((choice for choice in choices if isinstance(choice, InMemoryToolCache)), None):
        return shared
    own: InMemoryToolCache = scope.run.tool_cache or InMemoryToolCache()
    scope.run.tool_cache = own
    return own


def whose(scope: "Scope") -> tuple[Hashable, ...]:
    """What tells one user's kickoff from another's."""
    given = [scope.cast.options.get(name) for name in ("context", "session", "memory_scope")]
    outline = None if given[0] is None else fingerprint_of(outline_of(given[0], depth=3))  # one dict may be filled anew
    return outline, *(each if isinstance(each, str | int | None) else _Same(each) for each in given)


def identity_of(tool: "BaseTool") -> Hashable:
    """Tools of one name share results only if they run the same code on the same things, such as one tenant's key."""
    from crewrt.agents.tools import BaseTool

    own = [getattr(tool, name) for name in type(tool).model_fields if name not in BaseTool.model_fields]
    attributes = vars(tool).keys() - type(tool).model_fields.keys() - vars(BaseTool).keys()
    has_hidden_state = attributes or tool.__pydantic_private__ or tool.__pydantic_extra__
    return tool.spec.name, type(tool), _comparable(own), _Same(tool) if has_hidden_state else None


def digest_of(keywords: dict[str, Any], arguments: Mapping[str, Any]) -> dict[str, str]:
    """Stands for a call's validated `keywords`. It is a digest because it is stored, and a default may be a secret."""
    # Two objects can look alike and yet differ, so for those the arguments as given must match too.
    call = keywords if _is_plain(keywords) else [describe_value(keywords), arguments]
    return {"sha256": sha256(json.dumps(call, sort_keys=True, default=str).encode()).hexdigest()}


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    return all(map(_is_plain, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))


def _comparable(value: Any) -> Hashable:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple | dict):
        return tuple(map(_comparable, value.items() if isinstance(value, dict) else value))
    return (_Same(value.__self__), _Same(value.__func__)) if ismethod(value) else _Same(value)


class _Same:
    """Equal only for the very same object, which it keeps so that no other gets its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _key(tool: Hashable, arguments: Mapping[str, Any]) -> Key:
    return tool, json.dumps(arguments, sort_keys=True, default=str)
