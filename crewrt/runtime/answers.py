"""What a run asks a person, and what counts as an answer."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from crewrt.errors import AnswerError, RunConflictError
from crewrt.runtime.journal import Journal, Record
from crewrt.runtime.values import as_stored

RequestKind = Literal["approval", "feedback", "question", "unknown_outcome"]


class HumanRequest(BaseModel):
    model_config = ConfigDict(defer_build=True)

    id: str
    kind: RequestKind
    message: str
    run_id: str
    path: str
    agent_role: str | None = None
    task_index: int | None = None
    tool_name: str | None = None
    arguments: dict[str, Any] | None = None
    output: str | None = None
    """The draft that feedback is wanted on."""
    metadata: dict[str, Any] = {}
    callback_info: dict[str, Any] | None = None
    """Not None once a provider has passed the request on, and then no provider is asked again."""


@dataclass(frozen=True, slots=True)
class Approve:
    """Let a tool call run, with other `arguments` if given. `True` means the same as `Approve()`."""

    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Deny:
    """Refuse a tool call; the model is told the reason. `False` means the same as `Deny()`."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Rerun:
    """Run a call of unknown outcome again."""


@dataclass(frozen=True, slots=True)
class Result:
    """The result of a call: returned by a tool, or given by a person for a call of unknown outcome."""

    value: Any = None
    agent: Any = None
    """The agent, or its name, that takes over the conversation."""
    context: Mapping[str, Any] | None = None
    """Laid over the run's context from here on."""


_EXPECTED: dict[RequestKind, str] = {
    "approval": "True, False, Approve(arguments=...) or Deny(reason)",
    "feedback": 'text, where "" or True accepts the output',
    "question": "text or other plain data",
    "unknown_outcome": "Rerun() to run the call again, or Result(value) if it did happen",
}


def settle(request: HumanRequest, answer: Any) -> dict[str, Any]:
    """Check an answer against its request and return the form that the journal keeps."""
    value: dict[str, Any]
    match request.kind, answer:
        case "approval", True | Approve(None):
            value = {"approved": True, "arguments": request.arguments}
        case "approval", Approve(Mapping() as arguments):
            value = {"approved": True, "arguments": dict(arguments), "edited": True}
        case "approval", False:
            value = {"approved": False, "reason": ""}
        case "approval", Deny(reason):
            value = {"approved": False, "reason": str(reason or "")}
        case "feedback", True | Approve(None):
            value = {"answer": "", "accepted": True}
        case "feedback", str():
            value = {"answer": answer.strip()}
        case "question", _ if not isinstance(answer, Approve | Deny | Rerun | Result):
            value = {"answer": answer}
        case "unknown_outcome", Rerun():
            value = {"rerun": True}
        case "unknown_outcome", Result(result, None, None):
            value = {"rerun": False, "result": result}
        case _:
            raise AnswerError(
                f"Request {request.id!r} ({request.kind}) takes {_EXPECTED[request.kind]}, but got {answer!r}."
            )
    return as_stored({"id": request.id, **value}, f"The answer to request {request.id!r}")  # type: ignore[no-any-return]


def open_requests(journal: Journal) -> list[HumanRequest]:
    return [HumanRequest(**record["value"]) for record in journal.latest.values() if record["op"] == "ask"]


async def record_answers(journal: Journal, answers: Mapping[str, Any]) -> None:
    """Record all the answers or none. After a resume that broke off, the same answers may be given again."""
    now, retrying = time.time(), journal.status not in ("paused", "completed")
    waiting = {request.id: request for request in open_requests(journal)}
    records: list[Record] = []
    for request_id, answer in answers.items():
        if request := waiting.get(request_id):
            asked = journal.latest[request.path]
            value = settle(request, answer)
            records.append({**asked, "op": "done", "at": now, "value": value})
        elif (used := journal.answered.get(request_id)) is None:
            raise AnswerError(f"There is no request {request_id!r}. The open ones are {list(waiting)}.")
        elif not (retrying and settle(HumanRequest(**used[0]), answer) == used[1]):
            raise RunConflictError(f"Request {request_id!r} has been answered already. Resume without that answer.")
    for record in records:
        journal.add(record)
        journal.newly_answered[record["path"]] = None
    await journal.commit()
