"""The programs that the tests in this folder start, kill and race: python worker.py PROGRAM LOCATION ARGUMENTS."""

import asyncio
import json
import os
import resource
import signal
import sys
import time

import aiosqlite  # noqa: F401 - imported before a test takes this process's rights away

from crewrt import LLM, CheckpointConfig, HumanFeedbackPending, JsonProvider, Rerun, Result, tool
from crewrt.errors import CheckpointError, RunConflictError, RunNotFoundError
from crewrt.testing import ToolCall
from tests.builders import agent, crew


def note(line):
    with open("effects.log", "a", encoding="utf-8") as log:
        log.write(line + "\n")


def effects():
    with open("effects.log", "a+", encoding="utf-8") as log:
        log.seek(0)
        return log.read().splitlines()


def charge(item: str):
    time.sleep(0.002)
    note(f"charge {item}")
    time.sleep(0.002)
    return f"charged {item}"


@tool(idempotent=True)
async def look(item: str):
    note(f"look {item}")
    await asyncio.sleep(0.003)
    return f"saw {item}"


async def ready():
    """Say so, and wait for the test's signal."""
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)


async def shop(checkpoint, url):
    """Start run `r` or continue it, and settle unknown outcomes as a person would: by looking at the ledger."""
    worker = agent(LLM("vllm/m", base_url=url), charge, look)
    team = crew(worker, "Job 0", "Job 1", "Job 2", checkpoint=checkpoint)
    await agent(lambda messages: "imports are done").kickoff("Warm up")
    await ready()

    def settle(request):
        item = request.arguments["item"]
        note(f"asked {item}")
        return Result(f"charged {item}") if f"charge {item}" in effects() else Rerun()

    try:
        output = await team.resume("r", human_input_provider=settle)
    except RunNotFoundError:
        output = await team.kickoff(run_id="r")
    print(json.dumps([[task.raw for task in output.tasks_output], output.token_usage.model_dump()]), flush=True)


def refunds(checkpoint):
    def model(messages):
        return "done" if len(messages) > 2 else ToolCall("charge", {"item": "once"})

    return crew(agent(model, tool(charge, requires_approval=True)), checkpoint=checkpoint)


async def pause(checkpoint):
    try:
        await refunds(checkpoint).kickoff(run_id="r")
    except HumanFeedbackPending as pending:
        print(pending.requests[0].id)


async def approve(checkpoint, request_id):
    await ready()
    try:
        print((await refunds(checkpoint).resume("r", {request_id: True})).raw)
    except RunConflictError:
        print("conflict")


async def write_many(checkpoint):
    team = crew(agent(lambda messages: "ok"), "1", "2", checkpoint=checkpoint)
    await ready()
    for _ in range(5):
        await asyncio.gather(*(team.kickoff() for _ in range(10)))


async def hold(checkpoint):
    async def wait(messages):
        await ready()
        return ToolCall("charge", {"item": "stale"})

    await agent(wait, charge, checkpoint=checkpoint).kickoff("Go", run_id="r")


async def fill_disk(checkpoint):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    await report_failure(agent(lambda messages: "x" * 500_000, checkpoint=checkpoint))


async def without_rights(checkpoint):
    helper = agent(lambda messages: "x", checkpoint=checkpoint)
    await agent(helper.llm, checkpoint=CheckpointConfig("warm-up", provider=checkpoint.provider)).kickoff("Go")
    if os.geteuid() == 0:  # root may write anywhere
        os.seteuid(65534)
    await report_failure(helper)
    os.seteuid(os.getuid())


async def report_failure(helper):
    try:
        await helper.kickoff("Go", run_id="late")
    except CheckpointError as error:
        print(error)


if __name__ == "__main__":
    program, location, *arguments = sys.argv[1:]
    provider = {} if location.endswith(".db") or "://" in location else {"provider": JsonProvider()}
    asyncio.run(globals()[program](CheckpointConfig(location, **provider), *arguments))
