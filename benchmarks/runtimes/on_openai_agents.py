from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI

from benchmarks.runtimes import INSTRUCTIONS, add


def build(url, model, tools):
    chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=url))
    return Agent(name="Adder", instructions=INSTRUCTIONS, model=chat, tools=tools)


async def agent(url, model, store):
    adder = build(url, model, [function_tool(add)])

    async def run(prompt):
        return (await Runner.run(adder, prompt)).final_output

    return run


async def streamer(url, model):
    teller = build(url, model, [])

    async def run(prompt):
        async for event in Runner.run_streamed(teller, prompt).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta

    return run
