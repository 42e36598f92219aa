"""Open a file, or say why that can't be done."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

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


class _Reopened(io.RawIOBase):
    """A file that is open only while a block of it is being read."""

    def __init__(self, path: Path) -> None:
        self._path, self._place = path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._opened() as file:
            self._place = file.seek(offset, whence)
        return self._place

    def readinto(self, buffer: Any) -> int:
        with self._opened() as file:
            count = file.readinto(buffer) or 0
        self._place += count
        return count

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        with io.FileIO(self._path) as file:
            file.seek(self._place)
            yield file


def open_bytes(path: Path, keep_open: bool = True) -> BinaryIO:
    """Without `keep_open`, it is up to the caller to notice that the file was replaced between two reads."""
    return path.open("rb") if keep_open else io.BufferedReader(_Reopened(path))


@contextmanager
def open_text(path: Path, keep_open: bool = True) -> Iterator[TextIO]:
    try:
        with reading(path), io.TextIOWrapper(open_bytes(path, keep_open), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise DocumentError(f"{path} is not UTF-8 text. Save or export it as UTF-8.") from None
