import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from crewrt import LLMError
from tests.builders import agent, chunks_of, tool_results
from tests.model_server import DONE, Chat, Raw, delta, failure, sse


def ping() -> str:
    """Ping."""
    return "pong"


async def streamed(server, *pieces):
    return await server.script(Raw(list(pieces))).llm(max_retries=0).complete("Hi", stream=True)


def call(**fields):
    return delta(tool_calls=[fields])


async def test_blank_ids_are_minted_once_and_used_for_call_and_result(server):
    blank = [call(index=index, id="", function={"name": "ping", "arguments": "{}"}) for index in (0, 1)]
    server.script(Raw([*blank, DONE]), "done")

    await chunks_of(agent(server.llm(), ping).stream("Go"))

    *_, asked, first, second = server.requests[1]["messages"]
    ids = [entry["id"] for entry in asked["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]]
    assert len(set(ids)) == 2
    assert all(len(each) == 9 and each.isalnum() for each in ids)


async def test_null_fields_never_erase_the_id_and_name(server):
    reply = await streamed(
        server,
        call(index=0, id="a", function={"name": "add", "arguments": '{"x"'}),
        call(index=0, id=None, function={"name": None, "arguments": ": 1}"}),
        DONE,
    )
    assert [(c.id, c.name, c.arguments) for c in reply.tool_calls] == [("a", "add", {"x": 1})]


@pytest.mark.parametrize("ids", [("a", "b"), ("", "")])
@pytest.mark.parametrize("index", [{}, {"index": 0}])
async def test_calls_that_share_or_lack_an_index_stay_apart(server, ids, index):
    calls = [call(**index, id=ids[n], function={"name": "add", "arguments": f'{{"x": {n}}}'}) for n in (0, 1)]
    reply = await streamed(server, *calls, DONE)
    assert [c.arguments for c in reply.tool_calls] == [{"x": 0}, {"x": 1}]


async def test_housekeeping_chunks_are_skipped_and_usage_is_still_read(server):
    reply = await streamed(
        server,
        ": comment\n\nevent: ping\ndata: alive\n\n",
        sse({"choices": [], "new_field": 1}, {"choices": [{"index": 0}]}, None),
        delta(content="Hi"),
        sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
        sse({"usage": {"prompt_tokens": 35, "completion_tokens": 12, "total_tokens": 109}}),
    )
    assert (reply.text, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("Hi", 35, 74)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_line_endings_a_bom_and_data_over_several_lines(server, newline):
    text = '\ufeffdata: {"choices":\ndata: [{"delta": {"content": "é→\u2028中"}}]}\n\ndata:[DONE]'
    data = text.replace("\n", newline).encode()
    assert (await streamed(server, *(data[i : i + 1] for i in range(len(data))))).text == "é→\u2028中"


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("content", "text", "reasoning"),
    [
        ("\n<think>a < b</think>\n\nYes", "Yes", "a < b"),
        ("<think>never closed", "", "never closed"),
        ("<thing> stays", "<thing> stays", ""),
        ("Write <think> like so", "Write <think> like so", ""),
        (" <", " <", ""),
    ],
)
async def test_a_leading_think_block_is_reasoning(server, content, text, reasoning, size):
    reply = await streamed(server, *(delta(content=content[i : i + size]) for i in range(0, len(content), size)), DONE)
    assert (reply.text, reply.reasoning) == (text, reasoning)


@pytest.mark.parametrize("arguments", ["", "null", "{}", '{}""'])
async def test_a_call_with_no_arguments_runs(server, arguments):
    server.script(Chat(calls=[("ping", arguments)]), "done")
    await agent(server.llm(), ping).kickoff("Go")
    assert tool_results(server.requests[1]["messages"]) == ["pong"]


@pytest.mark.parametrize(("finish", "told"), [("length", "cut off"), ("stop", "not valid JSON")])
async def test_broken_arguments_are_never_run_and_the_history_stays_sendable(server, finish, told):
    written = []

    def write(text: str = ""):
        written.append(text)

    server.script(Chat(calls=[("write", '{"text": "half')], finish=finish), "done")
    await agent(server.llm(), write).kickoff("Go")

    *_, asked, result = server.requests[1]["messages"]
    assert written == []
    assert told in result["content"]
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {}
    assert set(result) == {"role", "tool_call_id", "content"}


async def test_reasoning_goes_back_to_its_own_model_only(server):
    signature = {"google": {"thought_signature": "sig"}}
    server.script(
        Raw(
            [
                delta(reasoning_content="Hm", reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "H"}]),
                delta(reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "m", "signature": "s"}]),
                call(index=0, id="a", function={"name": "ping"}, extra_content=signature),
                DONE,
            ]
        ),
        "done",
    )
    _, output = await chunks_of(agent(server.llm("deepseek/a"), ping).stream("Go"))
    await agent(server.llm("deepseek/b"), ping).kickoff([*output.messages, {"role": "user", "content": "More"}])

    own, foreign = server.requests[1]["messages"][2], server.requests[2]["messages"][2]
    assert own["reasoning_content"].startswith("Hm")
    assert own["reasoning_details"] == [{"type": "reasoning.text", "index": 0, "text": "Hm", "signature": "s"}]
    assert own["tool_calls"][0]["extra_content"] == signature
    assert set(foreign) == {"role", "content", "tool_calls", "reasoning_content"}
    assert foreign["reasoning_content"] == ""  # DeepSeek demands the field
    assert "sig" not in json.dumps(foreign)


