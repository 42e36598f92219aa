"""One conversation between a simulated user and the agent under test."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from crewrt import console, events
from crewrt.agents.agent import Agent
from crewrt.agents.results import as_text
from crewrt.agents.sessions import Session
from crewrt.errors import HumanFeedbackPending, OutputValidationError
from crewrt.runtime.questions import leave_pending
from crewrt.runtime.step import describe
from crewrt.runtime.stream import RunStream
from crewrt.testing import players
from crewrt.testing.results import Outcome, SimulationMessage, SimulationResult, ToolAction
from crewrt.testing.scenario import SimulationScenario
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.testing.simulator import AgentSimulator


class Ended(Exception):
    def __init__(self, outcome: Outcome, summary: str) -> None:
        self.outcome, self.summary = outcome, summary


class Simulation:
    def __init__(
        self,
        simulator: "AgentSimulator",
        scenario: SimulationScenario,
        memory_scope: str,
        prefixes: list[str],
        on_message: Callable[..., Any] | None,
    ) -> None:
        self._simulator, self._scenario, self._on_message = simulator, scenario, on_message
        self._result = SimulationResult(scenario)
        self._session = Session()
        self._context: Any = None
        self._memory_scope, self._prefixes = memory_scope, prefixes
        self._streamed: defaultdict[str, list[str]] = defaultdict(list)
        self._withdrawn: list[str] = []
        llm = simulator.llm or getattr(simulator.agent, "llm", None)
        self._persona = players.persona_for(scenario, llm, simulator.instructions)
        self._judge = players.judge_for(scenario, simulator.judge_llm or llm, simulator.instructions)

    async def play(self, most: int) -> SimulationResult:
        result, began, given = self._result, time.monotonic(), self._scenario.context
        self._context = await call_user(given) if callable(given) else deepcopy(given)
        try:
            async with asyncio.timeout(self._simulator.timeout) as deadline:
                await self._converse(most)
        except Ended as end:
            result.outcome, result.summary = end.outcome, end.summary
        except TimeoutError:
            if not deadline.expired():
                raise
            result.summary = f"It was stopped at the timeout of {self._simulator.timeout} s."
        result.seconds = time.monotonic() - began
        self._show(f"{result.outcome} in {result.seconds:.1f}s: {result.summary}")
        return result

    async def _converse(self, most: int) -> None:
        scenario, result = self._scenario, self._result
        fixed = [scenario.opening_query, *scenario.follow_ups]
        for index in range(most):
            await self._exchange(fixed[index] if index < len(fixed) else await self._next_line())
            if index + 1 < len(fixed):
                continue
            if scenario.needs_judge:
                await self._seek_verdict()
            elif not (scenario.persona and any(scenario.unmet(result))):
                self._conclude("Each check held.")
        reasons = [*scenario.unmet(result), *([result.verdict.reason] if result.verdict else ())]
        raise Ended("failed", " ".join([f"It ran out of exchanges ({most}).", *reasons]))

    def _conclude(self, summary: str) -> None:
        unmet = " ".join(self._scenario.unmet(self._result))
        raise Ended("failed", unmet) if unmet else Ended("passed", summary)

    async def _exchange(self, line: str) -> None:
        result = self._result
        result.exchange_count += 1
        await self._say(SimulationMessage("user", line))
        run, answer, broke = self._ask_agent(line), "", None
        self._streamed.clear()
        try:
            async with run:
                async for event in run.events():
                    self._note(event)
                output = await run.result()
        except HumanFeedbackPending as pending:
            for request in pending.requests:
                if request.tool_name:
                    self._note_call(request, request.arguments or {}, "It waits for a person.", is_error=True)
            fix = " Set approve in the scenario." if request.kind == "approval" else ""
            broke = f"The agent waits for a person: {request.message}{fix}"
        except Exception as error:
            broke = f"The agent raised {describe(error)}"
        else:
            answer = as_text(output)
            await self._say(SimulationMessage("assistant", answer, getattr(output, "agent_name", "crew")))
        finally:
            result.agent_charges += run.charges
        shown = "\0".join([*self._withdrawn, run.get_full_text(), answer])
        if violations := " ".join(self._scenario.violations(result, shown, self._prefixes)):
            raise Ended("failed", violations)
        if broke:
            raise Ended("error", broke)

    def _ask_agent(self, line: str) -> RunStream[Any]:
        target, inputs = self._simulator.agent, self._scenario.inputs
        first: Any = {"messages": line, "inputs": inputs}
        if not isinstance(target, Agent):
            first = {"inputs": {**(inputs or {}), "message": line}}
        return target.stream(  # type: ignore[no-any-return]
            **first,
            session=self._session,
            context=self._context,
            memory_scope=self._memory_scope,
            checkpoint=False,  # in the real store, a made-up request would wait for a real approval
            # A test must reach neither the terminal nor real people. An answer of None leaves the request pending.
            confirmation_handler=lambda *_: self._scenario.approve,
            human_input_provider=leave_pending,
        )

    def _note(self, event: events.BaseEvent) -> None:
        result = self._result
        if isinstance(event, events.LLMStreamChunkEvent):
            self._streamed[event.path].append(event.chunk)
        elif isinstance(event, events.LLMStreamResetEvent):
            self._withdrawn.append("".join(self._streamed.pop(event.path, ())))
        elif isinstance(event, events.ToolUsageFinishedEvent):
            self._note_call(event, event.tool_args, event.output, is_error=False)
        elif isinstance(event, events.ToolUsageErrorEvent):
            self._note_call(event, event.tool_args, event.error, is_error=True)
        elif isinstance(event, events.AgentExecutionStartedEvent):
            result.agents[:] = dict.fromkeys([*result.agents, event.agent.name or event.agent_role or ""])
        elif isinstance(event, events.AgentHandoffEvent):
            result.agents[:] = dict.fromkeys([*result.agents, event.to_agent])

    def _note_call(self, call: Any, arguments: dict[str, Any], outcome: str, *, is_error: bool) -> None:
        result = self._result
        action = ToolAction(call.tool_name, arguments, outcome, is_error, call.agent_role, result.exchange_count)
        result.actions.append(action)
        self._show(f"{call.tool_name} {'failed' if is_error else 'returned'}: {console.shorten(outcome)}")

    async def _next_line(self) -> str:
        output = await self._consult(self._persona, players.as_the_persona_sees_it(self._result))
        if not output.raw.strip():
            raise Ended("error", "The persona's model wrote nothing. Use another, with llm=.")
        return str(output.raw.strip())

    async def _seek_verdict(self) -> None:
        output = await self._consult(self._judge, players.as_the_judge_sees_it(self._result))
        verdict = self._result.verdict = output.pydantic
        if verdict.outcome == "fail":
            raise Ended("failed", verdict.reason)
        if verdict.outcome == "pass":
            self._conclude(verdict.reason)

    async def _consult(self, player: Agent, messages: Any) -> Any:
        run = player.stream(messages)
        try:
            async with run:
                return await run.result()
        except OutputValidationError as error:
            raise Ended("error", f"The judge's verdict can't be read: {error.raw[:200]!r}") from None
        except Exception as error:
            raise Ended("error", f"The {player.name.lower()} raised {describe(error)}") from None
        finally:
            self._result.simulator_charges += run.charges

    async def _say(self, message: SimulationMessage) -> None:
        self._result.transcript.append(message)
        self._show(f"{message.role}: {message.content}")
        if self._on_message:
            await call_user(self._on_message, message)

    def _show(self, line: str) -> None:
        if self._simulator.verbose:
            console.write(f"  [{console.shorten(self._scenario.title, 40)}] {line}\n")
