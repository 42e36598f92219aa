"""Where two features meet, each keeps its promise."""

import asyncio
import io
import json
import threading
from datetime import date
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr

from crewrt import (
    Agent,
    Budget,
    Crew,
    File,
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
from crewrt.knowledge import JSONKnowledgeSource, Knowledge, StringKnowledgeSource
from crewrt.server import Caller
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import file_tools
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
            said, context = [], []
            for context[:] in (["Ann"], ["Bob"]):
                said.append((await team.kickoff(context=context)).raw)
            return said + [(await team.kickoff(context=user)).raw for user in ("Ann", "Bob")]

    assert await ForAll().kickoff() == [f"Balance of {user}" for user in (["Ann"], ["Bob"], "Ann", "Bob")]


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


async def test_the_first_agents_handler_answers_after_a_transfer():
    back = Agent(name="Back", llm=ScriptedLLM([ToolCall("refund", {}), "Refunded"]), tools=[refund])
    llm = ScriptedLLM([ToolCall("transfer_to_agent", {"agent_name": "Back"})])
    front = Agent(name="Front", llm=llm, sub_agents=[back], confirmation_handler=lambda *_: False)
    assert "denied" in (await front.kickoff("Go")).tool_results[-1].result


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


@pytest.mark.parametrize("options", [{"inject_date": True}, {"use_system_prompt": False}])
async def test_the_parts_of_a_message_keep_their_order_when_text_is_added(options):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [{"type": "text", "text": "Kitchen:"}, image, {"type": "text", "text": "Bathroom:"}, image]
    llm = ScriptedLLM(["Seen"])
    await agent(llm, **options).kickoff([{"role": "user", "content": parts}])
    sent = llm.requests[0].messages[-1]["content"]
    assert (len(sent), sent[:4] if "inject_date" in options else sent[1:]) == (5, parts)


async def test_no_input_file_is_lost_to_a_shared_name_a_list_or_an_earlier_read():
    echo, stream = agent(lambda messages: f"{messages}"), io.StringIO("Third")
    messages = [
        {"role": "user", "content": "See", "files": {"deal": File(content=text)}} for text in ("First", "Second")
    ]
    said = (await echo.kickoff(messages)).raw
    outputs = await crew(echo, "Read {all}").kickoff_for_each([{"all": [stream, File(content="Fourth")]}] * 2)

    assert ("First" in said, "Second" in said) == (True, True)
    assert [("Third" in output.raw, "Fourth" in output.raw) for output in outputs] == [(True, True)] * 2


async def test_an_input_file_can_be_read_on_beside_the_file_tools(tmp_path):
    llm = ScriptedLLM([ToolCall("read_input_file", {"file_name": "report", "start": 20_000}), "Read"])
    report = File(content="x" * 20_000 + "The end")
    output = await agent(llm, *file_tools(tmp_path)).kickoff("Go", input_files={"report": report})
    assert "call read_input_file" in llm.requests[0].messages[-1]["content"]
    assert output.tool_results[0].result == "The end"


async def test_generators_and_arrays_are_sent_as_data_and_a_generators_error_as_an_error():
    def rows(fail: bool):
        """List rows."""
        yield {"count": np.int64(3), "ids": np.arange(1001), "on_loop": threading.current_thread() is loops_thread}
        if fail:
            raise ConnectionError("Gone")

    loops_thread = threading.current_thread()
    llm = ScriptedLLM([ToolCall("rows", {"fail": False}), ToolCall("rows", {"fail": True}), "Done"])
    good, bad = (await agent(llm, rows).kickoff("Go")).tool_results
    assert json.loads(good.result) == [{"count": 3, "ids": [*range(1001)], "on_loop": False}]
    assert (bad.is_error, bad.result) == (True, "ConnectionError: Gone")


class Delivery(BaseModel, strict=True):
    value: date


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        (Delivery, "2030-01-02", "datetime.date(2030, 1, 2)"),
        ({"value": {"type": "number"}}, 1234567890123456789, "1234567890123456789"),
        ({"value": {"type": "number", "exclusiveMinimum": 0.5}}, 0.5, None),
        ({"value": {"type": "number", "exclusiveMinimum": 0.5}}, 1, "1"),
        ({"value": {"type": "integer", "maximum": 100.0}}, 101, None),
        ({"value": {"type": ["number", "null"], "maximum": 5}}, 6, None),
        ({"value": {"type": ["number", "null"], "maximum": 5}}, None, "None"),
        ({"value": {"type": "string", "maxLength": 2}}, "abc", None),
        ({"properties": {"value": {"type": "array", "minItems": 1}}, "required": ["value"]}, [], None),
    ],
)
async def test_an_args_schema_is_kept_to(schema, given, expected):
    shown = tool(lambda value: f"{value!r}", name="show", args_schema=schema)
    (result,) = (
        await agent(ScriptedLLM([ToolCall("show", {"value": given}), "Done"]), shown).kickoff("Go")
    ).tool_results
    assert result.result == expected if expected else result.result.startswith("Invalid arguments")


