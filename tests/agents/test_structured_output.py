from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr, model_validator

from crewrt import Crew, Task
from crewrt.errors import ConfigurationError, GuardrailError, OutputValidationError
from crewrt.testing import ScriptedLLM
from tests.builders import agent
from tests.model_server import Chat

GOOD = '{"text": "use ``` and {x}", "stars": 5}'


class Review(BaseModel):
    text: str
    stars: int


EXPECTED = Review(text="use ``` and {x}", stars=5)


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"```json\n{GOOD}\n```",
        f"```json\n{GOOD}",
        f"Here [1] is {{the}} review: {GOOD} Enjoy!",
        f'<think>Maybe {{"text": "draft", "stars": 1}}</think>{GOOD}',
        f'Like {{"text": "example", "stars": 0}}, so: {GOOD}',
    ],
)
async def test_json_is_found_without_another_call(reply):
    output = await agent(ScriptedLLM([reply])).kickoff("Go", response_format=Review)
    assert output.pydantic == Review.model_validate_json(output.raw) == EXPECTED


async def test_a_part_of_a_cut_off_answer_does_not_pass_as_the_answer():
    class Thread(BaseModel):
        title: str = ""
        posts: list[Review] = []

    cut_off = f'{{"title": "Bees", "posts": [{GOOD}, {{"text": "hal'
    with pytest.raises(OutputValidationError):
        await agent(ScriptedLLM([cut_off]), max_output_retries=0).kickoff("Go", response_format=Thread)


async def test_the_model_is_told_what_was_wrong_and_the_stream_withdraws_it():
    llm = ScriptedLLM(['{"text": "a"}', GOOD])
    async with agent(llm, response_format=Review).stream("Go") as run:
        assert "reset" in [chunk.type async for chunk in run]
    assert "stars: Field required" in llm.requests[1].messages[-1]["content"]
    assert run.get_full_text() == GOOD


async def test_asking_again_is_bounded_and_the_error_holds_the_text():
    llm = ScriptedLLM(["no", "never", '{"a": ' * 100_000])
    with pytest.raises(OutputValidationError, match="in 3 tries") as raised:
        await agent(llm).kickoff("Go", response_format=Review)
    assert raised.value.raw.startswith('{"a": {"a"')


async def test_a_schema_is_never_enforced_beside_tools(server):
    def like_vllm(body):
        if "response_format" in body:
            return GOOD
        return "Five stars" if body["messages"][-1]["role"] == "tool" else Chat(calls=[("look", {})])

    def look():
        return "5"

    output = await agent(server.script(like_vllm).llm(), look).kickoff("Go", response_format=Review)

    assert output.pydantic == EXPECTED
    assert [("tools" in r, "response_format" in r) for r in server.requests] == [(True, False)] * 2 + [(False, True)]


async def test_a_task_fills_pydantic_or_json_dict():
    worker = agent(ScriptedLLM([GOOD, GOOD]))
    tasks = [Task(description="Go", agent=worker, **{option: Review}) for option in ("output_pydantic", "output_json")]

    output = await Crew(tasks=tasks).kickoff()

    first, second = output.tasks_output
    assert (first.pydantic, first.json_dict, first["stars"]) == (EXPECTED, None, 5)
    assert (second.pydantic, output.json_dict, output["stars"]) == (None, EXPECTED.model_dump(), 5)
    assert first.model_dump()["pydantic"] == first.to_dict() == output.to_dict()
    with pytest.raises(ConfigurationError, match="Keep one"):
        Task(description="Go", output_pydantic=Review, output_json=Review)


class Risks(BaseModel):
    risks: list[str] = []


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        (Review, f'The format is {GOOD}. Mine: {{"text": "a", "stars": "many"}}'),
        (Review, f'Draft: {GOOD}. No, wait: {{"text": "a", "stars": 1,}} Done.'),
        (Review, f'Draft: {GOOD}. No, wait: {{"te'),
        (Review, f'Draft: {GOOD}. No, wait: {{"text": "a", "stars": '),
        (Review, f'Draft: {GOOD}. Mine: {{"text": "Called "the best" one", "stars": 1}}'),
        (Review, f'Draft: {GOOD}. Mine: {{"text": "a", "stars": .8}}'),
        (Review, f'{{"title": "The "big" one", "part": {GOOD}}}'),
        (Risks, '{"properties": {"risks": ["fire"]}}'),
        (Risks, 'It may be {}, but here: {"risks": "fire"}'),
    ],
)
async def test_an_example_or_a_draft_does_not_stand_in_for_a_bad_answer(model, reply):
    with pytest.raises(OutputValidationError):
        await agent(ScriptedLLM([reply]), max_output_retries=0).kickoff("Go", response_format=model)


