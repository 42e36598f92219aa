"""What the stores on this machine's disk share: showing life by a file lock, and closing when idle."""

import asyncio
import os
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from pathlib import Path
from typing import ClassVar, Self

from filelock import FileLock, Timeout

from crewrt.errors import CheckpointError
from crewrt.resources import loop_resources
from crewrt.state.claims import ClaimingStore, Standing
from crewrt.threads import in_thread

IDLE_SECONDS = 1.0
BUSY_SECONDS = 60.0
"""How long to wait for another process to finish writing."""


class LocalStore(ClaimingStore):
    """A process shows that it lives by holding a lock on a file of its own, which the system frees when it dies."""

    failures: ClassVar[tuple[type[Exception], ...]] = (OSError,)

    def __init__(self, path: Path, locks: Path) -> None:
        super().__init__(str(path))
        self.path, self.locks = path, locks
        self._owner_lock: FileLock | None = None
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

    async def _exists(self) -> bool:
        return self._is_open or await in_thread(self.path.exists)

    async def _look_up(self, run_id: str, *, exact: bool, limit: int | None = None) -> list[Standing]:
        if not await self._exists():
            return []
        async with self._using():
            held = set(self._claims)
            standings = await super()._look_up(run_id, exact=exact, limit=limit)
            running = [standing for standing in standings if standing.info.status == "running"]
            ours = {claim.holder for claim in held | self._claims} if running else set()
            owners = {standing.holder.partition("/")[0] for standing in running} - {self.owner}
            alive = {owner for owner in owners if await in_thread(self._is_alive, owner)}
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

    def _explain(self, error: BaseException) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        return CheckpointError(
            f"Can't use the checkpoint store {self.path}: {error}. Check that the disk has room and that this user "
            "may write there, then resume the run. What was saved before is intact."
        )

    async def _before_writing(self) -> None:
        await self._ensure_open()
        if self._owner_lock is None:
            owner = f"{os.getpid()}-{os.urandom(6).hex()}"
            self.owner, self._owner_lock = owner, await in_thread(self._hold, owner)

    def _hold(self, name: str) -> FileLock:
        lock = self._lock(name)
        lock.acquire()
        return lock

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

    def _enter(self) -> None:
        self._users += 1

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
            with suppress(*self.failures):
                await self._close()
            if lock is not None:
                # asyncio's threads serve a loop that is shutting down, unless the interpreter is too.
                with suppress(OSError, RuntimeError):
                    await asyncio.to_thread(os.unlink, lock.lock_file)

    async def aclose(self) -> None:
        await self._finish_writing()
        await self._close_unless_used()
        if self._idle is not None:
            self._idle.cancel()


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
