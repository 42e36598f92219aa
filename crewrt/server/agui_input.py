"""What is taken from an AG-UI request. It is rebuilt from a few fields, so nothing else gets through."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ag_ui.core import ContentPart, ResumeEntry, RunAgentInput

from crewrt.runtime.answers import HumanRequest
from crewrt.server.callers import Refusal

APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class InterruptId(NamedTuple):
    """It says all that a resume needs, so the server keeps nothing for a thread."""

    run_id: str
    request_id: str
    turn: int
    """How many messages the user had sent at the pause."""

    def __str__(self) -> str:
        return f"{self.run_id}:{self.request_id}:{self.turn}"

    @classmethod
    def of(cls, entry: ResumeEntry) -> Self:
        try:
            run_id, request_id, turn = entry.interrupt_id.rsplit(":", 2)
            return cls(run_id, request_id, int(turn))
        except ValueError:
            raise Refusal(400, "invalid_request", "An interruptId must be the id of an interrupt, unchanged.") from None

    @classmethod
    def shared_by(cls, entries: Sequence[ResumeEntry]) -> Self:
        """The first one's, which speaks for all."""
        ids = [cls.of(entry) for entry in entries]
        if len({each.run_id for each in ids}) > 1 or len({each.request_id for each in ids}) < len(ids):
            raise Refusal(400, "invalid_request", "Resume with the interrupts of one run, and each of them once.")
        return ids[0]


def turns_in(body: RunAgentInput) -> int:
    return sum(message.role == "user" for message in body.messages)


def request_in(body: RunAgentInput) -> dict[str, Any]:
    """Tool calls and their results are left out: they come from the client, who could have made them up."""
    instructions, said = [], []
    for message in body.messages:
        if message.role in ("system", "developer") and message.content:
            instructions.append({"role": "system", "content": message.content})
        elif message.role in ("user", "assistant") and message.content:
            content = message.content
            said.append({"role": message.role, "content": content if isinstance(content, str) else _parts(content)})
    speakers = [message.role for message in body.messages if message.role in ("user", "assistant", "tool")]
    if speakers and not (speakers[-1] == "user" and said and said[-1]["role"] == "user"):
        # Going on from what is left would do the last turn, and its tools, again.
        raise Refusal(400, "invalid_request", "End the messages with one from the user, or send `resume` entries.")
    inputs = body.forwarded_props.get("inputs") if isinstance(body.forwarded_props, dict) else None
    if not isinstance(inputs, dict | None):
        raise Refusal(400, "invalid_request", "forwardedProps.inputs must be an object of names and values.")
    return {"inputs": inputs, "messages": [*instructions, *said] if said else None}


def _parts(parts: Sequence[ContentPart]) -> list[dict[str, Any]]:
    return [_part(part) for part in parts]


def _part(part: ContentPart) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    source = part.source
    url = f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    if part.type == "image" and source.type != "file" and url.startswith(("data:image/", "https://")):
        return {"type": "image_url", "image_url": {"url": url}}
    # It stays in the client's history, so refusing it would fail each later turn too.
    return {"type": "text", "text": f"[An attached {part.type} could not be read.]"}


def answers_in(entries: Sequence[ResumeEntry], waiting: Sequence[HumanRequest]) -> dict[str, Any]:
    """In the forms that the answers endpoint takes. A cancelled approval is denied, and other requests stay open."""
    approvals = {request.id for request in waiting if request.kind == "approval"}
    answers = {}
    for entry in entries:
        request_id = InterruptId.of(entry).request_id
        if request_id in approvals:
            answers[request_id] = entry.status == "resolved" and _approval(entry.payload)
        elif entry.status == "resolved":
            answers[request_id] = entry.payload
    return answers


def _approval(payload: Any) -> Any:
    match payload:
        case {"approved": True, **rest} if rest.keys() <= {"editedArgs", "reason"}:  # a misspelt edit must not run
            return {"approve": True, "arguments": rest.get("editedArgs")}
        case {"approved": False, **rest}:
            return {"deny": rest.get("reason") or ""}
    return payload
