"""Limits on model calls: a rate that concurrent runs share, and a budget for each run."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from threading import Lock

from crewrt.errors import BudgetExceededError, ConfigurationError
from crewrt.pricing import cost_of
from crewrt.usage import Charge, UsageMetrics


@dataclass(slots=True, eq=False)
class Slot:
    at: float
    weight: int


class RateLimiter:
    """At most `limit` units in any `seconds`, first come first served, across threads and loops."""

    def __init__(self, limit: int, seconds: float = 60.0) -> None:
        if limit < 1 or seconds <= 0:
            raise ConfigurationError("A rate limit and its period must be above zero.")
        self.limit, self.seconds = limit, seconds
        self._slots: deque[Slot] = deque()
        """Those in the period that ends with the latest one, which may lie in the future."""
        self._used = 0
        self._lock = Lock()

    async def acquire(self, weight: int = 1) -> Slot:
        slot = self._reserve(min(weight, self.limit))
        try:
            while (wait := slot.at - time.monotonic()) > 0:  # noqa: ASYNC110 - timers may fire early
                await asyncio.sleep(wait)
        except asyncio.CancelledError:
            self.correct(slot, None)
            raise
        return slot

    def _reserve(self, weight: int) -> Slot:
        with self._lock:
            slots, now = self._slots, time.monotonic()
            while slots and slots[0].at + self.seconds <= now:
                self._used -= slots.popleft().weight
            at = max(now, slots[-1].at) if slots else now
            if self._used + weight > self.limit:
                room = self.limit - weight
                for slot in reversed(slots):  # the newest one that must have expired to make room
                    room -= slot.weight
                    if room < 0:
                        at = max(at, slot.at + self.seconds)
                        break
            slots.append(Slot(at, weight))
            self._used += weight
            return slots[-1]

    def correct(self, slot: Slot, weight: int | None) -> None:
        """Set what a slot really used, or give it back."""
        with self._lock:
            if not self._slots or slot.at < self._slots[0].at:
                return  # it has expired
            self._used += (weight or 0) - slot.weight
            slot.weight = weight or 0
            if weight is None:
                self._slots.remove(slot)

    def __deepcopy__(self, memo: object) -> "RateLimiter":
        return self


@dataclass(frozen=True, slots=True)
class Budget:
    """What one run may use. No request starts once a limit is reached, so tokens and dollars can pass it by those
    in flight."""

    max_tokens: int | None = None
    max_requests: int | None = None
    max_cost: float | None = None
    """In dollars."""

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.max_tokens, self.max_requests, self.max_cost) if limit is not None]
        if not limits or min(limits) <= 0:
            raise ConfigurationError("A Budget needs max_tokens, max_requests or max_cost, above zero.")
        if self.max_cost is not None:
            cost_of([("gpt-4o", UsageMetrics())])  # loads the price list now, not on a busy event loop


class Account:
    """One run's spending against a budget."""

    def __init__(self, budget: Budget, charges: list[Charge]) -> None:
        if not isinstance(budget, Budget):
            raise ConfigurationError("budget= takes a Budget, as in Budget(max_tokens=10_000).")
        self.budget, self._charges = budget, charges
        self.in_flight = 0
        self._counted = self._tokens = self._requests = 0
        self._cost = 0.0

    def admit(self, model: str) -> None:
        budget, fresh = self.budget, self._charges[self._counted :]
        self._counted += len(fresh)
        self._tokens += sum(usage.total_tokens for _, usage in fresh)
        self._requests += sum(usage.successful_requests for _, usage in fresh)
        if budget.max_cost is not None:
            if (cost := cost_of([*fresh, (model, UsageMetrics())])) is None:
                raise BudgetExceededError(
                    f"A budget in dollars can't be kept, as the price of {model!r} is unknown. "
                    f"Give it: crewrt.set_price({model!r}, input=..., output=...)."
                )
            self._cost += cost
        spent = (
            ("tokens", self._tokens, budget.max_tokens),
            ("requests", self._requests + self.in_flight, budget.max_requests),
            ("dollars", self._cost, budget.max_cost),
        )
        for unit, used, limit in spent:
            if limit is not None and used >= limit:
                raise BudgetExceededError(
                    f"The run has used {used:g} of its budget of {limit:g} {unit}. "
                    "Raise the budget; a checkpointed run can then be resumed."
                )
