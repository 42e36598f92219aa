import asyncio
import os
import threading
from types import SimpleNamespace

import pytest

from crewrt import Agent, Crew, Knowledge, LLMError, Task
from crewrt.errors import ConfigurationError
from crewrt.knowledge import StringKnowledgeSource, TextFileKnowledgeSource
from crewrt.llm.messages import ToolCall
from crewrt.testing import ScriptedLLM
from tests.builders import agent, crew, until


async def echo(messages):
    return messages[-1]["content"]


def facts(*texts):
    return [StringKnowledgeSource(content=text) for text in texts]


def counting(seen):
    async def embed(texts):
        seen.extend(texts)
        return [[1.0, len(text)] for text in texts]

    return embed


async def test_snippets_of_agent_and_crew_reach_the_prompt_under_their_source(tmp_path, heard):
    (tmp_path / "policy.txt").write_text("Refunds take nine days.", "utf-8")
    worker = agent(echo, knowledge_sources=facts("Refunds need a receipt.", "Bees dance."))

    output = await crew(worker, "Explain refunds", knowledge_sources=[TextFileKnowledgeSource("policy.txt")]).kickoff()

    assert all(text in output.raw for text in ("[policy.txt", "nine days", "a receipt"))
    assert "Bees" not in output.raw
    assert [event.query for event in heard if event.type == "knowledge_query_completed"] == ["Explain refunds"]


async def test_a_changed_file_replaces_its_chunks_and_crews_stay_apart(tmp_path):
    file, worker = tmp_path / "code.txt", agent(echo)
    file.write_text("The code is apple.", "utf-8")
    first = crew(worker, "The code?", knowledge_sources=[TextFileKnowledgeSource(file)])
    second = crew(worker, "The code?", knowledge_sources=facts("The code is cherry."))
    assert "apple" in (await first.kickoff()).raw

    file.write_text("The code is banana.", "utf-8")

    outputs = [(await each.kickoff()).raw for each in (first, second)]
    assert [[word for word in ("apple", "banana", "cherry") if word in raw] for raw in outputs] == [
        ["banana"],
        ["cherry"],
    ]


async def test_a_thousand_runs_at_once_index_once():
    seen = []
    team = crew(agent(echo, knowledge_sources=facts("Bees dance.")), "Bees?", embedder=counting(seen))

    outputs = await asyncio.gather(*(team.kickoff() for _ in range(1000)))

    assert all("Bees dance." in output.raw for output in outputs)
    assert seen.count("Bees dance.") == 1
    await team.reset_memories("agent_knowledge")
    assert "Bees dance." in (await team.kickoff()).raw
    assert seen.count("Bees dance.") == 2


async def test_a_stored_collection_is_reused_and_holds_only_its_present_sources(path):
    seen = []

    async def ask(name, *texts):
        knowledge = Knowledge(facts(*texts), collection_name=name, path=path, embedder=counting(seen))
        return {snippet.content for snippet in await knowledge.query("bees")}

    assert await ask("a", "Bees dance.", "Bees sting.") == {"Bees dance.", "Bees sting."}
    assert await ask("b", "Bees hum.") == {"Bees hum."}
    assert await ask("a", "Bees dance.") == {"Bees dance."}
    assert seen.count("Bees dance.") == 1
    with pytest.raises(ConfigurationError, match="collection_name"):
        Knowledge(path=path)


@pytest.mark.parametrize("config", [{"results_limit": 1}, {"score_threshold": 0.9}])
async def test_knowledge_config_narrows_the_snippets(config):
    sources = facts("Bees make honey.", "Bees sting.", "Ants dig.", "Cats purr.", "Dogs bark.")

    output = await agent(echo, knowledge_sources=sources, knowledge_config=config).kickoff("bees honey")

    assert "make honey" in output.raw
    assert "sting" not in output.raw


