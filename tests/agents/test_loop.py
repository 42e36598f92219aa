import asyncio
import contextvars
import gc
import threading
import weakref

import pytest

from crewrt import Agent, CheckpointConfig, FatalToolError, ToolContext, tool
from crewrt.errors import (
    ConfigurationError,
    ExecutionTimeoutError,
    LLMRefusalError,
    NoAnswerError,
    OutputValidationError,
)
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results
from tests.model_server import Chat


async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


ADD = ToolCall("add", {"a": 1, "b": 2})


async def test_a_chat_agent_takes_text_or_messages_and_keeps_nothing():
    llm = ScriptedLLM(["Hi Ann", "Ann", "Who?"])
    helper = Agent(name="Helper", instructions="Be {brief}.", llm=llm)

    first = await helper.kickoff("I am Ann")
    await helper.kickoff(messages=[*first.messages, {"role": "user", "content": "Who am I?"}])
    await helper.kickoff("Who am I?")

    assert (first.raw, first.agent_name, str(first)) == ("Hi Ann", "Helper", "Hi Ann")
    assert [m["content"] for m in llm.requests[1].messages] == ["Be {brief}.", "I am Ann", "Hi Ann", "Who am I?"]
    assert len(llm.requests[2].messages) == 2


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"content": "no role"}],
        [{"role": "user"}],
        [{"role": "tool", "tool_call_id": "a", "content": "orphan"}],
        [Reply(tool_calls=[ADD]).message(), {"role": "user", "content": "unanswered"}],
    ],
)
async def test_a_history_that_a_provider_would_refuse_is_refused_first(messages):
    with pytest.raises(ConfigurationError):
        await agent(ScriptedLLM([])).kickoff(messages)


@pytest.mark.parametrize("preamble", ["\n", "Let me check."])
async def test_text_before_a_call_is_not_the_answer_streamed_or_plain(server, preamble):
    replies = [Chat(preamble, [("add", {"a": 1, "b": 2})]), "It is 3"]
    helper = agent(server.script(*replies, *replies).llm(), add)

    plain = await helper.kickoff("Go")
    _, streamed = await chunks_of(helper.stream("Go"))

    assert plain.raw == "It is 3"
    assert plain.model_dump(exclude={"run_id"}) == streamed.model_dump(exclude={"run_id"})


async def test_mistakes_and_exceptions_go_back_to_the_model():
    def broken():
        raise KeyError("gone")

    def quits():
        raise SystemExit(2)

    calls = [ToolCall("add", {"a": "x", "c": 1}), ToolCall("subtract"), ToolCall("broken"), ToolCall("quits"), ADD]
    output = await agent(ScriptedLLM([calls, "done"]), add, broken, quits).kickoff("Go")

    invalid, unknown, raised, exited, good = tool_results(output.messages)
    assert all(part in invalid for part in ("a: Input should be a valid integer", "b: Field required", "c: Extra"))
    assert "The tools are: add, broken, quits" in unknown
    assert (raised, exited, good) == ("Error: KeyError: 'gone'", "Error: SystemExit: 2", "3")


async def test_a_repeated_call_really_runs_again():
    calls = iter(range(10))
    counter = tool(lambda: next(calls), name="count")
    output = await agent(ScriptedLLM([ToolCall("count"), ToolCall("count"), "done"]), counter).kickoff("Go")
    assert tool_results(output.messages) == ["0", "1"]


async def test_parallel_sync_tools_overlap_keep_their_context_and_leave_the_loop_free():
    tenant, both_in, loop_ran = contextvars.ContextVar("tenant"), threading.Barrier(2), threading.Event()
    loop = asyncio.get_running_loop()

    def work(n: int):
        both_in.wait(10)
        loop.call_soon_threadsafe(loop_ran.set)
        return f"{n} {tenant.get()} {loop_ran.wait(10)}"

    tenant.set("acme")
    output = await agent(ScriptedLLM([[ToolCall("work", {"n": n}) for n in (1, 2)], "done"]), work).kickoff("Go")
    assert tool_results(output.messages) == ["1 acme True", "2 acme True"]


async def test_a_fatal_error_cancels_and_awaits_siblings_and_surfaces_once(heard, no_tasks_left):
    cleaned_up = []

    async def fatal():
        await asyncio.sleep(0.01)
        raise FatalToolError("stop")

    async def slow():
        try:
            await asyncio.sleep(120)
        finally:
            await asyncio.sleep(0)
            cleaned_up.append(True)

    with pytest.raises(FatalToolError, match="stop"):
        await agent(ScriptedLLM([[ADD, ToolCall("fatal"), ToolCall("slow")]]), add, fatal, slow).kickoff("Go")

    assert cleaned_up == [True]
    endings = [event.type for event in heard[3:] if event.type != "tool_usage_started"]
    assert endings == ["tool_usage_finished", "tool_usage_error", "step_cancelled", "agent_execution_error"]
    no_tasks_left()


async def test_max_iter_forces_an_answer_with_tools_off(server):
    server.script(lambda body: Chat(calls=[("add", {"a": 1, "b": 2})]) if "tools" in body else "Best guess")

    output = await agent(server.llm(), add, max_iter=3).kickoff("Go")

    assert (output.raw, output.stop_reason, len(server.requests)) == ("Best guess", "max_iter", 4)
    assert server.requests[-1]["messages"][-1]["role"] == "user"


