import pytest
from pydantic import BaseModel

from crewrt import Converter, Crew, LLMError, LLMGuardrail, Task
from crewrt.errors import ConfigurationError, GuardrailError
from crewrt.testing import ScriptedLLM
from tests.builders import agent, chunks_of


class Score(BaseModel):
    value: int


def guarded(llm, *, checkpoint=None, **options):
    return Crew(tasks=[Task(description="Go", agent=agent(llm), **options)], checkpoint=checkpoint)


async def no_secrets(output):
    return ("SECRET" not in output.raw, output if "SECRET" not in output.raw else "Leave the secret out.")


async def test_a_rejected_answer_is_retried_in_context_and_never_streamed(heard):
    llm = ScriptedLLM(["notes", "a SECRET", "clean text"])
    worker = agent(llm)
    tasks = [Task(description="1", agent=worker), Task(description="2", agent=worker, guardrail=no_secrets)]

    chunks, _ = await chunks_of(Crew(tasks=tasks).stream())

    _, request, draft, objection = (message["content"] for message in llm.requests[2].messages)
    assert ("notes" in request, draft, "Leave the secret out." in objection) == (True, "a SECRET", True)
    assert [(chunk.type, chunk.content) for chunk in chunks] == [("text", "notes"), ("text", "clean text")]
    assert [(e.success, e.retry_count) for e in heard if e.type == "llm_guardrail_completed"] == [(False, 0), (True, 1)]


async def test_drafts_are_shown_on_request_and_withdrawn():
    team = guarded(ScriptedLLM(["SECRET", "ok"]), guardrails=[no_secrets, lambda output: (True, output.raw.upper())])
    chunks, _ = await chunks_of(team.stream(drafts=True))
    assert [chunk.content or chunk.type for chunk in chunks] == ["SECRET", "reset", "ok", "reset", "OK"]


async def test_a_chain_passes_results_on_and_is_checked_whole_after_a_retry():
    chain = [no_secrets, lambda output: (True, output.raw.strip()), lambda output: output.raw == "third"]
    assert (await guarded(ScriptedLLM(["first", "SECRET", " third "]), guardrails=chain).kickoff()).raw == "third"


async def test_retries_are_bounded():
    llm = ScriptedLLM(["SECRET"] * 9)
    with pytest.raises(GuardrailError, match=r"no_secrets rejected 4 answers.*Leave the secret out") as raised:
        await agent(llm, guardrail=no_secrets).kickoff("Go")
    assert (len(llm.requests), raised.value.raw) == (4, "SECRET")
    with pytest.raises(GuardrailError, match="rejected 1 answers"):
        await guarded(llm, guardrail=no_secrets, max_retries=0).kickoff()


@pytest.mark.parametrize("value", [{"value": 9}, Score(value=9), '{"value": 9}'])
async def test_a_replacement_is_structured_again(value):
    team = guarded(ScriptedLLM(['{"value": 1}']), output_pydantic=Score, guardrail=lambda output: (True, value))
    assert (await team.kickoff()).pydantic == Score(value=9)


async def test_a_plain_language_rule_is_judged_and_an_unreadable_verdict_is_no_pass():
    llm = ScriptedLLM(["long", '{"valid": false, "feedback": "Too long."}', "mid", "Sure!", "short", '{"valid": true}'])
    output = await guarded(llm, guardrail="Keep it short").kickoff()
    assert (output.raw, output.tasks_output[0].token_usage.successful_requests) == ("short", 6)
    assert "Too long." in llm.requests[2].messages[-1]["content"]

    judge = ScriptedLLM(['{"valid": true}'])
    await guarded(ScriptedLLM(["a"]), guardrail=LLMGuardrail("Be kind", llm=judge)).kickoff()
    assert "Be kind" in judge.requests[0].messages[1]["content"]


async def test_a_guardrail_still_applies_after_a_resume_and_is_not_asked_twice(checkpoint):
    seen = []
    llm = ScriptedLLM(["bad", LLMError("down"), "worse", "good"])

    def build():
        return guarded(llm, checkpoint=checkpoint, guardrail=lambda o: seen.append(o.raw) or o.raw == "good")

    with pytest.raises(LLMError):
        await build().kickoff(run_id="r")
    assert ((await build().resume("r")).raw, seen) == ("good", ["bad", "worse", "good"])


@pytest.mark.parametrize(
    ("guardrail", "error"), [(lambda o: 1 / 0, ZeroDivisionError), (lambda o: None, ConfigurationError)]
)
async def test_a_broken_guardrail_passes_nothing(guardrail, error):
    with pytest.raises(error):
        await guarded(ScriptedLLM(["a"]), guardrail=guardrail).kickoff()


async def test_an_output_converter_replaces_parsing_and_may_reject():
    options = {"output_pydantic": Score, "output_converter": lambda text: {"value": int(text)}}
    assert (await guarded(ScriptedLLM(["seven", "7"]), **options).kickoff()).pydantic == Score(value=7)
    assert (await guarded(ScriptedLLM(["a"]), output_converter=lambda text: {"t": text}).kickoff()).json == '{"t":"a"}'


async def test_a_converter_class_gets_what_did_not_parse():
    class Counts(Converter):
        def to_pydantic(self):
            return self.model(value=len(self.text))

    assert (await guarded(ScriptedLLM(["four"]), output_json=Score, converter_cls=Counts).kickoff())["value"] == 4
    output = await guarded(ScriptedLLM(["x", '{"value": 2}']), output_pydantic=Score, converter_cls=Converter).kickoff()
    assert (output["value"], output.token_usage.successful_requests) == (2, 2)


@pytest.mark.parametrize("option", ["output_pydantic", "output_json"])
async def test_an_edit_to_the_structure_reaches_the_text_and_survives_a_resume(checkpoint, option):
    def mask(output):
        setattr(output.pydantic, "value", 0) if output.pydantic else output.json_dict.update(value=0)
        return True, output

    team = guarded(ScriptedLLM(['{"value": 123}']), guardrail=mask, checkpoint=checkpoint, **{option: Score})
    outputs = [await team.kickoff(run_id="r"), await team.resume("r")]
    assert [(output.raw, output["value"]) for output in outputs] == [('{"value":0}', 0)] * 2


@pytest.mark.parametrize("listed", ["b", "ab", "ba"])
@pytest.mark.parametrize("on_task", [True, False])
async def test_a_single_guardrail_runs_once_and_before_the_list(listed, on_task):
    marks = {letter: lambda output, letter=letter: (True, output.raw + letter) for letter in "ab"}
    llm, options = ScriptedLLM(["-"]), {"guardrail": marks["a"], "guardrails": [marks[letter] for letter in listed]}
    output = await (guarded(llm, **options).kickoff() if on_task else agent(llm, **options).kickoff("Go"))
    assert output.raw == "-ab"


async def test_a_guardrail_changes_the_stream_and_a_kickoff_callback_only_the_result():
    team = guarded(ScriptedLLM(["a SECRET"]), guardrail=lambda output: (True, "a ***"))
    team.after_kickoff_callbacks = [lambda output: output.raw + "!"]
    chunks, result = await chunks_of(team.stream())
    assert ([chunk.content for chunk in chunks], result) == (["a ***"], "a ***!")
