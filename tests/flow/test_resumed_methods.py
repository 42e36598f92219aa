"""A method that pauses runs again from its top. Whatever it started must then come out as it did before."""

import asyncio
import gc
import hashlib
import subprocess
import threading
import time
import weakref
from contextlib import nullcontext, suppress
from decimal import Decimal
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import BaseModel, HttpUrl

from crewrt import CheckpointConfig, HumanFeedbackPending, LLMError, Session, ToolContext, step, tool
from crewrt.errors import ConfigurationError, FatalToolError, GuardrailError, ResumeMismatchError, RunConflictError
from crewrt.flow import Flow, listen, persist, start
from crewrt.testing import ToolCall
from tests.builders import agent, crew, tool_results, until


@pytest.fixture(params=["memory", "store"])
def saved_in(request, tmp_path):
    return CheckpointConfig(tmp_path / "runs.db") if request.param == "store" else None


@pytest.fixture
def across_a_pause(saved_in):
    """Run `work(flow)` in a method that then pauses, and resume it on a new instance."""

    async def run(work, between=lambda: None, **state):
        class Asking(Flow):
            @start()
            async def go(self):
                result = await work(self)
                await self.ask("Go on?")
                return result

        pending = await Asking(checkpoint=saved_in, **state).kickoff()
        between()
        return await Asking(checkpoint=saved_in).resume(pending, {pending.requests[0].id: "yes"})

    return run


def user_of(*functions, **options):
    """An agent that calls each function at once, and answers with their results."""

    def model(messages):
        return " ".join(tool_results(messages)) or [ToolCall(each.__name__) for each in functions]

    return agent(model, *functions, **options)


def balance(context: ToolContext):
    given = context.context
    return f"{given['user'] if isinstance(given, dict) else given.user}'s balance"


@pytest.mark.parametrize("shape", [dict, SimpleNamespace])
async def test_kickoffs_for_two_users_keep_their_own_results_in_any_order(across_a_pause, shape):
    users, banker = ["ann", "bob"], user_of(balance)

    async def work(flow):
        return {user: (await banker.kickoff("Go", context=shape(user=user))).raw for user in users}

    assert await across_a_pause(work, users.reverse) == {"ann": "ann's balance", "bob": "bob's balance"}


async def test_one_more_kickoff_for_a_user_never_takes_anothers_result(across_a_pause):
    users, banker = ["ann", "bob"], user_of(balance)

    async def work(flow):
        return [(await banker.kickoff("Go", context={"user": user})).raw[:3] for user in users]

    assert await across_a_pause(work, lambda: users.insert(0, "ann")) == ["ann", "ann", "bob"]


async def test_a_context_may_change_unless_it_is_all_that_tells_parallel_kickoffs_apart(across_a_pause):
    tokens, banker = count(), user_of(balance)

    async def ask_for(user):
        return (await banker.kickoff("Go", context={"user": user, "token": next(tokens)})).raw[:3]

    async def in_turn(flow):
        return [await ask_for("ann"), await ask_for("bob")]

    assert await across_a_pause(in_turn) == ["ann", "bob"]
    assert await across_a_pause(lambda flow: asyncio.gather(ask_for("ann"))) == ["ann"]
    with pytest.raises(ResumeMismatchError, match="another's result"):
        await across_a_pause(lambda flow: asyncio.gather(ask_for("ann"), ask_for("bob")))


class Statement(Flow):
    @start()
    async def write(self):
        return self.state["user"]


@pytest.mark.parametrize(
    "work_for",
    [
        lambda user: Statement(user=user).kickoff(),
        lambda user: crew(agent(lambda messages: messages[-1]["content"][:3]), user).kickoff(),
    ],
)
async def test_what_was_made_for_each_user_keeps_its_own_result_in_any_order(across_a_pause, work_for):
    users = ["ann", "bob"]

    async def work(flow):
        return {user: str(await work_for(user)) for user in users}

    assert await across_a_pause(work, users.reverse) == {"ann": "ann", "bob": "bob"}


async def test_a_context_that_tools_change_repeats_no_call(across_a_pause):
    calls = count()

    def note(context: ToolContext):
        context.context["notes"].append(1)
        return next(calls)

    async def work(flow):
        context = {"notes": []}
        return [(await user_of(note).kickoff("Go", context=context)).raw for _ in range(3)]

    assert await across_a_pause(work) == ["0", "1", "2"]


