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
from pathlib import Path

from benchmarks.peers import NO_TELEMETRY, OURS, PEERS, ROOT, python_for

WORKLOADS = ["loop", "stream", "durable", "flow", "cold", "crowd", "hierarchy", "batch"]
ONLY_ON = {
    "durable": {"langgraph", "crewai"},
    "flow": {"langgraph", "crewai"},
    "hierarchy": {"crewai"},
    "batch": {"crewai"},
}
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
    print(f"| Workload | {' | '.join(runtimes)} | best peer / crewrt |\n|{' --- |' * (len(runtimes) + 2)}")
    for row, by_runtime in samples.items():
        medians = {runtime: statistics.median(values) for runtime, values in by_runtime.items()}
        cells = [f"{medians[runtime]:.3g}" if runtime in medians else "" for runtime in runtimes]
        best = min((median for runtime, median in medians.items() if runtime in PEERS), default=None)
        ratios = [f"{best / medians[name]:.1f}x" for name in OURS[1:] if best and name in medians]
        print(f"| {row} | {' | '.join(cells)} | {', observed '.join(ratios)} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--only", nargs="*", default=list(PEERS), choices=list(PEERS), help="the peers to run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runtimes = [*OURS, *options.only]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    packages = [str(Path(path)) for path in sys.path if path.endswith("site-packages")]
    sources = ["crewrt", "crewrt/providers", "crewrt/tools", "benchmarks/runtimes"]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", *sources, *packages], cwd=ROOT, check=False)
    samples = defaultdict(lambda: defaultdict(list))
    with subprocess.Popen([sys.executable, "-m", "benchmarks.server"], cwd=ROOT, stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().decode().strip()
            for workload in options.workloads:
                entrants = [name for name in runtimes if name in ONLY_ON.get(workload, runtimes) or name in OURS[1:]]
                for _ in range(options.repeats):  # runtimes take turns, so that a slow minute hits them all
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
    report(samples, runtimes)


main()
