"""A method that pauses runs again from its top. Whatever it started must then come out as it did before."""

import asyncio
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

import pytest

from crewrt import CheckpointConfig, LLMError, Session, ToolContext, step
from crewrt.errors import ResumeMismatchError, RunConflictError
from crewrt.flow import Flow, listen, persist, start
from crewrt.testing import ToolCall
from tests.builders import agent, crew, tool_results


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


async def test_a_context_may_change_unless_it_is_all_that_tells_kickoffs_apart(across_a_pause):
    tokens, banker = count(), user_of(balance)

    def work_for(*users):
        async def work(flow):
            return [(await banker.kickoff("Go", context={"user": user, "token": next(tokens)})).raw for user in users]

        return work

    assert await across_a_pause(work_for("ann")) == ["ann's balance"]
    with pytest.raises(ResumeMismatchError, match="another's result"):
        await across_a_pause(work_for("ann", "bob"))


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
