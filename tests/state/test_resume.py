import asyncio
from datetime import UTC, date, datetime, timedelta

import pytest

from crewrt import (
    CheckpointConfig,
    HumanFeedbackPending,
    LLMError,
    Rerun,
    Result,
    RuntimeState,
    ToolContext,
    event_bus,
    step,
    tool,
)
from crewrt.errors import (
    AnswerError,
    BatchError,
    CheckpointError,
    ConfigurationError,
    ResumeMismatchError,
    RunCancelledError,
    RunConflictError,
    RunExistsError,
    RunNotFoundError,
)
from crewrt.events import LLMCallCompletedEvent
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results
from tests.model_server import Chat, failure

DOWN = LLMError("down")


async def fail(runnable, *args, **options):
    with pytest.raises(LLMError, match="down"):
        await runnable.kickoff(*args, run_id="r", **options)


async def test_resume_repeats_no_finished_call_and_counts_all_usage(server, checkpoint, heard):
    calls = []

    def note(text: str):
        calls.append(text)
        return "noted"

    server.script("notes", Chat(calls=[("note", {"text": "a"})]), failure(400, "down"), "article")

    def build():
        return crew(agent(server.llm(), note), "Research {topic}", "Write", checkpoint=checkpoint)

    await fail(build(), {"topic": "bees"})
    heard.clear()

    chunks, output = await chunks_of(build().resume_stream("r"))

    assert [task.raw for task in output.tasks_output] == ["notes", "article"]
    assert (calls, len(server.requests), output.token_usage.total_tokens) == (["a"], 4, 45)
    assert server.requests[3]["messages"] == server.requests[2]["messages"]
    assert [chunk.content for chunk in chunks] == ["article"]
    assert [event.task_index for event in heard if event.type == "task_completed"] == [1]


async def test_a_finished_run_resumes_to_its_result_and_its_id_stays_taken(checkpoint, heard):
    team = crew(agent(ScriptedLLM(["only"])), checkpoint=checkpoint)
    first = await team.kickoff(run_id="r")
    heard.clear()

    with pytest.raises(RunExistsError):
        await team.kickoff(run_id="r")

    assert (await team.resume("r"), heard) == (first, [])


async def test_the_record_is_committed_before_anyone_hears_completed(checkpoint):
    async with event_bus.subscribe(LLMCallCompletedEvent) as events:
        run = asyncio.create_task(agent(ScriptedLLM(["a"]), checkpoint=checkpoint).kickoff("Go", run_id="r"))
        event = await anext(events)
        assert (await RuntimeState.load(checkpoint, "r")).steps[event.path].state == "done"
        await run


async def test_an_edited_prompt_names_the_step_and_spoils_nothing(checkpoint):
    llm = ScriptedLLM(["a", "b", DOWN, "c"])
    await fail(crew(agent(llm), "One", "Two", "Three", checkpoint=checkpoint))

    with pytest.raises(ResumeMismatchError, match=r"'crew/task:1/agent/llm:0' \('Edited', 'Helper'\).*fork"):
        await crew(agent(llm), "One", "Edited", "Three", checkpoint=checkpoint).resume("r")

    assert (await crew(agent(llm), "One", "Two", "Fixed", checkpoint=checkpoint).resume("r")).raw == "c"


async def test_resume_says_what_it_lacks(checkpoint):
    llm = ScriptedLLM([DOWN, "ok"])
    team = crew(agent(llm), checkpoint=checkpoint)
    await fail(team, context={"user": "u1"})

    with pytest.raises(ConfigurationError, match="context="):
        await team.resume("r")
    with pytest.raises(RunNotFoundError):
        await team.resume("other")
    with pytest.raises(ResumeMismatchError, match="belongs to the crew 'crew'"):
        await crew(agent(llm), name="other", checkpoint=checkpoint).resume("r")
    with pytest.raises(ConfigurationError, match="checkpoint=True"):
        await crew(agent(llm)).resume("r")
    assert (await team.resume("r", context={"user": "u1"})).raw == "ok"


