"""Run the workloads on each runtime in turn, and print a table with the ratios."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.peers import NO_TELEMETRY, OURS, PEERS, ROOT, python_for

AGENT_PEERS = ["agno", "openai_agents", "langgraph", "pydantic_ai"]
HEADLINE = {
    "loop": [*OURS, *PEERS],
    "stream": [*OURS, *PEERS],
    "durable": [*OURS[1:], "langgraph", "crewai"],
    "flow": [*OURS[1:], "langgraph", "crewai"],
    "cold": [*OURS, *PEERS],
    "crowd": [*OURS, *PEERS],
}
FEATURES = {
    "sync_tools": AGENT_PEERS,
    "sync_flow": ["langgraph", "crewai"],
    "laps:100": ["langgraph", "crewai"],
    "laps:1000": ["langgraph", "crewai"],
    "laps:10000": ["langgraph", "crewai"],
    "blocking": PEERS,
    "tools:100": AGENT_PEERS,
    "tools:1000": [],
    "history:200": AGENT_PEERS,
    "history:2000": [],
    "tasks:100": ["crewai"],
    "tasks:1000": [],
    "hierarchy": ["crewai"],
    "batch": ["crewai"],
    "structure": AGENT_PEERS,
    "responses": AGENT_PEERS,
    "anthropic": ["agno", "pydantic_ai"],
    "gemini": ["agno", "pydantic_ai"],
    "subscribers:10": ["crewai"],
    "subscribers:100": [],
    "hooks": ["agno", "openai_agents"],
    "tracing": [],
    "sessions": ["agno", "openai_agents"],
    "postgres": ["langgraph"],
    "json_store": [],
    "knowledge:1000": [],
    "knowledge:10000": [],
    "command_help": ["crewai"],
    "command_run": [],
}
ENTRANTS = HEADLINE | {name: ["crewrt", *peers] for name, peers in FEATURES.items()}
REPEATS = {"loop": 3, "stream": 3, "durable": 3, "flow": 3, "cold": 7}
TIME_LIMIT = 150
LONG = 20
"""A measurement that takes longer than this many seconds is not repeated."""


def measure(runtime, workload, url):
    command = [python_for(runtime), "-m", "benchmarks.workloads", runtime, workload, url]
    environment = {**os.environ, **NO_TELEMETRY, "OPENAI_API_KEY": "none"}
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT, check=False
        )
    except subprocess.TimeoutExpired:
        print(f"{runtime} {workload}: not done in {TIME_LIMIT} s", file=sys.stderr)
        return {}
    if done.returncode:
        raise SystemExit(f"{runtime} failed {workload}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report(samples, runtimes):
    """Print the table, and return each row's ratio."""
    found = {}
    runtimes = [name for name in runtimes if any(name in by_runtime for by_runtime in samples.values())]
    print(f"| Workload | {' | '.join(runtimes)} | best peer / crewrt |\n|{' --- |' * (len(runtimes) + 2)}")
    for row, by_runtime in samples.items():
        medians = {runtime: statistics.median(values) for runtime, values in by_runtime.items()}
        cells = [f"{medians[runtime]:.3g}" if runtime in medians else "" for runtime in runtimes]
        best = min((median for runtime, median in medians.items() if runtime in PEERS), default=None)
        ratios = [f"{best / medians[name]:.1f}x" for name in OURS[1:] if best and name in medians]
        print(f"| {row} | {' | '.join(cells)} | {', observed '.join(ratios)} |")
        if best:
            found[row] = best / medians["crewrt"]
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", default=list(HEADLINE), help=f"all, features, or of {list(ENTRANTS)}")
    parser.add_argument("--only", nargs="*", default=list(PEERS), choices=list(PEERS), help="the peers to run")
    parser.add_argument("--repeats", type=int, help="by default 3, 7 for cold, and 1 for crowd and the features")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this SVG file")
    options = parser.parse_args()
    runtimes = [*OURS, *options.only]
    workloads = {"all": list(ENTRANTS), "features": list(FEATURES)}.get(options.workloads[0], options.workloads)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    packages = [str(Path(path)) for path in sys.path if path.endswith("site-packages")]
    sources = ["crewrt", "crewrt/providers", "crewrt/tools", "benchmarks/runtimes"]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", *sources, *packages], cwd=ROOT, check=False)
    samples = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        if "postgres" in workloads:
            from tests.services import Postgres

            os.environ["BENCHMARK_DATABASE"] = stack.enter_context(Postgres()).new_database()
        command = [sys.executable, "-m", "benchmarks.server"]
        server = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
        try:
            url = server.stdout.readline().decode().strip()
            for workload in workloads:
                entrants = [name for name in runtimes if name in ENTRANTS.get(workload, ["crewrt"])]
                # Runtimes take turns, so that a slow minute hits them all.
                for _ in range(options.repeats or REPEATS.get(workload, 1)):
                    for runtime in list(entrants):
                        started = time.monotonic()
                        figures = measure(runtime, workload, url)
                        print(workload, runtime, figures, file=sys.stderr)
                        if time.monotonic() - started > LONG:
                            entrants.remove(runtime)
                        for unit, value in figures.items():
                            samples[f"{workload}, {unit}"][runtime].append(value)
        finally:
            server.terminate()
    ratios = report(samples, runtimes)
    if options.chart:
        options.chart.write_text(chart(ratios), "utf-8")


main()
