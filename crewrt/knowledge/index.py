"""The retrieval engine under memory and knowledge."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from crewrt.errors import ConfigurationError
from crewrt.knowledge import lexical
from crewrt.knowledge.embedders import Embedder, as_embedder
from crewrt.knowledge.sqlite import SqliteStorage
from crewrt.knowledge.store import Entry, Hit, Storage, Tables
from crewrt.knowledge.terms import storable
from crewrt.knowledge.waiting import SharedLock, Write, report_failure
from crewrt.postgres import is_postgres
from crewrt.threads import in_thread, running_loop

if TYPE_CHECKING:
    from crewrt.knowledge.vectors import Vectors


BATCH = 96
LONGEST_EMBEDDED = 6000
"""In characters. Endpoints refuse texts beyond their window, and one such entry would block a whole scope."""


@cache
def _writers(pid: int) -> ThreadPoolExecutor:
    """Python waits for these threads at exit. A fork has none of its parent's, so each process has a pool."""
    return ThreadPoolExecutor(8, thread_name_prefix="crewrt index")


class Index:
    """Documents by scope and key, each made of entries. A search sees one scope.

    `path` is a file or a postgresql:// address. Changes are made in the order of the calls, awaited or not, and
    before any search that follows them.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, embedder: Any = None) -> None:
        self.embedder = as_embedder(embedder)
        self._storage = _storage_at(path)
        self._queued: deque[tuple[Callable[[Tables], Any], Future[Any]]] = deque()
        self._vectors: Vectors | None = None
        self._probing = SharedLock()
        self._embedding: WeakValueDictionary[str, SharedLock] = WeakValueDictionary()

    def put(self, scope: str, key: str, entries: Iterable[Entry], digest: str) -> Write[None]:
        """Replace a document, whole or not at all. Nothing is done if it has this digest already."""
        return self.write(lambda db: db.put(scope, key, digest, entries))

    def update(
        self, scope: str, documents: Mapping[str, tuple[Iterable[Entry], str]], removed: Sequence[str] = ()
    ) -> Write[None]:
        """Put many documents, each given as its entries and digest, and remove others, in one transaction."""

        def change(db: Tables) -> None:
            db.remove(scope, removed)
            for key, (entries, digest) in documents.items():
                db.put(scope, key, digest, entries)

        return self.write(change)

    def remove(self, scope: str, keys: Sequence[str]) -> Write[int]:
        return self.write(lambda db: _scrubbed(db, db.remove(scope, keys)))

    def clear(self, prefix: str = "") -> Write[int]:
        """Empty each scope whose name starts with `prefix`."""
        return self.write(lambda db: _scrubbed(db, db.clear(prefix)))

    async def digests(self, scope: str) -> dict[str, str]:
        return await self._read(lambda db: db.digests(scope))

    async def entries(self, scope: str) -> list[Hit]:
        """All of a scope's entries, in the order of their keys."""
        rows = await self._read(lambda db: db.entries(scope))
        return [Hit(key, text, json.loads(data), 1.0) for key, text, data in rows]

    async def search(self, scope: str, question: str, *, limit: int = 5, tags: Sequence[str] = ()) -> list[Hit]:
        """The best entries of those that have all the tags."""
        if not isinstance(question, str) or limit < 1:
            raise ConfigurationError("A search takes its question as text, and a limit of at least 1.")
        if not question.strip():
            return []
        tags = [tags] if isinstance(tags, str) else [str(tag) for tag in tags]
        vectors = embedded = None
        if self.embedder:
            await self.embed_new(scope)
            vectors, embedded = self._vectors, await self.embedder.embed([_for_embedder(question)])

        def find(db: Tables) -> list[Hit]:
            if (number := db.scope_id(scope)) is None:
                return []
            depth = max(limit, 50) if vectors else limit
            scores = lexical.rank(db, number, question, tags, depth)
            if vectors:
                scores = vectors.blend(db, number, embedded, scores, tags, depth)
            return _hits(db, number, scores, limit)

        return await self._read(find)

    async def embed_new(self, scope: str) -> None:
        """Give a vector to each entry that has none from this embedder. A search does so by itself."""
        if self.embedder is None:
            return
        vectors = self._vectors or await self._identify(self.embedder)
        async with self._embedding.setdefault(scope, SharedLock()):
            while batch := await self._read(lambda db: db.unembedded(vectors.embedder, scope, BATCH)):
                embedded = await self.embedder.embed([_for_embedder(text) for _, text in batch])
                await self.write(lambda db: vectors.add(db, scope, [entry for entry, _ in batch], embedded))  # noqa: B023

    async def _identify(self, embedder: Embedder) -> "Vectors":
        async with self._probing:
            if self._vectors is None:
                module = await in_thread(import_module, "crewrt.knowledge.vectors")  # numpy takes 0.1 s to load
                probe = await embedder.embed([module.PROBE])
                self._vectors = await self.write(lambda db: module.Vectors(db, embedder.name, probe))
        return self._vectors

    def write[T](self, change: Callable[[Tables], T]) -> Write[T]:
        """Make a change in one transaction: on a loop it is queued for a thread, and elsewhere made at once."""
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()  # a waiter that is cancelled does not take the change back
        self._queued.append((change, done))
        if running_loop():
            done.add_done_callback(report_failure)
            _writers(os.getpid()).submit(self._flush)
        else:
            self._flush()
            done.result()
        return Write(done)

    def _flush(self) -> None:
        with self._storage.lock:
            while self._queued:
                change, done = self._queued.popleft()
                try:
                    result = self._storage.transact(change, write=True)
                except Exception as error:
                    done.set_exception(error)
                else:
                    done.set_result(result)

    async def _read[T](self, look: Callable[[Tables], T]) -> T:
        def read() -> T:
            self._flush()
            return self._storage.transact(look)

        return await in_thread(read)


def _storage_at(path: str | os.PathLike[str] | None) -> Storage:
    if is_postgres(path):
        from crewrt.knowledge.postgres import PostgresStorage

        return PostgresStorage(str(path))
    if path is not None and re.match(r"\s*postgres(ql)?(\+\w+)?:/", str(path), re.IGNORECASE):
        # Taken for a file, it would be shared with nobody, and have the password in its name.
        raise ConfigurationError("Give the address of PostgreSQL as a str that starts with postgresql://, not a Path.")
    return SqliteStorage(path)


def _scrubbed(db: Tables, removed: int) -> int:
    if removed:
        db.scrub()
    return removed


def _hits(db: Tables, scope: int, scores: Mapping[int, float], limit: int) -> list[Hit]:
    best = sorted(scores, key=lambda entry: (scores[entry], entry), reverse=True)[:limit]
    rows = db.rows(scope, best)
    # A search that began later may have loaded the vectors of entries that this one can't see.
    found = [(*rows[entry], scores[entry]) for entry in best if entry in rows]
    return [Hit(key, text, json.loads(data), score / found[0][-1]) for key, text, data, score in found]


def _for_embedder(text: str) -> str:
    return storable(text.strip()[:LONGEST_EMBEDDED]) or "(empty)"
