"""Bad keys, dead endpoints, throttling and cut-off replies."""

import asyncio
import gzip
import json
import logging
import socket
import traceback
from contextlib import closing, suppress

import pytest

from crewrt import LLM, LLMError
from crewrt.errors import (
    LLMAuthenticationError,
    LLMConnectionError,
    LLMRateLimitError,
    LLMRefusalError,
    OutputValidationError,
)
from tests.builders import agent, chunks_of, crew
from tests.model_server import DONE, DROP, HANG, KEY, Chat, Raw, delta, failure, sse

SOON = {"retry-after-ms": "1"}


async def test_a_dead_endpoint_says_what_to_check():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        llm = LLM("vllm/m", base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}", max_retries=0)
        with pytest.raises(LLMConnectionError, match="server is running and base_url is right"):
            await llm.complete("Hi")


@pytest.mark.parametrize("pieces", [[HANG], [delta(content="a"), HANG]])
async def test_a_silent_server_times_out(server, pieces):
    with pytest.raises(LLMConnectionError, match="was silent"):
        await server.script(Raw(pieces)).llm(timeout=0.05, max_retries=0).complete("Hi", stream=True)
    await server.left.wait()


@pytest.mark.parametrize("ending", [[], [DROP], ['data: {"choi']])
async def test_a_cut_off_stream_is_an_error_and_runs_no_tool(server, ending):
    ran = []
    call = delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": "act", "arguments": "{}"}}])
    server.script(Raw([delta(content="Half"), call, *ending]))

    def act():
        ran.append(1)

    with pytest.raises(LLMConnectionError, match="cut off"):
        await chunks_of(agent(server.llm(max_retries=0), act).stream("Go"))
    assert ran == []


async def test_a_retry_is_unseen_before_any_text_and_a_reset_after(server):
    overload = sse({"error": {"message": "overloaded", "code": 503}})
    server.script(Raw([overload]), Raw([delta(content="Wrong"), overload]), "Right")

    async with agent(server.llm()).stream("Go") as run:
        chunks = [(chunk.type, chunk.content) async for chunk in run]

    assert chunks == [("text", "Wrong"), ("reset", ""), ("text", "Right")]
    assert run.get_full_text() == "Right"


@pytest.mark.parametrize(
    ("reply", "requests"),
    [
        *((failure(status, headers=SOON), 3) for status in (408, 409, 429, 500, 529)),
        *((failure(status, headers=SOON), 1) for status in (400, 401, 402, 404, 422)),
        (failure(429, headers=SOON, code="insufficient_quota"), 1),
        (failure(429, headers=SOON, details={"error_code": "workspace_spend_limit_reached"}), 1),
        (failure(429, "You exceeded your current quota", details=[{"retryDelay": "0.001s"}]), 3),
        (failure(429, headers={"retry-after": "3600"}), 1),
        (failure(500, headers={"x-should-retry": "false"}), 1),
        (failure(400, headers={"x-should-retry": "true", **SOON}), 3),
        (Raw(["<html><h1>Bad gateway</h1></html>"], 502, SOON), 3),
        (Raw(["moved"], 307, {"Location": "/elsewhere"}), 1),
        (Raw(["<html>A login page</html>"]), 1),
    ],
)
async def test_only_passing_faults_are_retried(server, reply, requests):
    with pytest.raises(LLMError):
        await server.script(reply).llm().complete("Hi")
    assert len(server.requests) == requests


async def test_throttled_runs_wait_as_told_and_retry_only_the_request(server, heard):
    seen = set()

    def throttle_once(body):
        prompt = body["messages"][1]["content"]
        first, _ = prompt not in seen, seen.add(prompt)
        return failure(429, headers={"retry-after-ms": "0", "retry-after": "0.2"}) if first else "ok"

    shared = crew(agent(server.script(throttle_once).llm()), "Job {n}")
    outputs = await asyncio.gather(*(shared.kickoff({"n": n}) for n in range(20)))

    delays = [event.delay for event in heard if event.type == "llm_call_retry"]
    assert [output.token_usage.successful_requests for output in outputs] == [1] * 20
    assert min(delays) >= 0.2
    assert len(set(delays)) == 20
    assert sum(event.type == "task_started" for event in heard) == 20


async def test_a_wait_for_a_retry_can_be_cancelled(server):
    server.script(failure(429, headers={"retry-after": "100"}))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(server.llm().complete("Hi"), 0.2)


async def test_no_credit_says_so(server):
    with pytest.raises(LLMRateLimitError, match="Add credit"):
        await server.script(failure(400, "Your credit balance is too low")).llm().complete("Hi")


