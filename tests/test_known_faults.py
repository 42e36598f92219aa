"""Faults that users of agent runtimes report, and defaults that must be safe, where no area's own tests cover them."""

import json
from pathlib import Path

import pytest

from crewrt import Agent, Crew, File, Memory, Session, Task, tool
from crewrt.errors import ConfigurationError, NoAnswerError
from crewrt.llm.messages import ToolCall
from crewrt.testing import ScriptedLLM
from tests.builders import agent, crew, python
from tests.model_server import Chat, claude


async def test_a_second_run_holds_nothing_of_the_first():
    async def look():
        return "seen-first"

    llm = ScriptedLLM([ToolCall("look"), "answer-first", ToolCall("look"), "answer-second"])
    shared = crew(agent(llm, look, goal="Know {topic}", max_iter=2), "Write on {topic}")

    await shared.kickoff({"topic": "topic-first"})
    await shared.kickoff({"topic": "topic-second"})

    assert json.dumps(llm.requests[2].messages) == json.dumps(llm.requests[0].messages).replace("-first", "-second")
    assert llm.requests[3].tool_choice == llm.requests[1].tool_choice
    assert (shared.tasks[0].description, shared.agents[0].goal) == ("Write on {topic}", "Know {topic}")


async def test_a_retry_of_the_task_does_not_repeat_its_tool():
    sent = []

    async def send():
        sent.append("mail")

    worker = agent(ScriptedLLM([ToolCall("send"), "bad", "good"]), send)
    task = Task(description="Send it", agent=worker, guardrail=lambda output: output.raw == "good")

    assert ((await Crew(agents=[worker], tasks=[task]).kickoff()).raw, sent) == ("good", ["mail"])


async def test_a_handoff_does_not_reset_the_turn_cap():
    async def look():
        return "more"

    second = Agent(name="Second", llm=ScriptedLLM([ToolCall("look")] * 9), tools=[look], max_iter=3)
    transfer = ToolCall("transfer_to_agent", {"agent_name": "Second"})
    first = Agent(
        name="First", llm=ScriptedLLM([ToolCall("look"), transfer]), tools=[look], sub_agents=[second], max_iter=3
    )

    with pytest.raises(NoAnswerError):
        await first.kickoff("Go")

    assert [request.tool_choice for request in second.llm.requests][:2] == [None, "none"]


@pytest.mark.parametrize(
    "reply", [Chat(calls=[("made_up", {})]), Chat(calls=[("write", '{"text": "ha')], finish="length")]
)
async def test_a_model_that_repeats_a_bad_call_is_stopped(server, reply):
    written = []

    async def write(text: str):
        written.append(text)

    with pytest.raises(NoAnswerError):
        await agent(server.script(reply).llm(), write, max_iter=3).kickoff("Go")

    assert (len(server.requests) <= 5, written) == (True, [])


async def test_an_empty_tool_result_still_answers_its_call(server):
    history = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": ""},
    ]

    await server.script(claude({"type": "text", "text": "ok"})).llm("anthropic/test").complete(history)

    assert server.requests[0]["messages"][-1]["content"] == [{"type": "tool_result", "tool_use_id": "c"}]


REVIEWED = """
import sys
from crewrt import Crew, HumanFeedbackPending, Task
from tests.builders import agent

def model(messages):
    asked = messages[-1]["content"]
    return "good" if "Not so" in asked else "bad" if "Again" in asked else "fair"

def guardrail(output):
    return (False, "Not so") if output.raw == "bad" else (True, output.raw)

sys.stdin.close()
worker = agent(model)
task = Task(description="Write", agent=worker, human_input=True, guardrail=guardrail)
team = Crew(agents=[worker], tasks=[task], checkpoint=True)
try:
    print(team.resume_sync("r", {sys.argv[1]: sys.argv[2]}).raw if sys.argv[1:] else team.kickoff_sync(run_id="r"))
except HumanFeedbackPending as pending:
    print(pending.requests[0].id)
"""


async def test_a_review_with_no_terminal_is_answered_by_new_processes_and_the_guardrail_holds():
    async def run(*arguments):
        status, out, err = await python("-c", REVIEWED, *arguments)
        assert status == 0, err
        return out.strip()

    second_request = await run(await run(), "Again")

    assert await run(second_request, "") == "good"


ENCODED = """
from crewrt.project import project_from_yaml

team = project_from_yaml(".")
team.verbose, team.output_log_file = True, "log.txt"
team.agents[0].llm = lambda messages: messages[0]["content"]
team.kickoff_sync()
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_any_script_survives_an_ascii_locale_and_console(encoding):
    Path("agents.yaml").write_text("writer:\n  role: 作家 →\n", encoding)
    Path("tasks.yaml").write_text("write:\n  description: 写 →\n  output_file: out.md\n", encoding)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}

    status, _, err = await python("-W", "error", "-X", "warn_default_encoding", "-c", ENCODED, **ascii_only)

    assert status == 0, err
    assert all("作家 →" in Path(name).read_text("utf-8") for name in ("out.md", "log.txt"))


async def test_users_whose_sessions_have_one_id_recall_only_their_own():
    worker = agent(lambda messages: f"Saw {messages}", memory=Memory())

    async def say(user, text):
        return (await worker.kickoff(text, session=Session(id="same"), memory_scope=user)).raw

    await say("a", "My secret is plum")

    assert ["plum" in await say(user, "My secret?") for user in "ba"] == [False, True]


@pytest.mark.parametrize("given", ["secret.txt", {"path": "secret.txt"}])
async def test_a_message_from_a_client_cannot_name_a_file(given):
    Path("secret.txt").write_text("hidden", "utf-8")
    reader = agent(lambda messages: f"Saw {messages}")

    with pytest.raises(ConfigurationError, match=r"pass File\(path\)"):
        await reader.kickoff([{"role": "user", "content": "Hi", "files": {"a": given}}])
    output = await reader.kickoff([{"role": "user", "content": "Hi", "files": {"a": File("secret.txt")}}])

    assert "hidden" in output.raw


@pytest.mark.parametrize(
    "define",
    [
        lambda: Task(description="d", gaurdrail="Be polite"),
        lambda: Task(description="d", human_inputs=True),
        lambda: Agent(role="r", before_tools=[print]),
        lambda: Agent(role="r", requires_approval=True),
        lambda: crew(agent(print), guardrail="Be polite"),
        lambda: crew(agent(print), check_point=True),
        lambda: tool(lambda: 1, name="pay", require_approval=True),
    ],
)
def test_a_guard_that_is_misspelt_or_misplaced_is_refused(define):
    with pytest.raises(ConfigurationError, match="would guard nothing"):
        define()
