"""What all events carry, and the phases that all steps go through."""

import time as clock
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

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
