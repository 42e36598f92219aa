"""Run the soak and print its figures as JSON: `python -m tests.soak JOBS ROUNDS SEED FOLDER`."""

import asyncio
import gc
import json
import logging
import os
import resource
import subprocess
import sys
import threading
import time
import traceback
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from random import Random

from crewrt import CheckpointConfig, JsonProvider, event_bus, events
from crewrt.runtime.run import Run
from tests.soak.jobs import AT_ONCE, Attempt, Ledger, pick
from tests.soak.work import KINDS, Work

PATIENCE = 120
"""Seconds after which a job counts as hung."""


class Soak:
    def __init__(self, url, seed, folder):
        self.work, self.seed, self.ledger, self.samples = Work(url), seed, Ledger(), []
        sqlite, files = CheckpointConfig(folder / "runs.db"), CheckpointConfig(folder / "json", provider=JsonProvider())
        self.stores = [None] * 27 + [sqlite, sqlite, files]

    async def run(self, jobs, rounds):
        """Each round ends at rest, where it is measured. One in ten has no listener, as that path differs."""
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self.ledger.faults.append(str(context)))
        for index in range(rounds):
            numbers = iter(range(jobs * index // rounds, jobs * (index + 1) // rounds))
            async with AsyncExitStack() as stack:
                if index % 10 != 2:
                    await self._listen(stack)
                await asyncio.gather(*(self._work_through(numbers) for _ in range(AT_ONCE)))
                await event_bus.flush()
            self.samples.append(await self._at_rest())
            print(self.samples[-1], dict(self.ledger.counts), *self.ledger.faults[-3:], file=sys.stderr)

    async def _listen(self, stack):
        stack.callback(event_bus.attach(self.ledger, events.BaseEvent))
        stack.enter_context(event_bus.scoped_handlers())
        await stack.enter_async_context(event_bus.subscribe(buffer=50))  # and never read

        @event_bus.on(events.ToolUsageErrorEvent, events.StepCancelledEvent)
        async def failing(event):
            raise RuntimeError("A subscriber failed.")

        @event_bus.on(events.LLMCallRetryEvent)
        def failing_in_thread(event):
            raise RuntimeError("A subscriber failed.")

        @event_bus.on(events.TaskCompletedEvent)
        async def slow(event):
            await asyncio.sleep(0.02)

        @event_bus.on(events.FlowFinishedEvent)
        def slow_in_thread(event):
            time.sleep(0.002)

    async def _work_through(self, numbers):
        for number in numbers:
            random = Random(f"{self.seed}/{number}")
            kind, store = pick(random, KINDS), random.choice(self.stores)
            for turn, plan in enumerate(self.work.plans(f"job{number}", kind, random, store)):
                attempt = Attempt(plan, f"run{number}-{turn}", store, Random(random.random()), self.ledger)
                try:
                    async with asyncio.timeout(PATIENCE):
                        ending = await attempt.check()
                except Exception:
                    ending = "wrong"
                    how = f"{kind}, {attempt.way}, {attempt.stop}, {store and type(store.provider).__name__}"
                    self.ledger.faults.append(f"{attempt.run_id} ({how}): {traceback.format_exc(-6)}")
                self.ledger.counts.update(["runs", f"kind: {kind}", f"way: {attempt.way}", f"ending: {ending}"])
                self.ledger.counts["checkpointed"] += store is not None

    async def _at_rest(self):
        with suppress(TimeoutError):  # a store may still be finishing a write that its run no longer waits for
            async with asyncio.timeout(10):
                while len(asyncio.all_tasks()) > 1:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        holdings = held()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "tasks": [repr(task) for task in asyncio.all_tasks() - {asyncio.current_task()}],
            "open steps": sorted(self.ledger.open),
            "blocks": sys.getallocatedblocks(),
            "peak MB": peak >> (20 if sys.platform == "darwin" else 10),
            **holdings,
        }


def held():
    gc.collect()
    runs = sum(type(thing) is Run for thing in gc.get_objects())
    return {"runs in memory": runs, "threads": threading.active_count(), "descriptors": len(os.listdir("/dev/fd"))}


def main(jobs, rounds, seed, folder):
    logging.getLogger("crewrt").setLevel(logging.CRITICAL)
    command = [sys.executable, "-m", "tests.soak.model", seed]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as server:
        soak, before = Soak(server.stdout.readline().strip(), seed, Path(folder)), held()
        sys.unraisablehook = lambda lost: soak.ledger.faults.append(f"{lost.exc_value!r} in {lost.object!r}")
        asyncio.run(soak.run(int(jobs), int(rounds)))
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(10)
        after = held()
        served = json.loads(server.communicate()[0])
    counts, faults = dict(sorted(soak.ledger.counts.items())), soak.ledger.faults
    figures = {"counts": counts, "served": served, "before": before, "after": after, "rounds": soak.samples}
    print(json.dumps({**figures, "faults": faults}))


if __name__ == "__main__":
    main(*sys.argv[1:])
