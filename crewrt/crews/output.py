"""What tasks and crews return."""

from enum import StrEnum
from typing import Any

from pydantic import Field

from crewrt.agents.output import Output, StopReason, WorkOutput


class OutputFormat(StrEnum):
    RAW = "raw"
    PYDANTIC = "pydantic"
    JSON = "json"


class TaskOutput(WorkOutput):
    description: str
    name: str | None = None
    expected_output: str | None = None
    agent: str
    output_format: OutputFormat = OutputFormat.RAW
    prompt_context: str = Field(default="", repr=False)
    """What it was given of earlier tasks."""
    delegated_to: list[str] = []
    """The coworker of each delegation that gave an answer."""

    @property
    def summary(self) -> str:
        return " ".join(self.description.split()[:10]) + "..."

    @property
    def delegations(self) -> int:
        return len(self.delegated_to)

    @property
    def processed_by_agents(self) -> set[str]:
        return set() if self.stop_reason == "skipped" else {self.agent, *self.delegated_to}

    def shown(self) -> dict[str, Any]:
        return {**super().shown(), "agent": self.agent}

    def record(self) -> dict[str, Any]:
        """The task, its result and its counters as JSON data."""
        record = self.model_dump(mode="json", exclude={"messages", "tool_results"})
        counters = {name: getattr(self, name) for name in ("summary", "used_tools", "tools_errors", "delegations")}
        return {**record, **counters, "processed_by_agents": sorted(self.processed_by_agents)}


class CrewOutput(Output):
    """The answer is that of the last task that was not skipped."""

    tasks_output: list[TaskOutput] = []
    inputs: dict[str, Any] = Field(default={}, repr=False)

    @property
    def stop_reason(self) -> StopReason:
        """`length` if the token limit cut any task short, since later tasks built on it; else the last task's."""
        reasons = [task.stop_reason for task in self.tasks_output if task.stop_reason != "skipped"]
        return "length" if "length" in reasons else reasons[-1] if reasons else "answer"

    def shown(self) -> dict[str, Any]:
        return {**super().shown(), "tasks": [task.shown() for task in self.tasks_output]}

    @property
    def execution_logs(self) -> list[dict[str, Any]]:
        return [
            {"task_index": index, "inputs": self.inputs, "output": output.record()}
            for index, output in enumerate(self.tasks_output)
        ]
