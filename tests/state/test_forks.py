import asyncio

import pytest

from crewrt import CheckpointConfig, Crew, EventRecord, HumanFeedbackPending, LLMError, RuntimeState, Task, tool
from crewrt.errors import CheckpointError, ConfigurationError, RunExistsError
from crewrt.testing import ReplayLLM, ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew


def three_tasks(llm, checkpoint):
    worker = agent(llm)
    texts = {"research": "Research {topic}", "write": "Write in {style}", "edit": "Edit"}
    return Crew(tasks=[Task(name=n, description=d, agent=worker) for n, d in texts.items()], checkpoint=checkpoint)


INPUTS = {"topic": "bees", "style": "prose"}


@pytest.mark.parametrize("pick", [lambda t: t, lambda t: t.id, lambda t: str(t.id), lambda t: "write", lambda t: 1])
async def test_replay_forks_from_a_task(checkpoint, pick, heard):
    llm = ScriptedLLM(["a", "b", "c", "B", "C"])
    team = three_tasks(llm, checkpoint)
    first = await team.kickoff(INPUTS)
    heard.clear()

    second = await team.replay(pick(team.tasks[1]), inputs={"style": "verse"})

    assert [task.raw for task in second.tasks_output] == ["a", "B", "C"]
    assert "verse" in llm.requests[3].messages[1]["content"]
    assert [event.task_name for event in heard if event.type == "task_started"] == ["write", "edit"]
    assert (await RuntimeState.load(checkpoint, second.run_id)).lineage == [first.run_id, second.run_id]
    assert await team.resume(first.run_id) == first


async def test_a_fork_redoes_an_earlier_step_whose_input_changed(checkpoint, heard):
    team = three_tasks(ScriptedLLM(["a", "b", "c", "A", "B", "C"]), checkpoint)
    await team.kickoff(INPUTS)
    heard.clear()

    output = await team.replay("edit", {"topic": "ants"})

    assert [task.raw for task in output.tasks_output] == ["A", "B", "C"]
    assert [event.type for event in heard].count("task_started") == 3
    assert await team.resume(output.run_id) == output


async def test_replay_does_not_guess_among_several_runs(checkpoint):
    team = three_tasks(lambda messages: "x", checkpoint)
    for run_id in "ab":
        await team.kickoff(INPUTS, run_id=run_id)
    with pytest.raises(ConfigurationError, match="run_id="):
        await team.replay(0)
    with pytest.raises(ConfigurationError, match="1: 'write'"):
        await team.replay("wrote", run_id="a")
    assert (await team.replay(-1, run_id="a")).raw == "x"


async def test_a_fork_from_one_tool_keeps_its_siblings_and_asks_anew(checkpoint):
    ran = []
    gated = tool(lambda: ran.append("gated"), name="gated", requires_approval=True)
    free = tool(lambda: ran.append("free"), name="free")
    helper = agent(
        ScriptedLLM([[ToolCall("gated"), ToolCall("free")], "one", "two"]), gated, free, checkpoint=checkpoint
    )
    await helper.kickoff("Go", run_id="r", confirmation_handler=lambda *args: True)
    state = await RuntimeState.load(checkpoint, "r")

    await state.fork("agent/tool:0.0", run_id="f").restore(checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.resume("f")
    output = await helper.resume("f", {paused.value.requests[0].id: True})

    assert (output.raw, sorted(ran)) == ("two", ["free", "gated", "gated"])
    with pytest.raises(ConfigurationError, match="Did you mean 'agent/llm:"):
        state.fork("agent/llm:7")


async def test_a_fork_from_inside_a_tool_runs_that_tool_again(checkpoint):
    llm = ScriptedLLM([ToolCall("ask"), "inner", "end", "INNER", lambda request: request.messages[-1]["content"]])
    helper = agent(llm, tool(lambda: agent(llm).kickoff("Q"), name="ask"), checkpoint=checkpoint)
    await helper.kickoff("Go", run_id="r")

    fork = (await RuntimeState.load(checkpoint, "r")).fork("agent/tool:0.0/inner.agent:0/llm:0")
    await fork.restore(checkpoint)

    assert (await helper.resume(fork.run_id)).raw == "INNER"


async def test_a_run_moves_to_another_store_as_json(checkpoint, tmp_path):
    llm = ScriptedLLM(["a", LLMError("down"), "b", "c"])
    with pytest.raises(LLMError):
        await three_tasks(llm, checkpoint).kickoff(INPUTS, run_id="r")
    text, other = (await RuntimeState.load(checkpoint, "r")).to_json(), CheckpointConfig(tmp_path / "other.db")

    state = RuntimeState.from_json("\ufeff" + text.replace("\n", "\r\n"))
    await state.restore(other)

    assert (state.inputs, (await three_tasks(llm, other).resume("r")).raw) == (INPUTS, "c")
    with pytest.raises(RunExistsError):
        await state.restore(other)
    for bad, message in [("{}", "not what"), (text.replace('"format": 1', '"format": 2'), "Upgrade crewrt")]:
        with pytest.raises(CheckpointError, match=message):
            RuntimeState.from_json(bad)


async def test_saved_and_live_events_form_the_same_graph(checkpoint, heard):
    llm = ScriptedLLM([ToolCall("act"), "a", "b"])
    await crew(agent(llm, tool(lambda: 1, name="act")), "1", "2", checkpoint=checkpoint).kickoff(run_id="r")

    live, saved = EventRecord(heard), (await RuntimeState.load(checkpoint, "r")).event_record

    def shape(record):
        return [(n.event.type, n.event.path, n.parent and n.parent.event.path, len(n.children)) for n in record]

    assert shape(saved) == shape(live)
    root, end = live.roots
    assert (root.ended, end.started, root.next.previous) == (end, root, root)
    assert len(list(root.descendants())) == len(live) - 2
    assert live.find("tool_usage_started")[0].parent.event.type == "agent_execution_started"


async def test_a_saved_run_serves_as_the_model(checkpoint, tmp_path):
    ran = []

    def build(llm, description="Work", **options):
        return crew(agent(llm, tool(lambda: ran.append(1), name="act")), description, **options)

    recorded = await build(ScriptedLLM([ToolCall("act"), "an answer"]), checkpoint=checkpoint).kickoff(run_id="r")
    (tmp_path / "run.json").write_text((await RuntimeState.load(checkpoint, "r")).to_json(), "utf-8")
    llm = ReplayLLM(tmp_path / "run.json")

    _, replayed = await chunks_of(build(llm).stream())

    assert (replayed.raw, replayed.token_usage, len(ran)) == (recorded.raw, recorded.token_usage, 2)
    with pytest.raises(LLMError, match="Record the run again"):
        await build(llm, "Edited").kickoff()
    assert (await build(await ReplayLLM.load(checkpoint, "r", strict=False), "Edited").kickoff()).raw == "an answer"


async def test_a_fork_never_spends_an_approval_twice(checkpoint):
    ran = []
    tools = tool(lambda: ran.append(1), name="gated", requires_approval=True), tool(lambda: 0, name="free")
    helper = agent(ScriptedLLM([[ToolCall("gated"), ToolCall("free")], "one", "two"]), *tools, checkpoint=checkpoint)
    await helper.kickoff("Go", run_id="r", confirmation_handler=lambda *args: asyncio.sleep(0.1, True))

    await (await RuntimeState.load(checkpoint, "r")).fork("agent/tool:0.1", run_id="f").restore(checkpoint)

    assert ((await helper.resume("f")).raw, ran) == ("two", [1])
