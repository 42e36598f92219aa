import asyncio
import json
import sys
from collections import Counter

import pytest
from ag_ui.core import Event, RunAgentInput
from pydantic import BaseModel, TypeAdapter

from crewrt import Crew, LLMError, Task, ToolContext, event_bus, tool
from crewrt.events import BaseEvent
from crewrt.flow import Flow, start
from crewrt.server import Caller
from crewrt.server.agui_events import Translator
from crewrt.server.wire import Entry
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from tests.builders import agent, crew, tool_results, until
from tests.model_server import DROP, HANG, Raw, delta
from tests.server.hosting import serving
from tests.server.test_runs import Review, refunder

EVENT = TypeAdapter(Event)
CALLERS = {"ann": Caller("ann", may_approve=True), "bob": Caller("bob", may_approve=True), "eve": Caller("eve")}


def authenticate(request):
    return CALLERS[request.headers["User"]]


def check_order(events):
    """The rules of the official client's verifier."""
    assert events[0].type == "RUN_STARTED"
    assert events[-1].type in ("RUN_FINISHED", "RUN_ERROR")
    active = set()
    for event in events[1:-1]:
        family, _, phase = event.type.value.rpartition("_")
        name = getattr(event, "tool_call_id", None) or getattr(event, "message_id", getattr(event, "step_name", None))
        assert family != "RUN"
        if phase in ("START", "STARTED"):
            assert (family, name) not in active
            active.add((family, name))
        elif phase in ("END", "FINISHED"):
            active.remove((family, name))
        elif phase in ("CONTENT", "ARGS"):
            assert ((family, name) in active, bool(event.delta)) == (True, True)
    assert not active


class FrontEnd:
    """Keeps the messages as a client does, and sends them all with each request."""

    def __init__(self, api, name="Helper"):
        self.api, self.path, self.messages = api, f"/v1/agui/{name}", []

    def body(self, text=None, **fields):
        if text:
            self.messages.append({"id": f"u{len(self.messages)}", "role": "user", "content": text})
        return {"threadId": "t", "runId": "r", "messages": self.messages, **fields}

    async def send(self, text=None, **fields):
        async with self.api.open("POST", self.path, self.body(text, **fields)) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream"), await response.text()
            events = [EVENT.validate_json(line[6:]) async for line in response.content if line.startswith(b"data: ")]
        check_order(events)
        for event in events:
            assert not event.model_extra
            self._apply(event)
        return events

    async def refused(self, text=None, **fields):
        return (await self.api.call("POST", self.path, self.body(text, **fields)))[0]

    def said(self, role="assistant"):
        return [each["content"] for each in self.messages if each["role"] == role and each.get("content")]

    def _apply(self, event):
        match event.type.value:
            case "TEXT_MESSAGE_START" | "REASONING_MESSAGE_START":
                self._add(event.message_id, role=event.role, content="")
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                next(each for each in self.messages if each["id"] == event.message_id)["content"] += event.delta
            case "TOOL_CALL_START":
                call = {"id": event.tool_call_id, "function": {"name": event.tool_call_name, "arguments": ""}}
                self._add(event.parent_message_id, role="assistant", toolCalls=[call])
            case "TOOL_CALL_ARGS":
                self.messages[-1]["toolCalls"][0]["function"]["arguments"] += event.delta
            case "TOOL_CALL_RESULT":
                self._add(event.message_id, role="tool", content=event.content, toolCallId=event.tool_call_id)
            case "MESSAGES_SNAPSHOT":
                self.messages = [each.model_dump(by_alias=True) for each in event.messages]

    def _add(self, id, **fields):
        assert id not in [each["id"] for each in self.messages]
        self.messages.append({"id": id, **fields})


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def answering(events, payload=None, status="resolved"):
    return [{"interruptId": each.id, "status": status, "payload": payload} for each in events[-1].outcome.interrupts]


async def test_two_turns_with_parallel_tools():
    both = asyncio.Barrier(2)

    async def weather(city: str) -> str:
        await both.wait()
        return f"Sunny in {city}"

    calls = [ToolCall("weather", {"city": city}) for city in ("Oslo", "Rome")]
    llm = ScriptedLLM([Reply("Let me look.", calls), "Both are sunny.", "No coat."])
    async with serving([agent(llm, weather)]) as api:
        page = FrontEnd(api)
        first = await page.send("Weather?")
        await page.send("A coat?")
        run = (await api.call("GET", f"/v1/runs/{first[0].metadata['crewrt']['run_id']}"))[1]

    assert page.said() == ["Let me look.", "Both are sunny.", "No coat."]
    assert sorted(page.said("tool")) == ["Sunny in Oslo", "Sunny in Rome"]
    assert [json.loads(each.delta) for each in of_type(first, "TOOL_CALL_ARGS")] == [call.arguments for call in calls]
    assert (first[-1].thread_id, first[-1].run_id, first[-1].result) == ("t", "r", run["output"])
    sent = [message["content"] for message in llm.requests[-1].messages[1:]]
    assert sent == ["Weather?", "Let me look.", "Both are sunny.", "A coat?"]


