"""A step for a small piece of work whose result must be the same on resume: a date, a condition, a callback."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Step
from crewrt.runtime.values import as_stored, describe_value, fingerprint_of


class Recorded(Step[Any]):
    kind = "step"
    replayable = True

    def __init__(self, label: str, work: Callable[[], Awaitable[Any]], about: Any = None) -> None:
        """`about` is its input. Unlike a tool, it simply runs again if a crash cuts it off."""
        self.label, self._work, self._about = label, work, about

    def fingerprint(self) -> str:
        return fingerprint_of(describe_value(self._about))

    async def execute(self) -> Any:
        result = await self._work()
        return result if self.run.journal.claim is None else as_stored(result, f"The result of {self.label}")


async def recorded(parent: Scope, key: str, work: Callable[[], Awaitable[Any]], about: Any = None) -> Any:
    return await Recorded(key.partition(":")[0], work, about).perform(parent, key)


def distinct(callbacks: Sequence[Any]) -> list[Any]:
    return [each for index, each in enumerate(callbacks) if each and each not in callbacks[:index]]