@pytest.mark.parametrize(
    ("reply", "risks"),
    [
        ('{"risks": ["fire"]} With none it would be {}.', ["fire"]),
        ('{"risks": ["fire"]} See [1] and {"source": 2}.', ["fire"]),
        ("```json\n{ }\n```", []),
        ('{"risks": ["fire"]} Source: {"risks": 2, "url": "u"}', ["fire"]),
        ('{"risks": ["fire"]} It has the form {"risks": [str]}.', ["fire"]),
        ("None found [1]. {}", []),
        ('Ages [30-40], as {"risks": [str]}. "Answer": {"risks": ["fire"]}', ["fire"]),
        ("{}", []),
    ],
)
async def test_json_after_the_answer_that_is_about_something_else_is_passed_over(reply, risks):
    assert (await agent(ScriptedLLM([reply])).kickoff("Go", response_format=Risks)).pydantic.risks == risks


async def test_output_json_takes_a_list():
    task = Task(description="Go", agent=agent(ScriptedLLM(["[1]"])), output_json=RootModel[list[int]])
    assert (await Crew(tasks=[task]).kickoff()).json == "[1]"


class Invoice(BaseModel):
    note: str
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
    score: int = Field(0, exclude=True)
    name: str = Field("", serialization_alias="fullName")
    key: SecretStr


def edit_in_place(output):
    output.pydantic.note = "new"
    return True, output


def edit_and_return(output):
    edit_in_place(output)
    return output


@pytest.mark.parametrize(
    ("of_task", "of_crew"),
    [
        ({"guardrail": edit_in_place}, {}),
        ({"guardrail": lambda output: (True, output.pydantic.model_copy(update={"note": "new"}))}, {}),
        ({"guardrail": lambda output: (True, output.raw.replace("old", "new"))}, {}),
        ({"callback": edit_in_place}, {}),
        ({}, {"after_kickoff_callbacks": [edit_and_return, lambda output: output]}),
    ],
)
async def test_an_edit_to_one_field_leaves_the_others_as_they_were(checkpoint, of_task, of_crew):
    reply = '{"note": "old", "cents": 5, "score": 9, "name": "Ann", "key": "k"}'
    task = Task(description="Go", agent=agent(lambda messages: reply), output_pydantic=Invoice, **of_task)
    team = Crew(tasks=[task], **of_crew)

    outputs = [await team.kickoff(), await team.kickoff(run_id="r", checkpoint=checkpoint)]
    outputs.append(await team.resume("r", checkpoint=checkpoint))

    assert [output.pydantic for output in outputs] == [Invoice.model_validate_json(reply.replace("old", "new"))] * 3


class Quote(BaseModel, extra="allow"):
    count: int = Field(le=1000)
    total: int = 0
    buyer: str = Field(serialization_alias="buyerName")

    @model_validator(mode="after")
    def add_up(self):
        self.total = self.count * 10
        return self


@pytest.mark.parametrize("count", [2, 2000])
async def test_what_a_guardrail_edits_is_validated_and_what_it_removes_is_gone(count):
    def cap(output):
        output.pydantic.count = count
        del output.pydantic.card
        return True, output

    helper = agent(
        ScriptedLLM(['{"count": 500, "buyer": "Ann", "card": "4111"}']), guardrail=cap, response_format=Quote
    )
    if count == 2:
        assert (await helper.kickoff("Go")).pydantic.model_dump() == {"count": 2, "total": 20, "buyer": "Ann"}
    else:
        with pytest.raises(GuardrailError, match="less than or equal to 1000"):
            await helper.kickoff("Go")
