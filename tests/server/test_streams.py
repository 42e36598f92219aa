"""The helper, through the web apps in docs/examples, on real sockets."""

import asyncio
import importlib.util
import json
import logging
import os
import socket
import sys
from contextlib import asynccontextmanager

import pytest
import uvicorn
from aiohttp import WSServerHandshakeError, web

from crewrt import LLMError, event_bus
from crewrt.errors import ConfigurationError
from crewrt.runtime.scope import in_service
from crewrt.server import json_events, sse_events
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import ROOT, agent, crew, python, until
from tests.model_server import HANG, Chat, Raw, delta, failure
from tests.server.hosting import Client, frames, hosted, session, text_in
from tests.server.test_runs import Review, refunder

HELLO = {"message": "Hello"}


@pytest.fixture(autouse=True)
async def _quiet_and_tidy(server, monkeypatch, caplog, no_tasks_left):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    yield
    no_tasks_left()
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert [record for record in errors if record.name != "crewrt"] == []


def example(name, **changes):
    spec = importlib.util.spec_from_file_location(name, ROOT / "docs" / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(changes)
    return module.app


@asynccontextmanager
async def on_uvicorn(app):
    host = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="websockets-sansio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(host.serve([listener]))
        try:
            await until(lambda: host.started)
            async with session() as http:
                yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}", http)
            await until(lambda: not host.server_state.tasks)
        finally:
            host.should_exit = True
            await serving


@asynccontextmanager
async def on_aiohttp(app):
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with session() as http:
            yield Client(f"http://127.0.0.1:{runner.addresses[0][1]}", http)
    finally:
        await runner.cleanup()


def behind_middleware(app):
    """Starlette's passes the body through a task group and a queue of its own."""
    app.middleware("http")(lambda request, call_next: call_next(request))
    return on_uvicorn(app)


HOSTS = {on_uvicorn: "fastapi_sse", behind_middleware: "fastapi_sse", on_aiohttp: "aiohttp_sse"}


@pytest.fixture(params=HOSTS)
def sse_app(request):
    name, host = HOSTS[request.param], request.param
    return lambda **changes: host(example(name, **changes))


async def chat(api):
    async with api.open("POST", "/chat", HELLO) as response:
        assert response.content_type == "text/event-stream"
        return [frame async for frame in frames(response)]


async def leave_after(api, *awaited):
    async with api.open("POST", "/chat", HELLO) as response:
        for text in awaited:
            await response.content.readuntil(text)
        response.close()


async def test_a_whole_answer(sse_app, server):
    server.script("Bees\nare fine ☺")
    async with sse_app() as api:
        received = await chat(api)
    assert text_in(received) == received[-1].data["output"]["raw"] == "Bees\nare fine ☺"
    assert [int(frame.id) for frame in received] == list(range(1, len(received) + 1))


async def test_text_is_live_and_a_disconnect_cancels_a_silent_model(sse_app, server):
    server.script(Raw([delta(content="So"), HANG]))
    async with sse_app(HEARTBEAT_SECONDS=3600) as api:
        await leave_after(api, b'"chunk":"So"')
        await server.left.wait()
        await until(lambda: not event_bus.runs())


async def test_heartbeats_while_the_model_is_silent(sse_app, server):
    server.script(Raw([HANG]))
    async with sse_app(HEARTBEAT_SECONDS=0.01) as api:
        await leave_after(api, b": heartbeat", b": heartbeat")
        await until(lambda: not event_bus.runs())


async def test_a_heartbeat_finds_a_disconnect_where_the_server_cancels_no_handler(server):
    server.script(Raw([delta(content="So"), HANG]))
    async with hosted(example("aiohttp_sse", HEARTBEAT_SECONDS=0.01)) as api:
        await leave_after(api, b'"chunk":"So"')
        await server.left.wait()
        await until(lambda: not event_bus.runs())


async def test_a_client_that_stopped_reading_and_then_leaves_cancels_the_run(sse_app, server):
    server.script(Raw([*[delta(content="x" * 50_000)] * 400, HANG]))
    async with sse_app(HEARTBEAT_SECONDS=3600) as api:
        async with api.open("POST", "/chat", HELLO) as response:
            await until(lambda: server.hanging.is_set() or any(run.seq > 256 for run in event_bus.runs()))
            response.close()
        await until(lambda: not event_bus.runs())


async def test_a_tool_may_clean_up_after_a_disconnect(sse_app):
    steps = []

    async def work() -> str:
        try:
            steps.append("began")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned")

    async with sse_app(helper=agent(ScriptedLLM([ToolCall("work")]), work)) as api:
        await leave_after(api, b"tool_usage_started")
        await until(lambda: not event_bus.runs())
    assert steps == ["began", "cleaned"]


