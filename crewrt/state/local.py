"""What the stores on this machine's disk share: claims, liveness, group commit, and closing when idle."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from itertools import count, repeat
from pathlib import Path
from typing import ClassVar, Literal, Self

from filelock import FileLock, Timeout

from crewrt.errors import CheckpointError, RunConflictError, RunExistsError, RunNotFoundError
from crewrt.resources import loop_resources
from crewrt.runtime.journal import Header, Record, Status
from crewrt.state.store import RunInfo

IDLE_SECONDS = 1.0
BUSY_SECONDS = 60.0
"""How long to wait for another process to finish writing."""


@dataclass(slots=True)
class Write:
    """`create` and `claim` begin an epoch. An `append` is refused unless its claim still holds the run."""

    action: Literal["create", "claim", "append"]
    claim: "LocalClaim"
    records: Sequence[bytes]
    status: Status | None
    header: Header | None = None


@dataclass(slots=True)
class Standing:
    info: RunInfo
    epoch: int
    holder: str


class Refused(Exception):
    """A write's compare-and-set failed."""


class LocalClaim:
    def __init__(self, store: "LocalStore", run_id: str, epoch: int) -> None:
        self.store, self.run_id, self.epoch = store, run_id, epoch
        self.serial = next(_serials)

    @property
    def holder(self) -> str:
        """Names the process, by its lock file, and this claim within it."""
        return f"{self.store.owner}/{self.serial}"

    def append(self, records: list[bytes], status: Status | None = None) -> "asyncio.Future[None]":
        return self.store.queue(Write("append", self, records, status))


_serials = count(1)


