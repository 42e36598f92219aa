"""A run's events as clients get them. Fields are sent only if they are listed here."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from crewrt import events
from crewrt.console import shorten
from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.scope import Pieces
from crewrt.runtime.step import describe
from crewrt.runtime.values import as_shown

TEXT, REASONING = "llm_stream_chunk", "llm_thinking_chunk"

_PLACE = ("run_id", "path", "parent", "time", "agent_role", "task_index")
_NAMES = {"crew_name", "flow_name", "method_name", "model", "tool_name", "from_agent", "to_agent"}
_COUNTS = {"usage", "finish_reason", "attempt", "delay", "success", "retry_count", "from_cache"}
_FOR_ALL = frozenset({*_NAMES, *_COUNTS, "message", "feedback", "request", "error"})
_RESULTS = frozenset({"tool_args", "output"})
_DETAILS = frozenset({"reason", "inputs", "result", "query", "guardrail"})
# What these hold may yet be changed or rejected. Text reaches clients as chunks, once it has passed.
_DRAFTS = {"llm_guardrail_completed": "result", "agent_execution_completed": "output"}


@dataclass(slots=True)
class Entry:
    """One event, or one for each of the `texts` that a network read brought."""

    type: str
    path: str
    data: str
    """JSON. With `texts`, it stops where each text's value begins."""
    texts: Any = ()
    first_id: int = 0

    @classmethod
    def of(cls, type: str, /, **fields: Any) -> Entry:
        return cls(type, fields.get("path", ""), _dumps({"type": type, **fields}))

    @classmethod
    def of_texts(cls, type: str, texts: Sequence[str], **fields: Any) -> Entry:
        return cls(type, fields["path"], _dumps({"type": type, **fields})[:-1] + ',"chunk":', texts)

    @property
    def count(self) -> int:
        return len(self.texts) or 1

    def since(self, first_id: int) -> Entry:
        skipped = max(first_id - self.first_id, 0)
        return Entry(self.type, self.path, self.data, self.texts[skipped:], self.first_id + skipped)

    def fields(self) -> dict[str, Any]:
        return json.loads(self.data + '""}' if self.texts else self.data)  # type: ignore[no-any-return]

    def as_json(self) -> list[str]:
        return [f"{self.data}{quote(text)}}}" for text in self.texts] or [self.data]

    def as_sse(self) -> str:
        if not self.texts:
            return f"id: {self.first_id}\nevent: {self.type}\ndata: {self.data}\n\n"
        middle = f"\nevent: {self.type}\ndata: {self.data}"
        return "".join([f"id: {id}{middle}{quote(text)}}}\n\n" for id, text in enumerate(self.texts, self.first_id)])


class Encoder:
    """For one run. `detailed` adds what only its developers should see."""

    def __init__(self, *, detailed: bool) -> None:
        self.detailed = detailed
        self._heads: dict[tuple[str, str], Entry] = {}

    def pieces(self, pieces: Pieces) -> Entry:
        scope = pieces.scope
        if (head := self._heads.get((scope.path, pieces.kind))) is None:
            kind, place = TEXT if pieces.kind == "text" else REASONING, self._place(scope.place())
            head = self._heads[scope.path, pieces.kind] = Entry.of_texts(kind, (), **place)
        return Entry(head.type, head.path, head.data, pieces.texts)

    def event(self, event: events.BaseEvent) -> Entry:
        values = event.__dict__
        fields = self._place(values)
        names = _names(type(event), self.detailed, self.detailed or not is_inside_a_check(event.parent))
        for name in names:
            if (value := values[name]) is not None:
                fields[name] = value if type(value) in (str, int, bool) else as_shown(value)
        if "request" in names and isinstance(values["request"], HumanRequest):
            fields["request"] = shown_request(values["request"])
        if values.get("is_draft") and isinstance(event, events.ToolUsageFinishedEvent) and "output" in fields:
            fields["output"] = ""
        if "error" in fields and not self.detailed:
            fields["error"] = "It failed."
        if (task := values.get("task")) and task.name:
            fields["task_name"] = task.name
        kind = "_".join(event.type.split())
        try:
            return Entry.of(kind, **fields)
        except ValueError, RecursionError:  # an observer must not break its run
            return Entry.of(kind, **self._place(values))

    def _place(self, values: dict[str, Any]) -> dict[str, Any]:
        place = {name: value for name in _PLACE if (value := values.get(name)) is not None}
        if self.detailed and (task := values.get("task_name")):  # without a name, it is the task's prompt
            place["task_name"] = shorten(task, 80)
        return place


@cache
def _names(cls: type[events.BaseEvent], detailed: bool, with_results: bool) -> tuple[str, ...]:
    own = [name for name in cls.model_fields if name not in events.BaseEvent.model_fields]
    if not cls.__module__.startswith("crewrt."):  # the app's own event
        return tuple(name for name in own if not cls.model_fields[name].exclude)
    allowed = _FOR_ALL | (_RESULTS if with_results else frozenset()) | (_DETAILS if detailed else frozenset())
    draft = _DRAFTS.get(cls.model_fields["type"].default.removeprefix("lite_"))
    return tuple(name for name in own if name in allowed and name != draft)


def is_inside_a_check(parent: str | None) -> bool:
    """What runs inside a tool, a model call's hook or a guardrail may show what is then redacted or rejected."""
    return any(key in (parent or "") for key in ("/tool:", "/llm:", "/guardrail:"))


def shown_request(request: HumanRequest) -> dict[str, Any]:
    return request.model_dump(exclude={"callback_info"}, exclude_none=True)


def shown_requests(requests: Iterable[HumanRequest]) -> list[dict[str, Any]]:
    return [shown_request(request) for request in requests]


def shown_error(error: BaseException | str, *, detailed: bool) -> str:
    """An exception's text may hold an address, a query or a key."""
    text = error if isinstance(error, str) else describe(error)
    return text if detailed else f"{text.partition(':')[0]}: The run failed. The server's log has the cause."


# ASCII, so that no text can break a line in any client's parser.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
