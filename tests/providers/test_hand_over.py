"""Each protocol takes over each other's history, with bodies that the vendors' SDKs accept."""

import json
from itertools import product

import pytest
from pydantic import BaseModel

from crewrt.errors import ConfigurationError
from tests.builders import agent
from tests.model_server import Chat, claude, failure, gemini, responses
from tests.providers import sdk_types

SECRET = "c2VjcmV0"
ODD_ID = "functions.add:" + "0" * 60
MODELS = {
    "chat": ("openai/gpt-5", {}),
    "responses": ("openai/gpt-5", {"api": "responses"}),
    "anthropic": ("anthropic/claude-haiku-4-5", {}),
    "gemini": ("gemini/gemini-3-flash", {}),
}
SUM = {"a": 1, "b": 2}
CALLS = {
    "chat": Chat("Adding.", [("add", SUM), ("missing", {})], extra={"reasoning_content": SECRET}),
    "responses": responses(
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SECRET},
        {"type": "message", "id": "m", "phase": "commentary", "content": [{"type": "output_text", "text": "Adding."}]},
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add", "arguments": json.dumps(SUM)},
    ),
    "anthropic": claude(
        {"type": "thinking", "thinking": "Hm", "signature": SECRET},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": SUM},
    ),
    "gemini": gemini(
        {"functionCall": {"name": "add", "args": SUM}, "thoughtSignature": SECRET},
        {"functionCall": {"name": "missing"}},
    ),
}
ANSWERS = {
    "chat": Chat("3"),
    "responses": responses({"type": "message", "content": [{"type": "output_text", "text": "3"}]}),
    "anthropic": claude({"type": "text", "text": "3"}),
    "gemini": gemini({"text": "3"}),
}


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


def model(server, protocol, **settings):
    name, own = MODELS[protocol]
    return server.llm(name, **own, **settings)


def check(protocol, body):
    getattr(sdk_types, f"check_{protocol}")(body)


def calling(*ids):
    calls = [{"id": one, "type": "function", "function": {"name": "add", "arguments": "{}"}} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "content": str(n or "")} for n, one in enumerate(ids)]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *reversed(results)]


@pytest.mark.parametrize(("first", "second"), list(product(MODELS, repeat=2)))
async def test_a_fallback_takes_over_in_the_middle_of_a_tool_loop(server, first, second):
    server.script(CALLS[first], CALLS[first], failure(404), ANSWERS[second])
    llm = model(server, first, fallbacks=[model(server, second)])

    output = await agent(llm, add).kickoff("Add")
    await model(server, second).complete([*output.messages, {"role": "user", "content": "Again, with no tools"}])

    assert output.raw == "3"
    for body in server.requests[3:]:
        assert (SECRET in json.dumps(body)) == (first == second)
        for message in body.get("messages", ()) if first == second else ():
            message.pop("reasoning_content", None)  # an extension, returned to the server that sent it
        check(second, body)


@pytest.mark.parametrize("protocol", MODELS)
async def test_an_awkward_history_is_accepted(server, protocol):
    history = [
        *calling(ODD_ID, "a.b", "a:b"),
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "More"},
        *calling("same"),
        *calling("same"),
        {"role": "user", "content": "Well?"},
    ]
    before = json.dumps(history)
    llm = model(server.script(ANSWERS[protocol]), protocol)

    await llm.complete(history)
    await llm.complete(history)

    check(protocol, server.requests[0])
    assert server.requests[0] == server.requests[1]
    assert json.dumps(history) == before


class Total(BaseModel):
    value: int
    note: str | None = None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", [None, "auto", "none", "required", "add"])
@pytest.mark.parametrize("protocol", MODELS)
async def test_every_part_of_a_request_has_the_sdks_shape(server, protocol, choice, stream):
    content = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1n"}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"}},
    ]
    llm = model(server.script(ANSWERS[protocol]), protocol, max_tokens=99, stop="END", seed=1, reasoning_effort="low")

    reply = await llm.complete(
        [{"role": "system", "content": "Be brief. " * 500}, {"role": "user", "content": content}],
        tools=[{"name": "add", "description": "Add"}],
        tool_choice=choice,
        parallel_tool_calls=False,
        response_format=Total,
        stream=stream,
    )

    check(protocol, server.requests[0])
    sent = json.dumps(server.requests[0])
    assert all(piece in sent for piece in ("Be brief", "Look", "aW1n", "cGRm", '"note"', "99"))
    if protocol != "gemini" and choice != "none":
        assert '"parallel_tool_calls": false' in sent or '"disable_parallel_tool_use": true' in sent
    assert (reply.text, reply.usage.total_tokens) == ("3", 15)


