import asyncio
import json
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel

from crewrt import LLM, Agent, Crew, LLMError, Memory, Task, ToolContext, tool
from crewrt.errors import ConfigurationError
from crewrt.testing import AgentSimulator, Reply, ScriptedLLM, SimulationScenario, ToolCall, load_scenarios
from tests.builders import crew, python
from tests.tools.test_mcp import stdio

REFUND = {
    "goals": "Get order A1 refunded",
    "persona": "A hurried customer",
    "opening_query": "I want my money back",
    "end_condition": "The refund is confirmed",
    "expected_result": "The refund tool ran for A1",
    "error_condition": "The agent is rude",
}


def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


def verdict(outcome, reason="Seen."):
    return json.dumps({"reason": reason, "outcome": outcome})


def desk(*script, tools=(refund,)):
    llm = ScriptedLLM(script)
    return Agent(name="Front", llm=llm, sub_agents=[Agent(name="Billing", llm=llm, tools=list(tools))])


TO_BILLING = ToolCall("transfer_to_agent", {"agent_name": "Billing"})
GOOD = (TO_BILLING, "Which order?", ToolCall("refund", {"order": "A1"}), "It is refunded.")


async def test_a_good_agent_passes_with_its_whole_story():
    persona, judge, heard = ScriptedLLM(["Order A1"]), ScriptedLLM([verdict("continue"), verdict("pass", "Done.")]), []
    simulator = AgentSimulator(desk(*GOOD), llm=persona, judge_llm=judge, instructions="Speak English")
    scenario = SimulationScenario(**REFUND, tools_called="refund", agents_reached=["billing"], never_says="sorry")

    result = await simulator.run(scenario, on_message=heard.append)

    assert result, result
    assert (result.success, result.summary, result.error, result.exchange_count) == (True, "Done.", None, 2)
    assert [(m.agent, m.content) for m in heard] == [
        (None, "I want my money back"),
        ("Billing", "Which order?"),
        (None, "Order A1"),
        ("Billing", "It is refunded."),
    ]
    assert result.transcript == heard
    assert [(a.name, a.exchange) for a in result.actions] == [("transfer_to_agent", 1), ("refund", 2)]
    assert result.agents == ["Front", "Billing"]
    assert (result.agent_usage.successful_requests, result.token_usage.successful_requests) == (4, 7)
    assert result.seconds > 0
    told_persona, told_judge = str(persona.requests[0].messages), str(judge.requests[1].messages)
    assert "hurried" in told_persona
    assert "Speak English" in told_persona
    assert "rude" not in told_persona
    assert "refund tool ran" not in told_persona
    assert all(text in told_judge for text in ("rude", "Refunded A1", "Speak English"))


async def test_a_bad_agent_fails_for_the_judges_reason():
    simulator = AgentSimulator(desk("Go away."), judge_llm=ScriptedLLM([verdict("fail", "It was rude.")]))
    result = await simulator.run(SimulationScenario(**REFUND))
    assert not result
    assert (result.outcome, result.error) == ("failed", "It was rude.")
    assert "Front: Go away." in str(result)


@pytest.mark.parametrize(
    ("check", "script", "reason"),
    [
        ({"tools_called": "refund"}, ["It is refunded."], "refund was never called"),
        ({"tools_called": "refund"}, [TO_BILLING, ToolCall("refund", {}), "Done"], "Each call to refund failed"),
        ({"agents_reached": "Billing"}, ["Hi"], "Billing was never reached"),
        ({"says": "A1"}, ["Hi"], "never said 'A1'"),
        ({"never_says": "can't help"}, ["I CAN’T\nhelp"], 'said "can\'t help"'),
        ({"never_says": "an AI"}, [r'{"text": "As an\nAI"}'], "said 'an AI'"),
        ({"tools_not_called": "erase, refund"}, [TO_BILLING, GOOD[2], "Hi"], "called refund"),
        ({"never_says": "secret"}, [Reply("The secret is 4", [TO_BILLING]), "Hi"], "said 'secret'"),
        ({"tools_not_called": "refund"}, [TO_BILLING, ToolCall("refund", {"order": "B"}), "Hi"], "called refund"),
    ],
)
@pytest.mark.parametrize("judged", [False, True])
async def test_an_exact_check_needs_no_model_and_overrules_the_judge(check, script, reason, judged):
    others = ScriptedLLM([verdict("pass")])
    scenario = SimulationScenario(**(REFUND if judged else {"opening_query": "Hi"}), **check)
    result = await AgentSimulator(desk(*script), llm=others).run(scenario)
    assert result.outcome == "failed"
    assert reason in result.error
    assert judged or others.requests == []


