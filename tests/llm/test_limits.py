"""Rates, budgets, retries and the context window."""

import asyncio
import json
import time

import pytest

from crewrt import Budget, Crew, LLMError, RateLimiter, Task, set_price, tool
from crewrt.errors import BudgetExceededError, ContextWindowError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results
from tests.model_server import Chat, failure

ACT = tool(lambda: "ok", name="act")


@pytest.mark.parametrize("owner", ["agent", "crew"])
async def test_max_rpm_is_shared_by_concurrent_runs_and_the_wait_can_be_cancelled(owner):
    llm = ScriptedLLM(["ok"] * 5)
    team = crew(agent(llm, max_rpm=3)) if owner == "agent" else crew(agent(llm), max_rpm=3)
    results = await asyncio.gather(*(asyncio.wait_for(team.kickoff(), 0.5) for _ in range(5)), return_exceptions=True)
    assert (len(llm.requests), [type(result) for result in results[3:]]) == (3, [TimeoutError] * 2)


async def test_no_period_ever_holds_more_than_the_limit():
    limiter = RateLimiter(3, seconds=0.05)

    async def take():
        slot = await limiter.acquire()
        assert time.monotonic() >= slot.at
        return slot.at

    times = sorted(await asyncio.gather(*(take() for _ in range(10))))
    assert all(later - earlier >= 0.05 - 1e-9 for earlier, later in zip(times, times[3:], strict=False))


@pytest.mark.parametrize("budget", [Budget(max_requests=3), Budget(max_tokens=45), Budget(max_cost=0.00005)])
async def test_a_budget_stops_each_run_by_itself(server, budget):
    set_price("openai/priced", input=1, output=2)
    helper = agent(server.script(Chat(calls=[("act", {})])).llm("openai/priced"), ACT, budget=budget)
    results = await asyncio.gather(helper.kickoff("Go"), helper.kickoff("Go"), return_exceptions=True)
    assert ([type(result) for result in results], len(server.requests)) == ([BudgetExceededError] * 2, 6)


async def test_a_budget_counts_parallel_and_replayed_calls(checkpoint):
    llm = ScriptedLLM([lambda request: asyncio.sleep(0.01, "ok")] * 9)
    tasks = [Task(description=str(n), agent=agent(llm), async_execution=n < 4) for n in range(5)]
    with pytest.raises(BudgetExceededError):
        await Crew(tasks=tasks).kickoff(budget=Budget(max_requests=2))
    assert len(llm.requests) <= 2

    team = crew(agent(lambda messages: "ok"), "1", "2", "3", checkpoint=checkpoint)
    with pytest.raises(BudgetExceededError):
        await team.kickoff(run_id="r", budget=Budget(max_requests=2))
    with pytest.raises(BudgetExceededError):
        await team.resume("r", budget=Budget(max_requests=2))
    assert (await team.resume("r", budget=Budget(max_requests=3))).raw == "ok"


async def test_cost_comes_from_the_price_list_and_is_none_when_unknown(server):
    usage = {"prompt_tokens": 1010, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 1000}}
    server.script(Chat("ok", usage=usage))

    assert (await crew(agent(server.llm("gpt-4o-mini"))).kickoff()).cost == pytest.approx(0.0000795)
    assert (await agent(server.llm()).kickoff("Go")).cost is None
    with pytest.raises(BudgetExceededError, match="set_price"):
        await agent(server.llm(), budget=Budget(max_cost=1)).kickoff("Go")


@pytest.mark.parametrize(
    ("settings", "options", "requests"),
    [
        ({}, {}, 9),
        ({}, {"max_retry_limit": 0}, 3),
        ({"max_retries": 0}, {}, 1),
        ({"max_retries": 0}, {"max_retry_limit": 1}, 2),
    ],
)
async def test_an_agent_retries_the_request_and_not_the_task(server, settings, options, requests):
    ran = []
    server.script(Chat(calls=[("act", {})]), failure(500, headers={"retry-after-ms": "1"}))
    with pytest.raises(LLMError):
        await agent(server.llm(**settings), tool(lambda: ran.append(1), name="act"), **options).kickoff("Go")
    assert (len(server.requests) - 1, ran) == (requests, [1])


async def test_a_function_model_that_raises_is_tried_again():
    assert (await agent(ScriptedLLM([OSError(), OSError(), "ok"])).kickoff("Go")).raw == "ok"
    with pytest.raises(OSError, match="third"):
        await agent(ScriptedLLM([OSError(), OSError(), OSError("third")])).kickoff("Go")


async def test_a_huge_result_is_capped_in_the_prompt_and_kept_whole_outside_it():
    huge = tool(lambda: "A" + "x" * 5_000_000 + "Z", name="act")
    output = await agent(ScriptedLLM([ToolCall("act"), "ok"]), huge).kickoff("Go")
    [shown] = tool_results(output.messages)
    assert (shown[0], shown[-1], "truncated" in shown, len(shown) <= 50_000) == ("A", "Z", True, True)
    assert len(output.tool_results[0].result) == 5_000_002


async def test_requests_fit_a_declared_window(server):
    llm = server.script("word " * 480).llm(context_window=2000, max_tokens=500)
    await crew(agent(llm), *(f"Task {n}" for n in range(5))).kickoff()
    assert max(len(json.dumps(request["messages"])) for request in server.requests) < 1500 * 4
    assert server.requests[-1]["messages"][1]["content"].startswith("Task 4")


async def test_an_overflow_compacts_keeps_calls_with_their_results_and_is_remembered(server):
    overflows = []

    def small_model(body):
        messages = body["messages"]
        if len(json.dumps(messages)) > 5000:
            overflows.append(1)
            return failure(400, "This model's maximum context length is 1000 tokens")
        assert messages[1]["content"] == "Go"
        assert [m["role"] for m in messages[2:]] == ["assistant", "tool"] * (len(messages) // 2 - 1)
        return Chat(calls=[("act", {})]) if len(server.requests) < 20 else "done"

    helper = agent(server.script(small_model).llm(), tool(lambda: "x" * 2000, name="act"))
    output = await helper.kickoff("Go")

    assert (output.raw, len(overflows) <= 2) == ("done", True)
    assert set(tool_results(output.messages)) == {"x" * 2000}


@pytest.mark.parametrize(
    ("options", "prompt", "requests"),
    [({"respect_context_window": False}, "x" * 9999, 1), ({}, "Go", 1), ({}, "x" * 99999, 6)],
    ids=["off", "nothing to cut", "never fits"],
)
async def test_compaction_is_bounded(server, options, prompt, requests):
    with pytest.raises(ContextWindowError):
        await agent(server.script(failure(400, "prompt is too long")).llm(), **options).kickoff(prompt)
    assert len(server.requests) == requests


@pytest.mark.parametrize("owner", ["agent", "crew"])
async def test_one_model_picks_the_tools_and_the_other_answers(owner):
    chooser, writer = ScriptedLLM([ToolCall("act"), "unused words"]), ScriptedLLM(["answer"])
    option = {"function_calling_llm": chooser}
    team = crew(agent(writer, ACT, **option)) if owner == "agent" else crew(agent(writer, ACT), **option)

    chunks, output = await chunks_of(team.stream())

    assert "".join(chunk.content for chunk in chunks) == output.raw == "answer"
    assert writer.requests[0].messages[-1]["content"] == "ok"
