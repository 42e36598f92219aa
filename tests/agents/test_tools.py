from datetime import date
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, ValidationError

from crewrt import BaseTool, Result, StructuredTool, ToolContext, tool
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, tool_results


class Address(BaseModel):
    city: str


async def result_of(given, /, **arguments):
    helper = agent(lambda m: "done" if len(m) > 2 else ToolCall(helper.tools[0].spec.name, arguments), given)
    return tool_results((await helper.kickoff("Go")).messages)[0]


@pytest.mark.parametrize(
    "docstring",
    [
        "Ship it.\n\nArgs:\n    to: Where to.",
        "Ship it.\n\n:param to: Where to.",
        "Ship it.\n\nParameters\n----------\nto : Address\n    Where to.",
    ],
)
def test_the_schema_comes_from_type_hints_and_docstring(docstring):
    def ship(to: Address, context: ToolContext, speed: Annotated[Literal["a", "b"], "How fast"] = "a"): ...

    ship.__doc__ = docstring
    spec = tool(ship).spec

    assert (spec.name, spec.description, spec.parameters["required"]) == ("ship", "Ship it.", ["to"])
    assert spec.parameters["properties"] == {
        "to": {"$ref": "#/$defs/Address", "description": "Where to."},
        "speed": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "How fast"},
    }


async def test_arguments_arrive_as_their_declared_types():
    def ship(to: Address, on: date, boxes: int = Field(default=1, gt=0)):
        return [to.city, on.year, boxes]

    assert await result_of(ship, to={"city": "Oslo"}, on="2030-01-02") == '["Oslo",2030,1]'
    assert "greater than 0" in await result_of(ship, to={"city": "Oslo"}, on="2030-01-02", boxes=0)


async def test_parameters_may_have_names_that_pydantic_reserves():
    def odd(json: int, schema: int, _id: int, model_config: int, function: int, self: int = 0):
        return json + schema + _id + model_config + function + self

    assert await result_of(odd, json=1, schema=2, _id=3, model_config=4, function=5, self=6) == "21"


async def test_methods_partials_and_callable_objects_are_tools():
    class Shop:
        async def __call__(self, item: str):
            return f"called {item}"

        def price(self, item: str, currency: str = "EUR"):
            return f"{item} {currency}"

    assert await result_of(Shop(), item="tea") == "called tea"
    assert await result_of(Shop().price, item="tea") == "tea EUR"
    assert await result_of(partial(Shop().price, currency="NOK"), item="tea") == "tea NOK"
    assert "Extra inputs" in await result_of(partial(Shop().price, currency="NOK"), item="tea", currency="USD")


async def test_the_model_cannot_supply_the_context():
    def whoami(context: ToolContext): ...

    assert "Extra inputs" in await result_of(whoami, context={"user": "admin"})


async def test_a_subclass_has_fields_state_and_a_schema_of_its_own():
    class Lookup(BaseTool):
        name: str = "Look up a City!"
        description: str = "Finds it."
        args_schema: type[BaseModel] = Address
        api_key: str
        calls: int = 0

        def _run(self, city):
            self.calls += 1
            self._last = city
            return city.upper()

    lookup = Lookup(api_key="secret")

    assert await result_of(lookup, city="oslo") == "OSLO"
    assert (lookup.spec.name, lookup.calls, lookup._last) == ("look_up_a_city", 1, "oslo")
    assert "secret" not in repr(lookup)


@pytest.mark.parametrize(
    "schema",
    [
        {"query": {"type": "string", "required": True}, "limit": {"type": "integer"}},
        {"type": "object", "properties": {"query": {"type": "string"}, "limit": {}}, "required": ["query"]},
    ],
)
async def test_a_structured_tool_takes_a_schema_as_a_dict(schema):
    search = StructuredTool(name="search", args_schema=schema, func=lambda query, limit=5: f"{query} {limit}")
    assert await result_of(search, query="bees") == "bees 5"
    assert "query: Field required" in await result_of(search)


def test_a_decorated_tool_can_be_called_directly():
    @tool("Double It", param_descriptions={"n": "The number"})
    def double(n: int):
        return 2 * n

    assert (double(2), double.run(n="3"), double.run(4), double.name) == (4, 6, 8, "Double It")
    assert double.spec.parameters["properties"]["n"]["description"] == "The number"
    with pytest.raises(ValidationError):
        double.run(n="x")


@pytest.mark.parametrize(
    ("value", "text"),
    [(None, ""), ({"é": 1}, '{"é":1}'), (Address(city="Oslo"), '{"city":"Oslo"}'), (Result(5), "5"), ("a\udc80", "a?")],
)
async def test_results_become_text(value, text):
    assert await result_of(tool(lambda: value, name="give")) == text


@pytest.mark.parametrize(
    ("name", "legal"),
    [
        ("Search the Web!", "search_the_web"),
        ("myHTTPTool", "my_http_tool"),
        ("Bob's café-tool", "bobs_cafe_tool"),
        ("3d plot", "_3d_plot"),
    ],
)
def test_names_are_made_legal(name, legal):
    assert tool(lambda: 0, name=name).spec.name == legal


def test_long_and_non_latin_names_stay_legal_and_distinct():
    names = [tool(lambda: 0, name=name).spec.name for name in ("搜索", "查询", "a" * 90, "a" * 91, "9" * 64)]
    assert len(set(names)) == 5
    assert all(name.isascii() and name.isidentifier() and len(name) <= 64 for name in names)


def test_unusable_tools_are_refused_when_the_agent_is_made():
    def takes_a_socket(where: type(pytest)): ...

    for tools, message in [
        ([tool(lambda: 1, name="a-b"), tool(lambda: 2, name="a_b")], "Rename one"),
        (["search"], "got a str"),
        ([BaseTool], "Pass an instance"),
        ([BaseTool(name="empty")], "nothing to run"),
        ([takes_a_socket], "plain types"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            agent(ScriptedLLM([]), *tools)


async def test_a_kickoff_that_a_tool_returns_without_await_is_still_run():
    async def ask_expert():
        return agent(lambda messages: "Bees dance.").kickoff("Why?")

    output = await agent(ScriptedLLM([ToolCall("ask_expert"), "ok"]), ask_expert).kickoff("Go")
    assert output.tool_results[0].result == "Bees dance."


async def test_calling_any_tool_calls_its_function():
    class Double(BaseTool):
        name: str = "double"

        def _run(self, number: int) -> int:
            return number * 2

    class Number(BaseModel):
        number: int = Field(alias="n")

    class Later(BaseTool):
        name: str = "later"
        args_schema: type[BaseModel] = Number

        async def _run(self, number: int) -> int:
            return number * 2

    assert Double()(2) == await Later()(n="2") == tool(lambda number: number * 2)(2) == 4
