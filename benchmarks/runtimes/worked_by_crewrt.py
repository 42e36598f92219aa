import os

from benchmarks.runtimes import add
from benchmarks.runtimes.on_crewrt import crew_for
from crewrt import tool

adder = crew_for(os.environ["MODEL_URL"], "loop", [tool(idempotent=True)(add)])
