"""What all stores share: claims with epochs, and group commit."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import Context
from dataclasses import dataclass, field
from itertools import count, repeat
from typing import Literal

from pydantic_core import to_json

from crewrt.errors import CheckpointError, RunConflictError, RunExistsError, RunNotFoundError
from crewrt.runtime.journal import Header, Record, Status, Takeover
from crewrt.state.store import RunInfo

_serials = count(1)


@dataclass(slots=True)
class Write:
    """`create` and `claim` begin an epoch. An `append` is refused unless its claim still holds the run."""

    action: Literal["create", "claim", "append"]
    claim: StoreClaim
    records: Sequence[bytes]
    status: Status | None
    header: Header | None = None
    number: int = field(default_factory=_serials.__next__)
    """It rises from write to write."""

    def as_text(self) -> tuple[str | None, str | None, str | None]:
        """The records, the header and the request."""
        records = f"[{b','.join(self.records).decode()}]" if self.records else None
        if not self.header:
            return records, None, None
        # The request is users' data, large or not even strict JSON, so it is kept where listing never parses it.
        fields = {name: value for name, value in self.header.items() if name != "request"}
        return records, to_json(fields).decode(), to_json(self.header["request"]).decode()


@dataclass(slots=True)
class Standing:
    info: RunInfo
    epoch: int
    holder: str


class Refused(Exception):
    """A write's compare-and-set failed."""


class StoreClaim:
    def __init__(self, store: ClaimingStore, run_id: str, epoch: int) -> None:
        self.store, self.run_id, self.epoch = store, run_id, epoch
        self.serial = next(_serials)

    @property
    def holder(self) -> str:
        """Names the process, and this claim within it."""
        return f"{self.store.owner}/{self.serial}"

    def append(self, records: list[bytes], status: Status | None = None) -> asyncio.Future[None]:
        return self.store.queue(Write("append", self, records, status))


