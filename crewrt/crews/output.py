"""What tasks and crews return."""

from typing import Any, Literal

from crewrt.agents.output import Output, StopReason


class TaskOutput(Output):
    description: str
    name: str | None = None
    expected_output: str | None = None
    agent: str
    output_format: Literal["raw", "pydantic", "json"] = "raw"
    messages: list[Any] = []
    stop_reason: StopReason = "answer"

    @property
    def summary(self) -> str:
        return " ".join(self.description.split()[:10]) + "..."


class CrewOutput(Output):
    """The answer is that of the last task that gave one."""

    tasks_output: list[TaskOutput] = []
