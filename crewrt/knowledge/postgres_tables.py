"""Documents, entries and vectors in PostgreSQL. A writer first locks its scope's row, so writers take turns."""

import json
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from crewrt.knowledge.postgres_link import Link
from crewrt.knowledge.postgres_terms import PostgresMatcher, tag_terms, terms_of
from crewrt.knowledge.store import Entry, Row, StoredEmbedder
from crewrt.knowledge.terms import storable, words

_BATCH = 1000
_WIDEST_IN_PGVECTOR = 16_000

_SCOPE = "SELECT id FROM crewrt.search_scopes WHERE sha256(name) = sha256($1)"
_HOLD_SCOPE = """
INSERT INTO crewrt.search_scopes AS old (name) VALUES ($1)
ON CONFLICT (sha256(name)) DO UPDATE SET removals = old.removals RETURNING id
"""
_ROWS = """
SELECT entry.id, key, text, data
FROM crewrt.search_entries AS entry JOIN crewrt.search_documents AS owner ON owner.id = document
"""
_ADD_DOCUMENT = """
WITH counted AS (UPDATE crewrt.search_scopes SET entries = entries + $4, words = words + $5 WHERE id = $1)
INSERT INTO crewrt.search_documents VALUES (DEFAULT, $1, $2, $3, $4, $5) RETURNING id
"""
_ADD_ENTRY = """
WITH added AS (INSERT INTO crewrt.search_entries VALUES (DEFAULT, $1, $2, $3, $4) RETURNING id)
INSERT INTO crewrt.search_terms SELECT id, $1, $5, $6, $7 FROM added
"""
_REMOVE = """
WITH removed AS (
    DELETE FROM crewrt.search_documents
    WHERE scope = $1 AND sha256(key) = ANY(ARRAY(SELECT sha256(unnest($2::bytea[])))) RETURNING entries, words
), gone AS (
    SELECT count(*) AS documents, sum(entries) AS entries, sum(words) AS words FROM removed
)
UPDATE crewrt.search_scopes AS old
SET removals = removals + 1, entries = old.entries - gone.entries, words = old.words - gone.words
FROM gone WHERE id = $1 AND documents > 0 RETURNING documents
"""
_CLEAR = """
WITH removed AS (DELETE FROM crewrt.search_documents WHERE scope = ANY($1) RETURNING id),
    scopes AS (DELETE FROM crewrt.search_scopes WHERE id = ANY($1))
SELECT count(*) FROM removed
"""

_PGVECTOR_SCHEMA = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
# The extension may be absent, or not this role's to create or use.
_TRY_PGVECTOR = f"""
DO $$ BEGIN
    IF to_regclass('crewrt.search_pgvectors') IS NOT NULL THEN RETURN; END IF;
    CREATE EXTENSION IF NOT EXISTS vector;
    EXECUTE format('CREATE TABLE crewrt.search_pgvectors (
        entry bigint REFERENCES crewrt.search_entries ON DELETE CASCADE,
        embedder bigint,
        scope bigint NOT NULL,
        vector %s.vector NOT NULL,
        PRIMARY KEY (entry, embedder)
    ) WITH (toast_tuple_target = 8160)', ({_PGVECTOR_SCHEMA}));
    CREATE INDEX ON crewrt.search_pgvectors (embedder, scope, entry);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_file OR invalid_schema_name THEN NULL;
END $$
"""
# Exact. An approximate index would rank before it applied the scope and tags, and so lose a small scope's matches.
_NEAREST = """
SELECT entry, {schema}.inner_product(vector, $3::real[]::{schema}.vector) FROM crewrt.search_pgvectors
WHERE embedder = $1 AND scope = $2
    AND ($4::bigint[] = '{{}}' OR entry IN (SELECT entry FROM crewrt.search_terms WHERE terms @> $4))
ORDER BY 2 DESC, 1 DESC LIMIT $5
"""
_VECTORS = "FROM crewrt.search_vectors WHERE embedder = $1 AND scope = $2"


