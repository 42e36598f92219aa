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


@contextmanager
def loading(origin: str, text: str) -> Iterator[Any]:
    """A safe loader, whose errors in the block become a `ConfigurationError`."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
    try:
        yield loader
    except ConfigurationError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigurationError(_explain(origin, text, error)) from None
    finally:
        loader.dispose()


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
