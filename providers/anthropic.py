"""Anthropic Messages."""

import re
from typing import Any

from yarl import URL

from crewrt.errors import LLMError
from crewrt.llm.messages import Message, Reply, Request, Schema, ToolCall, text_of
from crewrt.llm.model import LLM
from crewrt.llm.registry import Vendor
from crewrt.llm.schemas import closed_schema
from crewrt.providers.failures import ErrorInReply
from crewrt.providers.history import OPENING, calls_of, inline_data, share_out, with_legal_ids
from crewrt.providers.http import HttpProvider
from crewrt.providers.replies import Assembler, usage_of
from crewrt.usage import UsageMetrics

API_VERSION = "2023-06-01"
DEFAULT_MAX_TOKENS = 8192
SHORTEST_CACHED = 4000
"""In characters. A system prompt below this is too short to be cached by itself."""

_LEGAL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_NOT_ENFORCED = frozenset(
    "default minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format "  # noqa: SIM905
    "minItems maxItems uniqueItems".split()
)


class MessagesAssembler(Assembler):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[int, list[str]] = {}
        self._signatures: dict[int, list[str]] = {}
        self._usage: dict[str, Any] = {}
        self._stop: str | None = None

    def read_body(self, body: Any) -> None:
        if not isinstance(body.get("content"), list):
            raise ErrorInReply(body)
        self._read_message(body)

    def read_events(self, events: list[Any]) -> None:
        for event in events:
            kind = event.get("type") if type(event) is dict else "ping"
            if kind == "content_block_delta":
                delta, index = event["delta"], event.get("index", 0)
                if text := delta.get("text"):
                    self.text.append(text)
                elif text := delta.get("thinking"):
                    self.reasoning.append(text)
                elif signature := delta.get("signature"):
                    self._signatures.setdefault(index, []).append(signature)
                if text := text or delta.get("partial_json"):
                    self._pieces.setdefault(index, []).append(text)
            elif kind == "content_block_start":
                self._open_block(event.get("index", 0), event["content_block"])
            elif kind == "message_start":
                self._read_message(event["message"])
            elif kind == "message_delta":
                self._read_usage(event)
                self._stop = (event.get("delta") or {}).get("stop_reason") or self._stop
                self.complete = self._stop is not None
            elif kind == "message_stop":
                self.complete = self.closed = True
            elif kind != "ping" and event.get("error"):
                raise ErrorInReply(event)

    def _read_message(self, message: dict[str, Any]) -> None:
        self._read_usage(message)
        self._stop = message.get("stop_reason")
        for index, block in enumerate(message.get("content") or ()):
            self._open_block(index, block)

    def _read_usage(self, holder: dict[str, Any]) -> None:
        self._usage.update({key: count for key, count in (holder.get("usage") or {}).items() if count is not None})

    def _open_block(self, index: int, block: dict[str, Any]) -> None:
        self._blocks[index] = block
        if block["type"] in ("text", "thinking") and (text := block.get(block["type"])):
            (self.text if block["type"] == "text" else self.reasoning).append(text)
            self._pieces[index] = [text]

    def usage(self) -> UsageMetrics | None:
        if not self._usage:
            return None
        count = self._usage.get
        read, written = count("cache_read_input_tokens", 0), count("cache_creation_input_tokens", 0)
        prompt, completion = count("input_tokens", 0) + read + written, count("output_tokens", 0)
        thinking = count("output_tokens_details", {}).get("thinking_tokens")
        usage = usage_of(prompt, completion, cached=read, written=written, reasoning=thinking)
        if written and (for_an_hour := count("cache_creation", {}).get("ephemeral_1h_input_tokens")):
            usage.cache_creation_1h_tokens = int(for_an_hour)
        return usage

    def reply(self) -> Reply:
        if self._stop == "schema_enforcement_failed":
            raise LLMError("Anthropic could not hold its reply to the schema. Simplify the schema.", retryable=True)
        finish = _FINISH_REASONS.get(self._stop or "", self._stop)
        calls: list[ToolCall] = []
        layout: list[dict[str, Any]] = []
        last = max(self._blocks, default=0)
        for index, block in self._blocks.items():
            joined = "".join(self._pieces.get(index, ()))
            if block["type"] == "tool_use":
                cut_off = finish == "length" and index == last
                call = ToolCall.parse(block["name"], joined or block.get("input") or "", block["id"], cut_off=cut_off)
                # A whole body holds what was parsed of a cut-off call, which looks complete.
                calls.append(ToolCall.parse(call.name, "", call.id, cut_off=True) if cut_off and not joined else call)
                layout.append({"type": "tool_use"})
            elif block["type"] == "text":
                layout.append({"type": "text", "length": len(joined)})
            elif block["type"] == "thinking":
                signature = "".join([block.get("signature") or "", *self._signatures.get(index, ())])
                layout.append({"type": "thinking", "thinking": joined, "signature": signature})
            elif block["type"] == "redacted_thinking":
                layout.append(block)
        has_thinking = any("thinking" in block["type"] for block in layout)
        refusal = "The model declined to answer." if self._stop == "refusal" else ""
        return self._reply_with(calls, finish, refusal, {"layout": layout} if has_thinking else None)


