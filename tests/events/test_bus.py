import asyncio
import contextvars
import logging
import threading
import time

import pytest

from crewrt import BaseEventListener, event_bus
from crewrt.errors import RunCancelledError
from crewrt.events import (
    BaseEvent,
    LaggedEvent,
    LLMStreamChunkEvent,
    StepCompletedEvent,
    TaskCompletedEvent,
    TaskStartedEvent,
    crewai_event_bus,
)
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, python, until


def simple(**options):
    return crew(agent(lambda messages: "ok"), **options)


def counting(to):
    return agent(ScriptedLLM([" ".join(map(str, range(to)))], stream=True))


async def test_handlers_of_each_shape_have_heard_a_run_when_it_returns():
    seen, team = [], simple()
    with crewai_event_bus.scoped_handlers():
        event_bus.on(TaskCompletedEvent)(lambda source, event: seen.append((source, event.output.raw)))

        @event_bus.on(StepCompletedEvent)
        async def any_completion(event):
            seen.append(event.type)

        await team.kickoff()
    await team.kickoff()

    assert (team.tasks[0], "ok") in seen
    assert len(seen) == 5


async def test_a_listeners_handlers_are_called_in_event_order():
    class Timer(BaseEventListener):
        order = []

        def setup_listeners(self, bus):
            bus.on(TaskStartedEvent)(lambda event: (time.sleep(0.01), self.order.append("started")))
            bus.on(TaskCompletedEvent)(lambda event: self.order.append("completed"))

    with event_bus.scoped_handlers():
        Timer()
        await crew(agent(lambda messages: "ok"), "1", "2").kickoff()
        await event_bus.flush()
    assert Timer.order == ["started", "completed"] * 2


async def test_slow_handlers_get_chunks_in_order_and_flush_waits_for_both_kinds():
    in_thread, on_loop = [], []
    with event_bus.scoped_handlers():

        @event_bus.on(LLMStreamChunkEvent)
        def slow(event):
            time.sleep(0.0015)
            in_thread.append(int(event.chunk))

        @event_bus.on(LLMStreamChunkEvent)
        async def waiting(event):
            await asyncio.sleep(0.001)
            on_loop.append(int(event.chunk))

        await counting(1000).kickoff("Go")
        await event_bus.flush()
    assert in_thread == on_loop == list(range(1000))


async def test_a_broken_or_stuck_handler_changes_nothing_for_the_run(caplog):
    release, seen = threading.Event(), []
    with event_bus.scoped_handlers():
        event_bus.on(TaskStartedEvent)(lambda event: 1 / 0)
        event_bus.on(TaskStartedEvent)(lambda event: release.wait(60))
        event_bus.on(TaskCompletedEvent)(seen.append)

        output = await simple().kickoff()

        assert (output.raw, seen) == ("ok", [])
        release.set()
        await event_bus.flush()
    assert len(seen) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_scoped_handlers_hear_only_their_own_runs_and_in_their_context():
    tenant = contextvars.ContextVar("tenant")

    async def request(name):
        seen = set()
        tenant.set(name)
        with event_bus.scoped_handlers():
            event_bus.on(BaseEvent)(lambda event: seen.add((event.run_id, tenant.get())))
            await simple().kickoff(run_id=name)
        return seen

    assert await asyncio.gather(request("a"), request("b")) == [{("a", "a")}, {("b", "b")}]


async def test_a_subscription_filters_by_class_and_run():
    async with event_bus.subscribe(TaskStartedEvent, TaskCompletedEvent, run_id="mine") as events:
        await asyncio.gather(simple().kickoff(run_id="other"), simple().kickoff(run_id="mine"))
    assert [(e.run_id, e.type) async for e in events] == [("mine", "task_started"), ("mine", "task_completed")]


async def test_a_subscriber_that_falls_behind_stalls_nobody_and_is_told():
    async with event_bus.subscribe(LLMStreamChunkEvent, buffer=10) as events:
        await counting(100).kickoff("Go")
    marker, *rest = [event async for event in events]
    assert isinstance(marker, LaggedEvent)
    assert (marker.missed, [int(event.chunk) for event in rest]) == (90, list(range(90, 100)))


async def test_a_subscription_hears_runs_on_other_threads():
    async with event_bus.subscribe(TaskCompletedEvent) as events:
        await asyncio.to_thread(simple().kickoff_sync)
        assert (await anext(events)).output.raw == "ok"


async def test_a_users_own_event_becomes_part_of_the_run():
    class Progress(BaseEvent):
        type: str = "progress"
        percent: int

    def work():
        event_bus.emit(None, Progress(percent=50))

    async with agent(ScriptedLLM([ToolCall("work"), "ok"]), work).stream("Go") as run:
        (event,) = [event async for event in run.events() if event.type == "progress"]
    assert (event.percent, event.run_id, event.path) == (50, run.run_id, "agent/tool:0.0")


async def test_the_bus_lists_and_drains_its_runs():
    async def wait(seconds: float):
        await asyncio.sleep(seconds)

    def waiting(seconds):
        return agent(ScriptedLLM([ToolCall("wait", {"seconds": seconds}), "ok"]), wait)

    quick, endless = (asyncio.create_task(waiting(s).kickoff("Go", run_id=str(s))) for s in (0.05, 120))
    await until(lambda: len(event_bus.runs()) == 2)
    assert [(run.run_id, run.name) for run in event_bus.runs()] == [("0.05", "Helper"), ("120", "Helper")]

    await event_bus.drain(timeout=1)

    assert (event_bus.runs(), (await quick).raw, event_bus.cancel("120")) == ([], "ok", False)
    with pytest.raises(RunCancelledError):
        await endless


def test_on_wants_an_event_class():
    with pytest.raises(TypeError, match="event class"):
        event_bus.on(lambda event: None)


async def test_logs_are_silent_until_turned_on_and_hold_no_content(caplog, capfd):
    await simple().kickoff()
    assert (caplog.text, tuple(capfd.readouterr())) == ("", ("", ""))

    caplog.set_level(logging.INFO, "crewrt")
    await crew(agent(lambda messages: "private answer"), "private prompt").kickoff(run_id="r1")

    assert "event=task_completed run_id=r1" in caplog.text
    assert "private" not in caplog.text


async def test_verbose_prints_progress_once_on_any_console():
    program = """
from tests.builders import *
from crewrt.testing import *
def look(word: str): return "found"
llm = ScriptedLLM([ToolCall("look", {"word": "bee"}), "\\u8702 \\u2192 \\x1b[2Jhoney"])
crew(agent(llm, look, verbose=True), "Study", verbose=2).kickoff_sync()
"""
    code, out, err = await python("-c", program, PYTHONIOENCODING="ascii")
    assert (code, err) == (0, "")
    assert [out.count(part) for part in ("Task 1: Study", "look(word='bee')", "found", "honey", "\x1b")] == [1] * 4 + [
        0
    ]


async def test_events_emitted_outside_a_run_reach_an_async_handler_in_order():
    seen = []
    with event_bus.scoped_handlers():

        @event_bus.on(BaseEvent)
        async def hear(event):
            await asyncio.sleep(0.001 * (event.seq % 3))
            seen.append(event.seq)

        for number in range(20):
            event_bus.emit(None, BaseEvent(seq=number))
        await event_bus.flush()
    assert seen == list(range(20))
