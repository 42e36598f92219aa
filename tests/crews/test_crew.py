import asyncio
import gc
import re
import resource
import weakref
from contextlib import suppress

import pytest

from crewrt import Agent, Crew, CrewStreamingOutput, LLMError, Task, tool
from crewrt.errors import ConfigurationError, MissingInputError, NoAnswerError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew
from tests.model_server import Chat


def prompt(llm, index):
    return llm.requests[index].messages[1]["content"]


async def test_tasks_run_in_order_with_their_own_usage(server):
    output = await crew(agent(server.script("one", "two").llm()), "First", "Second").kickoff()

    assert (output.raw, str(output)) == ("two", "two")
    assert [(t.description, t.agent, t.raw, t.token_usage.total_tokens) for t in output.tasks_output] == [
        ("First", "Helper", "one", 15),
        ("Second", "Helper", "two", 15),
    ]
    assert (output.token_usage.total_tokens, output.token_usage.successful_requests) == (30, 2)


async def test_context_is_all_earlier_tasks_unless_chosen():
    llm = ScriptedLLM(["ALPHA", "BETA", "c", "d", "e"])
    worker = agent(llm)
    first, second, third = (Task(description=name, agent=worker) for name in "123")
    chosen, blind = Task(description="4", agent=worker, context=[second]), Task(description="5", agent=worker)
    blind.context = None

    await Crew(tasks=[first, second, third, chosen, blind]).kickoff()

    assert prompt(llm, 2).endswith("ALPHA\n\n----------\n\nBETA")
    assert re.findall("ALPHA|BETA", prompt(llm, 3)) == ["BETA"]
    assert prompt(llm, 4) == "5"


async def test_task_tools_replace_the_agents():
    llm = ScriptedLLM(["a", "b"])
    worker = agent(llm, tool(lambda: 0, name="own"))
    special = Task(description="1", agent=worker, tools=[tool(lambda: 0, name="special")])
    await Crew(tasks=[special, Task(description="2", agent=worker)]).kickoff()
    assert [[spec.name for spec in request.tools] for request in llm.requests] == [["special"], ["own"]]


async def test_placeholders_are_filled_in_one_pass_and_other_braces_stay():
    llm = ScriptedLLM(["a", "b"])
    text = '{topic} {other} {"a": 1} { x } {x.y} {0} {} {{other}} {主题}'
    shared = crew(agent(llm, role="{topic} expert\n"), text)

    output = await shared.kickoff(inputs={"topic": "{other}", "other": [1], "主题": "蜂"})
    await shared.kickoff({"topic": "y", "other": "z", "主题": ""})

    assert prompt(llm, 0).startswith('{other} [1] {"a": 1} { x } {x.y} {0} {} {[1]} 蜂')
    assert output.tasks_output[0].agent == "{other} expert"
    assert "[1]" not in repr(llm.requests[1].messages)
    assert shared.tasks[0].description == text


async def test_all_missing_inputs_are_named_before_any_call():
    llm = ScriptedLLM(["a"])
    with pytest.raises(MissingInputError, match=r"'year'.*'tone'.*only \['topic'\].*kickoff\(inputs="):
        await crew(agent(llm, goal="Be {tone}"), "{topic}", "In {year}").kickoff({"topic": "x"})
    assert llm.requests == []


async def test_with_no_inputs_at_all_braces_are_text_and_a_warning_says_so():
    llm = ScriptedLLM(["a"])
    with pytest.warns(UserWarning, match="'id'"):
        await crew(agent(llm), "Document GET /users/{id}").kickoff()
    assert "/users/{id}" in prompt(llm, 0)


async def test_task_output_is_readable_inside_its_run_only():
    def peek():
        return f"{shared.tasks[0].output.raw} {shared.tasks[1].output}"

    shared = crew(agent(ScriptedLLM(["one", ToolCall("peek")]), tool(peek, result_as_answer=True)), "1", "2")

    assert (await shared.kickoff()).raw == "one None"
    with pytest.raises(ConfigurationError, match=r"output\.tasks_output"):
        _ = shared.tasks[0].output


