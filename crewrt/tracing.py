"""OpenTelemetry spans for runs, in the GenAI semantic conventions. Nothing is traced until `instrument()`."""

import asyncio
import json
import re
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from crewrt import events
from crewrt.events.bus import event_bus
from crewrt.extras import needs_extra
from crewrt.llm.messages import Message, Reply
from crewrt.llm.model import LLM
from crewrt.logs import logger
from crewrt.runtime.effects import UserStep
from crewrt.runtime.scope import active_scope
from crewrt.runtime.values import as_shown

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError(needs_extra("Tracing", "otel", error)) from None

__all__ = ["Tracing", "instrument"]

Attributes = dict[str, Any]

_PROVIDERS = {"gemini": "gcp.gemini", "azure": "azure.ai.openai", "mistral": "mistral_ai", "xai": "x_ai"}
_IN_PROCESS = ("local", "custom")
_SETTINGS = ("temperature", "top_p", "max_tokens", "seed", "frequency_penalty", "presence_penalty")
_EXCEPTION_NAME = re.compile(r"\w*(Error|Exception)")

_current: Tracing | None = None


def instrument(tracer_provider: trace.TracerProvider | None = None, *, capture_content: bool = False) -> Tracing:
    """Make a span of each step, with this provider or the global one. A second call takes the place of the first.

    `capture_content` adds prompts, answers, tool arguments and results, task descriptions and the text of errors.
    """
    global _current  # noqa: PLW0603
    if _current is not None:
        _current.uninstrument()
    _current = Tracing(trace.get_tracer("crewrt", tracer_provider=tracer_provider), capture_content)
    return _current


@dataclass(slots=True)
class _Open:
    span: trace.Span
    step: Any
    llm: LLM | None
    token: Any
    """Restores the span that was current. None if this one never became current."""


class Tracing:
    """What `instrument` returns. Call `uninstrument()`, or use it in a `with` block.

    The bus calls it in the step's own task, not later as it does a handler. So a step's span is the current one while
    it works, and is the parent of the spans and runs that the app's code starts there.
    """

    order = -1
    """Its place among the bus's receivers."""

    def __init__(self, tracer: trace.Tracer, capture_content: bool) -> None:
        self._tracer, self._with_content, self._is_on = tracer, capture_content, True
        self._open: dict[tuple[object, str | None], _Open] = {}
        self._detach = event_bus.attach(self, events.StepStartedEvent, events.StepEndedEvent)

    def uninstrument(self) -> None:
        """Start no more spans. Those that are open end with their steps."""
        self._is_on = False
        if not self._open:
            self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.uninstrument()

    def __call__(self, event: events.BaseEvent) -> None:
        if not type(event).__module__.startswith("crewrt."):  # the app's own, which has the path of another step
            return
        try:
            if isinstance(event, events.StepEndedEvent):
                self._end(event)
            elif self._is_on:
                self._start(event)
        except Exception:  # a sampler or a processor must not break a run
            logger().exception("tracing_failed", event_type=event.type, run_id=event.run_id)

    def _start(self, event: events.BaseEvent) -> None:
        run, active = _this_run(), active_scope.get()
        step = next((scope for scope in active.lineage() if scope.path == event.path), None) if active else None
        if step is None or _is_bookkeeping(step, event):
            return
        name, kind, attributes = _describe(step, event)
        attributes |= {"crewrt.run_id": event.run_id, "crewrt.path": event.path}
        # A step that had finished before a resume is announced late, from a child's task, and can't be made current.
        parent = self._open.get((run, event.parent))
        under = trace.set_span_in_context(parent.span) if parent and parent.token is None else None
        span = self._tracer.start_span(name, under, kind, _given(attributes))
        token = context.attach(trace.set_span_in_context(span)) if step is active else None
        self._open[run, event.path] = _Open(span, step, getattr(step, "llm", None), token)
        if self._with_content and span.is_recording():
            span.set_attributes(_content_in(event))

    def _end(self, event: events.BaseEvent) -> None:
        if (opened := self._open.pop((_this_run(), event.path), None)) is None:
            return
        try:
            if opened.span.is_recording():
                self._note_outcome(opened, event)
        finally:
            if opened.token is not None:
                context.detach(opened.token)
            if not self._is_on:
                self.uninstrument()
            opened.span.end()

    def _note_outcome(self, opened: _Open, event: events.BaseEvent) -> None:
        span, step = opened.span, opened.step
        attributes: Attributes = {"crewrt.outcome": _outcome(event)}
        if isinstance(event, events.StepFailedEvent):
            attributes["error.type"] = _error_type(event)
            span.set_status(trace.StatusCode.ERROR, event.error if self._with_content else None)
        elif isinstance(event, events.LLMGuardrailCompletedEvent):
            attributes["crewrt.guardrail.passed"] = event.success
        elif isinstance(event, events.LLMCallCompletedEvent | events.LLMCallCancelledEvent):
            attributes |= _usage(event)
        if step.kind == "llm" and step.llm is not opened.llm:  # a fallback was asked last
            name, _, model = _describe_chat(step.llm)
            span.update_name(name)
            attributes |= model
        span.set_attributes(_given(attributes) | (_content_in(event) if self._with_content else {}))


