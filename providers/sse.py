"""Server-sent events whose data is JSON."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from crewrt.errors import LLMConnectionError, LLMError
from crewrt.json_size import MOST_VALUES, JsonSize

LARGEST_EVENT = 64 * 2**20


class EventReader:
    """Feed it bytes as they arrive, in pieces of any size. `done` says that `[DONE]` came."""

    __slots__ = ("_buffer", "done", "other", "seen_data")

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.done = False
        self.seen_data = False
        self.other = bytearray()
        """All that came, while none of it was an event: a server may answer a stream request with a plain body."""

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        if not buffer and data.endswith(b"\n\n"):
            return self._parse(data)
        start = max(len(buffer) - 2, 0)
        buffer += data
        end = buffer.rfind(b"\n\n", start)
        if end < 0:
            end = max(buffer.rfind(b"\n\r\n", start), buffer.rfind(b"\r\r", start))
        if end < 0:
            if len(buffer) > LARGEST_EVENT:
                raise LLMConnectionError(f"The server sent an event of over {LARGEST_EVENT >> 20} MB.")
            return []
        block = bytes(buffer[: end + 2])
        del buffer[: end + 2]
        return self._parse(block)

    def close(self) -> list[Any]:
        """Read a last event that had no blank line after it. Half an event is left for the caller to miss."""
        try:
            return self._parse(bytes(self._buffer))
        except LLMConnectionError:
            return []

    def _parse(self, block: bytes) -> list[Any]:
        if not self.seen_data:
            block = block.removeprefix(b"\xef\xbb\xbf")
        if len(block) > MOST_VALUES:  # a line costs as much as a value
            _check_values(JsonSize().add(block).values + max(block.count(b"\n"), block.count(b"\r")))
        lines = block.splitlines()
        payloads = [line[5:] for line in lines if line and line.startswith(b"data:")]
        if not payloads:
            if not self.seen_data and len(self.other) < LARGEST_EVENT:
                self.other += block
            return []
        self.seen_data = True
        if payloads[-1].strip() == b"[DONE]":
            self.done = True
            payloads.pop()
        if b"event: error" not in lines and b"event:error" not in lines:
            try:  # one call for all the events of a network read
                events: list[Any] = from_json(b"[" + b",".join(payloads) + b"]", cache_strings="keys")
            except ValueError:
                pass
            else:
                if len(events) == len(payloads):
                    return events
        return self._parse_one_by_one(lines)

    def _parse_one_by_one(self, lines: list[bytes]) -> list[Any]:
        events: list[Any] = []
        name, data = b"", []
        for line in (*lines, b""):
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value)
            elif field == b"event":
                name = value.strip()
            elif not line:
                for payload in _payloads(data):
                    if payload == b"[DONE]":
                        self.done = True
                    elif payload:
                        events.append(_decode(payload, name))
                name, data = b"", []
        return events


def _payloads(lines: list[bytes]) -> list[bytes]:
    """An event's lines are one value, unless the first is whole: some servers leave out the blank line."""
    if len(lines) > 1:
        with suppress(ValueError):
            parse_json(lines[0])
            return [line.strip() for line in lines]
    return [b"\n".join(lines).strip()]


def parse_json(data: bytes) -> Any:
    """Raise `ValueError` for what is not JSON, which may be a reply that was cut off."""
    if len(data) > MOST_VALUES:
        _check_values(JsonSize().add(data).values)
    try:
        try:
            return from_json(data)
        except ValueError:  # a token limit can cut a character in half, which only the standard parser lets pass
            lenient = json.loads(data.decode(errors="replace"))
            return from_json(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    except (RecursionError, ValueError) as error:
        if isinstance(error, ValueError) and "recursion limit" not in str(error):
            raise
    raise LLMError("The server sent JSON that is nested over the limit of 200 levels. Ask for a flatter answer.")


def _check_values(count: int) -> None:
    if count > MOST_VALUES:
        raise LLMError(f"The server sent JSON over the limit of {MOST_VALUES:,} values. Ask for less.")


def _decode(payload: bytes, name: bytes) -> Any:
    try:
        event = parse_json(payload)
    except ValueError as error:
        if name not in (b"", b"message") and not name.startswith((b"content_block", b"message_", b"response.")):
            return {"error": payload.decode(errors="replace")} if name == b"error" else {}
        raise LLMConnectionError(f"The stream holds an event that is not JSON ({error}).", retryable=True) from None
    already_wrapped = isinstance(event, dict) and event.get("error")
    return {"error": event} if name == b"error" and not already_wrapped else event
