"""The one agent loop. It serves plain, streamed and resumed runs, alone, for a task or for a coworker."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import BaseModel

from crewrt import events
from crewrt.agents import prompts
from crewrt.agents.brief import Brief, Review, opening
from crewrt.agents.dispatch import ToolUse
from crewrt.agents.output import AgentOutput, AgentStep, StopReason, ToolResult
from crewrt.agents.structured import parse_answer
from crewrt.agents.tools import tools_by_name
from crewrt.errors import ExecutionTimeoutError, LLMRefusalError, NoAnswerError, OutputValidationError
from crewrt.llm.call import CallPolicy, ModelCall
from crewrt.llm.messages import Conversation, Reply, ToolCall, text_of
from crewrt.llm.model import LLM
from crewrt.llm.schemas import schema_of
from crewrt.runtime.recorded import call_back
from crewrt.runtime.scope import Cast, Scope
from crewrt.runtime.step import Step, perform_together
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent


class AgentRun(Step[AgentOutput]):
    kind = "agent"
    completed_type = "agent_execution_completed"

    conversation: Conversation
    files: Mapping[str, Any] = {}
    turns = 0
    rounds_left = 0
    _holds_text = False
    _deadline: asyncio.Timeout | None = None
    _speaker: Scope
    """The step whose text is the answer under review."""

    def __init__(self, agent: "Agent", brief: Brief) -> None:
        self.agent, self.brief, self.llm = agent, brief, agent.model
        self.label = agent.role_for(brief.inputs)
        self.tools = tools_by_name([*(brief.tools or agent.tools), *brief.extra_tools])
        self.prompt = text_of(brief.messages[-1]["content"])
        self.tool_results: list[ToolResult] = []
        self.policy = CallPolicy(agent.retry_limit, agent.respect_context_window)

    def enter(self) -> None:
        agent, cast = self.agent, self.cast
        self.cast = Cast(
            cast.crew, cast.task, agent, {**cast.names, **agent.event_names, "agent_role": self.label}, cast.options
        )
        self.verbose, self.budget = agent.verbose, agent.budget
        if (agent.guardrail_chain or self.brief.guardrails) and not (self.withheld or self.shows_drafts()):
            self.withheld = self._holds_text = True

    async def execute(self) -> AgentOutput:
        limit = self.agent.max_execution_time
        if limit is None:
            return await self._work_until_accepted()
        try:
            async with asyncio.timeout(limit) as self._deadline:
                return await self._work_until_accepted()
        except TimeoutError:
            if not (self._deadline and self._deadline.expired()):
                raise
        raise ExecutionTimeoutError(
            f"Agent {self.label!r} was stopped at its max_execution_time of {limit} s. Raise it, or split the work."
        )

    async def _work_until_accepted(self) -> AgentOutput:
        system, messages = await opening(self)
        self.conversation = Conversation([{"role": "system", "content": system}, *messages] if system else [*messages])
        self._first_message = 1 if system else 0
        reviews = self._reviews()
        while True:
            output = await self._shape(*await self._work())
            for review in reviews:
                if (objection := await review(self, output)) is not None:
                    self._object(objection)
                    break
            else:
                if self._step_callbacks():
                    await self._report("final", AgentStep("final", output.raw, self.label))
                if reviews or self._step_callbacks():  # they may have called models too
                    output.token_usage, output.charges = total_usage(self.charges), self.charges
                return output

    async def _work(self) -> tuple[str, StopReason]:
        """Call the model and its tools in turn until there is an answer."""
        chooser = self.tools and (self.agent.tool_model or getattr(self.cast.crew, "tool_model", None))
        self.rounds_left = min(self.agent.max_iter, self.brief.max_rounds or self.agent.max_iter)
        while self.rounds_left > 0:
            self.rounds_left -= 1
            reply = await self._call_model(with_tools=True, chooser=chooser or None)
            if not reply.tool_calls:
                return self._answer_in(await self._call_model(with_tools=False) if chooser else reply, "answer")
            if (answer := await self._use_tools(reply.tool_calls)) is not None:
                return answer, "tool_answer"
        self.conversation.messages.append({"role": "user", "content": prompts.ANSWER_NOW})
        return self._answer_in(await self._call_model(with_tools=False), "max_iter")

    async def _call_model(self, *, with_tools: bool, chooser: LLM | None = None) -> Reply:
        """A `chooser` only picks tools: its words are neither streamed nor taken as the answer."""
        if self.turns:
            await asyncio.sleep(0)  # replayed steps and function models never yield by themselves
        if self._deadline and self._deadline.expired():
            raise TimeoutError  # a tool swallowed the cancellation
        specs = [tool.spec for tool in self.tools.values()]
        call = self._speaker = ModelCall(chooser or self.llm, self.conversation, specs, self.policy)
        call.iteration, call.aside = self.turns, chooser is not None
        if self.tools and not with_tools:
            call.tool_choice = "none"
        # An enforced schema stops some servers from calling tools, so the two never go together.
        if self.brief.output_model and not (self.tools and with_tools):
            call.output = schema_of(self.brief.output_model)
        self.turns += 1
        reply = await call.perform(self, f"llm:{call.iteration}")
        message = reply.message()
        if not with_tools:
            message.pop("tool_calls", None)  # they are not run, and a call with no result can't be sent again
        if reply.tool_calls or not chooser:
            self.conversation.messages.append(message)
        return reply

    async def _use_tools(self, calls: Sequence[ToolCall]) -> str | None:
        """Run the calls of one reply at once, and return the answer if one of them gave it."""
        uses = {f"tool:{self.turns - 1}.{index}": ToolUse(call, self.tools) for index, call in enumerate(calls)}
        answer = None
        for (key, use), outcome in zip(uses.items(), await perform_together(self, uses), strict=True):
            self.conversation.messages.append(use.message(outcome))
            self.tool_results.append(ToolResult(use.label, use.call.arguments, outcome.text, outcome.is_error))
            if use.charges:  # the rounds of coworkers count too
                self.rounds_left -= use.shared_rounds()
            if self._step_callbacks():
                await self._report(key[5:], AgentStep("tool", outcome.text, self.label, use.label, use.call.arguments))
            if outcome.is_answer and answer is None:
                answer, self._speaker = outcome.text, use
        if answer is not None:
            self.conversation.messages.append({"role": "assistant", "content": answer})
            if self.readers and not self.withheld and not getattr(self._speaker, "replayed", False):
                await self._speaker.publish("text", (answer,))
        return answer

    def _answer_in(self, reply: Reply, reason: StopReason) -> tuple[str, StopReason]:
        if not reply.text.strip():
            if reply.refusal:
                raise LLMRefusalError(f"{self.llm.model} gave agent {self.label!r} no answer: {reply.refusal}")
            if reply.finish_reason == "length":
                self._give_up("used up its output tokens before it wrote an answer. Raise the LLM's max_tokens.")
            if reason == "max_iter":
                self._give_up(f"had no answer after max_iter={self.agent.max_iter} tool rounds. Raise max_iter.")
        return reply.text, "length" if reply.finish_reason == "length" else reason

    def _give_up(self, why: str) -> NoReturn:
        raise NoAnswerError(f"Agent {self.label!r} {why}", messages=self.conversation.messages[self._first_message :])

    async def _shape(self, text: str, reason: StopReason) -> AgentOutput:
        """Validate the answer if a structure was asked for, and ask again a bounded number of times."""
        if self.cast.task and reason == "answer" and not text.strip():  # in a chat, silence can be an answer
            self._object(prompts.ANSWER_NOW)
            text, reason = self._answer_in(await self._call_model(with_tools=False), reason)
            if not text.strip():
                self._give_up("gave an empty answer twice. Make the task clearer, or use another model.")
        model, convert = self.brief.output_model, self.brief.convert
        retries = 0
        while True:
            try:
                structure = await convert(self, text) if convert else parse_answer(text, model) if model else None
                return self._output(text, structure, reason)
            except OutputValidationError as error:
                problem = f"{error}{' (the token limit cut it off)' if reason == 'length' else ''}"
            if retries == self.agent.max_output_retries:
                wanted = model.__name__ if model else "output"
                raise OutputValidationError(
                    f"Agent {self.label!r} gave no valid {wanted} in {retries + 1} tries: "
                    f"{problem}. Simplify it, or raise max_output_retries. The last answer was: {text[:300]!r}",
                    raw=text,
                )
            retries += 1
            self._object(prompts.FIX_STRUCTURE.format(problem=problem))
            reply = await self._call_model(with_tools=False)
            text, reason = self._answer_in(reply, "answer" if reason == "length" else reason)

    def _reviews(self) -> Sequence[Review]:
        if not (self.agent.guardrail_chain or self.brief.guardrails):
            return self.brief.reviews
        from crewrt.agents.guardrails import Guardrails

        chain = [*self.agent.guardrail_chain, *self.brief.guardrails]
        return [Guardrails(chain, self.brief.view or AgentOutput.model_copy), *self.brief.reviews]

    async def release(self, answer: str, *, changed: bool) -> None:
        """Stream an answer that has passed the guardrails."""
        if self.readers and (self._holds_text or (changed and not self.withheld)):
            if not self._holds_text:
                self._speaker.withdraw()
            self._speaker.withheld = False
            await self._speaker.publish("text", (answer,))

    def _object(self, objection: str) -> None:
        if self.readers and not self._speaker.withheld and not self.replayed:
            self._speaker.withdraw()
        self.conversation.messages.append({"role": "user", "content": objection})

    def _step_callbacks(self) -> list[Any]:
        own, crews = self.agent.step_callback, getattr(self.cast.crew, "step_callback", None)
        return [own, crews] if own or crews else []

    async def _report(self, key: str, step: AgentStep) -> None:
        await call_back(self, f"step_callback:{key}.", self._step_callbacks(), step, step.output)

    def _output(self, text: str, structure: Any, reason: StopReason) -> AgentOutput:
        is_model = isinstance(structure, BaseModel)
        return AgentOutput(
            raw=structure.model_dump_json(by_alias=True) if is_model else text,
            pydantic=structure if is_model else None,
            json_dict=None if is_model else structure,
            token_usage=total_usage(self.charges),
            charges=self.charges,
            run_id=self.run.run_id,
            agent_name=self.agent.name or self.label,
            agent_role=self.label,
            messages=self.conversation.messages[self._first_message :],
            tool_results=self.tool_results,
            stop_reason=reason,
        )

    def emit_started(self) -> None:
        self._emit("Started", tools=list(self.tools.values()), task_prompt=self.prompt)

    def emit_completed(self, result: AgentOutput) -> None:
        self._emit("Completed", output=result.raw)

    def emit_failed(self, error: str) -> None:
        self._emit("Error", error=error)

    def _emit(self, phase: str, **fields: Any) -> None:
        self.emit(
            getattr(events, f"{self.agent.event_prefix}{phase}Event"), agent=self.agent, task=self.cast.task, **fields
        )
