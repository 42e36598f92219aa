"""Rank a scope's entries by BM25, with bounded work however common the question's words are."""

import sqlite3
from collections.abc import Sequence

from crewrt.knowledge.terms import question_words, scoped, tag_term

SCORED = 1200
"""Scoring is the costly part, so about this many entries are picked for it, by their rarest words."""
SCANNED = 15_000
"""Past this many occurrences, the commonest words, which weigh least, are left out of the score."""

_NEWEST = "SELECT rowid FROM terms WHERE terms MATCH ? ORDER BY rowid DESC LIMIT ?"
_RANK = "SELECT rowid, -bm25(terms) AS score FROM terms WHERE terms MATCH ? {} ORDER BY score DESC, rowid DESC LIMIT ?"


def rank(db: sqlite3.Connection, scope: int, question: str, tags: Sequence[str], limit: int) -> dict[int, float]:
    tagged = "".join(f' AND "{tag_term(scope, tag)}"' for tag in tags)
    counts = {
        term: count
        for term in (f'"{scoped(scope, word)}"' for word in question_words(question))
        if (count := _occurrences(db, term + tagged))
    }
    if not counts:
        return {}
    terms = sorted(counts, key=counts.__getitem__)
    rare = _within(terms, counts, max(SCORED, limit))
    if rare == terms and not tags:
        return dict(db.execute(_RANK.format(""), (" OR ".join(terms), limit)))
    common = terms[len(rare) :]
    picks = [(" OR ".join(rare or common[:1]), max(SCORED if rare else SCORED // 2, limit))]
    if len(common) > 1:  # common words are telling when they come together
        picks.append((f"{common[0]} AND ({' OR '.join(common[1:3])})", SCORED // 3))
    if len(common) > 2:
        picks.append((" AND ".join(common[:3]), SCORED // 6))
    if rare and common and sum(counts[term] for term in rare) < limit:
        picks.append((common[0], limit))
    picked = " UNION ALL ".join([f"SELECT * FROM ({_NEWEST})"] * len(picks))
    arguments = [value for match, most in picks for value in (f"({match}){tagged}", most)]
    weighed = max(_within(terms, counts, SCANNED), terms[: len(rare) + 1 if len(rare) > 1 else 2], key=len)
    # The plus keeps SQLite from running the whole match again for each picked row.
    return dict(db.execute(_RANK.format(f"AND +rowid IN ({picked})"), (" OR ".join(weighed), *arguments, limit)))


def tagged_with(db: sqlite3.Connection, scope: int, tags: Sequence[str]) -> list[int]:
    match = " AND ".join(f'"{tag_term(scope, tag)}"' for tag in tags)
    return [row for (row,) in db.execute(_NEWEST, (match, -1))]


def _occurrences(db: sqlite3.Connection, match: str) -> float:
    """Exact up to `SCORED`; beyond that, judged by how densely the newest lie."""
    query = f"SELECT count(*), min(rowid), max(rowid) FROM ({_NEWEST})"
    count, first, last = db.execute(query, (match, SCORED + 1)).fetchone()
    return float(count if count <= SCORED else count * last / (last - first + 1))


def _within(terms: list[str], counts: dict[str, float], budget: float) -> list[str]:
    for index, term in enumerate(terms):
        if (budget := budget - counts[term]) < 0:
            return terms[:index]
    return terms
