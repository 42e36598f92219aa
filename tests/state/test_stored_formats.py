"""Stores that released versions wrote must open, whole, for ever.

The files in fixtures/format_1 are never regenerated. For a new format, add a folder with the `write_` functions.
"""

import asyncio
import shutil
from contextlib import suppress
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

from crewrt import (
    Agent,
    CheckpointConfig,
    Crew,
    HumanFeedbackPending,
    JsonProvider,
    Result,
    RuntimeState,
    Session,
    SqliteProvider,
    Task,
    tool,
)
from crewrt.flow import Flow, human_feedback, listen, start
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import ROOT, tool_results

LOOK, REFUND = ToolCall("look_up", {"order": "Å1"}), ToolCall("refund", {"cents": 500})


class Verdict(BaseModel):
    refunded: bool


def look_up(order: str) -> str:
    """Find an order."""
    return f"{order} → late"


def support(script, checkpoint, *, delay=0):
    @tool(requires_approval=True)
    async def refund(cents: int) -> str:
        """Refund an order."""
        await asyncio.sleep(delay)
        return f"refunded {cents}"

    llm = ScriptedLLM(script)
    agent = Agent(role="Support", goal="Help with {order}", backstory="Fair.", llm=llm, tools=[look_up, refund])
    tasks = [
        Task(name="study", description="Study {order}", expected_output="Notes", agent=agent),
        Task(description="Settle it", expected_output="A verdict", agent=agent, output_pydantic=Verdict),
    ]
    return Crew(name="support", agents=[agent], tasks=tasks, checkpoint=checkpoint)


async def write_runs(checkpoint):
    script = [LOOK, "It is late.", REFUND, '{"refunded": true}']
    for run_id, approve, delay in [("done", True, 0), ("paused", None, 0), ("cut-off", True, 60)]:
        run = support(script, checkpoint, delay=delay).kickoff(
            {"order": "Å1"}, run_id=run_id, confirmation_handler=lambda *args, approve=approve: approve
        )
        with suppress(HumanFeedbackPending, TimeoutError):
            await asyncio.wait_for(run, 1)
    await (await RuntimeState.load(checkpoint, "done")).fork("crew/task:1", run_id="fork").restore(checkpoint)


@pytest.fixture(params=[("runs.db", SqliteProvider), ("json", JsonProvider)], ids=["sqlite", "json"])
def stored(request, tmp_path):
    name, provider = request.param
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", tmp_path / "old")
    return CheckpointConfig(tmp_path / "old" / name, provider=provider())


async def test_format_1_lists_and_resumes(stored):
    statuses = {run.run_id: run.status for run in await stored.list_runs(name="support")}
    assert statuses == {"done": "completed", "paused": "paused", "cut-off": "cancelled", "fork": "paused"}

    done = await support([], stored).resume("done")
    assert (done.pydantic, done.token_usage.successful_requests) == (Verdict(refunded=True), 4)
    assert tool_results(done.tasks_output[0].messages) == ["Å1 → late"]

    [request] = await stored.requests("paused")
    paused = await support(['{"refunded": true}'], stored).resume("paused", {request.id: True})
    assert tool_results(paused.tasks_output[1].messages) == ["refunded 500"]

    cut_off = await support(['{"refunded": true}'], stored).resume(
        "cut-off", human_input_provider=lambda r: Result("ok")
    )
    assert tool_results(cut_off.tasks_output[1].messages) == ["ok"]

    fork = await support(['{"refunded": false}'], stored).resume("fork")
    assert [task.raw for task in fork.tasks_output] == ["It is late.", '{"refunded":false}']


class Ledger(BaseModel):
    total: Decimal = Decimal(0)
    days: set[date] = set()


class Billing(Flow[Ledger]):
    @start()
    @human_feedback("Send it?", emit=["send"])
    async def add_up(self):
        self.state.total += Decimal("1.50")
        self.state.days.add(date(2030, 1, 2))
        return Verdict(refunded=False)

    @listen("send")
    async def send(self, result):
        return result.output, self.state.total, self.state.days


async def write_flow_and_session(checkpoint):
    await Billing(checkpoint=checkpoint).kickoff(run_id="flow")
    session = Session("session", store=checkpoint)
    await session.set("day", date(2030, 1, 2))
    await Agent(name="Helper", llm=ScriptedLLM(["Hello"])).kickoff("Hi", session=session)


async def test_a_flow_and_a_session_of_format_1_go_on(stored):
    flow = await Billing.from_pending("flow", stored)
    assert await flow.resume("send") == (Verdict(refunded=False), Decimal("1.50"), {date(2030, 1, 2)})

    session = Session("session", store=stored)
    await Agent(name="Helper", llm=ScriptedLLM(["Bye"])).kickoff("Again", session=session)
    assert [message["content"] for message in await session.main.transcript()] == ["Hi", "Hello", "Again", "Bye"]
    assert (await session.get("day"), session.token_usage.successful_requests) == (date(2030, 1, 2), 2)
