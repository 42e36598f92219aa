"""Write text from users and models to a terminal."""

import re
import sys
from contextlib import suppress
from typing import TextIO

_DROPPED = re.compile(r"\r(?=\n)|[\x1b\u202a-\u202e\u2066-\u2069]")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Take out what would steer a terminal. A character that may part words, such as a form feed, leaves a space."""
    return _CONTROL_CHARACTERS.sub(" ", _DROPPED.sub("", text))


def write(text: str, stream: TextIO | None = None) -> None:
    """Write and flush. It never raises, whatever the console's encoding or state."""
    stream = stream or sys.stdout
    with suppress(OSError, ValueError, AttributeError):
        encoding = stream.encoding or "utf-8"
        stream.write(printable(text).encode(encoding, "replace").decode(encoding))
        stream.flush()


def shorten(value: object, width: int = 160) -> str:
    line = " ".join(str(value)[: width * 4].split())
    return line if len(line) <= width else line[: width - 3] + "..."
