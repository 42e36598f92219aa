import asyncio
from copy import deepcopy
from datetime import date

import pytest

from crewrt import (
    Agent,
    CheckpointConfig,
    File,
    HumanFeedbackPending,
    JsonProvider,
    LLMError,
    RuntimeState,
    Session,
    ToolContext,
    aclose,
    tool,
)
from crewrt.errors import CheckpointError, ConfigurationError, ResumeMismatchError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, python
from tests.model_server import Chat


@pytest.fixture
def checkpoint(any_checkpoint):
    return any_checkpoint


@pytest.fixture(params=["stored", "in memory"])
def session(request, checkpoint):
    """Each call gives the same session; a stored one through a new object, as a web service would."""
    kept = {}

    def get(**options):
        if request.param == "stored":
            return Session("s", store=checkpoint, **options)
        return kept.setdefault("s", Session(**options))

    return get


def contents(messages):
    return [message["content"] for message in messages if message["role"] != "system"]


def echo(messages):
    return f"re {messages[-1]['content']}"


async def test_a_turn_sees_the_earlier_ones_and_other_sessions_do_not(session):
    llm = ScriptedLLM(["one", "two", "three"])
    await agent(llm).kickoff("a", session=session())
    await agent(llm).kickoff("b", session=session())
    await agent(llm).kickoff("c", session=Session())
    assert [contents(request.messages) for request in llm.requests] == [["a"], ["a", "one", "b"], ["c"]]
    assert contents((await session().load()).history) == ["a", "one", "b", "two"]


@pytest.mark.parametrize("window", range(1, 12))
async def test_the_window_never_splits_a_call_from_its_results_or_drops_the_turn_in_progress(window):
    llm = ScriptedLLM([[ToolCall("act"), ToolCall("act")], "done"] * 3)
    helper, session = agent(llm, tool(lambda: "ok", name="act")), Session(history_window=window)
    for turn in "abc":
        await helper.kickoff(turn, session=session)

    opening, closing = (request.messages[1:] for request in llm.requests[-2:])
    roles = "".join(message["role"][0] for message in closing)
    assert (len(opening) <= window, contents(closing[-4:])) == (True, ["c", "", "ok", "ok"])
    assert (roles[0], roles.replace("att", "").count("t")) == ("u", 0)
    assert len(await session.main.transcript()) == 15


async def test_the_active_agent_lasts_and_the_trail_shows_how(session):
    billing = Agent(name="Billing", llm=ScriptedLLM(["Hello", "Still me"]))
    go = ToolCall("transfer_to_agent", {"agent_name": "Billing"})
    front = Agent(name="Front", llm=ScriptedLLM([go, "Anew"]), sub_agents=[billing])

    names = [(await front.kickoff(text, session=session())).agent_name for text in "ab"]
    main = (await session().load()).main

    assert (names, main.starting_agent, main.active_agent) == (["Billing"] * 2, "Front", "Billing")
    assert main.trail == [{"from": "Front", "to": "Billing", "reason": ""}]
    await main.clear()
    assert ((await front.kickoff("c", session=session())).agent_name, len(await main.transcript())) == ("Front", 2)


async def test_discussions_are_created_found_renamed_and_deleted(session):
    expert = Agent(name="Expert", llm=echo)
    front = Agent(name="Front", llm=echo, sub_agents=[expert])
    taxes = await session().create_discussion("taxes", "For 2030", starting_agent=expert)
    assert (await front.kickoff("a", session=taxes)).agent_name == "Expert"
    await front.kickoff("b", session=session())

    await taxes.rename("money")

    found = await session().find_discussion("money")
    assert (found.id, found.description, contents(found.history)) == (taxes.id, "For 2030", ["a", "re a"])
    with pytest.raises(ConfigurationError, match="named 'money' already"):
        await session().create_discussion("money")
    await found.delete()
    assert [each.name for each in (await session().load()).discussions] == ["main"]
    with pytest.raises(ConfigurationError, match="has been deleted"):
        await front.kickoff("c", session=taxes)


