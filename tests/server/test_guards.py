import asyncio

import pytest
from pydantic import BaseModel

from crewrt import FatalToolError, ToolContext
from crewrt.errors import ConfigurationError
from crewrt.flow import Flow, persist, start
from crewrt.runtime.questions import ask
from crewrt.server import Caller, create_app
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew
from tests.server.hosting import serving, text_in
from tests.server.test_runs import refunder


def authenticate(request):
    name = request.headers.get("User")
    return name and Caller(name, {"user": name}, may_approve=name == "boss")


def echo(messages):
    return "|".join(message["content"] for message in messages if message["role"] == "user")


@pytest.mark.parametrize("stored", [False, True])
async def test_runs_and_sessions_belong_to_their_owner(checkpoint, stored):
    async with serving([agent(echo, checkpoint=stored and checkpoint)], authenticate=authenticate) as api:
        ana, bob = api.sending(User="ana"), api.sending(User="bob")
        run_id = (await ana.finish(await ana.start("Helper", message="mine", session="s", run_id="r")))["run_id"]

        assert (await api.call("GET", "/v1/runs"))[0] == 401
        assert await bob.call("GET", "/v1/runs") == (200, {"runs": []})
        for method, path in [("GET", ""), ("DELETE", ""), ("GET", "/events"), ("GET", "/calls"), ("POST", "/answers")]:
            assert (await bob.call(method, f"/v1/runs/{run_id}{path}", {}))[0] == 404
        assert [(await bob.call(method, "/v1/sessions/s"))[0] for method in ("GET", "DELETE")] == [404, 404]
        assert (await bob.finish(await bob.start("Helper", message="b", session="s", run_id="r")))["output"][
            "raw"
        ] == "b"
        assert (await ana.finish(await ana.start("Helper", message="2", session="s")))["output"]["raw"] == "mine|2"
        assert len((await ana.call("GET", "/v1/sessions/s"))[1]["messages"]) == 4
        assert [(await ana.call(method, "/v1/sessions/s"))[0] for method in ("DELETE", "GET")] == [204, 404]


async def test_a_saved_flow_state_belongs_to_its_owner(checkpoint):
    @persist(checkpoint)
    class Tally(Flow):
        @start()
        def count(self):
            self.state["n"] = self.state.get("n", 0) + 1
            return self.state["n"]

    async def count(name, state_id):
        user = api.sending(User=name)
        return await user.finish(await user.start("Tally", inputs={"id": state_id}))

    async with serving([Tally], authenticate=authenticate) as api:
        assert [(await count(name, "t"))["output"] for name in ("ana", "ana", "bob")] == [1, 2, 1]
        assert (await count("bob", (await count("ana", "t"))["run_id"].partition("@")[0]))["output"] == 1
        at_once = await asyncio.gather(*(count("eve", "t") for _ in range(4)))
        assert sorted(run["output"] for run in at_once) == [1, 2, 3, 4]


async def test_a_caller_sets_only_the_state_that_a_flow_offers():
    class Shop(Flow):
        client_inputs = ("item",)

        @start()
        def sell(self):
            return [self.state.get(name) for name in ("item", "message", "is_paid")]

    async with serving([Shop], authenticate=authenticate, token="t") as api:
        ana, operator = api.sending(User="ana"), api.sending(Authorization="Bearer t")
        status, answer = await ana.call("POST", "/v1/runs", {"name": "Shop", "inputs": {"is_paid": True}})
        assert (status, "client_inputs" in answer["error"]["message"]) == (403, True)
        through_agui = {"threadId": "t", "runId": "r", "messages": [], "forwardedProps": {"inputs": {"is_paid": True}}}
        assert (await ana.call("POST", "/v1/agui/Shop", through_agui))[0] == 403
        assert (await ana.call("GET", "/inspector/served"))[1]["served"][0]["inputs"] == ["item"]
        run = await ana.finish(await ana.start("Shop", inputs={"item": "tea"}, message="Hi"))
        assert run["output"] == ["tea", "Hi", None]
        assert (await operator.finish(await operator.start("Shop", inputs={"is_paid": True})))["output"][2] is True


async def test_a_flow_is_made_off_the_loop_for_each_start_and_resume():
    @persist
    class Asking(Flow):
        @start()
        async def who(self):
            return await self.ask("Who?")

    async with serving([Asking]) as api:  # the detector of blocking calls fails this test otherwise
        run = await api.finish(await api.start("Asking"))
        answers = [api.answer(run["run_id"], {run["requests"][0]["id"]: "Ana"}) for _ in range(2)]
        assert sorted(status for status, _ in await asyncio.gather(*answers)) == [200, 409]
        assert (await api.finish(run["run_id"]))["output"] == "Ana"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"X-Forwarded-For": "192.0.2.7, 127.0.0.1"}, 403),
        ({"X-Real-IP": "192.0.2.7"}, 403),
        ({"Forwarded": 'for="[2001:db8::7]:4711";proto=https'}, 403),
        ({"X-Forwarded-For": "::1, 127.0.0.1:5173", "Forwarded": 'for="[::1]:80"'}, 200),
    ],
)
async def test_a_proxy_does_not_open_an_unguarded_server_to_other_machines(headers, status):
    async with serving([agent(echo)]) as api, serving([agent(echo)], token="t") as guarded:
        assert (await api.sending(**headers).call("GET", "/v1/runs"))[0] == status
        assert (await guarded.sending(Authorization="Bearer t", **headers).call("GET", "/v1/runs"))[0] == 200


