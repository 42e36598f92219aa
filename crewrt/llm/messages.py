"""What goes to a model and what comes back, whatever the provider."""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict

from pydantic_core import from_json, to_json

from crewrt.errors import ConfigurationError
from crewrt.json_size import MOST_VALUES, has_too_many_values
from crewrt.runtime.scope import TextKind
from crewrt.usage import UsageMetrics


class Message(TypedDict):
    """A Chat Completions message, with two keys of our own that are never sent as they are."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Any
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    is_error: NotRequired[bool]
    native: NotRequired[dict[str, Any]]
    """Opaque data, such as signed reasoning, that goes back only to the endpoint and model in its `origin`."""


def new_call_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral takes nine letters or digits, and nothing else


@dataclass(slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=new_call_id)
    problem: str | None = None
    """Why the arguments could not be read. Such a call is never run."""

    @classmethod
    def parse(cls, name: str, arguments: Any, call_id: str | None, *, cut_off: bool = False) -> Self:
        call = cls(str(name), {}, str(call_id or new_call_id()))
        if isinstance(arguments, str):
            text = arguments.strip()
            if not text and cut_off:
                call.problem = _CUT_OFF
            elif has_too_many_values(text.encode(errors="replace")):
                call.problem = f"The arguments are over the limit of {MOST_VALUES:,} JSON values. Send less at a time."
            elif text not in _NO_ARGUMENTS:
                try:
                    arguments = from_json(text, allow_inf_nan=False)
                except ValueError as error:
                    call.problem = _CUT_OFF if cut_off else f"The arguments are not valid JSON: {error}."
            if call.problem or text in _NO_ARGUMENTS:
                return call
        if isinstance(arguments, dict):
            call.arguments = arguments
        elif arguments is not None:
            call.problem = "The arguments must be a JSON object."
        return call


_NO_ARGUMENTS = frozenset({"", "{}", "null", '""', '{}""', '{} ""', "{}{}"})
_CUT_OFF = "The call was cut off by the output token limit, so it was not run. Send less at a time."


@dataclass(slots=True)
class Reply:
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    usage: UsageMetrics = field(default_factory=UsageMetrics)
    """As the provider reported it: all zero if it did not."""
    finish_reason: str | None = None
    """`stop`, `tool_calls` or `length`, or else the provider's own word."""
    reasoning: str = ""
    refusal: str = ""
    native: dict[str, Any] | None = None

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": to_json(c.arguments).decode()},
                }
                for c in self.tool_calls
            ]
        if self.native:
            message["native"] = self.native
        return message

    def to_record(self) -> dict[str, Any]:
        fields = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        fields["usage"] = self.usage.model_dump(exclude_defaults=True)
        return fields

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        calls = [ToolCall(**call) for call in record.get("tool_calls", ())]
        return cls(**{**record, "tool_calls": calls, "usage": UsageMetrics(**record["usage"])})


@dataclass(frozen=True, eq=False)
class Schema:
    """A named JSON Schema: the parameters of a tool, or the shape of an answer."""

    name: str
    description: str
    parameters: dict[str, Any]
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, repr=False)

    def derive(self, convert: Callable[[Schema], Any]) -> Any:
        """`convert(self)`, worked out once."""
        if convert not in self._derived:
            self._derived[convert] = convert(self)
        return self._derived[convert]

    def as_function(self) -> dict[str, Any]:
        """The tool's definition in OpenAI's form."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(slots=True)
class Request:
    messages: list[Message]
    tools: Sequence[Schema] = ()
    tool_choice: str | None = None
    """`none` forbids calls; `tools` then only explains those in the history."""
    output: Schema | None = None
    parallel_tool_calls: bool | None = None
    """False asks for at most one call a reply. None leaves it to the provider."""


class Listener(Protocol):
    """Takes a reply as it arrives."""

    def __call__(self, kind: TextKind, texts: Sequence[str]) -> Awaitable[None]: ...


class Provider(Protocol):
    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        """Make one attempt, as a stream if there is a listener. Raise `LLMError` on failure."""


class Conversation:
    """Messages that only grow, so their digest costs the same on each turn."""

    __slots__ = ("_digest", "_digested", "messages")

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self._digest: blake2b | None = None
        self._digested = 0

    def digest(self) -> str:
        if self._digest is None:
            self._digest = blake2b(digest_size=12)
        for message in self.messages[self._digested :]:
            self._digest.update(to_json(message))
        self._digested = len(self.messages)
        return self._digest.hexdigest()


def as_messages(given: str | Iterable[Mapping[str, Any]]) -> list[Message]:
    """Check and copy what a user passed: text, or a list of messages."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list | tuple) or not given:
        raise ConfigurationError("Pass text, or a list of messages such as [{'role': 'user', 'content': 'Hi'}].")
    messages: list[Any] = []
    unanswered: set[str] = set()
    for index, message in enumerate(given):
        role = message.get("role") if isinstance(message, Mapping) else None
        if role not in ("system", "developer", "user", "assistant", "tool"):
            raise ConfigurationError(f"Message {index} needs a role: system, user, assistant or tool.")
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and role == "assistant"):
            raise ConfigurationError(f"Message {index} needs a content, as text or a list of parts.")
        if isinstance(content, list):
            content = [_checked_part(part, index) for part in content]
        if role == "tool":
            if message.get("tool_call_id") not in unanswered:
                raise ConfigurationError(f"Message {index} is a tool result without its call. Keep or drop both.")
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            break
        else:
            unanswered = {call.get("id") for call in message.get("tool_calls") or ()}
        messages.append({**message, "role": "system" if role == "developer" else role, "content": content or ""})
    if unanswered:
        raise ConfigurationError(f"The tool calls {sorted(map(str, unanswered))} have no results. Keep or drop both.")
    return messages


def _checked_part(part: Any, index: int) -> dict[str, Any]:
    """Bare text and a bare image URL get their usual form. A vendor's own kind of part passes as it is."""
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"type": "image_url", "image_url": str(url)}:
            return {**part, "image_url": {"url": url}}
        case (
            {"type": "text", "text": str()}
            | {"type": "image_url", "image_url": {"url": str()}}
            | {"type": "file", "file": {"file_data": str()} | {"file_id": str()}}
            | {"type": "input_audio", "input_audio": {"data": str(), "format": str()}}
        ):
            return dict(part)
        case {"type": "text" | "image_url" | "file" | "input_audio"}:
            pass
        case {} if isinstance(part.get("text", ""), str):
            return dict(part)
    raise ConfigurationError(
        f"Message {index} has a malformed part. Write {{'type': 'text', 'text': ...}}, "
        "{'type': 'image_url', 'image_url': {'url': ...}}, {'type': 'file', 'file': {'file_data' or 'file_id': ...}} "
        "or {'type': 'input_audio', 'input_audio': {'data': ..., 'format': ...}}."
    )


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n\n".join(text for part in content if (text := part.get("text")))
    return content or ""
