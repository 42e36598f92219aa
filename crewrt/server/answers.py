"""People's answers as JSON, and who may give which."""

from collections.abc import Mapping
from typing import Any

from crewrt.runtime.answers import Approve, Deny, HumanRequest, Rerun, Result, settle
from crewrt.server.callers import Caller, Refusal
from crewrt.server.served import ServedRun


def checked_answers(caller: Caller, run: ServedRun, sent: Mapping[str, Any]) -> dict[str, Any]:
    """What a client sent, as `resume` takes it, if each answer fits an open request and is theirs to give."""
    waiting, answers = {each.id: each for each in run.ending.requests}, {}
    if sent and run.status != "paused":
        raise Refusal(409, "conflict", f"The run is {run.status}, so it takes no answers.")
    for request_id, given in sent.items():
        if (asked := waiting.get(request_id)) is None:
            raise Refusal(400, "invalid_request", f"No such request is open. The open ones are {list(waiting)}.")
        if asked.kind != "question" and not caller.may_approve:
            raise Refusal(403, "forbidden", "You may answer questions, but not approve, deny or review.")
        answers[request_id] = as_answer(asked, given)
        settle(asked, answers[request_id])
    return answers


def as_json(answer: Any) -> Any:
    """The reverse of `as_answer`."""
    match answer:
        case Approve(arguments):
            return {"approve": True, "arguments": arguments}
        case Deny(reason):
            return {"deny": str(reason or "")}
        case Rerun():
            return {"rerun": True}
        case Result(value):
            return {"result": value}
    return answer


def as_answer(request: HumanRequest, given: Any) -> Any:
    """What fits no form is left as it is, for `settle` to refuse."""
    if not isinstance(given, Mapping) or request.kind == "question":
        return given
    match given:
        case {"approve": True, **rest} if rest.keys() <= {"arguments"}:
            return Approve(rest.get("arguments"))
        case {"approve": False, **rest} if not rest:
            return Deny()
        case {"deny": str(reason), **rest} if not rest:
            return Deny(reason)
        case {"rerun": True, **rest} if not rest:
            return Rerun()
        case {"result": value, **rest} if not rest:
            return Result(value)
    return given
