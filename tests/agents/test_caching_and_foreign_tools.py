from datetime import date
from functools import partial
from itertools import count
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, SecretStr

from crewrt import BaseTool, InMemoryToolCache, ToolContext, tool
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, tool_results


def twice(messages):
    """Calls `count` twice with the same arguments in another order, and answers with both results."""
    results = tool_results(messages)
    arguments = {"b": 2, "a": 1} if results else {"a": 1, "b": 2}
    return "".join(results) if len(results) == 2 else ToolCall("count", arguments)


def counter(**options):
    numbers = count()
    return tool(lambda a, b: next(numbers), name="count", **options)


@pytest.mark.parametrize(
    ("on_tool", "on_agent", "on_crew", "answers"),
    [
        ({}, {}, {}, ["01", "23"]),
        ({}, {}, {"cache": True}, ["00", "11"]),
        ({}, {}, {"cache": InMemoryToolCache()}, ["00", "00"]),
        ({}, {"cache_handler": InMemoryToolCache()}, {}, ["00", "00"]),
        ({"cache_function": lambda arguments, result: result > 0}, {}, {}, ["01", "22"]),
        ({"cache": True}, {}, {"cache": False}, ["01", "23"]),
        ({}, {"cache": False}, {"cache": True}, ["01", "23"]),
        ({"requires_approval": True}, {"confirmation_handler": lambda *args: True}, {"cache": True}, ["01", "23"]),
    ],
)
async def test_results_are_cached_only_on_request_and_shared_only_on_purpose(on_tool, on_agent, on_crew, answers):
    team = crew(agent(twice, counter(**on_tool), **on_agent), **on_crew)
    assert [(await team.kickoff()).raw for _ in range(2)] == answers


async def runs_for(hint, *calls):
    """Which run of the tool served each call."""
    numbers = count()

    def look(a: hint, b: int = 1):
        if isinstance(a, list):
            a.clear()
        return next(numbers)

    llm = ScriptedLLM([*(ToolCall("look", call) for call in calls), "done"])
    return "".join(tool_results((await agent(llm, tool(look, cache=True)).kickoff("Go")).messages))


async def test_arguments_that_validate_alike_are_one_call():
    assert await runs_for(int, {"a": 1, "b": 1}, {"a": 1}, {"a": "1"}, {"a": 1, "b": 2}) == "0001"


class Hidden(BaseModel):
    value: int = Field(exclude=True, repr=False)


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (Any, [1, "1", 1.0, True]),
        (float | None, ["inf", "nan", None]),
        (list[int], [[1], []]),
        (SecretStr, ["x", "y"]),
        (Hidden, [{"value": 1}, {"value": 2}]),
        (Annotated[date | str, Field(union_mode="left_to_right")], ["2020-01-02", "datetime.date(2020, 1, 2)"]),
    ],
)
async def test_calls_that_differ_never_share_a_result(hint, values):
    assert await runs_for(hint, *[{"a": value} for value in values * 2]) == "0123"[: len(values)] * 2


@pytest.mark.parametrize("setting", [0, "false", {"on": False}])
async def test_a_tools_cache_setting_that_makes_no_sense_never_caches(setting):
    with pytest.raises(ConfigurationError, match="A cache is True, False or"):
        counter(cache=setting)
    assigned = counter()
    assigned.cache = setting
    assert (await crew(agent(twice, assigned), cache=True).kickoff()).raw == "01"


async def test_what_a_tool_made_of_one_users_context_never_serves_another():
    mine = tool(lambda a, b: ToolContext.get().context, name="count")
    team = crew(agent(twice, mine), cache=InMemoryToolCache())
    assert [(await team.kickoff(context=user)).raw for user in "xy"] == ["xx", "yy"]


def test_the_cache_is_bounded_and_drops_the_least_recently_used():
    cache = InMemoryToolCache(max_entries=2, max_characters=100)
    cache.add("t", {"n": 1}, "one")
    cache.add("t", {"n": 2}, "two")
    cache.read("t", {"n": 1})
    cache.add("t", {"n": 3}, "three")
    assert [cache.read("t", {"n": n}) for n in (1, 2, 3)] == ["one", None, "three"]
    cache.add("t", {}, "x" * 200)
    assert len(cache) == 0


