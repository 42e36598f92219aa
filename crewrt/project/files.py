"""Read a project's YAML files, keeping line numbers for messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from crewrt.errors import ConfigurationError
from crewrt.yaml_files import MERGE, NULL, TEXT, check_uncut, loading, read_text

TEXT_KEYS = frozenset(
    {"role", "goal", "backstory", "name", "instructions", "description", "expected_output", "output_file", "agent"}
)
_PROSE_KEYS = (TEXT_KEYS - {"output_file", "agent"}) | {"guardrail", "guardrails"}


@dataclass(frozen=True, slots=True)
class Document:
    """One file's entries. It is shared between projects, so it is never changed."""

    origin: str
    entries: Mapping[str, Any]
    lines: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    reused: frozenset[str] = frozenset()
    """The entries that others take from through an anchor."""
    exists: bool = True

    def where(self, entry: str, key: str = "") -> str:
        line = self.lines.get((entry, key)) or self.lines.get((entry,))
        return f"{self.origin}{f', line {line}' if line else ''}, entry {entry!r}"


def find_yaml(path: Path) -> Path | None:
    """The file itself, or else its twin with the other spelling of the suffix."""
    twin = path.with_suffix(".yml" if path.suffix == ".yaml" else ".yaml")
    return next((candidate for candidate in (path, twin) if candidate.is_file()), None)


def read_yaml(path: Path) -> Document:
    found = find_yaml(path)
    return _parse(str(found), read_text(found)) if found else Document(str(path), {}, exists=False)


@lru_cache(maxsize=128)
def _parse(origin: str, text: str) -> Document:
    """Cached by content, since reading costs little beside parsing and an edit can then never be missed."""
    with loading(origin, text) as loader:
        root = loader.get_single_node()
        if root is None or root.tag == NULL:
            return Document(origin, {})
        if not isinstance(root, yaml.MappingNode):
            raise ConfigurationError(
                f"{origin} must hold named entries: a line such as 'researcher:', with its keys indented below it."
            )
        lines: dict[tuple[str, ...], int] = {}
        visits: dict[yaml.Node, int] = {}
        _prepare(origin, root, (), lines, visits)
        reused = frozenset(key.value for key, value in root.value if visits[value] > 1)
        entries = loader.construct_document(root)
        _check_prose(origin, root, text.splitlines())  # by now, each entry holds the keys that it merges
        return Document(origin, entries, lines, reused)


def _check_prose(origin: str, root: yaml.MappingNode, lines: list[str]) -> None:
    for _, entry in root.value:
        for key, value in entry.value if isinstance(entry, yaml.MappingNode) else ():
            if key.value in _PROSE_KEYS:
                check_uncut(origin, lines, key, value)


def _prepare(
    origin: str, node: yaml.Node, at: tuple[str, ...], lines: dict[tuple[str, ...], int], visits: dict[yaml.Node, int]
) -> None:
    """Note each key's line, and keep names and prose such as `no` or `1.10` as they were written."""
    visits[node] = visits.get(node, 0) + 1
    if visits[node] > 1 or isinstance(node, yaml.ScalarNode):
        return
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if at[1:] == ("context",) and isinstance(item, yaml.ScalarNode):
                item.tag = TEXT
            _prepare(origin, item, (*at, str(index)), lines, visits)
        return
    given: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if key.tag != MERGE and isinstance(key, yaml.ScalarNode):
            if name[:1].isspace() and not key.style:
                raise ConfigurationError(
                    f"{origin}, line {line} is indented with U+{ord(name[0]):04X}, which only looks like a space. "
                    "Indent it with plain spaces."
                )
            if not _is_same(given.setdefault(name, value), value):
                raise ConfigurationError(
                    f"{origin}, line {line}: {name!r} is on line {lines[*at, name]} too, with another value, so one "
                    "would be lost. Remove or rename one."
                )
            lines[*at, name] = line
            if len(at) < 2:
                key.tag = TEXT
            if len(at) == 1 and name in TEXT_KEYS and isinstance(value, yaml.ScalarNode) and value.tag != NULL:
                value.tag = TEXT
        _prepare(origin, value, (*at, name), lines, visits)


def _is_same(one: yaml.Node, other: yaml.Node) -> bool:
    return one is other or _written(one) == _written(other)


def _written(node: Any) -> Any:
    """What a node says, without its place or its style."""
    inner = node.value if isinstance(node, yaml.Node) else node
    return inner if isinstance(inner, str) else [_written(part) for part in inner]
