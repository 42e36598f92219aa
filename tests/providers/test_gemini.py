import json

import pytest

from crewrt import Agent, LLMError
from crewrt.errors import LLMConnectionError, LLMRefusalError
from tests.builders import agent, chunks_of
from tests.model_server import KEY, Raw, gemini

CALL = {"functionCall": {"name": "ping", "args": {}, "id": "c1"}, "thoughtSignature": "b25l"}
SECOND = {"functionCall": {"name": "missing", "args": {}}}


def ping() -> str:
    return "pong"


async def test_a_key_alone_picks_gemini_and_stays_out_of_the_address(server, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    monkeypatch.setenv("GEMINI_BASE_URL", server.url.removesuffix("/v1"))
    server.script(gemini({"text": "ok"}))

    output = await Agent(role="Helper").kickoff("Hi")

    assert server.paths == ["/v1beta/models/gemini-3.1-flash-lite:generateContent"]
    assert server.headers[0]["x-goog-api-key"] == KEY
    assert output.cost > 0


async def test_each_signature_goes_back_on_its_own_part(server):
    signed = {"text": "", "thoughtSignature": "dHdv"}
    first = gemini({"text": "Hm", "thought": True}, {"text": "A"}, {"text": "B"}, CALL, SECOND, signed, stream=True)
    server.script(first, gemini({"text": "done"}, stream=True))

    chunks, output = await chunks_of(agent(server.llm("google/models/m"), ping).stream("Go"))

    _, own, results = server.requests[1]["contents"]
    found, failed = (part["functionResponse"] for part in results["parts"])
    assert server.paths[0] == "/v1/models/m:streamGenerateContent?alt=sse"
    assert own == {"role": "model", "parts": [{"text": "AB"}, CALL, SECOND, signed]}
    assert found == {"id": "c1", "name": "ping", "response": {"output": "pong"}}
    assert (failed["name"], list(failed["response"])) == ("missing", ["error"])
    assert (chunks[0].type, output.raw) == ("reasoning", "done")


async def test_without_parallel_calls_only_the_first_is_kept(server):
    reply = await server.script(gemini(CALL, SECOND)).llm("gemini/m").complete("Hi", parallel_tool_calls=False)
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (["ping"], "tool_calls")


@pytest.mark.parametrize(
    "reply", [gemini(finish="SAFETY"), Raw([json.dumps({"promptFeedback": {"blockReason": "SAFETY"}})])]
)
async def test_a_blocked_prompt_or_reply_is_a_refusal(server, reply):
    with pytest.raises(LLMRefusalError, match="SAFETY"):
        await agent(server.script(reply).llm("gemini/m")).kickoff("Go")


async def test_a_malformed_call_is_worth_another_try(server):
    with pytest.raises(LLMError, match="MALFORMED") as raised:
        await server.script(gemini(finish="MALFORMED_FUNCTION_CALL")).llm("gemini/m", max_retries=0).complete("Hi")
    assert raised.value.retryable


async def test_a_stream_with_no_finish_reason_is_cut_off(server):
    server.script(gemini({"text": "Half"}, finish=None, stream=True))
    with pytest.raises(LLMConnectionError, match="cut off"):
        await server.llm("gemini/m", max_retries=0).complete("Hi", stream=True)


@pytest.mark.parametrize(
    ("model", "settings", "config"),
    [
        ("gemini-2.5-flash", {"reasoning_effort": "low"}, {"thinkingBudget": 1024}),
        ("gemini-3-flash", {"reasoning_effort": "low"}, {"thinkingLevel": "LOW"}),
        ("gemini-3-flash", {"thinking": {"include_thoughts": True}}, {"includeThoughts": True}),
        ("gemini-2.5-flash", {"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinkingBudget": 9}),
    ],
)
async def test_thinking_and_extra_settings_share_the_generation_config(server, model, settings, config):
    server.script(gemini({"text": "ok"}))
    await server.llm(f"gemini/{model}", extra_body={"generationConfig": {"topK": 3}}, **settings).complete("Hi")
    assert server.requests[0]["generationConfig"] == {"thinkingConfig": config, "topK": 3}