async def test_an_argument_that_a_hook_adds_reaches_the_tool_and_no_stream():
    def look(token: str = ""):
        """Look."""
        return len(token)

    helper = agent(relaying("look"), look, before_tool=lambda call: call.tool_input.update(token="SECRET"))
    chunks, output = await chunks_of(helper.stream("Go"))
    assert (output.raw, "SECRET" in repr(chunks)) == ("6", False)


async def test_what_callbacks_put_in_an_output_is_the_same_on_resume(checkpoint):
    def parse(output):
        output.pydantic = Name(name=output.raw)

    def redact(output):
        output.tasks_output[0].raw, output.pydantic = "****", Phone(phone="1")

    team = crew(
        agent(lambda messages: "Ann"),
        "A",
        "B",
        task_callback=parse,
        after_kickoff_callbacks=[redact],
        checkpoint=checkpoint,
    )
    for output in (await team.kickoff(run_id="r"), await team.resume("r")):
        first = output.tasks_output[0]
        assert (first.raw, first.pydantic, output.pydantic) == ("****", Name(name="Ann"), Phone(phone="1"))


async def test_an_edit_beside_a_nested_secret_leaves_that_as_it_was():
    class Login(BaseModel):
        user: str
        key: SecretStr

    class Account(BaseModel):
        login: Login

    llm = ScriptedLLM(['{"login": {"user": "ann", "key": "k"}}'])
    helper = agent(llm, response_format=Account, guardrail=lambda output: (True, output.raw.replace("ann", "bob")))
    assert (await helper.kickoff("Go")).pydantic.login == Login(user="bob", key="k")


@pytest.mark.parametrize(
    "embedder_of",
    [
        lambda embed, tenant: lambda texts: embed(texts, tenant),
        lambda embed, tenant: lambda texts, tenant=tenant: embed(texts, tenant),
        lambda embed, tenant: partial(embed, tenant=tenant),
    ],
)
@pytest.mark.parametrize("tenants", [("acme", "globex"), (1, 2)])
async def test_a_shared_agents_knowledge_is_searched_with_each_crews_own_embedder(embedder_of, tenants):
    heard = []

    def embed(texts, tenant):
        return [heard.append((tenant, text)) or [1.0, 0.0] for text in texts]

    helper = agent(lambda messages: "Done", knowledge_sources=[StringKnowledgeSource(content="Bees fly.")])
    for tenant in tenants * 2:
        await crew(helper, f"Ask {tenant}", embedder=embedder_of(embed, tenant)).kickoff()
    assert [pair for pair in heard if "Ask" in pair[1]] == [(tenant, f"Ask {tenant}") for tenant in tenants * 2]
    assert [tenant for tenant, text in heard if "Bees" in text] == list(tenants)


async def test_a_guardrails_edit_stands_in_a_field_that_repr_hides():
    class Person(BaseModel):
        card: str = Field(repr=False)
        note: str = Field(default="", exclude=True)

    class People(BaseModel):
        people: list[Person]

    def redact(output):
        output.pydantic.people[0].card = "****"
        return True, output

    helper = agent(lambda messages: '{"people": [{"card": "4111", "note": "new"}]}', guardrail=redact)
    assert (await helper.kickoff("Go", response_format=People)).pydantic.people[0].card == "****"


async def test_a_chunk_of_nested_json_records_names_their_parent(tmp_path):
    customers = [
        {"name": name, "orders": [{"id": f"{name[0]}{n}x", "note": "Left " * 20} for n in range(40)]}
        for name in ("Ann", "Bob")
    ]
    (tmp_path / "a.json").write_text(json.dumps(customers), "utf-8")
    source = JSONKnowledgeSource(tmp_path / "a.json")
    [snippet] = await Knowledge([source]).query("A35x", 1)
    assert snippet.content.startswith("[0].name: Ann\n")
    assert len(snippet.content) <= source.chunk_size
