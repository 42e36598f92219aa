"""`crewrt worker`."""

import sys
from contextlib import suppress
from typing import Any

import click

from crewrt import console
from crewrt.cli import common


@click.command()
@common.target
@common.store("A postgresql:// address.")
@click.option("--temporal", metavar="HOST:PORT", help="By default TEMPORAL_ADDRESS, or localhost:7233.")
@click.option("--task-queue", default="crewrt", show_default=True, help="Give each app its own.")
@common.model
@click.option("--max-runs", type=click.IntRange(1), default=500, show_default=True, help="Runs at once.")
@click.option("--drain-seconds", type=click.FloatRange(0), default=8, help="How long SIGTERM waits.  [default: 8]")
def worker(
    target: str, store: str | None, temporal: str | None, task_queue: str, model: str | None, **limits: Any
) -> None:
    """Work on the runs that are submitted to a fleet.

    TARGET is as for `crewrt serve`. The module may define context_for(owner).
    """
    from crewrt.cli.process import prepare_for_long_life, run_until_stopped
    from crewrt.cli.targets import load_app
    from crewrt.distributed import Fleet

    targets, functions = load_app(target, model=model)
    fleet = Fleet(store, temporal, task_queue=task_queue)

    from crewrt.distributed import run_worker  # after Fleet, which explains a missing extra without a traceback

    def announce() -> None:
        console.write(f"Working on {', '.join(targets)} from the queue {task_queue}\n", sys.stdout)

    prepare_for_long_life()
    with suppress(KeyboardInterrupt):
        run_until_stopped(
            run_worker(fleet, targets, context_for=functions.get("context_for"), on_ready=announce, **limits)
        )
