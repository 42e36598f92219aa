"""Real models, on a real llama.cpp server in this process."""

import json
import urllib.error
import urllib.request

import pytest
from pydantic import BaseModel

from crewrt import LLM, Agent
from crewrt.errors import ContextWindowError, LLMConfigurationError
from crewrt.providers.local import serve
from tests.builders import chunks_of, python

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def llama():
    return serve(SMALL)


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    return f"It is 17 degrees and foggy in {city}."


@pytest.mark.parametrize("prefix", ["openai", "anthropic"])
async def test_llama_cpp_answers_through_both_protocols(llama, prefix):
    llm = LLM(f"{prefix}/smol", base_url=llama.url, api_key=llama.key, temperature=0, max_tokens=20)
    helper = Agent(name="Helper", instructions="Answer briefly.", llm=llm)

    plain = await helper.kickoff("What is the capital of France?")
    chunks, streamed = await chunks_of(helper.stream("What is the capital of France?"))

    assert "Paris" in plain.raw
    assert "Paris" in streamed.raw
    assert len(chunks) > 2
    assert "".join(chunk.content for chunk in chunks) == streamed.raw
    assert plain.token_usage.prompt_tokens == streamed.token_usage.prompt_tokens > 10
    assert not streamed.token_usage.estimated


async def test_a_prompt_past_the_context_is_refused():
    with pytest.raises(ContextWindowError, match="8192"):
        await LLM(f"local/{SMALL}").complete("word " * 10_000)


async def test_a_local_model_gives_structured_output():
    class Capital(BaseModel):
        city: str

    helper = Agent(name="Helper", llm=LLM(f"local/{SMALL}", temperature=0, max_tokens=60))
    output = await helper.kickoff("What is the capital of France?", response_format=Capital)
    assert isinstance(output.pydantic, Capital)


async def test_tools_reach_a_model_whose_own_template_drops_them():
    llm = LLM(f"local/{SMALL}", max_tokens=1)
    tools = [{"name": "get_weather", "description": "Get the weather. " * 20}]
    bare, with_tools = await llm.complete("Hi"), await llm.complete("Hi", tools=tools)
    assert with_tools.usage.prompt_tokens > bare.usage.prompt_tokens + 80


def test_the_port_refuses_callers_without_its_key(llama):
    request = urllib.request.Request(f"{llama.url}/chat/completions", json.dumps({"messages": []}).encode())
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(request)
    with refused.value:
        assert refused.value.code == 401


async def test_a_missing_file_says_how_to_name_a_model():
    with pytest.raises(LLMConfigurationError, match=r"no file 'models/none\.gguf'"):
        await LLM("local/models/none.gguf").complete("Hi")


async def test_the_demo_streams_from_a_local_model():
    code, out, err = await python("-m", "crewrt", "demo", "--model", f"local/{SMALL}")
    assert code == 0, err
    assert out.index("== Researcher ==") < out.index("== Writer ==") < out.index("2 model calls")


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_a_real_model_calls_a_tool_and_uses_its_result():
    llm = LLM("local/HuggingFaceTB/SmolLM2-1.7B-Instruct", temperature=0, max_tokens=100)
    helper = Agent(name="Helper", instructions="You are a helpful assistant.", llm=llm, tools=[get_weather])

    chunks, output = await chunks_of(helper.stream("What is the weather in Lisbon?"))

    assert [chunk.arguments for chunk in chunks if chunk.type == "tool_use"] == [{"city": "Lisbon"}]
    assert "17" in output.raw