async def test_a_resumed_run_sees_the_snippets_that_it_saw_before(tmp_path, checkpoint):
    (file := tmp_path / "code.txt").write_text("The code is apple.", "utf-8")
    llm = ScriptedLLM([LLMError("down"), "done"])
    worker = agent(llm, knowledge_sources=[TextFileKnowledgeSource(file)], checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await worker.kickoff("The code?", run_id="r")
    file.write_text("The code is banana.", "utf-8")

    await worker.resume("r")

    assert "apple" in llm.requests[-1].messages[-1]["content"]


async def test_an_agent_that_takes_over_brings_its_own_knowledge():
    billing = Agent(name="Billing", llm=echo, knowledge_sources=facts("Refunds take nine days."))
    llm = ScriptedLLM(
        [
            lambda request: ToolCall(
                "transfer_to_agent", {next(iter(request.tools[0].parameters["properties"])): "Billing"}
            )
        ]
    )

    output = await Agent(name="Desk", llm=llm, sub_agents=[billing]).kickoff("My refund?")

    assert (output.agent_name, "nine days" in output.raw) == ("Billing", True)
    assert "nine days" not in str(llm.requests[0].messages)


async def test_a_coworker_gets_its_own_knowledge_and_the_crews_but_a_stranger_gets_neither():
    async def outsider() -> str:
        """Ask outside."""
        return (await agent(echo).kickoff("refunds")).raw

    ask = ToolCall("ask_question_to_coworker", {"question": "Refunds?", "context": "", "coworker": "Clerk"})
    lead = agent(ScriptedLLM([[ask, ToolCall("outsider")], "done"]), outsider, allow_delegation=True)
    clerk = agent(echo, role="Clerk", knowledge_sources=facts("Refunds take nine days."))
    task = Task(description="Help", expected_output="Text", agent=lead)

    output = await Crew(agents=[lead, clerk], tasks=[task], knowledge=Knowledge(facts("Refunds are free."))).kickoff()

    coworkers, strangers = [
        message["content"] for message in output.tasks_output[0].messages if message["role"] == "tool"
    ]
    assert "nine days" in coworkers
    assert "are free" in coworkers
    assert strangers == "refunds"


@pytest.mark.parametrize("option", [{"knowledge_sources": ["a.txt"]}, {"knowledge": []}, {"memory": "yes"}])
def test_what_is_no_source_or_memory_is_refused(option):
    with pytest.raises(ConfigurationError):
        agent(echo, **option)


async def test_opening_a_stored_collection_without_its_sources_does_not_erase_it(path):
    seen = []

    def opened(*sources):
        return Knowledge(*sources, collection_name="a", path=path, embedder=counting(seen))

    await opened(facts("Bees dance.")).add_sources()

    with pytest.raises(ConfigurationError, match="its sources"):
        await opened().query("bees")

    assert len(await opened(facts("Bees dance.")).query("bees")) == seen.count("Bees dance.") == 1
    assert await opened([]).query("bees") == await opened().query("bees") == []


async def test_waiting_queries_share_one_survey_that_sees_an_edit_made_before_they_came(tmp_path):
    (file := tmp_path / "code.txt").write_text("The code is apple.", "utf-8")
    source, surveys, go_on = TextFileKnowledgeSource(file), [], threading.Event()

    def documents():
        surveys.append(found := source.documents())
        if len(surveys) == 2:
            go_on.wait()
        return found

    knowledge = Knowledge([SimpleNamespace(documents=documents)])
    await knowledge.add_sources()
    early = asyncio.create_task(knowledge.query("code"))
    await until(lambda: len(surveys) == 2)
    file.write_text("The code is banana.", "utf-8")
    late = asyncio.gather(*(knowledge.query("code") for _ in range(50)))
    await asyncio.sleep(0)
    go_on.set()

    assert {snippet.content for [snippet] in await late} == {"The code is banana."}
    assert len(surveys) == 3
    await early


def test_an_unchanged_file_costs_a_query_one_stat(tmp_path, monkeypatch):
    (file := tmp_path / "code.txt").write_text("The code is apple.", "utf-8")
    knowledge, asked = Knowledge([TextFileKnowledgeSource(file)]), []
    knowledge.query_sync("code")
    for name in ("stat", "lstat"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real, **options: asked.append(path) or real(path, **options))

    assert knowledge.query_sync("code")
    assert [str(path) for path in asked if str(path).startswith(str(tmp_path))] == [str(file)]


async def test_a_query_follows_a_name_to_another_file(tmp_path):
    (tmp_path / "knowledge").mkdir()
    for word in ("apple", "lemon", "mango"):
        (tmp_path / word).write_text(f"code {word}", "utf-8")
        os.utime(tmp_path / word, (0, 0))
    knowledge = Knowledge([TextFileKnowledgeSource("code.txt")])

    for link, word in (("code.txt", "apple"), ("code.txt", "lemon"), ("knowledge/code.txt", "mango")):
        (tmp_path / link).unlink(missing_ok=True)
        (tmp_path / link).symlink_to(tmp_path / word)
        assert [snippet.content for snippet in await knowledge.query("code")] == [f"code {word}"]
