import asyncio
import html
import re
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from aiohttp import web
from playwright.async_api import expect
from pydantic import BaseModel

from crewrt import CheckpointConfig, LLMError, tool
from crewrt.errors import FatalError
from crewrt.flow import Flow, human_feedback, listen, start
from crewrt.runtime.questions import ask
from crewrt.server import Caller, create_app
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from crewrt.usage import UsageMetrics
from tests.builders import agent, crew, tool_results
from tests.model_server import HANG, ModelServer, Raw, delta
from tests.server.browsing import chromium, visiting
from tests.server.hosting import hosted, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=15_000)

REFUND = ToolCall("refund", {"cents": 5})
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as running:
        yield running


@pytest.fixture
def store(tmp_path):
    return CheckpointConfig(location=tmp_path / "runs.db")


@tool(requires_approval=True)
def refund(cents: int) -> str:
    """Refund."""
    return f"Paid {cents}."


def repeat_results(request):
    return " ".join(tool_results(request.messages))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def result(page):
    return page.get_by_role("region", name="Result").locator("pre")


def steps(page, kind):
    return page.locator(f".own[data-kind={kind}]")


class Topic(BaseModel):
    topic: str


class Review(Flow[Topic]):
    @start()
    @human_feedback(message="Fine?", emit=["ok", MARKUP])
    def draft(self):
        """<b onclick="window.ran=1">"""
        return f"About {self.state.topic}"

    @listen("ok")
    def publish(self):
        return {"published": True}

    @listen(MARKUP)
    def rework(self): ...


async def test_start_a_crew_approve_its_tool_and_see_the_result_cost_and_prompt(browser):
    usage = UsageMetrics(prompt_tokens=1000, completion_tokens=200, total_tokens=1200, successful_requests=1)
    llm = ScriptedLLM([Reply("", [REFUND], usage), Reply("It is done.", usage=usage)], model="openai/gpt-4o")
    targets = {"other": agent(llm), "desk": crew(agent(llm, refund), "Refund {order}")}
    async with serving(targets) as api, visiting(browser, api.url) as page:
        await expect(page.get_by_text("No runs yet")).to_be_visible()
        await page.get_by_role("radio", name="desk").check()
        await page.get_by_label("order").fill("A-17")
        await page.get_by_label("Session").fill("ana")
        await page.keyboard.press("Control+Enter")
        await expect(page.get_by_role("navigation")).to_contain_text("Waiting")
        await button(page, "Approve").click()

        await expect(result(page)).to_have_text("It is done.")
        await expect(steps(page, "tool")).to_contain_text(re.compile(r"cents: 5.*Paid 5\."))
        await expect(page.locator(".run-header")).to_contain_text(re.compile(r"Session ana.*2,400.*\$0\.0090"))
        await expect(page.get_by_role("navigation")).to_contain_text("Completed")
        await steps(page, "llm").first.get_by_role("button").click()
        await button(page, "Show prompt").click()
        await expect(page.locator(".prompt")).to_contain_text("Refund A-17")


async def test_text_shows_before_the_run_ends_and_the_run_can_be_cancelled(browser):
    async with ModelServer() as server, serving([agent(server.llm())]) as api, visiting(browser, api.url) as page:
        server.script(Raw([delta(content="Bees "), delta(content="make"), HANG]))
        await page.get_by_label("Message").fill("Hi")
        await button(page, "Start run").click()

        await expect(page.locator(".said:visible")).to_have_text("Bees make")
        await expect(page.locator(".pill")).to_have_text("Running")
        await button(page, "Cancel run").click()
        await expect(page.locator(".pill")).to_have_text("Cancelled")
        await expect(steps(page, "llm")).to_have_attribute("data-status", "cancelled")


async def test_deny_one_call_and_edit_another_without_losing_what_was_typed(browser):
    large = 2**63 - 1
    llm = ScriptedLLM([[REFUND, ToolCall("refund", {"cents": large})], repeat_results])
    async with (
        serving([agent(llm, refund)]) as api,
        visiting(browser, api.url, await api.start("Helper", message="Hi")) as page,
    ):
        small, big = (page.locator(".request", has_text=f"cents{cents}") for cents in (5, large))
        await button(big, "Edit arguments").click()
        await big.get_by_label("Arguments to run with").fill("{cents")
        await button(big, "Approve").click()
        await expect(big.get_by_role("alert")).to_contain_text("must be valid JSON")
        await big.get_by_label("Arguments to run with").fill(f'{{"cents": {large - 2}}}')
        await small.get_by_label("Reason to deny").fill("Too little")
        await page.keyboard.press("Enter")
        await expect(page.locator(".error")).to_contain_text("Too little")
        await expect(page.locator(".pill")).to_have_text("Waiting")
        await button(big, "Approve").click()

        await expect(result(page)).to_contain_text(f"Too little Paid {large - 2}.")
        await expect(page.locator(".figures")).to_contain_text("Costunknown")


