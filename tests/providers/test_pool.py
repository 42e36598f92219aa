"""What pooled connections hold on to."""

import asyncio
import gc
import weakref

from tests.builders import agent


class Context(dict):
    pass


async def test_a_pooled_connection_does_not_keep_the_run_that_opened_it(server):
    worker, contexts = agent(server.script("Hello").llm(timeout=None)), [Context() for _ in range(20)]
    await asyncio.gather(*(worker.kickoff("Hi", context=context) for context in contexts))
    kept = [weakref.ref(context) for context in contexts]
    del contexts
    await asyncio.sleep(0)
    gc.collect()

    assert len(server.connections) == 20
    assert sum(ref() is not None for ref in kept) <= 1  # the pool's one timer has the context that set it
