"""Time jobs at two sizes, ten times apart, to show that cost grows with the job: python -m benchmarks.scaling."""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import crewrt
from crewrt.flow import Flow, and_, listen, or_, router, start
from crewrt.testing import ScriptedLLM, ToolCall


def step(name):
    async def body(self):
        self.state["done"][name] = True

    return body


async def fan_out(size, checkpoint):
    branches = {f"b{index}": listen("begin")(step(f"b{index}")) for index in range(size)}
    members = {"begin": start()(step("begin")), **branches, "join": listen(and_(*branches))(step("join"))}
    flow = type("Fan", (Flow,), members)(checkpoint=checkpoint, done={})
    yield
    await flow.kickoff()
    assert len(flow.state["done"]) == size + 2


class Cycle(Flow):
    max_method_calls = 10**6

    @start()
    async def begin(self): ...

    @router(or_(begin, "again"))
    async def lap(self):
        self.state["laps"] += 1
        return "again" if self.state["laps"] < self.state["until"] else None


async def cycle(size, checkpoint):
    flow = Cycle(checkpoint=checkpoint, laps=0, until=size)
    yield
    await flow.kickoff()
    assert flow.state["laps"] == size


async def large_state(kilobytes, checkpoint):
    rows = [{"id": index, "text": "x" * 80} for index in range(kilobytes * 10)]
    flow = Cycle(checkpoint=checkpoint, laps=0, until=50, rows=rows)
    yield
    await flow.kickoff()
    assert flow.state["rows"] == rows


async def resume(steps, checkpoint):
    async def act():
        return "x" * 200

    llm = ScriptedLLM([*(ToolCall("act") for _ in range(steps // 2)), "done"])
    agent = crewrt.Agent(name="Worker", llm=llm, tools=[act], max_iter=steps, checkpoint=checkpoint)
    run_id = (await agent.kickoff("Go")).run_id
    yield
    assert (await agent.resume(run_id)).raw == "done"


async def model(messages):
    return "x" * 200


async def chained_tasks(size, checkpoint):
    agent, tasks = crewrt.Agent(name="Worker", llm=model), []
    for _ in range(size):
        tasks.append(crewrt.Task(description="Go on", agent=agent, context=tasks[-1:]))
    crew = crewrt.Crew(tasks=tasks, checkpoint=checkpoint)
    yield
    assert len((await crew.kickoff()).tasks_output) == size


async def persisted_turns(turns, checkpoint):
    for turn in range(turns + 50):
        if turn == turns:
            yield
        flow = Cycle(persistence=checkpoint)
        await flow.kickoff({"id": "a", "until": 0, **({} if turn else {"laps": 0})})
    assert flow.state["laps"] == turns + 50


async def discussion_turns(discussions, checkpoint):
    agent, session = crewrt.Agent(name="Helper", llm=model), crewrt.Session("s", store=checkpoint)
    for number in range(discussions):
        await agent.kickoff("Hello", session=(latest := await session.create_discussion(str(number))))
    yield
    for _ in range(50):
        await agent.kickoff("Hello", session=latest)


async def session_turns(turns, checkpoint):
    """Each turn opens the session anew, as a web service would."""
    agent = crewrt.Agent(name="Helper", llm=model)
    for turn in range(turns + 50):
        if turn == turns:
            yield
        await agent.kickoff("Hello", session=crewrt.Session("s", store=checkpoint))


JOBS = [
    ("flow: fan-out of {:,}", fan_out, 1000, (False, True)),
    ("flow: cycle of {:,} laps", cycle, 10_000, (False, True)),
    ("flow: 50 steps on {:,} KB of state", large_state, 1000, (False, True)),
    ("50 turns on a stored session of {:,}", session_turns, 1000, (True,)),
    ("50 turns beside {:,} discussions", discussion_turns, 300, (True,)),
    ("50 runs on a persisted id after {:,}", persisted_turns, 1000, (True,)),
    ("crew: {:,} tasks, each given the last one's result", chained_tasks, 1000, (False, True)),
    ("resume a run of {:,} steps", resume, 1000, (True,)),
]


def kilobytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).glob("runs.db")) / 1e3


async def measure(job, size, saved):
    """The least CPU time of three, in ms, and the KB stored. What comes before the job's `yield` is not timed."""
    times = []
    for _ in range(3):
        with TemporaryDirectory(dir=Path(__file__).parent) as folder:
            run = job(size, saved and crewrt.CheckpointConfig(Path(folder, "runs.db")))
            await anext(run)
            started = time.process_time()
            await anext(run, None)
            times.append(1e3 * (time.process_time() - started))
            await crewrt.aclose()
            stored = kilobytes_in(folder)
    return min(times), stored


async def main():
    print("| Job | Checkpoint | CPU ms | at a tenth the size | ratio | KB stored | at a tenth |\n|" + " --- |" * 7)
    for title, job, size, modes in JOBS:
        for saved in modes:
            (small, small_kb), (large, large_kb) = [await measure(job, n, saved) for n in (size // 10, size)]
            stored = f"{large_kb:,.0f} | {small_kb:,.0f}" if saved else " | "
            times = f"{large:,.1f} | {small:,.1f} | {large / small:.1f}x"
            print(f"| {title.format(size)} | {'yes' if saved else 'no'} | {times} | {stored} |", flush=True)


asyncio.run(main())
