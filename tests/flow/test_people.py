import asyncio

import pytest

from crewrt import tool
from crewrt.errors import AnswerError, RunConflictError
from crewrt.flow import Flow, HumanFeedbackPending, and_, flow_config, human_feedback, listen, start
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew


def review(calls, **settings):
    class Review(Flow):
        @start()
        @human_feedback("Good?", emit=["approved", "needs_work"], **settings)
        def draft(self):
            calls.append("draft")
            self.state["drafts"] = self.state.get("drafts", 0) + 1
            return {"text": "Bees"}

        @start()
        def aside(self):
            calls.append("aside")

        @listen(and_("approved", aside))
        def publish(self):
            calls.append("publish")
            return self.last_human_feedback.output

    return Review


@pytest.mark.parametrize("saved", [True, False])
async def test_a_flow_returns_its_pause_and_a_half_met_join_survives(checkpoint, heard, saved):
    def hand_off(context, flow):
        raise HumanFeedbackPending(context=context, callback_info={"ticket": 7})

    calls, llm = [], ScriptedLLM([])
    cls = review(calls, provider=hand_off, llm=llm)
    flow = cls(checkpoint=saved and checkpoint)

    _, pending = await chunks_of(flow.stream())

    context = pending.context
    assert (context.flow_id, context.method_name, context.method_output) == (
        flow.state["id"],
        "draft",
        {"text": "Bees"},
    )
    assert (pending.callback_info, [e.type for e in heard[-2:]]) == ({"ticket": 7}, ["flow_paused", "run_paused"])
    assert {"human_feedback_requested", "method_execution_paused"} <= {event.type for event in heard}
    if saved:
        flow = await cls.from_pending(context.flow_id, checkpoint)
        assert (flow.pending_feedback, flow.state["drafts"]) == (context, 1)

    assert await flow.resume_async(" Approved. ") == {"text": "Bees"}
    assert (sorted(calls), flow.state["drafts"], llm.requests) == (["aside", "draft", "publish"], 1, [])
    assert [(result.outcome, result.feedback) for result in flow.human_feedback_history] == [("approved", "Approved.")]
    with pytest.raises(RunConflictError):
        await flow.resume("approved")


async def test_of_two_resumes_one_publishes(checkpoint):
    calls = []
    cls = review(calls)
    pending = await cls(checkpoint=checkpoint).kickoff()
    flows = [await cls.from_pending(pending.run_id, checkpoint) for _ in range(2)]

    results = await asyncio.gather(*(flow.resume("approved") for flow in flows), return_exceptions=True)

    assert (calls.count("publish"), sum(isinstance(result, RunConflictError) for result in results)) == (1, 1)


@pytest.mark.parametrize(
    ("feedback", "verdict", "default", "outcome"),
    [
        ("Ship it", "approved", None, "approved"),
        ("needs work", None, None, "needs_work"),
        ("", None, "approved", "approved"),
        ("Hmm", "UNCLEAR", "needs_work", "needs_work"),
        ("Hmm", "UNCLEAR", "approved", None),
        ("not approved", "It is not approved", None, None),
        ("", None, None, None),
    ],
)
async def test_feedback_picks_an_outcome_and_unclear_feedback_never_approves(feedback, verdict, default, outcome):
    calls, llm = [], ScriptedLLM([verdict] * 3 if verdict else [])
    flow = review(calls, provider=lambda context, flow: feedback, llm=llm, default_outcome=default)()

    result = await flow.kickoff()

    assert ("publish" in calls) == (outcome == "approved")
    if outcome:
        assert flow.last_human_feedback.outcome == outcome
    else:
        assert "Answer with one of: approved, needs_work" in result.requests[0].message
        assert await flow.resume("approved") == {"text": "Bees"}


class Interview(Flow):
    @start()
    async def talk(self):
        for _ in range(3):
            self.state.setdefault("answers", []).append(await self.ask("Next?", metadata={"channel": "a"}))
            self.state["count"] = self.state.get("count", 0) + 1
        return self.state["answers"], self.state["count"]