async def test_inputs_read_the_same_before_and_after_and_unsavable_ones_fail_early(checkpoint):
    llm = ScriptedLLM(["a", DOWN, "b"])
    team = crew(agent(llm), "{day} {pair}", "Next", checkpoint=checkpoint)
    with pytest.raises(CheckpointError, match="can't be saved as JSON"):
        await team.kickoff({"day": object(), "pair": 1})

    await fail(team, {"day": date(2030, 1, 2), "pair": (1, 2.0)})

    assert (await team.resume("r")).tasks_output[0].description == "2030-01-02 [1, 2.0]"


async def test_limits_and_inner_usage_come_from_the_records(server, checkpoint):
    llm = server.script(
        Chat(calls=[("ask", {})]), "inner", failure(400, "down"), Chat(calls=[("ask", {})]), "end"
    ).llm()

    @tool(max_usage_count=1)
    async def ask():
        return await agent(llm).kickoff("Q")

    helper = agent(llm, ask, checkpoint=checkpoint)
    await fail(helper, "Go")

    output = await helper.resume("r")

    assert "usage limit" in tool_results(output.messages)[1]
    assert output.token_usage.successful_requests == 4


async def cut_off_in_a_tool(checkpoint, **options):
    keys, entered = [], asyncio.Event()

    @tool(**options)
    async def charge(context: ToolContext):
        keys.append(context.idempotency_key)
        entered.set()
        await asyncio.sleep(120 if len(keys) == 1 else 0)
        return "charged"

    llm = ScriptedLLM([ToolCall("charge"), lambda request: request.messages[-1]["content"]])
    helper = agent(llm, charge, checkpoint=checkpoint)
    run = asyncio.create_task(helper.kickoff("Go", run_id="r"))
    await entered.wait()
    with pytest.raises(RunConflictError):
        await helper.resume("r")
    event_bus.cancel("r")
    with pytest.raises(RunCancelledError):
        await run
    return helper, keys