async def test_answer_a_question_and_see_one_that_was_answered_elsewhere(browser):
    async def choose() -> str:
        return f"{await ask('Which colour?')} {await ask('Which size?')}"

    async with serving([agent(ScriptedLLM([ToolCall("choose", {}), repeat_results]), choose)]) as api:
        run_id = await api.start("Helper", message="Hi")
        async with visiting(browser, api.url, run_id) as page:
            await page.get_by_label("Your answer").fill("Blue")
            await button(page, "Send answer").click()
            await expect(page.get_by_role("heading", name="Which size?")).to_be_visible()
            await api.answer(run_id, {(await api.finish(run_id))["requests"][0]["id"]: "large"})

            await expect(result(page)).to_have_text("Blue large")
            await expect(page.locator(".request")).to_have_count(0)


async def test_markup_shows_as_text_and_runs_nothing(browser):
    @tool(requires_approval=True)
    def echo(text: str) -> str:
        """Echo."""
        return text

    calls = [ToolCall("echo", {"text": MARKUP}), ToolCall(MARKUP, {MARKUP: 1})]
    llm = ScriptedLLM([Reply(MARKUP, calls), LLMError(MARKUP), MARKUP], model=MARKUP)
    async with serving({MARKUP: agent(llm, echo, role=MARKUP)}) as api, visiting(browser, api.url) as page:

        async def shows_as_text(*selectors):
            for selector in selectors:
                await expect(page.locator(selector).first).to_contain_text(MARKUP)
            await expect(page.locator("main :is(img, script), nav :is(img, script)")).to_have_count(0)

        await shows_as_text(".target")
        await page.get_by_label("Message").fill(MARKUP)
        await button(page, "Start run").click()
        await shows_as_text("main h1", "nav a", ".said:visible", ".call", ".request .eyebrow", ".error", ".name")
        await button(page, "Approve").click()
        await shows_as_text(".returned", ".outcome")
        await steps(page, "llm").first.get_by_role("button").click()
        await button(page, "Show prompt").click()
        await shows_as_text(".prompt")
        await page.goto(f"{api.url}/#/runs/{await api.start(MARKUP, message='Hi')}")
        await expect(result(page)).to_have_text(MARKUP)

        assert await page.evaluate("window.ran") is None


async def test_a_flows_graph_follows_its_methods(browser):
    async with serving([Review]) as api, visiting(browser, api.url) as page:
        await page.get_by_label("topic").fill("bees")
        await button(page, "Start run").click()
        draft, publish, rework = (page.locator(f"[data-method={name}]") for name in ("draft", "publish", "rework"))
        await expect(draft).to_have_attribute("data-status", "paused")
        await expect(page.locator(".draft")).to_have_text("About bees")
        await expect(page.locator(".choice")).to_have_text(["ok", MARKUP])
        await expect(page.locator(".edge title")).to_have_text(["ok", MARKUP])
        await button(page, "ok").click()

        await expect(result(page)).to_have_text('{ "published": true }')
        for method, status in ((draft, "completed"), (publish, "completed"), (rework, "idle")):
            await expect(method).to_have_attribute("data-status", status)


async def test_an_open_page_outlives_a_restart(browser, store):
    target = agent(ScriptedLLM([Reply("One moment.", [REFUND]), repeat_results]), refund, checkpoint=store)
    async with AsyncExitStack() as stack:
        async with serving([target]) as api:
            run_id = await api.start("Helper", message="Hi")
            page = await stack.enter_async_context(visiting(browser, api.url, run_id, tolerating=["net::ERR_"]))
            await page.get_by_label("Reason to deny").fill("Too late")
        restarted = web.AppRunner(create_app([target]), shutdown_timeout=0.1)
        await restarted.setup()
        stack.push_async_callback(restarted.cleanup)
        await web.TCPSite(restarted, "127.0.0.1", int(api.url.rpartition(":")[2])).start()

        await expect(page.get_by_text("Rebuilt from the store")).to_be_visible()
        await expect(page.locator(".label .name")).to_have_text(["Helper", "scripted", "refund", "Approval"])
        await expect(steps(page, "tool")).to_have_attribute("data-status", "paused")
        await button(page, "Deny").click()
        await expect(result(page)).to_contain_text("Too late")


async def test_retry_a_failed_run_and_decide_an_unknown_outcome(browser, store):
    def send() -> str:
        raise FatalError("The line broke")

    target = agent(ScriptedLLM([ToolCall("send", {}), repeat_results]), send, checkpoint=store)
    async with serving([target]) as api, visiting(browser, api.url, await api.start("Helper", message="Hi")) as page:
        await expect(page.get_by_role("region", name="Error")).to_contain_text("The line broke")
        await button(page, "Retry").click()
        await page.get_by_label("Its result").fill("It was sent.")
        await button(page, "Use this result").click()

        await expect(result(page)).to_have_text("It was sent.")
        await expect(page.locator(".error")).to_have_count(0)


