"""Cut a stream of text by lines, paragraphs, pages, tokens or characters."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import TextIO

Line = tuple[str, int]
"""A line, or a piece of a long one, with the number of the line or page that it is on."""
Piece = tuple[int, str, int]
"""A `Line`, after the number of the unit that it belongs to."""
Span = tuple[str, int, int]
"""A chunk's text, with its first and last line or page."""


def lines_of(file: TextIO, longest: int, paged: bool) -> Iterator[Line]:
    number, rest = 1, ""
    while line := rest + file.readline(longest - len(rest)):
        rest = ""
        if len(line) == longest and line[-1] != "\n" and (cut := line.rfind(" ") + 1):
            line, rest = line[:cut], line[cut:]
        if not paged:
            yield line, number
            number += line[-1] == "\n"
            continue
        *ended, line = line.split("\f")
        for end in ended:
            yield end + "\n", number
            number += 1
        if line:
            yield line, number


def in_lines(lines: Iterable[Line], paged: bool) -> Iterator[Piece]:
    unit = 0
    for text, place in lines:
        yield place if paged else unit, text, place
        unit += text[-1] == "\n"


def in_paragraphs(lines: Iterable[Line]) -> Iterator[Piece]:
    unit, has_begun, after_gap, at_line_start = 0, False, False, True
    for text, place in lines:
        if not text.isspace():
            unit += after_gap
            has_begun, after_gap = True, False
        elif has_begun and at_line_start and text[-1] == "\n":
            after_gap = True
        at_line_start = text[-1] == "\n"
        yield unit, text, place


def counted(pieces: Iterable[Piece], size: int, overlap: int, most: int) -> Iterator[Span]:
    held: list[Piece] = []
    length = 0
    for piece in pieces:
        unit, text, _ = piece
        if held and (unit - held[0][0] >= size or length + len(text) > most):
            yield "".join([each[1] for each in held]), held[0][2], held[-1][2]
            held = [each for each in held if each[0] >= unit - overlap] if overlap else []
            length = sum(len(each[1]) for each in held)
            while held and length + len(text) > most // 2:  # else long units would be sent again and again
                length -= len(held.pop(0)[1])
        held.append(piece)
        length += len(text)
    if held:
        yield "".join([each[1] for each in held]), held[0][2], held[-1][2]


def measured(lines: Iterator[Line], by: str, size: int, overlap: int) -> Iterator[Span]:
    """Split a window at a time. Its last chunk may be cut short, so that one opens the next window."""
    from semantic_text_splitter import TextSplitter

    if by == "tokens":
        splitter, window = TextSplitter.from_tiktoken_model("gpt-4o", size, overlap, trim=False), size * 24
    else:
        splitter, window = TextSplitter(size, overlap, trim=False), size * 6
    held: list[Line] = []
    sent, has_more = 0, True
    while has_more:
        has_more, length = False, 0
        for line in lines:
            held.append(line)
            if (length := length + len(line[0])) >= window:
                has_more = True
                break
        starts = list(accumulate((len(text) for text, _ in held), initial=0))
        found = splitter.chunk_indices("".join([text for text, _ in held]))
        kept = found.pop()[0] if has_more else 0
        for start, text in found:
            if (end := start + len(text)) > sent:
                sent = end
                yield text, held[bisect_right(starts, start) - 1][1], held[bisect_right(starts, end - 1) - 1][1]
        if has_more:
            index = bisect_right(starts, kept) - 1
            held = [(held[index][0][kept - starts[index] :], held[index][1]), *held[index + 1 :]]
            sent -= kept
