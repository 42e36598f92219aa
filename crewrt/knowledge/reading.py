"""Open a file, or say why that can't be done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from crewrt.errors import CrewrtError


class DocumentError(CrewrtError, ValueError):
    """A document is missing, has no text, or is not in the format that it was given as."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DocumentError(f"{path} can't be read: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with reading(path), path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise DocumentError(f"{path} is not UTF-8 text. Save or export it as UTF-8.") from None
