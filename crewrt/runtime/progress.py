"""The two built-in observers: log lines for machines, and `verbose=True` for people."""

from typing import Any

from crewrt import console
from crewrt.logs import logger

# Prompts, arguments and answers are users' data, so they stay out of logs.
_LOGGED_FIELDS = ("run_id", "seq", "path", "agent_role", "model", "tool_name", "total_tokens", "attempt", "delay")


class EventLog:
    def hear(self, event: Any) -> None:
        fields = {name: value for name in _LOGGED_FIELDS if (value := getattr(event, name, None)) is not None}
        if usage := getattr(event, "usage", None):
            fields["total_tokens"] = usage.total_tokens
        if error := getattr(event, "error", None):
            fields["error"] = console.shorten(error.partition(":")[0] if "tool_name" in fields else error, 300)
        logger().info(event.type, **fields)


class Progress:
    def __init__(self) -> None:
        self._started: dict[str, float] = {}

    def hear(self, event: Any) -> None:
        seconds = event.time - self._started.setdefault(event.path, event.time)
        if line := _describe(event, seconds):
            console.write(line + "\n")


def _describe(event: Any, seconds: float) -> str | None:
    short, who = console.shorten, f"  [{console.shorten(event.agent_role or '', 40)}]"
    match event.type:
        case "crew_kickoff_started":
            return f"Crew {event.crew_name} started (run {event.run_id})"
        case "crew_kickoff_completed":
            return f"Crew {event.crew_name} finished in {seconds:.1f}s, {event.total_tokens} tokens"
        case "method_execution_started":
            return f"{event.flow_name}.{event.method_name} started"
        case "method_execution_finished":
            return f"{event.flow_name}.{event.method_name} finished in {seconds:.1f}s"
        case "task_started":
            return f"Task {event.task_index + 1}: {short(event.task_name)}"
        case "agent_execution_started":
            return f"{who} working on: {short(event.task_prompt, 100)}"
        case "agent_execution_completed":
            return f"{who} answered in {seconds:.1f}s:\n    " + str(event.output).strip().replace("\n", "\n    ")
        case "agent_execution_error":
            return f"{who} failed: {event.error}"
        case "llm_call_retry":
            return f"{who} retrying in {event.delay:.1f}s: {short(event.error)}"
        case "tool_usage_started":
            arguments = ", ".join(f"{name}={value!r}" for name, value in event.tool_args.items())
            return f"{who} calls {event.tool_name}({short(arguments)})"
        case "tool_usage_finished":
            return f"{who} {event.tool_name} returned: {short(event.output)}"
        case "tool_usage_error":
            return f"{who} {event.tool_name} failed: {short(event.error)}"
        case "run_paused":
            return f"Paused for a person (run {event.run_id})"
    return None
