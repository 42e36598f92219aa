"""Random methods give the same result, state, usage and calls whether or not they pause at each request."""

import asyncio
import random
from itertools import count

import pytest

from crewrt import CheckpointConfig, HumanFeedbackPending, Session, step, tool
from crewrt.flow import Flow, start
from crewrt.testing import ToolCall
from tests.builders import agent, crew, tool_results

LEAVES = ["step", "agent", "approval", "crew", "failure", "hook", "session", "question", "batch", "plain"]
BRANCHES = ["sequence", "gather", "tool", "flow"]
HOOKS = ["before_model", "after_model", "before_tool", "after_tool"]


def program(dice, numbers, depth):
    kind = dice.choice(LEAVES + BRANCHES * 2 if depth else LEAVES)
    parts = [program(dice, numbers, depth - 1) for _ in range(dice.randint(2, 3))] if kind in BRANCHES else []
    return kind, next(numbers), parts, dice.random() / 300


class Interpreter:
    def __init__(self, top, calls):
        self.top, self.calls = top, calls

    async def each(self, flow, parts):
        return [await self.run(flow, part) for part in parts]

    async def run(self, flow, node):
        kind, number, parts, seconds = node

        async def work():
            self.top.state["log"].append(await asyncio.sleep(seconds, number))
            result = f"{number} {await self.each(flow, parts)}"
            self.calls.append(f"work {number}")
            self.top.state["log"].append(number)
            self.top.state["count"] += 1
            return result

        async def model(messages):
            self.calls.append(f"model {number} {len(messages)}")
            return "".join(tool_results(messages)) or ToolCall("work")

        async def hook(context):
            await context.ask(f"Hook {number}?")

        def fail():
            self.calls.append(f"failure {number}")
            raise ValueError(number)

        class Inner(Flow):
            @start()
            async def go(inner):
                return await self.each(inner, parts)

        hooks = {HOOKS[number % 4]: hook} if kind == "hook" else {}
        helper = agent(model, tool(work, requires_approval=kind == "approval"), role=f"Helper {number}", **hooks)
        match kind:
            case "step":
                return await step(f"step {number}", work)
            case "failure":
                [error] = await asyncio.gather(step(f"failure {number}", fail), return_exceptions=True)
                return repr(error), await step(f"instead {number}", work)
            case "crew":
                return (await crew(helper, task_callback=lambda _: self.top.state["log"].append(-number)).kickoff()).raw
            case "session":
                await helper.kickoff("Go", session=(session := Session()))
                return len(session.history)
            case "question":
                return await flow.ask(f"Question {number}?")
            case "batch":
                return [output.raw for output in await helper.kickoff_for_each(["a", "b", "a"])]
            case "plain":
                return self.top.state["log"].append(await asyncio.sleep(seconds, number))
            case "sequence":
                return await self.each(flow, parts)
            case "gather":
                return await asyncio.gather(*(self.run(flow, part) for part in parts))
            case "flow":
                return await Inner().kickoff({"number": number})
        return (await helper.kickoff("Go", context={"user": number})).raw


async def outcome(parts, **settings):
    calls = []

    class Top(Flow):
        @start()
        async def go(self):
            return await Interpreter(self, calls).each(self, parts)

    flow = Top(log=[], count=0, **settings)
    result = await flow.kickoff()
    while isinstance(result, HumanFeedbackPending):
        flow = Top(**settings)
        result = await flow.resume(result, {result.requests[-1].id: True})
    return result, sorted(flow.state["log"]), flow.state["count"], flow.token_usage, sorted(calls)


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 400))])
async def test_pauses_change_nothing(seed, tmp_path):
    dice, numbers = random.Random(seed), count(1)
    parts = [program(dice, numbers, 2) for _ in range(2)]

    unbroken = await outcome(parts, human_input_provider=lambda request: True)

    assert await outcome(parts) == unbroken
    assert await outcome(parts, checkpoint=CheckpointConfig(tmp_path / "runs.db")) == unbroken
