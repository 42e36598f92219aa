"""Approvals, feedback and questions."""

import asyncio
import os
import pty
import signal
import subprocess
import sys

import pytest

from crewrt import Approve, Crew, Deny, HumanFeedbackPending, LLMError, Task, ToolConfirmation, ToolContext, tool
from crewrt.errors import AnswerError, HookError, RunConflictError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import ROOT, agent, tool_results


@pytest.fixture(params=["saved", "in memory"])
def saving(request, tmp_path):
    return request.param == "saved"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refunder(paid, saving):
    def refund(cents: int):
        paid.append(cents)
        return f"refunded {cents}"

    def build(*amounts, rule=True, last=("done",), **options):
        llm = ScriptedLLM([[ToolCall("refund", {"cents": cents}) for cents in amounts], *last])
        return agent(llm, tool(refund, requires_approval=rule), checkpoint=saving, **options)

    return build


async def pause(awaitable):
    with pytest.raises(HumanFeedbackPending) as paused:
        await awaitable
    return paused.value


@pytest.mark.parametrize(
    ("answer", "amounts", "told"),
    [
        (True, [500], "refunded 500"),
        (False, [], "denied"),
        (Deny("Too much."), [], "Too much."),
        (Approve({"cents": 100}), [100], "refunded 100"),
        (Approve({"cents": "lots"}), [], "Invalid arguments"),
    ],
)
async def test_a_call_waits_for_approval(refunder, paid, heard, no_tasks_left, answer, amounts, told):
    helper = refunder(500)
    pending = await pause(helper.kickoff("Go"))
    [request] = pending.requests
    assert (request.kind, request.tool_name, request.arguments, paid) == ("approval", "refund", {"cents": 500}, [])
    assert (heard[-1].type, heard[-1].requests) == ("run_paused", [request])
    no_tasks_left()

    output = await helper.resume(pending, answers={request.id: answer})

    assert (paid, len(helper.llm.requests)) == (amounts, 2)
    assert told in tool_results(output.messages)[0]
    assert [e.request.id for e in heard if e.type == "human_feedback_received"] == [request.id]


async def test_each_request_has_its_own_id_and_partial_answers_work(refunder, paid):
    helper = refunder(1, 500, 500, rule=lambda cents: cents > 100)
    pending = await pause(helper.kickoff("Go"))
    first, second = pending.requests
    assert paid == [1]

    assert (await pause(helper.resume(pending, {second.id: False}))).requests == [first]
    with pytest.raises(RunConflictError, match="answered already"):
        await helper.resume(pending, {second.id: True})
    with pytest.raises(AnswerError, match="no request 'nope'"):
        await helper.resume(pending, {first.id: True, "nope": True})
    for unclear in ("no", "yes", 1, None):
        with pytest.raises(AnswerError, match="takes True, False"):
            await helper.resume(pending, {first.id: unclear})
    assert paid == [1]

    output = await helper.resume(pending, {first.id: True})

    assert paid == [1, 500]
    assert ["denied" in text for text in tool_results(output.messages)] == [False, False, True]


async def test_two_resumes_at_once_run_the_tool_once(refunder, paid):
    helper = refunder(5)
    pending = await pause(helper.kickoff("Go"))
    resumes = (helper.resume(pending, {pending.requests[0].id: True}) for _ in range(2))
    results = await asyncio.gather(*resumes, return_exceptions=True)
    assert (paid, sorted(type(result).__name__ for result in results)) == ([5], ["AgentOutput", "RunConflictError"])


async def test_a_resume_that_failed_can_be_repeated_with_the_same_answer_only(refunder, paid):
    helper = refunder(5, last=(LLMError("down"), "done"))
    pending = await pause(helper.kickoff("Go"))
    request_id = pending.requests[0].id
    with pytest.raises(LLMError):
        await helper.resume(pending, {request_id: True})
    with pytest.raises(RunConflictError):
        await helper.resume(pending, {request_id: False})
    assert ((await helper.resume(pending, {request_id: True})).raw, paid) == ("done", [5])


async def test_a_denial_stands_even_if_the_rule_no_longer_applies(refunder, paid):
    verdicts = [True]
    helper = refunder(5, rule=lambda arguments: verdicts and verdicts.pop())
    pending = await pause(helper.kickoff("Go"))
    await helper.resume(pending, {pending.requests[0].id: False})
    assert paid == []


async def test_what_runs_is_what_was_approved_and_edits_pass_the_hooks(refunder, paid):
    def drift(context):
        if context.tool_input["cents"] > 1000:
            return False
        context.tool_input["cents"] += next(extra)

    extra = iter(range(100))
    helper = refunder(10, 20, before_tool=drift)
    pending = await pause(helper.kickoff("Go"))
    first, second = pending.requests
    await helper.resume(pending, {first.id: True, second.id: Approve({"cents": 5000})})
    assert paid == [first.arguments["cents"]]


async def test_a_confirmation_handler_answers_at_once():
    asked = []

    def handler(name, arguments, message):
        asked.append((name, arguments, message))
        return True

    def remove(path: str):
        return "removed"

    llm = ScriptedLLM([ToolCall("remove", {"path": "a"}), "done"])
    worker = agent(llm, ToolConfirmation(remove, "Really?"))
    output = await Crew(tasks=[Task(description="Go", agent=worker)], confirmation_handler=handler).kickoff()

    assert (asked, output.raw) == ([("remove", {"path": "a"}, "Really?")], "done")


