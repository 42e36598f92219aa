"""Knowledge sources: CrewAI's names and arguments, on the loaders."""

import os
import stat
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, SecretStr, model_validator

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError
from crewrt.knowledge.csv_records import csv_records
from crewrt.knowledge.json_records import json_records
from crewrt.knowledge.loaders import Chunk, FileLoader, StringLoader, hash_of, span
from crewrt.knowledge.reading import KNOWLEDGE_FOLDERS, DocumentError
from crewrt.knowledge.records import packed

Paths = Path | list[Path] | None


@dataclass(frozen=True, slots=True)
class Document:
    """One text to index. Its functions block."""

    name: str
    """What snippets cite."""
    key: str
    """The same after its content has changed, where it has an identity apart from that."""
    metadata: dict[str, Any]
    stamp: Callable[[], Hashable]
    """Cheap, and may date from the call of `documents`. While it stays the same in a process, so does the digest."""
    digest: Callable[[], str]
    """A hash of the content and of how it is cut."""
    chunks: Callable[[], Iterator[Chunk]]


class BaseKnowledgeSource(Definition):
    """A source of your own implements `documents`. Each of ours repeats `__init__` for type checkers."""

    first_field: ClassVar[str] = "content"
    not_honoured = {"storage": "give the storage to Knowledge.", "source_type": None}

    chunk_size: int = Field(default=4000, ge=1)
    """In characters."""
    chunk_overlap: int = Field(default=200, ge=0)
    metadata: dict[str, Any] = {}
    collection_name: str | None = None

    def __init__(self, first: Any = None, /, **fields: Any) -> None:
        if first is not None and fields.setdefault(self.first_field, first) is not first:
            raise TypeError(f"{type(self).__name__} got {self.first_field!r} twice.")
        super().__init__(**fields)

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.overlap >= self.chunk_size:
            raise ConfigurationError(
                f"chunk_overlap ({self.chunk_overlap}) must be less than chunk_size ({self.chunk_size})."
            )
        return self

    @property
    def overlap(self) -> int:
        """The default gives way to a small `chunk_size`."""
        is_chosen = "chunk_overlap" in self.model_fields_set
        return self.chunk_overlap if is_chosen else min(self.chunk_overlap, self.chunk_size // 5)

    @abstractmethod
    def documents(self) -> list[Document]: ...


class StringKnowledgeSource(BaseKnowledgeSource):
    content: str = Field(repr=False)
    name: str | None = None
    """What snippets cite. By default the `source` in its metadata, or else "text"."""

    @cached_property
    def _keys(self) -> dict[str, str]:
        """By name. Each query asks for the documents, and hashing a long text would cost more than the search."""
        return {}

    if TYPE_CHECKING:

        def __init__(self, first: Any = None, /, **fields: Any) -> None: ...

    def documents(self) -> list[Document]:
        loader = StringLoader(self.content, "characters", self.chunk_size, overlap=self.overlap)
        name = self.name or str(self.metadata.get("source", "text"))
        key = self._keys.get(name) or self._keys.setdefault(name, f"text:{hash_of(name, self.content)}")

        def stamp() -> Hashable:
            return loader.size, loader.overlap  # the key covers the content

        def chunks() -> Iterator[Chunk]:
            return (Chunk(chunk.text.strip()) for chunk in loader.chunks())

        return [Document(name, key, dict(self.metadata), stamp, loader.digest, chunks)]


class BaseFileKnowledgeSource(BaseKnowledgeSource):
    first_field: ClassVar[str] = "file_paths"

    file_path: Paths = None
    file_paths: Paths = None

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if not (self.file_path or self.file_paths):
            raise ConfigurationError(f"{type(self).__name__} needs a file, as in file_paths=['notes.txt'].")
        return self

    @cached_property
    def _known(self) -> dict[Path, Document]:
        """Each query asks for the documents, so a file that has not changed costs only the `stat` that finds it."""
        return {}

    def __getstate__(self) -> dict[Any, Any]:
        state = super().__getstate__()
        return state | {"__dict__": {name: value for name, value in state["__dict__"].items() if name != "_known"}}

    def documents(self) -> list[Document]:
        groups = [each if isinstance(each, list) else [each] for each in (self.file_path, self.file_paths) if each]
        settings = (type(self).__name__, self.chunk_size, self.overlap, *self._settings())
        documents = (self._current(path, settings) for group in groups for path in group)
        return list({document.key: document for document in documents}.values())

    def _current(self, given: Path, settings: Hashable) -> Document:
        place, status = _find(given)
        stamp = place, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, settings
        known = self._known.get(given)
        if not known or known.stamp() != stamp or known.metadata != self.metadata:
            known = self._known[given] = self._document(Path(place), given, stamp, settings)
        return known

    def _document(self, place: Path, given: Path, stamp: Hashable, settings: Hashable) -> Document:
        # A name goes into prompts, so it leaves out the folders of this machine.
        name = given.name if given.is_absolute() else given.as_posix()
        return Document(
            name,
            str(place.resolve()),
            dict(self.metadata),
            lambda: stamp,
            lambda: hash_of(self._loader(place.resolve()).digest(), settings),
            lambda: self._chunks(self._loader(place.resolve())),
        )

    def _settings(self) -> tuple[Any, ...]:
        return ()

    def _loader(self, path: Path) -> FileLoader:
        return FileLoader(path, "characters", self.chunk_size, overlap=self.overlap)

    def _chunks(self, loader: FileLoader) -> Iterator[Chunk]:
        return (Chunk(chunk.text.strip(), chunk.location) for chunk in loader.chunks())


class TextFileKnowledgeSource(BaseFileKnowledgeSource):
    if TYPE_CHECKING:

        def __init__(self, first: Any = None, /, **fields: Any) -> None: ...


class PDFKnowledgeSource(BaseFileKnowledgeSource):
    password: SecretStr | None = None
    skip_picture_pages: bool = False

    if TYPE_CHECKING:

        def __init__(self, first: Any = None, /, **fields: Any) -> None: ...

    def _loader(self, path: Path) -> FileLoader:
        options = {"is_pdf": True, "password": self.password, "skip_picture_pages": self.skip_picture_pages}
        return super()._loader(path).model_copy(update=options)


class JSONKnowledgeSource(BaseFileKnowledgeSource):
    if TYPE_CHECKING:

        def __init__(self, first: Any = None, /, **fields: Any) -> None: ...

    def _chunks(self, loader: FileLoader) -> Iterator[Chunk]:
        def locate(first: str, last: str) -> str:
            return f"{first} to {last}" if first and last and first != last else first and last

        return packed(json_records(loader.path), self.chunk_size, self.overlap, locate)


class CSVKnowledgeSource(BaseFileKnowledgeSource):
    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    header_row: int | None = Field(default=None, ge=0)
    """Counted from 1; 0 if there is none. Like the delimiter, it is found from the file when it is left out."""

    if TYPE_CHECKING:

        def __init__(self, first: Any = None, /, **fields: Any) -> None: ...

    def _settings(self) -> tuple[Any, ...]:
        return self.delimiter, self.header_row

    def _chunks(self, loader: FileLoader) -> Iterator[Chunk]:
        records = csv_records(loader.path, self.delimiter, self.header_row)
        return packed(records, self.chunk_size, self.overlap, partial(span, "row"))


def _find(given: Path) -> tuple[str, os.stat_result]:
    path = os.path.expanduser(given)  # as text, since pathlib would cost more than the system call
    places = [path] if os.path.isabs(path) else [*(os.path.join(folder, path) for folder in KNOWLEDGE_FOLDERS), path]
    for place in places:
        try:
            if stat.S_ISREG((status := os.stat(place)).st_mode):
                return place, status
        except FileNotFoundError, NotADirectoryError, ValueError:
            continue
        except OSError as error:
            raise DocumentError(f"{place} can't be read: {error.strerror}.") from None
    if any(map(os.path.isdir, places)):
        raise DocumentError(f"The knowledge source {path} is a folder. List its files in file_paths=.")
    raise DocumentError(f"The knowledge file {path} was not found at {' or '.join(map(os.path.abspath, places))}.")
