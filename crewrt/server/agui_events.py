"""Turn a run's feed into AG-UI events, in an order that the protocol allows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ag_ui import core as ag

from crewrt import events
from crewrt.server.agui_input import APPROVAL_SCHEMA, InterruptId, turns_in
from crewrt.server.wire import REASONING, TEXT, Entry

Events = Iterator[ag.BaseEvent]

_CLASSES = [each for name in dir(events) if isinstance(each := getattr(events, name), type)]
_BUILT_IN = {cls.model_fields["type"].default: cls for cls in _CLASSES if issubclass(cls, events.BaseEvent)}
_STEP_ENDS = {kind for kind, cls in _BUILT_IN.items() if issubclass(cls, events.StepEndedEvent)} - {"event"}
_RUN_ENDS = {"run_completed", "run_paused", "run_failed", "run_cancelled", "run_interrupted"}


@dataclass(slots=True, eq=False)
class Speech:
    """The text or the reasoning of one model call."""

    id: str
    path: str
    is_reasoning: bool
    speaker: str | None
    texts: list[str] = field(default_factory=list)

    def start(self) -> Events:
        if self.is_reasoning:
            yield ag.ReasoningStartEvent(message_id=self.id)
            yield ag.ReasoningMessageStartEvent(message_id=self.id)
        else:
            yield ag.TextMessageStartEvent(message_id=self.id, role="assistant", name=self.speaker)

    def add(self, text: str) -> ag.BaseEvent:
        self.texts.append(text)
        if self.is_reasoning:
            return ag.ReasoningMessageContentEvent(message_id=self.id, delta=text)
        return ag.TextMessageContentEvent(message_id=self.id, delta=text)

    def end(self) -> Events:
        if self.is_reasoning:
            yield ag.ReasoningMessageEndEvent(message_id=self.id)
            yield ag.ReasoningEndEvent(message_id=self.id)
        else:
            yield ag.TextMessageEndEvent(message_id=self.id)

    def as_message(self) -> ag.Message:
        if self.is_reasoning:
            return ag.ReasoningMessage(id=self.id, content="".join(self.texts))
        return ag.AssistantMessage(id=self.id, content="".join(self.texts), name=self.speaker)


class Translator:
    """For one request, which AG-UI calls a run: from a run's start or resume to its end or pause."""

    def __init__(self, body: ag.RunAgentInput, run_id: str) -> None:
        self.has_ended = False
        self._body, self._run_id = body, run_id
        self._transcript: list[ag.Message | Speech] = [*body.messages]
        """What the client shows. Sending it again is the protocol's one way to take text back."""
        self._speaking: dict[str, Speech] = {}
        self._steps: dict[str, str] = {}
        self._calls = {call.id for each in body.messages if each.role == "assistant" for call in each.tool_calls or ()}

    def started(self) -> ag.BaseEvent:
        body = self._body
        return ag.RunStartedEvent(
            thread_id=body.thread_id,
            run_id=body.run_id,
            parent_run_id=body.parent_run_id,
            protocol_version=ag.PROTOCOL_VERSION,
            metadata={"crewrt": {"run_id": self._run_id}},
        )

    def cancelled(self) -> ag.BaseEvent:
        return self._finished(outcome=ag.RunFinishedCancelledOutcome())

    def translate(self, entry: Entry) -> Events:
        kind = entry.type
        if self.has_ended:
            return
        if kind in _RUN_ENDS and not entry.path:
            yield from self._end_run(entry)
        elif kind == "reset":  # another worker has taken over, and says again what was cut off
            for path in list(self._speaking):
                yield from self._withdraw(path)
        elif kind == "run_resumed" or ('"recorded":true' in entry.data and not self._is_awaited(entry)):
            return
        elif kind not in _BUILT_IN or kind in ("event", "agent_handoff"):
            yield ag.CustomEvent(name=kind, value=entry.fields())
        elif _is_inside_tool(entry.path):  # the tool's result speaks for it
            return
        elif kind in (TEXT, REASONING):
            yield from self._say(entry)
        elif kind == "llm_stream_reset":
            yield from self._withdraw(entry.path)
        elif kind == "tool_usage_started":
            yield from self._call_tool(entry.fields())
        elif kind in ("task_started", "method_execution_started") and entry.path not in self._steps:
            yield self._start_step(entry.fields())
        elif kind in _STEP_ENDS:
            yield from self._end_step(entry)

    def _is_awaited(self, entry: Entry) -> bool:
        """Of what is recorded, the client lacks only the ends of steps that it has seen begin."""
        if not entry.fields().get("recorded"):
            return True
        call_id = self._id(entry.path)
        is_open = call_id in self._calls and all(each.id != f"{call_id}/result" for each in self._transcript)
        return entry.type in _STEP_ENDS and (is_open or entry.path in self._steps)

    def _say(self, entry: Entry) -> Events:
        if not (text := "".join(entry.texts)):
            return
        is_reasoning, speech = entry.type == REASONING, self._speaking.get(entry.path)
        if speech is None or speech.is_reasoning != is_reasoning:
            yield from speech.end() if speech else ()
            speech = Speech(self._id(entry.first_id), entry.path, is_reasoning, entry.fields().get("agent_role"))
            self._speaking[entry.path] = speech
            self._transcript.append(speech)
            yield from speech.start()
        yield speech.add(text)

    def _hush(self, path: str) -> Events:
        """End what is being said in a step or below it."""
        for inner in [each for each in self._speaking if not path or f"{each}/".startswith(f"{path}/")]:
            yield from self._speaking.pop(inner).end()

    def _withdraw(self, path: str) -> Events:
        yield from self._hush(path)
        withdrawn = [each for each in self._transcript if isinstance(each, Speech) and each.path == path]
        for speech in withdrawn:
            speech.texts.clear()
            if not speech.is_reasoning:  # a client keeps reasoning that a snapshot leaves out, so it is sent empty
                self._transcript.remove(speech)
        if withdrawn:
            yield ag.MessagesSnapshotEvent(messages=self._messages())

    def _messages(self) -> list[ag.Message]:
        return [each.as_message() if isinstance(each, Speech) else each for each in self._transcript]

    def _call_tool(self, fields: dict[str, Any]) -> Events:
        call_id, name = self._id(fields["path"]), fields["tool_name"]
        if call_id in self._calls:  # it was announced before a pause or a takeover
            return
        self._calls.add(call_id)
        arguments = json.dumps(fields.get("tool_args", {}))
        call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=arguments))
        message = ag.AssistantMessage(id=f"{call_id}/call", tool_calls=[call])
        self._transcript.append(message)
        yield ag.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=message.id)
        yield ag.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call_id)

    def _tool_result(self, fields: dict[str, Any]) -> ag.BaseEvent:
        call_id = self._id(fields["path"])
        content = f"Error: {fields['error']}" if "error" in fields else fields.get("output", "")
        message = ag.ToolMessage(id=f"{call_id}/result", tool_call_id=call_id, content=content)
        self._transcript.append(message)
        return ag.ToolCallResultEvent(message_id=message.id, tool_call_id=call_id, content=content, role="tool")

    def _start_step(self, fields: dict[str, Any]) -> ag.BaseEvent:
        """A client knows a step by its name alone, so no two that overlap may share one."""
        wanted = fields.get("method_name") or fields.get("task_name") or f"Task {fields.get('task_index', 0) + 1}"
        names = (f"{wanted} ({number})" if number > 1 else wanted for number in count(1))
        name = self._steps[fields["path"]] = next(each for each in names if each not in self._steps.values())
        return ag.StepStartedEvent(step_name=name)

    def _end_step(self, entry: Entry) -> Events:
        yield from self._hush(entry.path)
        if entry.type in ("tool_usage_finished", "tool_usage_error"):
            yield self._tool_result(entry.fields())
        elif name := self._steps.pop(entry.path, None):
            yield ag.StepFinishedEvent(step_name=name)

    def _end_run(self, entry: Entry) -> Events:
        self.has_ended, fields = True, entry.fields()
        if entry.type == "run_completed" and (answer := self._unsaid_answer(fields["output"])):
            yield from self._say(Entry(TEXT, "", '{"chunk":', [answer], entry.first_id))
        yield from self._hush("")
        yield from (ag.StepFinishedEvent(step_name=name) for name in self._steps.values())
        if entry.type == "run_completed":
            yield self._finished(outcome=ag.RunFinishedSuccessOutcome(), result=fields["output"])
        elif entry.type == "run_paused":
            interrupts = [self._interrupt(request) for request in fields["requests"]]
            yield self._finished(outcome=ag.RunFinishedInterruptOutcome(interrupts=interrupts))
        elif entry.type == "run_cancelled":
            yield self.cancelled()
        else:
            yield ag.RunErrorEvent(message=fields["error"] or f"The run was {fields['status']}.", code=entry.type)

    def _unsaid_answer(self, output: Any) -> str | None:
        """Such as what a flow returned, which no model has streamed."""
        said: list[str] = []
        for message in self._messages():
            if message.role == "user":
                said.clear()
            elif message.role == "assistant" and message.content:
                said.append(message.content.strip())
        if isinstance(output, dict):
            output = None if said and output.get("json") else output.get("raw")  # a structure is only respelt
        return output if isinstance(output, str) and output.strip() not in said else None

    def _interrupt(self, request: dict[str, Any]) -> ag.Interrupt:
        asker, is_approval = request["path"].rpartition("/")[0], request["kind"] == "approval"
        is_shown_call = asker.rpartition("/")[2].startswith("tool:") and not _is_inside_tool(asker)
        return ag.Interrupt(
            id=str(InterruptId(self._run_id, request["id"], turns_in(self._body))),
            reason="input_required" if not is_approval else "tool_call" if is_shown_call else "confirmation",
            message=request["message"],
            tool_call_id=self._id(asker) if is_shown_call else None,
            response_schema=APPROVAL_SCHEMA if is_approval else None,
            metadata={"crewrt": request},
        )

    def _finished(self, **fields: Any) -> ag.BaseEvent:
        return ag.RunFinishedEvent(thread_id=self._body.thread_id, run_id=self._body.run_id, **fields)

    def _id(self, place: str | int) -> str:
        """A model's own ids repeat between calls. A step's path never does, and is the same after a resume."""
        return f"{self._run_id}/{place}"


def _is_inside_tool(path: str) -> bool:
    return "/tool:" in path.rpartition("/")[0]
