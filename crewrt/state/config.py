"""`CheckpointConfig`: where runs are saved, and what can be done with them there."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from pydantic import Field, InstanceOf, field_serializer, field_validator, model_validator

from crewrt import state
from crewrt.definition import Definition, did_you_mean
from crewrt.errors import ConfigurationError, RunConflictError, RunExistsError, RunNotFoundError
from crewrt.postgres import is_postgres, without_password
from crewrt.runtime.answers import HumanRequest, open_requests, record_answers
from crewrt.runtime.journal import Header, Journal, Status, Takeover
from crewrt.state.store import CheckpointProvider, RunInfo, Store

SAVING_EVENTS = (
    "llm_call_completed",
    "tool_usage_finished",
    "agent_execution_completed",
    "task_completed",
    "crew_kickoff_completed",
    "method_execution_finished",
    "flow_finished",
    "*",
)

_ADDRESS = re.compile(r"://|(?:^|\s)(?:host|dbname|user|password)=|^[^/\\]+:[^/\\]*@")

shared_store: ContextVar[CheckpointConfig | None] = ContextVar("crewrt_shared_store", default=None)
"""On a worker it takes the place of the default folder, which no other worker could read."""


class CheckpointConfig(Definition):
    location: str | None = Field(default=None, repr=False)
    """A path, by default `.checkpoints` in the working folder; or a `postgresql://` address."""
    provider: InstanceOf[CheckpointProvider] = Field(default_factory=lambda: state.SqliteProvider())  # noqa: PLW0108 - imported on first use
    on_events: list[str] | None = None
    """Save only at these events, not after each step. Tool starts and results are always saved."""

    _where: str = ""

    def __init__(self, location: str | os.PathLike[str] | None = None, **fields: Any) -> None:
        if is_postgres(location):
            fields.setdefault("provider", state.PostgresProvider())
        super().__init__(location=location, **fields)

    @field_validator("location", mode="before")
    @classmethod
    def _as_text(cls, location: Any) -> Any:
        return os.fspath(location) if isinstance(location, os.PathLike) else location

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.on_events or ():
            if name not in SAVING_EVENTS:
                raise ConfigurationError(
                    f"on_events can't save at {name!r}.{did_you_mean(name, SAVING_EVENTS)} It takes {SAVING_EVENTS}."
                )
        if self.location == ":memory:":
            raise ConfigurationError("A run with no checkpoint is kept in memory already. Leave checkpoint out.")
        if _ADDRESS.search(self.location or "") and self._is_local:
            raise ConfigurationError("A location is a path, or a postgresql:// address with no other provider.")
        # Fixed now, so that a later change of working folder does not move the store.
        self._where = self.provider.locate(self.location)
        return self

    @property
    def _is_local(self) -> bool:
        return isinstance(self.provider, state.SqliteProvider | state.JsonProvider)

    @property
    def shown_location(self) -> str | None:
        return self.location and without_password(self.location)

    @field_serializer("location")
    def _dumped(self, location: str | None) -> str | None:
        return self.shown_location

    def __repr_args__(self) -> Any:
        return [("location", self.shown_location), *super().__repr_args__()]

    @property
    def store(self) -> Store:
        if self.location is None and (shared := shared_store.get()) and self._is_local:
            return shared.store
        return self.provider.store(self._where)

    async def begin(self, header: Header, origin: str | None = None, *, rejoin: bool = False) -> Journal:
        """`origin` says what starts the run. With `rejoin`, a run that it started before is continued."""
        header = {**header, "nonce": os.urandom(8).hex(), **({"origin": origin} if origin else {})}
        try:
            return Journal(header, await self.store.create(header), self._saving_events())
        except RunExistsError:
            if not rejoin or (await self.store.read(header["run_id"]))[1].get("origin") != origin:
                raise
        return await self.reopen(header["run_id"])

    async def reopen(self, run_id: str, *, takeover: Takeover = False) -> Journal:
        claim, status = await self.store.claim(run_id, takeover=takeover)
        journal = Journal({}, claim, self._saving_events())
        journal.status = status
        try:
            _, journal.header, records = await self.store.read(run_id)
            journal.load(records)
        except BaseException:
            await journal.close(status)
            raise
        return journal

    def _saving_events(self) -> frozenset[str] | None:
        return None if self.on_events is None or "*" in self.on_events else frozenset(self.on_events)

    async def list_runs(self, *, status: Status | None = None, name: str | None = None) -> list[RunInfo]:
        """The newest first."""
        runs = await self.store.list_runs()
        return [run for run in runs if status in (None, run.status) and name in (None, run.name)]

    async def journal_of(self, run_id: str) -> Journal:
        """For reading only, as it claims nothing."""
        _, header, records = await self.store.read(run_id)
        return Journal(header).load(records)

    async def requests(self, run_id: str) -> list[HumanRequest]:
        """What the run is waiting to be told."""
        return open_requests(await self.journal_of(run_id))

    async def answer(self, run_id: str, answers: Mapping[str, Any]) -> None:
        """Record answers without the run's code. The next `resume(run_id)` acts on them."""
        journal = await self.reopen(run_id)
        try:
            await record_answers(journal, answers)
        finally:
            await journal.close(journal.status)

    async def cancel(self, run_id: str, *, takeover: bool = False) -> Status:
        """Give up on a run that is paused or was cut off, or with `takeover` still going. Returns its status."""
        claim, status = await self.store.claim(run_id, takeover=takeover)
        status = status if status in ("completed", "failed") else "cancelled"
        await claim.append([], status)
        return status

    async def delete(self, run_id: str) -> None:
        await self.store.delete(run_id)

    async def prune(
        self, *, older_than: timedelta | None = None, keep: int = 0, statuses: tuple[Status, ...] = ("completed",)
    ) -> list[str]:
        """Delete runs with these statuses, but for the newest `keep` and any changed within `older_than`."""
        if keep < 0:
            raise ConfigurationError("keep can't be negative.")
        cutoff = datetime.now(UTC) - (older_than or timedelta())
        deleted = []
        for run in [run for run in await self.list_runs() if run.status in statuses][keep:]:
            if run.updated_at <= cutoff:
                with suppress(RunConflictError, RunNotFoundError):  # someone resumed or deleted it meanwhile
                    await self.delete(run.run_id)
                    deleted.append(run.run_id)
        return deleted
