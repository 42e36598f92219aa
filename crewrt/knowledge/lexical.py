"""Rank a scope's entries by BM25, with bounded work however common the question's words are."""

from collections.abc import Sequence

from crewrt.knowledge.store import Pick, Tables
from crewrt.knowledge.terms import question_words

SCORED = 1200
"""Scoring is the costly part, so about this many entries are picked for it, by their rarest words."""
SCANNED = 15_000
"""Past this many occurrences, the commonest words, which weigh least, are left out of the score."""


def rank(db: Tables, scope: int, question: str, tags: Sequence[str], limit: int) -> dict[int, float]:
    matcher = db.matcher(scope, tags)
    counts = {term: count for term, count in matcher.occurrences(question_words(question), SCORED).items() if count}
    if not counts:
        return {}
    terms = sorted(counts, key=counts.__getitem__)
    rare = _within(terms, counts, max(SCORED, limit))
    if rare == terms and not tags:
        return matcher.best(terms, [], limit)
    common = terms[len(rare) :]
    picks: list[Pick] = [([rare or common[:1]], max(SCORED if rare else SCORED // 2, limit))]
    if len(common) > 1:  # common words are telling when they come together
        picks.append(([common[:1], common[1:3]], SCORED // 3))
    if len(common) > 2:
        picks.append(([[term] for term in common[:3]], SCORED // 6))
    if rare and common and sum(counts[term] for term in rare) < limit:
        picks.append(([common[:1]], limit))
    weighed = max(_within(terms, counts, SCANNED), terms[: len(rare) + 1 if len(rare) > 1 else 2], key=len)
    return matcher.best(weighed, picks, limit)


def _within(terms: list[str], counts: dict[str, float], budget: float) -> list[str]:
    """The first terms, as many as occur no more than `budget` times between them."""
    for index, term in enumerate(terms):
        if (budget := budget - counts[term]) < 0:
            return terms[:index]
    return terms
