"""What `self.agents_config` and `self.tasks_config` are."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from crewrt.definition import Definition, did_you_mean, explain_stray
from crewrt.project.files import TEXT_KEYS, Document
from crewrt.project.members import PlacedError, building
from crewrt.project.references import KINDS, check_reference, in_turn, resolve
from crewrt.yaml_files import QUOTE_IT


class MissingEntryError(PlacedError, KeyError):
    __str__ = Exception.__str__


class Entry(dict[str, Any]):
    """The keywords of an Agent or a Task. Other keys are left out, but the project's own code may still read them."""

    others: Mapping[str, Any] = {}

    def __missing__(self, key: str) -> Any:
        return self.others[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.others

    def get(self, key: str, default: Any = None, /) -> Any:
        return super().get(key, self.others.get(key, default))


class Config(dict[str, Any]):
    """An entry's names become objects when it is first read, so the order of entries does not matter."""

    def __init__(self, project: Any, document: Document, made_into: type[Definition]) -> None:
        super().__init__(document.entries)
        self._project, self._document, self._made_into = project, document, made_into
        self._unread = set(document.entries)
        for name, entry in document.entries.items():
            for key in KINDS.keys() & entry.keys() if isinstance(entry, Mapping) else ():
                check_reference(project, key, entry[key], partial(document.where, name, key))

    def __getitem__(self, name: str) -> Any:
        if builds := building.get():
            builds[-1].entry = partial(self._document.where, name)
        if name in self._unread:
            self[name] = self._read(name, super().__getitem__(name))
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._unread.discard(name)

    def __missing__(self, name: str) -> Any:
        origin = self._document.origin
        if not self._document.exists:
            attribute = f"{self._made_into.__name__.lower()}s_config"
            raise MissingEntryError(
                f"{origin} does not exist, so there is no entry {name!r}. Create it, or set {attribute} on "
                f"{type(self._project).__name__} to its path from the class's own file."
            )
        raise MissingEntryError(
            f"{origin} has no entry {name!r}.{did_you_mean(str(name), self)} It has: {', '.join(self) or 'none'}."
        )

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # overriding it makes dict(), ** and copy() go through __getitem__

    def __fspath__(self) -> str:
        return self._document.origin  # in CrewAI it is still the path during __init__, and projects open it there

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()

    def _read(self, name: str, given: Any) -> Any:
        where, kind = partial(self._document.where, name), self._made_into.__name__
        if given is None:
            raise PlacedError(f"{where()} is empty. Indent its keys below it.")
        if not isinstance(given, Mapping):
            return _copied(given)
        entry, others, accepted = Entry(), {}, _keywords(self._made_into)
        for key, value in given.items():
            if key not in accepted:
                warnings.warn(explain_stray(f"{where(key)}: {kind}", str(key), value, accepted), stacklevel=3)
                others[key] = _copied(value)
            elif value is None:
                others[key] = None
            elif key in TEXT_KEYS and isinstance(value, Mapping | list):
                shape = "list" if isinstance(value, list) else "mapping"
                raise PlacedError(f"{where(key)}: {key} must be text, but YAML reads it as a {shape}. {QUOTE_IT}")
            else:
                entry[key] = resolve(self._project, key, value) if key in KINDS else _copied(value)
        if callbacks := entry.pop("callbacks", None):
            entry["callback"] = in_turn([entry["callback"], *callbacks] if entry.get("callback") else callbacks)
        if others.get("context", ...) is None:
            entry["context"] = []  # as with Task(context=None), it gets no earlier results
        entry.others = others
        return entry


def _keywords(cls: type[Definition]) -> set[str]:
    """A subclass's fields count, since the entry may be meant for one."""
    own = {key for name, field in cls.model_fields.items() for key in (name, field.alias or name)}
    return own.union(
        cls.not_honoured, {"callbacks"} if "callback" in own else (), *map(_keywords, cls.__subclasses__())
    )


def _copied(value: Any) -> Any:
    """Copy the containers, which are shared with other instances, but not the objects in them."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
