"""One workload for each feature. Unless it says otherwise, each is the `loop` workload with that feature in use."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from benchmarks.runtimes import add, add_in_a_thread, note, spare_tool
from benchmarks.workloads import AT_ONCE, ROUNDS, SECONDS, checked, cpu_for_each, flow, loop


async def ms_a_run(run, model="loop", at_once=AT_ONCE):
    return {"ms a run": 1e3 * await cpu_for_each(lambda number: checked(run, model, number), at_once)}


def on_disk():
    return TemporaryDirectory(dir=Path(__file__).parent)


async def sync_tools(runtime, url):
    return await ms_a_run(await runtime.variant(url, "loop", tools=[add_in_a_thread]))


async def sync_flow(runtime, url):
    return await flow(runtime, url, is_async=False)


async def laps(runtime, url, size):
    run, expected = await runtime.cycle(size), [note(lap) for lap in range(size)]

    async def job(number):
        if await run() != expected:
            raise SystemExit("Wrong notes after the cycle")

    return {"µs a lap": 1e6 * await cpu_for_each(job, 1) / size}


async def tools(runtime, url, size):
    return await ms_a_run(await runtime.variant(url, "loop", tools=[add, *map(spare_tool, range(size - 1))]), at_once=4)


async def history(runtime, url, turns):
    said = [
        {"role": role, "content": f"{turn} " + "word " * 40} for turn in range(turns) for role in ("user", "assistant")
    ]
    return await ms_a_run(await runtime.variant(url, "loop", history=said), at_once=4)


async def tasks(runtime, url, size):
    """One model call each, with all earlier results as context."""
    return await ms_a_run(await runtime.relay(url, "cold", size), "cold", at_once=1)


class Line(BaseModel):
    item: str
    cents: int


class Bill(BaseModel):
    total: int
    lines: list[Line]


async def structure(runtime, url):
    """One model call, whose answer has 20 nested objects."""
    run = await runtime.variant(url, "structure", tools=(), output=Bill)

    async def total(prompt):
        return f"total {(await run(prompt)).total}"

    return await ms_a_run(total, "structure")


async def responses(runtime, url):
    return await ms_a_run(await runtime.variant(url, "loop", protocol="responses"))


async def anthropic(runtime, url):
    return await ms_a_run(await runtime.variant(url, "loop", protocol="anthropic"))


async def gemini(runtime, url):
    return await ms_a_run(await runtime.variant(url, "loop", protocol="gemini"))


async def subscribers(runtime, url, size):
    for _ in range(size):

        async def hear(source, event): ...

        runtime.subscribe(hear)
    return await loop(runtime, url)


async def hooks(runtime, url):
    async def hook(*arguments, **keywords): ...

    return await ms_a_run(await runtime.variant(url, "loop", hook=hook))


async def sessions(runtime, url):
    """One model call a turn, in sessions of 10 turns that are kept in SQLite."""
    with on_disk() as folder:
        run = await runtime.variant(url, "cold", sessions=f"{folder}/sessions.db")

        async def converse(number):
            for _ in range(10):
                await checked(lambda prompt: run(prompt, f"s{number}"), "cold", number)

        await converse(0)
        return {"ms a turn": 100 * await cpu_for_each(lambda number: converse(number + 1), 4)}


async def postgres(runtime, url):
    return await loop(runtime, url, os.environ["BENCHMARK_DATABASE"])


async def json_store(runtime, url):
    from crewrt import CheckpointConfig, JsonProvider

    with on_disk() as folder:
        return await ms_a_run(
            await runtime.variant(url, "loop", checkpoint=CheckpointConfig(folder, provider=JsonProvider()))
        )


async def knowledge(runtime, url, size):
    from crewrt.knowledge import StringKnowledgeSource

    notes = "\n\n".join(
        f"Note {n} says how to work out {'case' if n % 50 == 0 else 'sum'} {n}. " + "More. " * 200 for n in range(size)
    )
    return await ms_a_run(await runtime.variant(url, "loop", knowledge=[StringKnowledgeSource(content=notes)]))


def blocking(runtime, url):
    """With sync tools, one run after another, from code that has no event loop."""
    run, count = runtime.blocking(url, "loop"), 0
    run("Work out case 0")
    started, end = time.process_time(), time.monotonic() + SECONDS
    while time.monotonic() < end:
        count += 1
        if run(f"Work out case {count}").strip() != f"total {count + ROUNDS['loop']}":
            raise SystemExit(f"Wrong answer for case {count}")
    return {"ms a run": 1e3 * (time.process_time() - started) / count}


def command_run(runtime, url):
    """`crewrt run` on a crew, with its progress lines and its default checkpoint."""
    with on_disk() as folder:
        os.environ.update(MODEL_URL=url, CREWRT_STORE=folder)
        return command(runtime, "run", "benchmarks/runtimes/worked_by_crewrt.py", "-i", "prompt=Work out case 1")


def command_help(runtime, url):
    return command(runtime, "--help")


def command(runtime, *arguments):
    subprocess.run([Path(sys.executable).with_name(runtime.__name__.rpartition("on_")[2]), *arguments], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"CPU s": used.ru_utime + used.ru_stime}


async def tracing(runtime, url):
    """Ten spans a run, made by the SDK and not exported."""
    from opentelemetry.sdk.trace import TracerProvider

    from crewrt.tracing import instrument

    instrument(TracerProvider())
    return await loop(runtime, url)
