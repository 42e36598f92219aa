"""Stop reading an MCP server's message at a limit. The SDK has an option only for server-sent events."""

import codecs
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2

from crewrt.json_size import JsonSize

LARGEST_MESSAGE = 32 * 2**20
MOST_VALUES = 1_000_000
MOST_TOOLS = 10_000
LIMITED_UTF8 = "crewrt_mcp_utf8"
"""The encoding is the one place where the SDK shows a child's output before it has gathered a whole line."""

on_excess: ContextVar[Callable[[str], None]] = ContextVar("on_excess")
"""Is told which limit was passed. A connection sets it in its own task, which starts the one that reads the child."""

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


def excess(size: JsonSize) -> str | None:
    if size.bytes > LARGEST_MESSAGE:
        return f"over the limit of {LARGEST_MESSAGE >> 20} MB"
    return f"over the limit of {MOST_VALUES:,} JSON values" if size.values > MOST_VALUES else None


def _check(size: JsonSize, report: Callable[[str], None], stop: type[Exception]) -> None:
    if problem := excess(size):
        report(problem)
        raise stop(problem)


async def limit_response(report: Callable[[str], None], response: httpx2.Response) -> None:
    """A hook for the HTTP client. It counts after unpacking, and each event of a stream by itself."""
    read = response.aiter_bytes
    is_streamed = response.is_success and response.request.method != "DELETE"  # other bodies may be read whole
    has_events = is_streamed and response.headers.get("content-type", "").lower().startswith("text/event-stream")

    async def limited(chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        size, tail = JsonSize(), b""
        async with aclosing(read(chunk_size)) as pieces:
            async for piece in pieces:
                parts = _EVENT_END.split(tail + piece) if has_events else [tail + piece]
                for index, part in enumerate(parts):
                    size = JsonSize().add(part) if index else size.add(part[len(tail) :])
                    _check(size, report, httpx2.SSEError)  # the SDK then fails the request, and does not resume
                tail = parts[-1][-2:]  # a read may cut the blank line that ends an event
                yield piece

    response.aiter_bytes = limited  # type: ignore[method-assign]


class _LimitedLines(codecs.BufferedIncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._line = JsonSize()

    def _buffer_decode(self, data: Any, errors: str, final: bool) -> tuple[str, int]:
        text, used = codecs.utf_8_decode(data, errors, final)
        end, newline, rest = data[:used].partition(b"\n")
        _check(self._line.add(end), on_excess.get(), anyio.ClosedResourceError)  # the SDK then ends the session
        if newline:  # a whole line inside one read is far below the limits
            self._line = JsonSize().add(rest.rpartition(b"\n")[2])
        return text, used


_UTF8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF8.encode, _UTF8.decode, incrementaldecoder=_LimitedLines, name=LIMITED_UTF8)
codecs.register({LIMITED_UTF8: _CODEC}.get)
