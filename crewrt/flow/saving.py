"""How a flow's run begins, and how its state is read back from a store."""

from typing import TYPE_CHECKING, Any

from crewrt.errors import ResumeMismatchError
from crewrt.flow.changes import applied
from crewrt.flow.first_state import validated
from crewrt.flow.history import History
from crewrt.flow.method import Completion
from crewrt.flow.persistence import flow_id_of, latest_run, take_turn
from crewrt.runtime.codec import build, pack, parts_of, unpack
from crewrt.runtime.copies import clone
from crewrt.runtime.journal import Journal, Record
from crewrt.runtime.step import Step

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow
    from crewrt.flow.kickoff import FlowRun


class Beginning(Step[Any]):
    """Its result is the first state. It is recorded, since defaults may hold the time or a random number."""

    kind = "step"
    label = "state"
    replayable = True

    def __init__(self, kickoff: "FlowRun") -> None:
        self._kickoff, self._flow = kickoff, kickoff.flow

    def fingerprint(self) -> str:
        return self._kickoff.inputs_fingerprint

    def observed(self) -> bool:
        return False

    async def execute(self) -> Any:
        flow, inputs = self._flow, self._kickoff.inputs
        own = self._own_state()
        values = dict(parts_of(own) or {})
        origin = await self._take_turn()
        if source := self._kickoff.request.get("restore_from_state_id"):
            origin = await latest_run(flow, source, besides=self.run.run_id)
        saved = {} if origin is None else parts_of((await load(flow, origin))[0]) or {}
        values.update(saved)
        if self._kickoff.previous_run is not None and own is flow._shared.outside_view():  # its last run left it
            saved = dict(values)
        if "id" not in inputs and flow._owns_id and (self._kickoff.previous_run is None or source):
            is_named = "/" not in self._kickoff.path and not self.run.run_id.startswith(flow.flow_id)
            values["id"] = flow._as_id(self.run.run_id if is_named else flow.flow_id)
        return validated(flow, values, saved, clone(inputs))

    def _own_state(self) -> Any:
        """A persisted instance that is used again for another id must not hand it the last one's state."""
        flow, kickoff = self._flow, self._kickoff
        named = flow._persisted_id(kickoff.inputs)
        if kickoff.previous_run is None and flow.persistence:
            flow._unused_state = clone(flow._shared.outside_view())
        if kickoff.previous_run is None or named in (None, flow._persisted_id({"id": flow.flow_id})):
            return flow._shared.outside_view()
        return clone(flow._unused_state)

    async def _take_turn(self) -> str | None:
        """The run whose state a persisted flow goes on from."""
        flow, kickoff = self._flow, self._kickoff
        given = flow._persisted_id(kickoff.inputs)
        if not kickoff.is_persisted or flow_id_of(self.run.run_id) != (given or flow.flow_id):
            return None
        latest = await take_turn(flow, self.run)
        is_behind = kickoff.previous_run not in (None, latest)  # another instance has run since this one did
        return latest if given is not None or is_behind else None

    async def perform(self, parent: Any, key: str) -> Any:
        return clone(await super().perform(parent, key))  # the journal may hold the original

    def encode(self, result: Any) -> Any:
        flow = self._flow
        state = pack(dict(parts_of(result) or {}), "state")
        return {"state": state, "methods": flow._graph.outline, "state_version": flow.state_version}

    def decode(self, value: Any) -> Any:
        _check_outline(self._flow, value, self.run.run_id)
        return _first_state(self._flow, value)


def _first_state(flow: "Flow[Any]", saved: dict[str, Any]) -> Any:
    if saved["state_version"] != flow.state_version:
        raise ResumeMismatchError(
            f"The run was saved with state_version {saved['state_version']}, and {flow.run_name} now has "
            f"{flow.state_version}. Finish it with the old code, or start a new run."
        )
    values = unpack(saved["state"])
    return values if flow._state_model is None else build(flow._state_model, values)


def _check_outline(flow: "Flow[Any]", saved: dict[str, Any], run_id: str) -> None:
    """New methods are fine. One that is gone, or that fires on something else, would change what the journal means."""
    now, model = flow._graph.outline, flow._state_model
    changes = [
        f"the method {name} {'has another trigger or role' if name in now else 'is gone'}"
        for name, outline in saved["methods"].items()
        if now.get(name) != outline
    ]
    if model is not None and model.model_config.get("extra") != "allow":
        changes += [f"the state field {name} is gone" for name in saved["state"] if name not in model.model_fields]
    if changes:
        raise ResumeMismatchError(
            f"Run {run_id!r} can't be resumed, as {flow.run_name} has changed: {'; '.join(changes)}. "
            "Finish it with the old code, or start a new run."
        )


def completions_in(journal: Journal, flow_path: str) -> list[tuple[str, Record]]:
    """The keys and records of a flow's finished methods, in the order that they finished."""
    finished = [
        (path.rpartition("/")[2], record)
        for path, record in journal.latest.items()
        if record["kind"] == "method" and record["op"] == "done" and path.rpartition("/")[0] == flow_path
    ]
    return sorted(finished, key=lambda entry: _order(entry[1]["value"]))


def _order(value: Any) -> int:
    return value.order if isinstance(value, Completion) else int(value["order"])


async def load(flow: "Flow[Any]", run_id: str) -> tuple[Any, History, Journal]:
    """A saved run's latest state and its history, without running anything."""
    journal, history = await flow._saved_in().journal_of(run_id), History()
    changes = []
    for key, record in completions_in(journal, "flow"):
        completion = Completion.from_record(record["value"])
        history.add(completion, key)
        changes += completion.changes
    return applied(_first_state(flow, journal.latest["flow/begin"]["value"]), changes), history, journal
