"""OpenAI Chat Completions, as OpenAI and the many compatible servers speak it."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from crewrt.errors import LLMError
from crewrt.llm.messages import Message, Reply, Request, Schema, ToolCall
from crewrt.llm.model import LLM
from crewrt.llm.registry import Vendor
from crewrt.providers.failures import ErrorInReply
from crewrt.providers.history import UNSIGNED, with_legal_ids
from crewrt.providers.openai_style import FILTERED, OpenAIStyle, as_format
from crewrt.providers.replies import Assembler, usage_of
from crewrt.usage import UsageMetrics

LONGEST_ID = 40

_OPENAI_ID, _MISTRAL_ID = re.compile(f".{{1,{LONGEST_ID}}}"), re.compile(r"[A-Za-z0-9]{9}")
_OPEN, _CLOSE = "<think>", "</think>"
_LONGEST_LEAD = 1000
"""How much white space may come before a think block."""
_MOST_TESTS = 20
"""How often a call's arguments are parsed to see if they are whole. Only `}{` inside a string makes that fail."""


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Any = None
    tests: int = 0

    def is_followed_by(self, name: str, arguments: str) -> bool:
        """With no id to go by, another call has another name, or opens its arguments after these are whole."""
        if name != self.name:
            return True
        if not arguments.lstrip().startswith("{") or self.tests == _MOST_TESTS:
            return False
        last = next((piece for piece in reversed(self.arguments) if not piece.isspace()), "")
        if not last.rstrip().endswith(("}", "null", '""')):
            return False
        self.tests += 1
        return not ToolCall.parse(name, "".join(self.arguments), "-").problem


