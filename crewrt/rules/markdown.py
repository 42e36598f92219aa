"""Read and write a rule's file: YAML front matter, then Markdown."""

import codecs
import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import yaml
from pydantic import BaseModel
from yaml.constructor import SafeConstructor
from yaml.representer import SafeRepresenter

from crewrt.rules.errors import RuleFormatError

Metadata = Mapping[str, Any] | BaseModel
Pairs = dict[str, tuple[yaml.Node, yaml.Node]]

LARGEST_FILE = 2_000_000
LONGEST_FRONT_MATTER = 20_000
DEEPEST = 100
_TEXTS, _LISTS = ("title", "role"), ("slugs", "tags")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_OPENING = re.compile(r"\s*---[ \t]*\n")
_CLOSING = re.compile(r"^(---|\.\.\.)[ \t]*$\n?", re.MULTILINE)
_FENCED = re.compile(r"^ {0,3}(`{3,}+(?![^\n]*`)|~{3,}+).*?(^ {0,3}\1[`~]*[ \t]*$|\Z)", re.MULTILINE | re.DOTALL)


def check_size(path: str, data: bytes) -> None:
    if len(data) > LARGEST_FILE:
        raise RuleFormatError(f"{path} is over the limit of {LARGEST_FILE:,} bytes. Split it into several rules.")


