"""A model call as a step: hooks, retries, fallbacks, live text and usage."""

import asyncio
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from crewrt import events, hooks
from crewrt.errors import ContextWindowError, HookAborted, LLMCallBlockedError, LLMError
from crewrt.llm.budgets import Account, accounts_of, admit
from crewrt.llm.messages import Conversation, Listener, Message, Reply, Request, Schema, new_call_id
from crewrt.llm.rates import Quota
from crewrt.llm.retries import delay_after, is_the_models_fault
from crewrt.llm.window import CHARACTERS_A_TOKEN, fit, room_in, size_of
from crewrt.runtime.review import held_by, reviewed
from crewrt.runtime.scope import Scope, TextKind, current_scope
from crewrt.runtime.step import Step, describe
from crewrt.runtime.values import fingerprint_of
from crewrt.usage import UsageMetrics, total_usage

if TYPE_CHECKING:
    from crewrt.llm.model import LLM

USUAL_REPLY = 500
"""The tokens reserved for a reply when there is no `max_tokens`."""
MOST_CALLS = 1000
COMPACTIONS = 5
"""How many times a request that overflows the context window is halved."""


@dataclass(slots=True)
class CallPolicy:
    """How an agent wants its calls handled, and what they have learned."""

    retry_limit: int = 0
    compacts: bool = False
    room: int | None = None
    """The characters that are known to be safe after an overflow."""


