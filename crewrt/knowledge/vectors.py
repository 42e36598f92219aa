"""Stored embeddings, and exact search over them. Each vector belongs to one embedder, and meets only its own kind."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crewrt.errors import ConfigurationError
from crewrt.knowledge.store import Tables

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
    except TypeError, ValueError:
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
    def __init__(self, db: Tables, name: str, probe: Any) -> None:
        """An embedder is known by its name and by what it makes of `PROBE`, as a name can stay while a model goes."""
        [vector] = as_matrix(probe, 1, name)
        self.name, self.width = name, len(vector)
        self._loaded: dict[int, _Loaded] = {}
        self._loading = threading.Lock()
        for stored in db.embedders(name):
            known = np.frombuffer(stored.probe, "<f4")
            if len(known) == self.width and np.linalg.norm(known - vector) < 0.05:
                self.embedder = stored
                return
        self.embedder = db.add_embedder(name, vector.tobytes())

    def add(self, db: Tables, scope: str, entries: Sequence[int], embedded: Any) -> None:
        matrix = as_matrix(embedded, len(entries), self.name, self.width)
        db.add_vectors(self.embedder, scope, {entry: row.tobytes() for entry, row in zip(entries, matrix, strict=True)})

    def blend(
        self, db: Tables, scope: int, embedded: Any, lexical: dict[int, float], tags: Sequence[str], limit: int
    ) -> dict[int, float]:
        """Add meaning to the lexical scores, with equal weight once each kind is scaled to its own best."""
        [question] = as_matrix(embedded, 1, self.name, self.width)
        cosines = db.nearest(self.embedder, scope, question.tobytes(), tags, limit)
        if cosines is None:
            with self._loading:
                cosines = self._nearest_in_ram(db, scope, question, tags, limit)
        near = {entry: cosine - UNRELATED for entry, cosine in cosines.items() if cosine > UNRELATED}
        scores: dict[int, float] = {}
        for ranking in (lexical, near):
            best = max(ranking.values(), default=1.0)
            for entry, score in ranking.items():
                scores[entry] = scores.get(entry, 0.0) + score / best
        return scores

    def _nearest_in_ram(
        self, db: Tables, scope: int, question: Matrix, tags: Sequence[str], limit: int
    ) -> dict[int, float]:
        loaded = self._load(db, scope)
        # Not `@`: BLAS would start threads, which stall whenever the cores are busy.
        cosines = np.vecdot(loaded.rows[: len(loaded.ids)], question)
        if tags:
            cosines[~np.isin(loaded.ids, db.matcher(scope, tags).all_tagged())] = -1
        places = np.argpartition(cosines, -limit)[-limit:] if len(cosines) > limit else range(len(cosines))
        return {loaded.ids[place]: float(cosines[place]) for place in places}

    def _load(self, db: Tables, scope: int) -> _Loaded:
        removals = db.removals(scope)
        loaded = self._loaded.pop(scope, None) or _Loaded(removals, [], np.empty((0, self.width), "<f4"))
        if loaded.removals != removals:
            kept = np.isin(loaded.ids, db.embedded(self.embedder, scope))
            ids = [entry for entry, stays in zip(loaded.ids, kept, strict=True) if stays]
            loaded = _Loaded(removals, ids, loaded.rows[: len(kept)][kept])
        count, added = db.vectors_after(self.embedder, scope, loaded.ids[-1] if loaded.ids else 0)
        size = len(loaded.ids) + count
        if size > len(loaded.rows):
            grown = np.empty((size + size // 4, self.width), "<f4")
            grown[: len(loaded.rows)] = loaded.rows
            loaded.rows = grown
        for entry, vector in added:
            loaded.rows[len(loaded.ids)] = np.frombuffer(vector, "<f4")
            loaded.ids.append(entry)
        self._loaded[scope] = loaded
        if len(self._loaded) > CACHED_SCOPES:
            del self._loaded[next(iter(self._loaded))]
        return loaded