class ChatAssembler(Assembler):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._by_id: dict[str, _PartialCall] = {}
        self._usage: dict[str, Any] = {}
        self._finish: str | None = None
        self._refusal: list[str] = []
        self._echo: dict[str, Any] = {}
        self._detail_pieces: dict[tuple[int, str], list[str]] = {}
        self._held: str | None = ""
        """The start of the content while it may be, or is, an inline think block; None once past that."""
        self._thinking = self._thought = False

    def read_body(self, body: Any) -> None:
        self._usage = body.get("usage") or {}
        if not body.get("choices"):
            raise ErrorInReply(body)
        choice = body["choices"][0]
        if choice.get("error"):
            raise ErrorInReply(choice)
        self._finish = choice.get("finish_reason")
        self._read_delta(choice["message"], whole=True)

    def read_events(self, events: list[Any]) -> None:
        add_text = self.text.append
        for event in events:
            if type(event) is not dict:
                continue
            if usage := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
                self._usage.update({key: n for key, n in usage.items() if n is not None})
            if event.get("error") or event.get("object") == "error":
                raise ErrorInReply(event)
            for choice in event.get("choices") or ():
                if choice.get("index"):
                    continue
                if delta := choice.get("delta"):
                    content = delta.get("content")
                    if len(delta) == 1 and type(content) is str and content and self._held is None:
                        add_text(content)
                    else:
                        self._read_delta(delta, whole=False)
                if finish := choice.get("finish_reason"):
                    if choice.get("error"):
                        raise ErrorInReply(choice)
                    self._finish, self.complete = finish, True

    def _read_delta(self, delta: dict[str, Any], *, whole: bool) -> None:
        if thought := delta.get("reasoning_content"):
            self._echo["reasoning_content"] = True
        if (thought := thought or delta.get("reasoning")) and isinstance(thought, str):
            self.reasoning.append(thought)
        for detail in delta.get("reasoning_details") or ():
            self._read_reasoning_detail(detail, whole=whole)
            if not thought and detail.get("text"):
                self.reasoning.append(detail["text"])
        if content := delta.get("content"):
            self._read_content(content)
        if refusal := delta.get("refusal"):
            self._refusal.append(refusal)
        if extra := delta.get("extra_content"):
            self._echo["extra_content"] = extra
        for call in delta.get("tool_calls") or ():
            self._read_call(call, whole=whole)

    def _read_content(self, content: Any) -> None:
        if isinstance(content, str):
            self._read_text(content)
        elif isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
            for part in content:
                if part["type"] == "thinking":
                    inner = part.get("thinking") or ""
                    self.reasoning.append(
                        inner if isinstance(inner, str) else "".join(p.get("text", "") for p in inner)
                    )
                elif part["type"] == "text" and part.get("text"):
                    self._read_text(part["text"])
        else:  # JSON mode on servers that parse the answer for us
            self._read_text(to_json(content).decode())

    def _read_text(self, text: str) -> None:
        if self._held is None:
            self.text.append(text)
            return
        held = self._held + text
        if not (self._thinking or self._thought) and held.lstrip().startswith(_OPEN):
            held, self._thinking = held.lstrip().removeprefix(_OPEN), True
        if self._thinking:
            thought, closed, held = held.partition(_CLOSE)
            if not closed and (cut := thought.rfind("<", -len(_CLOSE))) >= 0:
                thought, held = thought[:cut], thought[cut:]
            if thought:
                self.reasoning.append(thought)
            self._thinking, self._thought = not closed, True
        if self._thought and not self._thinking:
            held = held.lstrip()
        may_open = not self._thought and len(held) < _LONGEST_LEAD and _OPEN.startswith(held.lstrip())
        if self._thinking or not held or may_open:
            self._held = held
        else:
            self._held = None
            self.text.append(held)

    def _read_reasoning_detail(self, detail: dict[str, Any], *, whole: bool) -> None:
        details = self._echo.setdefault("reasoning_details", [])
        last = details[-1] if details else {}
        continues = all(last.get(key) == detail.get(key) for key in ("type", "index")) and "data" not in detail
        if whole or not last or not continues:
            details.append(dict(detail))
            return
        for key, value in detail.items():
            if value and key in ("text", "summary"):
                self._detail_pieces.setdefault((len(details) - 1, key), [last.get(key) or ""]).append(value)
            elif value:
                last[key] = value

    def _read_call(self, delta: dict[str, Any], *, whole: bool) -> None:
        function, index, call_id = delta.get("function") or {}, delta.get("index"), delta.get("id")
        name, arguments = function.get("name"), function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else to_json(arguments).decode()
        call = self._by_index.get(index)
        if call and call_id and call.id and call_id != call.id:
            call = self._by_id.get(call_id)
        elif call and name and call.name and not (call_id and call.id) and call.is_followed_by(name, arguments):
            call = None
        if call is None or whole:
            call = _PartialCall()
            self._calls.append(call)
        self._by_index[index] = call
        call.id, call.name = call.id or call_id or "", call.name or name or ""
        if call_id:
            self._by_id.setdefault(call.id, call)
        call.extra = delta.get("extra_content") or call.extra
        if arguments:
            call.arguments.append(arguments)

    def usage(self) -> UsageMetrics | None:
        usage = self._usage
        if usage.get("prompt_tokens") is None and usage.get("completion_tokens") is None:
            return None
        prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        read, written = usage.get("prompt_tokens_details") or {}, usage.get("completion_tokens_details") or {}
        # Gemini and xAI count thinking in the total only.
        unlisted = max((usage.get("total_tokens") or 0) - prompt - completion, 0)
        return usage_of(
            prompt,
            completion + unlisted,
            cached=read.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
            written=read.get("cache_write_tokens"),
            reasoning=written.get("reasoning_tokens") or unlisted,
        )

    def reply(self) -> Reply:
        finish = self._finish
        if finish in ("error", "insufficient_system_resource", "network_error"):
            raise LLMError(f"The provider broke off its reply (finish reason {finish!r}). Try again.", retryable=True)
        if self._held:
            (self.reasoning if self._thinking else self.text).append(self._held)
        finish = "length" if finish == "model_length" else finish
        partials = [call for call in self._calls if call.name or call.arguments]
        calls = [
            ToolCall.parse(call.name, "".join(call.arguments), call.id, cut_off=finish == "length") for call in partials
        ]
        echo = self._echo
        for (index, key), pieces in self._detail_pieces.items():
            echo["reasoning_details"][index][key] = "".join(pieces)
        if echo.pop("reasoning_content", False):
            echo["reasoning_content"] = "".join(self.reasoning)
        if any(call.extra for call in partials):
            echo["calls"] = [call.extra for call in partials]
        refusal = "".join(self._refusal) or (FILTERED if finish == "content_filter" else "")
        return self._reply_with(calls, finish, refusal, echo)


