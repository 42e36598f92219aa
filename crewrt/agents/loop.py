"""The one agent loop. It serves plain, streamed and resumed runs, alone, for a task or for a coworker."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.agents import equipment, prompts
from crewrt.agents.answering import answer_in, give_up, output_of, shaped
from crewrt.agents.brief import Brief, Review, as_sent, for_new_speaker, request, system_prompt
from crewrt.agents.dispatch import ToolUse
from crewrt.agents.output import AgentOutput, AgentStep, StopReason, ToolResult
from crewrt.agents.tools import BaseTool
from crewrt.errors import ExecutionTimeoutError
from crewrt.llm.call import CallPolicy, ModelCall
from crewrt.llm.messages import Conversation, Message, Reply, ToolCall, text_of
from crewrt.llm.model import LLM
from crewrt.llm.schemas import schema_of
from crewrt.runtime.parallel import perform_together
from crewrt.runtime.recorded import distinct, recorded
from crewrt.runtime.scope import Cast, Scope
from crewrt.runtime.step import Step
from crewrt.threads import call_user
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent
    from crewrt.agents.handoffs import Stage
    from crewrt.agents.retrieval import Retrieval
    from crewrt.agents.stints import Stint


class AgentRun(Step[AgentOutput]):
    kind = "agent"
    completed_type = "agent_execution_completed"

    conversation: Conversation
    history: list[Message]
    """The conversation without the speaker's system prompt."""
    llm: LLM
    tools: dict[str, BaseTool]
    stage: "Stage | None" = None
    """Made only when the speaker, the model or the state can change."""
    stint: "Stint | None" = None
    """While another than the first agent speaks."""
    retrieval: "Retrieval | None" = None
    """Made only when there is memory or knowledge."""
    files: Mapping[str, Any] = {}
    opening: list[Message]
    """The system message, if there is one."""
    turns = 0
    rounds_left = 0
    file_reader: BaseTool | None = None
    calls_before = 0
    """How many tool calls had been made when the speaker took over."""
    _follow_ups = 0
    """The user messages that have been added since the request."""
    _holds_text = _holds_loop = False
    unrun_calls: Sequence[ToolCall] = ()
    _deadlines: Sequence[asyncio.Timeout] = ()
    _speaker: Scope
    """The step whose text is the answer under review."""

    def __init__(self, agent: "Agent", brief: Brief) -> None:
        self.agent = self.entry = agent
        self.brief = brief
        self.label = agent.role_for(brief.inputs)
        self.prompt = text_of(brief.messages[-1]["content"])
        self.tool_results: list[ToolResult] = []

    def enter(self) -> None:
        self.verbose, self.budget = self.agent.verbose, self.agent.budget
        self._take_floor(self.agent)

    def _take_floor(self, agent: "Agent") -> None:
        cast, self.agent = self.cast, agent
        self.role = self.label if agent is self.entry else agent.role_for(self.brief.inputs)
        self.cast = Cast(
            cast.crew, cast.task, agent, {**cast.names, **agent.event_names, "agent_role": self.role}, cast.options
        )
        if self._holds_text or not (self.withheld or self.shows_drafts()):
            is_guarded = agent.guardrail_chain or self.entry.guardrail_chain or self.brief.guardrails
            self.withheld = self._holds_text = bool(is_guarded)

    def execute(self) -> Coroutine[Any, Any, AgentOutput]:
        work = self._take_turn if "session" in self.brief.options else self._work_until_accepted
        limit = self.entry.max_execution_time
        return work() if limit is None else self._before(self.run.loop.time() + limit, self.entry, work)

    async def _before[T](self, deadline: float, whose: "Agent", work: Callable[[], Awaitable[T]]) -> T:
        self._deadlines = [*self._deadlines, timeout := asyncio.timeout_at(deadline)]
        try:
            async with timeout:
                return await work()
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._deadlines = self._deadlines[:-1]
        raise ExecutionTimeoutError(
            f"Agent {whose.role_for(self.brief.inputs)!r} was stopped at its max_execution_time of "
            f"{whose.max_execution_time} s. Raise it, or split the work."
        )

    async def _take_turn(self) -> AgentOutput:
        from crewrt.agents.turns import agent_turn

        return await agent_turn(self, self._work_until_accepted)

    async def _work_until_accepted(self) -> AgentOutput:
        agent = self.agent
        if self.stage is None and (agent.sub_agents or agent.states or agent.escalation):
            self.open_stage()
        system = await self._equip()
        self.history, self._briefed = [*await request(self, system)], [self.agent]
        self._converse(system)
        guardrails: dict[Agent, Review | None] = {}
        while True:
            text, reason = await self._work()
            if reason == "tool_calls":
                return output_of(self, text, None, reason)
            output = await self._in_stint(partial(shaped, self, text, reason))
            checks = guardrails[self.agent] = guardrails.get(self.agent) or self._guardrails()
            for review in [checks, *self.brief.reviews] if checks else self.brief.reviews:
                if (objection := await review(self, output)) is not None:
                    self.send_back(objection)
                    break
            else:
                if self.retrieval:
                    await self.retrieval.keep(output.raw)
                if self._step_callbacks():
                    await self._report("final", AgentStep("final", output.raw, self.role))
                if checks or self._step_callbacks():  # they may have called models too
                    output.token_usage, output.charges = total_usage(self.charges), self.charges
                del self._speaker  # with no cycle left, a run is freed at once and costs the collector nothing
                return output

    async def _work(self) -> tuple[str, StopReason]:
        """Call the model and its tools in turn until there is an answer."""
        options, most = self.brief.options, self.entry.max_iter
        self.rounds_left = (
            options["max_turns"] - self.turns - 1
            if "max_turns" in options
            else min(most, self.brief.max_rounds or most)
        )
        if self.stint:
            self.stint.first_turn = self.turns
        while True:
            stint = self.stint
            has_rounds = self.rounds_left > 0 and not (stint and self.turns - stint.first_turn >= stint.rounds)
            if ending := await self._in_stint(self._round if has_rounds else self._demand_answer):
                return ending

    def _in_stint[T](self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        stint = self.stint
        return self._before(stint.deadline, stint.agent, work) if stint and stint.deadline else work()

    async def _round(self) -> tuple[str, StopReason] | None:
        self.rounds_left -= 1
        chooser = self.tools and (self.agent.tool_model or getattr(self.cast.crew, "tool_model", None))
        reply = await self.call_model(with_tools=True, chooser=chooser or None)
        if not reply.tool_calls:
            return answer_in(self, await self.call_model(with_tools=False) if chooser else reply, "answer")
        if self.brief.options.get("execute_tools") is False:
            self.unrun_calls = reply.tool_calls
            return reply.text, "tool_calls"
        answer = await self._use_tools(reply.tool_calls)
        return None if answer is None else (answer, "tool_answer")

    async def _demand_answer(self) -> tuple[str, StopReason] | None:
        if self.history[-1]["role"] == "tool":
            self._follow_up(prompts.ANSWER_NOW)
        return answer_in(self, await self.call_model(with_tools=False), "max_iter")

    def open_stage(self) -> "Stage":
        from crewrt.agents.handoffs import Stage

        self.stage = self.stage or Stage(self.entry, self.brief.inputs)
        return self.stage

    async def _equip(self) -> str:
        """Take up the speaker's model and tools, and return its system prompt."""
        stage = self.stage
        if stage and stage.agent is not self.agent:
            from crewrt.agents.stints import next_stint

            self._take_floor(stage.agent)
            self.stint = next_stint(self)
        if stage and self.brief.options and "response_format" not in self.brief.options:
            self.brief.output_model = self.agent.response_format or self.entry.response_format
        self.llm = equipment.model_of(self)
        self.policy = CallPolicy(self.agent.retry_limit(self.llm), self.agent.respect_context_window)
        self.tools = await equipment.tools_of(self)
        return await system_prompt(self)

    async def _follow_stage(self, *, is_answered: bool) -> None:
        speaker = self.agent
        system = await self._equip()
        if self.agent is not speaker:
            self.calls_before = len(self.tool_results)
        if self.agent not in self._briefed and not is_answered:
            self._briefed.append(self.agent)
            notes = await for_new_speaker(self, system)
            self.history += notes
            self._follow_ups += len(notes)
        self._converse(system)

    def _converse(self, system: str) -> None:
        """Put the history under this system prompt."""
        self.opening = [{"role": "system", "content": system}] if system and self.agent.use_system_prompt else []
        self.conversation = Conversation(as_sent(self, system))

    def _say(self, message: Message) -> None:
        self.history.append(message)
        self.conversation.messages.append(message)

    def _follow_up(self, text: str) -> None:
        self._follow_ups += 1
        self._say({"role": "user", "content": text})

    async def call_model(self, *, with_tools: bool, chooser: LLM | None = None) -> Reply:
        """A `chooser` only picks tools: its words are neither streamed nor taken as the answer."""
        if self._holds_loop:
            await asyncio.sleep(0)  # replayed steps and function models never yield by themselves
        if self._deadlines and any(each.expired() for each in self._deadlines):
            raise TimeoutError  # a tool swallowed the cancellation
        if self.turns >= self.brief.options.get("max_turns", self.turns + 1):
            give_up(self, f"had no accepted answer after max_turns={self.turns}. Raise it.")
        specs = [tool.spec for tool in self.tools.values()]
        call = self._speaker = ModelCall(chooser or self.llm, self.conversation, specs, self.policy)
        call.iteration, call.aside, call.follow_ups = self.turns, chooser is not None, self._follow_ups
        if self.tools:
            call.tool_choice = equipment.tool_choice(self) if with_tools else "none"
            call.parallel_tool_calls = equipment.parallel_calls(self)
        # An enforced schema stops some servers from calling tools, so the two never go together.
        if self.brief.output_model and not (self.tools and with_tools):
            call.output = schema_of(self.brief.output_model)
        self.turns += 1
        reply = await call.perform(self, f"llm:{call.iteration}")
        message, self._holds_loop = reply.message(), not call.has_waited
        if not with_tools:
            message.pop("tool_calls", None)  # they are not run, and a call with no result can't be sent again
        if reply.tool_calls or not chooser:
            self._say(message)
        return reply

    async def _use_tools(self, calls: Sequence[ToolCall]) -> str | None:
        """Run the calls of one reply, and return the answer if one of them gave it."""
        uses = {f"tool:{self.turns - 1}.{index}": ToolUse(call, self.tools) for index, call in enumerate(calls)}
        if equipment.parallel_calls(self) is False:
            outcomes = [await use.perform(self, key) for key, use in uses.items()]
        else:
            outcomes = await perform_together(self, uses)
        steered = any(outcome.effects for outcome in outcomes)
        if steered:
            from crewrt.agents.steering import steer

            outcomes = steer(self, list(uses.values()), outcomes)
        answer = None
        for (key, use), outcome in zip(uses.items(), outcomes, strict=True):
            self._say(use.message(outcome))
            self.tool_results.append(ToolResult(use.label, use.call.arguments, outcome.text, outcome.is_error))
            if use.charges:  # the rounds of coworkers count too
                self.rounds_left -= use.shared_rounds()
            if self._step_callbacks():
                await self._report(key[5:], AgentStep("tool", outcome.text, self.role, use.label, use.call.arguments))
            if outcome.is_answer and answer is None:
                answer, self._speaker = outcome.text, use
        if steered:
            await self._follow_stage(is_answered=answer is not None)
        if answer is not None:
            self._say({"role": "assistant", "content": answer})
            if self.readers and not self.withheld and not getattr(self._speaker, "replayed", False):
                await self._speaker.publish("text", (answer,))
        return answer

    def _guardrails(self) -> Review | None:
        """Those of the agent that was kicked off hold for whoever answers in its place."""
        speakers = () if self.agent is self.entry else self.agent.guardrail_chain
        if not (chain := [*speakers, *self.entry.guardrail_chain, *self.brief.guardrails]):
            return None
        from crewrt.agents.guardrails import Guardrails

        return Guardrails(chain, self.brief.view or AgentOutput.model_copy)

    async def release(self, answer: str, *, changed: bool) -> None:
        """Stream an answer that has passed the guardrails."""
        if self.readers and (self._holds_text or (changed and not self.withheld)):
            if not self._holds_text:
                self._speaker.withdraw()
            self._speaker.withheld = False
            await self._speaker.publish("text", (answer,))

    def send_back(self, objection: str) -> None:
        if self.readers and not self._speaker.withheld and not self.replayed:
            self._speaker.withdraw()
        self._follow_up(objection)

    def _step_callbacks(self) -> list[Any]:
        own, crews = self.agent.step_callback, getattr(self.cast.crew, "step_callback", None)
        return distinct([own, crews]) if own or crews else []

    async def _report(self, key: str, step: AgentStep) -> None:
        for index, callback in enumerate(self._step_callbacks()):

            async def call(callback: Any = callback) -> None:
                await call_user(callback, step)

            await recorded(self, f"step_callback:{key}.{index}", call, step.output)

    def keeps_output(self) -> bool:
        return self.parent is not None and not self.parent.withheld

    def emit_started(self) -> None:
        self._emit("Started", tools=list(self.brief.tools or self.agent.tools), task_prompt=self.prompt)

    def emit_completed(self, result: AgentOutput) -> None:
        self._emit("Completed", output=result.raw)

    def emit_failed(self, error: str) -> None:
        self._emit("Error", error=error)

    def _emit(self, phase: str, **fields: Any) -> None:
        self.emit(
            getattr(events, f"{self.agent.event_prefix}{phase}Event"), agent=self.agent, task=self.cast.task, **fields
        )
