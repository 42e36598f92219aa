"""Decide whether to call a model again, and how long to wait first."""

import random

from crewrt.errors import CrewrtError, LLMError

LONGEST_WAIT = 120.0
"""A server that asks for a longer wait than this, in seconds, is not retried."""


def delay_after(error: Exception, failures: int, *, tries: int, rounds: int) -> float | None:
    """None if the model is not to be tried again. Each round has `tries` attempts, with waits that start anew."""
    if not isinstance(error, CrewrtError):  # from a user's own model, so we can't tell whether it will pass
        return 0.0 if failures + 1 < rounds else None
    if not (isinstance(error, LLMError) and error.retryable) or failures + 1 >= tries * rounds:
        return None
    delay = retry_delay(failures % tries, error.retry_after)
    return delay if delay <= LONGEST_WAIT else None


def retry_delay(attempt: int, retry_after: float | None) -> float:
    """Seconds to wait, never less than the server asked for. The jitter keeps concurrent runs apart."""
    if retry_after:
        return retry_after + random.uniform(0, min(retry_after / 4, 1))
    return min(8.0, 0.5 * 2.0**attempt) * random.uniform(0.75, 1)


def is_the_models_fault(error: Exception) -> bool:
    """Another model may do better. Even a 400 is often about one model's own limits."""
    return isinstance(error, LLMError) or not isinstance(error, CrewrtError)
