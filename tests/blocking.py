"""Find the blocking calls that crewrt makes on an event loop.

blockbuster wraps the calls. Its exception would be no use here, as a run turns many exceptions into a tool's result or
a line of the log, so each call is noted instead and goes ahead.
"""

import sys
import traceback
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from pathlib import Path

from blockbuster import BlockBuster, BlockBusterFunction

import crewrt

PACKAGE = f"{Path(crewrt.__file__).parent}/"
LIBRARIES = (sys.prefix, sys.base_prefix, "<frozen")

UNWATCHED = ("os.lstat", "os.fsync")
"""Calls that blockbuster leaves out. `Path.resolve` makes the first."""

WORKING_FOLDER = ("os.getcwd", "os.path.abspath")
WRITES = ("io.TextIOWrapper.write", "io.BufferedWriter.write")
ALLOWED = [
    # The calls, the end of a file's name, and the function of that file below which they may be made.
    # The kernel has the working folder in memory, and a relative path must be fixed before that can change.
    (WORKING_FOLDER, "crewrt/files.py", "__init__"),
    (WORKING_FOLDER, "crewrt/crews/records.py", "output_path"),
    (WORKING_FOLDER, "crewrt/crews/records.py", "log_path"),
    # rich asks for it as it is imported, once in a process.
    (WORKING_FOLDER, "rich/__init__.py", "<module>"),
    # The application chooses its log handlers; a QueueHandler takes them off the loop.
    (WRITES, "logging/__init__.py", "emit"),
    # asyncpg looks for certificates in ~/.postgresql for each new connection, and can't be made to do so elsewhere.
    (("os.stat", "os.lstat", "os.path.abspath"), "asyncpg/connect_utils.py", "_parse_connect_dsn_and_args"),
]


class Detector:
    def __init__(self):
        self.found = {}
        self._buster = BlockBuster()
        self._buster.functions |= {name: BlockBusterFunction(None, name) for name in UNWATCHED}
        for name, function in self._buster.functions.items():
            for calls, file, caller in ALLOWED:
                if name in calls:
                    function.can_block_in(file, caller)
            function.can_block_predicate = partial(self._note, function, function.can_block_predicate)

    def __enter__(self):
        self._buster.activate()
        return self

    def __exit__(self, *exc_info):
        self._buster.deactivate()

    def take(self):
        """Describe each call noted since the last time, with its stack."""
        found, self.found = self.found, {}
        return list(found.values())

    def _note(self, function, is_harmless, /, *args, **kwargs):
        if is_harmless(*args, **kwargs):
            return True
        stack = list(_up_to_the_loop(sys._getframe(2)))
        ours = [frame for frame in stack if frame.f_code.co_filename.startswith(PACKAGE)]
        if ours and _is_our_choice(stack) and not any(_allows(function, frame.f_code) for frame in stack):
            place = f"{ours[0].f_code.co_filename.removeprefix(PACKAGE)}:{ours[0].f_code.co_name}"
            if (function.full_name, place) not in self.found:
                lines = "".join(traceback.format_stack(stack[0], len(stack)))
                self.found[function.full_name, place] = f"{function.full_name} on the loop, in {place}\n{lines}"
        return True


def _up_to_the_loop(frame):
    while frame and not frame.f_code.co_filename.endswith("asyncio/events.py"):
        yield frame
        frame = frame.f_back


def _is_our_choice(stack):
    """Not if the nearest async function is a user's: that one chose to call something sync."""
    for frame in stack:
        code = frame.f_code
        if code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
            if code.co_filename.startswith(PACKAGE):
                return True
            if not code.co_filename.startswith(LIBRARIES):
                return False
    return True


def _allows(function, code):
    return any(
        code.co_name in names and code.co_filename.endswith(file) for file, names in function.can_block_functions
    )
