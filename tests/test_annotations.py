"""Annotations are lazy, so users' functions may name types that do not exist at run time."""

import inspect
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field

import crewrt
from crewrt import Crew, Flow, Task, tool
from crewrt.errors import ConfigurationError
from crewrt.events import CrewKickoffCompletedEvent, event_bus
from crewrt.flow import listen, router, start
from crewrt.project import CrewBase, before_kickoff, crew as crew_method
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, tool_results

if TYPE_CHECKING:
    from inspect import Parameter as Unknown

    from crewrt import ToolContext


async def result_of(given, /, **arguments):
    helper = agent(ScriptedLLM([ToolCall(given.spec.name, arguments), "done"]), given)
    return tool_results((await helper.kickoff("Go")).messages)[0]


async def test_a_tools_context_and_result_need_no_import():
    @tool
    def double(number: Annotated[int, Field(gt=0)], context: ToolContext) -> Unknown:
        """Double it."""
        return f"{number * 2} {type(context).__name__}"

    @tool
    def optional(context: ToolContext | None = None) -> list[Unknown]:
        """Say what it got."""
        return type(context).__name__

    assert list(double.args_schema.model_fields) == ["number"]
    assert await result_of(double, number="4") == "8 ToolContext"
    assert await result_of(optional) == "ToolContext"


def test_a_type_that_the_model_must_be_told_of_is_named():
    def plain(value: Unknown):
        """Take one."""

    def nested(values: list[Unknown] | None):
        """Take some."""

    for function in (plain, nested):
        with pytest.raises(ConfigurationError, match="'Unknown' is not defined"):
            tool(function).spec  # noqa: B018


async def test_a_tool_may_use_type_aliases_and_parameters():
    type Size = Literal["small", "large"]

    @tool
    def order[T: int](size: Size, count: T) -> T:
        """Order some."""
        return f"{count + 1} {size}"

    assert await result_of(order, size="large", count="2") == "3 large"
    assert "'small' or 'large'" in await result_of(order, size="huge", count=2)


async def test_models_predicates_callbacks_and_handlers():
    heard = []

    def model(messages: Unknown) -> Unknown:
        return "done" if len(messages) > 2 else ToolCall("pay", {"amount": 5})

    def is_large(amount: Unknown) -> Unknown:
        return amount > 100

    def note(output: Unknown):
        heard.append(output.raw)

    def handle(source: Unknown, event: Unknown):
        heard.append(type(source))

    @tool(requires_approval=is_large)
    def pay(amount: int):
        """Pay."""
        heard.append(amount)

    with event_bus.scoped_handlers():
        event_bus.on(CrewKickoffCompletedEvent)(handle)
        await crew(agent(model, pay), task_callback=note).kickoff()
        await event_bus.flush()

    assert heard == [5, "done", Crew]


async def test_flow_methods_and_a_generic_base():
    type Route = Literal["left", "right"]

    class Walk(BaseModel):
        side: str = "left"

    class Base[S: BaseModel](Flow[S]):
        @start()
        def begin(self) -> Unknown:
            return self.state.side

    class Fork(Base[Walk]):
        @router("begin")
        def choose(self, side: Unknown) -> Route:
            return side

        @listen("left")
        def end(self, label: Unknown) -> Unknown:
            return "arrived"

    assert await Fork().kickoff() == "arrived"


async def test_project_methods():
    @CrewBase
    class Project:
        @before_kickoff
        def prepare(self, inputs: Unknown) -> Unknown:
            return {"topic": "bees"}

        @crew_method
        def crew(self) -> Unknown:
            worker = agent(lambda messages: messages[-1]["content"])
            return Crew(agents=[worker], tasks=[Task(description="On {topic}", expected_output="Text", agent=worker)])

    assert "On bees" in (await Project().crew().kickoff()).raw


def test_each_public_signature_can_be_inspected():
    names = [module.name for module in iter_modules(crewrt.__path__, "crewrt.") if module.ispkg]
    packages = [crewrt, *map(import_module, names)]
    exported = [getattr(package, name) for package in packages for name in getattr(package, "__all__", ())]
    members = [member for each in exported if inspect.isclass(each) for member in vars(each).values()]
    functions = [each for each in [*exported, *members] if inspect.isfunction(each)]

    assert len([inspect.signature(function) for function in functions]) > 200
