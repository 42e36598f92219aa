from functools import partial

import pytest
from pydantic import BaseModel

from crewrt import Agent, Task
from crewrt.documents import MapLLM, StringLoader
from crewrt.errors import ConfigurationError


class Answer(BaseModel):
    text: str


helper = partial(Agent, name="Helper")


@pytest.mark.parametrize(
    ("define", "given", "ours"),
    [
        (helper, {"model": "llama3.2"}, "llm"),
        (helper, {"config": {"model": "llama3.2"}}, "llm"),
        (helper, {"system_prompt": "Be terse"}, "instructions"),
        (helper, {"functions": [len]}, "tools"),
        (helper, {"output_pydantic": Answer}, "response_format"),
        (helper, {"handoffs": [helper()]}, "sub_agents"),
        (partial(Task, description="Work"), {"response_format": Answer}, "output_pydantic"),
        (partial(MapLLM, StringLoader("Text")), {"model": "llama3.2"}, "llm"),
    ],
)
def test_another_name_for_a_field_is_refused_with_ours(define, given, ours):
    with pytest.raises(ConfigurationError, match=f"Use {ours}= in its place"):
        define(**given)


def test_it_only_warns_if_ours_is_given_too():
    with pytest.warns(UserWarning, match="'model', so it is ignored. Did you mean 'llm'"):
        helper(model="llama3.2", llm="ollama/llama3.2")


async def test_a_field_given_to_kickoff_is_sent_to_the_constructor():
    with pytest.raises(TypeError, match=r"Agent\(\.\.\., verbose="):
        await helper().kickoff("Hi", verbose=True)