class LocalStore(ABC):
    """A process shows that it lives by holding a lock on a file of its own, which the system frees when it dies."""

    failures: ClassVar[tuple[type[Exception], ...]] = (OSError,)

    def __init__(self, path: Path, locks: Path) -> None:
        self.path, self.locks = path, locks
        self.owner = ""
        self._owner_lock: FileLock | None = None
        self._claims: set[LocalClaim] = set()
        self._queued: list[tuple[Write | None, asyncio.Future[None]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._users = 0
        self._is_open = False
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    def at(cls, location: str) -> Self:
        return loop_resources().get((cls, location), lambda: cls(Path(location)), cls.aclose)  # type: ignore[call-arg]

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    async def _write(self, batch: list[Write]) -> Sequence[Exception | None]:
        """Commit the writes in order, each whole or not at all, and return what went wrong with each."""

    @abstractmethod
    async def _standings(self, run_id: str, *, exact: bool) -> list[Standing]:
        """Those of the run with this id, or of all whose id starts with it."""

    @abstractmethod
    async def _contents(self, run_id: str) -> tuple[Header, list[Record]]: ...

    @abstractmethod
    async def _erase(self, claim: LocalClaim) -> None: ...

    async def create(self, header: Header, records: Sequence[bytes] = ()) -> LocalClaim:
        claim = LocalClaim(self, header["run_id"], 1)
        return await self._begin(Write("create", claim, records, "running", header), "cancelled")

    async def claim(self, run_id: str, *, takeover: bool = False) -> tuple[LocalClaim, Status]:
        standing = await self._standing(run_id)
        if standing.info.status == "running" and not takeover:
            raise RunConflictError(
                f"Run {run_id!r} is in progress, in a process that is alive. Wait for it to end or pause. "
                "If that process is stuck, resume with takeover=True."
            )
        claim, status = LocalClaim(self, run_id, standing.epoch + 1), standing.info.status
        return await self._begin(Write("claim", claim, (), "running"), status), status

    async def read(self, run_id: str) -> tuple[RunInfo, Header, list[Record]]:
        standing = await self._standing(run_id)
        async with self._using():
            return standing.info, *await self._contents(run_id)

    async def list_runs(self, prefix: str = "") -> list[RunInfo]:
        runs = [standing.info for standing in await self._look_up(prefix, exact=False)]
        return sorted(runs, key=lambda info: info.created_at, reverse=True)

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
        raise RunNotFoundError(f"There is no run {run_id!r} in {self.path}. `crewrt runs list` shows what is there.")

    async def _look_up(self, run_id: str, *, exact: bool) -> list[Standing]:
        if not self.path.exists():
            return []
        async with self._using():
            if self._writer is not None:
                await self.queue(None)  # our own earlier writes come first
            held = set(self._claims)
            standings = await self._standings(run_id, exact=exact)
            running = [standing for standing in standings if standing.info.status == "running"]
            ours = {claim.holder for claim in held | self._claims} if running else set()
            owners = {standing.holder.partition("/")[0] for standing in running} - {self.owner}
            alive = {owner for owner in owners if self._is_alive(owner)}
            for standing in running:
                if standing.holder not in ours and standing.holder.partition("/")[0] not in alive:
                    standing.info.status = "interrupted"
            return standings

    def _is_alive(self, owner: str) -> bool:
        path = self.locks / f"{Path(owner).name}.lock"
        if not path.exists():
            return False
        try:
            # Probes take turns, or one would mistake another's grip on a dead owner's lock for life.
            with self._lock("probe"), FileLock(path, blocking=False, mode=0o600):
                pass
        except Timeout:
            return True
        with suppress(OSError):
            path.unlink()
        return False

    def _lock(self, name: str) -> FileLock:
        self.locks.mkdir(mode=0o700, exist_ok=True)
        lock: FileLock = FileLock(self.locks / f"{name}.lock", timeout=BUSY_SECONDS, mode=0o600, thread_local=False)
        lock.poll_interval = 0.002
        return lock

    async def _begin(self, write: Write, if_cancelled: Status) -> LocalClaim:
        claim = write.claim
        self._claims.add(claim)
        self._users += 1
        try:
            await self.queue(write)
        except asyncio.CancelledError:
            claim.append([], if_cancelled).cancel()  # the first write may yet land
            raise
        return claim

    def _let_go(self, claim: LocalClaim) -> None:
        if claim in self._claims:
            self._claims.remove(claim)
            self._leave()

    def queue(self, write: Write | None) -> "asyncio.Future[None]":
        done = asyncio.get_running_loop().create_future()
        self._queued.append((write, done))
        if self._writer is None:
            self._users += 1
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
                    await self._ensure_open()
                    self._show_life()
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
            return RunExistsError(f"Run {run_id!r} exists already in {self.path}. {advice}")
        what = "was resumed by someone else first" if write.action == "claim" else "was taken over by someone else"
        return RunConflictError(f"Run {run_id!r} {what}, so this attempt has stopped.")

    def _explain(self, error: BaseException) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        return CheckpointError(
            f"Can't use the checkpoint store {self.path}: {error}. Check that the disk has room and that this user "
            "may write there, then resume the run. What was saved before is intact."
        )

    def _show_life(self) -> None:
        if self._owner_lock is None:
            owner = f"{os.getpid()}-{os.urandom(6).hex()}"
            lock = self._lock(owner)
            lock.acquire()
            self.owner, self._owner_lock = owner, lock

    @asynccontextmanager
    async def _using(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            await self._ensure_open()
            yield
        except self.failures as error:
            raise self._explain(error) from error
        finally:
            self._leave()

    async def _ensure_open(self) -> None:
        if not self._is_open:
            async with self._turn:
                if not self._is_open:
                    await self._open()
                    self._is_open = True

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            if self._idle is not None:
                self._idle.cancel()
            self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._on_idle, context=Context())

    def _on_idle(self) -> None:
        self._closing = asyncio.create_task(self._close_unless_used(), name="crewrt checkpoints")

    async def _close_unless_used(self) -> None:
        async with self._turn:
            if self._users or not self._is_open:
                return
            self._is_open = False
            lock, self._owner_lock = self._owner_lock, None
            if lock is not None:
                lock.release()
                with suppress(OSError):
                    os.unlink(lock.lock_file)
            with suppress(*self.failures):
                await self._close()

    async def aclose(self) -> None:
        while self._writer is not None:
            await asyncio.wait([self._writer])
        await self._close_unless_used()
        if self._idle is not None:
            self._idle.cancel()


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
