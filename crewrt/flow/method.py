"""One run of one flow method, as a step. Its output, route and changes to the state commit as one record."""

import asyncio
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.flow.changes import Change, pack_changes, unpack_changes, value_at
from crewrt.flow.decorators import label_of
from crewrt.flow.inner_writes import InnerWrites
from crewrt.flow.scheduler import Firing
from crewrt.runtime.codec import pack, parts_of, unpack
from crewrt.runtime.copies import clone
from crewrt.runtime.journal import Record
from crewrt.runtime.scope import Scope
from crewrt.runtime.step import Step
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.flow.kickoff import FlowRun


@dataclass(slots=True)
class Completion:
    method: str
    output: Any
    label: str | None = None
    asks: bool = False
    inputs: list[dict[str, Any]] = field(default_factory=list)
    """What people told it through `ask()`."""
    changes: list[Change] = field(default_factory=list)
    state_field: str | None = None
    """The field of the state that it returned, if the output is that very object."""
    order: int = 0
    """Its place among the run's completions, which a resume must keep."""

    def to_record(self) -> dict[str, Any]:
        record = {
            "order": self.order,
            "method": self.method,
            "output": pack(clone(self.output), f"The result of {self.method}"),
        }
        optional = {
            "label": self.label,
            "asks": self.asks,
            "state_field": self.state_field,
            "inputs": pack(self.inputs, "An input"),
            "changes": pack_changes(self.changes),
        }
        return record | {name: value for name, value in optional.items() if value or value == ""}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Completion:
        changes = unpack_changes(record.get("changes", ()))
        unpacked = {"output": unpack(record["output"]), "inputs": unpack(record.get("inputs", [])), "changes": changes}
        return cls(**{**record, **unpacked})


class MethodRun(Step[Completion]):
    kind = "method"
    completed_type = "method_execution_finished"
    replayable = True

    view: Any = None
    """The state as this method sees it, once it has asked for it."""
    inner_writes: InnerWrites | None = None
    fired: list[Firing]
    _stored: Any = None
    _task: Any = None
    """That of an async method."""

    def __init__(self, kickoff: "FlowRun", firing: Firing) -> None:
        self.kickoff, self.firing, self.label = kickoff, firing, firing.method.name
        self.inputs: list[dict[str, Any]] = []

    @property
    def source(self) -> object:
        return self.kickoff.flow

    def fingerprint(self) -> str:
        return self.kickoff.inputs_fingerprint

    async def execute(self) -> Completion:
        firing, flow = self.firing, self.kickoff.flow
        method = firing.method
        if self.run.journal.claim is not None:
            self.record("start")
        if firing.asks:
            from crewrt.flow.people import collect_feedback

            assert method.feedback is not None
            result = await collect_feedback(self, flow, method.feedback, firing.argument)
            label = result.outcome or (label_of(result.output) if method.is_router else None)
            return Completion(method.name, result, label, asks=True)
        arguments = (flow, self._argument()) if method.parameter else (flow,)
        self._task = self.own_task if method.is_async else None
        try:
            output = await (method.function(*arguments) if method.is_async else call_user(method.function, *arguments))
        except AttributeError as error:
            if error.obj is flow and self.run.journal.is_resumed:
                error.add_note(
                    f"A resume brings back the state alone. If a method set {error.name}, keep it in self.state."
                )
            raise
        self._task = None
        return Completion(method.name, output, label_of(output) if method.is_router else None, inputs=self.inputs)

    def _argument(self) -> Any:
        if self.firing.field is None:
            return clone(self.firing.argument)
        return value_at(self.state(), (self.firing.field,))

    def state(self) -> Any:
        with self.kickoff.state.lock:  # its own threads may ask at once
            if self.view is None:
                self.view = self.kickoff.state.view_of(self.firing.base)
        return self.view

    def state_for(self, scope: Scope) -> Any:
        """The view, for the method's own code or for a step inside it."""
        is_alone = scope is self and self.guests is None and self.inner_writes is None
        if is_alone and (self._task is None or self._task is asyncio.current_task(self.run.loop)):
            return self.state() if self.view is None else self.view
        ledger = self.ledger()
        ledger.hand_to(scope)
        ledger.note_caller(scope)
        return self.view

    def receive_guest(self) -> None:
        if self._task is not None and self.view is not None:
            self.ledger().follow(self._task, self)

    def take_over(self) -> None:
        if self.inner_writes is not None and self.is_open:
            self.inner_writes.hand_to(self)

    def ledger(self) -> InnerWrites:
        if self.inner_writes is None:
            self.state()
            with self.kickoff.state.lock:
                self.inner_writes = self.inner_writes or InnerWrites(self)
        return self.inner_writes

    def settle(self, result: Completion) -> None:
        if self.view is not None:
            result.changes = self.kickoff.state.resolve(
                self.firing.base, self.view, self.label, alone=self.kickoff.runs_one
            )
            if (output := clone(result.output)) is not result.output:  # so that a resume sees what a live run does
                fields = (parts_of(self.view) or {}).items()
                result.state_field = next(
                    (name for name, part in fields if part is result.output and type(name) is str), None
                )
                result.output = output
        self.kickoff.state.check_strays()
        result.order = self.kickoff.next_order
        if self.run.journal.claim is not None:  # before the merge, so that a value that can't be stored changes nothing
            self._stored = result.to_record()
        self.fired = self.kickoff.complete(self.firing, result, self.view)

    def _replay(self, record: Record) -> Completion:
        result = super()._replay(record)
        self.fired = self.kickoff.complete(self.firing, result, None)
        return result

    def encode(self, result: Completion) -> Any:
        return self._stored

    def decode(self, value: Any) -> Completion:
        return Completion.from_record(value)

    def emit_started(self) -> None:
        if self.firing.asks:
            super().emit_started()
        else:
            self._emit(events.MethodExecutionStartedEvent, params=self.firing.argument, state=self.firing.base.value)

    def emit_completed(self, result: Completion) -> None:
        if self.firing.asks:
            super().emit_completed(result)
        else:
            self._emit(
                events.MethodExecutionFinishedEvent, result=result.output, state=self.kickoff.state.version.value
            )

    def emit_failed(self, error: str) -> None:
        self._emit(events.MethodExecutionFailedEvent, error=error)

    def emit_paused(self) -> None:
        self._emit(events.MethodExecutionPausedEvent)

    def _emit(self, cls: type[events.BaseEvent], **fields: Any) -> None:
        self.emit(cls, flow_name=self.kickoff.label, method_name=self.label, **fields)
