import json

import pytest

from crewrt import Budget, LLMError
from crewrt.errors import BudgetExceededError
from tests.builders import agent
from tests.model_server import USAGE, Chat, Raw, claude, gemini, responses, sse

MALFORMED = gemini(finish="MALFORMED_FUNCTION_CALL")
DOWN = {"message": "down"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "settings", "reply"),
    [
        ("gemini/m", {}, MALFORMED),
        ("anthropic/m", {}, claude(stop="schema_enforcement_failed")),
        ("openai/m", {}, Chat(finish="error")),
        ("openai/m", {}, Raw([json.dumps({"error": DOWN, "usage": USAGE})])),
        ("openai/m", {}, Raw([sse({"choices": [], "usage": USAGE})])),
        ("openai/m", {"api": "responses"}, responses(status="failed", error=DOWN)),
    ],
)
async def test_a_failed_reply_that_reports_usage_is_counted(server, model, settings, reply, stream):
    llm = server.script(reply, "ok").llm(model, **settings, stream=stream, max_retries=0, fallbacks=[server.llm()])
    usage = (await agent(llm).kickoff("Go")).token_usage
    assert (usage.total_tokens, usage.successful_requests, usage.estimated) == (30, 1, False)


async def test_failed_replies_use_up_a_budget_of_tokens(server):
    with pytest.raises(BudgetExceededError, match="used 30"):
        await agent(server.script(MALFORMED).llm("gemini/m"), budget=Budget(max_tokens=20)).kickoff("Go")
    assert len(server.requests) == 2


async def test_a_retry_is_not_a_second_request_to_a_budget(server):
    llm = server.script(MALFORMED, gemini({"text": "ok"})).llm("gemini/m")
    assert (await agent(llm, budget=Budget(max_requests=1)).kickoff("Go")).raw == "ok"


async def test_unreadable_usage_does_not_hide_the_error(server):
    with pytest.raises(LLMError, match="down"):
        await server.script(Raw([json.dumps({"error": DOWN, "usage": "many"})])).llm(max_retries=0).acall("Go")