class PostgresTables:
    def __init__(self, link: Link, listed: Callable[[Iterable[Entry]], list[Entry]]) -> None:
        self.link, self._listed = link, listed

    def scope_id(self, name: str) -> int | None:
        number: int | None = self.link.value(_SCOPE, name.encode())
        return number

    def digests(self, scope: str) -> dict[str, str]:
        query = f"SELECT key, digest FROM crewrt.search_documents WHERE scope = ({_SCOPE})"
        return {key.decode(): digest.decode() for key, digest in self.link.fetch(query, scope.encode())}

    def entries(self, scope: str) -> list[Row]:
        query = f"{_ROWS} WHERE entry.scope = ({_SCOPE}) ORDER BY key, entry.id"
        return list(_by_entry(self.link.fetch(query, scope.encode())).values())

    def rows(self, scope: int, entries: Sequence[int]) -> dict[int, Row]:
        # The sum keeps a planner with stale statistics from reading the whole scope.
        return _by_entry(self.link.fetch(f"{_ROWS} WHERE entry.id = ANY($2) AND entry.scope + 0 = $1", scope, entries))

    def data_for_update(self, scope: str, key: str) -> list[str]:
        number = self.link.value(_HOLD_SCOPE, scope.encode())
        document = "SELECT id FROM crewrt.search_documents WHERE scope = $1 AND sha256(key) = sha256($2)"
        query = f"SELECT data FROM crewrt.search_entries WHERE document = ({document}) ORDER BY id"
        return [data for (data,) in self.link.fetch(query, number, key.encode())]

    def put(self, scope: str, key: str, digest: str, entries: Iterable[Entry]) -> None:
        number = self.link.value(_HOLD_SCOPE, scope.encode())
        query = "SELECT digest FROM crewrt.search_documents WHERE scope = $1 AND sha256(key) = sha256($2)"
        if (stored := self.link.value(query, number, key.encode())) == digest.encode():
            return
        if stored is not None:
            self.link.value(_REMOVE, number, [key.encode()])
        counted = [(entry, Counter(words(entry.text))) for entry in self._listed(entries)]
        length = sum(counts.total() for _, counts in counted)
        document = self.link.value(_ADD_DOCUMENT, number, key.encode(), digest.encode(), len(counted), length)
        for start in range(0, len(counted), _BATCH):
            self._add_entries(number, document, counted[start : start + _BATCH])

    def _add_entries(self, scope: int, document: int, counted: list[tuple[Entry, Counter[str]]]) -> None:
        term_of = terms_of(self.link, scope, chain.from_iterable(counts for _, counts in counted))
        rows = []
        for entry, counts in counted:
            terms = dict.fromkeys(tag_terms(scope, entry.tags), 1)
            for word, count in counts.items():
                terms[term_of[word]] = terms.get(term_of[word], 0) + count
            text, data = storable(entry.text).encode(), json.dumps(dict(entry.data), default=str)
            rows.append((scope, document, text, data, counts.total(), [*terms], [*terms.values()]))
        self.link.for_each(_ADD_ENTRY, rows)

    def remove(self, scope: str, keys: Sequence[str]) -> int:
        return self.link.value(_REMOVE, self._hold(scope), [key.encode() for key in keys]) or 0

    def clear(self, prefix: str) -> int:
        query = "SELECT id FROM crewrt.search_scopes WHERE substr(name, 1, length($1::bytea)) = $1"
        held = [number for (number,) in self.link.fetch(f"{query} ORDER BY id FOR UPDATE", prefix.encode())]
        return int(self.link.value(_CLEAR, held))

    def scrub(self) -> None:
        """That is up to the server's vacuum."""

    def matcher(self, scope: int, tags: Sequence[str]) -> PostgresMatcher:
        return PostgresMatcher(self.link, scope, tags)

    def embedders(self, name: str) -> list[StoredEmbedder]:
        self.link.fetch("LOCK crewrt.search_embedders IN SHARE ROW EXCLUSIVE MODE")
        schema = f"CASE WHEN in_pgvector THEN ({_PGVECTOR_SCHEMA}) END"
        query = f"SELECT id, probe, {schema} FROM crewrt.search_embedders WHERE name = $1 ORDER BY id"
        return [StoredEmbedder(*row) for row in self.link.fetch(query, name.encode())]

    def add_embedder(self, name: str, probe: bytes) -> StoredEmbedder:
        """Where its vectors go is settled here, once, so that all workers agree."""
        schema = None
        if len(_floats(probe)) <= _WIDEST_IN_PGVECTOR:
            self.link.fetch(_TRY_PGVECTOR)
            schema = self.link.value(f"{_PGVECTOR_SCHEMA} AND to_regclass('crewrt.search_pgvectors') IS NOT NULL")
        query = "INSERT INTO crewrt.search_embedders VALUES (DEFAULT, $1, $2, $3) RETURNING id"
        return StoredEmbedder(self.link.value(query, name.encode(), probe, schema is not None), probe, schema)

    def unembedded(self, embedder: StoredEmbedder, scope: str, limit: int) -> list[tuple[int, str]]:
        number = self.scope_id(scope)
        query = f"SELECT coalesce(max(entry), 0) FROM {_table(embedder)} WHERE embedder = $1 AND scope = $2"
        last = self.link.value(query, embedder.id, number)
        query = "SELECT id, text FROM crewrt.search_entries WHERE scope = $1 AND id > $2 ORDER BY id LIMIT $3"
        return [(entry, text.decode()) for entry, text in self.link.fetch(query, number, last, limit)]

    def add_vectors(self, embedder: StoredEmbedder, scope: str, vectors: Mapping[int, bytes]) -> None:
        self._hold(scope)
        value = f"$3::real[]::{embedder.pgvector}.vector" if embedder.pgvector else "$3"
        self.link.for_each(
            f"INSERT INTO {_table(embedder)} SELECT id, $2, scope, {value} FROM crewrt.search_entries WHERE id = $1 "
            "ON CONFLICT DO NOTHING",
            [(entry, embedder.id, _floats(each) if embedder.pgvector else each) for entry, each in vectors.items()],
        )

    def nearest(
        self, embedder: StoredEmbedder, scope: int, vector: bytes, tags: Sequence[str], limit: int
    ) -> dict[int, float] | None:
        if embedder.pgvector is None:
            return None
        query = _NEAREST.format(schema=embedder.pgvector)
        return dict(self.link.fetch(query, embedder.id, scope, _floats(vector), tag_terms(scope, tags), limit))

    def removals(self, scope: int) -> int:
        return int(self.link.value("SELECT removals FROM crewrt.search_scopes WHERE id = $1", scope))

    def embedded(self, embedder: StoredEmbedder, scope: int) -> list[int]:
        return list(self.link.value(f"SELECT ARRAY(SELECT entry {_VECTORS})", embedder.id, scope))

    def vectors_after(
        self, embedder: StoredEmbedder, scope: int, entry: int
    ) -> tuple[int, Iterable[tuple[int, bytes]]]:
        def in_pages(last: int) -> Iterator[tuple[int, bytes]]:
            query = f"SELECT entry, vector {_VECTORS} AND entry > $3 ORDER BY entry LIMIT {_BATCH}"
            while page := self.link.fetch(query, embedder.id, scope, last):
                yield from page
                last = page[-1][0]

        count = self.link.value(f"SELECT count(*) {_VECTORS} AND entry > $3", embedder.id, scope, entry)
        return count, in_pages(entry) if count else ()

    def _hold(self, scope: str) -> Any:
        return self.link.value(f"{_SCOPE} FOR UPDATE", scope.encode())


def _by_entry(found: list[Any]) -> dict[int, Row]:
    return {entry: (key.decode(), text.decode(), data) for entry, key, text, data in found}


def _table(embedder: StoredEmbedder) -> str:
    return "crewrt.search_pgvectors" if embedder.pgvector else "crewrt.search_vectors"


def _floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)
