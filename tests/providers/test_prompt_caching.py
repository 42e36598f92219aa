import json

import pytest

from crewrt import LLMError
from tests.builders import agent
from tests.model_server import claude, failure

CLAUDE = "anthropic/claude-haiku-4-5"
OK = claude({"type": "text", "text": "ok"})
TOOLS = [{"name": "ping"}]
CHAT = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(5)]


def marks(body):
    return json.dumps(body).count("cache_control")


@pytest.mark.parametrize(
    ("model", "setting", "counts"),
    [
        (CLAUDE, None, [0, 2, 2]),
        (CLAUDE, False, [0, 0, 0]),
        ("anthropic/deepseek-chat", None, [0, 0, 0]),
        ("anthropic/deepseek-chat", True, [1, 2, 2]),
    ],
)
async def test_what_is_marked_in_a_one_shot_call_a_tool_loop_and_a_chat(server, model, setting, counts):
    llm = server.script(OK).llm(model, prompt_caching=setting)
    await llm.complete("Hi")
    await llm.complete("Hi", tools=TOOLS)
    await llm.complete(CHAT)
    assert list(map(marks, server.requests)) == counts


async def test_a_long_system_prompt_is_marked_for_the_time_asked(server):
    messages = [{"role": "system", "content": "Rule. " * 1000}, *CHAT]
    await server.script(OK).llm(CLAUDE, prompt_caching="1h").complete(messages, tools=TOOLS)
    assert server.requests[0]["system"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert marks(server.requests[0]) == 4


async def test_a_gateway_that_refuses_marks_gets_none_from_then_on(server):
    llm = server.script(failure(400, "cache_control: Extra inputs are not permitted"), OK).llm(CLAUDE)
    await llm.complete(CHAT, tools=TOOLS)
    await llm.complete(CHAT, tools=TOOLS)
    assert list(map(marks, server.requests)) == [3, 0, 0]


async def test_a_users_own_marks_are_the_only_ones_and_their_refusal_is_raised(server):
    own = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}]
    with pytest.raises(LLMError, match="cache_control"):
        await server.script(failure(400, "No cache_control")).llm(CLAUDE).complete(own, tools=TOOLS)
    assert list(map(marks, server.requests)) == [1]


MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
MARKED = {"type": "text", "text": "Rules", **MARK}


async def test_a_mark_on_a_system_part_stays_where_it_is(server):
    await server.script(OK).llm(CLAUDE).complete([{"role": "system", "content": [MARKED, "Ann"]}, *CHAT], tools=TOOLS)
    assert server.requests[0]["system"] == [MARKED, {"type": "text", "text": "Ann"}]
    assert marks(server.requests[0]) == 1


@pytest.mark.parametrize(
    ("index", "part"),
    [(0, {"type": "image_url", "image_url": "https://a.invalid/b.png", **MARK}), (1, MARKED), (2, MARKED)],
)
async def test_a_mark_on_an_image_a_reply_or_a_result_is_kept(server, index, part):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "ping"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "pong"},
    ]
    messages[index]["content"] = [part]
    await server.script(OK).llm(CLAUDE).complete(messages, tools=TOOLS)
    assert MARK.items() <= server.requests[0]["messages"][index]["content"][-1].items()
    assert marks(server.requests[0]) == 1


@pytest.mark.parametrize(("ttl", "cost"), [("5m", 0.125), ("1h", 0.2)])
async def test_a_write_is_priced_by_how_long_it_is_kept(server, ttl, cost):
    usage = {"cache_creation_input_tokens": 100_000, "cache_creation": {f"ephemeral_{ttl}_input_tokens": 100_000}}
    llm = server.script(claude({"type": "text", "text": "ok"}, usage=usage)).llm(CLAUDE, prompt_caching=ttl)
    assert (await agent(llm).kickoff("Hi")).cost == pytest.approx(cost)