async def test_what_tools_callbacks_and_steps_wrote_to_the_state_is_written_again_once(across_a_pause):
    async def work(flow):
        log = flow.state["log"]

        async def slow():
            await asyncio.sleep(0.02)
            flow.state["count"] += 1
            flow.state["log"].append("slow")
            return "ok"

        def quick():
            flow.state["count"] += 1
            flow.state["log"].append("quick")
            return "ok"

        log.append("before")
        await crew(user_of(slow, quick), task_callback=lambda output: flow.state["log"].append("task")).kickoff()
        log.append("between")
        await step("price", lambda: flow.state.update(price=Decimal("1.10")))
        return flow.state["count"], sorted(log[1:3]), log[:1] + log[3:], flow.state["price"]

    result = await across_a_pause(work, count=0, log=[])

    assert result == (2, ["quick", "slow"], ["before", "task", "between"], Decimal("1.10"))


async def test_the_writes_of_a_tool_inside_a_tool_are_made_once(across_a_pause):
    async def work(flow):
        async def inner():
            flow.state["log"].append("inner")
            return "ok"

        async def outer():
            flow.state["log"].append("outer")
            return (await user_of(inner).kickoff("Go")).raw

        await user_of(outer).kickoff("Go")
        return flow.state["log"]

    assert await across_a_pause(work, log=[]) == ["outer", "inner"]


async def test_a_failure_that_was_worked_round_is_not_tried_again(across_a_pause):
    outage, calls = [True], []

    def primary(messages):
        calls.append(1)
        if outage:
            raise LLMError("down", status=503)
        return "text that nobody has seen"

    async def work(flow):
        try:
            return (await agent(primary).kickoff("Go")).raw
        except LLMError as error:
            return f"{error} {error.status} {(await agent(lambda messages: 'backup').kickoff('Go')).raw}"

    assert (await across_a_pause(work, outage.clear), len(calls)) == ("down 503 backup", 1)


async def test_a_failure_that_ends_the_run_after_some_tidying_is_tried_again(checkpoint):
    outage = [True]

    class Tidy(Flow):
        @start()
        async def go(self):
            try:
                return await step("fetch", lambda: 1 / 0 if outage else "fetched")
            except ZeroDivisionError:
                await step("notify", lambda: None)
                raise

    with pytest.raises(ZeroDivisionError):
        await Tidy(checkpoint=checkpoint).kickoff(run_id="r")
    outage.clear()
    assert await Tidy(checkpoint=checkpoint).resume("r") == "fetched"


async def test_a_step_keeps_the_type_of_its_result(across_a_pause):
    async def work(flow):
        price, names = await step("look up", lambda: (Decimal("1.10"), {1: "a"}))
        return price * 2, names

    assert await across_a_pause(work) == (Decimal("2.20"), {1: "a"})


async def test_a_session_that_the_method_makes_has_its_turns_again(saved_in):
    helper = agent(lambda messages: str(len(messages)))

    class Chat(Flow):
        @start()
        async def go(self):
            session = Session()
            first = await helper.kickoff("One", session=session)
            await self.ask("Go on?")
            return first.raw, (await helper.kickoff("Two", session=session)).raw

    pending = await Chat(checkpoint=saved_in).kickoff()
    assert await Chat(checkpoint=saved_in).resume(pending, {pending.requests[0].id: "yes"}) == ("2", "4")


async def test_runs_of_their_own_inside_a_method_are_continued_and_not_repeated(across_a_pause, tmp_path):
    payments, store = count(1), CheckpointConfig(tmp_path / "inner.db")

    def pay():
        return next(payments)

    @persist(store)
    class Account(Flow):
        @start()
        async def charge(self):
            self.state["paid"] = [*self.state.get("paid", []), (await user_of(pay).kickoff("Go")).raw]
            return self.state["paid"]

    async def twice(flow):
        return [await Account().kickoff({"id": "ann"}) for _ in range(2)]

    async def named(flow):
        return (await user_of(pay, checkpoint=store).kickoff("Go", run_id="inner")).raw

    assert await across_a_pause(twice) == [["1"], ["1", "2"]]
    assert (await across_a_pause(twice))[-1] == ["1", "2", "3", "4"]
    assert await across_a_pause(named) == "5"
    with pytest.raises(RunConflictError, match="exists already"):  # another outer run has no right to it
        await across_a_pause(named)


