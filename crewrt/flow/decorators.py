"""Mark the methods of a flow, and say what triggers each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from crewrt.errors import ConfigurationError


@dataclass(frozen=True, slots=True)
class Join:
    kind: Literal["or", "and"]
    parts: tuple[Any, ...]


Trigger = str | Enum | Callable[..., Any] | Join
"""A method or its name, a router's label, or a join of those."""


@dataclass(frozen=True, kw_only=True)
class FeedbackSettings:
    message: str
    emit: tuple[str, ...] = ()
    llm: Any = None
    default_outcome: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    provider: Any = None


def mark[F: Callable[..., Any]](function: F, **marks: Any) -> F:
    """Decorators only leave marks, so they stack in any order and the method stays an ordinary one."""
    conditions = [each["condition"] for each in (marks_of(function), marks) if "condition" in each]
    if len({getattr(each, "__name__", each) for each in conditions}) > 1:
        raise ConfigurationError(f"{function.__name__} has two conditions, but takes one. Join them with or_(...).")
    function.__dict__["__flow__"] = {**marks_of(function), **marks}
    return function


def marks_of(value: Any) -> dict[str, Any]:
    marks = getattr(value, "__flow__", None)
    return marks if isinstance(marks, dict) else {}


def start[F: Callable[..., Any]](condition: Trigger | None = None) -> Callable[[F], F]:
    """Run at kickoff. With a condition, run when it is met, and at kickoff only if no start is without one."""
    checked = {} if condition is None else {"condition": _checked(condition)}
    return lambda function: mark(function, start=True, **checked)


def listen[F: Callable[..., Any]](condition: Trigger) -> Callable[[F], F]:
    """Run when the condition is met. A parameter gets the result that met it."""
    checked = _checked(condition)
    return lambda function: mark(function, condition=checked)


def router[F: Callable[..., Any]](condition: Trigger | None = None) -> Callable[[F], F]:
    """Like `listen`, and the label that it returns triggers those who listen to that label."""
    checked = {} if condition is None else {"condition": _checked(condition)}
    return lambda function: mark(function, router=True, **checked)


def or_(*triggers: Trigger) -> Join:
    """Met once a lap, by the first of them. The others still finish."""
    return _join("or", triggers)


def and_(*triggers: Trigger) -> Join:
    """Met when all have fired, with the last result. Then it waits for all of them again."""
    return _join("and", triggers)


def human_feedback[F: Callable[..., Any]](
    message: str,
    emit: Sequence[str | Enum] | None = None,
    llm: Any = None,
    default_outcome: str | Enum | None = None,
    metadata: dict[str, Any] | None = None,
    provider: Any = None,
) -> Callable[[F], F]:
    """Show the method's result to a person. With `emit`, their feedback routes to one of those labels."""
    if not isinstance(message, str) or isinstance(emit, str):
        raise ConfigurationError('Write it as @human_feedback("Is it good?", emit=["approved", "rejected"]).')
    labels, default_outcome = tuple(str(label_of(each)) for each in emit or ()), label_of(default_outcome)
    if default_outcome is not None and default_outcome not in labels:
        raise ConfigurationError(f"The default_outcome {default_outcome!r} must be one of emit={list(labels)}.")
    settings = FeedbackSettings(
        message=message,
        emit=labels,
        llm=llm,
        default_outcome=default_outcome,
        metadata=metadata or {},
        provider=provider,
    )
    return lambda function: mark(function, feedback=settings)


def label_of(value: Any) -> str | None:
    value = value.value if isinstance(value, Enum) else value
    return None if value is None else str(value)


def _join(kind: Any, triggers: tuple[Trigger, ...]) -> Join:
    if not triggers:
        raise ConfigurationError(f"{kind}_() needs at least one method or label.")
    return Join(kind, tuple(map(_checked, triggers)))


def _checked(trigger: Any) -> Any:
    if isinstance(trigger, Enum):
        return label_of(trigger)
    if isinstance(trigger, str | Join) or marks_of(trigger):
        return trigger
    if callable(trigger):
        raise ConfigurationError(
            f"{getattr(trigger, '__name__', trigger)} is not a flow method, so it can trigger nothing. Decorate it, "
            "and mind the parentheses: @start(), @listen(...) or @router(...)."
        )
    raise ConfigurationError(f"A trigger is a flow method, a label, or_(...) or and_(...), but got {trigger!r}.")
