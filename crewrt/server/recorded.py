"""The events of a run that is no longer in memory, rebuilt from its journal."""

import time
from collections.abc import Iterator
from typing import Any

from crewrt.runtime.answers import HumanRequest
from crewrt.server.feed import Feed
from crewrt.server.wire import TEXT, Entry, is_inside_a_check, shown_request
from crewrt.state.graph import EVENT_TYPES
from crewrt.state.history import RuntimeState, StepInfo

_LABELS = {"agent": "agent_role", "llm": "model"}


def recorded_feed(state: RuntimeState, *, detailed: bool) -> Feed:
    # Its ids start from the clock, so that no id from before a restart is taken for one of them.
    feed = Feed(detailed=detailed, last_id=time.time_ns() // 1000)
    feed.add(Entry.of("reset", run_id=state.run_id))
    for entry in recorded_entries(state, detailed=detailed):
        feed.add(entry)
    return feed


def recorded_entries(state: RuntimeState, *, detailed: bool) -> Iterator[Entry]:
    asked = {record["path"]: record["value"] for record in reversed(state.records) if record["op"] == "ask"}
    for node in state.event_record:
        step = state.steps[node.event.path]
        if step.kind in EVENT_TYPES:
            place = {"run_id": state.run_id, "path": step.path, "parent": node.event.parent}
            yield from _entries(state, step, place, asked, is_end=node.started is not None, detailed=detailed)


def _entries(
    state: RuntimeState, step: StepInfo, place: dict[str, Any], asked: dict[str, Any], *, is_end: bool, detailed: bool
) -> Iterator[Entry]:
    kind, value, fields = EVENT_TYPES[step.kind][is_end], step.value, {**place, "recorded": True}
    if step.label and step.kind not in ("question", "guardrail"):
        fields[_LABELS.get(step.kind, f"{step.kind}_name")] = step.label
    with_results = detailed or not is_inside_a_check(place["parent"])
    if step.state == "waiting":
        fields["request"] = shown_request(HumanRequest(**value))
    elif not is_end:
        if step.kind == "tool" and detailed:  # a hook may have changed them since
            fields["tool_args"] = _arguments(state, step.path)
    elif step.kind == "question":
        fields |= {"request": shown_request(HumanRequest(**asked[step.path])), "feedback": value.get("answer", value)}
    elif step.kind == "agent" and step.output and step.output["raw"]:
        yield Entry.of_texts(TEXT, [step.output["raw"]], **fields)
    elif step.kind == "llm":
        fields["usage"] = step.usage.model_dump()
    elif step.kind == "tool" and value["is_error"]:
        kind, fields["error"] = "tool_usage_error", value["text"] if detailed else "It failed."
    elif step.kind == "tool" and with_results:
        fields["output"] = "" if value.get("is_draft") else value["text"]
    elif step.kind == "task" and with_results and (work := state.steps.get(f"{step.path}/agent")):
        fields["output"] = work.output
    yield Entry.of(kind, **fields, time=step.ended_at if is_end else step.started_at)


def _arguments(state: RuntimeState, path: str) -> Any:
    """The call at `tool:2.1` is the second in the reply at `llm:2`."""
    parent, _, key = path.rpartition("/tool:")
    turn, _, index = key.partition(".")
    reply = state.steps.get(f"{parent}/llm:{turn}")
    return reply.value["tool_calls"][int(index)]["arguments"] if reply and reply.value else None
