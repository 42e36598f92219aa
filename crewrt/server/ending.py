"""How an attempt at a run ended, and the event that says so."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import Any, Self

from crewrt.errors import HumanFeedbackPending
from crewrt.logs import logger
from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.journal import Status
from crewrt.runtime.step import describe
from crewrt.runtime.values import as_shown
from crewrt.server.wire import Entry, shown_error, shown_requests
from crewrt.usage import UsageMetrics


def answer_in(output: Any) -> str:
    """A run's output as text."""
    answer = output["raw"] if isinstance(output, dict) and {"raw", "json"} <= output.keys() else output
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


@dataclass(slots=True)
class Ending:
    status: Status
    output: Any = None
    error: str | None = None
    requests: list[HumanRequest] = field(default_factory=list)
    pending: HumanFeedbackPending | None = None

    @classmethod
    def of(cls, task: asyncio.Task[Any], run_id: str) -> Self:
        if task.cancelled():
            return cls("cancelled")
        outcome = task.exception() or task.result()
        if isinstance(outcome, HumanFeedbackPending):  # a flow returns it
            return cls("paused", requests=outcome.requests, pending=outcome)
        if task.exception():
            logger().error("run_failed", run_id=run_id, exc_info=outcome)
            return cls("failed", error=describe(outcome))
        try:
            return cls("completed", json.loads(json.dumps(as_shown(outcome))))
        except (ValueError, RecursionError) as error:
            return cls("failed", error=f"The run's result can't be sent as JSON: {error}")

    def fields(self, *, detailed: bool) -> dict[str, Any]:
        error = self.error and shown_error(self.error, detailed=detailed)
        return {"status": self.status, "output": self.output, "error": error, "requests": shown_requests(self.requests)}

    def entry(self, run_id: str, usage: UsageMetrics, *, detailed: bool) -> Entry:
        return Entry.of(f"run_{self.status}", run_id=run_id, **self.fields(detailed=detailed), usage=usage.model_dump())
