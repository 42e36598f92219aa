"""Cut a text or a PDF into chunks, holding only a few of them at a time."""

import io
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass
from hashlib import file_digest, sha256
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, Self, TextIO

from pydantic import Field, SecretStr, model_validator

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError
from crewrt.knowledge.reading import open_text, reading

Unit = Literal["lines", "paragraphs", "pages", "tokens", "characters"]
Line = tuple[str, int]
"""A line, or a piece of a long one, with the number of the line or page that it is on."""

USUAL_SIZES = {"lines": 200, "paragraphs": 20, "pages": 1, "tokens": 2000, "characters": 4000}
LONGEST_PIECE = 8000


@dataclass(frozen=True, slots=True)
class Chunk:
    text: str
    location: str = ""
    """Such as "page 3" or "rows 2-9"."""


class Loader(Definition):
    """Each call of `chunks()` reads from the start, so one loader serves any number of runs. Its methods block."""

    by: Unit = "tokens"
    size: int | None = Field(default=None, ge=1)
    overlap: int = Field(default=0, ge=0)
    max_characters: int = Field(default=100_000, ge=100)
    """A chunk of lines, paragraphs or pages ends here even in the middle of one, and the next chunk goes on."""
    name: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlap >= self._size:
            raise ConfigurationError(f"The overlap ({self.overlap}) must be less than the size ({self._size}).")
        return self

    @property
    def _size(self) -> int:
        return self.size or USUAL_SIZES[self.by]

    @property
    def _is_paged(self) -> bool:
        return self.by == "pages"

    @abstractmethod
    def _lines(self, longest: int) -> Iterator[Line]: ...

    @abstractmethod
    def stamp(self) -> Hashable:
        """Cheap, and different once the document has changed."""

    @abstractmethod
    def _content_hash(self) -> str: ...

    def digest(self) -> str:
        """A hash of the content and of how it is cut."""
        return hash_of(self._content_hash(), self.by, self._size, self.overlap, self.max_characters)

    def chunks(self) -> Generator[Chunk, None, None]:
        lines = self._lines(min(LONGEST_PIECE, self.max_characters))
        if self.by in ("tokens", "characters"):
            spans = _measured(lines, self.by, self._size, self.overlap)
        else:
            units = _in_paragraphs(lines) if self.by == "paragraphs" else _in_lines(lines, self.by == "pages")
            spans = _counted(units, self._size, self.overlap, self.max_characters)
        for text, first, last in spans:
            if not text.isspace():
                yield Chunk(text, span("page" if self._is_paged else "line", first, last))


class StringLoader(Loader):
    text: str = Field(repr=False)
    name: str = "text"

    def __init__(self, text: str, by: Unit = "tokens", size: int | None = None, **options: Any) -> None:
        super().__init__(text=text, by=by, size=size, **options)

    def _lines(self, longest: int) -> Iterator[Line]:
        return _lines_of(io.StringIO(self.text.removeprefix("\ufeff"), newline=None), longest, self._is_paged)

    def stamp(self) -> Hashable:
        return len(self.text), hash(self.text)

    def _content_hash(self) -> str:
        return sha256(self.text.encode(errors="replace")).hexdigest()


class FileLoader(Loader):
    """A PDF if the name says so, and otherwise UTF-8 text, whose pages end at form feeds."""

    path: Path
    password: SecretStr | None = None
    skip_picture_pages: bool = False
    """Read a PDF although some of its pages have a picture and no text."""
    is_pdf: bool

    def __init__(self, path: str | Path, by: Unit = "tokens", size: int | None = None, **options: Any) -> None:
        path = Path(path).expanduser().absolute()
        known = {"name": path.name, "is_pdf": path.suffix.lower() == ".pdf"}
        super().__init__(path=path, by=by, size=size, **known | options)

    @property
    def _is_paged(self) -> bool:
        return self.is_pdf or self.by == "pages"

    def _lines(self, longest: int) -> Iterator[Line]:
        if self.is_pdf:
            from crewrt.knowledge.pdf import pdf_pages

            password = self.password.get_secret_value() if self.password else None
            for page, text in enumerate(pdf_pages(self.path, password, skip_pictures=self.skip_picture_pages), 1):
                if text.strip():  # else it would be cited with the next one
                    for line, _ in _lines_of(io.StringIO(text + "\n", newline=None), longest, paged=False):
                        yield line, page
        else:
            with open_text(self.path) as file:
                yield from _lines_of(file, longest, self._is_paged)

    def stamp(self) -> Hashable:
        with reading(self.path):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _content_hash(self) -> str:
        with reading(self.path), self.path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()


def span(unit: str, first: int, last: int) -> str:
    return f"{unit} {first}" if first == last else f"{unit}s {first}-{last}"


def hash_of(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()


def _lines_of(file: TextIO, longest: int, paged: bool) -> Iterator[Line]:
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


def _in_lines(lines: Iterable[Line], paged: bool) -> Iterator[tuple[int, str, int]]:
    """Put before each piece the number of the unit that it belongs to."""
    unit = 0
    for text, place in lines:
        yield place if paged else unit, text, place
        unit += text[-1] == "\n"


def _in_paragraphs(lines: Iterable[Line]) -> Iterator[tuple[int, str, int]]:
    unit, has_begun, after_gap, at_line_start = 0, False, False, True
    for text, place in lines:
        if not text.isspace():
            unit += after_gap
            has_begun, after_gap = True, False
        elif has_begun and at_line_start and text[-1] == "\n":
            after_gap = True
        at_line_start = text[-1] == "\n"
        yield unit, text, place


def _counted(
    pieces: Iterable[tuple[int, str, int]], size: int, overlap: int, most: int
) -> Iterator[tuple[str, int, int]]:
    held: list[tuple[int, str, int]] = []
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


def _measured(lines: Iterator[Line], by: str, size: int, overlap: int) -> Iterator[tuple[str, int, int]]:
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
