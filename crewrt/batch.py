"""Run one definition over many inputs."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crewrt.errors import BatchError, ConfigurationError, RunExistsError
from crewrt.pricing import cost_of
from crewrt.runtime.step import Pause, describe
from crewrt.usage import UsageMetrics, total_usage


class BatchOutput[T](list[T]):
    """The outputs in the order of their inputs. Usage and cost are those of the runs that finished."""

    @property
    def token_usage(self) -> UsageMetrics:
        return total_usage(charge for output in self for charge in getattr(output, "charges", ()))

    usage_metrics = token_usage

    @property
    def cost(self) -> float | None:
        return cost_of(charge for output in self for charge in getattr(output, "charges", ()))


async def run_batch[T](
    run_one: Callable[[int], Awaitable[T]], count: int, *, max_concurrency: int, return_exceptions: bool
) -> BatchOutput[T]:
    if max_concurrency < 1:
        raise ConfigurationError("max_concurrency must be at least 1.")
    results: BatchOutput[Any] = BatchOutput([None] * count)
    waiting, errors = iter(range(count)), {}

    async def work() -> None:
        for index in waiting:
            try:
                results[index] = await run_one(index)
            except (Exception, Pause) as error:  # inside another run, that run takes care of a pause
                results[index] = errors[index] = error
            advance(1)

    with _progress_bar(count) as advance:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(max_concurrency, count)):
                group.create_task(work())
    if any(isinstance(error, Pause) for error in errors.values()):
        raise Pause
    if errors and not return_exceptions:
        first = min(errors)
        saved = "To continue a saved batch, give the same inputs and resume=True. "
        raise BatchError(
            f"{len(errors)} of {count} inputs failed, the first being number {first}: {describe(errors[first])} "
            + (saved if isinstance(errors[first], RunExistsError) else "")
            + "This error's `results` holds each output or exception, in order.",
            results=results,
        ) from errors[first]
    return results


@contextmanager
def _progress_bar(count: int) -> Iterator[Callable[[int], object]]:
    if not (count > 1 and sys.stderr and sys.stderr.isatty()):
        yield lambda steps: None
        return
    import click

    bar: Any
    with click.progressbar(length=count, label="Runs", show_pos=True, file=sys.stderr) as bar:
        yield bar.update
