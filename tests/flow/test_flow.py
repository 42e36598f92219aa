import asyncio
from enum import Enum

import pytest
from pydantic import BaseModel

from crewrt import File
from crewrt.errors import ConfigurationError, RunConflictError
from crewrt.flow import Flow, and_, get_flow_structure, listen, or_, router, start
from crewrt.testing import ScriptedLLM
from tests.builders import agent, chunks_of, crew
from tests.model_server import HANG, Raw


class Topic(BaseModel):
    topic: str = "none"
    note: str = None
    laps: int = 0


class Research(Flow[Topic]):
    @start()
    def begin(this, inputs):
        return inputs["topic"]

    @router("begin")
    async def route(self):
        return "research" if self.state.topic else "skip"

    @listen(and_("research", begin))
    def finish(self, label):
        return f"{label} {self.state.topic}"


async def test_a_flow_routes_joins_and_tells_what_it_did(heard):
    flow = Research()
    assert await flow.kickoff(inputs={"topic": "bees", "stray": 1}) == "research bees"
    assert (flow.method_outputs, flow.completed_methods) == (
        ["bees", "research", "research bees"],
        ["begin", "route", "finish"],
    )
    assert flow.execution_trace[1] == {
        "method_name": "route",
        "key": "route:0",
        "output": "research",
        "route": "research",
    }
    assert [event.type for event in heard] == [
        "flow_started",
        *["method_execution_started", "method_execution_finished"] * 3,
        "flow_finished",
    ]
    assert (flow.state.id, heard[-1].state.topic) == (heard[0].run_id, "bees")
    assert await Research().kickoff({"topic": ""}) == "skip"
    with pytest.raises(ValueError, match="laps: Input should be a valid integer"):
        await Research().kickoff({"laps": "many"})


async def test_a_batch_gives_each_run_its_own_state():
    assert await Research().kickoff_for_each([{"topic": t} for t in "ab"]) == ["research a", "research b"]


def test_the_structure_has_nodes_and_labelled_edges():
    structure = get_flow_structure(Research)
    assert structure["nodes"]["route"]["labels"] == ["research", "skip"]
    assert structure["nodes"]["finish"]["condition"] == {"and": ["research", "begin"]}
    assert [(e["source"], e["target"], e["label"]) for e in structure["edges"]] == [
        ("begin", "route", None),
        ("begin", "finish", None),
        ("route", "finish", "research"),
    ]


class Way(Enum):
    AGAIN = "again"
    DONE = "done"


class Loop(Flow):
    initial_state = {"laps": 0, "until": 3}

    @start()
    async def go(self): ...

    @listen(or_(go, Way.AGAIN))
    async def work(self):
        self.state["laps"] += 1

    @router(work)
    async def check(self) -> Way:
        return Way.AGAIN if self.state["laps"] < self.state["until"] else Way.DONE

    @listen("done")
    async def done(self):
        return self.state["laps"]


async def test_a_cycle_fires_anew_and_is_bounded(heard):
    flow = Loop()
    assert (await flow.kickoff(), flow.method_execution_counts["work"], Loop.initial_state["laps"]) == (3, 3, 0)
    assert await flow.kickoff() == 4
    with pytest.raises(RecursionError, match="max_method_calls=100"):
        await Loop().kickoff({"until": 101})
    assert heard[-1].type == "flow_failed"
    assert await Loop(max_method_calls=500, until=500).kickoff() == 500


def graph(delays=None, **conditions):
    """Methods by their conditions. A tuple is a router's condition and the labels that it returns in turn."""

    def method(name, labels):
        async def body(self):
            count = self.method_execution_counts.get(name, 0)
            await asyncio.sleep((delays or {}).get(name, 0))
            return labels[count] if labels else name

        return body

    members = {}
    for name, given in conditions.items():
        condition, *labels = given if isinstance(given, tuple) else (given,)
        members[name] = (router(condition) if labels else listen(condition) if condition else start())(
            method(name, labels)
        )
    return type("Graph", (Flow,), members)()


async def counts(flow):
    await flow.kickoff()
    return flow.method_execution_counts


@pytest.mark.parametrize("slow", [0.001, 0.05])
async def test_or_fires_once_a_lap_and_the_slower_branch_finishes_however_late(slow):
    flow = graph(
        {"b": slow}, go=None, s=or_("go", "again"), a="s", b="s", j=or_("a", "b"), r=("j", *["again"] * 19, "end")
    )
    assert await counts(flow) == {"go": 1, **dict.fromkeys("sabjr", 20)}


async def test_or_beside_a_cycle_hears_each_lap_whichever_branch_it_took():
    flow = graph(
        go=None, r=(or_("go", "again"), "x", "y", "y"), log=or_("x", "y"), more=(or_("x", "y"), "again", "again", "end")
    )
    assert (await counts(flow))["log"] == 3


async def test_a_retry_loop_in_one_branch_is_no_new_lap_for_the_join():
    flow = graph(s=None, a="s", b=(or_("s", "retry"), "retry", "retry", "ok"), j=or_("a", "ok"))
    assert (await counts(flow))["j"] == 1


async def test_nested_joins_fire_neither_early_nor_on_leftovers():
    either = or_(and_("a", "b"), and_("c", "d"))

    def laps(*picks):
        pickers = {name.upper(): ("s", *(name if name in pick else "-" for pick in picks)) for name in "abcd"}
        again = ["again"] * (len(picks) - 1)
        return graph({"r": 0.01}, go=None, s=or_("go", "again"), **pickers, j=either, r=("s", *again, "end"))

    assert "j" not in await counts(laps("ac"))
    assert (await counts(laps("acbd", "c", "ab")))["j"] == 2
    assert (await counts(laps("acb", "d")))["j"] == 1