async def test_an_earlier_methods_output_as_an_input_is_its_answer_before_and_after_a_pause(saved_in):
    writer = crew(agent(lambda messages: messages[-1]["content"].partition("\n")[0]), "Write up {facts}")

    class Report(Flow):
        @start()
        async def research(self):
            return await crew(agent(lambda messages: "three facts")).kickoff()

        @listen(research)
        async def write(self, facts):
            inside = await writer.kickoff({"facts": facts})
            apart = await writer.kickoff({"facts": facts}, run_id="apart", checkpoint=saved_in)
            await self.ask("Go on?")
            return {inside.raw, apart.raw}

    pending = await Report(checkpoint=saved_in).kickoff()
    result = await Report(checkpoint=saved_in).resume(pending, {pending.requests[0].id: "yes"})
    assert result == {"Write up three facts"}


async def test_a_paused_turn_is_resumed_unless_a_later_one_has_gone_on_from_it(checkpoint):
    @persist(checkpoint)
    class Cart(Flow):
        @start()
        async def add(self):
            if self.state["item"] == "wine":
                await self.ask("Of age?")
            self.state.setdefault("items", []).append(self.state["item"])
            return self.state["items"]

    def add(item):
        return Cart().kickoff({"id": "ann", "item": item})

    def answer(pending):
        return Cart().resume(pending, {pending.requests[0].id: "yes"})

    assert await answer(await add("wine")) == ["wine"]
    overtaken = await add("wine")
    assert await add("milk") == ["wine", "milk"]
    with pytest.raises(RunConflictError, match="would be lost"):
        await answer(overtaken)


async def until_done(flow):
    """Say yes at each pause."""
    result = await flow.kickoff()
    while isinstance(result, HumanFeedbackPending):
        result = await flow.resume(answers={request.id: True for request in result.requests})
    return result


async def test_writes_that_span_an_await_belong_to_whoever_made_them(across_a_pause):
    async def later(name, seconds):
        await asyncio.sleep(seconds)
        return name

    async def work(flow):
        async def slow():
            flow.state["log"].append(await later("slow", 0.03))
            return "ok"

        async def quick():
            flow.state["log"].append(await later("quick", 0.01))
            return "ok"

        async def own():
            flow.state["log"].append(await step("own", later, "own", 0.02))
            await asyncio.sleep(0)
            flow.state["log"].append("more")

        await asyncio.gather(own(), user_of(slow, quick).kickoff("Go"))
        return sorted(flow.state["log"])

    assert await across_a_pause(work, log=[]) == ["more", "own", "quick", "slow"]


@pytest.mark.parametrize("is_sync", [False, True])
@pytest.mark.parametrize("in_a_branch", [False, True])
async def test_a_write_in_one_line_with_an_await_is_made_once(across_a_pause, is_sync, in_a_branch):
    attempts = count()

    async def work(flow):
        loop, asked, written = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
        if next(attempts):
            asked.set()

        def in_a_thread():
            items = flow.state["items"]
            items.append("before")
            loop.call_soon_threadsafe(asked.set)
            written.wait()
            items.append("after")
            return "ok"

        async def on_the_loop():
            flow.state["items"].append("before")
            asked.set()
            flow.state["items"].append(await asyncio.to_thread(written.wait) and "after")
            return "ok"

        async def fetch():
            await asked.wait()
            await asyncio.sleep(0.1)  # the thread comes to rest
            loop.call_later(0.01, written.set)
            return "own"

        async def own():
            flow.state["items"].append(await fetch())

        kickoff = asyncio.create_task(user_of(in_a_thread if is_sync else on_the_loop).kickoff("Go"))
        await (asyncio.gather(own()) if in_a_branch else own())
        await kickoff
        return sorted(flow.state["items"])

    assert await across_a_pause(work, items=[]) == ["after", "before", "own"]


async def test_a_method_that_wakes_together_with_a_step_keeps_its_write(across_a_pause):
    async def work(flow):
        page = asyncio.create_task(asyncio.sleep(0.02, "page"))

        async def note():
            await page
            flow.state["log"].append("step")
            await asyncio.sleep(0.01)

        noting = asyncio.create_task(step("note", note))
        await asyncio.sleep(0.005)
        flow.state["log"].append(await page)
        await noting
        return sorted(flow.state["log"])

    assert await across_a_pause(work, log=[]) == ["page", "step"]


async def test_a_thread_keeps_its_writes_beside_a_task_that_only_watches(across_a_pause):
    async def work(flow):
        def collect():
            rows = flow.state["rows"]
            for number in range(500):
                rows.append(number)
                time.sleep(0.0001)

        rows, collecting = flow.state["rows"], asyncio.create_task(step("collect", collect))
        while not collecting.done():
            await asyncio.sleep(0.001)
            hashlib.sha256(bytes(200_000))  # it lets the thread run, as a write to a log does
        return rows

    assert await across_a_pause(work, rows=[]) == list(range(500))


