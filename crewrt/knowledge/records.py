"""Records, in which each value stands beside its name, and how they are packed into chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from crewrt.knowledge.loaders import Chunk, StringLoader


@dataclass(slots=True)
class Record:
    place: Any
    fields: list[tuple[str, str]]
    parents: Sequence[tuple[str, str]] = ()
    """The first fields of the records that hold it, which open a chunk that begins with it."""


def packed(records: Iterable[Record], size: int, overlap: int, locate: Callable[[Any, Any], str]) -> Iterator[Chunk]:
    """Whole records, one a line. The last ones that fit in `overlap` are repeated in the next chunk."""
    held: list[tuple[str, Record]] = []

    def chunk() -> Chunk:
        first = held[0][1]
        lines = [*filter(None, [_lead(first, size)]), *(text for text, _ in held)]
        return Chunk("\n".join(lines), locate(first.place, held[-1][1].place))

    def is_full(line: str) -> bool:
        lead = _lead(held[0][1], size)
        return length + len(line) + len(lead) + bool(lead) > size

    length = 0
    for record in records:
        for line in _as_lines(record, size - size // 4 - 1 if record.parents else size, overlap):
            if held and is_full(line):
                yield chunk()
                while held and (length > overlap or is_full(line)):
                    length -= len(held.pop(0)[0]) + 1
            held.append((line, record))
            length += len(line) + 1
    if held:
        yield chunk()


def _lead(record: Record, size: int) -> str:
    if not record.parents:
        return ""
    fields = [f"{name}: {value}" for name, value in record.parents]
    ends = accumulate(len(field) + 3 for field in fields)
    return " | ".join(field for field, end in zip(fields, ends, strict=True) if end <= size // 4)


def _as_lines(record: Record, size: int, overlap: int) -> Iterator[str]:
    """A record that is too long goes field by field, and each piece of a long value repeats its name."""
    fields = [(f"{name}: " if name else "", value) for name, value in record.fields]
    if len(whole := " | ".join(label + value for label, value in fields)) <= size:
        yield whole
        return
    for label, value in fields:
        room = max(size - len(label), size // 2, 1)
        if len(value) <= room:
            yield label + value
        else:
            for piece in StringLoader(value, "characters", room, overlap=min(overlap, room // 2)).chunks():
                yield label + piece.text.strip()
