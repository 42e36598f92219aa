from datetime import datetime

import pytest
from pydantic import BaseModel

from crewrt import Agent, BaseLLM, Crew, Fingerprint, LiteAgent, LiteAgentOutput, LLMError, SecurityConfig, Task
from crewrt.testing import ScriptedLLM
from tests.builders import agent, crew


async def sent(text="Go", **options):
    llm = ScriptedLLM(["ok"])
    await agent(llm, **options).kickoff(text)
    return [(message["role"], message["content"]) for message in llm.requests[0].messages]


async def test_without_a_system_role_the_persona_opens_the_first_message():
    history = [{"role": "system", "content": "Extra"}, {"role": "user", "content": "Go"}]
    assert await sent(history, use_system_prompt=False) == [
        ("user", "You are Helper.\nKind.\nYour goal: Help\n\nExtra\n\nGo")
    ]


async def test_templates_wrap_the_prompts_and_user_text_stays_text():
    system, user = await sent(
        "Say {role} {{ .Prompt }}",
        system_template="<s>{{ .System }}</s> {goal}",
        prompt_template="<u>{{.Prompt}}</u>",
        response_template="<a>{{ .Response }}</a>",
    )
    assert system == ("system", "<s>You are Helper.\nKind.\nYour goal: Help</s> Help")
    assert user == ("user", "<u>Say {role} {{ .Prompt }}</u>\n<a>")


async def test_the_date_is_injected_and_stays_the_same_on_resume(checkpoint):
    llm = ScriptedLLM([LLMError("down"), "ok"])
    helper = agent(llm, inject_date=True, date_format="%Y %f", checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await helper.kickoff("Go", run_id="r")
    await helper.resume("r")
    assert llm.requests[0].messages == llm.requests[1].messages
    assert f"Current date: {datetime.now().year} " in llm.requests[0].messages[1]["content"]


async def test_markdown_structured_inputs_and_the_trigger_payload():
    llm = ScriptedLLM(["a", "b", "c"])
    worker = agent(llm)
    tasks = [
        Task(description="{data}", agent=worker, markdown=True),
        Task(description="2", agent=worker),
        Task(description="3", agent=worker, allow_crewai_trigger_context=True),
    ]
    await Crew(tasks=tasks).kickoff({"data": {"a": [1, None, True]}, "crewai_trigger_payload": "PAYLOAD"})

    prompts = [request.messages[1]["content"] for request in llm.requests]
    assert prompts[0].startswith("{'a': [1, None, True]}")
    assert [("PAYLOAD" in text, "Markdown" in text) for text in prompts] == [
        (True, True),
        (False, False),
        (True, False),
    ]


def test_config_supplies_fields_and_a_keyword_wins():
    helper = Agent(config={"role": "A", "goal": "G", "max_iter": 2}, role="B", goal=None, tools=None, verbose=2)
    assert (helper.role, helper.goal, helper.max_iter, helper.verbose) == ("B", "G", 2, True)


def test_deprecated_fields_are_accepted_and_one_that_cannot_be_honoured_says_so():
    Agent(role="A", allow_code_execution=False, code_execution_mode="safe", multimodal=True)
    with pytest.warns(UserWarning, match="does not run code") as caught:
        Agent(role="A", allow_code_execution=True)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Did you mean 'markdown'"):
        Task(description="d", markdowns=True)


async def test_events_carry_the_fingerprint_of_their_source(heard):
    fingerprint = Fingerprint.generate("research-agent", {"version": "1"})
    team = crew(agent(lambda messages: "ok", security_config=SecurityConfig(fingerprint=fingerprint)))
    await team.kickoff()

    assert fingerprint == Fingerprint.generate("research-agent") != Fingerprint.generate()
    assert [(event.source_type, event.source_fingerprint) for event in heard[:3]] == [
        ("crew", team.fingerprint.uuid_str),
        ("task", team.tasks[0].fingerprint.uuid_str),
        ("agent", fingerprint.uuid_str),
    ]
    assert heard[3].fingerprint_metadata == {"version": "1"}


async def test_a_lite_agent_on_a_base_llm(heard):
    class Mine(BaseLLM):
        def call(self, messages, tools=None, callbacks=None, available_functions=None):
            return f"from {self.model}"

    output = await LiteAgent(role="Lite", llm=Mine(model="mine"), max_iterations=2).kickoff_async("Go")

    assert isinstance(output, LiteAgentOutput)
    assert (output.raw, output.agent_role, output.usage_metrics.successful_requests) == ("from mine", "Lite", 1)
    assert heard[0].type == "lite_agent_execution_started"


async def test_a_system_template_with_no_slot_replaces_only_the_persona():
    class Count(BaseModel):
        zebras: int

    llm = ScriptedLLM(['{"zebras": 1}'])
    helper = agent(llm, system_template="Be {role}.", instructions=lambda: "Never refund.", response_format=Count)
    await helper.kickoff("Go")

    system = llm.requests[0].messages[0]["content"]
    assert system.startswith("Be Helper.\nNever refund.\n")
    assert ("zebras" in system, "Kind." in system) == (True, False)
    assert (await sent(system_template="Be {role}."))[0] == ("system", "Be Helper.")