def as_text(path: str, data: bytes) -> str:
    check_size(path, data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise RuleFormatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise RuleFormatError(f"{path} has NUL characters, so it is damaged or not UTF-8 text. Save it as UTF-8.")
    return text


def as_bytes(path: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise RuleFormatError(f"The content of {path} must be text, and not {type(text).__name__}.")
    return text.encode(errors="surrogatepass")  # which reading it back refuses, with a message


def saved_like(previous: bytes, path: str, data: bytes) -> bytes:
    """With the line ends and the BOM of the previous version, so that only the edited lines differ."""
    line_end = re.search(rb"\r\n?|\n", previous)
    data = as_text(path, data).encode().replace(b"\n", line_end[0] if line_end else b"\n")
    check_size(path, data := codecs.BOM_UTF8 * previous.startswith(codecs.BOM_UTF8) + data)
    return data


def read_rule(path: str, data: bytes) -> dict[str, Any]:
    """The fields of a `Rule` that its file gives, as JSON."""
    metadata, content = read_parts(path, data)
    heading = None if metadata.get("title") else re.search(r"^# +(\S.*)", _FENCED.sub("", content), re.MULTILINE)
    return {
        "title": metadata.pop("title", "") or (heading[1].strip() if heading else PurePosixPath(path).stem),
        "slugs": metadata.pop("slugs", []),
        "tags": metadata.pop("tags", []),
        "role": metadata.pop("role", "") or "rule",
        "extra": metadata,
        "content": content,
    }


def read_parts(path: str, data: bytes) -> tuple[dict[str, Any], str]:
    """The metadata that the file states, and its content."""
    front, content = _split(path, as_text(path, data))
    return _values(path, front), content


def write_rule(path: str, previous: bytes, metadata: Metadata | None, content: str | None) -> bytes:
    """The file with these changes. A key whose value does not change stays as written, and one given as None goes."""
    front, old_content = _split(path, as_text(path, previous))
    body = as_bytes(path, old_content if content is None else content)

    def joined() -> bytes:
        return as_bytes(path, f"---\n{front}---\n") + body

    is_model, present = isinstance(metadata, BaseModel), _values(path, front)
    if is_model and previous:  # as from `rule.metadata`, which holds the defaults and the empty keys too
        defaults = read_rule(path, joined())
        present |= {key: defaults[key] for key in _TEXTS + _LISTS}
    for key, value in _given(path, metadata).items():
        node = None if value is None else _node(path, value)
        is_same = key in present and repr(present[key]) == repr(value)  # `==` takes 1 for True
        if not (is_same and (node or is_model)):
            front = _with_key(path, front, key, node)
    read_parts(path, data := joined())
    return saved_like(previous, path, data)


def _with_key(path: str, front: str, key: str, value: yaml.Node | None) -> str:
    """Only that key's text is replaced, unless the layout forbids it, as when all keys are within one { }."""
    pairs = _pairs(path, front)
    start = end = len(front)
    if key in pairs:
        old_key, old_value = pairs[key]
        start, end = old_key.start_mark.index, len(front[: _end_of(old_value)].rstrip())
        if isinstance(value, yaml.CollectionNode) and isinstance(old_value, yaml.CollectionNode):
            value.flow_style = old_value.flow_style
    entry: Pairs = {key: (_node(path, key), value)} if value else {}
    rest_of_line, _, rest = front[end:].partition("\n")
    spliced = front[:start] + (f"{_as_yaml(entry)[:-1]}{rest_of_line}\n" if entry else "") + rest
    rewritten = _as_yaml({name: pair for name, pair in (pairs | entry).items() if value or name != key})
    with suppress(RuleFormatError):
        if _values(path, spliced) == _values(path, rewritten):
            return spliced
    return rewritten


def _end_of(node: yaml.Node) -> int:
    """The mark of an indented list or mapping lies after the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _as_yaml(pairs: Pairs) -> str:
    mapping = yaml.MappingNode("tag:yaml.org,2002:map", list(pairs.values()))
    return str(yaml.serialize(mapping, allow_unicode=True, width=10_000))


def _split(path: str, text: str) -> tuple[str, str]:
    if not (opening := _OPENING.match(text)):
        return "", text
    if not (closing := _CLOSING.search(text, opening.end())):
        raise RuleFormatError(f"The front matter of {path} never ends. Add a line of --- after it.")
    return text[opening.end() : closing.start()], text[closing.end() :]


def _pairs(path: str, front: str) -> Pairs:
    if len(front) > LONGEST_FRONT_MATTER:
        raise RuleFormatError(
            f"The front matter of {path} is over the limit of {LONGEST_FRONT_MATTER:,} characters. Shorten it."
        )
    try:
        if "*" in front or sum(map(front.count, "[{-:?")) > DEEPEST:  # most are spared a second reading
            _check_extent(path, front)
        root = yaml.compose(front, _LOADER)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise RuleFormatError(
            f"The front matter of {path} is not valid YAML{f' at line {mark.line + 2}' if mark else ''}: "
            f"{getattr(error, 'problem', error)}. Indent with spaces, and quote values that hold ': '."
        ) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise RuleFormatError(f"The front matter of {path} must be lines of 'key: value'.")
    pairs: Pairs = {}
    for key, value in root.value:
        if (name := _canonical(key.value)) in pairs:
            raise RuleFormatError(f"The front matter of {path} has {name!r} twice. Keep one.")
        pairs[name] = key, value
    return pairs


def _check_extent(path: str, front: str) -> None:
    depth = 0
    for event in yaml.parse(front, _LOADER):
        if isinstance(event, yaml.AliasEvent):  # a few nested ones can stand for gigabytes
            raise RuleFormatError(f"The front matter of {path} has a YAML alias (*name). Write out or quote the value.")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            raise _too_deep(path)


def _too_deep(path: str) -> RuleFormatError:
    return RuleFormatError(f"The front matter of {path} is nested over the limit of {DEEPEST} levels. Flatten it.")


def _canonical(key: str) -> str:
    folded = key.strip().lower()
    return folded if folded in _TEXTS + _LISTS else key


def _values(path: str, front: str) -> dict[str, Any]:
    return {key: _value(path, key, node) for key, (_, node) in _pairs(path, front).items()}


def _value(path: str, key: str, node: yaml.Node) -> Any:
    if key in _TEXTS:
        return _as_written(path, key, node)
    if key in _LISTS:
        if isinstance(node, yaml.SequenceNode):
            items = [_as_written(path, key, item) for item in node.value]
        else:
            items = _as_written(path, key, node).split(",")
        return [item.strip() for item in items if item.strip()]
    try:
        return json.loads(json.dumps(_Constructor().construct_document(node), default=str, skipkeys=True))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        cause = getattr(error, "problem", error)
        raise RuleFormatError(f"The value of {key!r} in {path} can't be read: {cause}. Quote it.") from None


def _as_written(path: str, key: str, node: yaml.Node) -> str:
    """YAML would make a number of the title 1.10, and False of the tag `no`."""
    if not isinstance(node, yaml.ScalarNode):
        wanted = "text" if key in _TEXTS else "a list of texts"
        raise RuleFormatError(f"The {key} of {path} must be {wanted}. Quote values that hold brackets or ': '.")
    return "" if node.tag.endswith(":null") else str(node.value)


def _given(path: str, metadata: Metadata | None) -> dict[str, Any]:
    if isinstance(metadata, BaseModel):
        metadata = metadata.model_dump(mode="json", exclude_unset=True)
    if not isinstance(metadata, Mapping | None):
        raise RuleFormatError(f"The metadata of {path} must be a dict, as in {{'title': 'Budget'}}. Text is content=.")
    return {_canonical(str(key)): value for key, value in (metadata or {}).items()}


class _Constructor(SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """What YAML would write back differently, such as 1.10, 0042, NO or 17:30, stays text."""
        value = super().construct_object(node, deep)
        if (
            not isinstance(node, yaml.ScalarNode)
            or isinstance(value, str | None)
            or node.value in ("yes", "no", "Yes", "No", "on", "off")
        ):
            return value
        return value if SafeRepresenter().represent_data(value).value == node.value.lower() else node.value


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')  # one line, with escapes


def _node(path: str, value: Any) -> yaml.Node:
    try:
        plain = sorted(value) if isinstance(value, set | frozenset) else value
        return _Representer(sort_keys=False).represent_data(plain)
    except RecursionError:
        raise _too_deep(path) from None
    except yaml.YAMLError:
        raise RuleFormatError(f"The metadata of {path} holds {value!r}. Use text, numbers, dates and lists.") from None