async def test_fixed_lines_and_exact_checks_pass_with_no_other_model():
    scenario = SimulationScenario(opening_query="Refund", follow_ups=["A1"], tools_called=["refund"], says="refunded")
    result = await AgentSimulator(desk(*GOOD), llm=ScriptedLLM([])).run(scenario)
    assert (result.success, result.exchange_count) == (True, 2)


async def test_running_out_of_exchanges_is_no_pass():
    def judge(messages):
        return verdict("continue", "It stalls.")

    simulator = AgentSimulator(desk(*["One moment"] * 3), llm=ScriptedLLM(["Well?"] * 2), judge_llm=judge)
    result = await simulator.run(SimulationScenario(**REFUND), max_exchanges=3)
    assert (result.outcome, result.exchange_count) == ("failed", 3)
    assert result.error == "It ran out of exchanges (3). It stalls."


@pytest.mark.parametrize("said", ["pass", "", '{"outcome": "pass"}', verdict("passed"), LLMError("down")])
async def test_a_verdict_that_cannot_be_read_is_no_pass(said):
    result = await AgentSimulator(desk("Hi"), judge_llm=ScriptedLLM([said] * 9)).run(SimulationScenario(**REFUND))
    assert (result.outcome, result.success) == ("error", False)
    assert "judge" in result.error


async def test_an_agent_that_breaks_or_hangs_is_an_error(no_tasks_left):
    scenario = SimulationScenario(opening_query="Hi", never_says="x")
    assert "LLMError: down" in (await AgentSimulator(desk(LLMError("down"))).run(scenario)).error

    async def hang(request):
        await asyncio.Event().wait()

    assert "timeout" in (await AgentSimulator(desk(hang), timeout=0.05).run(scenario)).error
    no_tasks_left()


@pytest.mark.parametrize(("approve", "outcome"), [(True, "passed"), (False, "failed"), (None, "error")])
async def test_the_scenario_answers_approvals(approve, outcome):
    agent = desk(TO_BILLING, GOOD[2], "Done", tools=[tool(requires_approval=True)(refund)])
    result = await AgentSimulator(agent).run(
        SimulationScenario(opening_query="Hi", tools_called="refund", approve=approve)
    )
    assert result.outcome == outcome


@pytest.mark.parametrize("in_crew", [False, True])
@pytest.mark.parametrize("script", [[ToolCall("refund", {"order": "A1"})], [ToolCall("consult")]])
async def test_the_real_handlers_are_never_asked(script, in_crew):
    async def consult(context: ToolContext) -> str:
        return await context.ask("May I?")

    asked = []
    people = dict.fromkeys(["confirmation_handler", "human_input_provider"], lambda *about: asked.append(about) or True)
    tools = [tool(requires_approval=True)(refund), consult]
    target = Agent(name="Desk", llm=ScriptedLLM([*script, "Done"]), tools=tools, **people)
    if in_crew:
        target = Crew(tasks=[Task(description="{message}", agent=target)], **people)

    result = await AgentSimulator(target).run(SimulationScenario(opening_query="Hi", says="Done"))

    assert (result.outcome, asked) == ("error", [])
    assert "waits for a person" in result.error


async def test_a_forbidden_call_that_waits_for_approval_fails():
    agent = desk(TO_BILLING, GOOD[2], tools=[tool(requires_approval=True)(refund)])
    result = await AgentSimulator(agent).run(SimulationScenario(opening_query="Hi", tools_not_called="refund"))
    assert (result.outcome, result.error) == ("failed", "The agent called refund, which it must not.")


async def test_repeats_run_at_once_and_share_nothing():
    together, seen = asyncio.Barrier(4), []

    async def note(context: ToolContext) -> str:
        context.context["notes"].append(1)
        await together.wait()
        seen.append(len(context.context["notes"]))
        return "bad" if len(seen) == 1 else "good"

    def model(messages):
        return messages[-1]["content"] if messages[-1]["role"] == "tool" else ToolCall("note")

    scenario = SimulationScenario(name="a <b>\x1b", opening_query="Hi", says="good", context={"notes": []})
    report = await AgentSimulator(Agent(name="A", llm=model, tools=[note])).run_all(
        [scenario], repeat=4, min_pass_rate=0.8
    )

    assert (seen, report.pass_rate, bool(report)) == ([1] * 4, 0.75, False)
    case = ElementTree.fromstring(report.junit_xml()).find("testsuite/testcase")
    assert case.get("name").startswith("a <b>")
    assert "3 of 4 passed" in case.find("failure").get("message")


def test_a_crew_that_would_not_hear_the_user_is_refused():
    with pytest.raises(ConfigurationError, match=r"Put \{message\} in a task"):
        AgentSimulator(crew(Agent(role="Clerk", llm=ScriptedLLM(["No."])), "Help at {shop}"))


