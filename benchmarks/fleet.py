"""The `loop` workload on PostgreSQL, and then on two workers. `make services` installs the servers."""

import asyncio
import os
import random
import statistics
import sys
import time
from contextlib import asynccontextmanager

from benchmarks.runtimes import on_crewrt
from benchmarks.workloads import checked
from crewrt.distributed import Fleet
from crewrt.postgres import Database
from tests.services import Postgres, Temporal

RUNS, AT_ONCE, CALLS_A_RUN = 1000, 50, 7


@asynccontextmanager
async def process(*arguments):
    """Yields it with its first line."""
    started = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, stdout=asyncio.subprocess.PIPE)
    try:
        yield started, (await started.stdout.readline()).decode().strip()
    finally:
        if started.returncode is None:
            started.kill()
        await started.wait()


async def measured(name, url, job):
    query = "SELECT pg_current_wal_lsn() - '0/0', txid_current(), pg_database_size(current_database())"
    await job(RUNS)
    [before], began, numbers = await Database.at(url).fetch(query), time.monotonic(), iter(range(RUNS))

    async def work():
        for number in numbers:
            await job(number)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    seconds, [after] = time.monotonic() - began, await Database.at(url).fetch(query)
    [(rows,)] = await Database.at(url).fetch("SELECT count(*) FROM crewrt.commits")
    wal, transactions, size = (float(new - old) / RUNS for new, old in zip(after, before, strict=True))
    print(
        f"{name}: {RUNS / seconds:.0f} runs a second. A run of {CALLS_A_RUN} calls: {rows / (RUNS + 1):.1f} journal "
        f"writes, {transactions:.2f} transactions, {wal / 1000:.1f} KB of WAL, {size / 1000:.1f} KB stored",
        flush=True,
    )


async def on_workers(name, url, temporal, *, kill_every=None):
    fleet, lost = Fleet(url, temporal, task_queue=name), []
    command = "crewrt", "worker", "benchmarks/runtimes/worked_by_crewrt.py:adder"
    command += "--store", url, "--temporal", temporal, "--task-queue", name

    async def keep_worker(chance):
        while True:
            async with process(*command):
                await asyncio.sleep(chance.uniform(0, 2 * kill_every) if kill_every else 1e9)
            lost.append(time.time())

    async def answer(prompt):
        return (await (await fleet.submit("adder", {"prompt": prompt})).result()).raw

    workers = [asyncio.create_task(keep_worker(random.Random(seed))) for seed in range(2)]
    await measured(name, url, lambda number: checked(answer, "loop", number))
    for worker in workers:
        worker.cancel()
    await asyncio.wait(workers)
    if kill_every:
        await report_takeovers(fleet, lost)


async def report_takeovers(fleet, kills):
    """From a run's last write by a worker that died to its first by the next."""
    query = """
        SELECT min(at) - lag(max(at)) OVER (PARTITION BY run ORDER BY epoch)
        FROM (SELECT run, epoch, (records::json -> -1 ->> 'at')::float8 AS at FROM crewrt.commits) AS writes
        GROUP BY run, epoch
    """
    gaps = [gap for (gap,) in await fleet.board.database.fetch(query) if gap]
    print(
        f"  {len(kills)} kills cut off {len(gaps)} attempts. Takeover, with a heartbeat timeout of "
        f"{fleet.heartbeat_timeout} s: median {statistics.median(gaps):.1f} s, longest {max(gaps):.1f} s"
    )


async def main(postgres, temporal):
    async with process("benchmarks.server") as (_, model_url):
        os.environ.update(MODEL_URL=model_url, OPENAI_API_KEY="none")
        answer = await on_crewrt.agent(model_url, "loop", url := postgres.new_database())
        await measured("one process, no Temporal", url, lambda number: checked(answer, "loop", number))
        await on_workers("two workers", postgres.new_database(), temporal.address)
        await on_workers("two workers, killed at random", postgres.new_database(), temporal.address, kill_every=6)


if __name__ == "__main__":
    with Postgres() as database_server, Temporal() as temporal_server:
        asyncio.run(main(database_server, temporal_server))
