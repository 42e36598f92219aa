from agno.agent import Agent
from agno.models.openai import OpenAIChat, OpenAIResponses

from benchmarks.runtimes import INSTRUCTIONS, add, add_in_a_thread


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


def model_for(url, model, protocol):
    if protocol == "anthropic":
        from agno.models.anthropic import Claude

        return Claude(id=model, api_key="none", client_params={"base_url": url.removesuffix("/v1")})
    if protocol == "gemini":
        from agno.models.google import Gemini

        return Gemini(id=model, api_key="none", client_params={"http_options": {"base_url": url}})
    return (OpenAIResponses if protocol == "responses" else OpenAIChat)(id=model, base_url=url)


async def variant(url, model, tools=(add,), history=(), output=None, protocol="openai", hook=None, sessions=None):
    async def around_tool(function_call, arguments):
        return await function_call(**arguments)

    options = {"pre_hooks": [hook], "post_hooks": [hook], "tool_hooks": [around_tool]} if hook else {}
    if sessions:
        from agno.db.sqlite import SqliteDb

        options = {"db": SqliteDb(db_file=sessions), "add_history_to_context": True, "num_history_runs": 10}
    chat = model_for(url, model, protocol)
    adder = Agent(
        model=chat, instructions=INSTRUCTIONS, tools=[*tools], output_schema=output, telemetry=False, **options
    )

    async def run(prompt, session=None):
        messages = [*history, {"role": "user", "content": prompt}] if history else prompt
        return (await adder.arun(messages, session_id=session)).content

    return run


def blocking(url, model):
    adder = build(url, model, [add_in_a_thread])
    return lambda prompt: adder.run(prompt).content