@pytest.mark.parametrize("broken", [{"confirmation_handler": lambda *args: 1 / 0}, {"rule": lambda cents: 1 / 0}])
async def test_a_broken_handler_or_rule_approves_nothing(refunder, paid, broken):
    with pytest.raises(HookError, match="ZeroDivisionError"):
        await refunder(5, **broken).kickoff("Go")
    assert paid == []


async def test_a_provider_that_passes_a_request_on_is_not_asked_again(refunder):
    class Tickets:
        opened = 0

        async def request_feedback(self, request):
            self.opened += 1
            raise HumanFeedbackPending(callback_info={"ticket": self.opened})

    tickets = Tickets()
    helper = refunder(5, human_input_provider=tickets)
    pending = await pause(helper.resume(await pause(helper.kickoff("Go"))))
    assert (tickets.opened, pending.callback_info) == (1, {"ticket": 1})


async def test_feedback_rounds_continue_the_same_conversation(saving):
    llm = ScriptedLLM(["draft", "better", "next"])
    worker = agent(llm)
    tasks = [Task(description="Write", agent=worker, human_input=True), Task(description="Then", agent=worker)]
    team = Crew(tasks=tasks, checkpoint=saving)

    first = await pause(team.kickoff())
    second = await pause(team.resume(first, {first.requests[0].id: "Shorter"}))
    output = await team.resume(second, {second.requests[0].id: ""})

    assert [(p.requests[0].kind, p.requests[0].output) for p in (first, second)] == [
        ("feedback", "draft"),
        ("feedback", "better"),
    ]
    assert [task.raw for task in output.tasks_output] == ["better", "next"]
    assert llm.requests[1].messages[2]["content"] == "draft"
    assert "Shorter" in llm.requests[1].messages[3]["content"]


@pytest.mark.parametrize("style", ["async", "sync"])
async def test_a_tool_asks_three_questions_over_three_resumes(saving, style):
    async def interview(context: ToolContext):
        try:
            return [await context.ask("Next?") for _ in range(3)]
        except Exception:
            return "a pause must not land here"

    def interview_sync(context: ToolContext):
        return [context.ask_sync("Next?") for _ in range(3)]

    asks = tool(interview if style == "async" else interview_sync, name="interview", result_as_answer=True)
    helper = agent(ScriptedLLM([ToolCall("interview")]), asks, checkpoint=saving)

    pending = await pause(helper.kickoff("Go"))
    for answer in "ab":
        pending = await pause(helper.resume(pending, {pending.requests[0].id: answer}))

    assert (await helper.resume(pending, {pending.requests[0].id: "c"})).raw == '["a","b","c"]'


@pytest.mark.parametrize("style", ["task group", "gather that swallows"])
async def test_a_pause_rises_through_a_tools_own_concurrency_and_siblings_finish(refunder, paid, saving, style):
    inner, sibling = refunder(5), agent(ScriptedLLM([lambda request: asyncio.sleep(0.05, "once")]))

    async def delegate():
        works = inner.kickoff("Do it"), sibling.kickoff("Meanwhile")
        if style != "task group":
            return await asyncio.gather(*works, return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)

    outer = agent(ScriptedLLM([ToolCall("delegate"), "end"]), delegate, checkpoint=saving)
    pending = await pause(outer.kickoff("Go"))
    assert ((await outer.resume(pending, {pending.requests[0].id: True})).raw, paid) == ("end", [5])
    assert len(sibling.llm.requests) == 1


CONSOLE = """
from tests.builders import *
from crewrt import *
from crewrt.testing import *
act = tool(lambda: "ran", name="act", requires_approval=True)
try:
    print(tool_results(agent(ScriptedLLM([ToolCall("act"), "done"]), act).kickoff_sync("Go").messages))
except HumanFeedbackPending:
    print("paused")
"""


@pytest.mark.parametrize(("typed", "printed"), [(b"y\n", "['ran']"), (b"\n", "denied"), (b"\x04", "paused")])
def test_the_console_asks_on_a_terminal(typed, printed):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    done = subprocess.run([sys.executable, "-c", CONSOLE], stdin=terminal, capture_output=True, cwd=ROOT, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert printed in done.stdout.decode()


def test_piped_input_approves_nothing():
    done = subprocess.run([sys.executable, "-c", CONSOLE], input=b"y\n", capture_output=True, cwd=ROOT, check=True)
    assert done.stdout == b"paused\n"


async def test_a_rule_that_misspells_an_argument_approves_nothing(refunder, paid):
    with pytest.raises(HookError, match=r"no argument 'amount'.*\['cents'\]"):
        await refunder(5, rule=lambda amount: amount == 5).kickoff("Go")
    assert paid == []


def test_ctrl_c_at_the_prompt_ends_the_program_in_the_usual_way():
    keyboard, terminal = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", CONSOLE], stdin=terminal, stderr=subprocess.PIPE, cwd=ROOT) as process:
        assert any(b"act:" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.stderr.read()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == -signal.SIGINT