class OpenAIChat(OpenAIStyle):
    assembler = ChatAssembler
    operation = "/chat/completions"

    def __init__(self, llm: LLM, vendor: Vendor, model: str) -> None:
        super().__init__(llm, vendor, model)
        is_mistral = vendor.name == "mistral" or (vendor.name in ("azure", "vllm") and "stral" in model.lower())
        self._is_mistral, self._is_openai = is_mistral, self.serves_openai_model()
        self._mend = _MENDS.get("mistral" if is_mistral else vendor.name)
        # These two report it unasked.
        self._asks_for_usage = vendor.name not in ("mistral", "cerebras") and self.takes_new_options()

    def serves_openai_model(self) -> bool:
        return self.vendor.name == "openai" and (
            self.remote.is_official or self.model.startswith(("gpt-", "o1", "o3", "o4"))
        )

    def sends_schema(self, output: Schema) -> bool:
        return self.vendor.name != "deepseek"  # it has only JSON mode

    def takes_new_options(self) -> bool:
        return True

    def settings(self, llm: LLM) -> dict[str, Any]:
        # A gateway in front of OpenAI needs the new name for OpenAI's models; other servers know only the old one.
        is_openai = self.serves_openai_model() and self.takes_new_options()
        return {
            "model": self.model,
            "temperature": llm.temperature,
            "top_p": llm.top_p,
            "max_completion_tokens" if is_openai else "max_tokens": llm.max_tokens,
            "stop": llm.stop or None,
            "random_seed" if self.vendor.name == "mistral" else "seed": llm.seed,
            "frequency_penalty": llm.frequency_penalty,
            "presence_penalty": llm.presence_penalty,
            "reasoning_effort": llm.reasoning_effort,
            "thinking": llm.thinking,
            "response_format": llm.response_format if isinstance(llm.response_format, dict) else None,
        }

    def encode(self, request: Request, body: dict[str, Any], *, stream: bool) -> None:
        messages = request.messages
        if self._is_mistral:
            messages = with_legal_ids(messages, _MISTRAL_ID)
        elif self._is_openai and any(len(m["tool_call_id"]) > LONGEST_ID for m in messages if "tool_call_id" in m):
            messages = with_legal_ids(messages, _OPENAI_ID)
        body["messages"] = [
            self._outgoing(message) if "native" in message or "is_error" in message else message
            for message in messages
            if message["content"] or message["role"] != "assistant" or message.get("tool_calls")
        ]
        if self._mend:
            body["messages"] = self._mend(body["messages"])
        choice = request.tool_choice
        if request.tools and choice != "none":
            body["tools"] = [*body.get("tools", ()), *[tool.derive(Schema.as_function) for tool in request.tools]]
            if choice:
                is_mode = choice in ("auto", "required")
                body["tool_choice"] = choice if is_mode else {"type": "function", "function": {"name": choice}}
            if request.parallel_tool_calls is not None:
                body["parallel_tool_calls"] = request.parallel_tool_calls
        if request.output:
            is_sent = self.sends_schema(request.output)
            body["response_format"] = request.output.derive(as_format) if is_sent else {"type": "json_object"}
        if stream:
            body["stream"] = True
            if self._asks_for_usage:
                body["stream_options"] = {"include_usage": True}

    def _outgoing(self, message: Message) -> dict[str, Any]:
        sent = {key: value for key, value in message.items() if key not in ("native", "is_error")}
        native = dict(message.get("native") or {})
        if native.pop("origin", None) == self.origin and "layout" not in native:  # a gateway may speak Messages too
            if extras := native.pop("calls", None):
                pairs = zip(message.get("tool_calls", ()), extras, strict=False)
                sent["tool_calls"] = [{**call, "extra_content": extra} if extra else call for call, extra in pairs]
            sent.update(native)
        return sent


def _with_reasoning(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """DeepSeek refuses a turn of calls that lacks the field, whoever wrote it."""
    return [{"reasoning_content": "", **message} if message.get("tool_calls") else message for message in messages]


def _with_signatures(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    unsigned = {"extra_content": {"google": {"thought_signature": UNSIGNED}}}
    return [
        {**message, "tool_calls": [unsigned | calls[0], *calls[1:]]}
        if (calls := message.get("tool_calls")) and "extra_content" not in message
        else message
        for message in messages
    ]


def _with_replies_to_results(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Mistral refuses a user's message straight after a result."""
    mended: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "user" and mended and mended[-1]["role"] == "tool":
            mended.append({"role": "assistant", "content": "OK."})
        mended.append(message)
    return mended


_MENDS = {"deepseek": _with_reasoning, "gemini": _with_signatures, "mistral": _with_replies_to_results}