async def test_tools_reach_their_own_sessions_state(session):
    both_in = asyncio.Barrier(2)

    async def whoami(context: ToolContext):
        await context.session.set("name", context.context)
        await both_in.wait()
        return await context.session.get("name")

    helper = agent(lambda messages: ToolCall("whoami"), tool(whoami, result_as_answer=True))
    runs = (helper.kickoff("Go", session=each, context=name) for name, each in [("a", session()), ("b", Session())])
    assert [output.raw for output in await asyncio.gather(*runs)] == ["a", "b"]

    await session().set("day", date(2030, 1, 2))
    await asyncio.gather(*(session().update("count", lambda n: n + 1, 0) for _ in range(20)))
    await session().delete("name")
    assert [await session().get(key) for key in ("day", "count", "name")] == [date(2030, 1, 2), 20, None]


async def test_turns_at_once_follow_each_other(session):
    async def model(messages):
        await asyncio.sleep(0.002)
        return f"{len(messages)}"

    await asyncio.gather(*(agent(model).kickoff("q", session=session()) for _ in range(5)))
    assert contents(await session().main.transcript())[1::2] == ["2", "4", "6", "8", "10"]


async def test_turns_from_several_processes_are_all_kept_whole(checkpoint):
    program = f"""
import sys
from tests.builders import *
from crewrt import CheckpointConfig, JsonProvider, PostgresProvider, Session, SqliteProvider
store = CheckpointConfig({checkpoint.location!r}, provider={checkpoint.provider!r})
async def main():
    for turn in range(10):
        await agent(lambda m: m[-1]["content"]).kickoff(f"{{sys.argv[1]}}{{turn}}", session=Session("s", store=store))
asyncio.run(main())
"""
    assert await asyncio.gather(*(python("-c", program, name) for name in "abc")) == [(0, "", "")] * 3
    said = contents(await Session("s", store=checkpoint).main.transcript())
    assert (said[::2] == said[1::2], len(set(said))) == (True, 30)


async def test_a_turn_is_added_when_it_finishes_and_only_once(session, checkpoint):
    llm = ScriptedLLM([ToolCall("act"), LLMError("down"), "draft", "done"])
    act = tool(lambda: "ok", name="act", requires_approval=True)
    helper = agent(llm, act, checkpoint=checkpoint, guardrail=lambda output: output.raw == "done")
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.kickoff("Go", session=session(), run_id="r")
    with pytest.raises(ConfigurationError, match="session="):
        await helper.resume("r")
    with pytest.raises(LLMError):
        await helper.resume("r", {paused.value.requests[0].id: True}, session=session())
    assert await session().main.transcript() == []

    await helper.resume("r", session=session())
    saved = await RuntimeState.load(checkpoint, "r")
    await checkpoint.delete("r")  # as if it had died just after it wrote the session
    saved.records[:] = [record for record in saved.records if record["path"] != "agent/session:write"]
    await saved.restore(checkpoint)
    await helper.resume("r", session=session())

    assert contents(await session().main.transcript()) == ["Go", "", "ok", "done"]
    assert (await session().load()).token_usage.successful_requests == 3


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("in_crew", [True, False])
async def test_what_tools_set_in_a_session_in_memory_comes_back_on_resume(checkpoint, saved, in_crew):
    async def add(context: ToolContext, number: int):
        await asyncio.sleep(0.02 / number)
        await context.session.update("cart", lambda cart: [*cart, date(2030, 1, number)], [])
        await context.session.delete("empty")

    @tool(requires_approval=True)
    async def pay(context: ToolContext):
        return len(await context.session.get("cart")), await context.session.get("empty")

    async def opened():
        session = Session("s")
        await session.set("empty", True)
        return session

    calls = [ToolCall("add", {"number": number}) for number in (1, 2, 3)]
    helper = agent(ScriptedLLM([calls, ToolCall("pay"), ToolCall("pay"), "done"]), add, pay)
    shop, first, second = crew(helper) if in_crew else helper, await opened(), await opened()
    shop.checkpoint = checkpoint if saved else None
    with pytest.raises(HumanFeedbackPending) as paused:
        await shop.kickoff({} if in_crew else "Go", session=first)
    with pytest.raises(HumanFeedbackPending) as again:
        await shop.resume(paused.value, {paused.value.requests[0].id: True}, session=second)
    assert await second.get("cart") == await first.get("cart")

    await second.set("cart", ["changed while it waited"])
    output = await shop.resume(again.value, {again.value.requests[0].id: True}, session=second)
    results = (output.tasks_output[0] if in_crew else output).tool_results
    assert [each.result for each in results[3:]] == ["[3,null]", "[1,null]"]


