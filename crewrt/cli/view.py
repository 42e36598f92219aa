"""A run's progress as plain lines on standard error."""

import asyncio
import sys
import time
from typing import Any, Self

from crewrt import console, events
from crewrt.console import shorten
from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.questions import ask_on_console


class View:
    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self.started = time.time()
        self.tokens = self.calls = 0
        self.open: dict[str, Any] = {}
        """The event that started each step that is still going, by path."""
        self._questions: set[str] = set()
        self._asking = asyncio.Event()
        self._held: list[tuple[str, str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._release()
        if self.calls:
            self._say(self.totals(), "dim")

    def hear(self, event: Any) -> None:
        started = event
        if isinstance(event, events.StepStartedEvent):
            self.open[event.path] = event
        elif isinstance(event, events.StepEndedEvent):
            started = self.open.pop(event.path, event)
        if event.type == "llm_call_completed":
            self.tokens += event.usage.total_tokens
            self.calls += 1
        if isinstance(event, events.HumanFeedbackRequestedEvent):
            self._questions.add(event.path)
            self._asking.set()
            self.step_aside()
        elif event.path in self._questions and isinstance(event, events.StepEndedEvent):
            self._questions.remove(event.path)
            if not self._questions:
                self._release()
                self.come_back()
        elif line := _describe(event, event.time - started.time):
            self._say(*line)

    async def ask(self, request: HumanRequest) -> Any:
        """Ask on the console, once all that came before the question has been shown."""
        await self._asking.wait()
        return await ask_on_console(request)

    def totals(self) -> str:
        calls = f"{self.calls} model call{'s' * (self.calls != 1)}"
        return f"{calls}, {self.tokens:,} tokens, {time.time() - self.started:.1f}s"

    def show(self, line: str, style: str) -> None:
        console.write(line + "\n", sys.stderr)

    def step_aside(self) -> None:
        """Leave the terminal to a prompt. Plain lines are never in its way."""

    def come_back(self) -> None:
        """The last prompt has been answered."""

    def _say(self, line: str, style: str) -> None:
        if self._asking.is_set():
            self._held.append((line, style))
        elif not self.quiet:
            self.show(line, style)

    def _release(self) -> None:
        self._asking.clear()
        held, self._held = self._held, []
        for line in held:
            self._say(*line)


def task_title(event: Any) -> str:
    number = "" if event.task_index is None else f" {event.task_index + 1}"
    return f"Task{number}: {shorten(event.task_name, 60)}"


def tool_call(event: Any) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in event.tool_args.items())
    return f"{event.tool_name}({shorten(arguments, 80)})"


def _describe(event: Any, seconds: float) -> tuple[str, str] | None:
    """A line and its style."""
    match event.type:
        case "method_execution_started":
            return f"Method {event.method_name}", "bold"
        case "method_execution_finished":
            return f"  Method {event.method_name} done in {seconds:.1f}s", "green"
        case "method_execution_failed":
            return f"  Method {event.method_name} failed", "red"
        case "task_started":
            return f"{task_title(event)} ({shorten(event.agent_role or '', 40)})", "bold"
        case "task_completed":
            return f"  {task_title(event)} done in {seconds:.1f}s: {shorten(event.output.raw, 80)}", "green"
        case "task_failed":
            return f"  {task_title(event)} failed", "red"
        case "tool_usage_finished":
            return f"  {tool_call(event)} -> {shorten(event.output, 80)}", "cyan"
        case "tool_usage_error":
            return f"  {tool_call(event)} failed: {shorten(event.error)}", "yellow"
        case "llm_call_retry":
            return f"  Retrying in {event.delay:.1f}s: {shorten(event.error)}", "yellow"
    return None
