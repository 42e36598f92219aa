"""Read JSON or JSON Lines as records, with each value under its path."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crewrt.knowledge.reading import DocumentError, open_text
from crewrt.knowledge.records import Record
from crewrt.knowledge.terms import storable

LARGEST_JSON = 100_000_000
_SPACE = re.compile(r"\s*")


def json_records(path: Path) -> Iterator[Record]:
    """A record for each object, with the path to it. Several values in a row, as in JSON Lines, read as a list."""
    with open_text(path) as file:
        text = file.read(LARGEST_JSON + 1)
    if len(text) > LARGEST_JSON:
        raise DocumentError(f"{path} is over the limit of {LARGEST_JSON:,} characters. Split it, or load it as text.")
    # Pairs keep repeated keys, and text keeps numbers as they were written.
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=str)
    values, position = [], 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
        yield from _flattened(values[0] if len(values) == 1 else values, "")
    except json.JSONDecodeError as error:
        raise DocumentError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise DocumentError(f"{path} is nested too deeply to be read.") from None


def _flattened(value: Any, place: str, parents: tuple[tuple[str, str], ...] = ()) -> Iterator[Record]:
    if isinstance(value, list) and not _is_flat(value):
        for index, item in enumerate(value):
            yield from _flattened(item, f"{place}[{index}]", parents)
        return
    fields, below = [], []
    for name, item in _leaves(value, place):
        if _is_flat(item):
            fields.append((name, _as_text(item)))
        else:
            below.append((item, name))
    if fields and value != []:
        yield Record(place, fields, parents)
    short = [field for field in fields if len(field[1]) <= 80][:3] if below else []
    for item, name in below:
        yield from _flattened(item, name, (*parents, *short)[-9:])


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple) and value:
        for key, item in value:
            yield from _leaves(item, f"{name}.{key}" if name else key)
    else:
        yield name, value


def _is_flat(value: Any) -> bool:
    return not (isinstance(value, list) and any(isinstance(item, list | tuple) for item in value))


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_as_text, value)) or "none"
    return storable(value) if isinstance(value, str) else json.dumps(value)
