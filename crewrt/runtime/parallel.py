"""Perform steps side by side."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Pause, Step


async def perform_together[T](parent: Scope, children: Mapping[str, Step[T]]) -> list[T]:
    """Run keyed steps at once. A pause lets the others finish; an error cancels them and surfaces alone."""
    if len(children) == 1:
        [(key, step)] = children.items()
        return [await step.perform(parent, key)]
    paused = False

    async def perform(key: str, step: Step[T]) -> Any:
        nonlocal paused
        try:
            return await step.perform(parent, key)
        except Pause:
            paused = True

    async with task_group() as group:
        tasks = [group.create_task(perform(key, step)) for key, step in children.items()]
    if paused:
        raise Pause
    return [task.result() for task in tasks]


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """One whose first error surfaces alone."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as errors:
        first_error = errors.exceptions[0]
    else:
        return
    raise first_error
