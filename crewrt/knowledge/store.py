"""The seam under `Index`: what a database must do for the engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Entry:
    text: str
    data: Mapping[str, Any] = field(default_factory=dict)
    """JSON that comes back with it."""
    tags: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Hit:
    key: str
    text: str
    data: dict[str, Any]
    score: float
    """Its share of the best hit's score."""


@dataclass(frozen=True, slots=True)
class StoredEmbedder:
    id: int
    probe: bytes
    pgvector: str | None = None
    """The schema of that extension, if it holds this embedder's vectors."""


Row = tuple[str, str, str]
"""An entry's key, its text, and its data as JSON."""
Pick = tuple[list[list[str]], int]
"""Groups of terms and a number: so many of the newest entries that have a term of each group."""


class Matcher(Protocol):
    """The entries of one scope that have all of some tags."""

    def occurrences(self, words: Sequence[str], exact_up_to: int) -> dict[str, float]:
        """Each word's term, with the number of entries that have it."""

    def best(self, terms: Sequence[str], picks: Sequence[Pick], limit: int) -> dict[int, float]:
        """BM25 scores for `terms`, among the picked entries or, with no picks, among all."""

    def all_tagged(self) -> list[int]: ...


class Tables(Protocol):
    """One transaction. Ids are never used twice, and a scope's entries appear in the order of theirs."""

    def scope_id(self, name: str) -> int | None: ...

    def digests(self, scope: str) -> dict[str, str]: ...

    def entries(self, scope: str) -> list[Row]:
        """In the order of their keys."""

    def rows(self, scope: int, entries: Sequence[int]) -> dict[int, Row]: ...

    def data_for_update(self, scope: str, key: str) -> list[str]:
        """The JSON of a document's entries. No other writer can change or add it until this transaction ends."""

    def put(self, scope: str, key: str, digest: str, entries: Iterable[Entry]) -> None:
        """Replace a document's entries, unless it has this digest already."""

    def remove(self, scope: str, keys: Sequence[str]) -> int: ...

    def clear(self, prefix: str) -> int:
        """Remove each scope whose name starts so."""

    def scrub(self) -> None:
        """Leave nothing of what was removed in the files, as far as the database allows."""

    def matcher(self, scope: int, tags: Sequence[str]) -> Matcher: ...

    def embedders(self, name: str) -> list[StoredEmbedder]:
        """Those stored under this name. No other can be added until this transaction ends."""

    def add_embedder(self, name: str, probe: bytes) -> StoredEmbedder: ...

    def unembedded(self, embedder: StoredEmbedder, scope: str, limit: int) -> list[tuple[int, str]]:
        """The id and text of entries with no vector. They are embedded in order, so these follow the last vector."""

    def add_vectors(self, embedder: StoredEmbedder, scope: str, vectors: Mapping[int, bytes]) -> None:
        """Each is of little-endian 32-bit floats. Entries that have one, or are gone, are passed over."""

    def nearest(
        self, embedder: StoredEmbedder, scope: int, vector: bytes, tags: Sequence[str], limit: int
    ) -> dict[int, float] | None:
        """The highest cosines, or None if the database can't compare these vectors."""

    def removals(self, scope: int) -> int:
        """A counter that grows whenever entries are removed, which tells a cache that it is stale."""

    def embedded(self, embedder: StoredEmbedder, scope: int) -> list[int]: ...

    def vectors_after(
        self, embedder: StoredEmbedder, scope: int, entry: int
    ) -> tuple[int, Iterable[tuple[int, bytes]]]:
        """How many there are, and each with its entry, in order."""


class Storage(Protocol):
    """For any thread. It opens on first use."""

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Re-entrant. Whoever writes holds it."""

    def transact[T](self, work: Callable[[Tables], T], *, write: bool = False) -> T:
        """Block until it is done, whole or not at all. `work` may be called again, but takes effect once."""
