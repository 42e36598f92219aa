import asyncio
import gc
import json
import time
import weakref

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from crewrt import Crew, HumanFeedbackPending, LLMError, RuntimeState, Session, Task, tool
from crewrt.flow import Flow, listen, start
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tracing import instrument
from tests.builders import agent, crew, python
from tests.model_server import HANG, Chat, Raw, delta, failure


class Traces(SpanProcessor):
    def __init__(self):
        self.started, self.exporter, self.provider = 0, InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("app").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def lines(self):
        """Each span's name, after those of its ancestors."""
        by_id = {span.context.span_id: span for span in self.spans}

        def line(span):
            return f"{line(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return [line(span) for span in self.spans]

    def outcomes(self):
        return [(span.name, span.attributes["crewrt.outcome"]) for span in self.spans]


@pytest.fixture
def traces(caplog):
    traces = Traces()
    with instrument(traces.provider):
        yield traces
    assert traces.started == len(traces.spans)
    assert [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")] == []
    assert "tracing_failed" not in "".join(record.getMessage() for record in caplog.get_records("call"))


def lookup(word: str) -> str:
    if word.endswith("!"):
        raise KeyError(word)
    return f"Found {word}"


@tool(requires_approval=True)
def refund() -> str:
    """Refund."""
    return "Paid"


async def test_a_crew_in_the_conventions(traces, server):
    server.script(Chat(calls=[("lookup", {"word": "bee"})], finish="tool_calls"), "Done")
    with traces.span("request"):
        output = await crew(agent(server.llm(temperature=0.5), lookup), name="News").kickoff(session=Session("s1"))

    helper = "request > invoke_workflow News > task 0 > invoke_agent Helper"
    steps = ["chat test", "execute_tool lookup", "chat test"]
    assert traces.lines()[3:] == [helper, *[f"{helper} > {name}" for name in steps]]
    chat, [used] = traces.named("chat test")[0], traces.named("execute_tool lookup")
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.agent.name": "Helper",
        "gen_ai.conversation.id": "s1",
        "server.address": "127.0.0.1",
        "server.port": int(server.url.split(":")[2].removesuffix("/v1")),
        "crewrt.run_id": output.run_id,
        "crewrt.path": "crew/task:0/agent/llm:0",
        "crewrt.outcome": "completed",
    }
    assert (used.attributes["gen_ai.tool.name"], used.attributes["gen_ai.tool.call.id"]) == ("lookup", "call0")
    assert {span.name for span in traces.spans if span.kind is SpanKind.CLIENT} == {"chat test"}
    assert {span.status.status_code for span in traces.spans} == {StatusCode.UNSET}


async def test_a_span_holds_its_steps_work_and_no_more(traces):
    times = []

    def note() -> str:
        times.append(time.time_ns())
        return "Noted"

    await agent(ScriptedLLM([lambda _: note() and ToolCall("note"), lambda _: note()]), note).kickoff("Hi")

    first, used, second = traces.spans[1:]
    moments = [
        each
        for span, at in zip((first, used, second), times, strict=True)
        for each in (span.start_time, at, span.end_time)
    ]
    assert moments == sorted(moments)


@pytest.mark.parametrize("run_id", [None, "a-run-of-its-own"])
async def test_the_apps_spans_and_inner_runs_nest_under_a_tool(traces, run_id):
    def consult() -> str:
        with traces.span("query"):
            return agent(ScriptedLLM(["Inner"]), role="Expert").kickoff_sync("Hi", run_id=run_id).raw

    await agent(ScriptedLLM([ToolCall("consult"), "Done"]), consult).kickoff("Hi")

    assert "invoke_agent Helper > execute_tool consult > query > invoke_agent Expert > chat scripted" in traces.lines()
    assert not get_current_span().is_recording()


async def test_concurrent_runs_with_one_id_and_parallel_tools_keep_their_parents(traces):
    everyone = asyncio.Barrier(20)

    async def meet(name: str) -> str:
        await everyone.wait()
        with traces.span(name):
            return "Met"

    async def request(name):
        llm = ScriptedLLM([[ToolCall("meet", {"name": name}) for _ in range(2)], "Done"])
        with traces.span(name):
            await agent(llm, meet).kickoff("Hi", run_id="same")

    await asyncio.gather(*[request(f"r{n}") for n in range(10)])

    lines = traces.lines()
    assert [lines.count(f"r{n} > invoke_agent Helper > execute_tool meet > r{n}") for n in range(10)] == [2] * 10


async def test_a_flow(traces):
    class Story(Flow):
        @start()
        def plan(self):
            return "Plan"

        @listen(plan)
        async def write(self):
            await crew(agent(ScriptedLLM(["Text"]))).kickoff()

        @listen(plan)
        async def draw(self):
            await ScriptedLLM(["Picture"]).acall("Draw")

    await Story().kickoff()

    assert sorted(line.removeprefix("invoke_workflow Story") for line in traces.lines()) == [
        "",
        " > method draw",
        " > method draw > chat scripted",
        " > method plan",
        " > method write",
        " > method write > invoke_workflow crew",
        " > method write > invoke_workflow crew > task 0",
        " > method write > invoke_workflow crew > task 0 > invoke_agent Helper",
        " > method write > invoke_workflow crew > task 0 > invoke_agent Helper > chat scripted",
    ]


async def test_a_cancelled_run_has_ended_its_spans(traces, server):
    server.script(Raw([delta(content="So"), HANG]))
    async with agent(server.llm()).stream("Hi") as run:
        await anext(aiter(run))
    assert traces.outcomes() == [("invoke_agent Helper", "cancelled"), ("chat test", "cancelled")]
    assert {span.status.status_code for span in traces.spans} == {StatusCode.UNSET}


