"""Short ways to make the agents and crews that many tests need."""

import asyncio
import os
import sys
from pathlib import Path

from crewrt import Agent, Crew, Task

ROOT = Path(__file__).parent.parent


def agent(llm, *tools, **options):
    return Agent(**{"role": "Helper", "goal": "Help", "backstory": "Kind.", **options}, llm=llm, tools=list(tools))


def crew(worker, *descriptions, **options):
    tasks = [Task(description=text, expected_output="Text", agent=worker) for text in descriptions or ["Work"]]
    return Crew(agents=[worker], tasks=tasks, **options)


def tool_results(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]


async def chunks_of(stream):
    async with stream as run:
        return [chunk async for chunk in run], await run.result()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def spawn(*arguments, **environment):
    """Start Python with pipes, and with this folder's modules importable."""
    pipe = asyncio.subprocess.PIPE
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    return await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment)


async def python(*arguments, **environment):
    """Run Python to its end, and return its exit code, output and error output."""
    process = await spawn(*arguments, **environment)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()
