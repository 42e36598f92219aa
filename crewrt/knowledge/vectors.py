"""Stored embeddings, and exact search over them. Each vector belongs to one embedder, and meets only its own kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crewrt.errors import ConfigurationError

Matrix = NDArray[np.float32]

PROBE = "Which embedder is this? 42 quick brown foxes jump over the lazy dog."
UNRELATED = 0.2
"""Below this cosine, being the nearest entry means nothing."""
CACHED_SCOPES = 64


@dataclass(slots=True)
class _Loaded:
    removals: int
    ids: list[int]
    rows: Matrix
    """It has room to grow beyond `ids`."""


def as_matrix(given: Any, count: int, who: str, width: int | None = None) -> Matrix:
    """Rows of length one."""
    try:
        matrix = np.asarray(given, dtype="<f4")
    except (TypeError, ValueError):
        matrix = np.empty(0, "<f4")
    if matrix.ndim != 2 or len(matrix) != count or not matrix.size or not np.isfinite(matrix).all():
        raise ConfigurationError(
            f"The embedder {who} must return one list of finite numbers for each of the {count} texts it is given."
        )
    if width not in (None, matrix.shape[1]):
        raise ConfigurationError(
            f"The embedder {who} went from {width} to {matrix.shape[1]} dimensions. Restart to embed all anew."
        )
    unit: Matrix = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), np.float32(1e-12))
    return unit


class Vectors:
    def __init__(self, db: Connection, name: str, probe: Any) -> None:
        """An embedder is known by its name and by what it makes of `PROBE`, as a name can stay while a model goes."""
        [vector] = as_matrix(probe, 1, name)
        self.name, self.width = name, len(vector)
        self._loaded: dict[int, _Loaded] = {}
        for number, stored in db.execute("SELECT id, probe FROM embedders WHERE name = ?", (name,)).fetchall():
            if len(stored) == vector.nbytes and np.linalg.norm(np.frombuffer(stored, "<f4") - vector) < 0.05:
                self.id = number
                return
        self.id = db.execute("INSERT INTO embedders VALUES (NULL, ?, ?)", (name, vector.tobytes())).lastrowid

    def missing(self, db: Connection, scope: int | None, limit: int) -> list[tuple[int, str]]:
        """Entries are embedded in order, so those after the last vector are all that lack one."""
        last = "SELECT coalesce(max(entry), 0) FROM vectors WHERE embedder = ? AND scope = ?"
        query = f"SELECT id, text FROM entries WHERE scope = ? AND id > ({last}) ORDER BY id LIMIT ?"
        return db.execute(query, (scope, self.id, scope, limit)).fetchall()

    def add(self, db: Connection, entries: Sequence[int], embedded: Any) -> None:
        matrix = as_matrix(embedded, len(entries), self.name, self.width)
        db.executemany(
            "INSERT OR IGNORE INTO vectors SELECT id, ?, scope, ? FROM entries WHERE id = ?",
            [(self.id, row.tobytes(), entry) for entry, row in zip(entries, matrix, strict=True)],
        )

    def blend(
        self, db: Connection, scope: int, embedded: Any, lexical: dict[int, float], among: list[int] | None, limit: int
    ) -> dict[int, float]:
        """Add meaning to the lexical scores, with equal weight once each kind is scaled to its own best."""
        [question] = as_matrix(embedded, 1, self.name, self.width)
        loaded = self._load(db, scope)
        # Not `@`: BLAS would start threads, which stall whenever the cores are busy.
        cosines = np.vecdot(loaded.rows[: len(loaded.ids)], question)
        if among is not None:
            cosines[~np.isin(loaded.ids, among)] = -1
        places = np.argpartition(cosines, -limit)[-limit:] if len(cosines) > limit else range(len(cosines))
        near = {loaded.ids[place]: float(cosines[place]) - UNRELATED for place in places if cosines[place] > UNRELATED}
        scores: dict[int, float] = {}
        for ranking in (lexical, near):
            best = max(ranking.values(), default=1.0)
            for entry, score in ranking.items():
                scores[entry] = scores.get(entry, 0.0) + score / best
        return scores

    def _load(self, db: Connection, scope: int) -> _Loaded:
        [removals] = db.execute("SELECT removals FROM scopes WHERE id = ?", (scope,)).fetchone()
        loaded = self._loaded.pop(scope, None) or _Loaded(removals, [], np.empty((0, self.width), "<f4"))
        of_scope = "FROM vectors WHERE embedder = ? AND scope = ?"
        if loaded.removals != removals:
            kept = np.isin(loaded.ids, [entry for (entry,) in db.execute(f"SELECT entry {of_scope}", (self.id, scope))])
            ids = [entry for entry, stays in zip(loaded.ids, kept, strict=True) if stays]
            loaded = _Loaded(removals, ids, loaded.rows[: len(kept)][kept])
        after = self.id, scope, loaded.ids[-1] if loaded.ids else 0
        size = len(loaded.ids) + db.execute(f"SELECT count(*) {of_scope} AND entry > ?", after).fetchone()[0]
        if size > len(loaded.rows):
            grown = np.empty((size + size // 4, self.width), "<f4")
            grown[: len(loaded.rows)] = loaded.rows
            loaded.rows = grown
        for entry, vector in db.execute(f"SELECT entry, vector {of_scope} AND entry > ? ORDER BY entry", after):
            loaded.rows[len(loaded.ids)] = np.frombuffer(vector, "<f4")
            loaded.ids.append(entry)
        self._loaded[scope] = loaded
        if len(self._loaded) > CACHED_SCOPES:
            del self._loaded[next(iter(self._loaded))]
        return loaded
