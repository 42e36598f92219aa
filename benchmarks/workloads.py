"""Run one workload on one runtime and print its figures: python -m benchmarks.workloads RUNTIME WORKLOAD URL."""

import asyncio
import gc
import json
import os
import resource
import sys
import time
from importlib import import_module

ROUNDS = {"loop": 3, "crowd": 1, "cold": 0, "batch": 1, "hierarchy": 1, "structure": 0}
CHUNKS = 1000
AT_ONCE = 20
CROWD = 1000
LINKS = 50
SECONDS = 3.0


def words(number):
    return [f" w{number + index}" for index in range(CHUNKS)]


async def checked(run, model, number):
    answer = await run(f"Work out case {number}")
    if answer.strip() != f"total {number + ROUNDS[model]}":
        raise SystemExit(f"Wrong answer for case {number}: {answer!r}")


async def cpu_for_each(job, at_once):
    """CPU seconds a job, over all threads, with `at_once` going for a fixed time after a warm-up."""
    await asyncio.gather(*map(job, range(at_once)))
    done, started, end = at_once, time.process_time(), time.monotonic() + SECONDS

    async def worker():
        nonlocal done
        while time.monotonic() < end:
            done += 1
            await job(done)

    await asyncio.gather(*(worker() for _ in range(at_once)))
    return (time.process_time() - started) / (done - at_once)


async def loop(runtime, url, store=None):
    run = await runtime.agent(url, "loop", store)
    return {"ms a run": 1e3 * await cpu_for_each(lambda number: checked(run, "loop", number), AT_ONCE)}


async def durable(runtime, url):
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(dir=os.path.dirname(__file__)) as folder:  # a real disk, which /tmp may not be
        return await loop(runtime, url, os.path.join(folder, "runs.db"))


async def flow(runtime, url, is_async=True):
    run = await runtime.chain(LINKS, is_async)

    async def job(number):
        if await run(number) != number + LINKS:
            raise SystemExit(f"Wrong total for case {number}")

    return {"µs a step": 1e6 * await cpu_for_each(job, 1) / LINKS}


async def hierarchy(runtime, url):
    run = await runtime.managed(url, "hierarchy")
    return {"ms a run": 1e3 * await cpu_for_each(lambda number: checked(run, "hierarchy", number), AT_ONCE)}


async def batch(runtime, url):
    run = await runtime.batcher(url, "batch")
    await run(["Work out case 0"])
    started = time.process_time()
    answers = await run([f"Work out case {number}" for number in range(CROWD)])
    if answers != [f"total {number + 1}" for number in range(CROWD)]:
        raise SystemExit("Wrong answers in the batch")
    return {"CPU s": time.process_time() - started}


async def stream(runtime, url):
    run = await runtime.streamer(url, "stream")
    expected = [words(number) for number in range(10)]

    async def job(number):
        if [text async for text in run(f"Tell case {number % 10}") if text] != expected[number % 10]:
            raise SystemExit(f"Wrong chunks for case {number}")

    return {"µs a chunk": 1e6 * await cpu_for_each(job, 1) / CHUNKS}


async def cold(runtime, url):
    await checked(await runtime.agent(url, "cold", None), "cold", 1)
    return {"CPU s": time.process_time()}


async def crowd(runtime, url):
    def peak_kb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)

    run = await runtime.agent(url, "crowd", None)
    await checked(run, "crowd", 0)
    gc.collect()
    before, started = peak_kb(), time.monotonic()
    await asyncio.gather(*(checked(run, "crowd", number) for number in range(CROWD)))
    return {"wall s": time.monotonic() - started, "KB a run": (peak_kb() - before) / CROWD}


def finish(figures):
    print(json.dumps(figures), flush=True)
    os._exit(0)  # some runtimes leave threads behind


def main(name, workload, url):
    """A workload may have a size, as in `history:200`."""
    workload, *size = workload.split(":")
    measure = globals().get(workload) or getattr(import_module("benchmarks.features"), workload)
    figures = measure(import_module(f"benchmarks.runtimes.on_{name}"), url, *map(int, size))

    async def finish_async():
        finish(await figures)

    asyncio.run(finish_async()) if asyncio.iscoroutine(figures) else finish(figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
