"""Check a request body against its vendor's SDK, and against the rules that the types can't express."""

import json
import re
from collections.abc import Iterator
from functools import cache

from anthropic.types import message_create_params as messages_params
from google.genai import types as gemini_types
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params
from pydantic import BaseModel, ConfigDict, TypeAdapter


@cache
def _adapter(kind):
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))


def _drained(value):
    """Pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: _drained(inner) for key, inner in value.items()}
    return [_drained(inner) for inner in value] if isinstance(value, list | Iterator) else value


def _check_type(body, whole, streamed):
    # Unknown keys are dropped in validation, so the comparison finds them.
    assert _drained(_adapter(streamed if body.get("stream") else whole).validate_python([body])) == [body]


def check_chat(body):
    _check_type(body, chat_params.CompletionCreateParamsNonStreaming, chat_params.CompletionCreateParamsStreaming)
    waiting = set()
    for message in body["messages"]:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
            continue
        assert not waiting
        waiting = {call["id"] for call in message.get("tool_calls", ())}
        assert message["content"] or waiting
        assert all(len(call_id) <= 40 for call_id in waiting)
    assert not waiting
    assert "tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}


def check_responses(body):
    params = responses_params
    _check_type(body, params.ResponseCreateParamsNonStreaming, params.ResponseCreateParamsStreaming)
    items = body["input"]
    calls, results = (
        [item["call_id"] for item in items if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    assert sorted(set(calls)) == sorted(calls) == sorted(results)
    assert all(len(call_id) <= 64 for call_id in calls)
    assert body["store"] is False
    for item, following in zip(items, [*items[1:], {}], strict=True):
        assert item.get("content") != ""
        if item.get("type") == "reasoning":
            assert item["encrypted_content"]
            assert "id" in following


def check_anthropic(body):
    params = messages_params
    _check_type(body, params.MessageCreateParamsNonStreaming, params.MessageCreateParamsStreaming)
    seen, waiting = [], []
    for index, turn in enumerate(body["messages"]):
        blocks = turn["content"]
        assert turn["role"] == ("user", "assistant")[index % 2]
        assert blocks
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert {block.get("tool_use_id") for block in blocks[: len(waiting)]} == set(waiting)
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += waiting
    assert len(set(seen)) == len(seen)
    assert all(re.fullmatch(r"[\w-]+", call_id) for call_id in seen)
    assert body.get("tools") or not seen
    assert json.dumps(body).count("cache_control") <= 4


class GeminiBody(BaseModel, extra="forbid"):
    contents: list[gemini_types.Content]
    systemInstruction: gemini_types.Content | None = None
    tools: list[gemini_types.Tool] = []
    toolConfig: gemini_types.ToolConfig | None = None
    generationConfig: gemini_types.GenerationConfig | None = None


def check_gemini(body):
    turns = GeminiBody.model_validate_json(json.dumps(body)).contents
    assert turns[0].role == "user"
    waiting = []
    for turn in turns:
        assert turn.parts
        results = [part.function_response for part in turn.parts if part.function_response]
        assert [(result.id, result.name) for result in results] == waiting
        calls = [part for part in turn.parts if part.function_call]
        assert not calls or calls[0].thought_signature
        waiting = [(part.function_call.id, part.function_call.name) for part in calls]
    assert not waiting
