"""Run one job of the soak in some way, perhaps stop it at some moment, and judge how it ended."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress

from crewrt import HumanFeedbackPending, event_bus
from crewrt.errors import RunCancelledError, RunNotFoundError
from crewrt.events import StepEndedEvent, StepStartedEvent

AT_ONCE = 100
WAYS = {"kickoff": 12, "chunks": 4, "events": 1, "left": 1, "dropped": 1}
STOPS = {None: 34, "cancel": 2, "cancel twice": 1, "bus": 1, "deadline": 2}
STOPPED = object()


def pick(random, weights):
    return random.choices([*weights], [*weights.values()])[0]


class Ledger:
    """Hears each event as it is emitted, and pairs the starts of steps with their ends."""

    order = 0

    def __init__(self):
        self.open, self.alarms = set(), {}
        self.counts, self.faults = Counter(), []

    def __call__(self, event):
        step = event.run_id, event.path
        if isinstance(event, StepStartedEvent):
            self.counts["steps started"] += 1
            if step in self.open:
                self.faults.append(f"{step} started twice")
            if event.parent and (event.run_id, event.parent) not in self.open:
                self.faults.append(f"{step} started outside its parent")
            self.open.add(step)
        elif isinstance(event, StepEndedEvent):
            self.counts["steps ended"] += 1
            if step not in self.open:
                self.faults.append(f"{step} was not open at its {event.type}")
            if event.parent and (event.run_id, event.parent) not in self.open:
                self.faults.append(f"{step} outlived its parent")
            self.open.discard(step)
        if alarm := self.alarms.get(event.run_id):
            alarm(event.seq)


class Attempt:
    """A run, with the resumes that it takes to finish it."""

    def __init__(self, plan, run_id, checkpoint, random, ledger):
        self.plan, self.run_id, self.random, self.ledger = plan, run_id, random, ledger
        self.checkpoint = checkpoint
        self.way, self.stop = pick(random, WAYS), pick(random, STOPS)
        self.disturbed, self.orphan = False, None
        self._make()

    def _make(self):
        runnable, options = self.plan.runnable, {"checkpoint": self.checkpoint}
        if isinstance(runnable, type):  # an instance of a flow is one run
            runnable, options = runnable(**options), {}
        self.runnable, self.options = runnable, {**self.plan.options, **options}

    async def check(self):
        """Return how it ended, or raise if that is wrong."""
        expected = self.plan.expected
        planned_error = expected if isinstance(expected, type) else ()
        try:
            output = await self._stoppable()
            if output is STOPPED:
                assert self.disturbed, "it was cancelled, but by nobody"
                if self.orphan:  # if it fails before it is dropped, asyncio logs the error that nobody has read
                    await asyncio.wait([self.orphan])
                    with suppress(asyncio.CancelledError, HumanFeedbackPending):
                        self.orphan.result()
                going = [run for run in event_bus.runs() if run.run_id == self.run_id and not run.task.done()]
                assert not going, "it outlived its caller"
                if not self.checkpoint:
                    return "stopped"
                self._make()
                try:
                    output = await self._resume(self.run_id, {})
                except RunNotFoundError:
                    return "stopped before it was saved"
            while isinstance(output, HumanFeedbackPending):
                run = self.run_id if self.checkpoint else output
                output = await self._resume(run, {request.id: True for request in output.requests})
        except planned_error:
            return "failed as planned"
        tasks = getattr(output, "tasks_output", None) or [output]
        got = " | ".join(getattr(task, "raw", task) for task in tasks)
        assert got == expected, f"expected {expected!r}, got {got!r}"
        return "right"

    async def _resume(self, run, answers):
        self.ledger.counts["resumes after a pause" if answers else "resumes after a stop"] += 1
        try:
            return await self.runnable.resume(run, answers=answers, **self.options)
        except HumanFeedbackPending as pending:
            return pending

    async def _stoppable(self):
        caller = asyncio.create_task(self._call())
        stopper = self.stop and asyncio.create_task(self._stop(caller))
        await asyncio.wait([caller])
        if stopper:
            stopper.cancel()
            await asyncio.wait([stopper])
            self.ledger.alarms.pop(self.run_id, None)
        return STOPPED if caller.cancelled() else caller.result()

    async def _stop(self, caller):
        """Strike a few turns of the loop after the start, after a chosen event, or after a while."""
        random, due = self.random, asyncio.Event()
        moment, turns = random.choice(["start", "event", "event", "time"]), random.randrange(6)
        if moment == "event":
            chosen = random.randrange(1, 14)
            self.ledger.alarms[self.run_id] = lambda seq: seq >= chosen and due.set()
            await due.wait()
        elif moment == "time":
            await asyncio.sleep(random.uniform(0, 0.2))
        for _ in range(turns):
            await asyncio.sleep(0)
        if caller.done():
            return
        self.disturbed = True
        self.ledger.counts[f"stops: {self.stop}"] += 1
        if self.stop == "bus":
            event_bus.cancel(self.run_id)
        elif self.stop == "deadline":
            self.deadline.reschedule(0)
        else:
            caller.cancel()
            for _ in range(turns + 1 if self.stop == "cancel twice" else 0):
                await asyncio.sleep(0)
            if self.stop == "cancel twice":
                caller.cancel()

    async def _call(self):
        try:
            async with asyncio.timeout(None) as self.deadline:
                if self.way == "kickoff":
                    return await self.runnable.kickoff(self.plan.first, run_id=self.run_id, **self.options)
                return await self._stream()
        except HumanFeedbackPending as pending:
            return pending
        except RunCancelledError:
            return STOPPED
        except TimeoutError:
            if self.deadline.expired():
                return STOPPED
            raise

    async def _stream(self):
        stream = self.runnable.stream(self.plan.first, run_id=self.run_id, **self.options)
        if self.way == "dropped":
            self.disturbed, self.orphan = True, stream.start().task
            try:
                await anext(aiter(stream), None)
            finally:
                del stream
            return STOPPED
        async with stream:
            if self.way == "left":
                self.disturbed = True
                await anext(aiter(stream), None)
                return STOPPED
            texts = defaultdict(str)
            async for item in stream.events() if self.way == "events" else stream:
                assert item.run_id == self.run_id, f"its stream held {item}"
                if item.type in ("reset", "llm_stream_reset"):
                    texts.pop(item.path, None)
                elif item.type in ("text", "llm_stream_chunk"):
                    texts[item.path] += item.content if item.type == "text" else item.chunk
            output = await stream.result()
        if not isinstance(output, HumanFeedbackPending):
            for expected in self.plan.expected.split(" | "):
                assert expected in texts.values(), f"{expected!r} is not in the stream {dict(texts)}"
        return output
