"""A flow class's methods and what connects them, worked out and checked when the class is defined."""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from crewrt.definition import did_you_mean, warn_user
from crewrt.errors import ConfigurationError
from crewrt.flow.decorators import FeedbackSettings, Join, label_of, marks_of
from crewrt.introspection import annotations_of, signature

Condition = str | Join


@dataclass(eq=False)
class Method:
    name: str
    function: Callable[..., Any]
    condition: Condition | None
    is_start: bool
    is_router: bool
    feedback: FeedbackSettings | None
    method_triggers: frozenset[str]
    """The triggers that were given as methods, which a label of the same name does not fire."""

    def __post_init__(self) -> None:
        self.is_async = inspect.iscoroutinefunction(self.function)
        after_self = list(signature(self.function).parameters.values())[1:]
        self.parameter = next((p.name for p in after_self if p.kind <= p.VAR_POSITIONAL), None)
        if inspect.isasyncgenfunction(self.function) or inspect.isgeneratorfunction(self.function):
            raise ConfigurationError(f"The flow method {self.name} yields, but it has one result. Return it instead.")

    @cached_property
    def labels(self) -> list[str] | None:
        """What it can route to, or None if that can't be known."""
        if self.feedback and self.feedback.emit:
            return list(self.feedback.emit)
        return _declared_labels(self.function) or _returned_labels(self.function) if self.is_router else []


class Graph:
    def __init__(self, cls: type) -> None:
        self.name = cls.__name__
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        self._names = {id(value): name for base in cls.__mro__ for name, value in vars(base).items() if marks_of(value)}
        self.methods = {name: self._method(name, value) for name, value in members.items() if marks_of(value)}
        starts = [method for method in self.methods.values() if method.is_start]
        self.starts = [method for method in starts if method.condition is None] or starts
        self.listeners: dict[str, list[Method]] = defaultdict(list)
        for method in self.methods.values():
            for trigger in dict.fromkeys(triggers_in(method.condition)):
                self.listeners[trigger].append(method)
        for method in self.methods.values():
            # It hears the label of its name among other triggers, so it runs after each, and the rest follow it.
            if (
                isinstance(method.condition, Join)
                and not method.is_router
                and method in self.listeners.get(method.name, ())
            ):
                for other in self.listeners[method.name]:
                    other.method_triggers |= set() if other is method else {method.name}
        self.has_joins = any(isinstance(method.condition, Join) for method in self.methods.values())
        if self.starts:  # a class with none is a base, whose subclasses may supply the triggers
            self._check()

    def labels_of_others(self, method: Method) -> set[str]:
        """Those that are known. For a router there are none, as its own name may stand for its own result."""
        others = [] if method.is_router else [each for each in self.methods.values() if each.is_router]
        return {label for router in others for label in router.labels or ()}

    def _method(self, name: str, function: Any) -> Method:
        marks = marks_of(function)
        condition, is_start, feedback = marks.get("condition"), "start" in marks, marks.get("feedback")
        if condition is None and not is_start:
            raise ConfigurationError(f"Nothing triggers {self.name}.{name}. Add @start() or @listen(...) to it.")
        is_router = "router" in marks or bool(feedback and feedback.emit)
        given = list(triggers_in(condition))
        as_methods = frozenset(map(self._resolved, given)) - {each for each in given if isinstance(each, str)}
        return Method(name, function, self._resolved(condition), is_start, is_router, feedback, as_methods)

    def _resolved(self, trigger: Any) -> Any:
        if isinstance(trigger, Join):
            return Join(trigger.kind, tuple(dict.fromkeys(map(self._resolved, trigger.parts))))
        return (
            trigger if trigger is None or isinstance(trigger, str) else self._names.get(id(trigger), trigger.__name__)
        )

    def _check(self) -> None:
        routers = [method for method in self.methods.values() if method.is_router]
        for trigger, listeners in self.listeners.items():
            if trigger not in self.methods and not routers:
                raise ConfigurationError(
                    f"{self.name}.{listeners[0].name} listens to {trigger!r}, which can never fire: it is not a flow "
                    f"method, and there is no router to return it.{did_you_mean(trigger, self.methods)}"
                )
        reached = self._reachable()
        labels = (
            [label for method in routers for label in method.labels or ()] if len(reached) < len(self.methods) else []
        )
        for method in self.methods.values():
            if method not in reached:
                unknown = [name for name in triggers_in(method.condition) if name not in (*self.methods, *labels)]
                why = f"no router returns {unknown[0]!r}.{did_you_mean(unknown[0], labels)}" if unknown else ""
                warn_user(f"{self.name}.{method.name} can never run: {why or 'nothing that runs meets its condition.'}")

    def _reachable(self) -> set[Method]:
        reached, todo = set(self.starts), list(self.starts)
        fired: set[str] = set()
        while todo:
            method = todo.pop()
            names = [method.name, *(self.listeners if method.labels is None else method.labels)]
            fresh = [name for name in names if name not in fired]
            fired.update(fresh)
            for listener in (each for name in fresh for each in self.listeners.get(name, ())):
                if listener not in reached and _can_be_met(listener.condition, fired):
                    reached.add(listener)
                    todo.append(listener)
        return reached

    @cached_property
    def outline(self) -> dict[str, Any]:
        """What a saved run depends on."""
        return {name: [as_data(m.condition), m.is_router, bool(m.feedback)] for name, m in self.methods.items()}

    def structure(self) -> dict[str, Any]:
        methods = self.methods.values()
        nodes = {
            method.name: {
                "type": "router" if method.is_router else "start" if method.is_start else "listener",
                "is_start": method.is_start,
                "is_router": method.is_router,
                "human_feedback": method.feedback is not None,
                "is_async": method.is_async,
                "description": (inspect.getdoc(method.function) or "").partition("\n")[0],
                "labels": method.labels if method.is_router else None,
                "condition": as_data(method.condition),
            }
            for method in methods
        }
        return {
            "name": self.name,
            "start_methods": [method.name for method in methods if method.is_start],
            "router_methods": [method.name for method in methods if method.is_router],
            "nodes": nodes,
            "edges": list(self._edges()),
        }

    def _edges(self) -> Iterator[dict[str, Any]]:
        routers = [method for method in self.methods.values() if method.is_router]
        for trigger, listeners in self.listeners.items():
            for target in listeners:
                edge = {"target": target.name, "trigger": trigger}
                is_method = trigger in self.methods and trigger != target.name
                if is_method:
                    yield {"source": trigger, **edge, "label": None, "certain": True}
                known = [m for m in routers if trigger in (m.labels or ()) and trigger not in target.method_triggers]
                for source in known or [method for method in routers if method.labels is None and not is_method]:
                    yield {"source": source.name, **edge, "label": trigger, "certain": bool(known)}


