import asyncio
import gc
import sys

import pytest

from crewrt import Agent, Flow, HumanFeedbackPending, InMemoryToolCache, LLMError, Memory, Session, tool
from crewrt.errors import ConfigurationError, ResumeMismatchError
from crewrt.flow import start
from crewrt.llm.messages import ToolCall
from crewrt.testing import ScriptedLLM
from tests.builders import agent, crew, python, tool_results


async def echo(messages):
    return messages[-1]["content"]


def save(*contents):
    return ToolCall("save_to_memory", {"contents": list(contents)})


def search(*queries, **more):
    return ToolCall("Search_memory", {"queries": list(queries), **more})


async def contents(memory, query):
    return [record.content for record in await memory.recall(query, 50)]


def prompt(llm):
    return llm.requests[-1].messages[-1]["content"]


async def test_remember_recall_and_forget(place):
    memory = Memory(place)
    tea = await memory.remember("Ann likes tea", categories=["taste"], metadata={"year": 2026})
    await memory.remember("Ann likes tea", categories=["taste"], metadata={"year": 2026})
    await asyncio.create_task(memory.remember("Ann lives in Oslo"))

    assert await memory.recall("Does Ann like tea?", 1) == await memory.recall("Ann", categories=["taste"]) == [tea]
    assert await memory.forget(tea, "nothing like it") == 1
    assert await contents(memory, "Ann") == ["Ann lives in Oslo"]
    with pytest.raises(ConfigurationError, match="reset"):
        memory.forget()


async def test_remembering_again_joins_categories_and_metadata(path):
    memory = Memory(path)
    await memory.scope("bob").remember("No nuts", categories=["other"], metadata={"other": 1})
    await memory.remember("No nuts", categories=["health"], metadata={"by": "Ann", "year": 2025})
    record = await memory.remember("No nuts", categories=["food", "health"], metadata={"year": 2026})

    assert (record.categories, record.metadata) == (["health", "food"], {"by": "Ann", "year": 2026})
    assert await memory.remember("No nuts") == record
    assert await memory.recall("nuts", categories=["health", "food"]) == [record]
    await memory.forget(record)
    assert (await memory.remember("No nuts")).categories == []


async def test_writers_of_one_memory_lose_none_of_each_others_categories(path):
    await asyncio.gather(*(Memory(path).remember("No nuts", categories=[n]) for n in "abcdefgh"))

    [record] = await Memory(path).recall("nuts")
    assert sorted(record.categories) == list("abcdefgh")


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize("erase", [lambda ann, text: ann.forget(text), lambda ann, text: ann.reset()])
def test_what_is_forgotten_leaves_the_files_while_they_are_open(tmp_path, erase, others):
    def stored():
        return b"".join(file.read_bytes() for file in tmp_path.glob("memory.db*"))

    memory, text = Memory(tmp_path / "memory.db"), "The password is qzxjkvwq"
    memory.scope("ann").remember(text)
    for n in range(others + 1):
        memory.scope("bob").remember(f"The number {n}")
    assert b"zxjkvw" in stored()

    erase(memory.scope("ann"), text)

    assert b"zxjkvw" not in stored()
    assert len(memory.scope("bob").recall_sync("number", 1000)) == others + 1


def test_setting_up_without_a_loop_needs_no_await(place):
    memory = Memory(place)
    memory.remember("Crews can be sequential")
    llm = ScriptedLLM([search("sequential crews"), "done"])

    crew(agent(llm), "Recall facts", memory=memory).kickoff_sync()

    assert prompt(llm) == "- Crews can be sequential"
    assert len(memory.recall_sync("facts")) == 1


async def test_changes_that_are_not_awaited_are_made_in_order_even_at_exit(path):
    code = """import asyncio, sys, crewrt
async def main():
    memory = crewrt.Memory(sys.argv[1])
    for n in range(50): memory.remember(f'cat {n}')
    memory.forget('cat 49')
asyncio.run(main())"""

    # A host name is looked up in a thread pool, and those close at exit.
    assert await python("-c", code, path.replace("127.0.0.1", "localhost")) == (0, "", "")
    assert set(await contents(Memory(path), "cat")) == {f"cat {n}" for n in range(49)}