def _this_run() -> object:
    """Its task, since two runs may share an id. The top step ends in that task, outside any scope."""
    scope = active_scope.get()
    return scope.run.task if scope else asyncio.current_task()


def _is_bookkeeping(step: Any, event: events.BaseEvent) -> bool:
    return event.type == "step_started" and step.kind == "step" and not isinstance(step, UserStep)


def _describe(step: Any, event: Any) -> tuple[str, trace.SpanKind, Attributes]:
    """Names come from definitions: an event's role or task name may hold the run's inputs."""
    attributes: Attributes
    kind, agent = trace.SpanKind.INTERNAL, step.cast.agent
    match step.kind:
        case "llm":
            name, kind, attributes = _describe_chat(step.llm)
        case "agent":
            name, attributes = _operation("invoke_agent", agent.run_name)
            attributes["gen_ai.agent.id"] = event.agent_id
        case "tool":
            name, attributes = _operation("execute_tool", step.label)
            attributes |= {"gen_ai.tool.name": step.label, "gen_ai.tool.call.id": event.call_id}
            attributes["gen_ai.tool.type"] = "function"
        case "crew" | "flow":
            name, attributes = _operation("invoke_workflow", step.label)
            attributes["gen_ai.workflow.name"] = step.label
        case _:
            return _plain_name(step, event), kind, {"crewrt.task.index": event.task_index}
    attributes["gen_ai.agent.name"] = agent and agent.run_name
    attributes["gen_ai.conversation.id"] = getattr(step.cast.options.get("session"), "id", None)
    return name, kind, attributes


def _operation(operation: str, subject: str) -> tuple[str, Attributes]:
    return f"{operation} {subject}", {"gen_ai.operation.name": operation}


def _plain_name(step: Any, event: events.BaseEvent) -> str:
    """For steps that the conventions don't cover. The labels of the others may be prompts or file names."""
    if step.kind == "task":
        return f"task {step.task.name or event.task_index}"
    if step.kind in ("method", "question") or isinstance(step, UserStep):
        return f"{step.kind} {step.label}"
    return str(step.kind) if event.type == "step_started" else event.type.removesuffix("_started")


def _describe_chat(llm: LLM) -> tuple[str, trace.SpanKind, Attributes]:
    vendor, model = llm.route()
    name, attributes = _operation("chat", model)
    attributes |= {"gen_ai.provider.name": _PROVIDERS.get(vendor.name, vendor.name), "gen_ai.request.model": model}
    attributes |= {f"gen_ai.request.{setting}": getattr(llm, setting) for setting in _SETTINGS}
    if vendor.name in _IN_PROCESS:
        return name, trace.SpanKind.INTERNAL, attributes
    url = urlsplit(llm.base_url or llm.variable(*vendor.url_variables) or vendor.base_url)
    if url.hostname:
        attributes |= {"server.address": url.hostname, "server.port": url.port or (80 if url.scheme == "http" else 443)}
    return name, trace.SpanKind.CLIENT, attributes


def _outcome(event: events.BaseEvent) -> str:
    if isinstance(event, events.StepCompletedEvent):
        return "completed"
    if isinstance(event, events.StepFailedEvent):
        return "failed"
    return "paused" if isinstance(event, events.StepPausedEvent) else "cancelled"


def _error_type(event: events.StepFailedEvent) -> str:
    name = event.error.partition(":")[0]
    if isinstance(event, events.ToolUsageErrorEvent):  # it may be a refusal, or text that a hook wrote
        return name if _EXCEPTION_NAME.fullmatch(name) else "tool_error"
    return name if name.isidentifier() else "_OTHER"


def _usage(event: events.LLMCallCompletedEvent | events.LLMCallCancelledEvent) -> Attributes:
    usage, reason = event.usage, getattr(event, "finish_reason", None)
    return {
        "gen_ai.response.finish_reasons": [reason] if reason else None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_prompt_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "crewrt.usage.estimated": usage.estimated or None,
    }


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _content_in(event: events.BaseEvent) -> Attributes:
    match event:
        case events.LLMCallStartedEvent():
            return {"gen_ai.input.messages": _json([_message(message) for message in event.messages])}
        case events.LLMCallCompletedEvent():
            reply = _message(Reply(event.response, event.tool_calls).message())
            reason = "tool_call" if event.tool_calls else event.finish_reason or "stop"
            return {"gen_ai.output.messages": _json([{**reply, "finish_reason": reason}])}
        case events.ToolUsageStartedEvent():
            return {"gen_ai.tool.call.arguments": _json(event.tool_args)}
        case events.ToolUsageFinishedEvent():
            return {"gen_ai.tool.call.result": event.output}
        case events.TaskStartedEvent():
            return {"crewrt.task.description": event.task.description}
    return {}


def _message(message: Message) -> dict[str, Any]:
    content = message["content"]
    parts: list[dict[str, Any]]
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": content}]
    elif isinstance(content, list):  # the bytes of images and files are too large for a span
        parts = [_text(part["text"]) if "text" in part else {"type": part.get("type")} for part in content]
    else:
        parts = [_text(content)] if content else []
    parts += [{"type": "tool_call", "id": call["id"], **call["function"]} for call in message.get("tool_calls") or ()]
    return {"role": message["role"], "parts": parts}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _json(value: Any) -> str:
    return json.dumps(as_shown(value), ensure_ascii=False)