def triggers_in(condition: Condition | None) -> Iterator[str]:
    if isinstance(condition, Join):
        for part in condition.parts:
            yield from triggers_in(part)
    elif condition is not None:
        yield condition


def as_data(condition: Condition | None) -> Any:
    return {condition.kind: [as_data(part) for part in condition.parts]} if isinstance(condition, Join) else condition


def _can_be_met(condition: Condition | None, fired: set[str]) -> bool:
    if not isinstance(condition, Join):
        return condition in fired
    return (all if condition.kind == "and" else any)(_can_be_met(part, fired) for part in condition.parts)


def _declared_labels(function: Callable[..., Any]) -> list[str] | None:
    hint = annotations_of(function).get("return")
    hint = hint.__value__ if isinstance(hint, TypeAliasType) else hint
    if isinstance(hint, type) and issubclass(hint, Enum):
        return [str(label_of(member)) for member in hint]
    return [str(label_of(label)) for label in get_args(hint)] if get_origin(hint) is Literal else None


def _returned_labels(function: Callable[..., Any]) -> list[str] | None:
    """Known only when each `return` in the source gives a constant."""
    if hasattr(function, "__wrapped__"):  # the wrapper may return labels of its own
        return None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError, SyntaxError, TypeError:
        return None
    if not isinstance(tree.body[0], ast.FunctionDef | ast.AsyncFunctionDef) or function.__name__ == "<lambda>":
        return None
    values = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    labels = []
    for value in values:
        if isinstance(value, ast.IfExp):
            values += [value.body, value.orelse]
        elif isinstance(value, ast.Constant):
            labels.append(label_of(value.value))
        elif value is not None:
            return None
    return [label for label in dict.fromkeys(labels) if label is not None]
