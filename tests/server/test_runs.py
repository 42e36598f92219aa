import asyncio
import io
import json
import signal
import socket

import pytest
from aiohttp import web
from openapi_spec_validator import validate

from crewrt import LLMError, event_bus, tool
from crewrt.events import BaseEvent
from crewrt.flow import Flow, human_feedback, listen, start
from crewrt.server import create_app
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from tests.builders import agent, crew, python, until
from tests.model_server import DONE, HANG, Chat, Raw, delta
from tests.server.hosting import frames, hosted, serving, serving_process, text_in

REFUND = ToolCall("refund", {"cents": 5})


def refunder(paid, *script, **options):
    @tool(requires_approval=True)
    def refund(cents: int) -> str:
        """Refund."""
        paid.append(cents)
        return "Paid."

    return agent(ScriptedLLM(script or [REFUND, "It is done."]), refund, **options)


class Review(Flow):
    @start()
    @human_feedback(message="Fine?", emit=["ok", "no"])
    def draft(self):
        return f"About {self.state['topic']}"

    @listen("ok")
    async def publish(self):
        return {"by": await agent(lambda messages: "Published", goal="A secret prompt").kickoff("Go")}


async def test_a_run_streams_from_its_start_to_any_number_of_clients():
    writer = agent(ScriptedLLM(["Bees\n\ndata: make\u2028honey"]), goal="A secret prompt")
    async with serving({"article": crew(writer, "Write on {topic}")}) as api:
        run_id = await api.start("article", inputs={"topic": "bees"})
        first, second = await asyncio.gather(api.events(run_id), api.events(run_id))
        run = await api.finish(run_id)

        assert first == second
        assert [int(frame.id) for frame in first] == list(range(1, len(first) + 1))
        assert (first[0].type, first[-1].type) == ("crew_kickoff_started", "run_completed")
        assert (
            text_in(first) == run["output"]["raw"] == first[-1].data["output"]["raw"] == "Bees\n\ndata: make\u2028honey"
        )
        assert (run["status"], run["usage"]["successful_requests"]) == ("completed", 1)
        assert "secret" not in str(first) + str(run)
        assert "A secret prompt" in str(await api.call("GET", f"/v1/runs/{run_id}/calls?prompts=true"))
        assert [each["run_id"] for each in (await api.call("GET", "/v1/runs"))[1]["runs"]] == [run_id]


async def test_last_event_id_continues_at_each_point_and_a_drop_ends_nothing(server):
    go_on = asyncio.Event()

    async def wait() -> str:
        await go_on.wait()
        return "ok"

    burst = Raw(["".join(delta(content=f"{n} ") for n in range(20)) + DONE])
    server.script(Chat("Let me see", [("wait", {})]), burst)
    async with serving([agent(server.llm(), wait)], heartbeat_seconds=0.02) as api:
        run_id = await api.start("helper", message="Hi")
        *before, beat = await api.events(run_id, until=lambda frame: frame.type == ":")
        go_on.set()
        after, whole = await api.events(run_id, after=before[-1].id), await api.events(run_id)

        assert beat.id is None
        assert [frame for frame in before + after if frame.id] == whole
        for index, frame in enumerate(whole, 1):
            assert await api.events(run_id, after=frame.id) == whole[index:]
        reset, *again = await api.events(run_id, after="nonsense")
        assert (reset.type, again) == ("reset", whole)


async def test_delete_stops_the_request_in_flight(server):
    server.script(Raw([delta(content="So"), HANG]))
    async with serving([agent(server.llm())]) as api:
        run_id = await api.start("Helper", message="Hi")
        await server.hanging.wait()
        assert (await api.call("DELETE", f"/v1/runs/{run_id}"))[1]["status"] == "cancelled"
        await server.left.wait()
        assert (await api.events(run_id))[-1].type == "run_cancelled"


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("answer", "expected"), [(True, [5]), ({"approve": True, "arguments": {"cents": 2}}, [2]), ({"deny": "No"}, [])]
)
async def test_a_pause_ends_the_stream_and_an_answer_continues_it(checkpoint, stored, answer, expected):
    paid = []
    async with serving([refunder(paid, checkpoint=stored and checkpoint)]) as api:
        run_id = await api.start("Helper", message="Refund me")
        paused = (await api.events(run_id))[-1]
        [request] = paused.data["requests"]
        assert (paused.type, request["arguments"]) == ("run_paused", {"cents": 5})
        for wrong in ({"nope": True}, {request["id"]: "yes"}, {request["id"]: {"approve": "no"}}):
            assert (await api.answer(run_id, wrong))[0] == 400

        both = await asyncio.gather(*(api.answer(run_id, {request["id"]: answer}) for _ in range(2)))

        assert sorted(status for status, _ in both) == [200, 409]
        assert text_in(await api.events(run_id, after=paused.id)) == "It is done."
        assert paid == expected


