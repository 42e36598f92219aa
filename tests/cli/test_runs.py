import asyncio
import json
import re

import pytest
from click.testing import CliRunner

from crewrt import HumanFeedbackPending, RuntimeState, tool
from crewrt.cli import main
from tests.builders import agent, crew, tool_results
from tests.model_server import Chat


@pytest.fixture
def runs(checkpoint):
    async def run(*arguments, code=0):
        result = await asyncio.to_thread(CliRunner().invoke, main, ["runs", *arguments, "--store", checkpoint.location])
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
async def paused(server, checkpoint):
    @tool(requires_approval=True)
    def refund(cents: int):
        return f"refunded {cents}"

    server.script("first", Chat(calls=[("refund", {"cents": 500})]), "done")
    team = crew(agent(server.llm(), refund), "One", "Two", name="support\x1b[2J", checkpoint=checkpoint)
    with pytest.raises(HumanFeedbackPending):
        await team.kickoff(run_id="ticket-7")
    return team


async def test_list_and_show(runs, paused):
    assert re.search(r"ticket-7 +paused +crew +support\[2J", await runs("list"))
    assert json.loads(await runs("list", "--status", "completed", "--json")) == []

    shown = await runs("show", "ticket-7")

    assert "Run ticket-7: paused, 30 tokens" in shown
    assert re.search(r"\n      llm:0 +openai/test +done +\d+\.\d\ds +15\n", shown)
    assert re.search(r"\n      tool:0\.0 +refund +paused *\n        approval +approval +waiting", shown)
    assert 'refund {"cents": 500}' in shown
    assert RuntimeState.from_json(await runs("show", "ticket-7", "--json")).requests[0].tool_name == "refund"
    assert "no run 'nope'" in await runs("show", "nope", code=1)


@pytest.mark.parametrize(
    ("options", "told"),
    [(["--approve"], "refunded 500"), (["--deny", "Late"], "Late"), (["--arguments", '{"cents": 1}'], "refunded 1")],
)
async def test_an_answer_is_kept_for_the_next_resume(runs, paused, options, told):
    assert "takes True, False" in await runs("answer", "ticket-7", "--text", "yes", code=1)
    assert "Give one of" in await runs("answer", "ticket-7", code=2)

    await runs("answer", "ticket-7", *options)

    assert "paused" in await runs("list")
    assert told in tool_results((await paused.resume("ticket-7")).tasks_output[1].messages)[0]


async def test_prune_spares_a_paused_run_and_delete_does_not(runs, paused):
    assert "Deleted 0" in await runs("prune", "--days", "0")
    await runs("delete", "ticket-7")
    assert await runs("list") == "None.\n"
