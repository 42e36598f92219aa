from agno.agent import Agent
from agno.models.openai import OpenAIChat

from benchmarks.runtimes import INSTRUCTIONS, add


def build(url, model, tools):
    return Agent(model=OpenAIChat(id=model, base_url=url), instructions=INSTRUCTIONS, tools=tools, telemetry=False)


async def agent(url, model, store):
    adder = build(url, model, [add])

    async def run(prompt):
        return (await adder.arun(prompt)).content

    return run


async def streamer(url, model):
    teller = build(url, model, [])

    async def run(prompt):
        async for event in teller.arun(prompt, stream=True):
            yield event.content

    return run
