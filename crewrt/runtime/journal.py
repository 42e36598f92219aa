"""The journal: what a run has done so far, by step path."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict

from crewrt.errors import CheckpointError
from crewrt.runtime.values import encode

Status = Literal["running", "paused", "completed", "failed", "cancelled", "interrupted"]

Takeover = bool | Callable[[], Awaitable[bool]]
"""Whether to take a run from a live holder. A function is asked last, so whoever claims after its yes still wins."""


class Record(TypedDict):
    """One line of a journal. docs/checkpoints.md describes each `op`."""

    op: Literal["start", "done", "pause", "ask", "forget", "fork"]
    path: str
    at: float
    kind: NotRequired[str]
    label: NotRequired[str]
    fingerprint: NotRequired[str]
    began: NotRequired[float]
    value: NotRequired[Any]
    usage: NotRequired[Any]
    output: NotRequired[Any]
    held: NotRequired[Any]
    for_whom: NotRequired[str]
    failed: NotRequired[bool]
    edited: NotRequired[bool]
    error: NotRequired[Any]
    lasted: NotRequired[float]
    writes: NotRequired[Any]


Header = dict[str, Any]
"""`run_id`, `kind`, `name`, and the `request` that started the run; for a fork also `parent_id` and more."""


class Claim(Protocol):
    """The right to add to one stored run."""

    def append(self, records: list[bytes], status: Status | None = None) -> Awaitable[None]:
        """Queue the records before returning; the result waits for their commit. A status ends the claim."""


class Journal:
    """Without a claim it lives in memory only, holds results as they are, and skips the costly fingerprints."""

    def __init__(self, header: Header, claim: Claim | None = None, on_events: frozenset[str] | None = None) -> None:
        self.header = header
        self.claim = claim
        self.status: Status = "interrupted"
        """How the last attempt ended."""
        self.on_events = on_events
        self.latest: dict[str, Record] = {}
        self.attempts: dict[str, int] = {}
        """How many times each step with side effects has begun."""
        self.tool_uses: dict[str, int] = {}
        self.inherited: dict[str, None] = {}
        """The steps that came with a fork. They run again, not fail, when their input has changed."""
        self.superseded: set[str] = set()
        """Steps that were cut off, beside one with the same input that was not. A resume need not come to them."""
        self.finished_guests: dict[str, list[tuple[float, str]]] = {}
        """Those that a resume is sure to need, by their host's path: when each ended, and its key."""
        self.changed = self.is_resumed = False
        self.in_use = False
        self.answered: dict[str, tuple[Any, Any]] = {}
        """Each request that has its answer, with that answer, by id."""
        self.newly_answered: dict[str, None] = {}
        self._below: dict[str, set[str]] | None = None
        """The children of each path, kept only once a fork has to forget some."""
        self._unsaved: list[bytes] = []
        self._failure: CheckpointError | None = None
        self._siblings: dict[tuple[str, str, str | None], dict[str | None, list[str]]] = {}

    def load(self, records: Iterable[Record]) -> Self:
        try:
            self._load(records)
        except (AttributeError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"A record of run {self.header.get('run_id')!r} is damaged ({type(error).__name__}: {error}). "
                "Restore the store, or start a new run."
            ) from error
        return self

    def _load(self, records: Iterable[Record]) -> None:
        self.is_resumed = True
        for record in records:
            self._apply(record)
        self._siblings, self.superseded, self.finished_guests = {}, set(), {}
        # Those with an outcome are handed out first, so code that retried a timeout gets the success straight away.
        for path, record in sorted(self.latest.items(), key=lambda entry: not _has_outcome(entry[1]))[::-1]:
            parent, _, key = path.rpartition("/")
            alike = self._siblings.setdefault((parent, key.rpartition(":")[0], record.get("fingerprint")), {})
            alike.setdefault(record.get("for_whom"), []).append(key)
        for (parent, name, _), alike in self._siblings.items():
            for keys in alike.values() if name.startswith("inner.") else ():
                self._sort_out({key: self.latest[f"{parent}/{key}"] for key in keys}, parent)

    def _sort_out(self, twins: dict[str, Record], parent: str) -> None:
        """Of guests with one input, as in a loop that retries, a resume may need only the first with an outcome."""
        key, first = list(twins.items())[-1]
        if _has_outcome(first):
            self.superseded.update(record["path"] for record in twins.values() if not _has_outcome(record))
        if len(twins) == 1 and first["op"] == "done":
            self.finished_guests.setdefault(parent, []).append((first["at"], key))

    def children(self, parent: str, name: str, fingerprint: str | None) -> dict[str | None, list[str]]:
        """The keys of the recorded children that have this name and input, by `for_whom`, the first one last."""
        return self._siblings.get((parent, name, fingerprint), {})

    def add(self, record: Record) -> None:
        self._apply(record)
        if self.claim is not None:
            self._unsaved.append(encode(record, f"The result of step {record['path']!r}"))
            self.changed = self.changed or record["op"] != "start" or "value" in record

    def _apply(self, record: Record) -> None:
        op, path = record["op"], record["path"]
        if op == "forget":
            self._forget(path)
        elif op == "fork":
            self.inherited = dict.fromkeys(self.latest)
        else:
            if op == "done" and record["kind"] == "question":
                self.answered[record["value"]["id"]] = self.latest[path]["value"], record["value"]
            self.latest[path] = record
            if self._below is not None:
                self._index(path)
            if self.inherited:
                self.inherited.pop(path, None)
            if op == "start" and record.get("value"):
                self._count_attempt(path, record)

    def _count_attempt(self, path: str, record: Record) -> None:
        attempts = self.attempts[path] = self.attempts.get(path, 0) + 1
        if attempts == 1 and record["kind"] == "tool":
            self.tool_uses[record["label"]] = self.tool_uses.get(record["label"], 0) + 1

    def _index(self, path: str) -> None:
        while self._below is not None and (parent := path.rpartition("/")[0]):
            self._below[parent].add(path)
            path = parent

    def _forget(self, top: str) -> None:
        if self._below is None:
            self._below = defaultdict(set)
            for path in self.latest:
                self._index(path)
        doomed = [top]
        for path in doomed:
            doomed += self._below.pop(path, ())
            if (record := self.latest.pop(path, None)) is None:
                continue
            self.inherited.pop(path, None)
            if self.attempts.pop(path, 0) and record["kind"] == "tool":
                self.tool_uses[record["label"]] -= 1

    async def commit(self, status: Status | None = None) -> None:
        """Make all that was added durable. After one failure nothing more is written, so the journal has no gaps."""
        if self._failure is not None:
            raise self._failure
        if self.claim is None:
            return
        records, self._unsaved = self._unsaved, []
        try:
            await self.claim.append(records, status)
        except CheckpointError as error:
            self._failure = error
            raise

    @property
    def is_broken(self) -> bool:
        """A write has failed or was refused."""
        return self._failure is not None

    async def close(self, status: Status) -> None:
        if self.claim is not None and not self.changed and self.status in ("paused", "completed"):
            status = self.status  # an attempt that got nowhere leaves the run as it was
        self.in_use, self.status = False, status
        if self.claim is None:
            return
        if self._failure is None:
            await self.commit(status)
        else:
            with suppress(CheckpointError):  # the first failure is the one to report
                await self.claim.append([], "failed")


def _has_outcome(record: Record) -> bool:
    return record["op"] == "done" or "failed" in record


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(top + "/")
