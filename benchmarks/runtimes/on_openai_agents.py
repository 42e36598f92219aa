from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunHooks,
    Runner,
    SessionSettings,
    SQLiteSession,
    function_tool,
)
from openai import AsyncOpenAI

from benchmarks.runtimes import INSTRUCTIONS, add, add_in_a_thread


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


async def variant(url, model, tools=(add,), history=(), output=None, protocol="openai", hook=None, sessions=None):
    chat = (OpenAIResponsesModel if protocol == "responses" else OpenAIChatCompletionsModel)(
        model, AsyncOpenAI(base_url=url)
    )
    adder = Agent(
        "Adder", instructions=INSTRUCTIONS, model=chat, tools=[*map(function_tool, tools)], output_type=output
    )

    class Hooks(RunHooks):
        on_llm_start = on_llm_end = on_tool_start = on_tool_end = hook

    hooks = hook and Hooks()

    async def run(prompt, session=None):
        kept = session and SQLiteSession(session, sessions, session_settings=SessionSettings(limit=20))
        messages = [*history, {"role": "user", "content": prompt}] if history else prompt
        answer = await Runner.run(adder, messages, hooks=hooks, session=kept)
        if kept:
            kept.close()
        return answer.final_output

    return run


def blocking(url, model):
    adder = build(url, model, [function_tool(add_in_a_thread)])
    return lambda prompt: Runner.run_sync(adder, prompt).final_output
