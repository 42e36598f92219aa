import asyncio

import anyio
import pytest

from crewrt import Crew, LLMError, Task, event_bus
from crewrt.errors import RunCancelledError
from crewrt.events import StepEndedEvent, StepStartedEvent
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, until
from tests.model_server import HANG, Raw, delta

THREE_THEN_SILENCE = Raw([delta(content="a"), delta(content="b"), delta(content="c"), HANG])


async def test_chunks_have_their_type_task_and_agent():
    def look(word: str):
        return word.upper()

    first = agent(ScriptedLLM([Reply(reasoning="hm", tool_calls=[ToolCall("look", {"word": "a"}, "c1")]), "x"]), look)
    second = agent(ScriptedLLM(["y z"]), role="Writer")
    team = Crew(tasks=[Task(description="Find", name="find", agent=first), Task(description="Write", agent=second)])

    chunks, output = await chunks_of(team.stream())

    assert [(c.type, c.content, c.task_index, c.task_name, c.agent_role) for c in chunks] == [
        ("reasoning", "", 0, "find", "Helper"),
        ("tool_use", "", 0, "find", "Helper"),
        ("tool_result", "", 0, "find", "Helper"),
        ("text", "x", 0, "find", "Helper"),
        ("text", "y ", 1, "Write", "Writer"),
        ("text", "z", 1, "Write", "Writer"),
    ]
    assert (chunks[0].reasoning, chunks[1].arguments, chunks[2].result) == ("hm", {"word": "a"}, "A")
    assert {chunk.run_id for chunk in chunks} == {output.run_id}


async def test_events_are_numbered_without_gaps_and_name_their_parents():
    async with crew(agent(ScriptedLLM(["a b"]))).stream() as run:
        events = [event async for event in run.events()]

    assert [(event.type, event.parent) for event in events] == [
        ("crew_kickoff_started", None),
        ("task_started", "crew"),
        ("agent_execution_started", "crew/task:0"),
        ("llm_call_started", "crew/task:0/agent"),
        ("llm_stream_chunk", "crew/task:0/agent"),
        ("llm_stream_chunk", "crew/task:0/agent"),
        ("llm_call_completed", "crew/task:0/agent"),
        ("agent_execution_completed", "crew/task:0"),
        ("task_completed", "crew"),
        ("crew_kickoff_completed", None),
    ]
    assert [event.seq for event in events] == list(range(1, 11))


async def test_a_failure_is_raised_after_the_chunks_that_came_before_it():
    seen = []
    async with crew(agent(ScriptedLLM(["ok", LLMError("down")])), "1", "2").stream() as run:
        with pytest.raises(LLMError, match="down"):  # noqa: PT012
            async for chunk in run:
                seen.append(chunk.content)
    assert seen == ["ok"]


async def test_a_slow_reader_holds_the_run_back_and_result_drains_it():
    produced = 0

    async def endless(messages):
        nonlocal produced
        for produced in range(1, 20_001):  # noqa: B007
            yield "x"

    async with agent(endless).stream("Go") as run:
        await anext(aiter(run))
        await asyncio.sleep(0.05)
        assert produced < 1000
        assert len((await run.result()).raw) == 20_000


async def test_leaving_the_block_closes_the_request_and_keeps_the_partial_turn(server, heard, no_tasks_left):
    helper = agent(server.script(THREE_THEN_SILENCE).llm())

    async with helper.stream("Go") as run:
        async for chunk in run:
            if chunk.content == "c":
                break

    await server.left.wait()
    await event_bus.flush()
    assert (run.interrupted, run.get_full_text()) == (True, "abc")
    assert run.token_usage.estimated
    assert run.token_usage.completion_tokens > 0
    assert [(event.type, getattr(event, "partial_text", None)) for event in heard[-2:]] == [
        ("llm_call_cancelled", "abc"),
        ("step_cancelled", None),
    ]
    no_tasks_left()


async def test_many_cancelled_streams_leave_the_pool_usable(server):
    helper = agent(server.script(*[THREE_THEN_SILENCE] * 20, "fine").llm())
    for _ in range(20):
        async with helper.stream("Go") as run:
            await anext(aiter(run))
    assert (await helper.kickoff("Go")).raw == "fine"


async def test_cancelling_kickoff_closes_the_request_and_ends_each_step_once(server, heard, no_tasks_left):
    call = asyncio.create_task(crew(agent(server.script(Raw([HANG])).llm())).kickoff())
    await server.hanging.wait()

    call.cancel()

    with pytest.raises(asyncio.CancelledError):
        await call
    await server.left.wait()
    await event_bus.flush()
    started = [event.path for event in heard if isinstance(event, StepStartedEvent)]
    assert [event.path for event in heard if isinstance(event, StepEndedEvent)] == started[::-1]
    no_tasks_left()


async def test_an_anyio_scope_cancels_a_stream_too(server, no_tasks_left):
    helper = agent(server.script(THREE_THEN_SILENCE).llm())
    with anyio.CancelScope() as scope:
        async with helper.stream("Go") as run:
            async for _ in run:
                scope.cancel()
    assert scope.cancelled_caught
    await server.left.wait()
    no_tasks_left()


async def test_closing_a_users_generator_cancels_the_run_and_not_the_user(server):
    async def sse():
        async with agent(server.script(THREE_THEN_SILENCE).llm()).stream("Go") as run:
            async for chunk in run:
                yield chunk.content

    async for _ in sse():
        break
    await server.left.wait()
    await event_bus.drain()
    assert not asyncio.current_task().cancelling()


async def test_dropping_a_stream_cancels_its_run(server):
    async for _ in await crew(agent(server.script(THREE_THEN_SILENCE).llm()), stream=True).kickoff():
        break
    await server.left.wait()
    await until(lambda: not event_bus.runs())


async def test_a_tool_that_swallows_cancellation_cannot_keep_the_run_going():
    entered = asyncio.Event()

    async def stubborn():
        entered.set()
        try:
            await asyncio.sleep(120)
        except BaseException:
            return "survived"

    llm = ScriptedLLM([ToolCall("stubborn"), "never"])
    call = asyncio.create_task(agent(llm, stubborn).kickoff("Go", run_id="r"))
    await entered.wait()

    assert event_bus.cancel("r")

    with pytest.raises(RunCancelledError):
        await call
    assert len(llm.requests) == 1
