"""Run the git program, so that the caller's environment and settings don't change what it does."""

import asyncio
import os
import re
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE
from typing import Any

from anyio import CancelScope

from crewrt.rules.errors import GitError

# The user's configuration is still read, for their name, their safe folders and how their work tree is written.
_KEPT_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_VARIABLES = {"LC_ALL": "C", "GIT_LITERAL_PATHSPECS": "1", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_TERMINAL_PROMPT": "0"}
_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.ignoreCase=false",
    "core.quotePath=false",
    "core.safecrlf=false",
    "diff.suppressBlankEmpty=false",
    "i18n.logOutputEncoding=UTF-8",
    "safe.bareRepository=all",  # "explicit" guards against finding one by chance, and ours is always named
)


@dataclass(frozen=True, slots=True)
class Git:
    folder: Path
    lock: int | None = None
    """Git inherits this descriptor, so a git that outlives us keeps the next writer waiting."""
    variables: Mapping[str, str] = field(default_factory=dict)

    async def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        code, output, complaint = await self.attempt(*arguments, stdin=stdin)
        if code:
            raise GitError(f"git {arguments[0]} failed in {self.folder}: {complaint or f'exit code {code}'}")
        return output

    async def text(self, *arguments: str, stdin: str = "") -> str:
        return decode(await self.run(*arguments, stdin=encode(stdin)))

    async def attempt(self, *arguments: str, stdin: bytes = b"") -> tuple[int, bytes, str]:
        """The exit code, output and error output. Git is never interrupted: it is quick, and may hold locks."""
        return await to_the_end(self._execute(arguments, stdin))

    async def _execute(self, arguments: tuple[str, ...], stdin: bytes) -> tuple[int, bytes, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k in _KEPT_VARIABLES}
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        try:
            process = await asyncio.create_subprocess_exec(
                *("git", "-C", str(self.folder), *settings, *arguments),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env={**inherited, **_VARIABLES, **self.variables},
                pass_fds=() if self.lock is None else (self.lock,),
                start_new_session=True,  # Ctrl-C is for us to handle
            )
        except OSError as error:
            raise GitError(f"git can't be started: {error}. Rules need git 2.36 or later on the PATH.") from None
        try:
            output, complaint = await process.communicate(stdin)
        except asyncio.CancelledError:  # the loop is closing
            if process.returncode is None:
                process.terminate()
            await process.communicate()
            raise
        return await process.wait(), output, complaint.decode(errors="replace").strip()


async def to_the_end[T](work: Coroutine[Any, Any, T]) -> T:
    """If the caller is cancelled, let the work finish first."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with CancelScope(shield=True):
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
        raise


def decode(output: bytes) -> str:
    return output.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def quoted(path: str) -> str:
    """For the commands that read paths by the line."""
    return '"' + re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", path) + '"'