@pytest.mark.parametrize("protocol", MODELS)
async def test_the_check_notices_a_stray_key_deep_in_a_body(server, protocol):
    await model(server.script(ANSWERS[protocol]), protocol).complete([{"role": "user", "content": "Hi"}, *calling("a")])
    body = server.requests[0]
    turn = (body.get("messages") or body.get("input") or body["contents"])[1]
    (turn.get("tool_calls") or turn.get("content") or turn.get("parts") or [turn])[0]["stray"] = 1
    with pytest.raises((AssertionError, ValueError)):
        check(protocol, body)


async def test_mistral_gets_its_own_form_of_id_and_a_reply_after_results(server):
    await server.script("ok").llm("mistral/m").complete([*calling("toolu_1"), {"role": "user", "content": "Hi"}])
    call, result, reply, _ = server.requests[0]["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"]
    assert (len(result["tool_call_id"]), result["tool_call_id"].isalnum(), reply["role"]) == (9, True, "assistant")


async def test_googles_compatible_endpoint_is_told_that_foreign_calls_are_unsigned(server):
    await server.script("ok").llm("gemini/m", base_url=f"{server.url}beta/openai/").complete(calling("a"))
    assert server.paths == ["/v1beta/openai/chat/completions"]
    assert server.requests[0]["messages"][0]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


async def test_a_thinking_budget_waits_for_the_end_of_a_foreign_tool_loop(server):
    llm = model(server.script(ANSWERS["anthropic"]), "anthropic", thinking={"type": "enabled", "budget_tokens": 1024})
    loop = [{"role": "user", "content": "Hi"}, *calling("a"), *calling("b")]
    await llm.complete(loop)
    await llm.complete([*loop, {"role": "assistant", "content": "3"}, {"role": "user", "content": "More"}])
    assert ["thinking" in body for body in server.requests] == [False, True]


@pytest.mark.parametrize("protocol", MODELS)
async def test_short_forms_of_parts_are_accepted_and_system_parts_stay_apart(server, protocol):
    image, file = {"type": "image_url", "image_url": "data:image/png;base64,aW1n"}, {"file_id": "file-1"}
    await model(server.script(ANSWERS[protocol]), protocol).complete(
        [
            {"role": "system", "content": ["Rules", "Ann"]},
            {"role": "user", "content": ["Look", image, {"type": "file", "file": file}]},
        ]
    )
    check(protocol, server.requests[0])
    sent = json.dumps(server.requests[0])
    assert all(piece in sent for piece in ("Rules", "Ann", "Look", "aW1n", "file-1"))
    assert "RulesAnn" not in sent


@pytest.mark.parametrize(
    "part",
    [
        None,
        ["Hi"],
        {"text": 1},
        {"type": "text"},
        {"type": "image_url", "url": "a.png"},
        {"type": "file", "file": {}},
        {"type": "input_audio", "input_audio": {"data": "YQ=="}},
    ],
)
async def test_a_malformed_part_is_refused_with_its_place(server, part):
    with pytest.raises(ConfigurationError, match="Message 0 has a malformed part"):
        await server.llm().complete([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("protocol", ["responses", "anthropic", "gemini"])
async def test_an_image_in_a_tool_result_reaches_the_model(server, protocol):
    history = [{"role": "user", "content": "Look"}, *calling("a", "b")]
    history[2]["content"] = ["Screen", {"type": "image_url", "image_url": {"url": "data:image/png;base64,aW1n"}}]
    await model(server.script(ANSWERS[protocol]), protocol).complete(history)
    check(protocol, server.requests[0])
    assert [json.dumps(server.requests[0]).count(piece) for piece in ("Screen", "aW1n")] == [1, 1]


@pytest.mark.parametrize("protocol", MODELS)
async def test_tools_in_extra_body_are_sent_beside_the_agents(server, protocol):
    search = {"type": "web_search"}
    helper = agent(model(server.script(ANSWERS[protocol]), protocol, extra_body={"tools": [search]}), add)
    await helper.kickoff("Go")
    await helper.kickoff("Go")
    assert [(body["tools"][0], len(body["tools"])) for body in server.requests] == [(search, 2)] * 2
