"""A tool call as a step: checks, hooks, approval, the call itself, and the text that goes back to the model."""

import asyncio
from collections.abc import Collection, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from inspect import isgenerator
from typing import Any

from pydantic import ValidationError

from crewrt import events, hooks
from crewrt.agents.cache import InMemoryToolCache, cache_for, digest_of, identity_of, whose
from crewrt.agents.context import ToolContext
from crewrt.agents.results import LONGEST_RESULT, ToolOutcome, as_text, outcome_of
from crewrt.agents.signatures import ToolName, legal_name
from crewrt.agents.tools import BaseTool
from crewrt.definition import list_problems
from crewrt.errors import FatalError, HookAborted, HumanFeedbackPending
from crewrt.llm.messages import Message, ToolCall
from crewrt.llm.window import clip
from crewrt.runtime.effects import Effect
from crewrt.runtime.review import held_by, reviewed
from crewrt.runtime.step import describe
from crewrt.runtime.values import fingerprint_of
from crewrt.threads import call_user, in_thread


class Refused(Exception):
    """The call is not run, and the model is told why."""


class ToolUse(Effect[ToolOutcome]):
    kind = "tool"
    completed_type = "tool_usage_finished"

    saw_context = False
    _refusal: str | None = None
    _from_cache = False
    _added: Collection[str] = ()
    """Arguments that only a hook has given. They may be secrets, so events leave them out."""

    def __init__(self, call: ToolCall, tools: Mapping[str, BaseTool]) -> None:
        self.call, self.arguments = call, call.arguments
        self._tools = tools
        self._tool = tools.get(call.name) or tools.get(legal_name(call.name))
        self.label = self._tool.spec.name if self._tool else call.name

    @property
    def tool(self) -> BaseTool:
        if self._tool is None:
            raise Refused(f"There is no tool {self.call.name!r}. The tools are: {', '.join(self._tools) or 'none'}.")
        return self._tool

    def fingerprint(self) -> str:
        return fingerprint_of(self.label, self.call.arguments)

    async def prepare(self) -> None:
        if held := held_by(self):
            self.arguments, self._added = held["arguments"], held["arguments"].keys() - self.call.arguments.keys()
            return
        try:
            await self._admit(self.call.arguments)
        except Refused as refusal:
            self._refusal = str(refusal)

    async def execute(self) -> ToolOutcome:
        if self._refusal is not None:
            return ToolOutcome(self._refusal, is_error=True)
        try:
            return await self._use()
        except Refused as refusal:
            return ToolOutcome(str(refusal), is_error=True)

    async def _use(self) -> ToolOutcome:
        tool, recorded = self.tool, self.run.journal.latest
        self._check_limit()
        was_asked = self.run.journal.is_resumed and self.path_of("approval") in recorded
        if (was_asked or tool.requires_approval) and not held_by(self):
            from crewrt.agents.approval import seek_approval

            if answer := await seek_approval(self, self._keywords, was_asked=was_asked):
                await self._obey(answer)
            self._check_limit()
        after = self._hooks(hooks.after_tool_call)
        if after and not self.shows_drafts():
            self.withheld = True
        self.idempotent = tool.idempotent
        if after or self.path in recorded:
            outcome = await reviewed(self, self._obtain, after, self._review)
        else:
            outcome = await self._obtain()
        outcome.is_answer = tool.result_as_answer and not outcome.is_error
        outcome.is_draft = (outcome.is_answer or tool.delegates) and self.parent is not None and self.parent.withheld
        return outcome

    async def _obtain(self) -> ToolOutcome:
        cache = self._cache = cache_for(self.tool, self)
        cached = None
        if cache:
            self._digest = digest_of(self._keywords, self.arguments)  # before the tool can change them
            self._identity = self._identity_in(cache)
            cached = cache.read(self._identity, self._digest)
        self._from_cache = cached is not None
        result = await self.act_once(self.arguments) if cached is None else cached
        return result if isinstance(result, ToolOutcome) else ToolOutcome(as_text(result))

    async def _review(self, hook: hooks.Hook, outcome: ToolOutcome) -> ToolOutcome:
        context = await self._consult(hooks.after_tool_call, [hook], outcome.text)
        return replace(outcome, text=context.tool_result or "")

    async def act(self) -> ToolOutcome:
        tool, keywords = self.tool, self._keywords
        if tool.context_parameter:
            keywords = {**keywords, tool.context_parameter: ToolContext(self)}
        try:
            result = await call_user(tool.function, **keywords)
            if isgenerator(result):  # its body has yet to run
                result = await in_thread(list, result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            if isinstance(error, (FatalError, HumanFeedbackPending, *tool.fatal_errors)):
                raise
            for fatal in _fatal_errors(error):
                raise fatal from None
            return ToolOutcome(as_text(describe(error)), is_error=True)
        outcome = outcome_of(result)
        if self._cache and not outcome.effects:
            await self._keep(self._cache, result, outcome)
        return outcome

    async def _keep(self, cache: InMemoryToolCache, result: Any, outcome: ToolOutcome) -> None:
        has_lent_context = self.guests is not None and any(each is not None for each in whose(self))
        if (self.saw_context or has_lent_context) and cache is not self.run.tool_cache:
            return  # what a tool made of one user's context must not serve another
        wants_kept = self.tool.cache_function
        if not wants_kept or await call_user(wants_kept, dict(self.arguments), result):
            cache.add(self._identity, self._digest, outcome.text)
            outcome.cached_as = self._digest if cache is self.run.tool_cache else None

    def _identity_in(self, cache: InMemoryToolCache) -> Hashable:
        """One run may hold kickoffs for several users."""
        return (identity_of(self.tool), whose(self)) if cache is self.run.tool_cache else identity_of(self.tool)

    def on_pause(self, began: float) -> None:
        if self.held:
            self.held["arguments"] = self.arguments
        super().on_pause(began)

    def load_result(self, fields: Mapping[str, Any]) -> ToolOutcome:
        outcome = super().load_result(fields)
        if outcome.cached_as is not None and self._tool:
            cache = self.run.tool_cache = self.run.tool_cache or InMemoryToolCache()
            cache.add(self._identity_in(cache), outcome.cached_as, outcome.text)
        return outcome

    def shared_rounds(self) -> int:
        """The tool rounds of a coworker, which count against the agent that delegated."""
        return len(self.charges) - 1 if self._tool and self._tool.delegates else 0

    async def _admit(self, arguments: dict[str, Any]) -> None:
        """Hooks see only valid arguments, and what they leave must be valid too."""
        if self._tool and self.call.problem:
            raise Refused(self.call.problem)
        self._accept(arguments)
        if before := self._hooks(hooks.before_tool_call):
            self.arguments = {**arguments, **_plain(self._keywords, arguments)}
            hooked = (await self._consult(hooks.before_tool_call, before, None)).tool_input
            self._added = {*self._added, *hooked.keys() - arguments.keys()}
            self._accept(hooked)

    def _accept(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        if any(type(value) in (list, dict) for value in arguments.values()):
            arguments = deepcopy(arguments)  # the tool may change them, and the journal's must stay as they were
        try:
            self._keywords = self.tool.validate_arguments(arguments)
        except ValueError as error:
            problems = list_problems(error) if isinstance(error, ValidationError) else error
            raise Refused(f"Invalid arguments for {self.label}. {problems}. Fix them and call again.") from None

    def _check_limit(self) -> None:
        limit, journal = self.tool.max_usage_count, self.run.journal
        if limit is not None and self.path not in journal.attempts and journal.tool_uses.get(self.label, 0) >= limit:
            raise Refused(f"{self.label} has reached its usage limit of {limit} calls. Go on without it.")

    async def _obey(self, answer: dict[str, Any]) -> None:
        if not answer["approved"]:
            raise Refused(f"A person denied this call, so it was not run. {answer['reason']}".strip())
        if answer.get("edited"):
            await self._admit(answer["arguments"])
        else:
            self._accept(answer["arguments"])

    def _hooks(self, point: hooks.HookPoint) -> Sequence[hooks.Hook]:
        return point.hooks_for(self.cast.agent, self.cast.names.get("agent_role"), self.tool._hook_names)

    async def _consult(
        self, point: hooks.HookPoint, chain: Sequence[hooks.Hook], result: str | None
    ) -> hooks.ToolCallHookContext:
        name, arguments = ToolName(self.label), deepcopy(self.arguments)
        context = hooks.ToolCallHookContext(
            **self.hook_fields(), tool=self.tool, tool_name=name, tool_input=arguments, tool_result=result
        )
        try:
            await point.run(chain, context)
        except HookAborted as refusal:
            what = "This call was blocked" if result is None else "The call ran, but its result was withheld"
            raise Refused(f"{what} by a hook. {refusal}".strip()) from None
        return context

    def message(self, outcome: ToolOutcome) -> Message:
        text = outcome.text
        if len(text) > LONGEST_RESULT and self.cast.agent.respect_context_window:
            text = clip(text, LONGEST_RESULT)
        if outcome.is_error:
            return {"role": "tool", "tool_call_id": self.call.id, "content": f"Error: {text}", "is_error": True}
        return {"role": "tool", "tool_call_id": self.call.id, "content": text}

    def encode(self, result: ToolOutcome) -> Any:
        if not (effects := result.effects):
            return result
        if "agent" in effects:
            effects = effects | {"agent": getattr(effects["agent"], "run_name", effects["agent"])}
        if "context" in effects:
            from crewrt.runtime.codec import pack

            effects = effects | {"context": pack(effects["context"], f"The context from {self.label}")}
        return replace(result, effects=effects)

    def decode(self, value: Any) -> ToolOutcome:
        outcome = ToolOutcome(**value)
        if outcome.effects and "context" in outcome.effects:
            from crewrt.runtime.codec import unpack

            outcome.effects = outcome.effects | {"context": unpack(outcome.effects["context"])}
        return outcome

    def emit_started(self) -> None:
        self._emit(events.ToolUsageStartedEvent)

    def emit_completed(self, result: ToolOutcome) -> None:
        if result.is_error:
            self.emit_failed(result.text)
        else:
            shown = {"output": result.text, "is_draft": result.is_draft, "from_cache": self._from_cache}
            self._emit(events.ToolUsageFinishedEvent, **shown)

    def emit_failed(self, error: str) -> None:
        self._emit(events.ToolUsageErrorEvent, error=error)

    def _emit(self, cls: type[events.BaseEvent], **fields: Any) -> None:
        shown = {name: value for name, value in self.arguments.items() if name not in self._added}
        self.emit(cls, tool_name=self.label, tool_args=shown, call_id=self.call.id, **fields)


def _plain(keywords: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The plain values as the tool will get them, so that a hook that tests `cents > 100` is not passed "5000"."""
    return {name: value for name, value in keywords.items() if name in given and type(value) in (int, float, bool)}


def _is_being_cancelled() -> bool:
    """Otherwise the tool merely awaited something that someone else had cancelled."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


def _fatal_errors(error: BaseException) -> Sequence[BaseException]:
    """Those inside a group, from a tool that uses a task group."""
    if isinstance(error, BaseExceptionGroup):
        return [fatal for inner in error.exceptions for fatal in _fatal_errors(inner)]
    return [error] if isinstance(error, FatalError) else []
