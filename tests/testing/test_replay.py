import pytest

from crewrt import Agent
from crewrt.hooks import after_llm_call
from crewrt.testing import ReplayLLM, ScriptedLLM
from tests.builders import chunks_of


@pytest.mark.parametrize("drafts", [False, True])
async def test_a_hook_hears_a_replayed_reply_but_does_not_edit_it_twice(checkpoint, drafts):
    heard = []

    @after_llm_call
    def sign(context):
        heard.append(context.response)
        return f"{context.response} -- Acme"

    await Agent(name="A", llm=ScriptedLLM(["Hi"]), checkpoint=checkpoint).kickoff("Go", run_id="r")
    agent = Agent(name="A", llm=await ReplayLLM.load(checkpoint, "r"), checkpoint=checkpoint)

    _, output = await chunks_of(run := agent.stream("Go", run_id="again", drafts=drafts))

    assert output.raw == run.get_full_text() == (await agent.resume("again")).raw == "Hi -- Acme"
    assert heard == ["Hi", "Hi -- Acme"]
