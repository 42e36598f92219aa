"""Gemini's own protocol, generateContent."""

import mimetypes
import re
from typing import Any

from pydantic.alias_generators import to_camel
from yarl import URL

from crewrt.errors import LLMError
from crewrt.llm.messages import Listener, Message, Reply, Request, Schema, ToolCall, text_of
from crewrt.llm.model import LLM
from crewrt.providers.failures import ErrorInReply
from crewrt.providers.history import OPENING, UNSIGNED, calls_of, inline_data, share_out
from crewrt.providers.http import HttpProvider
from crewrt.providers.replies import Assembler, usage_of
from crewrt.usage import UsageMetrics

_SIGNATURE = "thoughtSignature"
_BAD_SAMPLES = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL")
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|MODEL_ARMOR")
_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192, "high": 24576, "xhigh": 24576}


class GeminiAssembler(Assembler):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._calls: list[ToolCall] = []
        self._layout: list[dict[str, Any]] = []
        """The parts in order. Text is only a length, and a call only its id."""
        self._usage: dict[str, Any] = {}
        self._finish: str | None = None
        self._block_reason: str | None = None

    def read_body(self, body: Any) -> None:
        if not body.keys() & {"candidates", "promptFeedback", "usageMetadata"}:
            raise ErrorInReply(body)
        self.read_events([body])

    def read_events(self, events: list[Any]) -> None:
        for event in events:
            if type(event) is not dict:
                continue
            self._usage.update(event.get("usageMetadata") or ())
            if event.get("error"):
                raise ErrorInReply(event)
            if reason := (event.get("promptFeedback") or {}).get("blockReason"):
                self._block_reason, self.complete = reason, True
            for candidate in event.get("candidates") or ():
                if candidate.get("index"):
                    continue
                for part in (candidate.get("content") or {}).get("parts") or ():
                    self._read_part(part)
                if finish := candidate.get("finishReason"):
                    self._finish, self.complete = finish, True

    def _read_part(self, part: dict[str, Any]) -> None:
        layout, text = self._layout, part.get("text") or ""
        signed = {_SIGNATURE: part[_SIGNATURE]} if part.get(_SIGNATURE) else {}
        if call := part.get("functionCall"):
            self._calls.append(ToolCall.parse(call["name"], call.get("args"), call.get("id")))
            layout.append({"call": call.get("id"), **signed})
        elif part.get("thought"):
            if text:
                self.reasoning.append(text)
            if signed:
                layout.append({"text": text, "thought": True, **signed})
        elif text or (signed and "inlineData" not in part):
            if text:
                self.text.append(text)
            if not signed and layout and layout[-1].keys() == {"length"}:
                layout[-1]["length"] += len(text)
            else:
                layout.append({"length": len(text), **signed})

    def usage(self) -> UsageMetrics | None:
        counts = {name: count for name, count in self._usage.items() if name.endswith("TokenCount") and count}
        if not counts:
            return None
        prompt = counts.get("promptTokenCount", 0) + counts.get("toolUsePromptTokenCount", 0)
        thoughts = counts.get("thoughtsTokenCount", 0)
        completion = counts.get("candidatesTokenCount", 0) + thoughts
        return usage_of(prompt, completion, cached=counts.get("cachedContentTokenCount"), written=0, reasoning=thoughts)

    def reply(self) -> Reply:
        finish = self._finish
        if finish in _BAD_SAMPLES or finish == "MISSING_THOUGHT_SIGNATURE":
            raise LLMError(f"Gemini gave up on its reply ({finish}). Try again.", retryable=finish in _BAD_SAMPLES)
        blocked = self._block_reason or (finish if _BLOCKED.search(finish or "") else None)
        is_needed = any(_SIGNATURE in slot or slot.get("call") for slot in self._layout)
        refusal = f"Gemini's content filter stopped it ({blocked})." if blocked else ""
        finish = {"STOP": "tool_calls" if self._calls else "stop", "MAX_TOKENS": "length"}.get(finish or "", finish)
        return self._reply_with(self._calls, finish, refusal, {"layout": self._layout} if is_needed else None)


