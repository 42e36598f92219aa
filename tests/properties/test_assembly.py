"""A reply is written as each protocol streams it, and read back through the provider."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import strategies as st

from crewrt import LLM
from crewrt.errors import LLMConnectionError, LLMError
from tests.model_server import KEY, ModelServer, Raw, sse
from tests.properties.examples import (
    choices,
    cut,
    cuts,
    holds_for,
    json_objects,
    json_values,
    texts,
    with_one_part_replaced,
)


def chat(thought, text, calls, places):
    deltas = [{"reasoning_content": piece} for piece in cut(thought, places)]
    deltas += [{"content": piece} for piece in cut(text, places)]
    for index, (name, arguments) in enumerate(calls):
        deltas.append({"tool_calls": [{"index": index, "id": f"c{index}", "function": {"name": name}}]})
        for piece in cut(json.dumps(arguments), places):
            deltas.append({"tool_calls": [{"index": index, "id": None, "function": {"arguments": piece}}]})
    last = {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}
    return [{"choices": []}, *({"choices": [{"delta": delta}]} for delta in deltas), last]


def messages(thought, text, calls, places):
    blocks = [({"type": "thinking"}, "thinking", thought), ({"type": "text"}, "text", text)]
    for index, (name, arguments) in enumerate(calls):
        blocks.append(({"type": "tool_use", "id": f"c{index}", "name": name}, "partial_json", json.dumps(arguments)))
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 3}}}]
    for index, (block, key, whole) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": {key: p}} for p in cut(whole, places)]
    return [*events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}}]


def responses(thought, text, calls, places):
    events = [{"type": "response.reasoning_text.delta", "delta": piece} for piece in cut(thought, places)]
    events += [{"type": "response.output_text.delta", "delta": piece} for piece in cut(text, places)]
    items = [
        {"type": "reasoning", "id": "r", "summary": [{"text": thought}], "encrypted_content": "x"},
        {"type": "message", "content": [{"type": "output_text", "text": text}]},
        *({"type": "function_call", "name": name, "arguments": json.dumps(arguments)} for name, arguments in calls),
    ]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return [*events, {"type": "response.completed", "response": {"usage": {"input_tokens": 3, "output_tokens": 4}}}]


def gemini(thought, text, calls, places):
    parts = [{"text": piece, "thought": True} for piece in cut(thought, places)]
    parts += [{"text": piece} for piece in cut(text, places)]
    parts += [{"functionCall": {"name": name, "args": arguments}} for name, arguments in calls]
    usage = {"promptTokenCount": 3, "candidatesTokenCount": 4}
    events = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    return [{"candidates": []}, *events, {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}]


MODELS = {
    chat: {"model": "openai/test"},
    responses: {"model": "openai/test", "api": "responses"},
    messages: {"model": "anthropic/test"},
    gemini: {"model": "gemini/test"},
}
protocols = st.sampled_from(list(MODELS))
replies = st.tuples(texts, texts, st.lists(st.tuples(st.sampled_from("fg"), json_objects), max_size=3))


def receive(protocol, data, places):
    async def exchange():
        async with ModelServer() as server:
            server.script(Raw(cut(data.encode(), places) or [b""]))
            llm = LLM(**MODELS[protocol], base_url=server.url, api_key=KEY, max_retries=0)
            return await llm.complete("Hi", stream=True)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(exchange())


@holds_for(protocols, replies, cuts)
def test_any_split_into_deltas_and_reads_gives_the_same_reply(protocol, sent, places):
    reply = receive(protocol, sse(*protocol(*sent, places)), places)

    assert (reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]) == sent
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)
    assert len({call.id for call in reply.tool_calls}) == len(reply.tool_calls)


@holds_for(texts, texts, cuts)
def test_a_think_block_is_found_however_its_tags_are_split(thought, text, places):
    reply = receive(chat, sse(*chat("", f" <think>{thought}</think>{text}", [], places)), [])

    assert (reply.reasoning, reply.text) == (thought, text.lstrip())


@holds_for(protocols, replies, choices)
def test_a_stream_that_is_cut_anywhere_never_passes_as_whole(protocol, sent, choice):
    data = sse(*protocol(*sent, [])).rstrip()

    with pytest.raises(LLMError) as caught:
        receive(protocol, data[: max(choice % len(data), len("data:"))], [])
    assert isinstance(caught.value, LLMConnectionError)


@holds_for(protocols, replies, choices, json_values)
def test_an_event_of_the_wrong_shape_gives_a_reply_or_a_typed_error(protocol, sent, choice, replacement):
    events = protocol(*sent, [])
    choice, index = divmod(choice, len(events))
    events[index] = with_one_part_replaced(events[index], choice, replacement)

    with suppress(LLMError):
        reply = receive(protocol, sse(*events), [])
        assert all(isinstance(text, str) for call in reply.tool_calls for text in (call.name, call.id))


def test_a_number_in_place_of_text_is_a_typed_error():
    with pytest.raises(LLMError, match="unexpected shape"):
        receive(responses, sse({"type": "response.output_text.delta", "delta": 1}), [])