async def test_scopes_with_look_alike_names_stay_apart(place):
    memory = Memory(place)
    scopes = [
        memory,
        *map(memory.scope, ["a", "A", "a/b", "a%2Fb", "ab", "%", "..", "a "]),
        memory.scope("a").scope("b"),
    ]
    for number, scope in enumerate(scopes):
        scope.remember(f"secret {number}")
    assert [await contents(scope, "secret") for scope in scopes] == [[f"secret {n}"] for n in range(len(scopes))]

    assert await memory.scope("a").reset() == 2
    assert sum([len(await scope.recall("secret")) for scope in scopes]) == len(scopes) - 2
    with pytest.raises(ConfigurationError, match="scope"):
        await agent(echo, memory=True).kickoff("Hi", memory_scope="")


async def test_memory_true_serves_later_tasks_and_no_other_run():
    llm = ScriptedLLM([save("The vault code is 4711"), "noted", "second", search("vault"), "a", "b"])
    team = crew(agent(llm), "Note the vault", "Open the vault", memory=True)

    await team.kickoff(run_id="same")
    assert "4711" in prompt(llm)
    await team.kickoff(run_id="same")

    assert "4711" not in str([request.messages for request in llm.requests[3:]])


async def test_the_memory_of_a_run_is_freed_when_it_ends():
    def count():
        return sum(type(each) is Memory for each in gc.get_objects())

    gc.collect()
    before, during = count(), []
    llm = ScriptedLLM([lambda request: during.append(count()) or LLMError("down")])

    with pytest.raises(LLMError) as still_held:
        await agent(llm, memory=True).kickoff("Hi")

    gc.collect()
    assert (during, count(), str(still_held.value)) == ([before + 1], before, "down")


@pytest.fixture(params=["true", "object", "file", "postgres"])
def memory(request, tmp_path):
    if request.param == "postgres":
        return Memory(request.getfixturevalue("database"))
    return {"true": True, "object": Memory(), "file": Memory(tmp_path / "m.db")}[request.param]


async def test_concurrent_users_recall_only_their_own(memory):
    async def model(messages):
        if results := tool_results(messages):
            return messages[1]["content"] + results[0]
        return search("secret", scope="0", memory_scope="0")

    worker = agent(model, memory=memory, cache=InMemoryToolCache())
    await asyncio.gather(*(worker.kickoff(f"My secret is <{n}>", memory_scope=n) for n in range(40)))

    outputs = await asyncio.gather(*(worker.kickoff("My secret?", memory_scope=n) for n in range(40)))

    assert [[n for n in range(40) if f"<{n}>" in output.raw] for output in outputs] == [[n] for n in range(40)]
    assert "<" not in (await worker.kickoff("My secret?")).raw
    await worker.reset_memories(scope=1)
    assert ["<" in (await worker.kickoff("My secret?", memory_scope=n)).raw for n in (1, 2)] == [False, True]
    await worker.reset_memories("memory")
    assert "<" not in (await worker.kickoff("My secret?", memory_scope=2)).raw


@pytest.mark.parametrize(("scope", "is_shared"), [(None, False), ("ann", True)])
async def test_kickoffs_in_a_flow_share_memory_only_under_its_scope(scope, is_shared):
    worker = agent(echo, memory=True)

    class Twice(Flow):
        @start()
        async def both(self):
            await worker.kickoff("The code is 4711")
            return (await worker.kickoff("The code?")).raw

    assert ("4711" in await Twice().kickoff(memory_scope=scope)) is is_shared


async def test_a_resumed_run_has_the_memory_of_an_unbroken_one(checkpoint):
    def team(llm):
        return crew(agent(llm), "Note the vault", "Open the vault", memory=True, checkpoint=checkpoint)

    opening, ending = [save("The vault code is 4711"), "noted"], [search("vault"), "done"]
    unbroken, resumed = ScriptedLLM(opening + ending), ScriptedLLM(ending)
    await team(unbroken).kickoff()
    with pytest.raises(LLMError):
        await team(ScriptedLLM([*opening, LLMError("down")])).kickoff(run_id="r")

    await team(resumed).resume("r")

    assert prompt(resumed) == prompt(unbroken)
    assert "4711" in prompt(resumed)
    assert "noted" in prompt(resumed)


