"""Read a reply, whole or as it arrives, without letting the server decide how much memory that takes."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from crewrt.errors import LLMError
from crewrt.llm.messages import Listener, Reply, ToolCall
from crewrt.providers.failures import ErrorInReply, cut_off
from crewrt.providers.sse import EventReader, parse_json
from crewrt.providers.transport import Exchange, TransportError
from crewrt.usage import UsageMetrics

LARGEST_BODY = 64 * 2**20
LARGEST_STREAM = 256 * 2**20
"""A stream wraps each token in some 300 bytes."""
LARGEST_ERROR = 2**20
RACING = 2_000
"""Past this many chunks a second, a read for each would cost more than all the work on them."""
GATHER_SECONDS = 0.001
BAD_SHAPE = (AttributeError, KeyError, TypeError, ValueError)
"""What reading a reply of another protocol raises."""


class Assembler(ABC):
    """Builds one reply from a whole body, or from the events of a stream."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.complete = False
        """The reply has been marked as finished."""
        self.closed = False
        """No more events will come."""

    @abstractmethod
    def read_body(self, body: Any) -> None: ...

    @abstractmethod
    def read_events(self, events: list[Any]) -> None: ...

    @abstractmethod
    def usage(self) -> UsageMetrics | None: ...

    @abstractmethod
    def reply(self) -> Reply: ...

    def _reply_with(
        self, calls: list[ToolCall], finish: str | None, refusal: str, native: dict[str, Any] | None
    ) -> Reply:
        """Add the text, reasoning and usage that were read. `native` is what goes back to this origin alone."""
        text, reasoning, usage = "".join(self.text), "".join(self.reasoning), self.usage() or UsageMetrics()
        return Reply(
            text, calls, usage, finish, reasoning, refusal, {"origin": self.origin, **native} if native else None
        )


def usage_of(
    prompt: int, completion: int, *, cached: int | None, written: int | None, reasoning: int | None
) -> UsageMetrics:
    return UsageMetrics(
        total_tokens=prompt + completion,
        prompt_tokens=prompt,
        completion_tokens=completion,
        cached_prompt_tokens=cached or 0,
        cache_creation_tokens=written or 0,
        reasoning_tokens=reasoning or 0,
        successful_requests=1,
    )


async def read_body(response: Exchange, who: str) -> bytes:
    """The start of an error says enough, so the rest is left unread. A reply must be whole."""
    content, size = response.content, 0
    pieces: list[bytes] = []
    while not content.at_eof():
        pieces.append(piece := await content.readany())
        size += len(piece)
        if size > LARGEST_ERROR and response.status >= 300:
            break
        if size > LARGEST_BODY:
            raise _too_large(who, LARGEST_BODY)
    return b"".join(pieces)


def read_whole(data: bytes, assembler: Assembler, who: str) -> None:
    body = json_or_text(data)
    if isinstance(body, dict) and not body.get("error"):
        assembler.read_body(body)
    elif isinstance(body, list) and body and all(isinstance(c, dict) and "candidates" in c for c in body):
        assembler.read_events(body)  # Gemini's stream, through a gateway that drops `alt=sse`
    elif not isinstance(body, str):
        with suppress(ErrorInReply, *BAD_SHAPE):
            assembler.read_body(body)  # for the usage beside the error
        raise ErrorInReply(body)
    elif re.search(rb"(?m)^data:", data):  # some servers stream whatever was asked
        reader = EventReader()
        assembler.read_events(reader.feed(data) + reader.close())
        if not (reader.done or assembler.complete):
            raise cut_off(who)
    elif any(start.startswith(body.strip()[: len(start)]) for start in ("{", "data:", "event:", ":")):
        raise cut_off(who)
    else:
        raise LLMError(f"{who} did not answer in JSON, but with {body[:200]!r}. Check base_url.")


async def read_stream(response: Exchange, assembler: Assembler, listener: Listener, who: str) -> None:
    reader, text, reasoning = EventReader(), assembler.text, assembler.reasoning
    content, read_at = response.content, 0.0
    sent_text = sent_reasoning = 0
    while True:
        data, had, last_read_at = await content.readany(), sent_text + sent_reasoning, read_at
        read_at = time.monotonic()
        if content.total_bytes > LARGEST_STREAM:
            raise _too_large(who, LARGEST_STREAM)
        try:
            assembler.read_events(reader.feed(data) if data else reader.close())
        finally:  # what came before an error is still delivered
            if len(reasoning) > sent_reasoning:
                fresh, sent_reasoning = reasoning[sent_reasoning:], len(reasoning)
                await listener("reasoning", _only_text(fresh))
            if len(text) > sent_text:
                fresh, sent_text = text[sent_text:], len(text)
                await listener("text", _only_text(fresh))
        if not data or reader.done or assembler.closed:
            break
        if sent_text + sent_reasoning - had > RACING * (read_at - last_read_at) and had > 20:
            await response.let_data_gather(GATHER_SECONDS)
    if not reader.seen_data:
        read_whole(bytes(reader.other), assembler, who)
        return
    if not (reader.done or assembler.complete):
        raise cut_off(who)
    if not content.at_eof():  # the body's own end frees the connection for reuse, but is not worth a long wait
        with suppress(*TransportError):
            async with asyncio.timeout(0.1):
                while await content.readany():
                    pass


def json_or_text(data: bytes) -> Any:
    try:
        return parse_json(data)
    except ValueError:
        return data.decode(errors="replace")


def _only_text(pieces: list[str]) -> list[str]:
    "".join(pieces)  # the fastest check: it raises TypeError if the server sent anything else
    return pieces


def _too_large(who: str, limit: int) -> LLMError:
    return LLMError(f"{who} sent a reply over the limit of {limit >> 20} MB. Ask for less, and check base_url.")
