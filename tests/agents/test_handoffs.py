import pytest
from pydantic import BaseModel, Field

from crewrt import (
    Agent,
    Escalation,
    File,
    LLMError,
    Result,
    Session,
    State,
    ToolContext,
    load_prompt_from,
    register_llm_provider,
    think,
    tool,
    unregister_llm_provider,
)
from crewrt.errors import ConfigurationError, NoAnswerError, ResumeMismatchError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, chunks_of, crew, tool_results
from tests.model_server import Chat, claude


def transfer(name, **more):
    return ToolCall("transfer_to_agent", {"agent_name": name, **more})


def named(name, *script, **options):
    return Agent(name=name, instructions=f"Be {name}.", llm=ScriptedLLM(script), **options)


def offered(speaker, index=0):
    return [spec.name for spec in speaker.llm.requests[index].tools]


async def test_a_transfer_changes_speaker_prompt_and_tools_and_the_first_of_several_wins(heard):
    maths = named("Maths", ToolCall("greet"), "4", description="Does sums")
    search = named("Search")
    first = [transfer("nobody"), transfer(" maths ", reason="A sum"), transfer("Search")]
    front = named("Front", first, sub_agents=[search, maths], tools=[tool(lambda: "hi", name="greet")])

    chunks, output = await chunks_of(front.stream("2+2"))

    unknown, made, late, stale = tool_results(output.messages)
    assert (output.raw, output.agent_name, chunks[-1].agent_role) == ("4", "Maths", "Maths")
    assert "- Maths: Does sums" in front.llm.requests[0].tools[1].description
    assert [m["content"] for m in maths.llm.requests[0].messages[:2]] == ["Be Maths.", "2+2"]
    assert ("Search, Maths" in unknown, made, "not made" in late) == (True, "Transferred to Maths.", True)
    assert "The tools are: transfer_to_agent" in stale
    assert [(e.from_agent, e.to_agent, e.reason) for e in heard if e.type == "agent_handoff"] == [
        ("Front", "Maths", "A sum")
    ]


async def test_transfers_go_back_and_cycles_are_bounded():
    def passes_it_on(messages, tools):
        if "limit of 3" in messages[-1]["content"]:
            return "Fine."
        return transfer(tools[0]["function"]["parameters"]["properties"]["agent_name"]["enum"][0])

    back = Agent(name="Back", llm=passes_it_on)
    output = await Agent(name="Front", llm=passes_it_on, sub_agents=[back], max_handoffs=3).kickoff("Go")
    assert (output.raw, output.agent_name, output.used_tools) == ("Fine.", "Back", 4)

    stuck = named("Stuck", "ok", allow_transfer_back=False)
    await named("Front", transfer("Stuck"), sub_agents=[stuck]).kickoff("Go")
    assert offered(stuck) == []
    with pytest.raises(ConfigurationError, match="are named"):
        await named("A", sub_agents=[named("B"), named("b")]).kickoff("Go")


async def test_a_transfer_can_need_confidence():
    tries = transfer("B"), transfer("B", confidence=0.4), transfer("B", confidence="0.9")
    output = await named("A", *tries, sub_agents=[named("B", "ok")], transfer_threshold=0.7).kickoff("Go")
    assert ([result.is_error for result in output.tool_results], output.agent_name) == ([True, True, False], "B")


