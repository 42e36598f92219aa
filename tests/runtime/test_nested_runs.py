"""A kickoff inside a tool joins the run around it."""

import asyncio

import pytest

from crewrt import HumanFeedbackPending, event_bus, tool
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, tool_results
from tests.model_server import HANG, Chat, Raw


def relay(messages):
    """Calls `consult`, and then answers with its result."""
    return messages[-1]["content"] if messages[-1]["role"] == "tool" else ToolCall("consult")


@pytest.mark.parametrize("style", ["async", "sync"])
async def test_an_inner_kickoff_shares_the_stream_and_usage(server, style):
    llm = server.script(Chat(calls=[("consult", {})]), "inner", "outer").llm()
    expert = agent(llm, role="Expert")
    ask = (lambda: expert.kickoff("Q")) if style == "async" else (lambda: expert.kickoff_sync("Q"))

    chunks, output = await chunks_of(agent(llm, tool(ask, name="consult")).stream("Go"))

    assert [(c.agent_role, c.content) for c in chunks if c.content] == [("Expert", "inner"), ("Helper", "outer")]
    assert (tool_results(output.messages), output.token_usage.total_tokens) == (["inner"], 45)


async def test_cancellation_reaches_an_inner_run_started_from_a_thread(server, no_tasks_left):
    expert = agent(server.script(Raw([HANG])).llm())
    call = asyncio.create_task(agent(relay, tool(lambda: expert.kickoff_sync("Q"), name="consult")).kickoff("Go"))
    await server.hanging.wait()
    call.cancel()
    await asyncio.wait([call])
    await server.left.wait()
    no_tasks_left()


async def test_more_nested_sync_runs_than_threads_do_not_deadlock():
    expert = agent(lambda messages: "inner")
    helper = agent(relay, tool(lambda: expert.kickoff_sync("Q"), name="consult"))
    outputs = await asyncio.gather(*(helper.kickoff("Go") for _ in range(250)))
    assert {output.raw for output in outputs} == {"inner"}


async def test_an_inner_kickoff_with_its_own_id_is_a_run_apart():
    async def consult():
        return (await agent(ScriptedLLM(["a"])).kickoff("Q", run_id="apart")).run_id

    output = await agent(relay, consult).kickoff("Go")
    assert (output.raw, output.token_usage.successful_requests) == ("apart", 2)


@pytest.mark.parametrize("saved", [True, False])
async def test_inner_runs_under_gather_pause_together_and_find_their_own_records(checkpoint, saved):
    sent, order = [], ["a", "b"]

    @tool(requires_approval=True)
    async def send(to: str):
        sent.append(to)
        return f"sent {to}"

    def model(messages):
        last = messages[-1]
        return last["content"] if last["role"] == "tool" else ToolCall("send", {"to": last["content"]})

    async def consult():
        outputs = await asyncio.gather(*(agent(model, send).kickoff(name) for name in order))
        return {name: output.raw for name, output in sorted(zip(order, outputs, strict=True))}

    helper = agent(relay, consult, checkpoint=saved and checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.kickoff("Go")
    assert (len(paused.value.requests), sent, event_bus.runs()) == (2, [], [])

    order.reverse()
    output = await helper.resume(paused.value, {request.id: True for request in paused.value.requests})

    assert (output.raw, sorted(sent)) == ('{"a":"sent a","b":"sent b"}', ["a", "b"])
    assert output.token_usage.successful_requests == 6
