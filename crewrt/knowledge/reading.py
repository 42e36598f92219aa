"""Open a file, or say why that can't be done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from crewrt.errors import CrewrtError

KNOWLEDGE_FOLDERS = [Path("knowledge")]
"""Where a source's relative path is looked for, before the working folder. A command adds that of its project."""


class DocumentError(CrewrtError, ValueError):
    """A document is missing, has no text, or is not in the format that it was given as."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        if path.is_fifo():  # a second pass would find it empty, or wait for ever
            raise DocumentError(f"{path} is a pipe, which can be read only once. Give its text to StringLoader.")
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
