"""What usage costs in dollars. The price list is imported only when a cost is asked for."""

from collections.abc import Iterable
from functools import lru_cache

from crewrt.usage import Charge, UsageMetrics

_PROVIDER_IDS = {"gemini": "google", "xai": "x-ai", "claude": "anthropic", "azure_openai": "azure"}

_own_prices: dict[str, tuple[float, float, float, float]] = {}


def set_price(
    model: str, *, input: float, output: float, cached_input: float | None = None, cache_write: float | None = None
) -> None:
    """Give a model's prices in dollars a million tokens, under the name that its `LLM` has. They win over the list."""
    read, write = (input if price is None else price for price in (cached_input, cache_write))
    _own_prices[model] = input, output, read, write


def cost_of(charges: Iterable[Charge]) -> float | None:
    """None if the price of any of the models is unknown."""
    total = 0.0
    for model, usage in charges:  # one by one, since some prices depend on the length of the request
        if (cost := _cost(model, usage)) is None:
            return None
        total += cost
    return total


def _cost(model: str, usage: UsageMetrics) -> float | None:
    read = min(usage.cached_prompt_tokens, usage.prompt_tokens)
    written = min(usage.cache_creation_tokens, usage.prompt_tokens - read)
    if prices := _own_prices.get(model):
        counts = usage.prompt_tokens - read - written, usage.completion_tokens, read, written
        return sum(count * price for count, price in zip(counts, prices, strict=True)) / 1e6
    for_an_hour = min(usage.cache_creation_1h_tokens, written)
    return _listed_cost(model, usage.prompt_tokens, usage.completion_tokens, read, written, for_an_hour)


@lru_cache(maxsize=4096)
def _listed_cost(model: str, prompt: int, completion: int, read: int, written: int, for_an_hour: int) -> float | None:
    from genai_prices import Usage, calc_price

    prefix, slash, name = model.partition("/")
    if prefix == "local" and slash:
        return 0.0
    usage = Usage(
        input_tokens=prompt,
        output_tokens=completion,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=for_an_hour,
    )
    if prefix in ("gemini", "google"):
        name = name.removeprefix("models/")
    provider = _PROVIDER_IDS.get(prefix, prefix) if slash else None
    try:
        return float(calc_price(usage, name or prefix, provider_id=provider).total_price)
    except LookupError:
        return None