async def test_a_count_holds_nothing_twice_of_a_tool_that_runs_again(saved_in):
    class Bill(Flow):
        @start()
        async def go(self):
            async def large(context: ToolContext):
                self.state["total"] += 100
                await context.ask("Really?")
                return "ok"

            async def small():
                self.state["total"] += 5
                return "ok"

            async def late(context):
                await asyncio.sleep(0.02 * (context.tool_name == "large" and len(attempts) > 1))

            attempts.append(1)
            await user_of(large, small, before_tool=late).kickoff("Go")
            return self.state["total"]

    attempts = []
    assert await until_done(Bill(checkpoint=saved_in, total=0)) == 105


async def test_a_call_that_waits_in_an_after_hook_is_neither_checked_nor_noted_again(saved_in):
    funds = [10]

    class Pay(Flow):
        @start()
        async def go(self):
            def pay():
                self.state["log"].append(f"paid {funds.pop()}")
                return "paid"

            def check(context):
                self.state["log"].append("checked")
                return bool(funds)

            async def review(context):
                self.state["log"].append("reviewed")
                await context.ask("Show it?")

            return (await user_of(pay, before_tool=check, after_tool=review).kickoff("Go")).raw, self.state["log"]

    assert await until_done(Pay(checkpoint=saved_in, log=[])) == ("paid", ["checked", "paid 10", "reviewed"])


async def test_a_branch_that_a_pause_leaves_behind_starts_nothing(saved_in):
    charges, paused = [], asyncio.Event()

    class Order(Flow):
        @start()
        async def go(self):
            async def bill():
                await paused.wait()
                await step("charge", charges.append, "card")

            branches.append(asyncio.create_task(bill()))
            await asyncio.gather(self.ask("Ship it?"), branches[-1])

    branches, flow = [], Order(checkpoint=saved_in)
    await flow.kickoff()
    paused.set()
    await asyncio.wait(branches)
    assert charges == []
    await flow.resume("yes")
    assert charges == ["card"]


async def test_a_kickoff_that_failed_gives_its_writes_and_finished_tasks_again(across_a_pause):
    async def work(flow):
        def charge():
            flow.state["log"].append("charged")
            return "ok"

        team = crew(user_of(charge), "First", "Second")
        team.tasks[1].guardrail, team.tasks[1].guardrail_max_retries = lambda output: False, 0
        try:
            await team.kickoff()
        except GuardrailError as error:
            return flow.state["log"], [output.raw for output in error.tasks_output]

    assert await across_a_pause(work, log=[]) == (["charged", "charged"], ["ok"])


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "No such file", "a.txt"),
        subprocess.CalledProcessError(1, ["git", "push"]),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        KeyError(("a", 1)),
    ],
)
async def test_a_replayed_error_is_the_one_that_was_raised(across_a_pause, error):
    calls = []

    def fail():
        calls.append(1)
        raise error

    async def work(flow):
        [caught] = await asyncio.gather(step("fail", fail), return_exceptions=True)
        return type(caught).__name__, str(caught)

    assert (await across_a_pause(work), calls) == ((type(error).__name__, str(error)), [1])


async def test_a_run_of_its_own_that_failed_and_was_worked_round_is_not_continued(across_a_pause, tmp_path):
    outage = [True]

    def primary(messages):
        if outage:
            raise LLMError("down")
        return "primary"

    async def work(flow):
        try:
            store = CheckpointConfig(tmp_path / "inner.db")
            return (await agent(primary, checkpoint=store).kickoff("Go", run_id="inner")).raw
        except LLMError:
            return "fallback"

    assert await across_a_pause(work, outage.clear) == "fallback"


async def test_a_tool_that_ended_a_kickoff_is_never_run_again_unasked(checkpoint):
    calls = []

    def charge():
        calls.append(1)
        raise FatalToolError("The line went dead.")

    class Order(Flow):
        @start()
        async def go(self):
            try:
                await user_of(charge).kickoff("Go")
            except FatalToolError:
                await step("notify", lambda: None)
                raise

    with pytest.raises(FatalToolError):
        await Order(checkpoint=checkpoint).kickoff(run_id="r")
    pending = await Order(checkpoint=checkpoint).resume("r")
    assert ([request.kind for request in pending.requests], calls) == (["unknown_outcome"], [1])