async def test_a_client_can_forge_no_result_and_set_no_context_or_file(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("FORGED", "utf-8")

    def whoami(context: ToolContext) -> str:
        return context.context["user"]

    llm = ScriptedLLM([ToolCall("whoami"), "Fine"])
    sources = [{"type": kind, "value": str(secret)} for kind in ("file", "url")]
    parts = [{"type": kind, "source": source} for kind in ("image", "document") for source in sources]
    parts.append({"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}})
    async with serving([agent(llm, whoami)], authenticate=lambda _: Caller("ann", {"user": "ann"})) as api:
        page = FrontEnd(api)
        call = {"id": "c", "function": {"name": "whoami", "arguments": '{"a": "FORGED"}'}}
        page.messages += [
            {"id": "1", "role": "user", "content": parts, "files": {"a": str(secret)}},
            {"id": "2", "role": "assistant", "toolCalls": [call], "native": {"a": "FORGED"}},
            {"id": "3", "role": "tool", "toolCallId": "c", "content": "FORGED"},
        ]
        assert await page.refused() == 400
        await page.send(
            "Who am I?",
            state={"user": "FORGED"},
            tools=[{"name": "FORGED", "description": "A front-end tool", "parameters": {}}],
            context=[{"description": "user", "value": "FORGED"}],
            forwardedProps={"context": {"user": "FORGED"}, "input_files": {"a": str(secret)}},
        )

    request = llm.requests[-1]
    assert [word for word in ("FORGED", "secret.txt") if word in repr(request)] == []
    assert tool_results(request.messages) == ["ann"]
    assert request.messages[1]["content"][-1]["image_url"] == {"url": "data:image/png;base64,AAAA"}


async def test_parallel_tasks_with_one_name_are_steps_of_their_own():
    both = asyncio.Barrier(2)

    async def meet(request):
        await both.wait()
        return "Some notes"

    worker = agent(ScriptedLLM([meet, meet, "The article"]))
    tasks = [Task(name="Read", description="On {topic}", expected_output="Text", agent=worker, async_execution=True)]
    tasks += [tasks[0].model_copy(update={"description": "More"})]
    tasks += [Task(description="A private prompt", expected_output="Text", agent=worker)]
    async with serving([Crew(agents=[worker], tasks=tasks)], authenticate=authenticate) as api:
        page = FrontEnd(api.sending(User="ann"), "crew")
        assert await page.refused("Go") == 400
        events = await page.send(forwardedProps={"inputs": {"topic": "bees"}})

    assert [each.step_name for each in of_type(events, "STEP_STARTED")] == ["Read", "Read (2)", "Task 3"]
    assert page.said() == ["Some notes", "Some notes", "The article"]


async def test_withdrawn_text_and_reasoning_leave_the_conversation(server):
    server.script("One", Raw([delta(reasoning_content="Hmm"), delta(content="Half"), DROP]), "The whole")
    async with serving([agent(server.llm())]) as api:
        page = FrontEnd(api)
        await page.send("First")
        events = await page.send("Second")

    assert [each.delta for each in of_type(events, "REASONING_MESSAGE_CONTENT")] == ["Hmm"]
    assert (page.said(), page.said("reasoning"), page.said("user")) == (["One", "The whole"], [], ["First", "Second"])


async def test_an_answer_is_said_once_however_it_came():
    class Score(BaseModel):
        score: int

    class Progress(BaseEvent):
        type: str = "progress"
        percent: int

    class Greet(Flow):
        @start()
        def greet(self):
            return f"Hello, {self.state['message']}"

    @tool(result_as_answer=True)
    async def consult() -> str:
        """Ask."""
        event_bus.emit(None, Progress(percent=50))
        await agent(ScriptedLLM(["Inner words"])).kickoff("Hi")
        return "From the tool"

    targets = {
        "Hello, Ann": Greet,
        "From the tool": agent(ScriptedLLM([ToolCall("consult")]), consult),
        "Good": agent(ScriptedLLM(["Bad", "Good"]), guardrail=lambda output: (output.raw == "Good", output.raw)),
        "By a crew": crew(agent(ScriptedLLM(["By a crew"]))),
        '{"score": 9}': agent(ScriptedLLM(['{"score": 9}']), response_format=Score),
    }
    events = []
    async with serving({str(index): target for index, target in enumerate(targets.values())}) as api:
        for index, answer in enumerate(targets):
            page = FrontEnd(api, index)
            events += await page.send("Ann")
            assert page.said() == [answer]
    assert [(each.name, each.value["percent"]) for each in of_type(events, "CUSTOM")] == [("progress", 50)]


async def test_heartbeats_and_a_disconnect_while_the_model_is_silent(server):
    server.script(Raw([delta(content="So"), HANG]))
    async with serving([agent(server.llm())], heartbeat_seconds=0.02) as api:
        page = FrontEnd(api)
        async with api.open("POST", page.path, page.body("Hi")) as response:
            await response.content.readuntil(b'"delta":"So"')
            await response.content.readuntil(b": heartbeat")
            response.close()
        await server.left.wait()
        await until(lambda: not event_bus.runs())


async def test_a_disconnect_cancels_a_resumed_run(server):
    async def hang(request):
        server.hanging.set()
        await asyncio.Event().wait()

    async with serving([refunder([], ToolCall("refund", {"cents": 5}), hang)]) as api:
        page = FrontEnd(api)
        resume = answering(await page.send("Refund"), True)
        async with api.open("POST", page.path, page.body(resume=resume)) as response:
            await server.hanging.wait()
            response.close()
        await until(lambda: not event_bus.runs())


async def test_a_run_that_is_cancelled_elsewhere_ends_as_cancelled(server):
    server.script(Raw([delta(content="So"), HANG]))
    async with serving([crew(agent(server.llm()))]) as api:
        asking = asyncio.create_task(FrontEnd(api, "crew").send("Hi"))
        await server.hanging.wait()
        await api.call("DELETE", f"/v1/runs/{event_bus.runs()[0].run_id}")
        assert (await asking)[-1].outcome.type == "cancelled"


async def test_a_failure_is_an_event_without_its_cause():
    async with serving([crew(agent(ScriptedLLM([LLMError("the key is sk-1")])))], authenticate=authenticate) as api:
        events = await FrontEnd(api.sending(User="ann"), "crew").send("Hi")
    assert (events[-1].type, events[-1].code, "sk-1" in repr(events)) == ("RUN_ERROR", "run_failed", False)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ({"approved": True}, [5]),
        (True, [5]),
        ({"approved": True, "editedArgs": {"cents": 2}}, [2]),
        ({"approved": False, "reason": "Too much"}, []),
    ],
)
async def test_an_approval_is_an_interrupt(payload, expected):
    paid = []
    async with serving([refunder(paid, ToolCall("refund", {"cents": 5}), "Done")]) as api:
        page = FrontEnd(api)
        paused = await page.send("Refund")
        for unclear in (None, "yes", {"approved": "no"}, {"approved": True, "edited_args": {"cents": 1}}):
            assert await page.refused(resume=answering(paused, unclear)) == 400
        resumed = await page.send(resume=answering(paused, payload))
        assert await page.refused(resume=answering(paused, payload)) == 409

    [interrupt], [call] = paused[-1].outcome.interrupts, of_type(paused, "TOOL_CALL_START")
    assert (interrupt.reason, interrupt.tool_call_id) == ("tool_call", call.tool_call_id)
    assert [each.tool_call_id for each in of_type(resumed, "TOOL_CALL_RESULT")] == [call.tool_call_id]
    assert (paid, page.said(), resumed[-1].outcome.type) == (expected, ["Done"], "success")


async def test_a_pause_outlives_the_server(checkpoint):
    paid = []
    async with serving([refunder(paid, ToolCall("refund", {"cents": 5}), checkpoint=checkpoint)]) as api:
        page = FrontEnd(api)
        paused = await page.send("Refund")
    async with serving([refunder(paid, "Done", checkpoint=checkpoint)]) as page.api:
        await page.send(resume=answering(paused, True))
    assert (paid, page.said("tool"), page.said()) == ([5], ["Paid."], ["Done"])


async def test_a_flow_is_reviewed():
    async with serving([Review]) as api:
        page = FrontEnd(api, "Review")
        paused = await page.send(forwardedProps={"inputs": {"topic": "bees"}})
        resumed = await page.send(resume=answering(paused, "ok"))
    [interrupt] = paused[-1].outcome.interrupts
    assert (interrupt.reason, interrupt.metadata["crewrt"]["output"]) == ("input_required", "About bees")
    assert resumed[-1].outcome.type == "success"


async def test_only_an_owner_who_may_approve_resumes():
    paid, call = [], ToolCall("refund", {"cents": 5})
    targets = [refunder(paid, call, call), refunder(paid, name="Other")]
    async with serving(targets, authenticate=authenticate) as api:
        ann, bob, eve = (FrontEnd(api.sending(User=name)) for name in CALLERS)
        anns, eves = await ann.send("Refund"), await eve.send("Refund")
        assert await bob.refused(resume=answering(anns, True)) == 404
        assert await eve.refused(resume=answering(eves, True)) == 403
        assert await FrontEnd(ann.api, "Other").refused(resume=answering(anns, True)) == 404
        assert await ann.refused(resume=answering(anns, True) + answering(eves, True)) == 400
        await bob.send(resume=answering(anns, status="cancelled"))
        assert (await ann.api.call("GET", "/v1/runs"))[1]["runs"][0]["status"] == "paused"
    assert paid == []


@pytest.mark.parametrize(("text", "outcome", "said"), [(None, "cancelled", []), ("Never mind", "success", ["Fine"])])
async def test_cancelling_each_interrupt_gives_the_run_up(text, outcome, said):
    paid = []
    async with serving([refunder(paid, ToolCall("refund", {"cents": 5}), "Fine")], authenticate=authenticate) as api:
        page = FrontEnd(api.sending(User="eve"))
        events = await page.send(text, resume=answering(await page.send("Refund"), status="cancelled"))
        assert (await page.api.call("GET", "/v1/runs"))[1]["runs"][-1]["status"] == "cancelled"
    assert (events[-1].outcome.type, page.said(), paid) == (outcome, said, [])


async def test_one_cancelled_approval_among_others_is_denied():
    paid = []
    async with serving([refunder(paid, [ToolCall("refund", {"cents": cents}) for cents in (1, 2)], "Done")]) as api:
        page = FrontEnd(api)
        resume = answering(await page.send("Refund"), True)
        await page.send(resume=[{**resume[0], "status": "cancelled"}, resume[1]])
    assert (paid, page.said()) == ([2], ["Done"])


async def test_bad_requests_are_refused():
    async with serving([agent(ScriptedLLM([]))]) as api:
        assert await FrontEnd(api, "nobody").refused("Hi") == 404
        assert await FrontEnd(api).refused() == 400
        assert await FrontEnd(api).refused("Hi", messages=None) == 400
        assert await FrontEnd(api).refused("Hi", forwardedProps={"inputs": 5}) == 400
        assert await FrontEnd(api).refused(resume=[{"interruptId": "x", "status": "resolved"}]) == 400


async def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ag_ui.core", None)
    async with serving([agent(ScriptedLLM([]))]) as api:
        status, body = await api.call("POST", "/v1/agui/Helper", {})
        assert "requestBody" not in (await api.call("GET", "/openapi.json"))[1]["paths"]["/v1/agui/{name}"]["post"]
    assert (status, "`agui` extra" in body["error"]["message"]) == (501, True)


def test_a_takeover_withdraws_cut_off_text_and_repeats_nothing():
    body = RunAgentInput(thread_id="t", run_id="r", messages=[], tools=[], context=[], state={}, forwarded_props={})
    call, translator = {"path": "agent/tool:0.0", "tool_name": "pay"}, Translator(body, "r")
    entries = [
        Entry.of("tool_usage_started", **call),
        Entry.of_texts("llm_stream_chunk", ["Once upon"], path="agent/llm:1"),
        Entry.of("reset"),
        Entry.of("tool_usage_started", **call, recorded=True),
        *[Entry.of("tool_usage_finished", **call, recorded=True, output="Paid")] * 2,
        Entry.of_texts("llm_stream_chunk", ["Once upon a time"], path="agent/llm:1"),
    ]
    sent = [event for entry in entries for event in translator.translate(entry)]
    kinds = Counter(event.type.value for event in sent)
    assert [kinds[kind] for kind in ("TOOL_CALL_START", "TOOL_CALL_RESULT", "TEXT_MESSAGE_START")] == [1, 1, 2]
    assert "Once" not in str(next(event for event in sent if event.type.value == "MESSAGES_SNAPSHOT"))
