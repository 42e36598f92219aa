import asyncio

import pytest

from crewrt import LLM, Budget, LLMError, set_price
from crewrt.errors import BudgetExceededError, LLMConfigurationError, OutputValidationError
from crewrt.flow import Flow, start
from crewrt.testing import ScriptedLLM
from tests.builders import agent, chunks_of, crew
from tests.model_server import HANG, KEY, Chat, Raw, delta, failure

SOON = {"retry-after-ms": "1"}


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (failure(503, headers=SOON), 3),
        (failure(429, headers={"retry-after": "3600"}), 1),
        (failure(429, code="insufficient_quota"), 1),
        (failure(401), 1),
        (failure(400, "maximum context length is 8"), 1),
    ],
)
async def test_the_next_model_is_asked_once_retries_are_of_no_use(server, error, tries):
    server.script(lambda body: "ok" if body["model"] == "spare" else error)
    llm = server.llm("openai/main", fallbacks=[server.llm("openai/spare")])
    assert (await agent(llm, respect_context_window=False).kickoff("Go")).raw == "ok"
    assert [body["model"] for body in server.requests] == ["main"] * tries + ["spare"]


async def test_text_is_withdrawn_and_events_and_cost_name_the_model_that_answered(server, heard):
    set_price("openai/free", input=0, output=0)
    set_price("openai/paid", input=1, output=2)
    server.script(Raw([delta(content="Half")]), "Whole")
    llm = server.llm("openai/free", max_retries=0, fallbacks=[server.llm("openai/paid")])

    chunks, output = await chunks_of(agent(llm).stream("Go"))

    calls = [event for event in heard if event.type.startswith("llm_call")]
    assert [chunk.type for chunk in chunks] == ["text", "reset", "text"]
    assert [event.model for event in calls] == ["openai/free", "openai/free", "openai/paid"]
    assert "openai/paid" in calls[1].error
    assert len({event.path for event in calls}) == 1
    assert (output.cost, output.token_usage.successful_requests) == (pytest.approx(20e-6), 1)


async def test_a_resumed_run_replays_the_fallbacks_answer_and_price(server, checkpoint):
    set_price("openai/paid", input=1, output=2)
    server.script(failure(404), "one", failure(404), failure(404), failure(404), "two")
    team = crew(agent(server.llm(fallbacks=[server.llm("openai/paid")])), "1", "2", checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await team.kickoff(run_id="r")

    output = await team.resume("r")

    assert ([task.raw for task in output.tasks_output], len(server.requests)) == (["one", "two"], 6)
    assert output.cost == pytest.approx(40e-6)


async def test_when_all_fail_each_is_asked_once_and_named_without_its_key(server):
    server.script(failure(401, f"Bad key {KEY}"))
    second = server.llm("openai/b", fallbacks=[server.llm("openai/c")])
    first = server.llm("openai/a", fallbacks=[second])
    second.fallbacks = [*second.fallbacks, first]

    with pytest.raises(LLMError, match="openai/c") as raised:
        await first.complete("Hi")

    assert [note.split()[0] for note in raised.value.__notes__] == ["openai/a", "openai/b"]
    assert KEY not in str(raised.value.__notes__) + repr(first) + str(first.model_dump())


async def test_a_cancelled_call_does_not_fall_back(server):
    spare = ScriptedLLM(["never"])
    call = asyncio.create_task(server.script(Raw([HANG])).llm(fallbacks=[spare]).complete("Hi"))
    await server.hanging.wait()
    call.cancel()
    await asyncio.wait([call])
    assert (call.cancelled(), spare.requests) == (True, [])


async def test_a_budget_in_dollars_needs_the_fallbacks_price(server):
    llm = server.script(failure(404)).llm("gpt-4o-mini", fallbacks=[server.llm("openai/unlisted")])
    with pytest.raises(BudgetExceededError, match="unlisted"):
        await agent(llm, budget=Budget(max_cost=1)).kickoff("Go")
    assert len(server.requests) == 1


def test_a_fallback_is_checked_before_it_is_needed():
    with pytest.raises(LLMConfigurationError, match="Did you mean"):
        LLM("ollama/m", fallbacks=["antropic/m"])
    with pytest.raises(LLMConfigurationError, match="ANTHROPIC_API_KEY"):
        LLM("ollama/m", fallbacks=["anthropic/m"]).check()


@pytest.mark.parametrize("in_task", [False, True])
async def test_a_cut_is_judged_by_the_limit_of_the_model_that_answered(server, in_task):
    server.script(lambda body: failure(401) if body["model"] == "main" else Chat("Hal", finish="length"))

    async def ask(main, spare):
        llm = server.llm("openai/main", max_tokens=main, fallbacks=[server.llm("openai/spare", max_tokens=spare)])
        return (await crew(agent(llm)).kickoff()).raw if in_task else await llm.acall("Go")

    assert await ask(None, 5) == "Hal"
    with pytest.raises(OutputValidationError, match="limit of openai/spare"):
        await ask(5, None)


async def test_a_fallbacks_cut_is_kept_again_on_resume(server, checkpoint):
    server.script(failure(401), Chat("Hal", finish="length"))
    llm, heard = server.llm("openai/main", fallbacks=[server.llm("openai/spare", max_tokens=5)]), []

    class Asking(Flow):
        @start()
        async def ask(self):
            heard.append(await llm.acall("Go"))
            if len(heard) == 1:
                raise OSError("down")

    with pytest.raises(OSError, match="down"):
        await Asking(checkpoint=checkpoint).kickoff(run_id="r")
    await Asking(checkpoint=checkpoint).resume("r")

    assert (heard, len(server.requests)) == (["Hal", "Hal"], 2)