async def test_a_cancelled_pause_takes_no_answer(checkpoint):
    paid = []
    async with serving([refunder(paid, checkpoint=checkpoint)]) as api:
        run = await api.finish(await api.start("Helper", message="Refund me"))
        assert (await api.call("DELETE", f"/v1/runs/{run['run_id']}"))[1]["status"] == "cancelled"
        assert (await api.answer(run["run_id"], {run["requests"][0]["id"]: True}))[0] == 409
    assert ([each.status for each in await checkpoint.list_runs()], paid) == (["cancelled"], [])


@pytest.mark.parametrize("target", [Review, Review()])
async def test_each_run_of_a_flow_has_its_own_state(target):
    async with serving([target]) as api:
        runs = [await api.finish(await api.start("Review", inputs={"topic": topic})) for topic in ("bees", "ants")]
        assert [run["requests"][0]["output"] for run in runs] == ["About bees", "About ants"]
        await api.answer(runs[0]["run_id"], {runs[0]["requests"][0]["id"]: "ok"})
        done = await api.finish(runs[0]["run_id"])
        assert done["output"] == {"by": {"raw": "Published", "json": None, "agent": "Helper"}}


async def test_another_server_knows_a_stored_run_and_shows_no_rejected_draft(checkpoint):
    def no_drafts(output):
        return "draft" not in output.raw, output.raw

    paid, script = [], [Reply("a draft", [REFUND]), "a draft", "It is done."]
    target = refunder(paid, *script, checkpoint=checkpoint, guardrail=no_drafts)
    async with serving([target]) as api:
        run_id = await api.start("Helper", message="Refund me")
        seen = await api.events(run_id)
    async with serving([target]) as api:
        again = await api.events(run_id, after=seen[-1].id)
        assert (again[0].type, again[-1].data["requests"]) == ("reset", seen[-1].data["requests"])
        await api.answer(run_id, {again[-1].data["requests"][0]["id"]: True})
        live = await api.events(run_id, after=again[-1].id)
    async with serving([target]) as api:
        recorded = await api.events(run_id)
        assert (await api.finish(run_id))["output"]["raw"] == text_in(recorded) == text_in(live) == "It is done."
        assert [frame.data["output"] for frame in recorded if frame.type == "tool_usage_finished"] == ["Paid."]
        assert "a draft" not in str(
            [[frame.data.get(key) for key in frame.data.keys() - {"error"}] for frame in seen + live + recorded]
        )
    assert paid == [5]


async def test_a_failed_stored_run_can_be_continued(checkpoint):
    async with serving([agent(ScriptedLLM([LLMError("down"), "Back"]), checkpoint=checkpoint)]) as api:
        run = await api.finish(await api.start("Helper", message="Hi", run_id="r1"))
        assert (run["status"], run["error"]) == ("failed", "LLMError: down")
        assert (await api.call("POST", "/v1/runs", {"name": "Helper", "message": "Hi", "run_id": "r1"}))[0] == 409
        await api.answer("r1", {})
        assert (await api.finish("r1"))["output"]["raw"] == "Back"


async def test_an_apps_own_event_reaches_clients_and_an_iterator_is_not_used_up():
    class Progress(BaseEvent):
        type: str = "progress"
        percent: int

    class Counting(Flow):
        @start()
        async def numbers(self):
            event_bus.emit(self, Progress(percent=50))
            return [iter([1, 2])]

        @listen(numbers)
        async def total(self, numbers):
            return sum(numbers[0])

    async with serving([Counting]) as api:
        received = await api.events(await api.start("Counting"))
    assert [frame.data["percent"] for frame in received if frame.type == "progress"] == [50]
    assert received[-1].data["output"] == 3


