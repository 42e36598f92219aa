"""Where two features meet, each keeps its promise."""

import asyncio
from decimal import Decimal

import pytest
from pydantic import BaseModel

from crewrt import (
    Agent,
    Budget,
    Crew,
    HumanFeedbackPending,
    InMemoryToolCache,
    Result,
    Session,
    State,
    Task,
    ToolContext,
    leave_pending,
    tool,
)
from crewrt.errors import BudgetExceededError, ExecutionTimeoutError
from crewrt.flow import Flow, start
from crewrt.server import Caller
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew
from tests.server.hosting import serving


class Name(BaseModel):
    name: str


class Phone(BaseModel):
    phone: str


def relaying(name):
    """A model that calls a tool, and answers with its result."""
    return lambda messages: messages[-1]["content"] if messages[-1]["role"] == "tool" else ToolCall(name, {})


def move(state, **data):
    return ToolCall("move_to_state", {"state": state, "data": data})


def balance(context: ToolContext):
    """The caller's balance."""
    return f"Balance of {context.context}"


@tool(requires_approval=True)
def refund(context: ToolContext):
    """Refund."""
    return repr(context.context)


async def paused(kickoff):
    with pytest.raises(HumanFeedbackPending) as raised:
        await kickoff
    return raised.value.run_id, {raised.value.requests[0].id: True}


async def test_a_runs_cache_keeps_apart_the_users_of_its_inner_kickoffs():
    team = crew(agent(relaying("balance"), balance), cache=True)

    class ForAll(Flow):
        @start()
        async def go(self):
            return [(await team.kickoff(context=user)).raw for user in ("Ann", "Bob")]

    assert await ForAll().kickoff() == ["Balance of Ann", "Balance of Bob"]


async def test_a_shared_cache_does_not_keep_what_an_inner_agent_made_of_a_users_context():
    async def consult():
        """Ask the specialist."""
        return await agent(relaying("balance"), balance).kickoff("Go")

    front = agent(relaying("consult"), consult, cache=InMemoryToolCache())
    said = [(await front.kickoff("Go", context=user)).raw for user in ("Ann", "Bob")]
    assert said == ["Balance of Ann", "Balance of Bob"]


@pytest.mark.parametrize("meanwhile", ["turn", "clear"])
async def test_a_turn_that_is_resumed_late_does_not_set_the_session_back(checkpoint, meanwhile):
    later = [move("done", phone="123"), "Thanks"] if meanwhile == "turn" else []
    llm = ScriptedLLM([move("phone", name="Ann"), "Phone?", ToolCall("refund", {}), *later, "Refunded", "Hi"])
    states = [
        State("name", collects=Name, transitions=["phone"]),
        State("phone", collects=Phone, transitions=["done"]),
        State("done"),
    ]
    clerk = agent(llm, refund, states=states, checkpoint=checkpoint, human_input_provider=leave_pending)
    session = Session("chat", store=checkpoint)
    await clerk.kickoff("Ann", session=session)
    pause = await paused(clerk.kickoff("Refund me", session=session))
    await (clerk.kickoff("123", session=session) if later else session.clear())

    await clerk.resume(*pause, session=session)

    output = await clerk.kickoff("Hi", session=session)
    assert (output.state, output.collected) == (("done", {"name": "Ann", "phone": "123"}) if later else ("name", {}))


async def test_states_that_collect_one_field_keep_both_values_and_a_last_state_collects_too():
    llm = ScriptedLLM([move("recipient", name="Ann"), move("recipient", name="Bob"), "Done"])
    states = [State("sender", collects=Name, transitions=["recipient"]), State("recipient", collects=Name)]
    output = await agent(llm, states=states).kickoff("Go")
    assert output.collected == {"name": "Bob", "sender.name": "Ann", "recipient.name": "Bob"}


async def test_a_narrower_window_elsewhere_does_not_shorten_the_history(checkpoint):
    counter = agent(lambda messages: str(len(messages) - 1))
    wide, narrow = (Session("chat", store=checkpoint, history_window=window) for window in (None, 3))
    seen = [(await counter.kickoff("Go", session=session)).raw for session in (wide, wide, narrow, narrow, wide, wide)]
    assert seen == ["1", "3", "3", "3", "9", "11"]


