"""Huge, deep and long requests, to a server in a process whose memory and CPU time are capped."""

import json

import pytest

from tests.builders import agent
from tests.capping import ON_LINUX, capped
from tests.server.hosting import serving

pytestmark = ON_LINUX

RUN = '{"name": "helper", "message": "Hi", "inputs": {"a": %s}}'
AGUI = '{"threadId": "t", "runId": "r", "messages": [%s]}'
CHAT = '{"model": "helper", "messages": [%s]}'
SAID = '{"role": "user", "id": "1", "content": "Hi"}'


def posted(path, body):
    """The status and the end of the answer. `body` is an expression."""
    return capped(f"""
        import io
        from tests.server.hosting import serving
        async with serving([agent(lambda messages: f"Got {{len(messages)}}", checkpoint=True)]) as api:
            async with api.open("POST", {path!r}, data=io.BytesIO(({body}).encode())) as response:
                print(response.status, (await response.text())[-600:])
    """)


REFUSED = {
    "bytes": ("/v1/runs", f"{RUN!r} % ('1' * 10**7)", "413", "4,194,304 bytes"),
    "numbers": ("/v1/chat/completions", f"{CHAT!r} % ('1,' * 2_000_000 + '1')", "413", "100,000 JSON values"),
    "strings": ("/v1/agui/helper", f"""{AGUI!r} % ('"",' * 1_300_000 + '1')""", "413", "100,000 JSON values"),
    "brackets": ("/v1/runs", f"{RUN!r} % ('[' * 4_000_000)", "413", "100,000 JSON values"),
    "depth": ("/v1/runs", f"{RUN!r} % ('[' * 195 + ']' * 195)", "400", "100 levels"),
    "faults": ("/v1/chat/completions", f"{CHAT!r} % ('{{}},' * 49_000 + '1')", "400", "98,001 faults"),
}


@pytest.mark.parametrize("kind", REFUSED)
async def test_a_body_past_a_limit(kind):
    path, body, status, said = REFUSED[kind]

    answer = await posted(path, body)

    assert (answer[:3], said in answer) == (status, True), answer


@pytest.mark.parametrize(("path", "form"), [("/v1/chat/completions", CHAT), ("/v1/agui/helper", AGUI)])
async def test_the_longest_conversation_that_fits_takes_linear_time(path, form):
    assert "Got 24001" in await posted(path, f"{form!r} % ','.join([{SAID!r}] * 24_000)")


async def test_signs_inside_strings_are_no_values():
    text = json.dumps([[1, 2]] * 500) + '\\"[' * 500 + "\\"
    async with serving([agent(lambda messages: messages[-1]["content"][:2000])], max_body_values=10) as api:
        run = await api.finish(await api.start("helper", inputs={"a": text, "b": [1, 2]}, message=text))
        status, _ = await api.call("POST", "/v1/runs", {"name": "helper", "message": text, "inputs": {"a": [1] * 10}})
    assert (run["output"]["raw"], status) == (text[:2000], 413)


async def test_a_session_in_memory_cannot_grow_without_end():
    code = """
        import io, json
        from tests.server.hosting import serving
        body = json.dumps({"name": "helper", "session": "s", "message": "x" * 2**20}).encode()
        async with serving([agent(lambda messages: "ok")], max_session_bytes=5 * 2**20) as api:
            while (answer := await api.call("POST", "/v1/runs", data=io.BytesIO(body)))[0] == 200:
                await api.finish(answer[1]["run_id"])
            print(answer, len((await api.call("GET", "/v1/sessions/s"))[1]["messages"]), "messages")
            await api.call("DELETE", "/v1/sessions/s")
            print((await api.finish(await api.start("helper", message="Hi", session="s")))["status"])
    """

    refusal, afterwards = (await capped(code)).splitlines()

    assert (refusal[:4], "over 5,242,880 bytes" in refusal, refusal.endswith(" 10 messages")) == ("(429", True, True)
    assert afterwards == "completed"


async def test_the_oldest_runs_leave_memory_when_they_are_large():
    async with serving([agent(lambda messages: "ok")], max_retained_bytes=50_000) as api:
        runs = [await api.finish(await api.start("helper", message="x" * 20_000)) for _ in range(3)]
        assert [(await api.call("GET", f"/v1/runs/{run['run_id']}"))[0] for run in runs] == [404, 404, 200]
