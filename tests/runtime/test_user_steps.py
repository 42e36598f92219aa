import io
from contextlib import suppress

import pytest

from crewrt import HumanFeedbackPending, ToolContext, step, tool
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, python


async def across_a_pause(work, checkpoint):
    async def act(context: ToolContext):
        result = await work()
        await context.ask("Go on?")
        return result

    helper = agent(ScriptedLLM([ToolCall("act")]), tool(act, result_as_answer=True), checkpoint=checkpoint)
    with pytest.raises(HumanFeedbackPending) as paused:
        await helper.kickoff("Go")
    return (await helper.resume(paused.value, {paused.value.requests[0].id: "yes"})).raw


@pytest.mark.parametrize("saved", [True, False])
async def test_a_step_that_failed_and_was_retried_is_not_run_again(saved):
    attempts = []

    def flaky():
        attempts.append(1)
        return ["cart"] if len(attempts) > 1 else 1 / 0

    async def work():
        for _ in range(2):
            with suppress(ZeroDivisionError):
                cart = await step("fetch", flaky)
                cart.append("shipping")
                return cart

    assert (await across_a_pause(work, saved), len(attempts)) == ('["cart","shipping"]', 2)


async def test_arguments_are_never_consumed_and_opaque_ones_are_refused():
    for argument in (io.StringIO("text"), iter("ab"), object()):
        with pytest.raises(ConfigurationError, match="Pass plain data"):
            await step("use", print, argument)


async def test_a_set_is_the_same_argument_in_another_process():
    program = """
import sys
from tests.builders import *
from crewrt import *
from crewrt.testing import *
async def act(context: ToolContext):
    await step("tag", lambda tags: print("ran"), set("abcdefgh"))
    await context.ask("?")
helper = agent(lambda messages: ToolCall("act"), act, checkpoint=True)
try:
    helper.resume_sync("r") if sys.argv[1:] else helper.kickoff_sync("Go", run_id="r")
except HumanFeedbackPending:
    print("paused")
"""
    assert (await python("-c", program, PYTHONHASHSEED="1"))[1] == "ran\npaused\n"
    assert (await python("-c", program, "resume", PYTHONHASHSEED="2"))[1] == "paused\n"
