"""Read a project's YAML files, keeping line numbers for messages."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from crewrt.errors import ConfigurationError

TEXT_KEYS = frozenset(
    {"role", "goal", "backstory", "name", "instructions", "description", "expected_output", "output_file", "agent"}
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT, _NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
QUOTE_IT = "Put the text in quotes, or on indented lines below a '>'."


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


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise ConfigurationError(f"{path} can't be read: {error.strerror}.") from None
    if "\0" in text:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.")
    return text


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
    loader = _Loader(text)
    try:
        root = loader.get_single_node()
        if root is None or root.tag == _NULL:
            return Document(origin, {})
        if not isinstance(root, yaml.MappingNode):
            raise ConfigurationError(
                f"{origin} must hold named entries: a line such as 'researcher:', with its keys indented below it."
            )
        lines: dict[tuple[str, ...], int] = {}
        visits: dict[yaml.Node, int] = {}
        _prepare(origin, root, (), lines, visits)
        reused = frozenset(key.value for key, value in root.value if visits[value] > 1)
        return Document(origin, loader.construct_document(root), lines, reused)
    except ConfigurationError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigurationError(_explain(origin, text, error)) from None
    finally:
        loader.dispose()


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
                item.tag = _TEXT
            _prepare(origin, item, (*at, str(index)), lines, visits)
        return
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if key.tag != _MERGE and isinstance(key, yaml.ScalarNode):
            if name[:1].isspace() and not key.style:
                raise ConfigurationError(
                    f"{origin}, line {line} is indented with U+{ord(name[0]):04X}, which only looks like a space. "
                    "Indent it with plain spaces."
                )
            if earlier := lines.get((*at, name)):
                warnings.warn(
                    f"{origin}, line {line}: {name!r} is on line {earlier} too, which is ignored. "
                    "Remove or rename one.",
                    stacklevel=1,
                )
            lines[*at, name] = line
            if len(at) < 2:
                key.tag = _TEXT
            if len(at) == 1 and name in TEXT_KEYS and isinstance(value, yaml.ScalarNode) and value.tag != _NULL:
                value.tag = _TEXT
        _prepare(origin, value, (*at, name), lines, visits)


def _explain(origin: str, text: str, error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{origin} is not valid YAML: {str(error).splitlines()[0]}."
    number = error.problem_mark.line
    lines = [*text.split("\n"), ""]
    line, first = lines[number], (error.context_mark or error.problem_mark).line
    problem = " ".join(filter(None, (error.context, error.problem)))
    if re.match(r" *\t", line):
        fix = "It is indented with a tab; indent with spaces."
    elif re.match(r" *[^\S \t]", line):
        fix = "It is indented with a character that only looks like a space; indent with plain spaces."
    elif re.match(r" *[\w-]+:[^\S \t]", lines[first]):
        number, fix = first, "The colon is followed by a character that only looks like a space; type a plain one."
    elif line.startswith("```"):
        fix = "Remove the Markdown fence (```) around the entries."
    elif "single document" in problem:
        fix = "Remove the '---' line."
    elif re.search(r":\s+([{\[\"'*@`%]|.*:(\s|$))", line):
        fix = f"YAML gives a meaning to ': ' inside a value, and to a sign such as '{{' at its start. {QUOTE_IT}"
    else:
        fix = "Check the indentation and the quotes, there and just above."
    return f"{origin}, line {number + 1} is not valid YAML ({problem}). {fix}"