async def test_a_model_that_never_answers_ends_in_a_typed_error_with_its_work():
    with pytest.raises(NoAnswerError, match="max_iter=3") as raised:
        await agent(lambda messages: ADD, add, max_iter=3).kickoff("Go")
    assert tool_results(raised.value.messages) == ["3"] * 3


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(refusal="No."), LLMRefusalError),
        (Reply("Half", refusal="Filtered."), LLMRefusalError),
        (Reply(finish_reason="length"), NoAnswerError),
    ],
)
async def test_a_refusal_or_a_spent_limit_is_not_an_empty_success(reply, error):
    with pytest.raises(error):
        await agent(ScriptedLLM([reply])).kickoff("Go")


async def test_an_answer_that_the_limit_cut_short_says_so():
    assert (await agent(ScriptedLLM([Reply("Hal", finish_reason="length")])).kickoff("Go")).stop_reason == "length"


async def test_a_task_passes_on_a_cut_answer_only_if_the_limit_was_the_users(server, tmp_path):
    def team(**settings):
        return crew(agent(server.llm(**settings)), "First", "Second", checkpoint=CheckpointConfig(tmp_path / "runs.db"))

    server.script(Chat("Hal", finish="length"), Chat("Done"))
    assert (await team(max_tokens=1).kickoff(run_id="capped")).stop_reason == "length"
    assert (await team().resume("capped")).tasks_output[0].raw == "Hal"

    server.script(Chat("Hal", finish="length"), Chat("Half and half"), Chat("Done"))
    with pytest.raises(OutputValidationError, match="max_tokens") as raised:
        await team().kickoff(run_id="cut")
    assert raised.value.raw == "Hal"
    for _ in range(2):
        output = await team(max_tokens=9000).resume("cut")
        assert ([task.raw for task in output.tasks_output], output.stop_reason) == (["Half and half", "Done"], "answer")
    assert len(server.requests) == 5


async def test_a_cut_is_kept_under_the_providers_own_option_and_in_a_chat_inside_a_task(server):
    async def summarise(output):
        assert (await agent(server.llm()).kickoff("Sum up")).stop_reason == "length"

    server.script(Chat("Hal", finish="length"), Chat("Hal", finish="length"))
    team = crew(agent(server.llm(extra_body={"max_tokens": 1})), task_callback=summarise)
    assert (await team.kickoff()).raw == "Hal"


async def test_result_as_answer_ends_the_work_unless_the_tool_failed():
    llm = ScriptedLLM([ToolCall("add", {}), ADD])
    chunks, output = await chunks_of(agent(llm, tool(add, result_as_answer=True)).stream("Go"))
    assert (output.raw, output.stop_reason, len(llm.requests)) == ("3", "tool_answer", 2)
    assert "".join(chunk.content for chunk in chunks) == "3"


async def test_usage_limits_count_for_each_run_and_hold_for_parallel_calls():
    helper = agent(lambda messages: "done" if len(messages) > 2 else [ADD] * 3, tool(add, max_usage_count=2))
    for output in await asyncio.gather(helper.kickoff("Go"), helper.kickoff("Go")):
        first, second, third = tool_results(output.messages)
        assert (first, second) == ("3", "3")
        assert "usage limit of 2" in third


@pytest.mark.parametrize("swallows", [False, True])
async def test_the_deadline_stops_a_tool_and_all_that_would_follow(swallows, no_tasks_left):
    async def slow():
        try:
            await asyncio.sleep(120)
        except asyncio.CancelledError:
            if not swallows:
                raise

    llm = ScriptedLLM([ToolCall("slow"), "never"])
    with pytest.raises(ExecutionTimeoutError, match="max_execution_time") as raised:
        await agent(llm, slow, max_execution_time=0.1).kickoff("Go")
    assert isinstance(raised.value, TimeoutError)
    assert len(llm.requests) == 1
    no_tasks_left()


async def test_an_abandoned_thread_can_see_that_it_should_stop():
    stopped = threading.Event()

    def grind(context: ToolContext):
        while not context.cancelled:
            stopped.wait(0.005)
        stopped.set()

    with pytest.raises(TimeoutError):
        await agent(ScriptedLLM([ToolCall("grind")]), grind, max_execution_time=0.2).kickoff("Go")
    assert await asyncio.to_thread(stopped.wait, 10)


async def test_each_run_of_a_shared_agent_has_its_own_context():
    both_in = asyncio.Barrier(2)

    async def whoami(context: ToolContext):
        context.context["seen"] = context.context["user"]
        await both_in.wait()
        return ToolContext.get().context["seen"]

    helper = agent(lambda m: m[-1]["content"] if len(m) > 2 else ToolCall("whoami"), whoami)
    outputs = await asyncio.gather(*(helper.kickoff("Go", context={"user": user}) for user in "ab"))
    assert [output.raw for output in outputs] == ["a", "b"]


async def test_a_tool_that_awaits_something_cancelled_has_merely_failed():
    async def wait():
        future = asyncio.Future()
        future.cancel()
        await future

    output = await agent(ScriptedLLM([ToolCall("wait"), "done"]), wait).kickoff("Go")
    assert tool_results(output.messages) == ["Error: CancelledError"]


async def test_a_finished_run_is_freed_without_the_collector():
    gc.disable()
    try:
        output = weakref.ref(await crew(agent(ScriptedLLM([ADD, "3"]), add)).kickoff())
        await asyncio.sleep(0)
        assert output() is None
    finally:
        gc.enable()