class ClaimingStore(ABC):
    """A subclass reads and writes, and tells a live holder from a dead one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.owner = ""
        self._claims: set[StoreClaim] = set()
        self._queued: list[tuple[Write | None, asyncio.Future[None]]] = []
        self._writer: asyncio.Task[None] | None = None

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    async def _write(self, batch: list[Write]) -> Sequence[Exception | None]:
        """Commit the writes in order, each whole or not at all, and return what went wrong with each."""

    @abstractmethod
    async def _standings(self, run_id: str, *, exact: bool, limit: int | None) -> list[Standing]:
        """Those of the run with this id, or of all whose id starts with it: at least the newest `limit`."""

    @abstractmethod
    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]: ...

    @abstractmethod
    async def _erase(self, claim: StoreClaim) -> None: ...

    def _using(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def _enter(self) -> None:  # noqa: B027
        """A claim or a round of writes begins."""

    def _leave(self) -> None:  # noqa: B027
        """It has ended."""

    async def _before_writing(self) -> None:  # noqa: B027
        """Open what a write needs."""

    def _explain(self, error: BaseException) -> CheckpointError:
        return error if isinstance(error, CheckpointError) else CheckpointError(f"Can't use {self.name}: {error}")

    async def create(self, header: Header, records: Sequence[bytes] = ()) -> StoreClaim:
        claim = StoreClaim(self, header["run_id"], 1)
        return await self._begin(Write("create", claim, records, "running", header), "cancelled")

    async def claim(self, run_id: str, *, takeover: Takeover = False) -> tuple[StoreClaim, Status]:
        standing = await self._standing(run_id)
        if callable(takeover) and not await takeover():
            raise RunConflictError(f"Run {run_id!r} has passed to someone else.")
        if standing.info.status == "running" and not takeover:
            raise RunConflictError(
                f"Run {run_id!r} is in progress, in a process that is alive. Wait for it to end or pause. "
                "If that process is stuck, resume with takeover=True."
            )
        claim, status = StoreClaim(self, run_id, standing.epoch + 1), standing.info.status
        return await self._begin(Write("claim", claim, (), "running"), status), status

    async def read(self, run_id: str) -> tuple[RunInfo, Header, list[Record]]:
        standing = await self._standing(run_id)
        async with self._using():
            return standing.info, *await self._contents(run_id)

    async def list_runs(self, prefix: str = "", limit: int | None = None) -> list[RunInfo]:
        runs = [standing.info for standing in await self._look_up(prefix, exact=False, limit=limit)]
        return sorted(runs, key=lambda info: info.created_at, reverse=True)[:limit]

    async def delete(self, run_id: str) -> None:
        try:
            claim, _ = await self.claim(run_id)
        except RunConflictError:
            raise RunConflictError(f"Run {run_id!r} is in progress. Cancel it, or let it end, to delete it.") from None
        try:
            async with self._using():
                await self._erase(claim)
        finally:
            self._let_go(claim)

    async def _standing(self, run_id: str) -> Standing:
        for standing in await self._look_up(run_id, exact=True):
            return standing
        raise RunNotFoundError(f"There is no run {run_id!r} in {self.name}. `crewrt runs list` shows what is there.")

    async def _look_up(self, run_id: str, *, exact: bool, limit: int | None = None) -> list[Standing]:
        if self._writer is not None:
            await self.queue(None)  # our own earlier writes come first
        return await self._standings(run_id, exact=exact, limit=limit)

    async def _begin(self, write: Write, if_cancelled: Status) -> StoreClaim:
        claim = write.claim
        self._claims.add(claim)
        self._enter()
        try:
            await self.queue(write)
        except asyncio.CancelledError:
            claim.append([], if_cancelled).cancel()  # the first write may yet land
            raise
        return claim

    def _let_go(self, claim: StoreClaim) -> None:
        if claim in self._claims:
            self._claims.remove(claim)
            self._leave()

    def queue(self, write: Write | None) -> asyncio.Future[None]:
        done = asyncio.get_running_loop().create_future()
        self._queued.append((write, done))
        if self._writer is None:
            self._enter()
            self._start_writer()
        return done

    def _start_writer(self) -> None:
        self._writer = asyncio.create_task(self._write_queued(), name="crewrt checkpoints", context=Context())
        self._writer.add_done_callback(self._writer_done)

    def _writer_done(self, _: object) -> None:
        if self._queued:  # a write came just after its last round, or it was cancelled as its loop shuts down
            self._start_writer()
        else:
            self._writer = None
            self._leave()

    async def _write_queued(self) -> None:
        """Group commit: each round writes whatever queued during the last one."""
        while self._queued:
            entries, self._queued = self._queued, []
            batch = [write for write, _ in entries if write is not None]
            errors: Iterator[Exception | None] = repeat(InterruptedError("the event loop is shutting down"))
            try:
                if batch:
                    await self._before_writing()
                    errors = iter(await self._write(batch))
            except Exception as error:
                errors = repeat(error)
            finally:
                for write, done in entries:
                    failure = self._conclude(write, next(errors)) if write else None
                    if not done.done():
                        done.set_exception(failure) if failure else done.set_result(None)

    def _conclude(self, write: Write, error: Exception | None) -> CheckpointError | None:
        ends_claim = write.status is not None if write.action == "append" else error is not None
        if ends_claim:
            self._let_go(write.claim)
        if error is None:
            return None
        if not isinstance(error, Refused):
            return self._explain(error)
        run_id = write.claim.run_id
        if write.action == "create":
            advice = "Resume it, delete it, or give the new run another run_id."
            return RunExistsError(f"Run {run_id!r} exists already in {self.name}. {advice}")
        what = "was resumed by someone else first" if write.action == "claim" else "was taken over by someone else"
        return RunConflictError(f"Run {run_id!r} {what}, so this attempt has stopped.")

    async def aclose(self) -> None:
        await self._finish_writing()
        await self._close()

    async def _finish_writing(self) -> None:
        while self._writer is not None:
            await asyncio.wait([self._writer])
