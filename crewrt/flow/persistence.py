"""Keep a flow's state under its id: each kickoff is a run named `<id>@<random>`, and those runs take turns."""

import asyncio
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

from crewrt import state as stores
from crewrt.errors import RunConflictError, RunNotFoundError
from crewrt.flow.decorators import mark
from crewrt.resources import lock_for
from crewrt.state.store import DocumentWrite, Store

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow
    from crewrt.runtime.run import Run

TURNS_KEPT = 3
"""How many of an id's latest runs are noted, in case the last is deleted."""
LONGEST_POLL = 0.1


@overload
def persist[F: Callable[..., Any]](persistence: F) -> F: ...
@overload
def persist[F: Callable[..., Any]](
    persistence: stores.CheckpointConfig | bool | None = None, verbose: bool = False
) -> Callable[[F], F]: ...
def persist(persistence: Any = None, verbose: bool = False) -> Any:
    """Save a flow's runs, in `.checkpoints` or the given store. On a method it applies to the whole flow too."""
    if isinstance(persistence, type) or inspect.isfunction(persistence):  # written without parentheses
        return persist()(persistence)

    def apply(target: Any) -> Any:
        if not isinstance(target, type):
            return mark(target, persistence=True if persistence is None else persistence)
        target.persistence = True if persistence is None else persistence  # type: ignore[attr-defined]
        target.verbose = target.verbose or verbose  # type: ignore[attr-defined]
        return target

    return apply


def JsonFlowPersistence(location: str | os.PathLike[str] | None = None) -> stores.CheckpointConfig:
    return stores.CheckpointConfig(location, provider=stores.JsonProvider())


def SQLiteFlowPersistence(db_path: str | os.PathLike[str] | None = None) -> stores.CheckpointConfig:
    return stores.CheckpointConfig(db_path)


def new_run_for(flow_id: Any, origin: str | None) -> str:
    return f"{flow_id}@{origin or os.urandom(8).hex()}"


def flow_id_of(run_id: str) -> str:
    return run_id.rpartition("@")[0]


async def take_turn(flow: "Flow[Any]", run: "Run") -> str | None:
    """Wait until no other run is at work on this run's id, in any process, and return the one that came last."""
    store, flow_id = flow._saved_in().store, flow_id_of(run.run_id)
    key = _turns_key(flow, flow_id)
    _refuse_to_wait_for_caller(run, flow_id)
    async with lock_for((id(store), key)):  # those of this process go in order, and only the first of them polls
        while True:
            version, turns = await store.read_document(key)
            if not turns:  # a first run that was given a run_id has that for its id, and has noted no turn
                await _until_ended(store, flow_id, flow.run_name)
            others = await _with_state(store, turns, flow.run_name, besides=run.run_id) if turns else []
            if await store.write_document(DocumentWrite(key, version, [run.run_id, *others][:TURNS_KEPT])):
                break
    try:
        return await latest_run(flow, flow_id, besides=run.run_id)
    except RunNotFoundError:
        return None


async def keep_turn(flow: "Flow[Any]", run_id: str) -> None:
    """Before a resume goes on. Once a later run has started from this one's state, its writes would reach nobody."""
    store, key = flow._saved_in().store, _turns_key(flow, flow_id_of(run_id) or run_id)
    while True:
        version, turns = await store.read_document(key)
        if not turns:
            return
        if turns[0] != run_id:
            turns = await _with_state(store, turns, flow.run_name, besides=None)
        if turns and turns[0] != run_id:
            raise RunConflictError(
                f"Run {run_id!r} can't be resumed: {turns[0]!r} has since gone on from its state, so what it wrote "
                "would be lost. Kick off again with that id; or, to finish it apart from the id, resume a fork of it."
            )
        if await store.write_document(
            DocumentWrite(key, version, turns or [run_id])
        ):  # one that is about to start now waits
            return


async def latest_run(flow: "Flow[Any]", flow_id: str, *, besides: str | None = None) -> str:
    store = flow._saved_in().store
    for run_id in (await store.read_document(_turns_key(flow, flow_id)))[1] or ():
        if run_id != besides and await _has_state(store, run_id):
            return str(run_id)
    for run in await store.list_runs(flow_id):
        is_ours = flow_id in (run.run_id, flow_id_of(run.run_id)) and run.name == flow.run_name
        if is_ours and run.run_id != besides and await _has_state(store, run.run_id):
            return run.run_id
    raise RunNotFoundError(f"The store has no run of {flow.run_name} with the id {flow_id!r}. Try `crewrt runs list`.")


async def run_meant_by(flow: "Flow[Any]", name: str) -> str:
    """The run of that name, or else the latest on that id."""
    with suppress(RunNotFoundError):
        if all(run.run_id != name for run in await flow._saved_in().store.list_runs(name)):
            return await latest_run(flow, name)
    return name


async def other_paused_runs(flow: "Flow[Any]", flow_id: str) -> list[str]:
    runs = await flow._saved_in().store.list_runs(flow_id)
    paused = [run.run_id for run in runs if (run.name, run.status) == (flow.run_name, "paused")]
    return [run_id for run_id in paused if run_id != flow._run_id and flow_id in (run_id, flow_id_of(run_id))]


def _turns_key(flow: "Flow[Any]", flow_id: str) -> str:
    return f"flow\t{flow.run_name}\t{flow_id}"  # sessions are documents too, and their ids hold no tab


def _refuse_to_wait_for_caller(run: "Run", flow_id: str) -> None:
    if any(name == run.name and flow_id in (run_id, flow_id_of(run_id)) for name, run_id in run.callers):
        raise RunConflictError(
            f"{run.name} was kicked off with the id {flow_id!r} from inside a run on that id, so each would wait for "
            "the other. Give it another id, or kick it off after this run."
        )


async def _with_state(store: Store, turns: list[str], name: str, *, besides: str | None) -> list[str]:
    """Once the last turn has ended. It does not count if it got no state, as when its inputs were refused."""
    last, *earlier = turns
    if last == besides:
        return earlier
    await _until_ended(store, last, name)
    return turns if await _has_state(store, last) else earlier


async def _until_ended(store: Store, run_id: str, name: str) -> None:
    delay = 0.002
    while True:
        runs = [run for run in await store.list_runs(run_id) if (run.run_id, run.name) == (run_id, name)]
        if not runs or runs[0].status not in ("running", "interrupted"):
            return
        if runs[0].status == "interrupted":
            # Its process may only have lost the database for a moment, and must not go on beside the next turn.
            with suppress(RunConflictError, RunNotFoundError):
                claim, status = await store.claim(run_id)
                return await claim.append([], status)
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_POLL)


async def _has_state(store: Store, run_id: str) -> bool:
    with suppress(RunNotFoundError):
        return any(record["path"] == "flow/begin" for record in (await store.read(run_id))[2])
    return False
