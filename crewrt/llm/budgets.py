"""What one run may spend on model calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from crewrt.errors import BudgetExceededError, ConfigurationError
from crewrt.pricing import cost_of
from crewrt.runtime.scope import Scope
from crewrt.usage import Charge, UsageMetrics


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

    def __init__(self, budget: Budget, charges: list[Charge], since: int = 0) -> None:
        if not isinstance(budget, Budget):
            raise ConfigurationError("budget= takes a Budget, as in Budget(max_tokens=10_000).")
        self.budget, self._charges = budget, charges
        self.in_flight = 0
        self._counted, self._tokens, self._requests = since, 0, 0
        self._cost = 0.0

    def admit(self, model: str, *, again: bool = False) -> None:
        """`again` is for a call that is already counted as in flight."""
        budget, fresh = self.budget, self._charges[self._counted :]
        self._counted += len(fresh)
        self._tokens += sum(usage.total_tokens for _, usage in fresh)
        self._requests += sum(usage.successful_requests for _, usage in fresh)
        if budget.max_cost is not None:
            self._cost += self.price(model, fresh)
        spent = (
            ("tokens", self._tokens, budget.max_tokens),
            ("requests", self._requests + self.in_flight - again, budget.max_requests),
            ("dollars", self._cost, budget.max_cost),
        )
        for unit, used, limit in spent:
            if limit is not None and used >= limit:
                raise BudgetExceededError(
                    f"The run has used {used:g} of its budget of {limit:g} {unit}. "
                    "Raise the budget; a checkpointed run can then be resumed."
                )

    def price(self, model: str, charges: Sequence[Charge] = ()) -> float:
        """What the charges cost. Raises if a budget in dollars could not follow a call to `model`."""
        if self.budget.max_cost is None:
            return 0.0
        if (cost := cost_of([*charges, (model, UsageMetrics())])) is None:
            raise BudgetExceededError(
                f"A budget in dollars can't be kept, as the price of {model!r} is unknown. "
                f"Give it: crewrt.set_price({model!r}, input=..., output=...)."
            )
        return cost


def accounts_of(scope: Scope) -> list[Account]:
    if scope.accounts is None:
        budgets = (scope.budget, getattr(scope, "options", {}).get("budget"))
        scope.accounts = [Account(budget, scope.charges) for budget in budgets if budget]
    return scope.accounts  # type: ignore[no-any-return]


def admit(call: Scope, model: str) -> list[Account]:
    """Check each budget above a call, and count the call as in flight."""
    accounts = [account for scope in call.lineage() for account in accounts_of(scope)]
    for account in accounts:
        account.admit(model)
    for account in accounts:
        account.in_flight += 1
    return accounts
