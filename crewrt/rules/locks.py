"""A lock between processes that the system frees when its holders die."""

import asyncio
import fcntl
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from crewrt.rules.errors import RepositoryError
from crewrt.threads import in_thread

PATIENCE = 120.0


@asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[int]:
    """Yield the descriptor, which child processes can inherit; filelock does not give it out."""
    try:
        await in_thread(lambda: os.makedirs(folder, exist_ok=True))
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise RepositoryError(f"The folder {folder} can't be written: {error.strerror}.") from None
    try:
        deadline = time.monotonic() + PATIENCE
        while not _take(descriptor):
            if time.monotonic() > deadline:
                raise RepositoryError(f"Other processes have kept {folder} locked for {PATIENCE:.0f} s. Try again.")
            await asyncio.sleep(0.01)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if this process has forked meanwhile
    finally:
        os.close(descriptor)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
