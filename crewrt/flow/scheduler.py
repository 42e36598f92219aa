"""Decide what runs next. It does no I/O, so the same completions in the same order give the same answers."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from crewrt.flow.decorators import Join
from crewrt.flow.graph import Condition, Graph, Method, triggers_in

Lap = dict[str, int]
"""The chain of method runs that led to an event, with finished loops cut out: each method's name and serial number.

Two events belong to the same lap unless their chains hold different runs of one method.
"""


@dataclass(slots=True, eq=False)
class Firing:
    method: Method
    key: str
    number: int
    """How many times the method had fired before."""
    argument: Any
    lap: Lap
    asks: bool = False
    """It is the second half of a method under `@human_feedback`."""
    base: Any = None
    """The state as it stood when this fired."""


class Scheduler:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._counts: dict[str, int] = {}
        self._serial = 0
        self._gates: dict[Method, Gate] = {}
        self.open: dict[str, Firing] = {}
        """What has fired and not completed."""

    def begin(self, inputs: dict[str, Any]) -> list[Firing]:
        trigger = "crewai_trigger_payload"
        return [
            self._fire(m, inputs.get(trigger) if m.parameter == trigger else inputs, {}) for m in self._graph.starts
        ]

    def complete(self, firing: Firing, output: Any, label: str | None) -> list[Firing]:
        method, listeners = firing.method, self._graph.listeners
        if method.feedback and not firing.asks:
            second = Firing(method, f"{firing.key}.feedback", firing.number, output, firing.lap, asks=True)
            self.open[second.key] = second
            fired = [second]
        else:
            # A method that listens to its own name means the label of that name, not itself.
            heard = [(each, method.name) for each in listeners.get(method.name, ()) if each is not method]
            if label is not None:
                heard += [(each, label) for each in listeners.get(label, ()) if label != method.name or each is method]
            fired = [
                self._fire(listener, output, lap)
                for listener, trigger in heard
                if (lap := self._meets(listener, trigger, firing.lap)) is not None
            ]
        del self.open[firing.key]
        return fired

    def _meets(self, listener: Method, trigger: str, lap: Lap) -> Lap | None:
        if not isinstance(listener.condition, Join):
            return lap
        if listener not in self._gates:
            self._gates[listener] = Gate(listener.condition, listener.name, self)
        return self._gates[listener].arrive(trigger, lap)

    def _fire(self, method: Method, argument: Any, lap: Lap) -> Firing:
        name = method.name
        count = self._counts[name] = self._counts.get(name, -1) + 1
        if self._graph.has_joins:
            self._serial += 1
            loop_start = lap.get(name)
            lap = dict(lap) if loop_start is None else {step: n for step, n in lap.items() if n < loop_start}
            lap[name] = self._serial
        firing = Firing(method, f"{name}:{count}", count, argument, lap)
        self.open[firing.key] = firing
        return firing

    def live_laps(self) -> Iterator[Lap]:
        """Those from which more events may come."""
        yield from (firing.lap for firing in self.open.values())
        for gate in self._gates.values():
            yield from (lap for queue in gate.queues() for lap in queue)


class Gate:
    """The progress of one `and_` or `or_`."""

    def __init__(self, join: Join, listener: str, scheduler: Scheduler) -> None:
        self._is_and, self._listener, self._scheduler = join.kind == "and", listener, scheduler
        self._parts: list[Gate | None] = [
            Gate(p, listener, scheduler) if isinstance(p, Join) else None for p in join.parts
        ]
        self._routes: dict[str, list[int]] = {}
        for index, part in enumerate(join.parts):
            for trigger in _distinct(part):
                self._routes.setdefault(trigger, []).append(index)
        self._waiting: dict[int, deque[Lap]] = {}
        self._fired: list[Lap] = []
        self._tidy_at = 8

    def arrive(self, trigger: str, lap: Lap) -> Lap | None:
        """The lap to fire with, if this arrival meets the condition."""
        if not self._is_and and any(self._repeats(lap, fired) for fired in reversed(self._fired)):
            return None
        for index in self._routes[trigger]:
            part = self._parts[index]
            if (met := lap if part is None else part.arrive(trigger, lap)) is None:
                continue
            if not self._is_and:
                self._remember(met)
                return met
            self._waiting.setdefault(index, deque()).append(met)
        return self._consume(lap) if len(self._waiting) == len(self._parts) else None

    def queues(self) -> Iterator[deque[Lap]]:
        yield from self._waiting.values()
        for part in filter(None, self._parts):
            yield from part.queues()

    def _repeats(self, lap: Lap, fired: Lap) -> bool:
        # An event that the listener itself led to begins a new lap.
        return lap.get(self._listener) == fired.get(self._listener) and _agree(lap, fired)

    def _consume(self, last: Lap) -> Lap:
        """Take one arrival of each part: that of the same lap if there is one, or else the oldest."""
        merged: Lap = {}
        for index, queue in list(self._waiting.items()):
            chosen = next((lap for lap in queue if _agree(lap, last)), queue[0])
            queue.remove(chosen)
            if not queue:
                del self._waiting[index]
            merged.update({step: n for step, n in chosen.items() if n > merged.get(step, 0)})
        return merged

    def _remember(self, lap: Lap) -> None:
        for part in filter(None, self._parts):
            part._discard(lap)
        if len(self._fired) >= self._tidy_at:
            live = list(self._scheduler.live_laps())
            self._fired = [fired for fired in self._fired if any(_agree(fired, other) for other in live)]
            self._tidy_at = 8 + 2 * len(self._fired)
        self._fired.append(lap)

    def _discard(self, fired: Lap) -> None:
        """The `or_` above has fired, so what this half-met join holds of that lap is spent."""
        kept = {index: deque(lap for lap in queue if not _agree(lap, fired)) for index, queue in self._waiting.items()}
        self._waiting = {index: queue for index, queue in kept.items() if queue}
        for part in filter(None, self._parts):
            part._discard(fired)


def _agree(one: Lap, other: Lap) -> bool:
    return all(one[step] == other[step] for step in one.keys() & other.keys())


def _distinct(condition: Condition) -> Iterable[str]:
    return dict.fromkeys(triggers_in(condition))