async def test_only_those_who_may_can_approve_but_anyone_answers_a_question():
    async def which(context: ToolContext) -> str:
        return f"{context.context['user']} chose {await ask('Which?')}"

    paid, asker = [], agent(ScriptedLLM([ToolCall("which"), lambda request: request.messages[-1]["content"]]), which)
    targets = {"ask": asker, "ana": refunder(paid), "boss": refunder(paid)}
    async with serving(targets, authenticate=authenticate, token="t") as api:
        runs = {}
        for user, name, answer, status in [
            ("ana", "ana", True, 403),
            ("boss", "boss", True, 200),
            ("ana", "ask", 7, 200),
        ]:
            client = api.sending(User=user)
            run = runs[name] = await client.finish(await client.start(name, message="Go"))
            assert (await client.answer(run["run_id"], {run["requests"][0]["id"]: answer}))[0] == status
            run = await client.finish(run["run_id"])
        assert (paid, run["output"]["raw"]) == ([5], "ana chose 7")
        operator = api.sending(Authorization="Bearer t")
        assert len((await operator.call("GET", "/v1/runs"))[1]["runs"]) == 3


async def test_users_see_no_prompt_and_no_error_text(caplog):
    def crash() -> str:
        raise FatalToolError("password=hunter2")

    worker = agent(ScriptedLLM([ToolCall("crash")]), crash, goal="hunter2")
    async with serving([crew(worker, "Use hunter2")], authenticate=authenticate) as api:
        ana = api.sending(User="ana")
        run_id = await ana.start("crew")
        seen = [
            await ana.events(run_id),
            await ana.finish(run_id),
            await ana.call("GET", f"/v1/runs/{run_id}/calls?prompts=1"),
        ]
    assert seen[1]["error"].startswith("FatalToolError")
    assert "hunter2" not in str(seen)
    assert "hunter2" in caplog.text


@pytest.mark.parametrize("guard", [lambda request: 1 / 0, lambda request: True, lambda request: Caller(None)])
async def test_a_broken_authenticate_lets_nobody_in(guard):
    async with serving([agent(echo)], authenticate=guard) as api:
        status, body = await api.call("GET", "/v1/runs")
    assert (status, body["error"]["message"]) == (500, "The server failed. Its log has the cause.")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Authorization": "bearer t"}, 200),
        ({"Authorization": "Bearer t", "Host": "api.example"}, 200),
        ({"Authorization": "Bearer t", "Host": "other.example"}, 403),
        ({"Authorization": "Bearer t", "Host": "localhost.other.example:80"}, 403),
        ({"Authorization": "Bearer t", "Origin": "https://app.example"}, 200),
        ({"Authorization": "Bearer t", "Origin": "http://localhost:1"}, 403),
        ({"Authorization": "Bearer t", "Origin": "null"}, 403),
    ],
)
async def test_token_host_and_origin(headers, status):
    settings = {"token": "t", "allowed_hosts": ["api.example"], "allowed_origins": ["https://app.example"]}
    async with serving([agent(echo)], **settings) as api, api.sending(**headers).open("GET", "/v1/runs") as response:
        assert response.status == status
        assert response.headers.get("Access-Control-Allow-Origin") == (headers.get("Origin") if status == 200 else None)


@pytest.mark.parametrize("settings", [{"allowed_hosts": ["api.example"]}, {"allowed_origins": ["*"]}, {"tokn": "t"}])
def test_settings_that_would_leave_it_open_are_refused(settings):
    with pytest.raises(ConfigurationError):
        create_app([agent(echo)], **settings)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"name": "helpr", "message": "Hi"}, 404, "Did you mean"),
        ({"name": "helper"}, 400, "needs a message"),
        ({"name": "crew"}, 400, "topic"),
        ({"name": "helper", "message": "Hi", "context": {}}, 400, "context"),
        ({"name": "helper", "message": "Hi", "input_files": {"a": "secret.txt"}}, 400, "input_files"),
        ({"name": "helper", "message": "Hi", "run_id": "../x"}, 400, "run_id"),
        ({"name": "helper", "messages": [{"role": "tool", "content": "Paid"}]}, 400, "role"),
        ({"name": "helper", "message": "x" * 2000}, 413, "1,000 bytes"),
        ([], 400, "object"),
    ],
)
async def test_a_bad_request_says_why_and_leaves_no_run(body, status, said):
    async with serving({"helper": agent(echo), "crew": crew(agent(echo), "{topic}")}, max_body_bytes=1000) as api:
        code, answer = await api.call("POST", "/v1/runs", body)
        assert (code, said in answer["error"]["message"]) == (status, True)
        assert await api.call("GET", "/v1/runs") == (200, {"runs": []})


