"""Documents and their entries, by scope. Each function works inside the caller's transaction."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import Any

from crewrt.knowledge.terms import scoped, storable, tag_term, words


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


def scope_id(db: Connection, name: str) -> int | None:
    row = db.execute("SELECT id FROM scopes WHERE name = ?", (name,)).fetchone()
    return row[0] if row else None


def digests(db: Connection, scope: str) -> dict[str, str]:
    return dict(db.execute("SELECT key, digest FROM documents WHERE scope = ?", (scope_id(db, scope),)))


def entries(db: Connection, scope: str) -> list[Hit]:
    rows = db.execute("SELECT key, text, data FROM entries WHERE scope = ? ORDER BY key, id", (scope_id(db, scope),))
    return [Hit(key, text, json.loads(data), 1.0) for key, text, data in rows]


def put(db: Connection, scope: str, key: str, digest: str, entries: Iterable[Entry]) -> None:
    """Replace a document's entries, unless it has this digest already."""
    number = scope_id(db, scope) or db.execute("INSERT INTO scopes (name) VALUES (?)", (scope,)).lastrowid
    assert number is not None
    if row := db.execute("SELECT digest FROM documents WHERE scope = ? AND key = ?", (number, key)).fetchone():
        if row[0] == digest:
            return
        remove(db, scope, [key])
    db.execute("INSERT INTO documents VALUES (?, ?, ?)", (number, key, digest))
    prefix = scoped(number, "")
    for entry in entries:
        values = number, key, storable(entry.text), json.dumps(dict(entry.data), default=str)
        row_id = db.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", values).lastrowid
        terms = [*(prefix + word for word in words(entry.text)), *(tag_term(number, tag) for tag in entry.tags)]
        db.execute("INSERT INTO terms (rowid, words) VALUES (?, ?)", (row_id, " ".join(terms)))


def remove(db: Connection, scope: str, keys: Iterable[str]) -> int:
    number = scope_id(db, scope)
    return sum(_delete(db, "scope = ? AND key = ?", number, key) for key in keys)


def clear(db: Connection, prefix: str) -> int:
    """Remove each scope whose name starts so."""
    found = db.execute("SELECT id FROM scopes WHERE substr(name, 1, ?) = ?", (len(prefix), prefix)).fetchall()
    count = sum(_delete(db, "scope = ?", number) for (number,) in found)
    db.executemany("DELETE FROM scopes WHERE id = ?", found)
    return count


def _delete(db: Connection, which: str, *arguments: Any) -> int:
    db.execute(f"DELETE FROM terms WHERE rowid IN (SELECT id FROM entries WHERE {which})", arguments)
    db.execute(f"DELETE FROM vectors WHERE entry IN (SELECT id FROM entries WHERE {which})", arguments)
    if db.execute(f"DELETE FROM entries WHERE {which}", arguments).rowcount:
        db.execute("UPDATE scopes SET removals = removals + 1 WHERE id = ?", arguments[:1])
    return db.execute(f"DELETE FROM documents WHERE {which}", arguments).rowcount


def hits(db: Connection, scope: int, scores: Mapping[int, float], limit: int) -> list[Hit]:
    best = sorted(scores, key=lambda entry: (scores[entry], entry), reverse=True)[:limit]
    found = []
    for entry in best:
        query = "SELECT key, text, data FROM entries WHERE id = ? AND scope = ?"
        key, text, data = db.execute(query, (entry, scope)).fetchone()
        found.append(Hit(key, text, json.loads(data), scores[entry] / scores[best[0]]))
    return found