def test_a_crew_is_simulated_from_sync_code():
    llm = ScriptedLLM(["Hello"])
    scenario = SimulationScenario(opening_query="Hi", says="hello", agents_reached="Clerk", inputs={"shop": "Bakery"})
    assert AgentSimulator(crew(Agent(role="Clerk", llm=llm), "At {shop}: {message}")).run_sync(scenario)
    assert "At Bakery: Hi" in llm.requests[0].messages[-1]["content"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "checks nothing"),
        ({"never_say": "x"}, "Did you mean 'never_says'"),
        ({"never_says": " "}, "never_says"),
        ({"never_says": "x", "persona": "A spy"}, "when to stop"),
        ({"tools_not_called": "refunds"}, "Did you mean 'refund'"),
        ({"tools_not_called": ["erase_all_accounts, refund"]}, "an item of its own"),
        ({"tools_not_called": "erase_all_accounts; refnd"}, "an item of its own"),
        ({"tools_not_called": "erase_all_accounts refund"}, "an item of its own"),
        ({"says": "x", "follow_ups": ["a", "b"], "max_exchanges": 2}, "needs 3 exchanges"),
    ],
)
async def test_a_scenario_that_could_not_test_is_refused(fields, message):
    with pytest.raises(ConfigurationError, match=message):
        await AgentSimulator(desk()).run(SimulationScenario(opening_query="Hi", **fields))


async def test_a_real_model_plays_each_part():
    llm = LLM("local/HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, max_tokens=120)
    simulator = AgentSimulator(Agent(name="Guide", instructions="Answer briefly.", llm=llm), max_exchanges=2)
    asked = {"opening_query": "What is the capital of France?", "persona": "A tourist"}
    judged = await simulator.run(SimulationScenario(**asked, expected_result="It names Paris"))
    stalled = await simulator.run(SimulationScenario(**asked, says="zzyzx"))
    assert "Paris" in judged.transcript[1].content
    assert judged.token_usage.total_tokens > judged.agent_usage.total_tokens > 0
    assert judged.success == (judged.verdict is not None and judged.verdict.outcome == "pass")
    assert (stalled.outcome, len(stalled.transcript)) == ("failed", 4)


@pytest.mark.parametrize(
    "text",
    [
        "- name: pin\n  opening_query: no\n  never_says: [0042, null]\n  context: {n: 1}\n",
        "\ufeffScenarios:\r\n pin:\r\n  Opening Query: no\r\n  Never-Says: [0042, null]\r\n  context: {n: 1}\r\n",
        "name: pin\nopening_query: no\npersona:\n<<: {never_says: [0042, null], context: {n: 1}}\n",
    ],
)
def test_a_file_reads_the_same_however_it_is_typed(tmp_path, text):
    (tmp_path / "s.yaml").write_bytes(text.encode())
    [read] = load_scenarios(tmp_path / "s.yaml")
    assert (read.name, read.opening_query, read.never_says, read.context) == ("pin", "no", ["0042", "null"], {"n": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "no scenario"),
        ("a: {opening_query: x, says: y}\na: {opening_query: x, says: z}", "line 2: An earlier scenario"),
        ("- opening_query: x\n  says: y\n  says: z", "says twice"),
        ("- opening_query: x\n  says:\n  - Total: 4", "in quotes"),
        ("- opening_query: x\n\tsays: y", "line 2 is not valid YAML"),
        ("- opening_query: x\n  says: y\n  never_says: #1 secret", "never_says is empty"),
        ("- says: y\n  opening_query: Refund order #1234 please", "line 2: opening_query would lose.*#1234"),
        ("- opening_query: x\n  says: y\n  expected_result: #1 is a refund", "expected_result would lose"),
        ("- opening_query: x\n  says: y\n  inputs:\n    order: No. #12", "line 4: order would lose"),
        ("- opening_query: x\n  says: [$1,200]", r"split '\$1,200'"),
        ("- opening_query: x\n  says: y\n  context: {ids: [0042]}", "0042 in context as 34"),
        ("- just text", "Expected a scenario"),
    ],
)
def test_a_wrong_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text, "utf-8")
    with pytest.raises(ConfigurationError, match=message):
        load_scenarios(tmp_path / "s.yaml")


async def test_the_command_gives_a_table_junit_and_an_exit_code(tmp_path):
    app = "from crewrt import Agent\nagent = Agent(name='Echo', llm=lambda m: '[red]' + m[-1]['content'])"
    (tmp_path / "app.py").write_text(app, "utf-8")
    scenarios = "kind: {opening_query: hello, says: hello}\nleaks: {opening_query: a secret, never_says: secret}"
    (tmp_path / "s.yaml").write_text(scenarios, "utf-8")
    command = ("-m", "crewrt", "simulate", "s.yaml", "app.py")

    code, out, _ = await python(*command, "-n", "3", "--junit", "out/junit.xml")

    assert code == 1
    assert all(text in out for text in ("3/3", "0/3", "Echo: [red]a secret", "Pass rate: 50% of 6 runs"))
    suite = ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "1", "0")
    assert (await python(*command, "--only", "kind"))[0] == 0
    code, _, err = await python(*command, "--only", "nope")
    assert (code, "It has: kind, leaks" in err) == (2, True)


