import asyncio

import pytest

from crewrt import CheckpointConfig, Deny, HumanFeedbackPending, RuntimeState, tool
from crewrt.errors import HookError, LLMCallBlockedError
from crewrt.hooks import HookAborted, after_llm_call, after_tool_call, before_llm_call, before_tool_call
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(paid):
    def pay(cents: int):
        paid.append(cents)
        return "card 4242"

    return lambda **options: agent(ScriptedLLM([ToolCall("pay", {"cents": "500"}), "done"]), pay, **options)


async def test_global_hooks_run_in_order_before_the_agents_own(payer):
    order = []
    before_tool_call(lambda context: order.append(1))
    before_tool_call(agents=["helper"], tools=["pay"])(lambda context: order.append(2))
    before_tool_call(tools=["other"])(lambda context: order.append("wrong tool"))
    before_tool_call(agents=["Other"])(lambda context: order.append("wrong agent"))

    await crew(payer(before_tool=lambda c: order.append((c.task.description, c.context)))).kickoff(context="u1")

    assert order == [1, 2, ("Work", "u1")]


async def test_hooks_change_arguments_and_results(payer, paid):
    before_tool_call(lambda context: context.tool_input.update(cents=min(context.tool_input["cents"], 100)))
    after_tool_call(lambda context: context.tool_result.replace("4242", "****"))

    chunks, output = await chunks_of(payer().stream("Go"))

    assert (paid, tool_results(output.messages)) == ([100], ["card ****"])
    assert "4242" not in repr(chunks)


async def refuse_slowly(context):
    await asyncio.sleep(0.05)
    return False


def refuse_with_reason(context):
    raise HookAborted("Over budget.")


@pytest.mark.parametrize(("hook", "told"), [(refuse_slowly, "blocked"), (refuse_with_reason, "Over budget.")])
async def test_a_refused_tool_does_not_run_and_the_run_goes_on(payer, paid, hook, told):
    output = await payer(before_tool=hook).kickoff("Go")
    assert (paid, output.raw) == ([], "done")
    assert told in tool_results(output.messages)[0]


@pytest.mark.parametrize("point", ["before_model", "after_model", "before_tool"])
async def test_a_hook_that_breaks_fails_closed(payer, paid, point):
    with pytest.raises(HookError, match="ValueError") as raised:
        await payer(**{point: lambda context: int("x")}).kickoff("Go")
    assert paid == []
    assert isinstance(raised.value.__cause__, ValueError)


async def test_an_input_guard_lets_no_request_tool_or_text_out(payer, paid):
    helper = payer(before_model=refuse_slowly)
    async with helper.stream("Go") as run:
        with pytest.raises(LLMCallBlockedError):
            await anext(aiter(run))
    assert (helper.llm.requests, paid) == ([], [])


async def test_edits_to_messages_apply_to_one_request_and_to_its_event(payer, heard):
    @before_llm_call
    def redact(context):
        context.messages[1]["content"] = "[redacted]"
        context.messages.append({"role": "user", "content": f"Turn {context.iterations}"})

    helper = payer()
    output = await helper.kickoff("secret")

    assert [m["content"] for m in helper.llm.requests[1].messages if m["role"] == "user"] == ["[redacted]", "Turn 1"]
    assert "secret" not in repr([event for event in heard if event.type == "llm_call_started"])
    assert output.messages[0]["content"] == "secret"


async def test_text_that_a_hook_may_redact_is_held_until_it_has_passed(server, heard):
    after_llm_call(lambda context: context.response.replace("SECRET", "***"))
    helper = agent(server.script("The SECRET is out").llm())

    chunks, output = await chunks_of(helper.stream("Go"))

    assert [chunk.content for chunk in chunks] == [output.raw] == ["The *** is out"]
    assert "SECRET" not in repr(heard)


async def test_drafts_flow_at_once_and_are_withdrawn_if_changed():
    helper = agent(ScriptedLLM(["The SECRET"]), after_model=lambda context: "Clean")
    chunks, _ = await chunks_of(helper.stream("Go", drafts=True))
    assert [chunk.content or chunk.type for chunk in chunks] == ["The ", "SECRET", "reset", "Clean"]


async def test_an_inner_agents_text_does_not_slip_past_a_tool_hook():
    inner = agent(ScriptedLLM(["SECRET"]))

    @tool
    async def consult():
        return await inner.kickoff("Tell")

    outer = agent(ScriptedLLM([ToolCall("consult"), "done"]), consult, after_tool=lambda context: "***")
    chunks, _ = await chunks_of(outer.stream("Go"))
    assert "SECRET" not in repr(chunks)


async def test_hooks_guard_direct_calls_too_and_can_be_removed():
    llm, block = ScriptedLLM(["ok"]), before_llm_call(lambda context: False)
    with pytest.raises(LLMCallBlockedError):
        await llm.complete("Hi")
    assert before_llm_call.unregister(block)
    assert await llm.acall("Hi") == "ok"


@pytest.fixture(params=["memory", "store"])
def saved_in(request, tmp_path):
    return CheckpointConfig(tmp_path / "runs.db") if request.param == "store" else None


