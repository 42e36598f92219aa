"""The soak's model server. An answer names every job that its request mentions, so crossed runs show.

A prompt holds an order, `<job.part:tool>`. The model calls that tool once, then answers.
"""

import asyncio
import json
import logging
import re
import sys
from collections import Counter
from random import Random

from tests.model_server import DROP, HANG, Chat, ModelServer, Raw, failure

ORDER = re.compile(r"<(job\d+\.\w+):(\w+)>")


def answer(part, result, jobs=None):
    return f"{part} got [{result}] and saw {jobs or part.partition('.')[0]}"


class Model:
    def __init__(self, seed):
        self.seed, self.attempts, self.counts = seed, Counter(), Counter()

    def __call__(self, body):
        messages = body["messages"]
        part, tool = ORDER.search(next(m["content"] for m in reversed(messages) if m["role"] == "user")).groups()
        self.counts["requests"] += 1
        if tool == "refused":
            return failure(400)
        if tool == "silence":
            return Raw([HANG])
        called = messages[-1]["role"] == "tool"
        if called or tool == "none":
            results = [m["content"] for m in messages[-2:] if m["role"] == "tool"]
            jobs = " ".join(sorted(set(re.findall(r"job\d+", json.dumps(messages)))))
            reply = Chat(answer(part, " ".join(results), jobs))
        else:
            reply = Chat(calls=calls_for(part, tool))
        return self._spoiled(reply.render(body.get("stream")), f"{part}/{called}")

    def _spoiled(self, raw, key):
        """A call fails at most twice, so its retries must get through."""
        attempt = self.attempts[key]
        random = Random(f"{self.seed}/{key}/{attempt}")
        [fault] = random.choices([None, "429", "503", "dropped", "cut short"], [93, 4, 1, 1, 1])
        whole = "".join(raw.pieces)
        start = whole[: random.randrange(1, whole.index("finish_reason"))]
        if fault is None or attempt == 2:
            return Raw([start, whole[len(start) :]] if len(raw.pieces) > 1 else [whole])
        self.attempts[key] += 1
        self.counts[fault] += 1
        if fault.isdigit():
            return failure(int(fault), headers={"retry-after-ms": "2"})
        return Raw([start, DROP] if fault == "dropped" else [start])


def calls_for(part, tool):
    if tool == "both":
        return [("quick", {"part": part}), ("threaded", {"part": part})]
    if tool == "delegate":
        return [("delegate_work_to_coworker", {"task": f"<{part}_sub:quick>", "context": "", "coworker": "Worker"})]
    return [(tool, {"part": part})]


def _client_left(record):
    return record.exc_info and isinstance(record.exc_info[1], ConnectionResetError)


async def serve(seed):
    logging.getLogger("aiohttp.server").addFilter(lambda record: not _client_left(record))
    model = Model(seed)

    def reply(body):
        for kept in (server.requests, server.headers, server.paths, server.connections):
            kept.clear()
        return model(body)

    async with ModelServer().script(reply) as server:
        print(server.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(model.counts))


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
