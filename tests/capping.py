"""Run code in a process whose memory and time are capped, so that a blow-up or a hang kills it."""

import sys
from textwrap import dedent, indent

import pytest

from tests.builders import python

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on address space")

PROGRAM = """
import asyncio, resource, signal, sys, threading
signal.alarm(120)
{caps}
threading.stack_size(2**21)
from pathlib import Path
from crewrt import *
from crewrt import documents, knowledge, tools
from crewrt.errors import CrewrtError
from crewrt.flow import Flow, router, start
from crewrt.llm.messages import ToolCall
from pydantic import create_model
from tests.builders import agent, crew

URL = sys.argv[1]
Answer = create_model("Answer", b=(int, ...))

def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value

def model(name="openai/test", **settings):
    return LLM(name, **dict(base_url=URL, api_key="test", max_retries=0) | settings)

def embedder(**config):
    return dict(provider="openai", config=dict(base_url=URL, api_key="test", max_retries=0, **config))

def always(reply):
    async def answer(messages):
        return reply
    return answer

async def ping():
    return "pong"

async def main():
{code}

try:
    asyncio.run(main())
except CrewrtError as error:
    print(type(error).__name__, str(error)[:3000])
"""
CAPS = """
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
"""
CAPS_FROM_HERE = """
import os, time
with open("/proc/self/statm", "rb") as sizes:
    resource.setrlimit(resource.RLIMIT_AS, (int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE") + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 15,) * 2)
"""
ONE_THREAD = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}  # each core would reserve address space


async def capped(code, server=None, load=None):
    """What the code prints, or the crewrt error that it raises. Any other ending fails the test.

    `load` is code that runs first, and whose cost depends on the machine. The code then gets half the memory on top.
    """
    program = PROGRAM.format(caps=load + CAPS_FROM_HERE if load else CAPS, code=indent(dedent(code), "    "))
    status, out, err = await python("-c", program, server.url if server else "", **ONE_THREAD)
    assert status == 0, err[-2000:]
    return out