class Anthropic(HttpProvider):
    assembler = MessagesAssembler

    def __init__(self, llm: LLM, vendor: Vendor, model: str) -> None:
        super().__init__(llm, vendor, model)
        self._always_caches = bool(llm.prompt_caching)
        self._caches = self._always_caches or (llm.prompt_caching is None and "claude-" in model)
        self._mark = {"cache_control": {"type": "ephemeral", **({"ttl": "1h"} if llm.prompt_caching == "1h" else {})}}
        if isinstance(given := llm.response_format, dict) and given.get("type", "").startswith("json"):  # as for OpenAI
            self.default_output = Schema("answer", "", given.get("json_schema", {}).get("schema", {"type": "object"}))

    def address(self, llm: LLM, base: URL, *, stream: bool) -> URL:
        root = base.path.rstrip("/").removesuffix("/v1/messages").removesuffix("/v1")
        return base.with_path(root + "/v1/messages", keep_query=True)

    def headers(self, llm: LLM, key: str) -> dict[str, str]:
        headers = {"anthropic-version": llm.api_version or API_VERSION}
        if key and key == llm.variable("ANTHROPIC_AUTH_TOKEN"):
            headers["Authorization"] = f"Bearer {key}"
        elif key:
            headers["x-api-key"] = key
        return headers

    def settings(self, llm: LLM) -> dict[str, Any]:
        thinking = llm.thinking or ({"type": "adaptive"} if llm.reasoning_effort else None)
        return {
            "model": self.model,
            "max_tokens": llm.max_tokens or DEFAULT_MAX_TOKENS + (thinking or {}).get("budget_tokens", 0),
            "temperature": llm.temperature,
            "top_p": llm.top_p,
            "stop_sequences": [llm.stop] if isinstance(llm.stop, str) else llm.stop or None,
            "thinking": thinking,
            "output_config": {"effort": llm.reasoning_effort} if llm.reasoning_effort else None,
        }

    def encode(self, request: Request, body: dict[str, Any], *, stream: bool) -> None:
        if system := [message["content"] for message in request.messages if message["role"] == "system"]:
            if any(map(_mark_in, system)):
                body["system"] = [block for each in system for block in _blocks(each) if "text" in block]
            else:
                body["system"] = "\n\n".join(map(text_of, system))
        body["messages"] = turns = self._turns(with_legal_ids(request.messages, _LEGAL_ID))
        if request.tools:
            body["tools"] = [*body.get("tools", ()), *[tool.derive(_as_tool) for tool in request.tools]]
            if choice := request.tool_choice:
                mode = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
                body["tool_choice"] = {"type": mode} if mode else {"type": "tool", "name": choice}
            if request.parallel_tool_calls is False and choice != "none":
                body["tool_choice"] = {"type": "auto", **body.get("tool_choice", {}), "disable_parallel_tool_use": True}
        elif "tools" not in body and (used := {call.name for m in request.messages for call in calls_of(m)}):
            # Some hosts refuse calls in the history unless tools are defined.
            body["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in sorted(used)]
            body["tool_choice"] = {"type": "none"}
        if body.get("thinking", {}).get("type") == "enabled" and _continues_without_thinking(turns):
            del body["thinking"]
        # Writing to the cache costs extra, so by default only a request that is likely to be followed up does.
        if self._caches and (self._always_caches or request.tools or len(turns) > 1):
            self._mark_for_cache(body)
        if request.output and (schema := request.output.derive(_closed)):
            body["output_config"] = {
                **body.get("output_config", {}),
                "format": {"type": "json_schema", "schema": schema},
            }
        if stream:
            body["stream"] = True

    def sends_schema(self, output: Schema) -> bool:
        return output.derive(_closed) is not None

    def _mark_for_cache(self, body: dict[str, Any]) -> None:
        """Mark what other conversations share, where the last request ended, and where this one does."""
        turns = body["messages"]
        places = (body.get("tools"), body.get("system"), *(turn["content"] for turn in turns))
        if "cache_control" in body or any(map(_mark_in, places)):
            return  # the user places the marks, and only four are allowed
        groups = [turn["content"] for turn in turns if turn["role"] == "user"][-2:]
        if isinstance(system := body.get("system"), str) and len(system) >= SHORTEST_CACHED:
            body["system"] = [{"type": "text", "text": system, **self._mark}]
        if "tools" in body:
            body["tools"] = list(body["tools"])
            groups.append(body["tools"])
        for blocks in groups:
            blocks[-1:] = [block | self._mark for block in blocks[-1:]]

    def gives_up_extra(self, body: dict[str, Any], refusal: str) -> bool:
        blocks = [block for turn in body["messages"] for block in turn["content"]]
        is_marked = any(block.get("cache_control") is self._mark["cache_control"] for block in blocks)
        if self._always_caches or not is_marked or not re.search("cache_control|caching", refusal):
            return False
        self._caches = False
        return True

    def _turns(self, messages: list[Message]) -> list[dict[str, Any]]:
        """Leave out empty turns, which are refused, and join neighbours of one role."""
        turns: list[dict[str, Any]] = []
        for message in messages:
            if message["role"] == "system":
                continue
            role = "assistant" if message["role"] == "assistant" else "user"
            blocks = self._assistant_blocks(message) if role == "assistant" else _user_blocks(message)
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        if not turns or turns[0]["role"] != "user":
            turns.insert(0, {"role": "user", "content": _text_blocks(OPENING)})
        return turns

    def _assistant_blocks(self, message: Message) -> list[dict[str, Any]]:
        text, calls = text_of(message["content"]), [_as_tool_use(call) for call in calls_of(message)]
        blocks: list[dict[str, Any]] = []
        if (layout := self.layout_of(message)) and (text.strip() or calls):
            slots, text = share_out(text, layout)  # thinking goes back signed and in its place
            for slot, share in slots:
                if slot["type"] == "text":
                    blocks += _text_blocks(share)
                elif slot["type"] == "tool_use":
                    blocks, calls = blocks + calls[:1], calls[1:]
                else:
                    blocks.append(slot)
        blocks += _text_blocks(text) + calls
        if blocks and (mark := _mark_in(message["content"])):
            blocks[-1] = blocks[-1] | mark
        return blocks


def _continues_without_thinking(turns: list[dict[str, Any]]) -> bool:
    """A tool loop that began with no thinking block, as another model's does, can't go on with a thinking budget."""
    start = len(turns) - 1
    while start > 1 and turns[start]["content"][0].get("type") == "tool_result":
        start -= 2
    return start < len(turns) - 1 and not any("thinking" in block["type"] for block in turns[start + 1]["content"])


def _text_blocks(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _mark_in(content: Any) -> dict[str, Any] | None:
    """The last cache mark among these parts."""
    for part in reversed(content) if isinstance(content, list) else ():
        if "cache_control" in part:
            return {"cache_control": part["cache_control"]}
    return None


def _user_blocks(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    if message["role"] != "tool":
        return _blocks(content)
    block: dict[str, Any] = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
    if isinstance(content, str):
        if content.strip():
            block["content"] = content
    elif inner := _blocks(content):  # a mark belongs on the result, not inside it
        block["content"] = [{key: value for key, value in each.items() if key != "cache_control"} for each in inner]
        block |= _mark_in(content) or {}
    if message.get("is_error"):
        block["is_error"] = True
    return [block]


def _blocks(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return _text_blocks(content)
    return [_as_block(part) for part in content if part.get("type") != "text" or part["text"].strip()]


def _as_block(part: dict[str, Any]) -> dict[str, Any]:
    if (kind := part.get("type")) not in ("image_url", "file"):
        return part
    if not (url := part[kind].get("url") or part[kind].get("file_data")):
        source = {"type": "file", "file_id": part[kind].get("file_id")}
    elif inline := inline_data(url):
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    else:
        source = {"type": "url", "url": url}
    return {"type": "document" if kind == "file" else "image", "source": source, **(_mark_in([part]) or {})}


def _as_tool_use(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _as_tool(tool: Schema) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _closed(output: Schema) -> dict[str, Any] | None:
    return closed_schema(output.parameters, all_required=False, as_text=_NOT_ENFORCED)
