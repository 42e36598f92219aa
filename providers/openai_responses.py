"""OpenAI Responses. Nothing is stored on the server, so reasoning travels with the history, encrypted."""

import re
from typing import Any

from crewrt.llm.messages import Message, Reply, Request, Schema, ToolCall, text_of
from crewrt.llm.model import LLM
from crewrt.providers.failures import ErrorInReply
from crewrt.providers.history import share_out, with_legal_ids
from crewrt.providers.openai_style import FILTERED, OpenAIStyle, as_format
from crewrt.providers.replies import Assembler, usage_of
from crewrt.usage import UsageMetrics

_LEGAL_ID = re.compile(r".{1,64}")
_REFUSES_INCLUDE = re.compile(r"encrypted content is not supported|\binclude\b", re.IGNORECASE)
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class ResponsesAssembler(Assembler):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._response: dict[str, Any] = {}
        self._done: list[dict[str, Any]] = []
        self._encrypted: dict[str | None, dict[str, Any]] = {}

    def read_body(self, body: Any) -> None:
        if not isinstance(body.get("output"), list):
            raise ErrorInReply(body)
        self._read_response(body)

    def read_events(self, events: list[Any]) -> None:
        for event in events:
            if type(event) is not dict:
                continue
            kind = event.get("type")
            if kind == "response.output_text.delta":
                if text := event.get("delta"):
                    self.text.append(text)
            elif kind in _REASONING_DELTAS:
                if text := event.get("delta"):
                    self.reasoning.append(text)
            elif kind == "response.output_item.done":
                self._done.append(item := event["item"])
                if item.get("encrypted_content"):
                    self._encrypted.setdefault(item.get("id"), item)
            elif kind in _ENDS:
                self._read_response({"status": kind.removeprefix("response."), **event["response"]})
                self.complete = self.closed = True
            elif kind == "error" or event.get("error"):
                raise ErrorInReply(event)

    def _read_response(self, response: dict[str, Any]) -> None:
        self._response = response
        if response.get("error") or response.get("status") in ("failed", "cancelled"):
            raise ErrorInReply({"error": response.get("error") or f"The response ended as {response['status']}."})

    def usage(self) -> UsageMetrics | None:
        if not (usage := self._response.get("usage")):
            return None
        read, written = usage.get("input_tokens_details") or {}, usage.get("output_tokens_details") or {}
        return usage_of(
            usage.get("input_tokens") or 0,
            usage.get("output_tokens") or 0,
            cached=read.get("cached_tokens"),
            written=read.get("cache_write_tokens"),
            reasoning=written.get("reasoning_tokens"),
        )

    def reply(self) -> Reply:
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        is_cut = self._response.get("status") == "incomplete" and reason != "content_filter"
        reply = Reply(usage=self.usage() or UsageMetrics())
        items = self._response.get("output") or self._done  # some servers do not repeat the items at the end
        said: dict[str, list[str]] = {"text": [], "reasoning": [], "refusal": []}
        layout = [slot for item in items if (slot := self._read_item(item, said, reply.tool_calls, cut_off=is_cut))]
        reply.text = "".join(said["text"]) or "".join(self.text)
        reply.reasoning = "".join(said["reasoning"]) or "".join(self.reasoning)
        reply.refusal = "".join(said["refusal"]) or (FILTERED if reason == "content_filter" else "")
        reply.finish_reason = "length" if is_cut else reason or ("tool_calls" if reply.tool_calls else "stop")
        if any(slot["type"] == "reasoning" or "phase" in slot for slot in layout):
            reply.native = {"origin": self.origin, "layout": layout}
        return reply

    def _read_item(
        self, item: dict[str, Any], said: dict[str, list[str]], calls: list[ToolCall], *, cut_off: bool
    ) -> dict[str, Any] | None:
        """Add the item to `said` or `calls`, and return what is needed to send it back."""
        slot = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
        parts = item.get("content") or ()
        if item["type"] == "message":
            text = "".join(part.get("text") or "" for part in parts if part["type"] in ("output_text", "text"))
            said["text"].append(text)
            said["refusal"].extend(part.get("refusal") or "" for part in parts)
            return {**slot, "length": len(text)}
        if item["type"] == "function_call":
            cut_off = cut_off and item.get("status") != "completed"
            call = ToolCall.parse(item["name"], item.get("arguments"), item.get("call_id"), cut_off=cut_off)
            calls.append(call)
            return slot
        if item["type"] != "reasoning":
            return None
        said["reasoning"].extend(part.get("text") or "" for part in item.get("summary") or parts)
        done = self._encrypted.get(item.get("id"), item)
        # With nothing but an id, the server would look for an item that it never stored.
        if not (done.get("encrypted_content") or done.get("content")):
            return None
        return {"summary": [], **{key: value for key, value in done.items() if value and key != "status"}}


