"""Ask a person. Approvals, feedback, questions and unknown outcomes all go through this one step."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from crewrt import console, events
from crewrt.errors import ConfigurationError, HookError, HumanFeedbackPending
from crewrt.resources import loop_resources
from crewrt.runtime.answers import Deny, HumanRequest, RequestKind, Rerun, Result, settle
from crewrt.runtime.guests import Guest
from crewrt.runtime.jobs import outcome
from crewrt.runtime.journal import Record
from crewrt.runtime.scope import Scope, host_scope, in_service
from crewrt.runtime.step import Pause, Step, describe
from crewrt.runtime.values import as_stored, fingerprint_of
from crewrt.threads import call_user, in_thread


class Question(Step[dict[str, Any]]):
    kind = "question"
    completed_type = "human_feedback_received"
    replayable = True

    def __init__(self, kind: RequestKind, message: str, *, about: Any, **details: Any) -> None:
        """`about` is what the answer is bound to: it never serves a question about something else."""
        self.label = kind
        self.known_fingerprint = fingerprint_of(kind, about)
        self._fields = {"kind": kind, "message": message, **details}

    async def prepare(self) -> None:
        # What was shown once stays what the answer applies to.
        if asked := self.run.journal.latest.get(self.path):
            self.request = HumanRequest(**asked["value"])
            return
        run_id, names = self.run.run_id, self.cast.names
        self.request = HumanRequest(
            id=fingerprint_of(run_id, self.path, self.known_fingerprint)[:12],
            run_id=run_id,
            path=self.path,
            agent_role=names.get("agent_role"),
            task_index=names.get("task_index"),
            **as_stored(self._fields, "A request to a person"),
        )
        await self._save()

    async def execute(self) -> dict[str, Any]:
        request, answer = self.request, None
        if request.callback_info is None:
            try:
                answer = await self.consult(request.model_copy(deep=True))
            except HumanFeedbackPending as passed_on:
                request.callback_info = as_stored(passed_on.callback_info, "callback_info")
                await self._save()
            except Exception as error:
                raise HookError(f"Asking a person failed, so nothing was approved. {describe(error)}") from error
        if answer is None:
            self.run.requests.append(request)
            raise Pause
        return settle(request, answer)

    async def _save(self) -> None:
        self.record("ask", value=self.request.model_dump(exclude_defaults=True))
        await self.run.journal.commit()

    async def consult(self, request: HumanRequest) -> Any:
        if request.kind == "approval" and (handler := _nearest(self, "confirmation_handler")):
            return await call_user(handler, request.tool_name, request.arguments, request.message)
        provider = _nearest(self, "human_input_provider") or ask_on_console
        return await call_user(getattr(provider, "request_feedback", provider), request)

    def _replay(self, record: Record) -> dict[str, Any]:
        answer = super()._replay(record)
        journal = self.run.journal
        if self.path in journal.newly_answered and self.observed():  # this is the first that observers hear of it
            self.request = HumanRequest(**journal.answered[answer["id"]][0])
            self.emit_started()
            self.emit_completed(answer)
        journal.newly_answered.pop(self.path, None)
        return as_stored(answer, "An answer")  # type: ignore[no-any-return]

    def _must_commit(self) -> bool:
        return True  # a person is never asked twice

    def emit_started(self) -> None:
        request = self.request.model_copy(deep=True)
        self.emit(events.HumanFeedbackRequestedEvent, request=request, message=request.message)

    def emit_completed(self, result: dict[str, Any]) -> None:
        feedback = as_stored(result.get("answer", result), "An answer")
        self.emit(events.HumanFeedbackReceivedEvent, request=self.request, feedback=feedback)


def _nearest(scope: Scope, name: str) -> Callable[..., Any] | None:
    """Kickoff's option wins, then the innermost that has one: the speaker, the first agent or a crew."""
    holders = (
        holder
        for outer in scope.lineage()
        for holder in (outer.cast.agent, getattr(outer, "entry", None), outer.cast.crew)
    )
    return scope.cast.options.get(name) or next(filter(None, (getattr(h, name, None) for h in holders)), None)


async def ask(message: str, *, metadata: dict[str, Any] | None = None) -> Any:
    """Ask a person from inside a tool. If the run pauses for the answer, the tool's code up to here runs again."""
    scope = host_scope()
    if scope is None:
        raise ConfigurationError("A person can only be asked from inside a run, for example in a tool.")
    tool_name = scope.label if isinstance(scope, Step) and scope.kind == "tool" else None
    question = Question("question", message, about=message, tool_name=tool_name, metadata=metadata or {})
    return (await outcome(Guest(scope, question)))["answer"]


async def leave_pending(request: HumanRequest) -> None:
    """A provider that always pauses the run, for a service that happens to have a terminal."""


async def ask_on_console(request: HumanRequest) -> Any:
    """The default provider. Without a terminal, or at its end of input, the request stays pending."""
    if in_service.get() or sys.stdin is None or sys.stdin.closed or not sys.stdin.isatty():
        return None
    async with loop_resources().get(ask_on_console, asyncio.Lock):
        try:
            return await _converse(request)
        except EOFError:
            return None


async def _converse(request: HumanRequest) -> Any:
    arguments = None if request.arguments is None else json.dumps(request.arguments, ensure_ascii=False)
    call = arguments and f"{request.tool_name}: {arguments}"
    console.write("\n" + "".join(f"{part}\n" for part in (request.output, request.message, call) if part), sys.stderr)
    match request.kind:
        case "approval":
            reply = await _read_line("Approve? [y = yes; anything else denies, and is the reason] ")
            return reply.lower() in ("y", "yes") or Deny("" if reply.lower() in ("n", "no") else reply)
        case "unknown_outcome":
            reply = await _read_line(
                "Type 'rerun' to run it again, or the result if it did happen, or nothing to decide later: "
            )
            return Rerun() if reply.lower() == "rerun" else Result(reply) if reply else None
    return await _read_line("> ")


async def _read_line(prompt: str) -> str:
    console.write(prompt, sys.stderr)
    if sys.platform == "win32":
        return (await in_thread(input)).strip()
    # A thread that waits in input() outlives a cancelled prompt, and takes the next one's answer.
    loop, terminal, typed = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    loop.add_reader(terminal, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(terminal)
    if not (line := os.read(terminal, 65536)):
        raise EOFError
    return line.decode(sys.stdin.encoding, "replace").strip()
