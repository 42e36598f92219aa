"""The one agent loop. It serves plain, streamed and resumed runs, alone or for a task."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt import events
from crewrt.agents import prompts
from crewrt.agents.dispatch import ToolUse
from crewrt.agents.output import AgentOutput, StopReason
from crewrt.agents.structured import parse_answer
from crewrt.agents.tools import tools_by_name
from crewrt.errors import ExecutionTimeoutError, LLMRefusalError, NoAnswerError, OutputValidationError
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Conversation, Message, Reply, ToolCall, text_of
from crewrt.llm.schemas import schema_of
from crewrt.runtime.scope import Cast, Scope
from crewrt.runtime.step import Step, perform_together
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent

Review = Callable[["AgentRun", AgentOutput], Awaitable[str | None]]
"""Looks at an answer. It returns None to accept it, or what to tell the model, which then goes on."""


class AgentRun(Step[AgentOutput]):
    kind = "agent"
    completed_type = "agent_execution_completed"

    _deadline: asyncio.Timeout | None = None
    _speaker: Scope
    """The step whose text is the answer under review."""

    def __init__(
        self,
        agent: "Agent",
        messages: list[Message],
        inputs: Mapping[str, Any] | None,
        *,
        tools: Sequence[Any] = (),
        output_model: type[BaseModel] | None = None,
        reviews: Sequence[Review] = (),
    ) -> None:
        self.agent, self.llm = agent, agent.model
        self.label = agent.role_for(inputs)
        self.tools = tools_by_name(tools or agent.tools)
        self.output_model, self.reviews = output_model, reviews
        self.prompt = text_of(messages[-1]["content"])
        system = prompts.system_prompt(agent, inputs, schema_of(output_model) if output_model else None)
        self.conversation = Conversation([{"role": "system", "content": system}, *messages] if system else messages)
        self._first_message = 1 if system else 0
        self.turns = 0
        if agent.verbose:
            self.verbose = True

    def enter(self) -> None:
        cast = self.cast
        names = {**cast.names, "agent_id": self.agent.id_text, "agent_role": self.label}
        self.cast = Cast(cast.crew, cast.task, self.agent, names, cast.options)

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
        while True:
            output = await self._shape(*await self._work())
            for review in self.reviews:
                if (objection := await review(self, output)) is not None:
                    self._object(objection)
                    break
            else:
                return output

    async def _work(self) -> tuple[str, StopReason]:
        """Call the model and its tools in turn until there is an answer."""
        for _ in range(self.agent.max_iter):
            reply = await self._call_model(with_tools=True)
            if not reply.tool_calls:
                return self._answer_in(reply, "answer")
            if (answer := await self._use_tools(reply.tool_calls)) is not None:
                return answer, "tool_answer"
        self.conversation.messages.append({"role": "user", "content": prompts.ANSWER_NOW})
        return self._answer_in(await self._call_model(with_tools=False), "max_iter")

    async def _use_tools(self, calls: Sequence[ToolCall]) -> str | None:
        """Run the calls of one reply at once, and return the answer if one of them gave it."""
        uses = {f"tool:{self.turns - 1}.{index}": ToolUse(call, self.tools) for index, call in enumerate(calls)}
        finished = list(zip(uses.values(), await perform_together(self, uses), strict=True))
        self.conversation.messages += [use.message(outcome) for use, outcome in finished]
        for use, outcome in finished:
            if outcome.is_answer:
                self.conversation.messages.append({"role": "assistant", "content": outcome.text})
                self._speaker = use
                if self.readers and not self.withheld and not use.replayed:
                    await use.publish("text", (outcome.text,))
                return outcome.text
        return None

    async def _call_model(self, *, with_tools: bool) -> Reply:
        if self.turns:
            await asyncio.sleep(0)  # replayed steps and function models never yield by themselves
        if self._deadline and self._deadline.expired():
            raise TimeoutError  # a tool swallowed the cancellation
        call = self._speaker = ModelCall(self.llm, self.conversation, [tool.spec for tool in self.tools.values()])
        call.iteration = self.turns
        if self.tools and not with_tools:
            call.tool_choice = "none"
        # An enforced schema stops some servers from calling tools, so the two never go together.
        if self.output_model and not (self.tools and with_tools):
            call.output = schema_of(self.output_model)
        self.turns += 1
        reply = await call.perform(self, f"llm:{call.iteration}")
        message = reply.message()
        if not with_tools:
            message.pop("tool_calls", None)  # they are not run, and a call with no result can't be sent again
        self.conversation.messages.append(message)
        return reply

    def _answer_in(self, reply: Reply, reason: StopReason) -> tuple[str, StopReason]:
        if not reply.text.strip():
            if reply.refusal:
                raise LLMRefusalError(f"{self.llm.model} gave agent {self.label!r} no answer: {reply.refusal}")
            if reply.finish_reason == "length":
                self._give_up("used up its output tokens before it wrote an answer. Raise the LLM's max_tokens.")
            if reason == "max_iter":
                self._give_up(f"had no answer after max_iter={self.agent.max_iter} tool rounds. Raise max_iter.")
        return reply.text, "length" if reply.finish_reason == "length" else reason

    def _give_up(self, why: str) -> None:
        raise NoAnswerError(f"Agent {self.label!r} {why}", messages=self.conversation.messages[self._first_message :])

    async def _shape(self, text: str, reason: StopReason) -> AgentOutput:
        """Validate the answer if a structure was asked for, and ask again a bounded number of times."""
        if self.output_model is None:
            return self._output(text, None, reason)
        retries = 0
        while True:
            try:
                parsed = parse_answer(text, self.output_model)
                return self._output(parsed.model_dump_json(by_alias=True), parsed, reason)
            except OutputValidationError as error:
                problem = f"{error}{' (the token limit cut it off)' if reason == 'length' else ''}"
            if retries == self.agent.max_output_retries:
                raise OutputValidationError(
                    f"Agent {self.label!r} gave no valid {self.output_model.__name__} in {retries + 1} tries: "
                    f"{problem}. Simplify it, or raise max_output_retries. The last answer was: {text[:300]!r}",
                    raw=text,
                )
            retries += 1
            self._object(prompts.FIX_STRUCTURE.format(problem=problem))
            text, reason = self._answer_in(
                await self._call_model(with_tools=False), "answer" if reason == "length" else reason
            )

    def _object(self, objection: str) -> None:
        if self.readers and not self.withheld and not self.replayed:
            self._speaker.withdraw()
        self.conversation.messages.append({"role": "user", "content": objection})

    def _output(self, raw: str, parsed: BaseModel | None, reason: StopReason) -> AgentOutput:
        return AgentOutput(
            raw=raw,
            pydantic=parsed,
            token_usage=total_usage(self.charges),
            run_id=self.run.run_id,
            agent_name=self.agent.name or self.label,
            agent_role=self.label,
            messages=self.conversation.messages[self._first_message :],
            stop_reason=reason,
        )

    def emit_started(self) -> None:
        self._emit(events.AgentExecutionStartedEvent, tools=list(self.tools.values()), task_prompt=self.prompt)

    def emit_completed(self, result: AgentOutput) -> None:
        self._emit(events.AgentExecutionCompletedEvent, output=result.raw)

    def emit_failed(self, error: str) -> None:
        self._emit(events.AgentExecutionErrorEvent, error=error)

    def _emit(self, cls: "type[events.BaseEvent]", **fields: Any) -> None:
        self.emit(cls, agent=self.agent, task=self.cast.task, **fields)