async def test_a_failure_is_the_last_event_and_hides_its_cause(sse_app, server):
    server.script(failure(400, "the key is sk-1"))
    async with sse_app() as api:
        received = await chat(api)
        async with api.open("POST", "/chat", {"message": 5}) as response:
            assert (response.status, "Traceback" in await response.text()) == (422, False)
    assert received[-1].type == "run_failed"
    assert [word for word in ("sk-1", "Traceback") if word in repr(received)] == []


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")
async def test_a_pause_is_reported_and_the_terminal_is_not_asked(sse_app, monkeypatch):
    paid, (keyboard, terminal) = [], os.openpty()
    with open(keyboard, "wb", buffering=0) as typing, open(terminal, encoding="utf-8") as stdin:
        typing.write(b"y\n")
        monkeypatch.setattr(sys, "stdin", stdin)
        async with sse_app(helper=refunder(paid)) as api:
            received = await chat(api)
    assert [frame for frame in received if frame.type == "run_paused"] == received[-1:]
    assert (received[-1].data["requests"][0]["tool_name"], paid) == ("refund", [])


async def until_run_ends(chat_socket):
    events = [await chat_socket.receive_json()]
    while not events[-1]["type"].startswith("run_"):
        events.append(await chat_socket.receive_json())
    return events


async def test_a_websocket_answers_an_approval_and_talks_on(server):
    server.script(Chat(calls=[("refund", {"order": "A1"})]), "It is done.", failure(400, "sk-1"), "Bye")
    async with on_uvicorn(example("fastapi_websocket")) as api, api.http.ws_connect(f"{api.url}/chat") as line:
        await line.send_json(HELLO)
        [request] = (await until_run_ends(line))[-1]["requests"]
        for wrong in (b"\xff", b"{}", b'{"approvals": {"other": true}}', json.dumps(HELLO).encode()):
            await line.send_bytes(wrong)
            assert (await line.receive_json())["type"] == "invalid_request"
        await line.send_json({"approvals": {request["id"]: True}})
        resumed = await until_run_ends(line)
        await line.send_json(HELLO)
        failed = await until_run_ends(line)
        await line.send_json(HELLO)
        last = await until_run_ends(line)

    assert "".join(event.get("chunk", "") for event in resumed) == "It is done."
    assert (failed[-1]["type"], "sk-1" in repr(failed), last[-1]["output"]["raw"]) == ("run_failed", False, "Bye")
    assert "Refunded A1." in repr(server.requests[-1])


@pytest.mark.parametrize("floods", [False, True])
async def test_the_end_of_a_websocket_cancels_a_silent_model(server, floods):
    server.script(Raw([delta(content="So"), HANG]))
    async with on_uvicorn(example("fastapi_websocket")) as api:
        async with api.http.ws_connect(f"{api.url}/chat") as line:
            await line.send_json(HELLO)
            while (await line.receive_json()).get("chunk") != "So":
                pass
            if floods:
                for _ in range(17):
                    await line.send_json(HELLO)
                assert (await line.receive()).data == 1008
        await server.left.wait()


async def test_another_origin_gets_no_websocket():
    async with on_uvicorn(example("fastapi_websocket")) as api:
        with pytest.raises(WSServerHandshakeError, match="403"):
            await api.http.ws_connect(f"{api.url}/chat", origin="https://other.example")


async def events_of(run, **options):
    return [json.loads(text) async for text in json_events(run, **options)]


@pytest.mark.parametrize("detailed", [False, True])
async def test_a_run_that_cannot_start_is_one_event(detailed):
    [event] = await events_of(crew(agent(ScriptedLLM([])), "On {topic}").stream({"other": 1}), detailed=detailed)
    assert (event["type"], event["error"].partition(":")[0]) == ("run_failed", "MissingInputError")
    assert ("topic" in event["error"]) == detailed


async def test_a_run_that_has_started_is_sent_from_its_start():
    async with refunder([]).stream("Hi") as run:
        first, *_, last = await events_of(run)
    assert (first["type"], last["type"]) == ("agent_execution_started", "run_paused")


async def test_each_read_may_be_a_task_of_its_own(server):
    server.script("One two three")
    events, received = sse_events(agent(server.llm()).stream("Hi")), b""
    while frame := await asyncio.ensure_future(anext(events, None)):
        received += frame
    assert b"run_completed" in received


async def test_the_other_endings():
    async def stop(request):
        event_bus.cancel("r1")
        await asyncio.Event().wait()

    assert (await events_of(Review().stream({"topic": "bees"})))[-1]["type"] == "run_paused"
    assert (await events_of(agent(ScriptedLLM([stop])).stream("Hi", run_id="r1")))[-1]["type"] == "run_cancelled"
    assert "down" in (await events_of(agent(ScriptedLLM([LLMError("down")])).stream("Hi"), detailed=True))[-1]["error"]
    assert not in_service.get()


async def test_a_body_that_is_never_read_starts_no_run():
    llm = ScriptedLLM([])
    await sse_events(agent(llm).stream("Hi")).aclose()
    with pytest.raises(ConfigurationError, match="heartbeat_seconds"):
        sse_events(agent(llm).stream("Hi"), heartbeat_seconds=0)
    assert llm.requests == []


async def test_the_helper_imports_no_web_server():
    code = "import sys; from crewrt.server import sse_events; print('aiohttp.web' in sys.modules)"
    assert await python("-c", code) == (0, "False\n", "")
