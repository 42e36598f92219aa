"""Make a request fit a context window, without changing the conversation that it comes from."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, compress, count, islice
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


def room_in(window: int, max_tokens: int | None) -> int:
    """The characters left for a request. Text varies in how it packs into tokens, so a tenth of the window is free."""
    return int((window * 0.9 - (max_tokens or window / 4)) * CHARACTERS_A_TOKEN)


def size_of(messages: Sequence[Message], tools: Sequence[Schema] = ()) -> int:
    """In characters."""
    return sum(map(_size, messages)) + sum(tool.derive(_schema_size) for tool in tools)


def fit(messages: list[Message], limit: int, follow_ups: int = 0) -> list[Message]:
    """Shorten the longest messages first, then drop the oldest turns, and only then cut the current request.

    That request is a user's message with the `follow_ups` that have come after it, such as a guardrail's feedback.
    """
    if all(size <= limit for size in accumulate(map(_size, reversed(messages)))):
        return messages
    roles = list(map(itemgetter("role"), messages))
    backwards = range(len(roles) - 1, -1, -1)
    request = set(islice((index for index in backwards if roles[index] == "user"), follow_ups + 1))
    latest = next(index for index in backwards if roles[index] != "tool")
    kept = {*compress(count(), map("system".__eq__, roles)), *range(latest, len(roles))}
    if roles[0] == "user":  # with no system role, the instructions are in it
        kept.add(0)
    kept -= request
    asked = [messages[index] for index in request]
    room, share = limit - _least_size(messages, kept), size_of(asked)
    # With no room for even a stub of it, a cut would not help. The provider may yet take the request whole.
    so_far = set(range(min(request, default=latest), len(roles))) - request
    for_work = _size_up_to(room // 2, (messages[index] for index in so_far))
    is_cut = SHORTEST_CUT <= room < share + for_work
    if is_cut:
        share = room - for_work
    first = [roles.index("user")] if request and not is_cut else []
    turns = chain([first], _turns_from_the_end(roles, min(request) if is_cut else 0))
    results = [messages[index] for index in range(latest + 1, len(roles))]  # the model has yet to read these
    least = _least_size(messages, range(latest + 1, len(roles)))
    reserve = min(size_of(results) - least, max(room - share, 0) // 2)
    room -= share + reserve
    for turn in turns:
        fresh = set(turn) - kept - request
        if (room := room - _least_size(messages, fresh)) < 0:
            break
        kept |= fresh
    others = [messages[index] for index in kept]
    own_cap = _cap(asked, max(share, limit - size_of(others))) if is_cut else share
    limit -= size_of([_shortened(message, own_cap) for message in asked])
    results_cap = max(_cap(others, limit), _cap(results, least + reserve))
    results = [_shortened(message, results_cap) for message in results]
    cap = _cap([messages[index] for index in kept if index <= latest], limit - size_of(results))
    earlier = sorted(index for index in kept | request if index <= latest)
    return [*(_shortened(messages[index], own_cap if index in request else cap) for index in earlier), *results]


def _turns_from_the_end(roles: list[str], oldest: int) -> Iterable[Iterable[int]]:
    """Each call with its results. Only as many are read as fit, so the cost is the window's."""
    end = len(roles)
    for index in range(end - 1, oldest - 1, -1):
        if roles[index] != "tool":
            yield range(index, end)
            end = index


def _size_up_to(most: int, messages: Iterable[Message]) -> int:
    size = 0
    for size in accumulate(map(_size, messages)):
        if size >= most:
            return most
    return size


def _least_size(messages: list[Message], indexes: Iterable[int]) -> int:
    return size_of([_shortened(messages[index], SHORTEST_CUT) for index in indexes])


def _cap(messages: list[Message], limit: int) -> int:
    """The one length to cut them to that uses up the room."""
    lengths = sorted(len(text_of(message["content"])) for message in messages if message["role"] != "system")
    room, cap = limit - size_of(messages) + sum(lengths), SHORTEST_CUT
    for index, length in enumerate(lengths):
        cap = max(room // (len(lengths) - index), SHORTEST_CUT)
        if length > cap:
            break
        room -= length
    return cap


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