async def test_a_pause_without_a_checkpoint_keeps_the_runs_memory():
    @tool(requires_approval=True)
    async def unlock() -> str:
        """Unlock."""
        return "open"

    llm = ScriptedLLM([save("The code is 4711"), ToolCall("unlock"), search("code"), "done"])
    worker = agent(llm, unlock, memory=True)
    with pytest.raises(HumanFeedbackPending) as paused:
        await worker.kickoff("Go")

    await worker.resume(paused.value, answers={paused.value.requests[0].id: True})

    assert prompt(llm) == "- The code is 4711"


async def test_a_replay_remembers_earlier_tasks_and_not_those_that_it_redoes(checkpoint):
    llm = ScriptedLLM([save("vault alpha"), "one", save("vault beta"), "two", search("vault"), "again"])
    team = crew(agent(llm), "Note the vault", "Open the vault", memory=True, checkpoint=checkpoint)
    output = await team.kickoff()

    await team.replay(1, run_id=output.run_id)

    assert "alpha" in prompt(llm)
    assert "beta" not in prompt(llm)


async def test_resume_saves_nothing_again_and_needs_the_same_scope(checkpoint, heard, place):
    memory, llm = Memory(place), ScriptedLLM([save("vault 4711"), "vault noted", LLMError("down"), "done"])
    team = crew(agent(llm), "First", "Second", memory=memory, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await team.kickoff(run_id="r", memory_scope="ann")
    assert await memory.scope("ann").reset() == 2
    with pytest.raises(ConfigurationError, match="memory_scope"):
        await team.resume("r")
    with pytest.raises(ResumeMismatchError):
        await team.resume("r", memory_scope="bob")

    await team.resume("r", memory_scope="ann")

    assert await contents(memory.scope("ann"), "vault") == []
    assert [event.type for event in heard].count("memory_save_completed") == 3


async def test_only_an_accepted_answer_is_kept_and_a_session_holds_no_recalled_text(place):
    memory, session, llm = Memory(place), Session(), ScriptedLLM(["bad tea", "good tea"])
    memory.remember("Ann likes tea")
    worker = agent(llm, memory=memory, guardrail=lambda output: ("good" in output.raw, output.raw))

    await worker.kickoff("Some tea?", session=session)

    assert "Ann likes tea" in llm.requests[0].messages[-1]["content"]
    assert set(await contents(memory, "tea")) == {"Ann likes tea", "Request: Some tea?\nAnswer by Helper: good tea"}
    assert [message["content"] for message in session.history] == ["Some tea?", "good tea"]


async def test_memory_holds_for_an_agent_that_takes_over(place):
    memory, billing = Memory(place), Agent(name="Billing", llm=ScriptedLLM([save("Refund sent"), "Refund done"]))

    await Agent(
        name="Desk",
        llm=ScriptedLLM([ToolCall("forward")]),
        tools=[tool("forward", description="On")(lambda: billing)],
        memory=memory,
    ).kickoff("Hi")

    assert set(await contents(memory, "refund")) == {"Refund sent", "Request: Hi\nAnswer by Billing: Refund done"}


async def test_a_run_with_neither_memory_nor_knowledge_imports_neither():
    code = """import sys
from tests.builders import agent, crew
crew(agent(lambda messages: 'ok', memory=False)).kickoff_sync()
print([name for name in sys.modules if name.startswith(('crewrt.memory', 'crewrt.knowledge', 'numpy'))])"""

    assert await python("-c", code) == (0, "[]\n", "")


async def test_categories_are_recalled_as_they_were_given():
    memory = Memory()
    record = await memory.remember("Tea was dear.", categories=[2030])

    assert await memory.recall("tea", categories=[2030]) == [record]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
async def test_a_forked_process_can_write_to_a_memory_that_its_parent_has_used(tmp_path):
    program = """
import os, signal, sys, time
from crewrt import Agent, Memory
helper = Agent(name="Helper", llm=lambda messages: "ok", memory=Memory(sys.argv[1]))
helper.kickoff_sync("One")
time.sleep(0.1)
if not os.fork():
    signal.alarm(60)
    helper.kickoff_sync("Two")
    os._exit(0)
print(os.wait()[1])
"""
    assert (await python("-c", program, tmp_path / "memory.db"))[1] == "0\n"