class Quote(BaseModel):
    cents: int
    url: HttpUrl


class Place(NamedTuple):
    row: int


async def test_an_edit_to_the_result_of_a_step_is_made_once(across_a_pause):
    async def work(flow):
        quote, place = await step("quote", lambda: (Quote(cents=1000, url="https://shop.test/a"), Place(7)))
        quote.cents += 500
        return quote.cents, quote.url.host, place.row

    assert await across_a_pause(work) == (1500, "shop.test", 7)


async def test_a_runs_cache_outlasts_a_pause(saved_in):
    prices = count(100, 100)
    buyer = agent(
        lambda messages: " ".join(tool_results(messages)) or ToolCall("price"),
        tool(lambda: next(prices), name="price", cache=True),
    )

    class Buy(Flow):
        @start()
        async def go(self):
            shown = await buyer.kickoff("Look")
            await self.ask(f"Pay {shown}?")
            return (await buyer.kickoff("Buy")).raw

    assert await until_done(Buy(checkpoint=saved_in)) == "100"


async def test_kickoffs_that_are_refused_take_no_turn_on_a_persisted_id(checkpoint):
    class Count(BaseModel):
        total: int = 0
        add: int = 1

    @persist(checkpoint)
    class Counter(Flow[Count]):
        @start()
        async def go(self):
            self.state.total += self.state.add if self.state.add < 10 else int(await self.ask("How many?"))
            return self.state.total

    await asyncio.gather(*(Counter().kickoff({"id": "ann"}) for _ in range(6)))
    pending = await Counter().kickoff({"id": "ann", "add": 10})
    for _ in range(4):
        with pytest.raises(ConfigurationError):
            await Counter().kickoff({"id": "ann", "add": "many"})

    assert await Counter().resume(pending, {pending.requests[0].id: "3"}) == 9
    assert await Counter().kickoff({"id": "ann", "add": 1}) == 10


async def test_what_a_method_holds_of_the_state_stays_part_of_it_when_tools_move_it(across_a_pause):
    async def work(flow):
        tickets, laps = flow.state["tickets"], 0
        anns = tickets[0]

        def triage():
            flow.state["tickets"].sort(key=lambda ticket: ticket["rank"])
            return flow.state["queue"].pop(0)

        queue = flow.state["queue"]
        while queue and laps < 10:
            laps += 1
            await user_of(triage).kickoff("Go")
        anns["reply"] = "for ann"
        return laps, [(ticket["user"], ticket.get("reply")) for ticket in tickets]

    tickets = [{"user": "ann", "rank": 2}, {"user": "bob", "rank": 1}]
    result = await across_a_pause(work, tickets=tickets, queue=["a", "b", "c"])
    assert result == (3, [("bob", None), ("ann", "for ann")])


async def test_a_lock_protects_the_state_from_parallel_tools(across_a_pause):
    lock = asyncio.Lock()

    async def work(flow):
        async def spend():
            async with lock:
                flow.state["spent"] += await asyncio.sleep(0.002, 10)
            return await asyncio.sleep(0.003, "ok")

        await user_of(*[spend] * 8).kickoff("Go")
        return flow.state["spent"]

    assert await across_a_pause(work, spent=0) == 80


async def test_a_tools_edit_is_never_made_to_another_users_row(across_a_pause):
    users = ["ann", "bob"]

    async def work(flow):
        for user in users:
            flow.state["rows"].append({"user": user})

        def fill():
            next(row for row in flow.state["rows"] if row["user"] == "ann")["secret"] = "ann's"
            return "ok"

        await user_of(fill).kickoff("Go")

    with pytest.raises(ResumeMismatchError, match=r"wrote state\.rows\[0\]\.secret"):
        await across_a_pause(work, users.reverse, rows=[])


async def test_a_number_that_a_tool_assigned_comes_back_as_it_was(across_a_pause):
    prices = count(100, 30)

    async def work(flow):
        flow.state["price"] = next(prices)
        await step("discount", lambda: flow.state.update(price=80))
        return flow.state["price"]

    assert await across_a_pause(work) == 80


async def test_a_persisted_flow_does_not_wait_for_another_kind_of_run_with_its_id(checkpoint):
    @persist(checkpoint)
    class Notes(Flow):
        @start()
        async def note(self):
            return "noted"

    async def note():
        return await Notes().kickoff({"id": "ticket-7"})

    assert (await user_of(note, checkpoint=checkpoint).kickoff("Go", run_id="ticket-7")).raw == "noted"


