"""What a stream yields, made from a run's text and events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from crewrt.runtime.scope import Pieces

ChunkType = Literal["text", "reasoning", "tool_use", "tool_result", "reset"]

_CHUNK_TYPES: dict[str, ChunkType] = {
    "llm_stream_reset": "reset",
    "tool_usage_started": "tool_use",
    "tool_usage_finished": "tool_result",
    "tool_usage_error": "tool_result",
}


@dataclass(slots=True)
class StreamChunk:
    type: ChunkType
    content: str
    """Answer text. It is empty on the other types."""
    run_id: str
    path: str
    """The step that it came from. A `reset` withdraws the text and reasoning with its path."""
    task_name: str | None = None
    task_index: int | None = None
    task_id: str | None = None
    agent_role: str | None = None
    agent_id: str | None = None
    reasoning: str = ""
    tool_name: str | None = None
    tool_call_id: str | None = None
    arguments: dict[str, Any] | None = None
    result: str | None = None
    is_error: bool = False


def as_chunks(item: Any) -> Sequence[StreamChunk]:
    if isinstance(item, Pieces):
        scope, get = item.scope, item.scope.cast.names.get
        run_id, path, role, agent_id = scope.run.run_id, scope.path, get("agent_role"), get("agent_id")
        task, index, task_id = get("task_name"), get("task_index"), get("task_id")
        if item.kind == "text":
            return [
                StreamChunk("text", text, run_id, path, task, index, task_id, role, agent_id) for text in item.texts
            ]
        place = (run_id, path, task, index, task_id, role, agent_id)
        return [StreamChunk("reasoning", "", *place, text) for text in item.texts]
    kind = _CHUNK_TYPES.get(item.type)
    if kind is None:
        return ()
    names = (item.task_name, item.task_index, item.task_id, item.agent_role, item.agent_id)
    chunk = StreamChunk(kind, "", item.run_id, item.path, *names)
    if kind != "reset":
        chunk.tool_name, chunk.tool_call_id, chunk.arguments = item.tool_name, item.call_id, item.tool_args
    if kind == "tool_result":
        chunk.is_error = item.type == "tool_usage_error"
        chunk.result = item.error if chunk.is_error else "" if item.is_draft else item.output
    return (chunk,)
