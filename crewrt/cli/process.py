"""Settings for a process that is ours. The library changes none of these."""

import asyncio
import gc
import logging
import signal
import sys
import warnings
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress

from crewrt import console

FAILED, PAUSED, INTERRUPTED = 1, 3, 130


def run_until_stopped[T](work: Awaitable[T]) -> T:
    """SIGTERM cancels the work as Ctrl-C does, and either raises `KeyboardInterrupt` once it has stopped."""

    async def main() -> T:
        if task := asyncio.current_task():
            with suppress(NotImplementedError, RuntimeError):  # on Windows, or off the main thread
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await work

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


@contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: console.write(f"Warning: {message}\n", sys.stderr)
        yield


def prepare_for_long_life() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # A full collection stops every stream, for a quarter of a second at 1,000 runs. This makes them rare and shorter.
    gc.freeze()
    gc.set_threshold(10_000)
    if sys.platform != "win32":
        import resource

        # The usual 1,024 open files are fewer than a client and a model request for each run.
        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if most == resource.RLIM_INFINITY else min(most, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, wanted), most))