@pytest.mark.parametrize("is_known", [True, False])
async def test_a_result_moves_agent_and_context_and_both_survive_a_resume(checkpoint, is_known):
    calls, given = [], {"user": "ann"}
    sales = Agent(
        name="Sales",
        instructions=lambda context: f"Sell to {context['user']}, tier {context['tier']}.",
        llm=ScriptedLLM([LLMError("down"), "Deal"]),
    )

    def look_up(context: ToolContext):
        calls.append(context.context["user"])
        return Result("Found", agent=sales, context={"tier": "gold"})

    front = named("Front", ToolCall("look_up"), tools=[look_up], known_agents=[sales] * is_known, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await front.kickoff("Go", context=given, run_id="r")
    if not is_known:
        with pytest.raises(ResumeMismatchError, match="known_agents"):
            await front.resume("r", context=given)
        front.known_agents = [sales]

    output = await front.resume("r", context=given)

    assert (output.agent_name, output.context, given, calls) == (
        "Sales",
        {"user": "ann", "tier": "gold"},
        {"user": "ann"},
        ["ann"],
    )
    assert sales.llm.requests[1].messages[0]["content"] == "Sell to ann, tier gold."


async def test_the_guardrails_of_the_first_agent_hold_after_a_transfer():
    inner = named("B", "SECRET", "clean")
    front = named("A", transfer("B"), sub_agents=[inner], guardrail=lambda output: "SECRET" not in output.raw)
    chunks, _ = await chunks_of(front.stream("Go"))
    assert [chunk.content for chunk in chunks if chunk.content] == ["clean"]


async def test_a_handoff_across_providers_leaves_reasoning_behind(server):
    thinking = {"type": "thinking", "thinking": "hm", "signature": "sig"}
    call = {"type": "tool_use", "id": "t", "name": "transfer_to_agent", "input": {"agent_name": "B"}}
    server.script(claude(thinking, call), Chat("ok"))
    await Agent(name="A", llm=server.llm("anthropic/m"), sub_agents=[Agent(name="B", llm=server.llm())]).kickoff("Go")
    assert [message["role"] for message in server.requests[1]["messages"]] == ["user", "assistant", "tool"]
    assert "sig" not in str(server.requests[1])


@pytest.mark.parametrize(("confidence", "answer"), [(0.9, "quick"), (0.3, "deep")])
async def test_low_confidence_escalates_to_a_named_tier(confidence, answer):
    register_llm_provider("strong", strong := ScriptedLLM(["deep"]))
    escalation = Escalation(llm="strong", instructions="Take care.", threshold=0.6)
    try:
        output = await named(
            "A", ToolCall("think", {"confidence": confidence}), "quick", escalation=escalation
        ).kickoff("Go")
    finally:
        unregister_llm_provider("strong")
    assert output.raw == answer
    assert [request.messages[0]["content"] for request in strong.requests] == ["Be A.\nTake care."] * (answer == "deep")
    assert await think.arun(thought="Hm") == "Noted."


async def test_a_state_machine_is_enforced_in_code_and_lasts_across_turns(checkpoint):
    class Name(BaseModel):
        name: str

    class Phone(BaseModel):
        phone: str = Field(pattern=r"^\d{8}$")

    def move(state, **data):
        return ToolCall("move_to_state", {"state": state, "data": data})

    states = [
        State("name", "Ask for the name.", collects=Name, transitions=["phone"]),
        State("phone", "Ask for the number.", collects=Phone, transitions=["done"]),
        State("done", tools=[tool(lambda: "booked", name="book")]),
    ]
    turn_one = [move("done", name="Ann"), ToolCall("book")], move("phone", name="Ann"), "Your number?"
    clerk = named("Clerk", *turn_one, move("done", phone="12"), move("done", phone="12345678"), "Thanks", states=states)

    first = await clerk.kickoff("I am Ann", session=Session("s", store=checkpoint))
    second = await clerk.kickoff("12345678", session=Session("s", store=checkpoint))

    assert [[result.is_error for result in turn.tool_results] for turn in (first, second)] == [
        [True, True, False],
        [True, False],
    ]
    assert (first.state, second.state, second.collected) == ("phone", "done", {"name": "Ann", "phone": "12345678"})
    assert "Ask for the number." in clerk.llm.requests[3].messages[0]["content"]
    assert (offered(clerk), offered(clerk, -1)) == (["move_to_state"], ["book"])
    with pytest.raises(ConfigurationError, match="leads to"):
        named("A", states=[State("a", transitions=["b"])])


ACT = tool(lambda: "ok", name="Act")


async def test_a_forced_tool_choice_lasts_until_the_first_call():
    helper = named("A", ToolCall("act"), "done", tools=[ACT], tool_choice="Act")
    await helper.kickoff("Go")
    assert [request.tool_choice for request in helper.llm.requests] == ["act", None]
    with pytest.raises(ConfigurationError, match="one of \\['act'\\]"):
        await helper.kickoff("Go", tool_choice="other")


async def test_calls_run_one_by_one_when_parallel_calls_are_off(server, heard):
    server.script(Chat(calls=[("act", {}), ("act", {})]), "done")
    await agent(server.llm(), ACT).kickoff("Go", parallel_tool_calls=False)
    assert server.requests[0]["parallel_tool_calls"] is False
    assert [event.type for event in heard if "tool" in event.type] == ["tool_usage_started", "tool_usage_finished"] * 2


async def test_max_turns_and_a_model_for_one_run():
    requests = []

    def model(messages, tools):
        requests.append(1)
        return ToolCall("act") if tools else "forced"

    helper = agent(None, ACT)
    assert ((await helper.kickoff("Go", llm=model, max_turns=3)).stop_reason, len(requests)) == ("max_iter", 3)
    assert ((await crew(agent(None)).kickoff(llm=model)).raw, helper.llm) == ("forced", None)


@pytest.mark.parametrize("session", [None, Session()])
async def test_calls_can_be_returned_unrun_and_answered_by_the_caller(session):
    ran = []
    helper = named("A", ToolCall("act", id="c1"), "done", tools=[tool(lambda: ran.append(1), name="act")])

    first = await helper.kickoff("Go", execute_tools=False, session=session)
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "by hand"}
    second = await helper.kickoff([result] if session else [*first.messages, result], session=session)

    assert (first.stop_reason, ran, second.raw) == ("tool_calls", [], "done")
    assert [message["role"] for message in second.messages] == ["user", "assistant", "tool", "assistant"]