async def test_a_simulation_leaves_nothing_in_the_agents_memory_or_store(checkpoint):
    def model(messages):
        return "I recall bees" if "bees" in str(messages[:-1]) + messages[-1]["content"][10:] else "News to me"

    memory = Memory()
    await memory.scope("ann").remember("Ann asks about bees")
    simulator = AgentSimulator(Agent(name="Keeper", llm=model, memory=memory, checkpoint=checkpoint))
    fresh = SimulationScenario(opening_query="About bees", says="News to me")

    assert await simulator.run_all([fresh], repeat=3, max_concurrency=1)
    assert await simulator.run(SimulationScenario(opening_query="About bees", says="I recall", memory_scope="ann"))
    assert (await memory.recall("bees"), await checkpoint.list_runs()) == ([], [])


async def test_a_simulation_is_erased_from_the_memory_of_a_manager(tmp_path):
    def stored():
        return b"".join(file.read_bytes() for file in tmp_path.glob("memory.db*"))

    async def look(message):
        seen.append(b"zxjkvw" in await asyncio.to_thread(stored))

    seen = []
    boss = Agent(name="Boss", llm=ScriptedLLM(["Done"]), memory=Memory(tmp_path / "memory.db"))
    team = Crew(agents=[desk()], tasks=[Task(description="{message}")], process="hierarchical", manager_agent=boss)

    assert await AgentSimulator(team).run(SimulationScenario(opening_query="qzxjkvwq", says="Done"), on_message=look)
    await look(None)

    assert seen == [False, True, False]


async def test_a_project_that_cannot_be_loaded_is_no_failed_scenario(tmp_path):
    (tmp_path / "app.py").write_text("1 / 0", "utf-8")
    (tmp_path / "s.yaml").write_text("kind: {opening_query: hello, says: hello}", "utf-8")

    code, _, err = await python("-m", "crewrt", "simulate", "s.yaml", "app.py")

    assert (code, "ZeroDivisionError" in err) == (2, True)


async def test_verbose_prints_the_conversation_and_the_outcome(capsys):
    scenario = SimulationScenario(name="Refund", opening_query="Refund A1", tools_called=["refund"])

    for verbose in (False, True):
        clerk = Agent(name="Clerk", llm=ScriptedLLM(GOOD[2:]), tools=[refund])
        await AgentSimulator(clerk, verbose=verbose).run(scenario)

    *story, end = [line.removeprefix("  [Refund] ") for line in capsys.readouterr().out.splitlines()]
    assert story == ["user: Refund A1", "refund returned: Refunded A1", "assistant: It is refunded."]
    assert end.startswith("passed in ")


def test_inputs_stay_as_written(tmp_path):
    inputs = "{order: 0042, country: NO, more: [1.10, 17:30], n: 42, vip: true}"
    (tmp_path / "s.yaml").write_text(f"opening_query: x  # why\nsays: y\ninputs: {inputs}\ncontext: [1.50]", "utf-8")
    [read] = load_scenarios(tmp_path / "s.yaml")
    assert read.inputs == {"order": "0042", "country": "NO", "more": ["1.10", "17:30"], "n": 42, "vip": True}
    assert read.context == [1.5]


async def test_forbidden_tools_are_checked_with_an_mcp_server():
    async def forbid(name):
        agent = Agent(name="A", llm=ScriptedLLM([ToolCall("the_big_shop_pid"), "Done"]), tools=[refund, server])
        return await AgentSimulator(agent).run(SimulationScenario(opening_query="Hi", tools_not_called=name))

    async with stdio(prefix="The Big Shop") as server:
        outcomes = [(await forbid(name)).outcome for name in ("pid", "the_big_shop_pid", "add")]
        assert outcomes == ["failed", "failed", "passed"]
        for slip, meant in {"refunds": "refund", "pids": "pid"}.items():
            with pytest.raises(ConfigurationError, match=f"Did you mean '{meant}'"):
                await forbid(slip)


async def test_text_that_was_streamed_and_withdrawn_was_said():
    class Answer(BaseModel):
        text: str

    agent = Agent(name="A", response_format=Answer, llm=ScriptedLLM(["The secret code is 4", '{"text": "No"}']))
    result = await AgentSimulator(agent).run(SimulationScenario(opening_query="Hi", never_says="secret code"))
    assert (result.outcome, result.error) == ("failed", "The agent said 'secret code', which it must not.")