async def test_an_idempotent_tool_that_was_cut_off_runs_again_with_the_same_key(checkpoint):
    helper, keys = await cut_off_in_a_tool(checkpoint, idempotent=True)
    assert (await helper.resume("r")).raw == "charged"
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize(("answer", "raw", "runs"), [(Rerun(), "charged", 2), (Result("it had"), "it had", 1)])
async def test_any_other_tool_that_was_cut_off_needs_a_person(checkpoint, answer, raw, runs):
    helper, keys = await cut_off_in_a_tool(checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.resume("r", confirmation_handler=lambda *args: True)
    [request] = paused.value.requests
    assert (request.kind, request.tool_name) == ("unknown_outcome", "charge")
    with pytest.raises(AnswerError, match=r"Rerun\(\)"):
        await helper.resume("r", {request.id: True})
    with pytest.raises(AnswerError):
        await helper.resume("r", human_input_provider=lambda request: True)

    assert ((await helper.resume("r", {request.id: answer})).raw, len(keys)) == (raw, runs)


async def test_a_run_that_was_taken_over_starts_no_further_tool(checkpoint):
    ran, thinking, wake = [], asyncio.Event(), asyncio.Event()

    async def frozen(request):
        thinking.set()
        await wake.wait()
        return ToolCall("act")

    helper = agent(
        ScriptedLLM([frozen, "from the new"]), tool(lambda: ran.append(1), name="act"), checkpoint=checkpoint
    )
    old = asyncio.create_task(helper.kickoff("Go", run_id="r"))
    await thinking.wait()

    assert (await helper.resume("r", takeover=True)).raw == "from the new"
    wake.set()

    with pytest.raises(RunConflictError, match="taken over"):
        await old
    assert (ran, (await checkpoint.list_runs())[0].status) == ([], "completed")


async def test_a_step_of_the_users_own_is_not_repeated_and_keeps_its_type(checkpoint):
    stamps = []

    async def book(context: ToolContext):
        stamps.append(await step("now", datetime.now, UTC))
        return await context.ask("Go on?")

    helper = agent(ScriptedLLM([ToolCall("book"), "done"]), book, checkpoint=checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.kickoff("Go")
    await helper.resume(paused.value.run_id, {paused.value.requests[0].id: "yes"})

    assert stamps == [stamps[0]] * 2


async def test_on_events_saves_less_often_but_always_around_tools(checkpoint):
    checkpoint.on_events = ["task_completed"]
    saved = []

    async def look():
        steps = (await RuntimeState.load(checkpoint, "r")).steps.values()
        saved.append([step.path.removeprefix("agent/") for step in steps if step.kind in ("llm", "tool")])
        return "x"

    async def review(context):
        await look()

    llm = ScriptedLLM([ToolCall("look"), "end"])
    helper = agent(llm, look, checkpoint=checkpoint, before_tool=review)
    await helper.kickoff("Go", run_id="r")
    await look()

    assert saved == [[], ["llm:0", "tool:0.0"], ["llm:0", "tool:0.0", "llm:1"]]
    with pytest.raises(ConfigurationError, match="Did you mean 'task_completed'"):
        CheckpointConfig(on_events=["task_complete"])


async def test_on_events_saves_at_the_named_event(checkpoint):
    checkpoint.on_events = ["task_completed"]

    async def look(request):
        return (await RuntimeState.load(checkpoint, "r")).steps["crew/task:0"].state

    assert (
        await crew(agent(ScriptedLLM(["a", look])), "1", "2", checkpoint=checkpoint).kickoff(run_id="r")
    ).raw == "done"


async def test_listing_pruning_and_deleting(checkpoint):
    team = crew(agent(ScriptedLLM([DOWN, "a", "b", "c"])), checkpoint=checkpoint)
    await fail(team)
    for run_id in "abc":
        await team.kickoff(run_id=run_id)

    assert [run.run_id for run in await checkpoint.list_runs(status="failed")] == ["r"]
    assert await checkpoint.prune(older_than=timedelta(days=1)) == []
    assert await checkpoint.prune(keep=1) == ["b", "a"]
    await checkpoint.delete("r")
    assert [run.run_id for run in await checkpoint.list_runs()] == ["c"]


def test_checkpoint_true_saves_in_the_working_folder(tmp_path):
    helper = agent(ScriptedLLM([DOWN, "ok"]), checkpoint=True)
    with pytest.raises(LLMError):
        helper.kickoff_sync("Go", run_id="r")
    assert helper.resume_sync("r").raw == "ok"
    assert (tmp_path / ".checkpoints" / "runs.db").is_file()


async def test_an_input_that_strict_json_lacks_spoils_nothing(checkpoint):
    team = crew(agent(lambda messages: messages[1]["content"][:3]), "{x}", checkpoint=checkpoint)
    await team.kickoff({"x": float("nan")}, run_id="r")
    assert ((await team.resume("r")).raw, len(await checkpoint.list_runs())) == ("nan", 1)


async def test_a_batch_is_continued_where_each_run_stopped(checkpoint):
    asked, outage = [], [True]

    def model(messages):
        asked.append(text := messages[-1]["content"])
        if text == "b" and outage:
            raise LLMError("down")
        return text.upper()

    helper = agent(model, checkpoint=checkpoint)
    with pytest.raises(BatchError):
        await helper.kickoff_for_each(["a", "b"], run_id="batch")
    with pytest.raises(BatchError, match="resume=True"):
        await helper.kickoff_for_each(["a", "b"], run_id="batch")
    outage.clear()

    outputs = await helper.kickoff_for_each(["a", "b", "c"], run_id="batch", resume=True)

    assert ([output.raw for output in outputs], sorted(asked)) == (["A", "B", "C"], ["a", "b", "b", "c"])
    with pytest.raises(BatchError, match="exists already"):  # other inputs never get the saved answers
        await helper.kickoff_for_each(["z"], run_id="batch", resume=True)