async def test_a_crews_session_keeps_only_the_inputs_that_its_model_was_shown():
    llm, session = ScriptedLLM(["Noted"]), Session()
    team = crew(agent(llm), "Answer {message}", before_kickoff_callbacks=[lambda given: given | {"message": "****"}])
    await team.kickoff({"message": "4111", "token": "secret"}, session=session)
    assert [message["content"] for message in session.history] == ["****", "Noted"]


async def test_the_context_that_a_tool_adds_keeps_its_types_across_a_pause(checkpoint):
    added = {"limits": {42: Decimal(5)}, "blocked": {7}}

    def login():
        """Log in."""
        return Result("In", context=added)

    llm = ScriptedLLM([ToolCall("login", {}), ToolCall("refund", {}), lambda request: request.messages[-1]["content"]])
    helper = agent(llm, login, refund, checkpoint=checkpoint, human_input_provider=leave_pending)
    assert (await helper.resume(*await paused(helper.kickoff("Go")))).raw == repr(added)


async def test_a_result_with_a_field_named_raw_is_sent_whole():
    class Mail(BaseModel):
        sender: str
        raw: str

    def mail():
        """Get the mail."""
        return Mail(sender="Ann", raw="Hi")

    assert (await agent(relaying("mail"), mail).kickoff("Go")).raw == '{"sender":"Ann","raw":"Hi"}'


@pytest.mark.parametrize("source", ["tool", "coworker"])
async def test_an_answer_that_a_guardrail_redacts_reaches_no_client_as_a_tools_result(checkpoint, source):
    @tool(result_as_answer=True)
    def card():
        """Look it up."""
        return "Card 4111x"

    def manage(messages):
        request = {"task": "Look", "context": "", "coworker": "Helper"}
        return (
            messages[-1]["content"]
            if messages[-1]["role"] == "tool"
            else ToolCall("delegate_work_to_coworker", request)
        )

    worker = agent(relaying("card"), card) if source == "tool" else agent(lambda messages: "Card 4111x")
    how = {"process": "hierarchical", "manager_llm": manage} if source == "coworker" else {}
    task = Task(description="Go", agent=worker, guardrail=lambda output: (True, output.raw.replace("4111x", "****")))
    team = Crew(name="desk", agents=[worker], tasks=[task], checkpoint=checkpoint, **how)

    chunks, output = await chunks_of(team.stream())
    assert (output.raw, "4111x" in repr(chunks)) == ("Card ****", False)
    assert "4111x" in repr((await chunks_of(team.stream(drafts=True)))[0])
    users = {"authenticate": lambda request: Caller("ann")}
    async with serving([team], **users) as api:
        run_id = (await api.finish(await api.start("desk")))["run_id"]
        live = repr(await api.events(run_id))
    async with serving([team], **users) as api:
        recorded = repr(await api.events(run_id))
    assert [("tool_usage_finished" in each, "4111x" in each) for each in (live, recorded)] == [(True, False)] * 2


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        ({"budget": Budget(max_requests=3)}, BudgetExceededError),
        ({"max_iter": 2}, None),
        ({"max_execution_time": 0.2}, ExecutionTimeoutError),
    ],
)
async def test_an_agents_own_limits_hold_after_a_transfer_to_it(limit, error):
    calls = []

    async def work():
        """Work."""
        if error is ExecutionTimeoutError:
            await asyncio.Event().wait()

    async def tireless(messages, tools):
        calls.append(1)
        return ToolCall("work", {}) if messages[-1]["role"] == "tool" else "Done"

    back = Agent(name="Back", llm=tireless, tools=[work], **limit)
    front = Agent(
        name="Front", llm=ScriptedLLM([ToolCall("transfer_to_agent", {"agent_name": "Back"})]), sub_agents=[back]
    )
    if error:
        with pytest.raises(error):
            await front.kickoff("Go")
    else:
        assert (await front.kickoff("Go")).stop_reason == "max_iter"
    assert len(calls) == 3 or error is ExecutionTimeoutError


async def test_two_coworkers_of_one_role_can_both_be_reached():
    asks = [
        ToolCall("ask_question_to_coworker", {"question": "Who?", "context": "", "coworker": who})
        for who in ("Helper", "Helper (Tax)")
    ]
    analysts = [agent(ScriptedLLM([name]), name=name) for name in ("Legal", "Tax")]
    team = Crew(
        agents=analysts,
        tasks=[Task(description="Go")],
        process="hierarchical",
        manager_llm=ScriptedLLM([*asks, "Done"]),
    )
    assert [each.result for each in (await team.kickoff()).tasks_output[0].tool_results] == ["Legal", "Tax"]
