"""Time listing, searching and editing in repositories of rules: python -m benchmarks.rules [--rules 500 5000]."""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from crewrt.knowledge import Knowledge
from crewrt.rules import RuleStatus, RulesWorkflow

REPEATS = 7
WORDS = [f"word{number}" for number in range(20_000)]
QUERY = "word3 word120 word4000"


class Timings(defaultdict[str, list[float]]):
    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name].append(time.perf_counter() - start)


def fill(folder: Path, count: int) -> None:
    """Rules of 200 words, drawn by Zipf's law, all in one folder: the worst layout for git's trees."""
    chance, weights = random.Random(0), list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
    for number in range(count):
        front = f"title: Rule {number}\nslugs: [rule-{number}]\ntags: [team{number % 10}]\nrole: rule"
        text = " ".join(chance.choices(WORDS, cum_weights=weights, k=200))
        (folder / f"{number}.md").write_text(f"---\n{front}\n---\n{text}\n", "utf-8")
    git = ["git", "-C", str(folder), "-c", "user.name=Benchmark", "-c", "user.email=b@example.com", "-c", "gc.auto=0"]
    for command in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Add the rules"]):
        subprocess.run([*git, *command], check=True)


def run_cli(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "crewrt", "rules", *arguments, "--repo", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


async def measure(folder: Path, count: int, drafts: int) -> Timings:
    timings, workflow = Timings(list), await RulesWorkflow.open(folder)
    knowledge = Knowledge([workflow.as_knowledge_source()])
    with timings.of("First search, which indexes"):
        await workflow.search_rules(QUERY)
    with timings.of("First query as a knowledge source"):
        await knowledge.query(QUERY)
    for number in range(drafts):
        await workflow.create_rule(f"drafts/{number}.md", {}, "Later.")
    for number in range(REPEATS):
        with timings.of("List"):
            assert len(await workflow.get_rules_by_status(RuleStatus.PUBLISHED)) == count
        with timings.of("Search"):
            assert await workflow.search_rules(QUERY, tags=["team3"])
        with timings.of("Query as a knowledge source"):
            await knowledge.query(QUERY)
        with timings.of("`crewrt rules list`, a new process"):
            run_cli(folder, "list")
        with timings.of("`crewrt rules search`, a new process"):
            run_cli(folder, "search", QUERY)
        with timings.of("Update one rule"):
            await workflow.update_rule(f"{number}.md", content="Changed.")
        request = await workflow.create_pull_request([f"{number}.md"], "Why not")
        with timings.of("Merge it, with main checked out"):
            await workflow.merge(request)
        with timings.of("Search after that merge"):
            assert await workflow.search_rules("changed")
        await knowledge.query(QUERY)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--drafts", type=int, default=0, help="how many other drafts are open")
    options = parser.parse_args()
    columns = []
    for count in options.rules:
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), count)
            columns.append(asyncio.run(measure(Path(folder), count, options.drafts)))
    print("| Median |", " | ".join(f"{count:,} rules" for count in options.rules), "|")
    print("| --- " * (len(columns) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{statistics.median(each[name]) * 1000:,.0f} ms" for each in columns), "|")


if __name__ == "__main__":
    main()