@pytest.mark.parametrize(("model", "name"), [("gpt-5", "max_completion_tokens"), ("mistral/m", "max_tokens")])
async def test_the_token_limit_has_the_name_that_the_vendor_knows(server, model, name):
    await server.script("ok").llm(model, max_tokens=9, temperature=0, extra_body={"top_k": 3}).complete("Hi")
    assert server.requests[0].keys() == {"model", "messages", name, "temperature", "top_k"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Pet(BaseModel):
    name: str = "Rex"
    animal: Annotated[Cat | Dog, Field(discriminator="kind")]


class TaggedPet(Pet):
    tags: dict[str, str]


async def test_a_schema_is_strict_where_that_keeps_its_meaning(server):
    llm = server.script("{}").llm()
    await llm.complete("Hi", response_format=Pet)
    await llm.complete("Hi", response_format=TaggedPet)

    strict, loose = (request["response_format"]["json_schema"] for request in server.requests)
    assert strict["strict"]
    assert strict["schema"]["required"] == ["name", "animal"]
    assert "anyOf" in strict["schema"]["properties"]["animal"]
    assert not any(word in json.dumps(strict) for word in ('"oneOf"', '"discriminator"', '"default"'))
    assert all(d["additionalProperties"] is False for d in strict["schema"]["$defs"].values())
    assert not loose["strict"]
    assert loose["schema"]["properties"]["tags"]["additionalProperties"] == {"type": "string"}


async def test_a_model_that_refuses_schemas_is_asked_without_one(server):
    server.script(failure(400, "This model does not support response format `json_schema`"), '{"kind": "cat"}')
    output = await agent(server.llm("groq/m")).kickoff("Go", response_format=Cat)
    assert output.pydantic == Cat(kind="cat")
    assert "response_format" not in server.requests[1]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_in_a_200_body_is_an_error(server, stream):
    server.script(Raw([json.dumps({"error": {"message": "upstream broke", "code": 400}})]))
    with pytest.raises(LLMError, match="upstream broke"):
        await server.llm().complete("Hi", stream=stream)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_server_that_ignores_the_stream_flag_is_understood(server, stream):
    reply = await server.script(Chat("Hi there").render(not stream)).llm().complete("Hi", stream=stream)
    assert reply.text == "Hi there"


@pytest.mark.parametrize("stream", [False, True])
async def test_half_a_character_does_not_fail_a_reply(server, stream):
    assert (await server.script("Hi \ud83d").llm().complete("Hi", stream=stream)).text == "Hi ?"


async def test_an_error_that_is_not_about_the_output_schema_does_not_turn_it_off(server):
    llm = server.script(*[failure(400, "Invalid schema for function")] * 2, "{}").llm()
    with pytest.raises(LLMError):
        await llm.complete("Hi", response_format=Cat)
    await llm.complete("Hi", response_format=Cat)
    assert "response_format" in server.requests[-1]


async def test_a_very_fast_stream_arrives_whole_and_leaves_its_connection_usable(server):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    words = [f"{number}\ndata: {json.dumps(head)[:-1]}, " for number in range(3000)]
    events = [sse({**head, "choices": [{"delta": {"content": word}}]}) for word in words]
    server.script(Raw(["".join(events[start : start + 10]) for start in range(0, 3000, 10)] + [DONE]))
    for _ in range(2):
        assert (await server.llm().complete("Go", stream=True)).text == "".join(words)
    assert len(server.connections) == 1