async def test_no_key_appears_in_a_repr_event_log_or_error(server, heard, caplog):
    caplog.set_level(logging.DEBUG, "crewrt")
    server.script(failure(500, f"echo {KEY}", SOON), failure(401, f"Incorrect key {KEY}, or sk-test-01****ghij"))
    llm = server.llm(base_url=f"{server.url}?token=query-secret", default_headers={"X-Key": "header-secret"})
    team = crew(agent(llm))

    with pytest.raises(LLMAuthenticationError, match="OPENAI_API_KEY") as raised:
        await team.kickoff()

    shown = [repr(llm), str(llm), llm.model_dump_json(), repr(team), repr(team.tasks[0]), repr(vars(llm)["api_key"])]
    shown += [*map(repr, heard), *(event.model_dump_json() for event in heard), caplog.text]
    shown += traceback.format_exception(raised.value)
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert server.paths[0] == "/v1/chat/completions?token=query-secret"
    assert not [text for text in shown if "sk-test" in text or "ghij" in text or "-secret" in text]


async def test_connections_are_reused_and_cookies_are_not_kept(server):
    plain, streamed = Chat("ok").render(False), Chat("ok").render(True)
    plain.headers["Set-Cookie"] = "user=a"
    llm = server.script(plain, streamed, failure(400), plain).llm()

    await llm.complete("Hi")
    await llm.complete("Hi", stream=True)
    with pytest.raises(LLMError):
        await llm.complete("Hi")
    await llm.complete("Hi")

    assert len(server.connections) == 1
    assert not any("Cookie" in headers for headers in server.headers)


async def test_a_stream_that_stays_open_after_its_end_marker_does_not_hang(server):
    reply = await server.script(Raw([delta(content="ok"), DONE, HANG])).llm().complete("Hi", stream=True)
    assert reply.text == "ok"


async def test_large_and_compressed_bodies(server):
    long = "x" * 5_000_000
    body = json.dumps({"choices": [{"message": {"content": long}}]}).encode()
    llm = server.script(Raw([gzip.compress(body)], headers={"Content-Encoding": "gzip"}), long).llm()
    assert [(await llm.complete(long, stream=stream)).text == long for stream in (False, True, False)] == [True] * 3


async def test_a_proxy_from_the_environment_is_used(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1").replace("//", "//me:pw@"))
    server.script("through")

    reply = await LLM("vllm/m", base_url="http://model.invalid/v1").complete("Hi")

    assert (reply.text, server.headers[0]["Host"]) == ("through", "model.invalid")
    assert server.headers[0]["Proxy-Authorization"].startswith("Basic ")


@pytest.mark.parametrize(
    ("start", "drip"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", delta(content="a").encode()),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"),
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
    ],
    ids=["text", "padding", "header", "interim"],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_that_trickles_is_ended_and_not_retried(start, drip, stream):
    handlers = []

    async def trickle(reader, writer):
        handlers.append(asyncio.current_task())
        with closing(writer), suppress(ConnectionError):
            writer.write(start)
            while True:
                writer.write(drip)
                await writer.drain()
                await asyncio.sleep(0.02)

    async with await asyncio.start_server(trickle, "127.0.0.1") as slow:
        llm = LLM("vllm/m", base_url=f"http://127.0.0.1:{slow.sockets[0].getsockname()[1]}", total_timeout=0.1)
        with pytest.raises(LLMConnectionError, match=r"after 0\.1 s.*total_timeout"):
            await llm.complete("Hi", stream=stream)
        assert len(await asyncio.gather(*handlers)) == 1


async def test_each_request_has_its_own_deadline(server):
    server.script(Raw([HANG]))
    patient = asyncio.create_task(server.llm().complete("Hi"))
    await server.hanging.wait()

    hasty = [server.llm(total_timeout=seconds).complete("Hi") for seconds in (0.2, 0.05, 0.1)]
    errors = await asyncio.gather(*hasty, return_exceptions=True)

    assert [str(error).split("after ")[1].split()[0] for error in errors] == ["0.2", "0.05", "0.1"]
    assert patient.cancel()
    await asyncio.wait([patient])


async def test_a_wait_until_an_impossible_date_is_ignored(server):
    server.script(failure(429, headers={"retry-after": "1 Jan 99999999999999999999 00:00:00 GMT"}))
    with pytest.raises(LLMRateLimitError):
        await server.llm(max_retries=0).complete("Hi")


@pytest.mark.parametrize(("finish", "error"), [("length", OutputValidationError), ("content_filter", LLMRefusalError)])
async def test_half_an_answer_does_not_pass_as_plain_text(server, finish, error):
    llm = server.script(Chat("Half", finish=finish)).llm()

    with pytest.raises(error):
        await llm.acall("Hi")
    assert (await llm.complete("Hi")).text == "Half"


async def test_a_cut_that_was_asked_for_passes_as_plain_text(server):
    assert await server.script(Chat("Half", finish="length")).llm(max_tokens=1).acall("Hi") == "Half"