class OpenAIResponses(OpenAIStyle):
    assembler = ResponsesAssembler
    operation = "/responses"
    origin_suffix = "#responses"

    def settings(self, llm: LLM) -> dict[str, Any]:
        reasoning = {**({"effort": llm.reasoning_effort} if llm.reasoning_effort else {}), **(llm.thinking or {})}
        return {
            "model": self.model,
            "store": False,
            "include": None if self.model.startswith(("gpt-3", "gpt-4")) else ["reasoning.encrypted_content"],
            "temperature": llm.temperature,
            "top_p": llm.top_p,
            "max_output_tokens": llm.max_tokens,
            "reasoning": reasoning or None,
            "text": {"format": _flat(llm.response_format)} if isinstance(llm.response_format, dict) else None,
        }

    def encode(self, request: Request, body: dict[str, Any], *, stream: bool) -> None:
        messages = with_legal_ids(request.messages, _LEGAL_ID)
        body["input"] = [item for message in messages for item in self._items(message)]
        if request.tools:
            body["tools"] = [*body.get("tools", ()), *(tool.derive(_as_tool) for tool in request.tools)]
            if choice := request.tool_choice:
                is_mode = choice in ("auto", "none", "required")
                body["tool_choice"] = choice if is_mode else {"type": "function", "name": choice}
            if request.parallel_tool_calls is not None:
                body["parallel_tool_calls"] = request.parallel_tool_calls
        if request.output:
            body["text"] = {**body.get("text", {}), "format": _flat(request.output.derive(as_format))}
        if stream:
            body["stream"] = True

    def gives_up_extra(self, body: dict[str, Any], refusal: str) -> bool:
        if "include" not in body or not _REFUSES_INCLUDE.search(refusal):
            return False
        self._settings.pop("include", None)
        return True

    def _items(self, message: Message) -> list[dict[str, Any]]:
        role, content = message["role"], message["content"]
        if role == "assistant":
            return self._assistant_items(message)
        if not isinstance(content, str):
            content = [_as_part(part) for part in content]
        if role == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
        return [{"role": role, "content": content}]

    def _assistant_items(self, message: Message) -> list[dict[str, Any]]:
        text, calls = text_of(message["content"]), [_as_call(call) for call in message.get("tool_calls") or ()]
        items: list[dict[str, Any]] = []
        waiting: list[dict[str, Any]] = []  # reasoning is refused without the item that followed it
        has_reasoning = False  # and an item's id is refused without the reasoning before it
        slots, text = share_out(text, self.layout_of(message))
        for slot, share in slots:
            if slot["type"] == "reasoning":
                waiting.append(slot)
                continue
            if share or (slot["type"] == "function_call" and calls):
                has_reasoning = has_reasoning or bool(waiting)
                ids = {"id": slot["id"]} if has_reasoning and "id" in slot else {}
                items += [*waiting, _as_output(share, slot, ids) if share else {**calls.pop(0), **ids}]
            waiting = []
        if items:  # OpenRouter puts other vendors' signatures last, and names their format
            items += [slot for slot in waiting if "format" in slot and not slot["format"].startswith("openai")]
        return items + ([{"role": "assistant", "content": text}] if text else []) + calls


def _as_output(text: str, slot: dict[str, Any], ids: dict[str, str]) -> dict[str, Any]:
    item = {"role": "assistant", "content": text, **({"phase": slot["phase"]} if "phase" in slot else {})}
    if not ids:
        return item
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**item, **ids, "type": "message", "status": "completed", "content": content}


def _as_call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    return {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}


def _as_part(part: dict[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind == "text":
        return {"type": "input_text", "text": part["text"]}
    if kind == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    if kind == "file":
        source = part["file"].get("file_data") or ""
        return {"type": "input_file", **({"file_url": source} if source.startswith("http") else part["file"])}
    return part


def _as_tool(tool: Schema) -> dict[str, Any]:
    # Left out, `strict` is taken as true, which would make every optional parameter required.
    return {"type": "function", **tool.as_function()["function"], "strict": False}


def _flat(response_format: dict[str, Any]) -> dict[str, Any]:
    """Chat Completions nests the schema one level deeper."""
    spec = response_format.get("json_schema")
    return {"type": "json_schema", **spec} if spec else response_format