async def answered(worker, answers, **options):
    """Kick off, and give these answers at one pause each."""
    with pytest.raises(HumanFeedbackPending) as caught:
        await worker.kickoff("Pay", **options)
    for answer in answers[:-1]:
        pending = caught.value
        with pytest.raises(HumanFeedbackPending) as caught:
            await worker.resume(pending, {pending.requests[0].id: answer})
    return await worker.resume(caught.value, {caught.value.requests[0].id: answers[-1]})


async def test_a_pause_in_an_after_hook_repeats_neither_the_tool_nor_the_earlier_hooks(payer, paid, saved_in):
    redactions = []

    def redact(context):
        redactions.append(context.tool_result)
        return context.tool_result.replace("4242", "****")

    def review(context):
        return f"{context.tool_result}, {context.request_human_input('Show it?')}"

    worker = payer(after_tool=[redact, review, review], checkpoint=saved_in)
    output = await answered(worker, ["yes", "sure"], run_id="r")

    assert (paid, redactions) == ([500], ["card 4242"])
    assert tool_results(output.messages) == ["card ****, yes, sure"]
    if saved_in:
        assert "4242" not in str([record.get("held") for record in (await RuntimeState.load(saved_in, "r")).records])


async def test_a_pause_in_an_after_hook_does_not_ask_the_model_again(saved_in):
    llm, judge = ScriptedLLM(["Draft"]), ScriptedLLM(["fine", "still fine"])

    async def moderate(context):
        await agent(judge).kickoff(context.response)

    async def review(context):
        answer = await context.ask(f"Send {context.response}?")
        await agent(judge).kickoff(answer)
        return f"{context.response}, {answer}"

    output = await answered(agent(llm, after_model=[moderate, review], checkpoint=saved_in), ["signed"])

    assert (output.raw, len(llm.requests), len(judge.requests)) == ("Draft, signed", 1, 2)
    assert output.token_usage.successful_requests == 3


@pytest.mark.parametrize(("answer", "charges"), [("yes", [500]), ("no", [])])
async def test_a_before_hook_can_have_a_person_decide(payer, paid, saved_in, answer, charges):
    worker = payer(before_tool=lambda c: c.request_human_input("Pay?", "yes or no") == "yes", checkpoint=saved_in)
    await answered(worker, [answer])
    assert paid == charges


async def test_a_calls_event_has_its_own_usage_and_not_that_of_a_hooks_agent(heard):
    async def moderate(context):
        await agent(ScriptedLLM(["A long verdict. " * 50])).kickoff("Judge")

    await agent(ScriptedLLM(["Hi"]), after_model=moderate).kickoff("Hello")

    inner, outer = [event.usage.completion_tokens for event in heard if event.type == "llm_call_completed"]
    assert outer < inner


@pytest.mark.parametrize("verdict", [Deny("too much"), (False, "too much")])
async def test_a_hook_may_refuse_as_a_person_or_a_guardrail_would(payer, paid, verdict):
    output = await payer(before_tool=lambda context: verdict).kickoff("Pay")
    assert (paid, "too much" in tool_results(output.messages)[0]) == ([], True)


@pytest.mark.parametrize(
    ("point", "verdict"), [("before_tool", "no"), ("before_tool", 0), ("after_tool", {"card": ""})]
)
async def test_a_verdict_with_no_meaning_fails_closed(payer, paid, point, verdict):
    with pytest.raises(HookError, match="means nothing"):
        await payer(**{point: lambda context: verdict}).kickoff("Pay")
    assert len(paid) == (point == "after_tool")


async def test_a_result_that_waits_for_a_person_is_saved_while_its_siblings_go_on(checkpoint):
    release, paused = asyncio.Event(), []

    async def slow():
        await release.wait()

    async def review(context):
        if context.tool_name == "pay":
            await context.ask("Show it?")

    llm = ScriptedLLM([[ToolCall("pay"), ToolCall("slow")]])
    worker = agent(llm, tool(lambda: "paid", name="pay"), slow, after_tool=review, checkpoint=checkpoint)
    async with worker.stream("Pay", run_id="r") as run:
        async for event in run.events():
            if event.type == "step_paused" and event.path == "agent/tool:0.0":
                paused = (await RuntimeState.load(checkpoint, "r")).records
                break
    assert [record["held"]["value"]["text"] for record in paused if "held" in record] == ["paid"]


@pytest.mark.parametrize("declared", ["Delete File", "DeleteFile", "delete_file"])
@pytest.mark.parametrize("spelt", ["Delete File", "DeleteFile", "delete_file"])
@pytest.mark.parametrize(
    "guard",
    [
        lambda name: before_tool_call(lambda context: context.tool_name != name),
        lambda name: before_tool_call(lambda context: context.tool_name not in [name]),
        lambda name: before_tool_call(tools=[name])(lambda context: False),
    ],
)
async def test_a_guard_may_spell_a_tools_name_either_way(declared, spelt, guard):
    guard(spelt)
    llm = ScriptedLLM([[ToolCall("delete_file"), ToolCall("read_file")], "done"])
    helper = agent(llm, tool(lambda: "deleted", name=declared), tool(lambda: "read", name="Read File"))
    assert tool_results((await helper.kickoff("Go")).messages) == ["Error: This call was blocked by a hook.", "read"]
