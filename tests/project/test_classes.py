"""What the decorators make of a class."""

import pytest
from pydantic import BaseModel

from crewrt import Agent, Crew, Process, Task
from crewrt.errors import ConfigurationError, HookError
from crewrt.hooks import after_llm_call, before_tool_call
from crewrt.project import (
    CrewBase,
    CrewProject,
    after_kickoff,
    agent,
    before_kickoff,
    cache_handler,
    callback,
    crew,
    llm,
    output_json,
    task,
    tool,
)
from crewrt.testing import ScriptedLLM, ToolCall
from tests import builders


@CrewBase
class Desk:
    agents_config = {"writer": {"role": "Writer", "llm": "scripted"}}
    tasks_config = {
        "article": {"description": "Write", "agent": "writer", "context": ["notes"]},
        "notes": {"description": "Take notes", "agent": "writer"},
    }

    def __init__(self, *replies):
        self.model, self.seen = ScriptedLLM(list(replies) or ["the notes", "the article"]), []

    @llm
    def scripted(self):
        return self.model

    @agent
    def idle(self):
        return Agent(role="Writer", llm=self.model)

    @agent
    def writer(self):
        return Agent(config=self.agents_config["writer"])

    @task
    def article(self):
        return Task(config=self.tasks_config["article"])

    @task
    def notes(self):
        return Task(config=self.tasks_config["notes"])

    @crew
    def crew(self):
        return Crew(process=Process.sequential)


def pay() -> str:
    """Pay."""
    return "paid"


def look() -> str:
    """Look."""
    return "looked"


async def test_an_empty_crew_gets_the_tasks_with_each_after_its_context():
    project = Desk()

    output = await project.crew().kickoff()

    assert [(done.name, done.raw) for done in output.tasks_output] == [
        ("notes", "the notes"),
        ("article", "the article"),
    ]
    assert project.crew().name == "Desk"
    assert project.crew().agents == [project.writer(), project.idle()]


def test_members_are_built_once_an_instance_and_instances_share_nothing():
    first, second = Desk(), Desk()
    first.agents_config["writer"]["role"] = "Poet"

    assert first.crew() is first.crew()
    assert first.article().context == [first.notes()]
    assert (first.writer().role, second.writer().role, Desk().writer().role) == ("Poet", "Writer", "Writer")


def test_the_entries_are_a_dict_however_they_are_read():
    project = Desk()
    config = project.tasks_config
    copies = [dict(config), {**config}, dict(config.items()), config.copy(), {"notes": config.get("notes")}]
    assert [copy["notes"]["agent"] for copy in copies] == [project.writer()] * 5


def test_a_subclass_inherits_overrides_and_adds():
    class Edited(Desk):
        @task
        def review(self):
            return Task(description="Review", name="Proofreading", agent=self.writer())

        @agent
        def writer(self):
            return super().writer().model_copy(update={"role": "Editor"})

    tasks = Edited().crew().tasks

    assert [(one.name, one.agent.role) for one in tasks] == [
        (name, "Editor") for name in ("notes", "article", "Proofreading")
    ]
    assert len(Desk().crew().tasks) == 2


async def test_kickoff_hooks_run_in_order_whether_sync_or_async():
    class Hooked(Desk):
        tasks_config = {**Desk.tasks_config, "notes": {"description": "Study {topic}", "agent": "writer"}}

        @before_kickoff
        async def choose(self, inputs):
            return {"topic": "bees", **inputs}

        @before_kickoff
        def shout(self, inputs):
            return {"topic": inputs["topic"].upper()}

        @after_kickoff
        async def sign(self, output):
            return output.model_copy(update={"raw": output.raw + "!"})

    output = await Hooked().crew().kickoff()

    assert (output.tasks_output[0].description, output.raw) == ("Study BEES", "the article!")


async def test_entries_name_tools_callbacks_guardrails_and_output_classes():
    class Wired(Desk):
        agents_config = {"writer": {"role": "Writer", "llm": "scripted", "tools": ["toolbox", "double"]}}
        tasks_config = {
            "notes": {"description": "Notes", "agent": "writer", "callbacks": ["made", "direct"], "guardrail": "trim"},
            "article": {"description": "Write", "agent": "writer", "output_json": "Article"},
        }

        @output_json
        class Article(BaseModel):
            title: str

        @tool
        def toolbox(self):
            return [pay, look]

        @tool
        def double(self, number: int) -> int:
            """Double a number."""
            self.seen.append(number * 2)
            return number * 2

        @callback
        def made(self):
            return lambda output: self.seen.append(f"made {output.raw}")

        @callback
        async def direct(self, output):
            self.seen.append(f"direct {output.raw}")

        @callback
        def trim(self, output):
            return True, output.raw[:3]

    project = Wired(ToolCall("double", {"number": 4}), '{"title": "Bees"}', "abcdef")

    output = await project.crew().kickoff()

    assert [one.name for one in project.writer().tools] == ["pay", "look", "double"]
    assert output.tasks_output[0].json_dict == {"title": "Bees"}
    assert project.seen == [8, "made abc", "direct abc"]


