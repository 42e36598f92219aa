"""Token counts, for one request or many."""

from collections.abc import Iterable

from pydantic import BaseModel, ConfigDict


class UsageMetrics(BaseModel):
    """`prompt_tokens` includes cache reads and writes, and `completion_tokens` includes reasoning."""

    model_config = ConfigDict(defer_build=True)

    total_tokens: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_prompt_tokens: int = 0
    cache_creation_tokens: int = 0
    cache_creation_1h_tokens: int = 0
    """The part of `cache_creation_tokens` that is kept for an hour, which costs more."""
    reasoning_tokens: int = 0
    successful_requests: int = 0
    estimated: bool = False
    """Some request reported no usage, so its tokens were estimated from the length of its text."""

    @classmethod
    def total(cls, parts: Iterable[UsageMetrics]) -> UsageMetrics:
        columns = zip(*[part.__dict__.values() for part in parts], strict=True)
        sums = dict(zip(_FIELDS, map(sum, columns), strict=False))
        sums["estimated"] = bool(sums.get("estimated"))
        return cls(**sums)

    def __add__(self, other: UsageMetrics) -> UsageMetrics:
        return self.total((self, other))


_FIELDS = tuple(UsageMetrics.model_fields)

Charge = tuple[str, UsageMetrics]
"""One request's usage, with the name of the model that it went to."""


def total_usage(charges: Iterable[Charge]) -> UsageMetrics:
    return UsageMetrics.total([usage for _, usage in charges])
