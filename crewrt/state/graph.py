"""A run's events as a graph of parents, children and order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from crewrt import events

if TYPE_CHECKING:
    from crewrt.state.history import StepInfo

EVENT_TYPES = {
    "crew": ("crew_kickoff_started", "crew_kickoff_completed"),
    "task": ("task_started", "task_completed"),
    "agent": ("agent_execution_started", "agent_execution_completed"),
    "llm": ("llm_call_started", "llm_call_completed"),
    "tool": ("tool_usage_started", "tool_usage_finished"),
    "guardrail": ("llm_guardrail_started", "llm_guardrail_completed"),
    "flow": ("flow_started", "flow_finished"),
    "method": ("method_execution_started", "method_execution_finished"),
    "question": ("human_feedback_requested", "human_feedback_received"),
}


@dataclass(eq=False, slots=True)
class EventNode:
    event: events.BaseEvent
    parent: EventNode | None = field(default=None, repr=False)
    """The start of the step that this happened in. A step's start and end have the same parent."""
    children: list[EventNode] = field(default_factory=list, repr=False)
    previous: EventNode | None = field(default=None, repr=False)
    next: EventNode | None = field(default=None, repr=False)
    started: EventNode | None = field(default=None, repr=False)
    """On a step's end, its start."""
    ended: EventNode | None = field(default=None, repr=False)

    def descendants(self) -> Iterator[EventNode]:
        for child in self.children:
            yield child
            yield from child.descendants()


class EventRecord:
    """Give it events in order, from a stream or a subscription. Those of different runs are not linked."""

    def __init__(self, initial: Iterable[events.BaseEvent] = ()) -> None:
        self.nodes: list[EventNode] = []
        self._starts: dict[tuple[str, str | None], EventNode] = {}
        self._last: dict[str, EventNode] = {}
        for event in initial:
            self.add(event)

    def add(self, event: events.BaseEvent) -> EventNode:
        node = EventNode(event, previous=self._last.get(event.run_id))
        if node.previous:
            node.previous.next = node
        own_start = self._starts.get((event.run_id, event.path))
        node.parent = self._starts.get((event.run_id, event.parent))
        if isinstance(event, events.StepStartedEvent):
            self._starts[event.run_id, event.path] = node
        elif own_start and isinstance(event, events.StepEndedEvent):
            node.started, own_start.ended = own_start, node
        elif own_start:
            node.parent = own_start
        if node.parent:
            node.parent.children.append(node)
        self._last[event.run_id] = node
        self.nodes.append(node)
        return node

    @classmethod
    def of_steps(cls, run_id: str, steps: "Iterable[StepInfo]") -> Self:
        timed: list[tuple[float, int, events.BaseEvent]] = []
        for step in steps:
            parent, depth = step.path.rpartition("/")[0] or None, step.path.count("/")
            started, ended = EVENT_TYPES.get(step.kind, ("step_started", "step_completed"))
            start = events.StepStartedEvent(type=started, run_id=run_id, path=step.path, parent=parent)
            timed.append((step.started_at, depth, start))
            if step.ended_at is not None:
                end = events.StepCompletedEvent(type=ended, run_id=run_id, path=step.path, parent=parent)
                timed.append((step.ended_at, 1000 - depth, end))
        timed.sort(key=lambda entry: entry[:2])
        return cls(event.model_copy(update={"time": at, "seq": seq}) for seq, (at, _, event) in enumerate(timed, 1))

    @property
    def roots(self) -> list[EventNode]:
        return [node for node in self.nodes if node.parent is None]

    def find(self, event_type: str) -> list[EventNode]:
        return [node for node in self.nodes if node.event.type == event_type]

    def __iter__(self) -> Iterator[EventNode]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)
