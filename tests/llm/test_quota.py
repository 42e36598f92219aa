"""An LLM's limits on requests and tokens. Periods are an hour, so nothing here passes by waiting."""

import asyncio

import pytest

from crewrt import LLMError, RateLimiter
from tests.builders import agent, until
from tests.model_server import Chat, failure


async def waits(call):
    """Whether the call is still held back once the loop has nothing else to do. It is then cancelled."""
    task = asyncio.ensure_future(call)
    for _ in range(50):
        await asyncio.sleep(0)
    is_waiting = task.cancel()
    await asyncio.wait([task])
    return is_waiting


async def test_requests_are_counted_over_all_agents_of_a_model(server):
    llm = server.script("ok").llm(max_rpm=RateLimiter(2, 3600))
    await asyncio.gather(agent(llm).kickoff("Go"), agent(llm).kickoff("Go"))
    assert await waits(llm.max_rpm.acquire())


async def test_a_plain_number_is_a_limit_too():
    answered = []

    async def model(messages):
        answered.append(messages)
        return "ok"

    llm = agent(model).model
    llm.max_rpm = 1
    await llm.complete("Hi")
    assert await waits(llm.complete("Hi"))
    assert len(answered) == 1


async def test_what_a_reply_did_not_use_goes_to_those_who_wait(server):
    gate, active = asyncio.Event(), []

    async def reply(body):
        active.append(len(server.requests))
        await gate.wait()
        return "ok"

    tokens = RateLimiter(1000, 3600)
    models = [server.script(reply).llm(max_tpm=tokens, max_tokens=400) for _ in range(2)]
    calls = asyncio.gather(*(models[n % 2].acall("Hi") for n in range(10)))
    await until(lambda: len(active) >= 2)
    assert len(server.requests) == 2
    gate.set()

    assert await calls == ["ok"] * 10
    assert not await waits(tokens.acquire(850))
    assert await waits(tokens.acquire(1))


async def test_a_reply_above_its_estimate_holds_the_next_back(server):
    tokens = RateLimiter(1000, 3600)
    await (
        server.script(Chat("ok", usage={"prompt_tokens": 990, "completion_tokens": 10})).llm(max_tpm=tokens).acall("Hi")
    )
    assert await waits(tokens.acquire(1))


async def test_a_refused_or_cancelled_request_gives_its_tokens_back(server):
    tokens = RateLimiter(1000, 3600)
    llm = server.script(failure(400)).llm(max_tpm=tokens, max_rpm=RateLimiter(1, 3600))
    with pytest.raises(LLMError):
        await llm.complete("Hi " * 100)
    assert await waits(llm.complete("Hi"))
    assert not await waits(tokens.acquire(1000))


async def test_the_line_is_in_order_and_moves_up_when_its_head_leaves():
    limiter = RateLimiter(10, 3600)
    await limiter.acquire(5)
    large, small = asyncio.create_task(limiter.acquire(9)), asyncio.create_task(limiter.acquire(1))
    assert await waits(limiter.acquire(1))
    assert not small.done()
    large.cancel()
    assert (await small).weight == 1


async def test_a_waiter_on_another_threads_loop_is_woken():
    limiter = RateLimiter(10, 3600)
    slot = await limiter.acquire(10)
    loop, asked = asyncio.get_running_loop(), asyncio.Event()

    async def elsewhere():
        asyncio.get_running_loop().call_soon(loop.call_soon_threadsafe, asked.set)
        return await limiter.acquire(5)

    other = asyncio.create_task(asyncio.to_thread(asyncio.run, elsewhere()))
    await asked.wait()
    limiter.correct(slot, 5)
    assert (await other).weight == 5