async def test_and_pairs_the_laps_of_a_fast_and_a_slow_branch():
    flow = graph(
        {"b": 0.02}, go=None, s=or_("go", "again"), a="s", b="s", j=and_("a", "b"), r=("a", "again", "again", "end")
    )
    assert (await counts(flow))["j"] == 3


async def test_a_conditional_start_runs_at_kickoff_only_if_no_other_does():
    class Retry(Flow):
        @start("retry")
        def attempt(self): ...

        @router(attempt)
        def judge(self):
            return "retry" if len(self.method_outputs) < 3 else None

    class Two(Flow):
        @start()
        def first(self): ...

        @start("first")
        def second(self): ...

    assert (await counts(Retry()), await counts(Two())) == ({"attempt": 2, "judge": 2}, {"first": 1, "second": 1})


def test_a_listener_that_can_never_fire_is_reported_when_the_class_is_defined():
    with pytest.raises(ConfigurationError, match=r"can never fire.*Did you mean 'begin'"):
        graph(begin=None, then="begn")
    with pytest.raises(ConfigurationError, match="mind the parentheses"):
        start(lambda self: None)
    with pytest.warns(UserWarning, match="never run"):
        graph(begin=None, a=and_("begin", "b"), b="a")
    with pytest.warns(UserWarning, match="no router returns 'reserch'. Did you mean 'research'"):

        class Typo(Research):
            @listen("reserch")
            def more(self): ...


async def test_an_error_cancels_the_other_methods_and_surfaces_alone(heard, no_tasks_left):
    class Breaks(Flow):
        @start()
        async def slow(self):
            await asyncio.sleep(120)

        @start()
        def broken(self):
            self.state["half"] = True
            raise KeyError("gone")

    flow = Breaks()
    with pytest.raises(KeyError):
        await flow.kickoff()
    assert "half" not in flow.state
    assert [event.type for event in heard[-3:]] == ["method_execution_failed", "step_cancelled", "flow_failed"]
    no_tasks_left()


async def test_an_instance_runs_once_at_a_time():
    flow = graph({"a": 0.01}, a=None)
    first, second = await asyncio.gather(flow.kickoff(), flow.kickoff(), return_exceptions=True)
    assert (first, type(second)) == ("a", RunConflictError)


async def test_crews_agents_and_flows_inside_methods_join_the_run(server):
    worker = agent(server.script("word").llm())

    class Inner(Flow):
        @start()
        def ask_in_a_thread(self):
            return crew(worker).kickoff_sync().raw

    class Outer(Flow):
        stream = True

        @start()
        async def fan_out(self):
            await asyncio.gather(crew(worker).kickoff(), worker.kickoff("Hi"), Inner().kickoff())

        @listen(fan_out)
        def with_files(self):
            return self.kickoff_crew(crew(worker)).raw

    run = await Outer().kickoff(input_files={"notes": File(content="NOTES")})
    chunks, result = await chunks_of(run)

    assert (result, [chunk.content for chunk in chunks], run.token_usage.total_tokens) == ("word", ["word"] * 4, 60)
    assert {chunk.run_id for chunk in chunks} == {run.run_id}
    assert ["NOTES" in str(request) for request in server.requests] == [False, False, False, True]


async def test_cancelling_a_flow_closes_an_inner_request(server, no_tasks_left):
    class Waits(Flow):
        @start()
        async def work(self):
            await crew(agent(server.script(Raw([HANG])).llm())).kickoff()

    async with Waits().stream():
        await server.hanging.wait()
    await server.left.wait()
    no_tasks_left()


async def test_a_label_that_sends_a_cycle_round_is_a_new_lap_for_all_who_hear_it():
    either = or_("go", "again")
    flow = graph(
        go=None, beside=either, write=either, both=and_("write", "beside"), r=("write", "again", "again", "end")
    )
    assert await counts(flow) == {"go": 1, **dict.fromkeys(["beside", "write", "both", "r"], 3)}


async def test_and_joins_labels_that_come_in_different_laps():
    flow = graph(go=None, r=(or_("go", "x"), "x", "y"), j=and_("x", "y"))
    assert (await counts(flow))["j"] == 1


async def test_a_method_given_as_a_trigger_is_not_fired_by_a_label_of_its_name():
    class Named(Flow):
        @start()
        @router()
        def decide(self):
            return "publish"

        @listen("publish")
        def publish(self): ...

        @listen(publish)
        def notify(self): ...

    flow = Named()
    await flow.kickoff()
    assert [entry["method_name"] for entry in flow.execution_trace] == ["decide", "publish", "notify"]


async def test_a_sync_method_may_run_a_loop_of_its_own():
    class Nested(Flow):
        @start()
        def work(self):
            return asyncio.run(crew(agent(ScriptedLLM(["word " * 1000]))).kickoff()).raw

    flow = Nested()
    chunks, _ = await chunks_of(flow.stream())
    assert (len(chunks), flow.token_usage.successful_requests, flow.cost) == (1000, 1, None)


@pytest.mark.parametrize(("llm", "expected"), [(None, ["said so"]), (lambda messages: "so", ["so"])])
async def test_a_flow_that_calls_no_model_streams_its_result(llm, expected):
    class Saying(Flow):
        @start()
        async def say(self):
            return f"said {(await agent(llm).kickoff('Go')).raw if llm else 'so'}"

    run = await Saying(stream=True).kickoff()
    assert [chunk.content async for chunk in run] == expected
    assert ([chunk async for chunk in run], await run.result()) == ([], "said so")