def test_an_entry_names_a_cache_and_gives_a_models_settings():
    from crewrt import InMemoryToolCache

    class Cached(Desk):
        agents_config = {
            "writer": {"role": "Writer", "cache_handler": "cache", "llm": {"model": "ollama/m", "temperature": 0.3}}
        }

        @cache_handler
        def cache(self):
            return InMemoryToolCache()

    project = Cached()
    assert project.writer().cache_handler is project.cache()
    assert (project.writer().llm.model, project.writer().llm.temperature) == ("ollama/m", 0.3)


@pytest.mark.parametrize("through_a_method", [True, False])
async def test_hook_methods_guard_the_projects_agents_and_no_others(through_a_method):
    turn = [ToolCall("pay", {}), ToolCall("look", {}), "secret"]
    shared = builders.agent(ScriptedLLM(turn * 3), pay, look)

    class Guarded(CrewProject):
        asked = 0

        @before_tool_call(tools=["pay"])
        def refuse(self, context):
            self.asked += 1
            return False

        @after_llm_call(agents=["Helper"])
        async def redact(self, context):
            return context.response and context.response.replace("secret", "***")

        @agent
        def worker(self):
            return shared

        @crew
        def crew(self):
            return builders.crew(self.worker() if through_a_method else shared)

    projects = [Guarded(), Guarded()]
    for project in projects:
        output = await project.crew().kickoff()
        refused, allowed = builders.tool_results(output.tasks_output[0].messages)
        assert (refused != "paid", allowed, output.raw) == (True, "looked", "***")
    outside = await shared.kickoff("Go")

    assert [project.asked for project in projects] == [1, 1]
    assert (builders.tool_results(outside.messages), outside.raw) == (["paid", "looked"], "secret")


async def test_hook_methods_reach_a_manager_that_the_crew_makes():
    class Managed(Desk):
        @after_llm_call
        def note(self, context):
            self.seen.append(context.agent.role)

        @crew
        def crew(self):
            return Crew(process=Process.hierarchical, manager_llm=self.model)

    project = Managed()
    await project.crew().kickoff()
    assert project.seen == ["Crew Manager"] * 2


async def test_a_hook_method_outside_a_project_stops_the_calls_that_it_would_miss():
    class Plain:
        @after_llm_call
        def redact(self, context):
            return "***"

    with pytest.raises(HookError, match=r"Plain\.redact, which is in no project class"):
        await builders.agent(ScriptedLLM(["hi"])).kickoff("Go")

    after_llm_call(Plain().redact)
    assert (await builders.agent(ScriptedLLM(["hi"])).kickoff("Go")).raw == "***"


def test_mistakes_in_a_class_name_the_method_and_the_fix():
    class Forgetful(Desk):
        @agent
        def writer(self):
            Agent(role="Writer")

    with pytest.raises(ConfigurationError, match=r"Forgetful\.writer must return a crewrt Agent, but returned nothing"):
        Forgetful().crew()
    with pytest.raises(ConfigurationError, match=r"import tool from crewrt\.tools"):
        tool("Search")


class Plain:
    @before_kickoff
    def add_topic(self, inputs):
        return {"topic": "bees"}

    @agent
    def writer(self):
        return Agent(role="Writer", llm=lambda messages: messages[-1]["content"])

    @task
    def article(self):
        return Task(description="On {topic}", agent=self.writer())

    @crew
    def crew(self):
        return Crew()


async def test_the_decorators_work_on_a_plain_class():
    plain = Plain()
    assert (plain.crew().agents, plain.crew().tasks) == ([plain.writer()], [plain.article()])
    assert (await plain.crew().kickoff()).raw == "On bees"


async def test_a_hook_method_of_a_plain_class_is_never_passed_over():
    class Guarded(Plain):
        @after_llm_call
        def redact(self, context):
            return "***"

    with pytest.raises(HookError, match="Put @CrewBase on the class"):
        await Guarded().crew().kickoff()
