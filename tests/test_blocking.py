"""The detector that watches every test for blocking calls on the loop."""

import time
from pathlib import Path

from crewrt import event_bus
from crewrt.events import LLMCallStartedEvent
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent


async def test_sync_code_that_a_run_calls_on_the_loop_is_found(detector):
    def receiver(event):
        time.sleep(0)
        Path("missing").exists()

    receiver.order = 0
    detach = event_bus.attach(receiver, LLMCallStartedEvent)
    try:
        await agent(ScriptedLLM(["Hello"])).kickoff("Hi")
    finally:
        detach()

    assert [found.split()[0] for found in detector.take()] == ["time.sleep", "os.stat"]


async def test_neither_a_thread_nor_a_users_own_async_code_is_blamed(detector):
    def in_thread() -> None:
        """Block a thread."""
        time.sleep(0)

    async def on_loop() -> None:
        """Block the loop."""
        time.sleep(0)

    llm = ScriptedLLM([ToolCall("in_thread"), ToolCall("on_loop"), "Done"])
    await agent(llm, in_thread, on_loop).kickoff("Hi")

    assert detector.take() == []
