"""What a flow's run has done so far."""

from dataclasses import dataclass, field
from typing import Any

from crewrt.flow.method import Completion


@dataclass
class History:
    trace: list[dict[str, Any]] = field(default_factory=list)
    """Each finished method in order: its `method_name`, `key`, `output` and `route`."""
    feedback: list[Any] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)

    def add(self, completion: Completion, key: str) -> None:
        self.inputs += completion.inputs
        if completion.asks:
            self.feedback.append(completion.output)
            body = next(entry for entry in reversed(self.trace) if entry["key"] == key.removesuffix(".feedback"))
            body["route"] = completion.label
        else:
            entry = {
                "method_name": completion.method,
                "key": key,
                "output": completion.output,
                "route": completion.label,
            }
            self.trace.append(entry)
