"""Documents, entries and vectors in SQLite, searched with FTS5."""

import json
from collections.abc import Iterable, Mapping, Sequence
from sqlite3 import Connection
from typing import Any

from crewrt.knowledge.store import Entry, Pick, Row, StoredEmbedder
from crewrt.knowledge.terms import scoped, storable, tag_term, words

_NEWEST = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY rowid DESC LIMIT ?"
_RANK = "SELECT rowid, -bm25(terms) AS score FROM terms WHERE terms MATCH ? {} ORDER BY score DESC, rowid DESC LIMIT ?"
_VECTORS = "FROM vectors WHERE embedder = ? AND scope = ?"


class SqliteTables:
    def __init__(self, db: Connection) -> None:
        self.db, self.needs_scrub = db, False

    def scope_id(self, name: str) -> int | None:
        row = self.db.execute("SELECT id FROM scopes WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def digests(self, scope: str) -> dict[str, str]:
        return dict(self.db.execute("SELECT key, digest FROM documents WHERE scope = ?", (self.scope_id(scope),)))

    def entries(self, scope: str) -> list[Row]:
        query = "SELECT key, text, data FROM entries WHERE scope = ? ORDER BY key, id"
        return self.db.execute(query, (self.scope_id(scope),)).fetchall()

    def rows(self, scope: int, entries: Sequence[int]) -> dict[int, Row]:
        query = "SELECT key, text, data FROM entries WHERE id = ? AND scope = ?"
        return {entry: self.db.execute(query, (entry, scope)).fetchone() for entry in entries}

    def data_for_update(self, scope: str, key: str) -> list[str]:
        query = "SELECT data FROM entries WHERE scope = ? AND key = ? ORDER BY id"
        return [data for (data,) in self.db.execute(query, (self.scope_id(scope), key))]

    def put(self, scope: str, key: str, digest: str, entries: Iterable[Entry]) -> None:
        db = self.db
        number = self.scope_id(scope) or db.execute("INSERT INTO scopes (name) VALUES (?)", (scope,)).lastrowid
        assert number is not None
        if row := db.execute("SELECT digest FROM documents WHERE scope = ? AND key = ?", (number, key)).fetchone():
            if row[0] == digest:
                return
            self.remove(scope, [key])
        db.execute("INSERT INTO documents VALUES (?, ?, ?)", (number, key, digest))
        prefix = scoped(number, "")
        for entry in entries:
            values = number, key, storable(entry.text), json.dumps(dict(entry.data), default=str)
            row_id = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
            terms = [*(prefix + word for word in words(entry.text)), *(tag_term(number, tag) for tag in entry.tags)]
            db.execute("INSERT INTO terms (rowid, words) VALUES (?, ?)", (row_id, " ".join(terms)))

    def remove(self, scope: str, keys: Sequence[str]) -> int:
        number = self.scope_id(scope)
        return sum(self._delete("scope = ? AND key = ?", number, key) for key in keys)

    def clear(self, prefix: str) -> int:
        found = self.db.execute("SELECT id FROM scopes WHERE substr(name, 1, ?) = ?", (len(prefix), prefix)).fetchall()
        count = sum(self._delete("scope = ?", number) for (number,) in found)
        self.db.executemany("DELETE FROM scopes WHERE id = ?", found)
        return count

    def _delete(self, which: str, *arguments: Any) -> int:
        db = self.db
        db.execute(f"DELETE FROM terms WHERE rowid IN (SELECT id FROM entries WHERE {which})", arguments)
        db.execute(f"DELETE FROM vectors WHERE entry IN (SELECT id FROM entries WHERE {which})", arguments)
        if db.execute(f"DELETE FROM entries WHERE {which}", arguments).rowcount:
            db.execute("UPDATE scopes SET removals = removals + 1 WHERE id = ?", arguments[:1])
        return db.execute(f"DELETE FROM documents WHERE {which}", arguments).rowcount

    def scrub(self) -> None:
        self.needs_scrub = True

    def matcher(self, scope: int, tags: Sequence[str]) -> SqliteMatcher:
        return SqliteMatcher(self.db, scope, tags)

    def embedders(self, name: str) -> list[StoredEmbedder]:
        rows = self.db.execute("SELECT id, probe FROM embedders WHERE name = ?", (name,))
        return [StoredEmbedder(*row) for row in rows]

    def add_embedder(self, name: str, probe: bytes) -> StoredEmbedder:
        number = self.db.execute("INSERT INTO embedders VALUES (NULL, ?, ?)", (name, probe)).lastrowid
        assert number is not None
        return StoredEmbedder(number, probe)

    def unembedded(self, embedder: StoredEmbedder, scope: str, limit: int) -> list[tuple[int, str]]:
        number, last = self.scope_id(scope), f"SELECT coalesce(max(entry), 0) {_VECTORS}"
        query = f"SELECT id, text FROM entries WHERE scope = ? AND id > ({last}) ORDER BY id LIMIT ?"
        return self.db.execute(query, (number, embedder.id, number, limit)).fetchall()

    def add_vectors(self, embedder: StoredEmbedder, scope: str, vectors: Mapping[int, bytes]) -> None:
        self.db.executemany(
            "INSERT OR IGNORE INTO vectors SELECT id, ?, scope, ? FROM entries WHERE id = ?",
            [(embedder.id, vector, entry) for entry, vector in vectors.items()],
        )

    def nearest(self, embedder: StoredEmbedder, scope: int, vector: bytes, tags: Sequence[str], limit: int) -> None:
        return None

    def removals(self, scope: int) -> int:
        return int(self.db.execute("SELECT removals FROM scopes WHERE id = ?", (scope,)).fetchone()[0])

    def embedded(self, embedder: StoredEmbedder, scope: int) -> list[int]:
        return [entry for (entry,) in self.db.execute(f"SELECT entry {_VECTORS}", (embedder.id, scope))]

    def vectors_after(
        self, embedder: StoredEmbedder, scope: int, entry: int
    ) -> tuple[int, Iterable[tuple[int, bytes]]]:
        after = embedder.id, scope, entry
        [count] = self.db.execute(f"SELECT count(*) {_VECTORS} AND entry > ?", after).fetchone()
        return count, self.db.execute(f"SELECT entry, vector {_VECTORS} AND entry > ? ORDER BY entry", after)


class SqliteMatcher:
    def __init__(self, db: Connection, scope: int, tags: Sequence[str]) -> None:
        self.db, self.scope = db, scope
        self.tags = [f'"{tag_term(scope, tag)}"' for tag in tags]

    def occurrences(self, words: Sequence[str], exact_up_to: int) -> dict[str, float]:
        terms = (f'"{scoped(self.scope, word)}"' for word in words)
        return {term: self._count(term, exact_up_to) for term in terms}

    def best(self, terms: Sequence[str], picks: Sequence[Pick], limit: int) -> dict[int, float]:
        picked = " UNION ALL ".join([f"SELECT * FROM ({_NEWEST})"] * len(picks))
        arguments = [value for groups, most in picks for value in (self._match(groups), most)]
        # The plus keeps SQLite from running the whole match again for each picked row.
        query = _RANK.format(f"AND +rowid IN ({picked})" if picks else "")
        return dict(self.db.execute(query, (" OR ".join(terms), *arguments, limit)))

    def all_tagged(self) -> list[int]:
        return [row for (row,) in self.db.execute(_NEWEST, (self._match([]), -1))]

    def _match(self, groups: list[list[str]]) -> str:
        return " AND ".join([*(f"({' OR '.join(group)})" for group in groups), *self.tags])

    def _count(self, term: str, exact_up_to: int) -> float:
        """How many entries have the term. Past `exact_up_to`, it is estimated from how densely the newest lie."""
        query = f"SELECT count(*), min(rowid), max(rowid) FROM ({_NEWEST})"
        count, first, last = self.db.execute(query, (self._match([[term]]), exact_up_to + 1)).fetchone()
        return float(count if count <= exact_up_to else count * last / (last - first + 1))