async def test_errors_that_a_method_has_gone_on_from_are_not_kept_alive():
    class Page:
        pass

    pages = weakref.WeakSet()

    async def poll():
        pages.add(page := Page())
        raise OSError(f"{type(page).__name__} not ready")

    class Poll(Flow):
        @start()
        async def go(self):
            for _ in range(50):
                with suppress(OSError):
                    await step("poll", poll)
            gc.collect()
            return len(pages)

    assert await Poll().kickoff() <= 2


async def test_parallel_kickoffs_end_in_the_same_order_as_before(saved_in):
    class Race(Flow):
        @start()
        async def go(self):
            gates = {name: asyncio.Event() for name in "abc"}
            gates["c"].set()

            async def model(messages):
                await gates[name := messages[-1]["content"]].wait()
                return name

            async def run(name, following):
                self.state["order"].append((await agent(model).kickoff(name)).raw)
                gates[following].set()

            await asyncio.gather(run("a", "b"), run("b", "c"), run("c", "a"))
            await self.ask(f"Send {self.state['order']}?")
            return self.state["order"]

    assert await until_done(Race(checkpoint=saved_in, order=[])) == ["c", "a", "b"]


@pytest.mark.parametrize(
    ("saved_in", "changes"), [("memory", False), ("store", False), ("store", True)], indirect=["saved_in"]
)
async def test_a_new_step_passes_a_slower_branch_whose_changed_input_is_still_refused(saved_in, changes):
    made, attempts = [], count()

    class Branching(Flow):
        @start()
        async def go(self):
            attempt = next(attempts)

            async def asking():
                await asyncio.sleep(0.05 * (not attempt))
                return await step("after", made.append, await self.ask("Go on?"))

            async def slow():
                await asyncio.sleep(0.05 * attempt)
                return await step("charge", made.append, attempt * changes)

            await asyncio.gather(asking(), slow())

    pending = await Branching(checkpoint=saved_in).kickoff()
    with pytest.raises(ResumeMismatchError, match="charge") if changes else nullcontext():
        await Branching(checkpoint=saved_in).resume(pending, {pending.requests[0].id: "yes"})
    assert made == [0, "yes"]


async def test_a_try_that_timed_out_does_not_stand_in_the_way_of_later_work(saved_in):
    asked, deadline = [], None

    async def model(messages):
        asked.append(messages)
        if len(asked) == 1:
            deadline.reschedule(0)
            await asyncio.Event().wait()
        return messages[-1]["content"]

    class Retrying(Flow):
        @start()
        async def go(self):
            nonlocal deadline
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None) as deadline:
                        first = await agent(model).kickoff("First")
                    break
            await self.ask("Go on?")
            return first.raw, (await agent(model).kickoff("Second")).raw

    pending = await Retrying(checkpoint=saved_in).kickoff()
    assert await Retrying(checkpoint=saved_in).resume(pending, {pending.requests[0].id: "yes"}) == ("First", "Second")


async def test_code_cannot_retry_its_way_past_a_changed_input(across_a_pause):
    charged, amounts = [], count(10)

    async def work(flow):
        amount = next(amounts)
        for _ in range(3):
            with suppress(Exception):
                return await step("charge", charged.append, amount)

    with pytest.raises(ResumeMismatchError):
        await across_a_pause(work)
    assert charged == [10]


async def test_the_loser_of_a_race_stays_the_loser(across_a_pause):
    asked, attempts = [], count()

    async def model(messages):
        asked.append(messages)
        await asyncio.Event().wait()

    async def work(flow):
        is_resumed = next(attempts)

        async def web():
            await (asyncio.sleep(0.1) if is_resumed else until(lambda: asked))
            return "web"

        racers = [asyncio.create_task(agent(model).kickoff("Go")), asyncio.create_task(web())]
        [winner], [loser] = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        return winner.result()

    assert await across_a_pause(work) == "web"
    assert len(asked) == 1


async def test_results_come_in_their_first_order_even_through_a_semaphore(across_a_pause):
    async def work(flow):
        slots, results = asyncio.Semaphore(2), []

        async def fetch(name):
            if name == "a":
                await until(lambda: len(results) == 3)
            return name

        async def one(name):
            async with slots:
                results.append(await step("fetch", fetch, name))

        await asyncio.gather(*map(one, "abcd"))
        return await step("join", "".join, results)

    assert await across_a_pause(work) == "bcda"
