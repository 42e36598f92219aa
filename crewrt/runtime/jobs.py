"""Start a step as a run or as a guest, and wait for either."""

import asyncio
from functools import partial
from typing import Any

from crewrt.errors import RunCancelledError
from crewrt.runtime.guests import Guest
from crewrt.runtime.journal import Journal
from crewrt.runtime.run import Run, new_run_id
from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Pause, Step

Job = Run | Guest


def start(step: Step[Any], host: Scope | None, name: str) -> Job:
    """Perform a step inside `host`, or else as a run of its own that is not saved."""
    if host is not None:
        return Guest(host, step)

    async def opening() -> tuple[Journal, Step[Any]]:
        return Journal({}), step

    return Run(new_run_id(), name, opening)


async def wait_for(job: Job) -> None:
    """Wait until the job has ended. If the caller is cancelled, so is the job, and it has stopped when this raises."""
    task, cancelled = job.task, None
    while not task.done():
        ended = task.get_loop().create_future()
        task.add_done_callback(partial(_wake, ended))
        try:
            await ended
        except asyncio.CancelledError as error:
            cancelled = error
            job.cancel()
    if not task.cancelled():
        task.exception()  # marks it as seen
    if cancelled is not None:
        raise cancelled


def _wake(waiter: asyncio.Future[None], _: object) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def outcome(job: Job) -> Any:
    await wait_for(job)
    if job.task.cancelled():
        raise RunCancelledError(f"Run {job.run_id!r} was cancelled.")
    if isinstance(job, Guest):
        if isinstance(job.task.exception(), Pause):
            await job.let_siblings_finish()
        job.hand_back()
    return job.task.result()