class Gemini(HttpProvider):
    assembler = GeminiAssembler
    origin_suffix = "#gemini"

    def address(self, llm: LLM, base: URL, *, stream: bool) -> URL:
        root = re.sub(r"/models(/.*)?$", "", base.path.rstrip("/"))
        if not re.search(r"/v\d\w*(/|$)", root):
            root += f"/{llm.api_version or 'v1beta'}"
        name = self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"
        url = base.with_path(f"{root}/{name}:{'streamG' if stream else 'g'}enerateContent", keep_query=True)
        return url.update_query(alt="sse") if stream else url

    def headers(self, llm: LLM, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def settings(self, llm: LLM) -> dict[str, Any]:
        given = llm.response_format if isinstance(llm.response_format, dict) else {}
        config = {
            "temperature": llm.temperature,
            "topP": llm.top_p,
            "maxOutputTokens": llm.max_tokens,
            "stopSequences": [llm.stop] if isinstance(llm.stop, str) else llm.stop or None,
            "seed": llm.seed,
            "frequencyPenalty": llm.frequency_penalty,
            "presencePenalty": llm.presence_penalty,
            "thinkingConfig": self._thinking(llm) or None,
            "responseMimeType": "application/json" if given.get("type", "").startswith("json") else None,
            "responseJsonSchema": given.get("json_schema", {}).get("schema"),
        }
        return {"generationConfig": {name: value for name, value in config.items() if value is not None} or None}

    def _thinking(self, llm: LLM) -> dict[str, Any]:
        config = {to_camel(name): value for name, value in (llm.thinking or {}).items()}
        if kind := config.pop("type", None):  # written as for Anthropic
            config["thinkingBudget"] = 0 if kind == "disabled" else config.pop("budgetTokens", -1)
        if (effort := llm.reasoning_effort) and not config.keys() & {"thinkingBudget", "thinkingLevel"}:
            if effort == "none" or ("gemini-2" in self.model and effort in _BUDGETS):  # levels came with Gemini 3
                config["thinkingBudget"] = _BUDGETS[effort]
            else:
                config["thinkingLevel"] = effort.upper()
        return config

    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        reply = await super().complete(request, listener)
        if request.parallel_tool_calls is False:  # the protocol has no such switch; the first call holds the signature
            del reply.tool_calls[1:]
        return reply

    def encode(self, request: Request, body: dict[str, Any], *, stream: bool) -> None:
        if system := "\n\n".join(text_of(m["content"]) for m in request.messages if m["role"] == "system"):
            body["systemInstruction"] = {"parts": [{"text": system}]}
        body["contents"] = self._turns(request.messages)
        choice = request.tool_choice
        # Before Gemini 3, a schema is refused beside tools, even ones that are off.
        if request.tools and not (choice == "none" and request.output):
            declarations = [tool.derive(_as_declaration) for tool in request.tools]
            body["tools"] = [*body.get("tools", ()), {"functionDeclarations": declarations}]
            if choice:
                mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(choice)
                config = {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [choice]}
                body["toolConfig"] = {**body.get("toolConfig", {}), "functionCallingConfig": config}
        if request.output:
            body["generationConfig"] = {
                **body.get("generationConfig", {}),
                "responseMimeType": "application/json",
                "responseJsonSchema": request.output.parameters,
            }

    def _turns(self, messages: list[Message]) -> list[dict[str, Any]]:
        """Leave out empty turns and join neighbours of one role. Results get a turn of their own."""
        turns: list[dict[str, Any]] = []
        for index, message in enumerate(messages):
            if message["role"] == "user":
                _add_turn(turns, "user", _user_parts(message["content"]))
            elif message["role"] == "assistant":
                parts = self._model_parts(message)
                _add_turn(turns, "model", parts)
                if calls := [part["functionCall"] for part in parts if "functionCall" in part]:
                    results = {m.get("tool_call_id"): m for m in messages[index + 1 : index + 1 + len(calls)]}
                    # Without ids, only their order ties results to calls.
                    pairs = zip(calls, message["tool_calls"], strict=True)
                    if answers := [_as_result(sent, results[c["id"]]) for sent, c in pairs if c["id"] in results]:
                        turns.append({"role": "user", "parts": answers})
            elif message["role"] == "tool" and isinstance(message["content"], list):
                # Before Gemini 3 a result holds no images or files, so they follow it.
                _add_turn(turns, "user", _user_parts([part for part in message["content"] if "text" not in part]))
        if not turns or turns[0]["role"] != "user":
            turns.insert(0, {"role": "user", "parts": [{"text": OPENING}]})
        return turns

    def _model_parts(self, message: Message) -> list[dict[str, Any]]:
        text = text_of(message["content"])
        calls = [{"name": call.name, "args": call.arguments} for call in calls_of(message)]
        parts: list[dict[str, Any]] = []
        slots, text = share_out(text, self.layout_of(message) if text or calls else [])
        for slot, share in slots:
            signed = {_SIGNATURE: slot[_SIGNATURE]} if _SIGNATURE in slot else {}
            if "thought" in slot:
                parts.append(slot)
            elif "call" in slot and calls:
                parts.append({"functionCall": calls.pop(0) | ({"id": slot["call"]} if slot["call"] else {}), **signed})
            elif "length" in slot and (share or signed):
                parts.append({"text": share, **signed})
        parts += [{"text": text}] if text.strip() else []
        parts += [{"functionCall": call} for call in calls]
        if not any(_SIGNATURE in part for part in parts):
            next((part for part in parts if "functionCall" in part), {})[_SIGNATURE] = UNSIGNED
        return parts


def _add_turn(turns: list[dict[str, Any]], role: str, parts: list[dict[str, Any]]) -> None:
    if turns and turns[-1]["role"] == role and "functionResponse" not in turns[-1]["parts"][0]:
        turns[-1]["parts"] += parts
    elif parts:
        turns.append({"role": role, "parts": parts})


def _as_result(call: dict[str, Any], message: Message) -> dict[str, Any]:
    response = {"error" if message.get("is_error") else "output": text_of(message["content"])}
    return {"functionResponse": {**{key: call[key] for key in ("id", "name") if key in call}, "response": response}}


def _user_parts(content: Any) -> list[dict[str, Any]]:
    parts = [{"text": content}] if isinstance(content, str) else map(_as_part, content)
    return [part for part in parts if part.get("text") != ""]


def _as_part(part: dict[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind == "text":
        return {"text": part["text"]}
    if kind == "input_audio":
        return {"inlineData": {"mimeType": f"audio/{part[kind]['format']}", "data": part[kind]["data"]}}
    if kind not in ("image_url", "file"):
        return part
    url = part[kind].get("url") or part[kind].get("file_data") or part[kind].get("file_id", "")
    if inline := inline_data(url):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    media_type = mimetypes.guess_type(url.partition("?")[0])[0]
    return {"fileData": {"fileUri": url, **({"mimeType": media_type} if media_type else {})}}


def _as_declaration(tool: Schema) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters}
