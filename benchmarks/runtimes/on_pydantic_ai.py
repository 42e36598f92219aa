from pydantic_ai import Agent, NativeOutput
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runtimes import INSTRUCTIONS, add, add_in_a_thread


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


def model_for(url, model, protocol):
    if protocol == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(model, provider=AnthropicProvider(base_url=url.removesuffix("/v1"), api_key="none"))
    if protocol == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(model, provider=GoogleProvider(base_url=url, api_key="none"))
    return (OpenAIResponsesModel if protocol == "responses" else OpenAIChatModel)(
        model, provider=OpenAIProvider(base_url=url)
    )


async def variant(url, model, tools=(add,), history=(), output=None, protocol="openai"):
    structure = NativeOutput(output) if output else str
    adder = Agent(model_for(url, model, protocol), instructions=INSTRUCTIONS, tools=tools, output_type=structure)
    earlier = [
        ModelRequest([UserPromptPart(each["content"])])
        if each["role"] == "user"
        else ModelResponse([TextPart(each["content"])])
        for each in history
    ]

    async def run(prompt):
        return (await adder.run(prompt, message_history=earlier)).output

    return run


def blocking(url, model):
    adder = build(url, model, [add_in_a_thread])
    return lambda prompt: adder.run_sync(prompt).output
