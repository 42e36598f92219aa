"""Read YAML that people have typed, and say where it is wrong and how to mend it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from crewrt.errors import ConfigurationError

TEXT, NULL, MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
QUOTE_IT = "Put the text in quotes, or on indented lines below a '>'."

LARGEST_TEXT = 5_000_000
DEEPEST = 100
MOST_VALUES = 500_000

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LONG_NUMBER = re.compile(r"[-+\d_:.]{4000,}")  # 1:2:3 is a number in base 60, which takes quadratic time to read


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_TEXT + 1)
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise ConfigurationError(f"{path} can't be read: {error.strerror}.") from None
    if "\0" in text:
        raise ConfigurationError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.")
    if len(text) > LARGEST_TEXT:
        raise ConfigurationError(f"{path} is over the limit of {LARGEST_TEXT:,} characters. Split it.")
    return text


@contextmanager
def loading(origin: str, text: str) -> Iterator[Any]:
    """A safe loader, whose errors in the block become a `ConfigurationError`."""
    loader = _Loader(text)
    try:
        _check_extent(origin, text)
        yield loader
    except ConfigurationError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigurationError(_explain(origin, text, error)) from None
    finally:
        loader.dispose()


def check_uncut(origin: str, lines: list[str], key: yaml.Node, value: yaml.Node) -> None:
    """Refuse prose such as `ticket #42`, whose end YAML takes for a comment. One with a space after its # is meant."""
    for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if not isinstance(item, yaml.ScalarNode) or item.style:
            continue
        end = item.end_mark
        rest = "\n".join(lines[end.line : end.line + 2])[end.column :]
        # On the next line, it goes on with the text only if it is indented further than what begins the text.
        indent = key.start_mark.column + 1 if item is value else item.start_mark.column
        if cut := re.match(rf"[ \t]*(\n {{{indent},}})?(#\S+)", rest):
            raise ConfigurationError(
                f"{origin}, line {end.line + 1 + bool(cut[1])}: {key.value} would lose the text from {cut[2]!r} on, "
                f"which YAML reads as a comment. {QUOTE_IT} If it is a comment, put a space after the '#'."
            )


def _check_extent(origin: str, text: str) -> None:
    """Measure it with aliases written out, before anything recurses: deep nesting crashes the C loader."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the number of values in each, and their depth
    around: list[tuple[str | None, int, int]] = []  # each open collection's anchor, and the measures before it
    values = reach = 0
    for event in yaml.parse(text, _Loader):
        problem = ""
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1, 0
            values += 1
            if _LONG_NUMBER.fullmatch(event.value) and not event.style:
                problem = "holds a number of thousands of digits. Put it in quotes"
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = 0, DEEPEST + 1  # an alias to it from inside is nested without end
            around.append((event.anchor, values, reach))
            values, reach = values + 1, len(around)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, reach_before = around.pop()
            anchors[anchor] = values - values_before, reach - len(around)
            reach = max(reach, reach_before)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchors.get(event.anchor, (0, 0))
            values, reach = values + size, max(reach, len(around) + depth)
        if reach > DEEPEST:
            problem = f"is nested over the limit of {DEEPEST} levels, or holds itself. Flatten it"
        elif values > MOST_VALUES:
            problem = f"passes the limit of {MOST_VALUES:,} values, counting each use of an alias. Split the file"
        if problem:
            assert event.start_mark is not None
            raise ConfigurationError(f"{origin}, line {event.start_mark.line + 1} {problem}.")


def _explain(origin: str, text: str, error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{origin} is not valid YAML: {str(error).splitlines()[0]}."
    number = error.problem_mark.line
    lines = [*text.split("\n"), ""]
    line, first = lines[number], (error.context_mark or error.problem_mark).line
    problem = " ".join(filter(None, (error.context, error.problem)))
    if re.search("nest|depth", problem):  # libyaml's own limit, which it meets while looking ahead
        fix = f"It is nested over the limit of {DEEPEST} levels. Flatten it."
    elif re.match(r" *\t", line):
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