class ModelCall(Step[Reply]):
    kind = "llm"
    completed_type = "llm_call_completed"
    replayable = True
    sees_drafts = True

    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    output: Schema | None = None
    streamed = False
    aside = False
    """Its text is no part of the answer, so it is not streamed."""
    iteration = 0
    follow_ups = 0
    """How many of the last user messages are the runtime's own, and follow the current request."""
    usage: UsageMetrics | None = None
    """What the provider has reported of the attempt in progress."""

    has_waited = False

    _charged: UsageMetrics | None = None
    _fingerprint: str | None = None
    _received: list[str] | None = None
    _live = _is_edited = False
    _retries = 0

    def __init__(
        self, llm: "LLM", conversation: Conversation, tools: Sequence[Schema] = (), policy: CallPolicy | None = None
    ) -> None:
        self.policy = policy or CallPolicy()
        self.llm, self.label = llm, llm.model
        self.conversation, self.tools = conversation, tools

    def enter(self) -> None:
        if self.aside:
            self.withheld = True

    @property
    def source(self) -> object:
        return self.llm

    def answerer(self) -> "LLM":
        """The model that gave the reply. A replay knows only its name, so a capped namesake wins."""
        if self._charged:
            return self.llm
        names = {name for name, usage in self.charges if usage.successful_requests}
        named = [llm for llm in (self.llm, *self.llm.successors()) if llm.model in names]
        return max(named, key=lambda llm: llm.limits_tokens, default=self.llm)

    def fingerprint(self) -> str:
        # The model is left out, so that a run can be resumed on another one.
        if self._fingerprint is None:
            schemas = [schema.derive(_digest) for schema in (*self.tools, self.output) if schema]
            parallel = () if self.parallel_tool_calls is None else (self.parallel_tool_calls,)
            self._fingerprint = fingerprint_of(self.conversation.digest(), schemas, self.tool_choice, *parallel)
        return self._fingerprint

    async def prepare(self) -> None:
        self.messages = list(self.conversation.messages)
        role = self.cast.names.get("agent_role")
        self._after = hooks.after_llm_call.hooks_for(self.cast.agent, role)
        if (before := hooks.before_llm_call.hooks_for(self.cast.agent, role)) and not held_by(self):
            self.messages = (await self._consult(hooks.before_llm_call, before, None)).messages

    async def execute(self) -> Reply:
        self._live = not self.withheld and (not self._after or self.shows_drafts())
        if self._after or self.path in self.run.journal.latest:
            reply = await reviewed(self, self._ask, self._after, self._review)
        else:
            reply = await self._ask()
        if reply.text and not (self._received and self._live) and self._has_listeners() and not self.withheld:
            await self.publish("text", (reply.text,), wait=False)
        return reply

    async def _ask(self) -> Reply:
        accounts = admit(self, self.label) if self.run.has_budget else ()
        try:
            if self.llm.fallbacks:
                reply = await self._ask_each_model(accounts)
            else:
                reply = await self._attempt_until_answered(self.policy.retry_limit + 1)
        finally:
            for account in accounts:
                account.in_flight -= 1
        self._charged = reply.usage if reply.usage.successful_requests else self._estimate(reply)
        self.charge([(self.label, self._charged)])
        if len(reply.tool_calls) > 1:
            if len(reply.tool_calls) > MOST_CALLS:
                raise LLMError(
                    f"{self.label} asked for {len(reply.tool_calls):,} tool calls in one reply, over the limit of "
                    f"{MOST_CALLS:,}, so none was run. Ask for less at a time, or give it a tool that takes a list."
                )
            _make_ids_unique(reply)
        return reply

    async def __call__(self, kind: TextKind, texts: Sequence[str]) -> None:
        """Take text from the provider as it arrives."""
        if self._received is None:
            self._received = []
        if kind == "text":
            self._received += texts
        if self._live:
            await self.publish(kind, texts)

    def _has_listeners(self) -> bool:
        return bool(self.readers) or self.streamed or self.llm.stream

    async def _ask_each_model(self, accounts: Sequence[Account]) -> Reply:
        """`llm` and `label` follow the model being asked, so that events and charges name it."""
        failures: list[str] = []
        room = self.policy.room
        for successor in self.llm.successors():
            try:
                return await self._attempt_until_answered(rounds=1)
            except Exception as error:
                if not is_the_models_fault(error):
                    raise
                failures.append(f"{self.label} failed first. {describe(error)}")
                self._announce_retry(0.0, f"{describe(error)} Falling back to {successor.model}.")
            self.streamed |= self.llm.stream
            self.llm, self.label, self.policy.room = successor, successor.model, room
            for account in accounts:
                account.price(self.label)
        try:
            return await self._attempt_until_answered(self.policy.retry_limit + 1)
        except Exception as error:
            for failure in failures:
                error.add_note(failure)
            raise

    async def _attempt_until_answered(self, rounds: int) -> Reply:
        llm, policy = self.llm, self.policy
        self.has_waited = getattr(llm.provider, "always_waits", False)
        listener = self if self._has_listeners() and llm.can_stream else None
        failures = overflows = 0
        while True:
            for reader in self.readers:
                await reader.room()
            await self._wait_for_rate_limits()
            request = Request(self._fitted(), self.tools, self.tool_choice, self.output, self.parallel_tool_calls)
            try:
                if llm.max_rpm or llm.max_tpm:
                    return await self._attempt_within(llm.quota, request, listener)
                return await llm.provider.complete(request, listener)
            except asyncio.CancelledError:
                self._charge_unfinished()
                raise
            except ContextWindowError:
                self._charge_unfinished()
                size = size_of(request.messages)
                if not policy.compacts or overflows == COMPACTIONS or size_of(self._fit(size // 2)) >= size:
                    raise
                overflows += 1
                policy.room, delay, reason = size // 2, 0.0, "The request was too long, so it is being shortened."
            except Exception as error:
                self._charge_unfinished()
                wait = delay_after(error, failures, tries=llm.max_retries + 1, rounds=rounds)
                if wait is None:
                    if isinstance(error, LLMError):
                        llm.explain_prefix(error)
                    raise
                delay, reason = wait, describe(error)
                failures += 1
            self._announce_retry(delay, reason)
            await asyncio.sleep(delay)

    async def _attempt_within(self, quota: Quota, request: Request, listener: Listener | None) -> Reply:
        provider = self.llm.provider
        used = size_of(request.messages, request.tools) // CHARACTERS_A_TOKEN
        slot = await quota.reserve(used + (self.llm.max_tokens or USUAL_REPLY))
        try:
            reply = await provider.complete(request, listener)
        except BaseException as error:
            was_refused = isinstance(error, LLMError) and error.status is not None and self._received is None
            quota.settle(slot, self.usage.total_tokens if self.usage else 0 if was_refused else used)
            raise
        quota.settle(slot, reply.usage.total_tokens or self._estimate(reply).total_tokens)
        return reply

    def _announce_retry(self, delay: float, reason: str) -> None:
        self._take_back()
        if self.charges and self.run.has_budget:  # the failed attempts may have used it up
            for account in (account for scope in self.lineage() for account in accounts_of(scope)):
                account.admit(self.label, again=True)
        self._retries += 1
        if self.observed():
            self._emit(events.LLMCallRetryEvent, attempt=self._retries, delay=delay, error=reason)

    async def _wait_for_rate_limits(self) -> None:
        first = getattr(self.parent, "entry", None)  # its limit holds after a transfer too
        for owner in (self.cast.agent, self.cast.crew, None if first is self.cast.agent else first):
            if owner is not None and owner.limiter is not None:
                await owner.limiter.acquire()

    def _fitted(self) -> list[Message]:
        room, window = self.policy.room, self.llm.context_window
        if window and self.policy.compacts:
            declared = room_in(window, self.llm.max_tokens) - size_of((), self.tools)
            room = min(room or declared, declared)
        return self.messages if room is None else self._fit(room)

    def _fit(self, room: int) -> list[Message]:
        given, added = self.conversation.messages, 0
        if len(self.messages) > len(given):  # a hook may have put a reminder of its own after the request
            added = max(_users_in(self.messages) - _users_in(given), 0)
        return fit(self.messages, room, self.follow_ups + added)

    async def _review(self, hook: hooks.Hook, reply: Reply) -> Reply:
        try:
            response = (await self._consult(hooks.after_llm_call, [hook], reply)).response or ""
        except BaseException:
            self._take_back()
            raise
        if response == reply.text:
            return reply
        self._take_back()
        self._is_edited = True
        return replace(reply, text=response)

    def dump_effects(self) -> dict[str, Any]:
        fields = super().dump_effects()
        return fields | {"edited": True} if self._is_edited else fields

    async def _consult(
        self, point: hooks.HookPoint, chain: Sequence[hooks.Hook], reply: Reply | None
    ) -> hooks.LLMCallHookContext:
        context = hooks.LLMCallHookContext(
            **self.hook_fields(),
            llm=self.llm,
            messages=[_copy(message) for message in self.messages],
            iterations=self.iteration,
            response=reply.text if reply else None,
            reply=reply,
        )
        try:
            await point.run(chain, context)
        except HookAborted as refusal:
            raise LLMCallBlockedError(f"A {point.name} hook refused the model call. {refusal}".strip()) from None
        return context

    def _take_back(self) -> None:
        if self._received is not None and self._live:
            self.withdraw()
        self._received = None

    def _charge_unfinished(self) -> None:
        usage, self.usage = self.usage, None
        if usage is None and self._received is not None:
            usage = self._estimate(Reply("".join(self._received)))
        if usage is not None:
            self.charge([(self.label, usage.model_copy(update={"successful_requests": 0}))])

    def _estimate(self, reply: Reply) -> UsageMetrics:
        sent = size_of(self.messages)
        written = len(reply.text) + len(reply.reasoning) + sum(len(str(call.arguments)) for call in reply.tool_calls)
        prompt, completion = -(-sent // CHARACTERS_A_TOKEN), -(-written // CHARACTERS_A_TOKEN)
        return UsageMetrics(
            total_tokens=prompt + completion,
            prompt_tokens=prompt,
            completion_tokens=completion,
            successful_requests=1,
            estimated=True,
        )

    def encode(self, result: Reply) -> Any:
        return result.to_record()

    def decode(self, value: Any) -> Reply:
        return Reply.from_record(value)

    def emit_started(self) -> None:
        offered = () if self.tool_choice == "none" else self.tools
        self._emit(events.LLMCallStartedEvent, messages=self.messages[:], tools=[tool.name for tool in offered])

    def emit_completed(self, result: Reply) -> None:
        self._emit(
            events.LLMCallCompletedEvent,
            response=result.text,
            tool_calls=result.tool_calls[:],
            usage=self._charged or result.usage,
            finish_reason=result.finish_reason,
        )

    def emit_failed(self, error: str) -> None:
        self._emit(events.LLMCallFailedEvent, error=error)

    def emit_cancelled(self) -> None:
        shown = "".join(self._received or ()) if self._live else ""
        self._emit(events.LLMCallCancelledEvent, partial_text=shown, usage=total_usage(self.charges))

    def _emit(self, cls: type[events.BaseEvent], **fields: Any) -> None:
        self.emit(cls, model=self.label, call_id=self.call_id, **fields)


def bill_failure(usage: UsageMetrics | None) -> None:
    """For a provider whose attempt has failed, to say what it cost all the same."""
    if usage and isinstance(call := current_scope(), ModelCall):
        call.usage = usage


async def ask_aside(parent: Scope, key: str, llm: "LLM", messages: list[Message], output: Schema | None = None) -> str:
    """A call for the runtime's own use, such as a plan or a verdict."""
    call = ModelCall(llm, Conversation(messages))
    call.output, call.aside = output, True
    return (await call.perform(parent, key)).text


def _users_in(messages: list[Message]) -> int:
    return sum(message["role"] == "user" for message in messages)


def _digest(schema: Schema) -> str:
    return fingerprint_of(schema.name, schema.description, schema.parameters)


def _copy(message: Message) -> Message:
    """`deepcopy` costs ten times as much, on each message of each turn."""
    if not isinstance(message["content"], str) or "native" in message:
        return deepcopy(message)
    twin = message.copy()
    if calls := twin.get("tool_calls"):
        twin["tool_calls"] = [{key: copy(value) for key, value in call.items()} for call in calls]
    return twin


def _make_ids_unique(reply: Reply) -> None:
    seen = set()
    for call in reply.tool_calls:
        if call.id in seen:
            call.id = new_call_id()
        seen.add(call.id)
