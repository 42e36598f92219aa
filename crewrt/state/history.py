"""`RuntimeState`: a saved run as a value that can be read, carried elsewhere and forked."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from pydantic_core import from_json, to_json

from crewrt.definition import did_you_mean
from crewrt.errors import CheckpointError, ConfigurationError, RunNotFoundError
from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.codec import pack, unpack
from crewrt.runtime.journal import Header, Journal, Record, Status, is_within
from crewrt.runtime.run import new_run_id
from crewrt.runtime.values import as_stored
from crewrt.state.config import CheckpointConfig
from crewrt.state.graph import EventRecord
from crewrt.state.store import FORMAT_VERSION, check_format
from crewrt.usage import UsageMetrics


@dataclass(slots=True)
class StepInfo:
    path: str
    kind: str
    label: str
    started_at: float
    state: str = "unfinished"
    """`done`, `waiting` for a person, `paused` or `unfinished`."""
    ended_at: float | None = None
    value: Any = None
    """The recorded result, or for a waiting question its request."""
    output: Any = None
    """The answer of an agent or of the whole run, as a client may see it."""
    usage: UsageMetrics = field(default_factory=UsageMetrics)
    """Its own and that of the steps below it."""

    @property
    def seconds(self) -> float | None:
        return None if self.ended_at is None else self.ended_at - self.started_at


@dataclass(frozen=True)
class RuntimeState:
    header: Header = field(repr=False)
    records: list[Record] = field(repr=False)
    status: Status

    @classmethod
    async def load(cls, checkpoint: CheckpointConfig | bool, run_id: str) -> Self:
        info, header, records = await _config(checkpoint).store.read(run_id)
        return cls(header, records, info.status)

    async def restore(self, checkpoint: CheckpointConfig | bool) -> None:
        """Put the run in a store, from which `resume(state.run_id)` continues it. Raises `RunExistsError`."""
        claim = await _config(checkpoint).store.create(self.header, [to_json(record) for record in self.records])
        await claim.append([], "interrupted" if self.status == "running" else self.status)

    def to_json(self) -> str:
        document = {"format": FORMAT_VERSION, "status": self.status, "header": self.header, "records": self.records}
        return to_json(document, indent=1).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            document = from_json((text.encode() if isinstance(text, str) else text).decode("utf-8-sig"))
            check_format(document["format"], "This saved run")
            return cls(document["header"], document["records"], document["status"])
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"This is not what RuntimeState.to_json() writes: {error!r}.") from None

    @property
    def run_id(self) -> str:
        return self.header["run_id"]  # type: ignore[no-any-return]

    @property
    def parent_id(self) -> str | None:
        return self.header.get("parent_id")

    @property
    def lineage(self) -> list[str]:
        """The ids of the runs that it descends from, oldest first, and then its own."""
        return [*self.header.get("ancestors", ()), self.run_id]

    @property
    def inputs(self) -> dict[str, Any]:
        stored = self.header["request"].get("inputs", {})
        return dict(unpack(stored) if self.header["kind"] == "flow" else stored)

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self.header["request"].get("metadata", {}))

    @property
    def output(self) -> Any:
        """The answer of a completed run, as JSON data."""
        return next((step.output for path, step in self.steps.items() if "/" not in path), None)

    @property
    def requests(self) -> list[HumanRequest]:
        return [HumanRequest(**step.value) for step in self.steps.values() if step.state == "waiting"]

    @property
    def token_usage(self) -> UsageMetrics:
        return UsageMetrics.total([step.usage for path, step in self.steps.items() if "/" not in path])

    @cached_property
    def steps(self) -> dict[str, StepInfo]:
        """By path, in the order that they began."""
        journal = Journal(self.header).load(self.records)
        began: dict[str, float] = {}
        for record in self.records:
            path, at = record["path"], record.get("began", record["at"])
            began[path] = min(at, began.get(path, at))
            if record["op"] == "forget":
                del began[path]
        steps = {}
        for path in sorted(journal.latest, key=lambda path: (began[path], len(path))):
            record = journal.latest[path]
            step = steps[path] = StepInfo(path, record["kind"], record["label"], began[path])
            step.state = {"done": "done", "ask": "waiting", "pause": "paused"}.get(record["op"], "unfinished")
            step.ended_at = record["at"] if record["op"] == "done" else None
            step.value = None if record["op"] == "start" else record.get("value")
            step.output = record.get("output")
        for path, record in journal.latest.items():
            if record["kind"] == "llm":
                usage = UsageMetrics.total([UsageMetrics(**counts) for _, counts in record.get("usage", ())])
                for outer in steps.keys() & {path, *_ancestors(path)}:
                    steps[outer].usage += usage
        return steps

    @property
    def event_record(self) -> EventRecord:
        """The starts and ends of its steps. Text chunks and retries are not saved."""
        return EventRecord.of_steps(self.run_id, self.steps.values())

    def fork(
        self, step: str | None = None, *, run_id: str | None = None, inputs: Mapping[str, Any] | None = None
    ) -> Self:
        """A new run that keeps what came before the step at this path, or everything. `restore` it, then resume it.

        In a fork, a kept step whose input has changed runs again.
        """
        redone = self._redone_from(step) if step else set()
        redone |= {request.path for request in self.requests}
        reopened = {ancestor for path in redone for ancestor in _ancestors(path)}
        records: list[Record] = []
        for record in self.records:
            if record["path"] in reopened and record["op"] == "done":
                # A tool whose inner steps are redone may run again, as after a pause.
                kept = {
                    key: value
                    for key, value in record.items()
                    if key not in ("value", "usage", "began", "output", "writes")
                }
                records.append({**kept, "op": "pause"})  # type: ignore[typeddict-item]
            elif record["path"] not in redone:
                records.append(record)
        records.append({"op": "fork", "path": step or "", "at": time.time()})
        request = dict(self.header["request"])
        if inputs is not None and self.header["kind"] == "flow":
            request["inputs"] = pack({**self.inputs, **inputs}, "inputs")
        elif inputs is not None:
            request["inputs"] = as_stored({**self.inputs, **inputs}, "inputs")
        origin = {"parent_id": self.run_id, "ancestors": self.lineage, "forked_at": step}
        header = {**self.header, **origin, "run_id": run_id or new_run_id(), "request": request}
        return replace(self, header=header, records=records, status="paused")

    def _redone_from(self, top: str) -> set[str]:
        """The step, all below it, and all that began after it ended. What ran beside it is kept."""
        paths = [record["path"] for record in self.records]
        inside = [index for index, path in enumerate(paths) if is_within(path, top)]
        if not inside:
            raise ConfigurationError(
                f"Run {self.run_id!r} has no step {top!r}.{did_you_mean(top, self.steps)} "
                "state.steps and `crewrt runs show` list them."
            )
        earlier = {path for path in paths[: inside[-1]] if not is_within(path, top)}
        earlier |= {ancestor for path in earlier for ancestor in _ancestors(path)}
        return set(paths) - earlier - set(_ancestors(top)) - {""}


def _ancestors(path: str) -> list[str]:
    return [path[:index] for index, char in enumerate(path) if char == "/"]


def _config(checkpoint: CheckpointConfig | bool | None) -> CheckpointConfig:
    if not checkpoint:
        raise RunNotFoundError("There is no store to use. Pass a CheckpointConfig, or True for the default one.")
    return CheckpointConfig() if checkpoint is True else checkpoint
