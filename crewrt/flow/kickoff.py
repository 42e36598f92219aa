"""The step that runs a flow: it feeds the scheduler, from the journal first and then from live methods."""

import asyncio
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.errors import FlowLimitError, HumanFeedbackPending, RunConflictError
from crewrt.flow.history import History
from crewrt.flow.method import Completion, MethodRun
from crewrt.flow.persistence import keep_turn
from crewrt.flow.saving import Beginning, completions_in
from crewrt.flow.scheduler import Firing, Scheduler
from crewrt.runtime.equality import Shortcut, shortcut
from crewrt.runtime.parallel import task_group
from crewrt.runtime.scope import Cast
from crewrt.runtime.step import Pause, Step
from crewrt.runtime.values import describe_value, fingerprint_of

if TYPE_CHECKING:
    from crewrt.flow.flow import Flow

TIME_SLICE = 0.0005
"""Seconds for which methods that never wait may hold the event loop."""
SAMPLE = 255
"""How many items of a list a saved run compares exactly after each method. That costs about as much as its commit."""


class FlowRun(Step[Any]):
    kind = "flow"
    completed_type = "flow_finished"

    next_order = 0
    _last: Completion | None = None
    _paused = False
    _yield_at = 0.0

    def __init__(self, flow: "Flow[Any]", options: Mapping[str, Any]) -> None:
        self.flow, self.label, self.request = flow, flow.run_name, options
        self.inputs: dict[str, Any] = dict(options.get("inputs", {}))
        self.scheduler = Scheduler(flow._graph)
        self.in_progress: dict[str, MethodRun] = {}

    @property
    def source(self) -> object:
        return self.flow

    @property
    def is_persisted(self) -> bool:
        return bool(self.flow.persistence and self.run.journal.claim) and "/" not in self.path

    @property
    def runs_one(self) -> bool:
        return len(self.scheduler.open) == 1

    @cached_property
    def inputs_fingerprint(self) -> str:
        return fingerprint_of(describe_value(self.inputs))

    def enter(self) -> None:
        flow = self.flow
        own = {
            name: value for name in ("confirmation_handler", "human_input_provider") if (value := getattr(flow, name))
        }
        self.cast = Cast(None, None, None, {}, {**own, **self.cast.options})
        self.verbose, self.budget = flow.verbose, flow.budget

    async def execute(self) -> Any:
        flow = self.flow
        if flow._running is not None:
            raise RunConflictError(f"This {self.label} is running already. An instance is one run: make one for each.")
        flow._running, flow._charges = self, self.charges
        outer = shortcut.get()  # an inner flow may write to an outer one's state
        shortcut.set(Shortcut(SAMPLE if self.run.journal.claim else 0, outer.loose_classes if outer else set()))
        try:
            self.previous_run, flow._run_id, flow._pending = flow._run_id, self.run.run_id, None
            beginning = Beginning(self)
            self.state = flow._shared = flow._share(await beginning.perform(self, "begin"))
            self.history = flow._history = History()
            self._stamp(self.scheduler.begin(self.inputs))
            await self._replay_finished()
            if beginning.replayed and self.scheduler.open and self.is_persisted:
                await keep_turn(flow, self.run.run_id)
            await self._perform_open()
        finally:
            flow._running = None
        return self._last.output if self._last else None

    def complete(self, firing: Firing, completion: Completion, view: Any) -> list[Firing]:
        """Nothing here waits, so the state, the scheduler and the journal all see completions in one order."""
        self.state.commit(completion.changes, completion.method, firing.base, view, alone=self.runs_one)
        self.history.add(completion, firing.key)
        self.next_order, self._last = max(self.next_order, completion.order + 1), completion
        fired = self.scheduler.complete(firing, completion.output, completion.label)
        if len(fired) > 1:
            self._catch_up(None)
        self._stamp(fired)
        for each in fired if completion.state_field else ():
            each.field = completion.state_field if each.argument is completion.output else None
        return fired

    def _catch_up(self, view: Any) -> None:
        """A run that is not saved compares exactly only when its state is about to be copied or set back."""
        if self._last and self.run.journal.claim is None:
            self._last.changes += self.state.catch_up(view)

    def _stamp(self, firings: list[Firing]) -> None:
        for firing in firings:
            firing.base = self.state.version

    async def _replay_finished(self) -> None:
        journal = self.run.journal
        for count, (key, record) in enumerate(completions_in(journal, self.path) if journal.is_resumed else ()):
            is_same = record.get("fingerprint", self.inputs_fingerprint) == self.inputs_fingerprint
            if is_same and (firing := self.scheduler.open.get(key)):
                await MethodRun(self, firing).perform(self, key)
            if count % 64 == 63:
                await asyncio.sleep(0)

    async def _perform_open(self) -> None:
        firings = list(self.scheduler.open.values())
        while len(firings) == 1:  # a lone method needs no task
            firings = await self._perform(firings[0])
        if firings:
            async with task_group() as group:
                for firing in firings:
                    group.create_task(self._follow(firing, group))
        if self._paused:
            raise Pause

    async def _follow(self, firing: Firing, group: asyncio.TaskGroup) -> None:
        while len(firings := await self._perform(firing)) == 1:
            firing = firings[0]
        for each in firings:
            group.create_task(self._follow(each, group))

    async def _perform(self, firing: Firing) -> list[Firing]:
        """Run one method, and return what may start next. After a pause, that is only the asking of a person."""
        method, limit = firing.method, self.flow.max_method_calls
        if not firing.asks and firing.number >= limit:
            raise FlowLimitError(
                f"{self.label}.{method.name} was triggered more than max_method_calls={limit} times. "
                "Give its cycle a way out, or raise the limit."
            )
        step = self.in_progress[firing.key] = MethodRun(self, firing)
        try:
            await step.perform(self, firing.key)
        except Pause:
            self._paused = True
            self._catch_up(step.view)
            return []
        finally:
            del self.in_progress[firing.key]
        fired = [each for each in step.fired if each.asks] if self._paused else step.fired
        if len(self.scheduler.open) > 1 or time.monotonic() > self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = time.monotonic() + TIME_SLICE
        return fired

    def pause_result(self, pending: HumanFeedbackPending) -> Any:
        self.flow._note_pause(pending)
        return pending

    def emit_started(self) -> None:
        self.emit(events.FlowStartedEvent, flow_name=self.label, inputs=self.inputs)

    def emit_completed(self, result: Any) -> None:
        self.emit(events.FlowFinishedEvent, flow_name=self.label, result=result, state=self.state.version.value)

    def emit_failed(self, error: str) -> None:
        self.emit(events.FlowFailedEvent, flow_name=self.label, error=error)

    def emit_paused(self) -> None:
        self.emit(events.FlowPausedEvent, flow_name=self.label, flow_id=self.flow.flow_id)
