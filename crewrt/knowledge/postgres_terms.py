"""Full-text search in PostgreSQL: its stemmer, a GIN index, and BM25.

A term is a 64-bit hash of a scope and a stem. A tsvector would limit the length of words and texts, and `ts_rank`
takes no account of how rare a word is.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

from crewrt.knowledge.postgres_link import Link
from crewrt.knowledge.store import Pick
from crewrt.knowledge.terms import scoped, tag_term

_LONGEST_STEMMED = 64

_STEMS = """
SELECT ARRAY(
    SELECT (ts_lexize('crewrt.search_stems', word))[1]
    FROM unnest($1::text[]) WITH ORDINALITY AS given (word, place) ORDER BY place
)
"""

_COUNTS = """
SELECT term, found, last - first + 1, entries, words, (
    SELECT max(entry) - min(entry) + 1 FROM crewrt.search_terms WHERE scope = $1
)
FROM crewrt.search_scopes, unnest($2::bigint[]) AS term, LATERAL (
    SELECT count(*) AS found, min(entry) AS first, max(entry) AS last
    FROM (SELECT entry FROM crewrt.search_terms WHERE terms @> ($3::bigint[] || term) LIMIT $4) AS sample
) AS counted
WHERE id = $1
"""

_PICK = "(SELECT * FROM crewrt.search_terms WHERE scope = {scope} AND {matches} ORDER BY entry DESC LIMIT {most})"
# BM25 with the constants of FTS5: k1 = 1.2, b = 0.75.
_SCORE = "coalesce({weight} / (1 + (0.3 + {per_word} * words::float8) / counts[array_position(terms, {term})]), 0)"


def terms_of(link: Link, scope: int, words: Iterable[str]) -> dict[str, int]:
    stems = {word: word for word in words}
    if english := [word for word in stems if word.isascii() and word.isalpha() and len(word) <= _LONGEST_STEMMED]:
        stems.update(zip(english, link.value(_STEMS, english), strict=True))
    return {word: _hashed(scoped(scope, stem)) for word, stem in stems.items()}


def tag_terms(scope: int, tags: Iterable[str]) -> list[int]:
    return [_hashed(tag_term(scope, tag)) for tag in tags]


def _hashed(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest(), signed=True)


class PostgresMatcher:
    """Only numbers are written into its statements."""

    def __init__(self, link: Link, scope: int, tags: Sequence[str]) -> None:
        self.link, self.scope, self.tags = link, scope, tag_terms(scope, tags)
        self._weights: dict[str, float] = {}
        self._mean_words = 1.0

    def occurrences(self, words: Sequence[str], exact_up_to: int) -> dict[str, float]:
        terms = list(dict.fromkeys(terms_of(self.link, self.scope, words).values()))
        counts = self._count(terms, [], exact_up_to)
        tagged = self._count(terms, self.tags, exact_up_to) if self.tags else None
        for term, (count, entries) in counts.items():
            self._weights[term] = math.log(1 + (entries - count + 0.5) / (count + 0.5))
        return {term: count for term, (count, _) in (tagged or counts).items()}

    def best(self, terms: Sequence[str], picks: Sequence[Pick], limit: int) -> dict[int, float]:
        per_word = 0.9 / self._mean_words
        score = " + ".join(
            _SCORE.format(weight=self._weights[term], per_word=per_word, term=f"'{term}'::bigint") for term in terms
        )
        picked = " UNION ALL ".join(self._pick(*pick) for pick in picks) or self._pick([list(terms)], "ALL")
        query = f"SELECT DISTINCT entry, {score} AS score FROM ({picked}) AS picked ORDER BY 2 DESC, 1 DESC LIMIT $1"
        return {entry: score for entry, score in self.link.fetch(query, limit) if score}

    def all_tagged(self) -> list[int]:
        query = "SELECT ARRAY(SELECT entry FROM crewrt.search_terms WHERE scope = $1 AND terms @> $2)"
        return list(self.link.value(query, self.scope, self.tags))

    def _pick(self, groups: list[list[str]], most: int | str) -> str:
        matches = (f"terms && '{{{','.join(group)}}}'" for group in [*groups, *([str(tag)] for tag in self.tags)])
        return _PICK.format(scope=self.scope, matches=" AND ".join(matches), most=most)

    def _count(self, terms: list[int], tags: list[int], exact_up_to: int) -> dict[str, tuple[float, int]]:
        """For each term, how many entries have it, and of how many. A large number is judged by a sample's density."""
        counts = {}
        for term, found, span, entries, words, whole_span in self.link.fetch(
            _COUNTS, self.scope, terms, tags, exact_up_to + 1
        ):
            counts[str(term)] = found if found <= exact_up_to else min(entries, found * whole_span / span), entries
            self._mean_words = words / entries if words else 1.0
        return counts
