"""From what a tool returns to the text that a model is shown."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from crewrt.runtime.answers import Result
from crewrt.runtime.values import array_as_data

LONGEST_RESULT = 50_000
"""How many characters of a result the model is shown."""


@dataclass(slots=True)
class ToolOutcome:
    text: str
    is_error: bool = False
    is_answer: bool = False
    effects: dict[str, Any] | None = None
    """What its `Result` asked for, such as another `agent` or more `context`."""
    cached_as: dict[str, Any] | None = None
    """The digest under which the run's own cache has it, so that a resume can fill that again."""
    is_draft: bool = False


def outcome_of(result: Any) -> ToolOutcome:
    if getattr(type(result), "run_kind", None) == "agent":
        result = Result(agent=result)
    if not isinstance(result, Result):
        return ToolOutcome(as_text(result))
    asked = {
        "agent": result.agent,
        "context": result.context and dict(result.context),
        **getattr(result, "effects", {}),
    }
    handover = result.agent and f"Transferred to {getattr(result.agent, 'run_name', result.agent)}."
    effects = {name: value for name, value in asked.items() if value is not None}
    return ToolOutcome(as_text(result) or handover or "", effects=effects or None)


def as_text(result: Any) -> str:
    if isinstance(result, Result):
        result = result.value
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    if isinstance(result, str):
        return result if result.isascii() else result.encode(errors="replace").decode()  # no lone surrogates
    if result is None:
        return ""
    if hasattr(result, "token_usage") and isinstance(raw := getattr(result, "raw", None), str):  # a run's output
        return raw
    try:
        return to_json(result, fallback=lambda value: array_as_data(value, str)).decode()
    except ValueError:
        return as_text(str(result))