async def test_a_thousand_clients_each_get_their_own_chunks():
    everyone = asyncio.Barrier(1000)

    async def model(request):
        await everyone.wait()
        return " ".join(f"{request.messages[-1]['content']}.{n}" for n in range(20))

    async def client(number):
        received = await api.events(await api.start("Helper", message=str(number)))
        assert text_in(received) == " ".join(f"{number}.{n}" for n in range(20))

    async with serving([agent(ScriptedLLM([model] * 1000))]) as api:
        await asyncio.gather(*map(client, range(1000)))


async def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped():
    long = ("x" * 999 + " ") * 20_000
    app = create_app([agent(ScriptedLLM([long]))], heartbeat_seconds=0.25)
    transports = []

    async def note(request, response):
        transports.append(request.transport)

    app.on_response_prepare.append(note)
    async with hosted(app) as api:
        run_id = await api.start("Helper", message="Hi")
        with socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2]))) as stuck:
            stuck.sendall(f"GET /v1/runs/{run_id}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            await until(lambda: len(transports) == 2 and transports[1].get_write_buffer_size())
            assert transports[1].get_write_buffer_size() < 2**21
            async with api.open("GET", f"/v1/runs/{run_id}/events") as response:
                assert (await response.read()).count(b"event: llm_stream_chunk") == 20_000
            await until(transports[1].is_closing)


async def test_it_can_be_mounted_in_an_app_and_describes_itself():
    async def own(request):
        return web.json_response("mine")

    app = web.Application()
    app.router.add_get("/own", own)
    app.add_subapp("/ai", create_app([agent(ScriptedLLM(["Hi"]))]))
    async with hosted(app, "/ai") as api:
        over_the_outer_apps_limit = io.BytesIO(json.dumps({"name": "Helper", "message": "x" * 2**21}).encode())
        _, started = await api.call("POST", "/v1/runs", data=over_the_outer_apps_limit)
        assert (await api.finish(started["run_id"]))["output"]["raw"] == "Hi"
        assert await api.call("GET", "/../own") == (200, "mine")
        assert await api.call("GET", "/health") == (200, {"status": "ok"})
        document = (await api.call("GET", "/openapi.json"))[1]
    validate(document)
    for path, field in [("/v1/runs", "name"), ("/v1/chat/completions", "model"), ("/v1/agui/{name}", "threadId")]:
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert field in document["components"]["schemas"][body["$ref"].rpartition("/")[2]]["required"]
    assert (document["servers"], "/v1/runs/{run_id}/answers" in document["paths"]) == ([{"url": "/ai"}], True)


APP = """
import os
from crewrt import LLM, Agent, Crew, Task, ToolContext
from crewrt.server import Caller

def whoami(context: ToolContext) -> str:
    return context.context

_writer = Agent(role="Writer", llm=LLM("openai/test", base_url=os.environ["URL"], api_key="k"), tools=[whoami])
desk = Crew(tasks=[Task(description=text, expected_output="Text", agent=_writer) for text in ("One", "Two")])

def authenticate(request):
    return Caller("ana", context="Ana")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("more", ["", "context_for = str.title"])
async def test_a_stored_run_continues_after_a_restart(server, tmp_path, number, more):
    (tmp_path / "app.py").write_text(APP + more, "utf-8")
    server.script("First result", Raw([delta(content="Half"), HANG]), Chat(calls=[("whoami", {})]), "Second result")
    command = ("app.py", "--store", "runs.db", "--drain-seconds", "0.2")
    async with serving_process(*command, URL=server.url) as (process, api):
        assert [model["id"] for model in (await api.call("GET", "/v1/models"))[1]["data"]] == ["desk"]
        run_id = await api.start("desk")
        last = (await api.events(run_id, until=lambda frame: frame.data.get("chunk") == "Half"))[-1]
        async with api.open("GET", f"/v1/runs/{run_id}/events") as response:
            process.send_signal(number)
            if number == signal.SIGTERM:
                assert [frame async for frame in frames(response)][-1].type == "run_interrupted"
                assert await process.wait() == 0
    async with serving_process(*command, URL=server.url) as (process, api):
        if more:
            await until(lambda: len(server.requests) == 4)
        received = await api.events(run_id, after=last.id)

    assert (received[0].type, received[-1].type) == ("reset", "run_completed")
    assert text_in(received) == "First resultSecond result"
    assert (len(server.requests), server.requests[-1]["messages"][-1]["content"]) == (4, "Ana")


async def test_sigterm_lets_a_run_finish(server, tmp_path):
    (tmp_path / "app.py").write_text(APP, "utf-8")
    told = asyncio.Event()

    async def slowly(request):
        await told.wait()
        await asyncio.sleep(0.2)
        return "Done"

    server.script(slowly)
    async with serving_process("app.py", URL=server.url) as (process, api):
        async with api.open("GET", f"/v1/runs/{await api.start('desk')}/events") as response:
            process.terminate()
            told.set()
            assert [frame async for frame in frames(response)][-1].type == "run_completed"
        assert (await process.wait(), await process.stderr.read()) == (0, b"")


async def test_the_command_refuses_an_open_address_with_no_guard(tmp_path):
    (tmp_path / "app.py").write_text("from crewrt import Agent\nhelper = Agent(name='A')", "utf-8")
    code, _, err = await python("-m", "crewrt", "serve", "app.py", "--host", "0.0.0.0")
    assert (code, "CREWRT_TOKEN" in err, "Traceback" in err) == (1, True, False)


@pytest.mark.parametrize("servers", [1, 2])
async def test_what_delete_says_is_what_the_store_holds_whatever_it_races(checkpoint, servers):
    def model(request):
        return "Done" if len(request.messages) > 2 else REFUND

    async def after(turns, request):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await request

    helper = refunder([], *[model] * 200, checkpoint=checkpoint)
    async with serving([helper]) as api, serving([helper]) as other:
        for lead in range(-60, 120, 3):
            run = await api.finish(await api.start("Helper", message="Go"))
            answering = api.answer(run["run_id"], {run["requests"][0]["id"]: True})
            deleting = [api, other][servers - 1].call("DELETE", f"/v1/runs/{run['run_id']}")
            _, (status, said) = await asyncio.gather(after(-lead, answering), after(lead, deleting))
            await until(lambda: not event_bus.runs())
            if status != 409 or servers == 1:  # a run that goes on in another server can't be cancelled from this one
                assert said["status"] == (await checkpoint.list_runs())[0].status
                assert said["status"] in ("cancelled", "completed")


async def test_callers_are_served_only_what_the_module_lists(tmp_path):
    (tmp_path / "app.py").write_text(APP.replace("_writer", "writer"), "utf-8")
    code, _, err = await python("-m", "crewrt", "serve", "app.py", "--port", "0", URL="http://localhost")
    assert (code, "__all__ = ['writer', 'desk']" in err) == (1, True)

    (tmp_path / "app.py").write_text(APP.replace("_writer", "writer") + "__all__ = ['desk']", "utf-8")
    async with serving_process("app.py", URL="http://localhost") as (_, api):
        assert [model["id"] for model in (await api.call("GET", "/v1/models"))[1]["data"]] == ["desk"]


async def test_runs_are_saved_in_the_store_that_the_env_file_names(server, tmp_path):
    (tmp_path / "app.py").write_text(APP, "utf-8")
    (tmp_path / ".env").write_text("CREWRT_STORE=runs.db", "utf-8")
    server.script("Done")
    async with serving_process("app.py", URL=server.url) as (_, api):
        run = await api.finish(await api.start("desk"))
    assert run["run_id"] in (await python("-m", "crewrt", "runs", "list", "--store", "runs.db"))[1]


async def test_a_result_with_bytes_keeps_its_other_fields():
    class Chart(Flow):
        @start()
        def draw(self):
            return {"summary": "Up", "png": b"\x89PNG"}

    async with serving([Chart]) as api:
        assert (await api.finish(await api.start("Chart")))["output"] == {"summary": "Up", "png": "iVBORw=="}


async def test_a_crew_gets_the_last_user_message_and_refuses_an_image():
    asked = {"role": "user", "content": "Why?"}
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    async with serving({"desk": crew(agent(lambda messages: messages[-1]["content"]), "{message}")}) as api:
        run = await api.finish(await api.start("desk", messages=[asked, {"role": "system", "content": "Be brief"}]))
        assert run["output"]["raw"].startswith("Why?")
        assert (await api.call("POST", "/v1/runs", {"name": "desk", "messages": [image]}))[0] == 400