@pytest.mark.parametrize("saved", [True, False])
async def test_a_method_that_pauses_in_ask_leaves_no_writes(saved):
    flow = Interview(checkpoint=saved)
    assert (await flow.kickoff()).context.message == "Next?"
    for answer in "ab":
        await flow.resume(answer)
        assert "count" not in flow.state
    assert await flow.resume("c") == (["a", "b", "c"], 3)
    assert [entry["response"] for entry in flow.input_history] == ["a", "b", "c"]


async def test_input_providers_metadata_and_timeouts(monkeypatch, heard):
    class Provider:
        def request_input(self, message, flow, metadata):
            return {"text": "own", "metadata": {"from": metadata["channel"]}}

    class Sync(Flow):
        @start()
        def talk(self):
            return self.ask("Well?", timeout=0.05)

    flow = Interview(input_provider=Provider())
    await flow.kickoff()
    assert (flow.input_history[0]["response"], flow.input_history[0]["response_metadata"]) == ("own", {"from": "a"})
    assert [event.type for event in heard[2:4]] == ["flow_input_requested", "flow_input_received"]

    paused = Sync()
    assert isinstance(await paused.kickoff(), HumanFeedbackPending)
    await asyncio.sleep(0.06)
    assert await paused.resume() is None

    monkeypatch.setattr(flow_config, "input_provider", lambda *args: "global")
    assert await Sync().kickoff() == "global"
    assert await Sync(input_provider=lambda *args: None).kickoff() is None
    assert await Sync(input_provider=lambda *args: asyncio.sleep(120)).kickoff() is None


async def test_pauses_of_inner_crews_surface_together_at_the_top(checkpoint):
    ran = []

    def gated(name):
        act = tool(lambda: ran.append(name), name="act", requires_approval=True)
        return crew(agent(ScriptedLLM([ToolCall("act"), name]), act))

    first, second = gated("first"), gated("second")

    class Both(Flow):
        @start()
        async def one(self):
            return (await first.kickoff()).raw

        @start()
        def two(self):
            return second.kickoff_sync().raw

        @listen(and_(one, two))
        def join(self):
            return sorted(self.method_outputs)

    flow = Both(checkpoint=checkpoint)
    pending = await flow.kickoff()
    with pytest.raises(AnswerError, match="Say which is which"):
        await flow.resume(True)

    result = await Both(checkpoint=checkpoint).resume(
        pending.run_id, {request.id: True for request in pending.requests}
    )

    assert result == sorted(ran) == ["first", "second"]


@pytest.mark.parametrize(
    ("emit", "default", "route"),
    [
        (["rejected", "approved"], "rejected", "approved"),
        (["publish", "revise"], None, "publish"),
        (["abort", "retry"], "abort", None),
    ],
)
async def test_a_plain_yes_picks_the_label_that_approves_or_asks_again(emit, default, route):
    class Review(Flow):
        @start()
        @human_feedback("Publish?", emit=emit, default_outcome=default)
        async def draft(self):
            return "Bees dance."

    flow = Review()
    await flow.kickoff()
    result = await flow.resume(True)
    assert (None if isinstance(result, HumanFeedbackPending) else result.outcome) == route


class Brief:
    def request_feedback(self, context):
        return "approved"

    async def request_input(self, message):
        return message


@pytest.mark.parametrize("provider", [Brief(), lambda: "approved", lambda *given: given[1] and "approved"])
async def test_a_provider_gets_as_many_arguments_as_it_takes(provider):
    class Ask(Flow):
        input_provider = provider if isinstance(provider, Brief) else staticmethod(provider)

        @start()
        async def ask_once(self):
            return await self.ask("approved")

    assert await review([], provider=provider)().kickoff() == {"text": "Bees"}
    assert await Ask().kickoff() == "approved"
