"""Loaders: a text or a PDF as chunks, of which only a few are held at a time."""

import io
from abc import abstractmethod
from collections.abc import Generator, Hashable, Iterator
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, model_validator

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError
from crewrt.knowledge.cutting import Line, counted, in_lines, in_paragraphs, lines_of, measured
from crewrt.knowledge.reading import open_text, reading

Unit = Literal["lines", "paragraphs", "pages", "tokens", "characters"]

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

    def chunks(self) -> Generator[Chunk]:
        lines = self._lines(min(LONGEST_PIECE, self.max_characters))
        if self.by in ("tokens", "characters"):
            spans = measured(lines, self.by, self._size, self.overlap)
        else:
            units = in_paragraphs(lines) if self.by == "paragraphs" else in_lines(lines, self.by == "pages")
            spans = counted(units, self._size, self.overlap, self.max_characters)
        for text, first, last in spans:
            if not text.isspace():
                yield Chunk(text, span("page" if self._is_paged else "line", first, last))

    def _chunks_to_keep(self) -> Generator[Chunk]:
        """`chunks()` for a reader that may never come back: no file is open between two of them."""
        return self.chunks()


class StringLoader(Loader):
    text: str = Field(repr=False)
    name: str = "text"

    def __init__(self, text: str, by: Unit = "tokens", size: int | None = None, **options: Any) -> None:
        super().__init__(text=text, by=by, size=size, **options)

    def _lines(self, longest: int) -> Iterator[Line]:
        return lines_of(io.StringIO(self.text.removeprefix("\ufeff"), newline=None), longest, self._is_paged)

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
    _keeps_open: bool = True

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
            pages = pdf_pages(self.path, password, skip_pictures=self.skip_picture_pages, keep_open=self._keeps_open)
            for page, text in enumerate(pages, 1):
                if text.strip():  # else it would be cited with the next one
                    for line, _ in lines_of(io.StringIO(text + "\n", newline=None), longest, paged=False):
                        yield line, page
        else:
            with open_text(self.path, self._keeps_open) as file:
                yield from lines_of(file, longest, self._is_paged)

    def _chunks_to_keep(self) -> Generator[Chunk]:
        twin = self.model_copy()
        twin._keeps_open = False
        return twin.chunks()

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
