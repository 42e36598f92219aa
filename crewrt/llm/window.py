"""Make a request fit a context window, without changing the conversation that it comes from."""

from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import itemgetter

from crewrt.llm.messages import Message, Schema, text_of

CHARACTERS_A_TOKEN = 4
SHORTEST_CUT = 400
"""No message is cut to fewer characters than this; the oldest turns are dropped instead."""


def clip(text: str, limit: int) -> str:
    """Keep the start and the end, and say what is missing between them."""
    if len(text) <= limit:
        return text
    marker = f"\n[... truncated: part of {len(text):,} characters is left out here ...]\n"
    kept = max(limit - len(marker), 0)
    return text[: kept - kept // 3] + marker + text[len(text) - kept // 3 :]


def size_of(messages: Sequence[Message], tools: Sequence[Schema] = ()) -> int:
    """In characters."""
    return sum(map(_size, messages)) + sum(tool.derive(_schema_size) for tool in tools)


def fit(messages: list[Message], limit: int) -> list[Message]:
    """Shorten the longest messages first. If that is not enough, drop the oldest turns, each call with its results."""
    if all(size <= limit for size in accumulate(map(_size, reversed(messages)))):
        return messages
    kept = _without_oldest(messages, limit)
    lengths = sorted(len(text_of(message["content"])) for message in kept if message["role"] != "system")
    room = limit - size_of(kept) + sum(lengths)
    cap = SHORTEST_CUT
    for index, length in enumerate(lengths):  # the one cap that uses up the room
        cap = max(room // (len(lengths) - index), SHORTEST_CUT)
        if length > cap:
            break
        room -= length
    return [_shortened(message, cap) for message in kept]


def _without_oldest(messages: list[Message], limit: int) -> list[Message]:
    """The system prompt, the first and the last request, and the latest turn always stay."""
    roles = list(map(itemgetter("role"), messages))
    backwards = range(len(roles) - 1, -1, -1)
    users = [roles.index("user"), len(roles) - 1 - roles[::-1].index("user")] if "user" in roles else []
    latest = next(index for index in backwards if roles[index] != "tool")
    kept = {*users, *compress(count(), map("system".__eq__, roles)), *range(latest, len(roles))}
    room, end = limit - size_of([_shortened(messages[index], SHORTEST_CUT) for index in kept]), len(roles)
    for index in (index for index in backwards if roles[index] != "tool"):  # from the end, so the cost is the window's
        turn, end = set(range(index, end)) - kept, index
        room -= size_of([_shortened(messages[each], SHORTEST_CUT) for each in turn])
        if room < 0:
            break
        kept |= turn
    return [messages[index] for index in sorted(kept)]


def _shortened(message: Message, cap: int) -> Message:
    content = message["content"]
    if message["role"] == "system" or len(text_of(content)) <= cap:
        return message
    if isinstance(content, str):
        return {**message, "content": clip(content, cap)}
    others = [part for part in content if "text" not in part]
    return {**message, "content": [{"type": "text", "text": clip(text_of(content), cap)}, *others]}


def _size(message: Message) -> int:
    calls = message.get("tool_calls") or ()
    return len(text_of(message["content"])) + sum(len(str(call["function"])) for call in calls)


def _schema_size(tool: Schema) -> int:
    return len(str(tool.as_function()))
