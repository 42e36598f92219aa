"""`Knowledge`: sources that are kept indexed, and the snippets that answer a question."""

import hashlib
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from pydantic import Field

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError
from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry
from crewrt.knowledge.terms import storable
from crewrt.knowledge.waiting import SharedLock, Write
from crewrt.postgres import is_postgres
from crewrt.runtime.blocking import block_on
from crewrt.threads import in_thread


class KnowledgeConfig(Definition):
    results_limit: int = Field(default=5, ge=1)
    score_threshold: float = Field(default=0.0, ge=0, le=1)
    """A snippet needs this share of the best one's score."""


@dataclass(frozen=True, slots=True)
class Snippet:
    content: str
    source: str
    location: str
    metadata: dict[str, Any]
    score: float

    @property
    def citation(self) -> str:
        return f"{self.source}, {self.location}" if self.location else self.source


def check_sources(given: Any) -> list[Any]:
    sources = list(given) if isinstance(given, list | tuple) else [given]
    if not all(callable(getattr(source, "documents", None)) for source in sources):
        raise ConfigurationError(
            "Knowledge comes from sources, as in [StringKnowledgeSource(content='...'), "
            "TextFileKnowledgeSource(file_paths=['notes.txt'])]."
        )
    return sources


class Knowledge:
    """Share one between crews to index its sources once. In a file or PostgreSQL, the index outlives the process."""

    def __init__(
        self,
        sources: Sequence[Any] | None = None,
        *,
        collection_name: str | None = None,
        embedder: Any = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        if path is not None and not collection_name:
            raise ConfigurationError(
                "Knowledge with a path needs a collection_name, which keeps it apart from others stored there."
            )
        self.sources = [] if sources is None else check_sources(sources)
        self._lacks_sources = path is not None and sources is None
        self.collection_name = collection_name
        self._scope = f"knowledge/{quote(collection_name or '', safe='')}/"
        self._index = Index(path, embedder)
        self._spans_machines = is_postgres(path)
        self._indexing = SharedLock()
        self._digests: dict[str, tuple[Hashable, str]] = {}
        self._surveys_begun = 0
        self._indexed: tuple[int, dict[str, Any]] = 0, {}
        """The number of the last survey that the index was brought in line with, and its documents."""

    async def add_sources(self) -> None:
        """Bring the index up to date now. Each query does so by itself."""
        await self._refresh()
        await self._index.embed_new(self._scope)

    async def query(
        self, query: str | Sequence[str], results_limit: int = 5, score_threshold: float = 0.0
    ) -> list[Snippet]:
        documents = await self._refresh()
        question = query if isinstance(query, str) else "\n".join(query)
        return [
            Snippet(hit.text, document.name, hit.data["location"], dict(document.metadata), hit.score)
            for hit in await self._index.search(self._scope, question, limit=results_limit)
            # Another process may have filled the same collection from other sources just now.
            if (document := documents.get(hit.key)) and hit.score >= score_threshold
        ]

    def query_sync(
        self, query: str | Sequence[str], results_limit: int = 5, score_threshold: float = 0.0
    ) -> list[Snippet]:
        return block_on(lambda: self.query(query, results_limit, score_threshold), "knowledge.query")

    def reset(self) -> Write[int]:
        """Drop the index. The next query builds it anew from the sources."""
        self._digests, self._indexed = {}, (0, {})
        return self._index.clear(self._scope)

    async def _refresh(self) -> dict[str, Any]:
        """Callers share a survey that began after they came. One that was under way may have missed an edit."""
        begun_before = self._surveys_begun
        async with self._indexing:
            number, documents = self._indexed
            if number <= begun_before:
                self._surveys_begun += 1
                documents = await self._update_index()
                self._indexed = self._surveys_begun, documents
        return documents

    async def _update_index(self) -> dict[str, Any]:
        documents, wanted = await in_thread(self._survey)
        stored = await self._index.digests(self._scope)
        self._lacks_sources &= not self.sources
        if stored and self._lacks_sources:
            raise ConfigurationError(
                f"The stored collection {self.collection_name!r} was opened without its sources, which would empty "
                "it. Give them again: those that have not changed are not indexed anew. To empty it, call reset()."
            )
        if gone := [key for key in stored if key not in wanted]:
            await self._index.remove(self._scope, gone)
        for key, digest in wanted.items():
            if stored.get(key) != digest:
                await self._index.put(self._scope, key, await in_thread(_entries, documents[key]), digest)
        return documents

    def _survey(self) -> tuple[dict[str, Any], dict[str, str]]:
        """A document is hashed only when its stamp has changed."""
        documents = {_key_of(each): each for source in self.sources for each in source.documents()}
        if self._spans_machines:
            documents = _without_folders(documents)
        known, digests = self._digests, {}
        for key, document in documents.items():
            stamp = document.key, document.stamp()
            digests[key] = known[key] if key in known and known[key][0] == stamp else (stamp, document.digest())
        self._digests = digests
        return documents, {key: digest for key, (_, digest) in digests.items()}


def _key_of(document: Any) -> str:
    key: str = document.key
    return key if storable(key) == key else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def _without_folders(documents: dict[str, Any]) -> dict[str, Any]:
    """Workers that keep the same files in different folders must not take each other's for gone."""
    namesakes: Counter[str] = Counter()
    renamed = {}
    for key, document in documents.items():
        if os.path.isabs(document.key):
            name = storable(document.name)
            namesakes[name] += 1
            renamed[f"file:{namesakes[name]}:{name}"] = document
        else:
            renamed[key] = document
    return renamed


def _entries(document: Any) -> Iterable[Entry]:
    return [Entry(chunk.text, {"location": chunk.location}) for chunk in document.chunks()]
