import asyncio

import pytest

from tests.builders import agent

PIECES = [None, "One ", None, "", "two"]


def generator(messages):
    yield from PIECES


async def async_generator(messages):
    for piece in PIECES:
        yield piece


@pytest.mark.parametrize("model", [generator, async_generator])
async def test_a_piece_with_no_text_does_not_end_the_reply(model):
    assert (await agent(model).kickoff("Count")).raw == "One two"


class Priced:
    """A call costs the tokens that its question names. It is counted when it starts, and ends when it is let go."""

    def __init__(self):
        self.costs, self.started, self.gates = [], asyncio.Queue(), {}

    async def acall(self, messages):
        self.costs.append(cost := int(messages[-1]["content"]))
        self.gates[cost] = asyncio.Event()
        self.started.put_nowait(cost)
        await self.gates[cost].wait()
        return "ok"


class LastCall(Priced):
    def get_usage_metrics(self):
        return {"total_tokens": sum(self.costs[-1:])}


class RunningTotal(Priced):
    def get_token_usage_summary(self):
        return {"total_tokens": sum(self.costs), "successful_requests": len(self.costs)}


@pytest.mark.parametrize("kind", [LastCall, RunningTotal])
async def test_agents_that_share_an_object_never_get_each_others_counts(kind):
    model, runs, usages = kind(), {}, {}
    for cost in (1000, 2000, 1000, 3000, 2000, 3000, 4000, 4000):  # each starts a run, and then ends it
        if cost in runs:
            model.gates[cost].set()
            usages[cost] = (await runs[cost]).token_usage
        else:
            runs[cost] = asyncio.ensure_future(agent(model).kickoff(str(cost)))
            await model.started.get()

    assert all(usage.estimated or usage.total_tokens == cost for cost, usage in usages.items())
    assert (usages[4000].total_tokens, usages[4000].estimated) == (4000, False)


async def test_a_running_total_is_exact_across_agents_and_counts_a_failed_call():
    class Flaky:
        calls = 0

        async def acall(self, messages):
            await asyncio.sleep(0)
            self.calls += 1
            if self.calls == 1:
                raise OSError
            return "ok"

        def get_token_usage_summary(self):
            return {"total_tokens": 100 * self.calls, "successful_requests": self.calls}

    model = Flaky()
    outputs = [await agent(model).kickoff("Go"), *await asyncio.gather(*(agent(model).kickoff("Go") for _ in "abc"))]
    assert [output.token_usage.total_tokens for output in outputs] == [200, 100, 100, 100]
