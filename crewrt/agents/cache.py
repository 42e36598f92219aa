"""Keep tool results for calls that repeat."""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from threading import Lock
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from crewrt.errors import ConfigurationError
from crewrt.runtime.journal import describe_value, fingerprint_of

if TYPE_CHECKING:
    from crewrt.agents.tools import BaseTool


class InMemoryToolCache:
    """Results by tool name and arguments. All runs that are given one cache see each other's results."""

    def __init__(self, max_entries: int = 1024, max_characters: int = 50_000_000) -> None:
        if max_entries < 1:
            raise ConfigurationError("A cache must hold at least one entry.")
        self.max_entries, self.max_characters = max_entries, max_characters
        self._entries: OrderedDict[str, str] = OrderedDict()
        self._characters = 0
        self._lock = Lock()

    def read(self, tool: str, arguments: Mapping[str, Any]) -> str | None:
        key = _key(tool, arguments)
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add(self, tool: str, arguments: Mapping[str, Any], result: str) -> None:
        key = _key(tool, arguments)
        with self._lock:
            self._drop(key)
            self._entries[key] = result
            self._characters += len(key) + len(result)
            while len(self._entries) > self.max_entries or self._characters > self.max_characters:
                self._drop(next(iter(self._entries)))

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._characters = 0

    def _drop(self, key: str) -> None:
        if key in self._entries:
            self._characters -= len(key) + len(self._entries.pop(key))

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True  # an empty cache is still a cache


def cache_name(tool: "BaseTool") -> str:
    """Tools of one name may give different results: by their settings, or by what their functions have closed over."""
    from crewrt.agents.tools import StructuredTool

    function = getattr(tool, "func", None)
    own = {name: getattr(tool, name) for name in type(tool).model_fields.keys() - StructuredTool.model_fields.keys()}
    if getattr(function, "__closure__", None):
        own["closure"] = _closures.setdefault(function, os.urandom(8).hex())
    return f"{tool.spec.name} {fingerprint_of(sorted(describe_value(own).items()))}" if own else tool.spec.name


_closures: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def _key(tool: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps([tool, arguments], sort_keys=True, default=str)
