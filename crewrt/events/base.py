"""What all events carry, and the phases that all steps go through."""

import time as clock
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

E = TypeVar("E", bound="BaseEvent")

LIVE: Any = Field(default=None, exclude=True, repr=False)
"""Marks a field that holds a live object. It is left out of reprs and dumps, which may be logged or sent to clients."""


class BaseEvent(BaseModel):
    """Subclass it, with a `type` of your own, for events that you emit yourself."""

    model_config = ConfigDict(defer_build=True)

    type: str = "event"
    run_id: str = ""
    seq: int = 0
    """The event's place among those of its run."""
    path: str = ""
    """The step that it belongs to, such as `crew/task:0/agent/llm:1`."""
    parent: str | None = None
    """The path of that step's parent."""
    time: float = Field(default_factory=clock.time)
    task_id: str | None = None
    task_name: str | None = None
    task_index: int | None = None
    agent_id: str | None = None
    agent_role: str | None = None
    source_type: str | None = None
    """`agent`, `task` or `crew`: the innermost one at work, whose fingerprint follows."""
    source_fingerprint: str | None = None
    fingerprint_metadata: dict[str, Any] | None = None

    @property
    def timestamp(self) -> datetime:
        return datetime.fromtimestamp(self.time, UTC)


def build_event(cls: type[E], place: dict[str, Any], fields: dict[str, Any], seq: int) -> E:
    """`model_construct` at a fifth of its cost, for the runtime's own values, which need no validation."""
    defaults, all_set = _template(cls)
    event = object.__new__(cls)
    _set(event, "__dict__", {**defaults, **place, **fields, "seq": seq, "time": clock.time()})
    _set(event, "__pydantic_fields_set__", all_set)
    _set(event, "__pydantic_extra__", None)
    _set(event, "__pydantic_private__", None)
    return event


_set = object.__setattr__


@cache
def _template(cls: type[BaseEvent]) -> tuple[dict[str, Any], set[str]]:
    defaults = {
        name: None if f.is_required() else f.get_default(call_default_factory=True)
        for name, f in cls.model_fields.items()
    }
    return defaults, set(defaults)


class StepStartedEvent(BaseEvent):
    """Exactly one `StepEndedEvent` with the same path follows."""

    type: str = "step_started"


class StepEndedEvent(BaseEvent):
    """The base of the four outcomes: completed, failed, cancelled and paused."""


class StepCompletedEvent(StepEndedEvent):
    type: str = "step_completed"


class StepFailedEvent(StepEndedEvent):
    type: str = "step_failed"
    error: str


class StepCancelledEvent(StepEndedEvent):
    type: str = "step_cancelled"


class StepPausedEvent(StepEndedEvent):
    type: str = "step_paused"


class LaggedEvent(BaseEvent):
    """Stands in a subscription for the events that it lost by falling behind."""

    type: str = "lagged"
    missed: int
