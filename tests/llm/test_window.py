"""What gives way when a conversation is fitted to its window."""

import pytest

from crewrt import LLM, hooks, tool
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, tool_results
from tests.model_server import failure

OLD = [{"role": role, "content": "Old chat. " * 60} for _ in range(50) for role in ("user", "assistant")]
QUESTION = {"role": "user", "content": "Total these: " + "item, " * 400}
SEARCH = tool(lambda: "result " * 2000, name="search")
WINDOW, ROOM = 4000, 10_400
"""In tokens, and the characters that it leaves for a request."""


def size(messages):
    return sum(len(message["content"]) for message in messages)


async def test_old_turns_go_before_the_question_is_cut_after_an_overflow(server):
    server.script(lambda body: failure(400, "prompt is too long") if size(body["messages"]) > 20_000 else "ok")
    await agent(server.llm()).kickoff([*OLD, QUESTION])
    sent = server.requests[-1]["messages"]
    assert (sent[-1], 10 < len(sent) < len(OLD)) == (QUESTION, True)


async def test_the_question_outlasts_long_results_and_the_runtimes_own_reminders():
    llm = ScriptedLLM([*[ToolCall("search")] * 30, "draft", "final"], context_window=WINDOW)
    helper = agent(llm, SEARCH, max_iter=30, guardrail=lambda output: (output.raw == "final", "Not final"))

    await helper.kickoff([*OLD, QUESTION])

    assert all(QUESTION in request.messages and size(request.messages) <= ROOM for request in llm.requests)
    assert "Not final" in llm.requests[-1].messages[-1]["content"]


async def test_the_question_outlasts_a_hooks_reminder():
    llm = ScriptedLLM(["ok"], context_window=WINDOW)
    hooks.before_llm_call(lambda context: context.messages.append({"role": "user", "content": "Be brief."}))
    await agent(llm).kickoff([*OLD, QUESTION])
    assert llm.requests[0].messages[-2] == QUESTION


async def test_a_question_too_long_by_itself_is_cut_once_old_turns_are_gone_and_keeps_its_results():
    llm = ScriptedLLM([ToolCall("search"), ToolCall("search"), "ok"], context_window=WINDOW)

    await agent(llm, SEARCH).kickoff([*OLD, {"role": "user", "content": "x" * 50_000}])

    first, last = llm.requests[0].messages, llm.requests[-1].messages
    assert (len(first), len(last), len(tool_results(last))) == (2, 6, 2)
    assert ROOM * 0.9 < size(first) <= ROOM
    assert ROOM * 0.4 < len(last[1]["content"]) < size(last) <= ROOM


async def test_a_question_is_not_cut_to_a_stub_when_the_instructions_fill_the_window():
    llm = ScriptedLLM(["ok"], context_window=WINDOW)
    await agent(llm, backstory="x" * ROOM).kickoff([*OLD, QUESTION])
    assert llm.requests[0].messages[1:] == [QUESTION]


def test_max_tokens_must_leave_room_in_the_window():
    with pytest.raises(ConfigurationError, match=r"max_tokens=8000.*context_window=8192"):
        LLM("openai/m", context_window=8192, max_tokens=8000)


async def test_the_latest_tool_result_is_kept_whole_before_old_chat():
    def invoice():
        """Get the invoice."""
        return "line " * 600

    chat = [{"role": role, "content": "chat " * 200} for _ in range(100) for role in ("user", "assistant")]
    llm = ScriptedLLM([ToolCall("invoice", {}), "Done"], context_window=4096)
    await agent(llm, invoice).kickoff([*chat, {"role": "user", "content": "Sum it up"}])

    sent = [message["content"] or "" for message in llm.requests[1].messages]
    assert sent[-1] == invoice()
    assert 8_000 < sum(map(len, sent)) <= 4096 * 0.65 * 4


async def test_a_request_that_only_just_fits_leaves_room_for_the_work_on_it():
    def look():
        """Look."""
        return "fact " * 240

    llm = ScriptedLLM([*[ToolCall("look", {})] * 3, "Done"], context_window=8000)
    await agent(llm, look).kickoff("x" * 19_500)
    assert [each["content"] for each in llm.requests[-1].messages if each["role"] == "tool"] == [look()] * 3