async def test_a_resume_names_the_session_key_that_it_cannot_bring_back(checkpoint):
    async def connect(context: ToolContext):
        await context.session.set("client", object())

    helper = agent(ScriptedLLM([ToolCall("connect"), LLMError("down"), "done"]), connect, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await helper.kickoff("Go", session=Session("s"), run_id="r")
    session = Session("s")
    assert (await helper.resume("r", session=session)).raw == "done"
    with pytest.raises(ResumeMismatchError, match="'client'"):
        await session.get("client")
    await session.set("client", "new")
    assert await session.get("client") == "new"


async def test_examples_may_come_with_each_turn_even_if_a_turn_was_just_like_one():
    examples = [{"role": "user", "content": "Good"}, {"role": "assistant", "content": "positive"}]
    judge, session = agent(lambda messages: "positive"), Session()
    for _ in range(3):
        reply = await judge.kickoff([*examples, {"role": "user", "content": "Good"}], session=session)
        assert reply.raw == "positive"


async def test_a_session_totals_usage_and_cost_until_reset(session, server):
    server.script(Chat("a"), Chat("b", usage={"prompt_tokens": 11, "completion_tokens": 2}))
    outputs = [await agent(server.llm("gpt-4o-mini")).kickoff("Go", session=session()) for _ in range(2)]

    total = await session().load()
    assert (total.token_usage.total_tokens, total.cost) == (28, pytest.approx(sum(output.cost for output in outputs)))
    await total.reset_usage()
    assert (total.token_usage.total_tokens, total.cost, len(total.history)) == (0, 0, 4)


async def test_a_crew_takes_a_session(session):
    llm = ScriptedLLM(["notes", "answer", "more notes", "more"])
    team = crew(agent(llm), "Study {question}", "Reply")
    for question in ("Why?", "How?"):
        await team.kickoff({"question": question}, session=session())
    assert contents(llm.requests[3].messages)[:2] == ["Why?", "answer"]
    assert contents((await session().load()).history) == ["Why?", "answer", "How?", "more"]


@pytest.mark.parametrize("any_checkpoint", ["sqlite", "json"], indirect=True)
async def test_a_stored_session_refuses_what_it_cannot_keep_and_clears_to_nothing(checkpoint, tmp_path):
    stored = Session("s", store=checkpoint)
    await agent(echo).kickoff("MARK", session=stored)
    with pytest.raises(CheckpointError, match=r"state\.lock is a Lock"):
        await stored.set("lock", asyncio.Lock())
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "store").rglob("*")} == {0}

    await stored.clear()
    await aclose()

    assert not any(b"MARK" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_a_later_turn_still_sees_an_uploaded_file_and_a_failed_turn_is_still_counted(session):
    llm = ScriptedLLM(["Got it", ToolCall("none"), LLMError("down")])
    await agent(llm).kickoff("Read", session=session(), input_files={"notes": File(content="NOTES")})
    with pytest.raises(LLMError):
        await agent(llm).kickoff("Well?", session=session())
    assert "NOTES" in llm.requests[1].messages[1]["content"]
    assert (await session().load()).token_usage.successful_requests == 2


async def test_each_discussion_keeps_its_own_messages_and_all_count_towards_the_session(session):
    helper = agent(echo)
    threads = [await session().create_discussion(name) for name in "ab"]
    await asyncio.gather(*(helper.kickoff(thread.name, session=thread) for thread in threads * 2))
    await threads[1].clear()

    loaded = await session().load()

    assert [(each.name, contents(each.history)) for each in loaded.discussions] == [("a", ["a", "re a"] * 2), ("b", [])]
    assert [len(await each.transcript()) for each in loaded.discussions] == [4, 0]
    assert loaded.token_usage.successful_requests == 4


@pytest.mark.parametrize("erase", [lambda thread: thread.delete(), lambda thread: thread.session.clear()])
async def test_an_erased_discussion_leaves_no_message_in_the_store(erase, tmp_path):
    store = CheckpointConfig(tmp_path / "store", provider=JsonProvider())
    thread = await Session("s", store=store).create_discussion("taxes")
    await agent(echo).kickoff("a secret", session=thread)

    def is_stored():
        return any(b"a secret" in file.read_bytes() for file in tmp_path.rglob("*.json*"))

    assert is_stored()
    await erase(await Session("s", store=store).find_discussion("taxes"))
    assert not is_stored()
    with pytest.raises(ConfigurationError, match="has been deleted"):
        await agent(echo).kickoff("more", session=thread)


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize("name", ["main", "other"])
async def test_a_discussion_takes_earlier_messages(session, name):
    discussion = (
        session(history_window=3).main if name == "main" else await session(history_window=3).create_discussion(name)
    )
    llm = ScriptedLLM(["f"])

    await discussion.add_messages([])
    await discussion.add_messages(said(*"abcd"))
    with pytest.raises(ConfigurationError, match="tool result without its call"):
        await discussion.add_messages([*said("x"), {"role": "tool", "tool_call_id": "1", "content": "y"}])
    found = await session(history_window=3).find_discussion(name)
    await agent(llm).kickoff("e", session=found)

    assert contents(llm.requests[0].messages) == [*"cde"]
    assert contents(await found.transcript()) == [*"abcdef"]


async def test_a_change_to_the_history_is_refused_and_a_copy_is_a_plain_list():
    session = Session()
    await session.main.add_messages(said("a", "b"))

    with pytest.raises(TypeError, match="add_messages"):
        session.history.extend(said("c"))
    assert session.history == said("a", "b")
    assert {type(deepcopy(session.history)), type(session.history.copy())} == {list}


@pytest.mark.parametrize("files", [None, {"notes": File(b"Text", filename="notes.txt")}])
async def test_messages_that_repeat_the_session_are_refused(session, files):
    llm = ScriptedLLM(["b"])
    reply = await agent(llm).kickoff("a", session=session(), input_files=files)

    with pytest.raises(ConfigurationError, match="only the new messages"):
        await agent(llm).kickoff([*reply.messages, *said("c")], session=session())
    assert (len(llm.requests), len(await session().main.transcript())) == (1, 2)


async def test_an_example_with_the_last_answer_is_no_repeat(session):
    for question in ("Is ice cold?", "Is snow white?"):
        await agent(lambda messages: "Yes").kickoff(said("Is fire hot?", "Yes", question), session=session())
    assert len(await session().main.transcript()) == 8


@pytest.mark.parametrize("first", ["Expret", Agent(name="Outsider")])
async def test_a_starting_agent_outside_the_team_is_refused(session, first):
    front = Agent(name="Front", llm=echo, sub_agents=[Agent(name="Expert", llm=echo)])
    await session().create_discussion("taxes", starting_agent=first)

    with pytest.raises(ConfigurationError, match=r"can reach only \['Front', 'Expert'\]"):
        await front.kickoff("a", session=await session().find_discussion("taxes"))
    with pytest.raises(ConfigurationError, match="an agent or its name"):
        await session().create_discussion("other", starting_agent=[first])


async def test_any_agent_may_start_a_cleared_discussion_that_chose_none(session):
    discussion = await session().create_discussion("taxes")
    await Agent(name="One", llm=echo).kickoff("a", session=discussion)
    await discussion.clear()
    assert (await Agent(name="Two", llm=echo).kickoff("b", session=discussion)).agent_name == "Two"
