from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runtimes import INSTRUCTIONS, add


def build(url, model, tools):
    return Agent(OpenAIChatModel(model, provider=OpenAIProvider(base_url=url)), instructions=INSTRUCTIONS, tools=tools)


async def agent(url, model, store):
    adder = build(url, model, [add])

    async def run(prompt):
        return (await adder.run(prompt)).output

    return run


async def streamer(url, model):
    teller = build(url, model, [])

    async def run(prompt):
        async with teller.run_stream(prompt) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text

    return run
