"""Records, in which each value stands beside its name, and how they are packed into chunks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from crewrt.knowledge.loaders import Chunk, StringLoader


@dataclass(slots=True)
class Record:
    place: Any
    fields: list[tuple[str, str]]


def packed(records: Iterable[Record], size: int, overlap: int, locate: Callable[[Any, Any], str]) -> Iterator[Chunk]:
    """Whole records, one a line. The last ones that fit in `overlap` are repeated in the next chunk."""
    held: list[tuple[str, Any]] = []
    length = 0
    for record in records:
        for line in _as_lines(record, size, overlap):
            if held and length + len(line) > size:
                yield Chunk("\n".join(text for text, _ in held), locate(held[0][1], held[-1][1]))
                while held and (length > overlap or length + len(line) > size):
                    length -= len(held.pop(0)[0]) + 1
            held.append((line, record.place))
            length += len(line) + 1
    if held:
        yield Chunk("\n".join(text for text, _ in held), locate(held[0][1], held[-1][1]))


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
