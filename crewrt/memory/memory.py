"""`Memory`, and the scopes that divide it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote
from uuid import UUID

from crewrt.errors import ConfigurationError
from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry, Tables
from crewrt.knowledge.terms import storable
from crewrt.knowledge.waiting import Write
from crewrt.runtime.blocking import block_on


@dataclass(frozen=True, slots=True)
class MemoryRecord:
    id: str
    content: str
    categories: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    score: float = field(default=1.0, compare=False)
    """When recalled, its share of the best match's score."""


def record_id(content: str) -> str:
    """The same content is the same memory, so a save that is repeated after a crash adds nothing."""
    return hashlib.sha256(storable(content).encode()).hexdigest()[:32]


def _joined(versions: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "categories": list(dict.fromkeys(tag for each in versions for tag in each["categories"])),
        "metadata": {key: value for each in versions for key, value in each["metadata"].items()},
    }


class MemoryScope:
    """The memories of one user, tenant or topic. It sees no other scope's, not even those of scopes inside it.

    Changes take effect whether or not they are awaited.
    """

    def __init__(self, memory: MemoryScope, name: str | int | UUID) -> None:
        if isinstance(name, bool) or not isinstance(name, str | int | UUID) or not str(name).strip():
            raise ConfigurationError(f"A memory scope is named by text or a number, such as a user id, not {name!r}.")
        self._index: Index = memory._index
        self._key: str = f"{memory._key}{quote(str(name), safe='', errors='surrogatepass')}/"

    def scope(self, name: str | int | UUID) -> MemoryScope:
        return MemoryScope(self, name)

    def remember(
        self, content: str, *, categories: Sequence[str] = (), metadata: Mapping[str, Any] | None = None
    ) -> Write[MemoryRecord]:
        """Content that is known already keeps its categories and metadata, and these are added to them."""
        if not isinstance(content, str) or not content.strip():
            raise ConfigurationError(f"A memory is some text, but remember got {content!r:.80}.")
        tags = [categories] if isinstance(categories, str) else [str(each) for each in categories]
        try:
            details = json.dumps({"categories": tags, "metadata": dict(metadata or {})})
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"The metadata of a memory must be a dict of JSON values: {error}") from None

        def save(db: Tables) -> MemoryRecord:
            key = record_id(content)
            data = _joined([json.loads(each) for each in (*db.data_for_update(self._key, key), details)])
            db.put(self._key, key, record_id(json.dumps(data)), [Entry(content, data, data["categories"])])
            return MemoryRecord(key, storable(content), **data)

        return self._index.write(save)

    async def recall(self, query: str, limit: int = 5, *, categories: Sequence[str] = ()) -> list[MemoryRecord]:
        """The best matches first, of those that have all the `categories`."""
        hits = await self._index.search(self._key, query, limit=limit, tags=categories)
        return [MemoryRecord(hit.key, hit.text, **hit.data, score=hit.score) for hit in hits]

    def recall_sync(self, query: str, limit: int = 5, *, categories: Sequence[str] = ()) -> list[MemoryRecord]:
        return block_on(lambda: self.recall(query, limit, categories=categories), "memory.recall")

    def forget(self, *memories: MemoryRecord | str) -> Write[int]:
        """Each is a record, its id or its exact content. The result is how many there were."""
        if not memories or not all(isinstance(each, MemoryRecord | str) for each in memories):
            raise ConfigurationError("forget takes records, their ids or their content. To forget all, call reset().")
        names = [each.id if isinstance(each, MemoryRecord) else storable(each) for each in memories]
        return self._index.remove(self._key, [*names, *map(record_id, names)])

    def reset(self) -> Write[int]:
        """Forget all that is in this scope and in those inside it."""
        return self._index.clear(self._key)


class Memory(MemoryScope):
    """It lasts as long as this object does or, with a `path`, as long as that file or PostgreSQL database."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, embedder: Any = None) -> None:
        self._index, self._key = Index(path, embedder), "memory/"
