"""`crewrt runs`: look at saved runs, answer them and clear them out."""

import json
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import crewrt
from crewrt import console
from crewrt.cli import common
from crewrt.cli.printing import describe_request, print_listing, print_table

if TYPE_CHECKING:
    from crewrt.state import CheckpointConfig, StepInfo

_STATUSES = click.Choice(["running", "paused", "completed", "failed", "cancelled", "interrupted"])


@click.group()
def runs() -> None:
    """Look at saved runs, answer them and clear them out."""


def on_store(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Give an async command the `--store` option, and that store as its first argument."""

    @common.store("A SQLite file, a folder, or a postgresql:// address.", default=".checkpoints", show_default=True)
    @wraps(command)
    def run(store: str, **options: Any) -> None:
        import asyncio

        if "://" not in store and not Path(store).exists():
            raise click.UsageError(f"{store!r} does not exist. Go to where the run was started, or give its --store.")
        is_json = Path(store).is_dir() and not Path(store, "runs.db").exists()
        provider = {"provider": crewrt.JsonProvider()} if is_json else {}
        asyncio.run(command(crewrt.CheckpointConfig(store, **provider), **options))

    return run


@runs.command("list")
@click.option("--status", type=_STATUSES)
@common.as_json
@on_store
async def list_runs(store: "CheckpointConfig", status: Any, as_json: bool) -> None:
    """List runs, the newest first."""
    found = await store.list_runs(status=status)
    rows = [
        (run.run_id, run.status, run.kind, run.name, f"{run.created_at.astimezone():%Y-%m-%d %H:%M:%S}", run.parent_id)
        for run in found
    ]
    print_listing(found, as_json, ("RUN", "STATUS", "KIND", "NAME", "STARTED", "FORK OF"), rows)


@runs.command()
@click.argument("run_id")
@click.option("--json", "as_json", is_flag=True, help="Print the whole run, as RuntimeState.from_json reads it.")
@on_store
async def show(store: "CheckpointConfig", run_id: str, as_json: bool) -> None:
    """Print a run's steps with their times and tokens, and what it waits for."""
    state = await crewrt.RuntimeState.load(store, run_id)
    if as_json:
        click.echo(json.dumps(json.loads(state.to_json()), indent=1))
        return
    origin = f", forked from {state.parent_id}" if state.parent_id else ""
    console.write(f"Run {run_id}: {state.status}, {state.token_usage.total_tokens} tokens{origin}\n\n")
    order = {path: index for index, path in enumerate(state.steps)}

    def place(step: "StepInfo") -> list[int]:
        keys = step.path.split("/")
        return [order.get("/".join(keys[: depth + 1]), 0) for depth in range(len(keys))]

    rows = [_step_row(step) for step in sorted(state.steps.values(), key=place)]
    print_table(("STEP", "NAME", "STATE", "TIME", "TOKENS"), rows)
    for request in state.requests:
        console.write(f"\n{describe_request(request)}\n")


def _step_row(step: "StepInfo") -> tuple[str, ...]:
    return (
        "  " * step.path.count("/") + step.path.rpartition("/")[2],
        console.shorten(step.label, 40),
        "error" if step.kind == "tool" and (step.value or {}).get("is_error") else step.state,
        "" if step.seconds is None else f"{step.seconds:.2f}s",
        f"{'~' * step.usage.estimated}{step.usage.total_tokens}" if step.usage.total_tokens else "",
    )


@runs.command()
@click.argument("run_id")
@click.argument("request_id", required=False)
@click.option("--approve", is_flag=True, help="Approve a tool call, or accept an output.")
@click.option("--arguments", metavar="JSON", help="Approve a tool call with these arguments instead.")
@click.option("--deny", metavar="[REASON]", is_flag=False, flag_value="", help="Deny a tool call.")
@click.option("--text", help="Give feedback, or answer a question.")
@click.option("--rerun", is_flag=True, help="Run a call of unknown outcome again.")
@click.option("--result", help="Give the result of a call of unknown outcome.")
@on_store
async def answer(store: "CheckpointConfig", run_id: str, request_id: str | None, **given: Any) -> None:
    """Record an answer, which the run's next resume acts on. REQUEST_ID may be left out if only one is open."""
    if given["arguments"] is not None:
        given["approve"] = False
    chosen = [(name, value) for name, value in given.items() if value not in (None, False)]
    if len(chosen) != 1:
        raise click.UsageError("Give one of --approve, --arguments, --deny, --text, --rerun and --result.")
    if request_id is None:
        waiting = [request.id for request in await store.requests(run_id)]
        if len(waiting) != 1:
            raise click.UsageError(f"Run {run_id!r} has {len(waiting)} open requests: {waiting}. Name one.")
        request_id = waiting[0]
    await store.answer(run_id, {request_id: _as_answer(*chosen[0])})
    left = len(await store.requests(run_id))
    ways = f"`crewrt run TARGET --resume {run_id}`, or resume({run_id!r}) in Python"
    console.write(f"Answered {request_id}; {left} still open. Continue the run with {ways}.\n")


def _as_answer(option: str, value: Any) -> Any:
    match option:
        case "arguments":
            try:
                return crewrt.Approve(dict(json.loads(value)))
            except ValueError, TypeError:
                raise click.UsageError("--arguments takes a JSON object, as in '{\"cents\": 500}'.") from None
        case "deny":
            return crewrt.Deny(value)
        case "rerun":
            return crewrt.Rerun()
        case "result":
            return crewrt.Result(value)
    return value


@runs.command()
@click.argument("run_id")
@on_store
async def delete(store: "CheckpointConfig", run_id: str) -> None:
    """Delete a run."""
    await store.delete(run_id)
    console.write(f"Deleted {run_id}.\n")


@runs.command()
@click.option("--days", type=click.FloatRange(min=0), required=True, help="Only runs unchanged for this many days.")
@click.option("--keep", type=click.IntRange(min=0), default=0, help="Keep this many of the newest whatever their age.")
@click.option("--status", "statuses", type=_STATUSES, multiple=True, default=["completed"], show_default=True)
@on_store
async def prune(store: "CheckpointConfig", days: float, keep: int, statuses: Any) -> None:
    """Delete old runs."""
    deleted = await store.prune(older_than=timedelta(days=days), keep=keep, statuses=statuses)
    console.write(f"Deleted {len(deleted)} runs.\n")