async def test_a_body_with_no_length_is_limited_too():
    async def pieces():
        for _ in range(5):
            yield b" " * 500

    async with serving([agent(echo)], max_body_bytes=1000) as api:
        assert (await api.call("POST", "/v1/runs", data=pieces()))[0] == 413


async def test_a_message_cannot_name_a_file(tmp_path):
    (tmp_path / "secret.txt").write_text("hunter2", "utf-8")
    async with serving([agent(echo)]) as api:
        run_id = await api.start("Helper", messages=[{"role": "user", "content": "Hi", "files": {"a": "secret.txt"}}])
        assert (await api.finish(run_id))["output"]["raw"] == "Hi"


async def test_limits_on_runs_at_once_and_runs_retained():
    async def hang(messages):
        await asyncio.Event().wait()

    async def refused(name):
        return (await api.call("POST", "/v1/runs", {"name": name, "message": "Hi"}))[0]

    pausing = refunder([], *[ToolCall("refund", {"cents": 1})] * 2)
    async with serving({"hang": agent(hang), "echo": agent(echo), "pause": pausing}, max_runs=1, max_retained=2) as api:
        first = await api.start("hang", message="Hi")
        assert await refused("echo") == 429
        await api.call("DELETE", f"/v1/runs/{first}")
        paused = [(await api.finish(await api.start("pause", message="Hi")))["run_id"] for _ in range(2)]
        assert (await api.call("GET", f"/v1/runs/{first}"))[0] == 404
        assert await refused("echo") == 429, "a pause that is stored nowhere is never dropped"
        await api.call("DELETE", f"/v1/runs/{paused[0]}")
        assert await refused("echo") == 200


async def test_what_a_hook_or_guardrail_does_with_a_draft_reaches_no_user(checkpoint):
    def quote(text: str) -> str:
        return text

    async def moderate(draft):
        await crew(agent(ScriptedLLM([ToolCall("quote", {"text": draft}), draft]), quote)).kickoff()

    async def redact(call):
        await moderate(call.response)
        return "[withheld]"

    async def guardrail(output):
        await moderate(output.raw)
        return True, "[withheld]"

    options = {"hook": {"after_model": redact}, "guardrail": {"guardrail": guardrail}}
    targets = {
        name: agent(lambda _: "card 4111", name=name, checkpoint=checkpoint, **each) for name, each in options.items()
    }
    async with serving(targets, authenticate=authenticate) as api:
        ana = api.sending(User="ana")
        ids = [await ana.start(name, message="Hi") for name in targets]
        seen = [await ana.events(run_id) for run_id in ids]
    async with serving(targets, authenticate=authenticate) as api:
        seen += [await api.sending(User="ana").events(run_id) for run_id in ids]
    assert [text_in(frames) for frames in seen] == ["[withheld]"] * 4
    assert "card" not in str(seen)


async def test_a_flow_instance_shares_no_list_and_checks_its_inputs(checkpoint):
    class State(BaseModel):
        id: int = 0
        note: str = ""

    @persist(checkpoint)
    class Notes(Flow[State]):
        client_inputs = ("note",)

        def __init__(self):
            super().__init__()
            self.notes = []

        @start()
        def add(self):
            self.notes.append(self.state.note)
            return self.notes

    async with serving([Notes()], authenticate=authenticate) as api:
        for user in (api.sending(User=name) for name in ("ana", "bob")):
            body = {"inputs": {"id": 7, "note": user.headers["User"]}, "run_id": "once"}
            assert (await user.finish(await user.start("Notes", **body)))["output"] == [user.headers["User"]]
            assert (await user.call("POST", "/v1/runs", {"name": "Notes", **body}))[0] == 409
        status, answer = await user.call("POST", "/v1/runs", {"name": "Notes", "inputs": {"note": 1}})
    assert (status, "note: Input should be" in answer["error"]["message"]) == (400, True)


async def test_the_operator_approves_with_the_owners_context():
    paid = []
    async with serving([refunder(paid)], authenticate=authenticate, token="t") as api:
        ana = api.sending(User="ana")
        run = await ana.finish(await ana.start("Helper", message="Go"))
        await api.sending(Authorization="Bearer t").answer(run["run_id"], {run["requests"][0]["id"]: True})
        assert ((await ana.finish(run["run_id"]))["status"], paid) == ("completed", [5])


async def test_only_sessions_with_a_history_count_against_the_limit():
    async with serving([agent(echo)], max_sessions=1) as api:
        assert (await api.call("POST", "/v1/runs", {"name": "Helper", "session": "a"}))[0] == 400
        await api.finish(await api.start("Helper", message="Hi", session="b"))
        assert (await api.call("POST", "/v1/runs", {"name": "Helper", "message": "Hi", "session": "c"}))[0] == 429