async def test_definitions_that_cannot_work_say_why():
    worker = agent(ScriptedLLM([]))
    later = Task(description="Later", agent=worker)
    for build, message in [
        (lambda: Agent(goal="g"), "needs a role"),
        (lambda: agent(None, max_iter=0), "max_iter"),
        (lambda: Crew(tasks=[Task(description="Lonely")]), "'Lonely' has no agent"),
        (lambda: Crew(tasks=[Task(description="1", agent=worker, context=[later]), later]), "Move it up"),
        (lambda: Crew(checkpoint="runs.db"), "CheckpointConfig"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            build()
    with pytest.raises(ConfigurationError, match="no tasks"):
        await Crew().kickoff()
    with pytest.raises(ConfigurationError, match="inputs must map"):
        await crew(worker).kickoff("text")
    with pytest.raises(TypeError, match="Did you mean 'inputs'"):
        await crew(worker).kickoff(input={})
    with pytest.warns(UserWarning, match="Did you mean 'tools'"):
        Agent(role="r", tool=[])


async def test_fields_can_be_assigned_while_setting_up():
    worker, llm = agent(ScriptedLLM(["old"])), ScriptedLLM(["new"])
    team = crew(worker)
    await team.kickoff()
    worker.llm = llm
    worker.tools.append(tool(lambda: 0, name="late").func)
    team.stream = True

    run = await team.kickoff()

    assert isinstance(run, CrewStreamingOutput)
    assert ((await run.result()).raw, len(llm.requests[0].tools)) == ("new", 1)


def test_kickoff_sync_works_plain_and_streamed():
    worker = agent(lambda messages: "a b")
    assert crew(worker).kickoff_sync().raw == worker.kickoff_sync("Hi").raw == "a b"
    streaming = crew(agent(ScriptedLLM(["a b"])), stream=True).kickoff_sync()
    assert ([chunk.content for chunk in streaming], streaming.result.raw) == (["a ", "b"], "a b")


async def test_kickoff_sync_refuses_to_block_a_running_loop():
    with pytest.raises(ConfigurationError, match="await kickoff"):
        crew(agent(ScriptedLLM([]))).kickoff_sync()


async def test_one_crew_serves_a_thousand_users_and_nothing_crosses(server, heard, no_tasks_left):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    users, everyone_in = 1000, asyncio.Barrier(1000)

    async def echo(body):
        (user,) = {int(number) for number in re.findall(r"user(\d+)", str(body["messages"]))}
        usage = {"prompt_tokens": user, "completion_tokens": 1}
        if len(body["messages"]) == 2 and "First" in body["messages"][1]["content"]:
            await everyone_in.wait()  # passes only if no cap holds a request back
            return Chat(calls=[("lookup", {"user": f"user{user}"})], usage=usage)
        return Chat(f"user{user} user{user}", usage=usage)

    async def lookup(user: str):
        return user

    shared = crew(agent(server.script(echo).llm(), lookup, role="Aide to {user}"), "First {user}", "Second {user}")
    results = await asyncio.gather(
        *(chunks_of(shared.stream({"user": f"user{n}"}, run_id=f"user{n}")) for n in range(users))
    )

    for n, (chunks, output) in enumerate(results):
        assert output.raw == f"user{n} user{n}"
        assert (output.token_usage.prompt_tokens, output.token_usage.completion_tokens) == (3 * n, 3)
        assert set(re.findall(r"user\d+", repr(chunks))) == {f"user{n}"}
        assert [chunk.task_index for chunk in chunks] == [0, 0, 0, 0, 1, 1]
    assert len(heard) == users * 22
    assert all(set(re.findall(r"user\d+", event.model_dump_json())) == {event.run_id} for event in heard)
    no_tasks_left()


async def test_finished_failed_and_cancelled_runs_are_all_freed():
    class Marker: ...

    async def run(n):
        async def wait():
            await asyncio.sleep(120)

        team = crew(agent(ScriptedLLM([["ok", LLMError("down"), ToolCall("wait")][n % 3]]), wait))
        context = Marker()
        references.extend(map(weakref.ref, (team, team.tasks[0], team.agents[0], wait, context)))
        with suppress(LLMError, TimeoutError):
            await asyncio.wait_for(team.kickoff(context=context), 0.5)

    references = []
    await asyncio.gather(*map(run, range(1000)))
    await asyncio.sleep(0)
    gc.collect()

    assert [reference() for reference in references if reference() is not None] == []


async def test_an_empty_answer_is_asked_for_again_and_never_replaced_by_an_earlier_tasks():
    assert (await crew(agent(ScriptedLLM(["notes", "", "article"])), "1", "2").kickoff()).raw == "article"
    with pytest.raises(NoAnswerError, match="empty answer"):
        await crew(agent(ScriptedLLM(["notes", "", " "])), "1", "2").kickoff()
