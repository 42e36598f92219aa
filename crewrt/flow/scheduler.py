"""Decide what runs next. It does no I/O, so the same completions in the same order give the same answers."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
    field: Any = None
    """The argument is this field of the state itself, so edits to it are writes to the state."""
    base: Any = None
    """The state as it stood when this fired."""


class Scheduler:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._counts: dict[str, int] = {}
        self._serial = 0
        self._gates: dict[Method, Gate] = {}
        self._last_heard: dict[Method, Any] = {}
        self.held: dict[Method, None] = {}
        """Listeners with an `and_` whose parts have all fired, but in different laps."""
        self.open: dict[str, Firing] = {}
        """What has fired and not completed."""

    def begin(self, inputs: dict[str, Any]) -> list[Firing]:
        trigger = "crewai_trigger_payload"
        return [
            self._fire(m, inputs.get(trigger) if m.parameter == trigger else inputs, {}) for m in self._graph.starts
        ]

    def complete(self, firing: Firing, output: Any, label: str | None) -> list[Firing]:
        method, listeners = firing.method, self._graph.listeners
        del self.open[firing.key]
        if method.feedback and not firing.asks:
            second = Firing(method, f"{firing.key}.feedback", firing.number, output, firing.lap, asks=True)
            self.open[second.key] = second
            return [second]
        # A method that listens to its own name means the label of that name, not itself.
        by_name = [each for each in listeners.get(method.name, ()) if each is not method]
        if len(by_name) < len(listeners.get(method.name, ())) and method.name in self._graph.labels_of_others(method):
            # Then so do the others, or they would fire twice.
            by_name = [each for each in by_name if method.name in each.method_triggers]
        fired = self._announce(method.name, by_name, output, firing.lap)
        if label is not None:
            by_label = [each for each in listeners.get(label, ()) if label not in each.method_triggers]
            by_label = [each for each in by_label if label != method.name or each is method]
            fired += self._announce(label, by_label, output, firing.lap)
        return fired + self._release_held() if self.held else fired

    def _announce(self, trigger: str, listeners: list[Method], output: Any, lap: Lap) -> list[Firing]:
        """An event that sends a cycle round again begins a new lap, for all who hear it."""
        if not self._graph.has_joins:
            return [self._fire(listener, output, lap) for listener in listeners]
        fired, is_new_lap = [], False
        for listener in sorted(listeners, key=lambda each: each.name not in lap):
            if (met := self._meets(listener, trigger, output, lap, is_new_lap)) is not None:
                fired.append(self._fire(listener, output, met))
                if listener.name in lap and not is_new_lap:
                    lap, is_new_lap = fired[-1].lap, True
        return fired

    def _meets(self, listener: Method, trigger: str, output: Any, lap: Lap, is_new_lap: bool) -> Lap | None:
        if not isinstance(listener.condition, Join):
            return lap
        if listener not in self._gates:
            self._gates[listener] = Gate(listener.condition, listener, self)
        self._last_heard[listener] = output
        return self._gates[listener].arrive(trigger, lap, is_new_lap)

    def _release_held(self) -> list[Firing]:
        fired = []
        held, self.held = self.held, {}
        for listener in held:
            while (lap := self._gates[listener].pair_across_laps()) is not None:
                fired.append(self._fire(listener, self._last_heard[listener], lap))
        return fired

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

    def __init__(self, join: Join, listener: Method, scheduler: Scheduler) -> None:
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

    def arrive(self, trigger: str, lap: Lap, is_new_lap: bool) -> Lap | None:
        """The lap to fire with, if this arrival meets the condition."""
        if not (self._is_and or is_new_lap) and any(self._repeats(lap, fired) for fired in reversed(self._fired)):
            return None
        for index in self._routes[trigger]:
            part = self._parts[index]
            met = lap if part is None else part.arrive(trigger, lap, is_new_lap)
            if met is not None and not self._is_and:
                return self._remember(met)
            if met is not None:
                self._waiting.setdefault(index, deque()).append(met)
        if len(self._waiting) < len(self._parts):
            return None
        same_lap = [next((each for each in queue if _agree(each, lap)), None) for queue in self._waiting.values()]
        if None in same_lap:
            self._scheduler.held[self._listener] = None
            return None
        return self._consume(same_lap)

    def pair_across_laps(self) -> Lap | None:
        """Join arrivals of different laps, oldest first, once nothing is left to run in the lap that lacks a part."""
        for index, part in enumerate(self._parts):
            if part is not None and (met := part.pair_across_laps()) is not None:
                if not self._is_and:
                    return self._remember(met)
                self._waiting.setdefault(index, deque()).append(met)
        if len(self._waiting) < len(self._parts):
            return None
        oldest = [queue[0] for queue in self._waiting.values()]
        running = [firing.lap for firing in self._scheduler.open.values()]
        for lap in oldest:
            later = [other for other in oldest if any(n > lap.get(step, n) for step, n in other.items())]
            if any(_agree(live, lap) and not _agree(live, other) for other in later for live in running):
                self._scheduler.held[self._listener] = None
                return None
        return self._consume(oldest)

    def queues(self) -> Iterator[deque[Lap]]:
        yield from self._waiting.values()
        for part in filter(None, self._parts):
            yield from part.queues()

    def _repeats(self, lap: Lap, fired: Lap) -> bool:
        # An event that the listener itself led to begins a new lap.
        return lap.get(self._listener.name) == fired.get(self._listener.name) and _agree(lap, fired)

    def _consume(self, chosen: Sequence[Any]) -> Lap:
        """Take these arrivals, one of each part."""
        merged: Lap = {}
        for (index, queue), lap in zip(list(self._waiting.items()), chosen, strict=True):
            queue.remove(lap)
            if not queue:
                del self._waiting[index]
            merged.update({step: n for step, n in lap.items() if n > merged.get(step, 0)})
        return merged

    def _remember(self, lap: Lap) -> Lap:
        for part in filter(None, self._parts):
            part._discard(lap)
        if len(self._fired) >= self._tidy_at:
            live = [lap, *self._scheduler.live_laps()]
            self._fired = [fired for fired in self._fired if any(_agree(fired, other) for other in live)]
            self._tidy_at = 8 + 2 * len(self._fired)
        self._fired.append(lap)
        return lap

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