class Query(BaseModel):
    query: str


class LikeCrewAI:
    name, args_schema = "Web Search", Query
    description = "Tool Name: web_search\nTool Arguments: {}\nTool Description: Searches."

    def _run(self, **arguments):
        return f"found {arguments['query']}"


class LikeLangChain:
    name, description, args_schema = "web_search", "Searches.", Query

    def __call__(self, text):
        raise AssertionError("its deprecated way in")

    def invoke(self, arguments):
        return f"found {arguments['query']}"


class LikeAsyncLangChain:
    name, description, args_schema = "web_search", "Searches.", None
    args = {"query": {"type": "string"}}

    async def ainvoke(self, arguments):
        return f"found {arguments['query']}"


@pytest.mark.parametrize("shape", [LikeCrewAI, LikeLangChain, LikeAsyncLangChain])
async def test_tools_of_other_frameworks_are_taken_by_their_shape(shape):
    llm = ScriptedLLM([[ToolCall("web_search", {"query": "bees"}), ToolCall("web_search")], "done"])
    found, invalid = tool_results((await agent(llm, shape()).kickoff("Go")).messages)
    [spec] = llm.requests[0].tools
    assert (spec.description, spec.parameters["required"]) == ("Searches.", ["query"])
    assert (found, "query: Field required" in invalid) == ("found bees", True)


async def test_tools_of_one_name_with_other_settings_share_no_results():
    class Rate(BaseTool):
        name: str = "rate"
        description: str = "The tax rate."
        country: str

        def _run(self) -> str:
            return self.country

    def rate_in(country):
        def rate() -> str:
            return country

        return rate

    cache, tools = InMemoryToolCache(), [Rate(country="fr"), Rate(country="de"), rate_in("it"), rate_in("es")]
    helpers = [agent(ScriptedLLM([ToolCall("rate"), "ok"]), each, cache_handler=cache) for each in tools]
    assert [(await each.kickoff("Go")).tool_results[0].result for each in helpers] == ["fr", "de", "it", "es"]


class Tenant:
    def __init__(self, name):
        self.name = name

    def rate(self) -> str:
        return self.name


class Keyed(BaseTool):
    name: str = "rate"
    key: SecretStr | Tenant

    def _run(self) -> str:
        return self.key.name if isinstance(self.key, Tenant) else self.key.get_secret_value()


class Private(BaseTool):
    name: str = "rate"

    def __init__(self, tenant):
        super().__init__()
        self._tenant = tenant

    def _run(self) -> str:
        return self._tenant


def rate(country: str) -> str:
    return country


@pytest.mark.parametrize(
    "tool_for",
    [
        lambda name: Tenant(name).rate,
        lambda name: partial(rate, country=name),
        lambda name: Keyed(key=name),
        lambda name: Keyed(key=Tenant(name)),
        Private,
    ],
)
async def test_a_shared_cache_keeps_apart_the_tools_of_two_tenants(tool_for):
    cache = InMemoryToolCache()
    helpers = [agent(ScriptedLLM([ToolCall("rate"), "ok"]), tool_for(name), cache_handler=cache) for name in "ab"]
    assert [(await each.kickoff("Go")).tool_results[0].result for each in helpers] == ["a", "b"]


@pytest.mark.parametrize("tool_of", [lambda tenant: tenant.rate, lambda tenant: Keyed(key=tenant)])
async def test_tools_made_anew_of_the_same_things_share_results(tool_of):
    cache, tenant, results = InMemoryToolCache(), Tenant("first"), []
    for _ in range(2):
        helper = agent(ScriptedLLM([ToolCall("rate"), "ok"]), tool_of(tenant), cache_handler=cache)
        results.append((await helper.kickoff("Go")).tool_results[0].result)
        tenant.name = "changed"
    assert results == ["first", "first"]