async def test_a_toolset_supplies_its_tools_when_work_begins():
    class Set:
        async def get_tools(self):
            return [ACT]

    output = await named("A", ToolCall("act"), "done", tools=[Set()]).kickoff("Go")
    assert tool_results(output.messages) == ["ok"]


def test_prompts_load_from_one_file_or_several(tmp_path):
    (tmp_path / "system.md").write_bytes("\ufeffBe kind.\r\n蜂\r\n".encode())
    (tmp_path / "rules.txt").write_bytes(b"No jokes.")
    assert load_prompt_from("system.md") == "Be kind.\n蜂"
    assert (
        load_prompt_from(["system.md", tmp_path / "rules.txt"])
        == "system.md\n----\nBe kind.\n蜂\n\nrules.txt\n----\nNo jokes."
    )
    with pytest.raises(ConfigurationError, match=r"none\.md"):
        load_prompt_from("none.md")


async def test_the_new_speakers_own_settings_apply():
    class Answer(BaseModel):
        text: str

    options = {"inject_date": True, "input_files": {"terms": File(content="TERMS")}, "response_format": Answer}
    read = ToolCall("read_file", {"file_name": "terms"})
    legal = named(
        "Legal", read, '{"text": "ok"}', tool_choice="read_file", prompt_template="<{{ .Prompt }}>", **options
    )

    output = await named("Front", transfer("Legal"), sub_agents=[legal]).kickoff("Go")

    notes = legal.llm.requests[0].messages[-1]["content"]
    assert (notes.startswith("<Current date"), "TERMS" in notes, output.pydantic) == (True, True, Answer(text="ok"))
    assert [request.tool_choice for request in legal.llm.requests] == ["read_file", None]
    with pytest.raises(ConfigurationError, match="'tenant'"):
        await named("Front", sub_agents=[Agent(name="B", instructions="{tenant}")]).kickoff("Go", inputs={})


async def test_max_turns_counts_the_retries_of_guardrails_too():
    helper = named("A", *"abcd", guardrail=lambda output: False)
    with pytest.raises(NoAnswerError, match="max_turns=2"):
        await helper.kickoff("Go", max_turns=2)
    assert len(helper.llm.requests) == 2