async def test_withdrawn_text_is_taken_off_the_page(browser):
    target = agent(ScriptedLLM(["No JSON here", '{"topic": "bees"}']), response_format=Topic)
    async with serving([target]) as api:
        run_id = await api.start("Helper", message="Hi")
        assert "llm_stream_reset" in [frame.type for frame in await api.events(run_id)]
        async with visiting(browser, api.url, run_id) as page:
            await expect(page.locator(".said:visible")).to_have_text(['{"topic": "bees"}'])


async def test_a_long_run_arrives_whole(browser):
    is_seen, answer = asyncio.Event(), "".join(f"{n}{' ' if n % 50 else chr(10)}" for n in range(1, 10_001))

    async def once_seen(request):
        await is_seen.wait()
        return answer

    def note(number: int) -> str:
        return "Noted."

    notes = [ToolCall("note", {"number": number}) for number in range(500)]
    async with (
        serving([agent(ScriptedLLM([notes, once_seen]), note)]) as api,
        visiting(browser, api.url, await api.start("Helper", message="Hi")) as page,
    ):
        await expect(page.locator(".returned")).to_have_count(500)
        is_seen.set()
        await expect(page.locator(".pill")).to_have_text("Completed")
        await expect(steps(page, "llm").last.locator(".said")).to_have_text(answer)


async def test_sign_in_with_a_token_under_a_prefix(browser):
    app = web.Application()
    app.add_subapp("/ai", create_app([agent(ScriptedLLM(["Hello."]))], token="sesame"))
    async with hosted(app, "/ai") as api, visiting(browser, api.url, tolerating=["401"]) as page:
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        await page.get_by_label("Token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("dialog")).to_contain_text("did not accept")
        await page.get_by_label("Token").fill("sesame")
        await page.keyboard.press("Enter")
        await page.get_by_label("Message").fill("Hi")
        await button(page, "Start run").click()
        await expect(result(page)).to_have_text("Hello.")
        await page.reload()

        await expect(result(page)).to_have_text("Hello.")
        assert await page.evaluate("[Object.values(sessionStorage), localStorage.length]") == [["sesame"], 0]
        assert "sesame" not in str([*urls, page.url])
        await button(page, "Sign out").click()
        await expect(page.get_by_role("dialog")).to_be_visible()


async def test_a_plain_caller_on_a_phone_gets_no_graph_and_no_approval(browser):
    class Offered(Review):
        client_inputs = ("topic",)

    phone = {"viewport": {"width": 360, "height": 700}, "tolerating": ["404"]}
    async with (
        serving({"Review": Offered}, authenticate=lambda request: Caller("ana")) as api,
        visiting(browser, api.url, await api.start("Review", inputs={"topic": "bees"}), **phone) as page,
    ):
        await expect(page.locator(".request")).to_contain_text("waits for someone who may approve")
        await expect(page.locator(".request button, .graph")).to_have_count(0)
        assert await page.locator("main").evaluate("main => main.scrollWidth") == 360
        await page.goto(f"{api.url}/#/runs/another")
        await expect(page.get_by_role("heading", name="There is no such run")).to_be_visible()


async def test_files_are_public_and_data_is_guarded():
    def authenticate(request):
        return Caller("ana") if "X-User" in request.headers else None

    targets = {"desk": crew(agent(ScriptedLLM([]), goal="Serve {brand}"), "Refund {order}"), "review": Review}
    async with serving(targets, token="sesame", authenticate=authenticate) as api:
        ana, operator = api.sending(**{"X-User": "ana"}), api.sending(Authorization="Bearer sesame")
        async with api.open("GET", "/") as page:
            policy = page.headers["Content-Security-Policy"]
        assert (page.status, "frame-ancestors 'none'" in policy, "unsafe" in policy) == (200, True, False)
        for name in ("missing.js", "..%2Finspector.py"):
            assert (await api.call("GET", f"/inspector/page/{name}"))[0] == 404
        assert (await api.call("GET", "/inspector/served"))[0] == 401
        graphs = [await each.call("GET", "/inspector/graph?name=review") for each in (api, ana, operator)]
        assert [status for status, _ in graphs] == [401, 403, 200]
        assert html.escape(MARKUP) in graphs[-1][1]["svg"]
        assert (await operator.call("GET", "/inspector/graph?name=desk"))[0] == 404
        for caller, state in ((ana, []), (operator, ["topic"])):
            served = (await caller.call("GET", "/inspector/served"))[1]["served"]
            assert [each["inputs"] for each in served] == [["order", "brand"], state]