async def test_a_pause_ends_its_spans_and_a_resume_traces_only_new_work(traces, checkpoint):
    helper = agent(ScriptedLLM([ToolCall("refund"), "Done"]), refund, checkpoint=checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.kickoff("Hi")
    await helper.resume(paused.value.run_id, {paused.value.requests[0].id: True})

    assert traces.outcomes() == [
        ("invoke_agent Helper", "paused"),
        ("chat scripted", "completed"),
        ("execute_tool refund", "paused"),
        ("question approval", "paused"),
        ("invoke_agent Helper", "completed"),
        ("execute_tool refund", "completed"),
        ("chat scripted", "completed"),
    ]


async def test_new_work_under_finished_steps_keeps_its_parents(traces, checkpoint):
    both = asyncio.Barrier(2)

    async def meet(request):
        await both.wait()
        return "Done"

    def team(word):
        worker = agent(ScriptedLLM([meet, meet, "End"]))
        tasks = [
            Task(description=f"{word} {n}", expected_output="Text", agent=worker, async_execution=n < 2)
            for n in range(3)
        ]
        return Crew(agents=[worker], tasks=tasks, checkpoint=checkpoint)

    await team("Old").kickoff(run_id="r1")
    first = sorted(traces.lines())
    fork = (await RuntimeState.load(checkpoint, "r1")).fork()
    await fork.restore(checkpoint)
    await team("New").resume(fork.run_id)

    assert sorted(traces.lines()) == sorted(first * 2)


async def test_a_fallback_is_named(traces, server):
    server.script(failure(503), "Done")
    await server.llm(max_retries=0, fallbacks=[server.llm("mistral/small")]).acall("Hi")
    assert [(span.name, span.attributes["gen_ai.provider.name"]) for span in traces.spans] == [
        ("chat small", "mistral_ai")
    ]


async def fail_with_secrets():
    calls = [ToolCall("lookup", {"word": word}) for word in ("SECRET-argument", "SECRET!", ["SECRET"])]
    llm = ScriptedLLM([calls, "SECRET-answer", LLMError("SECRET-error")])
    worker = agent(llm, lookup, role="{topic} expert", backstory="SECRET-prompt")
    task = Task(description="SECRET-task on {topic}", expected_output="Text", agent=worker, guardrail="SECRET-rule")
    with pytest.raises(LLMError):
        await Crew(agents=[worker], tasks=[task]).kickoff({"topic": "SECRET-input"})


async def test_failures_have_a_type_and_no_span_has_content(traces):
    await fail_with_secrets()

    assert [span.name for span in traces.spans if "SECRET" in span.to_json()] == []
    failed = [span for span in traces.spans if span.status.status_code is StatusCode.ERROR]
    assert {span.attributes["error.type"] for span in failed} == {"LLMError", "KeyError", "tool_error"}
    assert failed[0].name == "invoke_workflow crew"


async def test_content_when_it_is_asked_for(traces):
    with instrument(traces.provider, capture_content=True):
        await fail_with_secrets()

    chat, used = traces.named("chat scripted")[1].attributes, traces.named("execute_tool lookup")[0].attributes
    kinds = [[part["type"] for part in message["parts"]] for message in json.loads(chat["gen_ai.input.messages"])]
    assert kinds == [["text"], ["text"], ["tool_call"] * 3, *[["tool_call_response"]] * 3]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "SECRET-answer"}]
    assert json.loads(used["gen_ai.tool.call.arguments"]) == {"word": "SECRET-argument"}
    assert used["gen_ai.tool.call.result"] == "Found SECRET-argument"
    assert traces.spans[0].status.description == "LLMError: SECRET-error"
    assert traces.spans[1].attributes["crewrt.task.description"] == "SECRET-task on {topic}"


async def test_a_second_call_doubles_nothing_and_turning_it_off_ends_what_is_open(traces):
    tracing = instrument(traces.provider)

    async def stop() -> str:
        tracing.uninstrument()
        return "Stopped"

    await agent(ScriptedLLM([ToolCall("stop"), "Done"]), stop).kickoff("Hi")
    await agent(ScriptedLLM(["Unseen"])).kickoff("Hi")

    assert [span.name for span in traces.spans] == ["invoke_agent Helper", "chat scripted", "execute_tool stop"]


async def test_nothing_of_a_run_is_held(traces):
    class Context: ...

    context = Context()
    await agent(ScriptedLLM([ToolCall("lookup", {"word": "a"}), "Done"]), lookup).kickoff("Hi", context=context)
    held = weakref.ref(context)
    del context
    await asyncio.sleep(0)
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("method", ["on_start", "on_end"])
async def test_a_broken_processor_breaks_no_run(method):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(type("Broken", (SpanProcessor,), {method: lambda *_, **__: 1 / 0})())
    with instrument(provider):
        assert (await agent(ScriptedLLM(["Fine"])).kickoff("Hi")).raw == "Fine"


async def test_it_follows_the_global_provider_and_needs_only_the_api():
    code = """
import sys
from crewrt.testing import ScriptedLLM
from crewrt.tracing import instrument
instrument()
ScriptedLLM(["Fine"]).call("Hi")
assert "opentelemetry.sdk" not in sys.modules
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=lambda span: span.name)))
ScriptedLLM(["Fine"]).call("Hi")
"""
    assert await python("-c", code) == (0, "chat scripted", "")


async def test_without_the_package_the_error_names_the_extra():
    _, _, error = await python("-c", "import sys; sys.modules['opentelemetry'] = None; import crewrt.tracing")
    assert "`otel` extra" in error
