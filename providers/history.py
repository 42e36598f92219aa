"""Make a history that another model wrote acceptable to this one."""

import re
from hashlib import blake2b
from typing import Any

from crewrt.llm.messages import Message, ToolCall

OPENING = "(The conversation so far follows.)"
"""Stands in for a first user turn, which some protocols demand and a trimmed history may lack."""
UNSIGNED = "skip_thought_signature_validator"
"""Gemini refuses a call with no thought signature, but takes this word for one that it did not write."""

_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


def with_legal_ids(messages: list[Message], legal: re.Pattern[str]) -> list[Message]:
    """Replace call ids that are malformed or used before, the same way each time, so that prefixes stay cached."""
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    result = []
    for index, message in enumerate(messages):
        sent = message
        if calls := message.get("tool_calls"):
            ids = [call["id"] for call in calls]
            renamed = {old: _new_id(index, old) for old in ids if old in seen or not legal.fullmatch(old)}
            seen.update(ids)
            if renamed:
                sent = {**message, "tool_calls": [{**c, "id": renamed.get(c["id"], c["id"])} for c in calls]}
        elif renamed and message.get("tool_call_id") in renamed:
            sent = {**message, "tool_call_id": renamed[message["tool_call_id"]]}
        result.append(sent)
    return result


def _new_id(index: int, old: str) -> str:
    return blake2b(f"{index}:{old}".encode(), digest_size=5).hexdigest()[:9]  # legal everywhere


def calls_of(message: Message) -> list[ToolCall]:
    return [
        ToolCall.parse(call["function"]["name"], call["function"].get("arguments"), call["id"])
        for call in message.get("tool_calls") or ()
    ]


def share_out(text: str, layout: list[dict[str, Any]]) -> tuple[list[tuple[dict[str, Any], str]], str]:
    """Each slot with its text, and what is left over. If a hook has changed the text, one slot gets all of it."""
    as_written = sum(slot.get("length", 0) for slot in layout) == len(text)
    shares, start = [], 0
    for slot in layout:
        end = start if "length" not in slot else start + slot["length"] if as_written else len(text)
        shares.append((slot, text[start:end]))
        start = end
    return shares, text[start:]


def inline_data(url: str) -> tuple[str, str] | None:
    """The media type and the base64 text of a data URL."""
    found = _DATA_URL.match(url)
    return (found[1], url[found.end() :]) if found else None
