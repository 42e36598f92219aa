"""Real processes that are killed, frozen and raced."""

import asyncio
import json
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from crewrt import CheckpointConfig, RuntimeState
from crewrt.errors import RunConflictError, RunNotFoundError
from tests.builders import agent, python, spawn, tool_results
from tests.model_server import Chat
from tests.state.worker import charge, effects

WORKER = Path(__file__).with_name("worker.py")


async def started(program, checkpoint, *arguments):
    process = await spawn(WORKER, program, checkpoint.location, *arguments)
    assert await process.stdout.readline() == b"ready\n", (await process.stderr.read()).decode()
    return process


async def finish(process):
    out, err = await process.communicate(b"\n")
    assert (process.returncode, err.decode()) == (0, "")
    return out.decode().strip()


def turn_of(body):
    job = re.search(r"Job (\d)", body["messages"][1]["content"])[1]
    return int(job), len(tool_results(body["messages"])) // 3


async def shopping_model(body):
    job, turn = turn_of(body)
    await asyncio.sleep(0.002)
    usage = {"prompt_tokens": len(str(body["messages"])), "completion_tokens": turn}
    if turn == 2:
        return Chat(", ".join(tool_results(body["messages"])), usage=usage)
    calls = [(name, {"item": f"{job}.{turn}.{n}"}) for n, name in enumerate(["charge", "look", "charge"])]
    return Chat(calls=calls, usage=usage)


async def finished_calls(checkpoint):
    try:
        steps = (await RuntimeState.load(checkpoint, "r")).steps.values()
    except RunNotFoundError:
        return set(), set()
    done = [(step, re.findall(r"\d+", step.path)) for step in steps if step.state == "done"]
    turns = {tuple(map(int, numbers)) for step, numbers in done if step.kind == "llm"}
    return turns, {f"{step.label} {'.'.join(numbers)}" for step, numbers in done if step.kind == "tool"}


@pytest.mark.parametrize("kills", [6, pytest.param(220, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])])
async def test_a_run_killed_at_random_points_ends_as_an_unbroken_one(server, checkpoint, monkeypatch, tmp_path, kills):
    server.script(shopping_model)
    process = await started("shop", checkpoint, server.url)
    began = time.monotonic()
    process.stdin.write(b"\n")
    expected = json.loads(await process.stdout.readline())
    duration, charges = time.monotonic() - began, sorted(line for line in effects() if "charge" in line)
    await finish(process)
    delays, landed, points, trial = random.Random(kills), 0, set(), 0

    while landed < kills:
        trial += 1
        (folder := tmp_path / str(trial)).mkdir()
        monkeypatch.chdir(folder)
        store = CheckpointConfig(folder / Path(checkpoint.location).name, provider=checkpoint.provider)
        turns, tools, acted_on = set(), set(), set()
        for deadline in (delays.uniform(0, duration), delays.uniform(0, duration), None):  # a resume is killed too
            server.requests.clear()
            earlier = len(effects())
            process = await started("shop", store, server.url)
            if deadline is None:
                result = await finish(process)
            else:
                process.stdin.write(b"\n")
                await asyncio.sleep(deadline)
                if process.returncode is None:
                    process.kill()
                landed += not (await process.communicate())[0]
            assert not (turns | acted_on) & {turn_of(body) for body in server.requests}
            assert not tools & set(effects()[earlier:])
            turns, tools = await finished_calls(store)
            acted_on = {tuple(map(int, re.findall(r"\d+", line)[:2])) for line in effects()}
            points.add((len(turns), len(tools), len(effects())))

        assert json.loads(result) == expected
        assert sorted(line for line in effects() if "charge" in line) == charges
    print(f"{landed} kills in {trial} runs, at {len(points)} different points")


async def test_eight_processes_resume_one_approval(any_checkpoint):
    checkpoint = any_checkpoint
    _, request_id, _ = await python(WORKER, "pause", checkpoint.location)
    processes = await asyncio.gather(*(started("approve", checkpoint, request_id.strip()) for _ in range(8)))

    results = Counter(await asyncio.gather(*map(finish, processes)))

    assert effects() == ["charge once"]
    assert results["done"] >= 1
    assert results["done"] + results["conflict"] == 8


async def test_eight_processes_create_and_write_one_store(any_checkpoint):
    checkpoint = any_checkpoint
    processes = await asyncio.gather(*(started("write_many", checkpoint) for _ in range(8)))
    await asyncio.gather(*map(finish, processes))
    assert Counter(run.status for run in await checkpoint.list_runs()) == {"completed": 400}


async def test_a_dead_holder_is_resumed_at_once_and_a_frozen_one_only_by_force(any_checkpoint):
    checkpoint = any_checkpoint
    helper = agent(lambda messages: "mine", charge, checkpoint=checkpoint)
    process = await started("hold", checkpoint)
    process.kill()
    await process.communicate()
    assert [run.status for run in await checkpoint.list_runs()] == ["interrupted"]
    assert (await helper.resume("r")).raw == "mine"
    await checkpoint.delete("r")

    process = await started("hold", checkpoint)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(RunConflictError):
            await helper.resume("r")
        assert (await helper.resume("r", takeover=True)).raw == "mine"
    finally:
        process.send_signal(signal.SIGCONT)
        _, err = await process.communicate(b"\n")

    assert "taken over" in err.decode()
    assert effects() == []
