import asyncio
from contextlib import asynccontextmanager

import openai
import pytest

from crewrt import LLMError
from crewrt.testing import Reply, ScriptedLLM, ToolCall
from tests.builders import agent, crew
from tests.model_server import DROP, HANG, Raw, delta
from tests.server.hosting import serving
from tests.server.test_runs import refunder

HELLO = [{"role": "user", "content": "Hello"}]


@asynccontextmanager
async def official_client(*targets):
    async with serving(targets, token="t") as api, openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="t") as client:
        client._strict_response_validation = True
        yield client


async def streamed(client, into, model="Helper", **options):
    async for chunk in await client.chat.completions.create(model=model, messages=HELLO, stream=True, **options):
        into.append(chunk)
    return "".join(chunk.choices[0].delta.content or "" for chunk in into if chunk.choices)


async def test_the_official_client_plain_and_streamed():
    async def consult() -> str:
        return (await agent(ScriptedLLM(["Inner words"])).kickoff("Hi")).raw

    llm = ScriptedLLM(["Plain answer", Reply("Let me ask.", [ToolCall("consult")]), "Streamed answer"])
    async with official_client(agent(llm, consult), crew(agent(lambda m: m[-1]["content"]), "Re: {message}")) as client:
        assert [model.id async for model in client.models.list()] == ["Helper", "crew"]
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        plain = await client.chat.completions.create(model="helper", messages=parts, temperature=0)
        chunks = []
        text = await streamed(client, chunks, stream_options={"include_usage": True})
        assert "Re: Hello" in await streamed(client, [], "crew")
        with pytest.raises(openai.NotFoundError):
            await client.chat.completions.create(model="nobody", messages=HELLO)
        with pytest.raises(openai.BadRequestError, match="tools"):
            await streamed(client, [], tools=[{"type": "function", "function": {"name": "mine"}}])

    assert (plain.choices[0].message.content, plain.usage.total_tokens > 0) == ("Plain answer", True)
    assert text == "Let me ask.\n\nStreamed answer"
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens > 0) == ("stop", True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_cancels_the_run(server, stream):
    server.script(Raw([delta(content="So"), HANG]))
    async with official_client(agent(server.llm())) as client:
        asking = asyncio.create_task(
            streamed(client, []) if stream else client.chat.completions.create(model="Helper", messages=HELLO)
        )
        await server.hanging.wait()
        asking.cancel()
        await server.left.wait()
    assert len(server.requests) == 1


async def test_a_failure_after_text_is_an_error_and_no_retry(server):
    server.script(Raw([delta(content="Half"), DROP]), "Whole")
    chunks = []
    async with official_client(agent(server.llm())) as client:
        with pytest.raises(openai.APIError, match="broke off"):
            await streamed(client, chunks)
    assert ([chunk.choices[0].delta.content for chunk in chunks], len(server.requests)) == (["", "Half"], 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_client_does_not_start_a_failed_or_paused_run_again(stream):
    llm, pausing = ScriptedLLM([LLMError("down")]), refunder([], name="Pause")
    async with official_client(agent(llm), pausing) as client:
        with pytest.raises(openai.InternalServerError, match="down"):
            await client.chat.completions.create(model="Helper", messages=HELLO, stream=stream)
        with pytest.raises(openai.ConflictError, match="/answers"):
            await client.chat.completions.create(model="Pause", messages=HELLO, stream=stream)
    assert len(llm.requests) == len(pausing.llm.requests) == 1


async def test_the_clients_retry_after_a_timeout_calls_no_tool_again():
    paid = []

    async def pay() -> str:
        paid.append(1)
        await asyncio.Event().wait()

    async with official_client(agent(lambda messages: ToolCall("pay"), pay)) as client:
        with pytest.raises(openai.ConflictError, match="not repeated"):
            await client.chat.completions.create(model="Helper", messages=HELLO, timeout=1)
    assert paid == [1]
