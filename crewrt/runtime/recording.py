"""The half of a step that writes to the journal, and reads an earlier attempt back from it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, Protocol

from crewrt.errors import ResumeMismatchError
from crewrt.runtime.journal import Record
from crewrt.runtime.scope import Scope
from crewrt.usage import UsageMetrics


class Ledger(Protocol):
    """Keeps what a step writes outside its result, and writes that again when the step is replayed."""

    def entries_of(self, step: Recording[Any]) -> list[Any]: ...
    def redo(self, step: Recording[Any], entries: list[Any]) -> None: ...


class Recording[T](Scope):
    kind: ClassVar[str]
    replayable: ClassVar[bool] = False
    """Its result is recorded and returned on resume. Other steps run again, and their children replay."""
    label = ""
    known_fingerprint: str | None = None
    """Set on steps that user code starts. It is checked even without a checkpoint, as they may come in any order."""
    for_whom: str | None = None
    """On a kickoff that user code starts, a digest of its options that are never stored, such as `context`."""
    ledgers: Mapping[str, Ledger] = {}
    """Of each flow method or turn around it whose state it has used, by path."""

    def fingerprint(self) -> str | None:
        """A digest of the step's input, asked for only when the run is checkpointed."""
        return self.known_fingerprint

    def encode(self, result: T) -> Any:
        return result

    def decode(self, value: Any) -> T:
        return value  # type: ignore[no-any-return]

    def record(self, op: Any, **fields: Any) -> None:
        record: Any = {"op": op, "path": self.path, "at": time.time(), "kind": self.kind, "label": self.label, **fields}
        if fingerprint := self._checked_fingerprint():
            record["fingerprint"] = fingerprint
        if self.for_whom:
            record["for_whom"] = self.for_whom
        self.run.journal.add(record)

    def dump_value(self, result: T) -> Any:
        return result if self.run.journal.claim is None else self.encode(result)

    def load_result(self, fields: Mapping[str, Any]) -> T:
        self._load_effects(fields)
        value: T = fields["value"]
        return value if self.run.journal.claim is None else self.decode(value)

    def ledger(self) -> Ledger | None:
        """A stored session needs none."""
        return self.turn_ledger

    def dump_effects(self) -> dict[str, Any]:
        """The fields of a record, besides `value`, from which `load_result` gets back what the step has done."""
        fields: dict[str, Any] = {}
        if charges := self.charges:
            is_stored = self.run.journal.claim is not None
            fields["usage"] = (
                [(m, u.model_dump(exclude_defaults=True)) for m, u in charges] if is_stored else charges[:]
            )
        if self.ledgers:
            written = {path: ledger.entries_of(self) for path, ledger in self.ledgers.items()}
            fields["writes"] = {path: entries for path, entries in written.items() if entries}
        return fields

    def _load_effects(self, fields: Mapping[str, Any]) -> None:
        usage, writes = fields.get("usage", ()), fields.get("writes", {})
        is_stored = self.run.journal.claim is not None
        self.charge([(model, UsageMetrics(**counts)) for model, counts in usage] if is_stored else usage)
        for outer in self.lineage() if writes else ():
            if isinstance(outer, Recording) and outer.path in writes and (ledger := outer.ledger()):
                ledger.redo(self, writes[outer.path])

    def _checked_fingerprint(self) -> str | None:
        return self.known_fingerprint if self.run.journal.claim is None else self.fingerprint()

    def _matches(self, earlier: Record) -> bool:
        journal = self.run.journal
        if earlier.get("fingerprint") == self._checked_fingerprint():
            return True
        if self.path in journal.inherited:
            journal.add({"op": "forget", "path": self.path, "at": time.time()})
            return False
        names = self.cast.names
        owner = ", ".join(repr(names[name][:60]) for name in ("task_name", "agent_role") if names.get(name))
        raise mismatch_at(self, self.path, owner or self.label)

    def fail_again(self, record: Mapping[str, Any]) -> None:
        from crewrt.runtime.failures import load_error

        if (error := load_error(record["error"])) is not None:
            self.is_open = False
            self._load_effects(record)
            raise error


def mismatch_at(scope: Scope, path: str, owner: str) -> ResumeMismatchError:
    return ResumeMismatchError(
        f"Run {scope.run.run_id!r} can't be resumed: the input of step {path!r} ({owner}) differs from the recorded "
        "one, so a prompt, a tool or the order of the work has changed. Put that back, or fork the run to redo what "
        "changed: (await RuntimeState.load(checkpoint, run_id)).fork().",
        path=path,
    )


def replayable_below(path: str, scope: Scope) -> list[Recording[Any]]:
    """From `scope` up to the step at `path`, those that a resume would not run again."""
    inside = takewhile(lambda outer: outer.path != path, scope.lineage())
    return [step for step in inside if isinstance(step, Recording) and step.replayable]


@dataclass(eq=False, repr=False)
class Failure:
    guest: Recording[Any]
    error: Exception | None
    """Until it is recorded. Its traceback holds all that the guest had."""
    culprit: Recording[Any] | None
    """The step that is to raise it again. If there is none, replaying the guest leads to it."""

    def record(self) -> None:
        from crewrt.runtime.failures import dump_error

        journal = self.guest.run.journal
        saved, self.error = None if self.error is None else dump_error(self.error), None
        earlier: Mapping[str, Any] = journal.latest.get(self.culprit.path, {}) if self.culprit else {}
        if saved is None or earlier.get("value") or "held" in earlier:  # a tool's unknown or held outcome must stand
            self.culprit = None
        if self.culprit:
            self.culprit.record("pause", error=saved, failed=True, **self.culprit.dump_effects())
        if self.culprit is not self.guest and not self.guest.replayable:
            self.guest.record("pause", failed=True)

    def forget(self) -> None:
        if self.culprit:
            self.culprit.record("pause")
        if self.culprit is not self.guest and not self.guest.replayable:
            self.guest.record("pause")
