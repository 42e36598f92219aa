"""From a flow's structure to the shapes and arrows that show it, in whichever format."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MOST_GUESSES = 24


@dataclass(eq=False)
class Shape:
    id: str
    kind: str
    """For a method, start, listener, router or human. Otherwise and, or, end, note or jump."""
    text: str
    roles: tuple[str, ...] = ()
    description: str = ""
    link: str = ""
    """The id of the shape that a jump stands for."""


@dataclass(eq=False)
class Arrow:
    source: Shape
    target: Shape
    label: str | None = None
    certain: bool = True


class Diagram:
    def __init__(self, structure: Mapping[str, Any]) -> None:
        self.shapes: list[Shape] = []
        self.arrows: list[Arrow] = []
        nodes = structure["nodes"]
        self._methods = {name: self._method(name, node) for name, node in nodes.items()}
        self._edges: dict[tuple[str, str], list[Mapping[str, Any]]] = defaultdict(list)
        for edge in structure["edges"]:
            self._edges[edge["target"], edge["trigger"]].append(edge)
        self._hub = self._hub_for([edge for edge in structure["edges"] if not edge["certain"]])
        for name, node in nodes.items():
            if node["condition"] is not None:
                self._connect(node["condition"], name, self._methods[name])
        heard = {(edge["source"], edge["label"]) for edge in structure["edges"]}
        for name, node in nodes.items():
            ends = [label for label in node["labels"] or () if (name, label) not in heard]
            self.arrows += [Arrow(self._methods[name], self.add("end", "end"), label) for label in ends]
        starts = sorted(structure["start_methods"], key=lambda name: nodes[name]["condition"] is not None)
        self.starts = [self._methods[name] for name in starts]

    def add(self, kind: str, text: str, **details: Any) -> Shape:
        self.shapes.append(Shape(f"n{len(self.shapes)}", kind, text, **details))
        return self.shapes[-1]

    def _method(self, name: str, node: Mapping[str, Any]) -> Shape:
        flags = {"start": "is_start", "human": "human_feedback", "router": "is_router", "async": "is_async"}
        roles = tuple(role for role, flag in flags.items() if node[flag])
        kind = next((role for role in ("human", "router", "start") if role in roles), "listener")
        return self.add(kind, name, roles=roles, description=node["description"])

    def _hub_for(self, guesses: list[Mapping[str, Any]]) -> Shape | None:
        """Every router of unknown labels might give every unclaimed one, which is soon too many arrows to read."""
        routers = dict.fromkeys(edge["source"] for edge in guesses)
        if len(routers) < 2 or len(guesses) <= _MOST_GUESSES:
            return None
        hub = self.add("note", "any label")
        self.arrows += [Arrow(self._methods[name], hub, certain=False) for name in routers]
        return hub

    def _connect(self, condition: Any, method: str, target: Shape) -> None:
        if not isinstance(condition, str):
            [(kind, parts)] = condition.items()
            if len(parts) > 1:
                self.arrows.append(Arrow(gate := self.add(kind, kind.upper()), target))
                target = gate
            for part in parts:
                self._connect(part, method, target)
            return
        edges = self._edges[method, condition]
        arrows = [Arrow(self._methods[edge["source"]], target, edge["label"], edge["certain"]) for edge in edges]
        if self._hub and not all(arrow.certain for arrow in arrows):
            arrows = [*(arrow for arrow in arrows if arrow.certain), Arrow(self._hub, target, condition, False)]
        if len(arrows) > 1 and target.kind == "and":  # any one of them meets this part
            self.arrows.append(Arrow(gate := self.add("or", "OR"), target))
            for arrow in arrows:
                arrow.target = gate
        self.arrows += arrows or [Arrow(self.add("note", "never given"), target, condition, False)]
