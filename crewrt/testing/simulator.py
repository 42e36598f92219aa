"""`AgentSimulator`: run scenarios against an agent, once or many times."""

import re
import time
from collections.abc import Callable, Iterable
from typing import Any, Self
from uuid import uuid4

from pydantic import Field, model_validator

from crewrt.agents.agent import Agent
from crewrt.agents.fields import ModelChoice
from crewrt.agents.signatures import legal_name
from crewrt.agents.tools import is_toolset, tools_by_name
from crewrt.batch import run_batch
from crewrt.definition import Definition, did_you_mean
from crewrt.errors import BatchError, ConfigurationError
from crewrt.runtime.blocking import block_on
from crewrt.testing.results import ScenarioReport, SimulationReport, SimulationResult
from crewrt.testing.scenario import SimulationScenario, spellings
from crewrt.testing.simulation import Simulation

MOST_RUNS = 100_000
"""A report keeps the transcript of each."""


class AgentSimulator(Definition):
    """One simulator runs any number of simulations at once, each with a session of its own."""

    agent: Any
    """An agent, with its handoffs; or a crew, which gets each line as its input `message`."""
    llm: ModelChoice = None
    """Plays the persona. By default it is the agent's own model."""
    judge_llm: ModelChoice = None
    """By default it is `llm`."""
    instructions: str = ""
    """Extra instructions for the persona and the judge."""
    max_exchanges: int = Field(default=10, ge=1)
    timeout: float | None = Field(default=None, gt=0)
    """Seconds for one simulation."""
    verbose: bool = False

    def __init__(self, agent: Any = None, **settings: Any) -> None:
        super().__init__(agent=agent, **settings)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "session" not in getattr(self.agent, "accepted_options", ()):
            raise ConfigurationError("A simulation needs an agent or a crew to talk to, as in AgentSimulator(agent).")
        if self.agent.run_kind == "crew" and not self.agent.before_kickoff_callbacks:  # which may pass the line on
            crew = self.agent
            owners = filter(None, [*crew.tasks, *crew.agents, *(task.agent for task in crew.tasks), crew.manager_agent])
            if not any("{message}" in text for owner in owners for _, text in owner.templates()):
                raise ConfigurationError(
                    "The crew would never hear the user, so its checks would prove nothing. Put {message} in a task."
                )
        return self

    async def run(
        self,
        scenario: SimulationScenario,
        *,
        max_exchanges: int | None = None,
        on_message: Callable[..., Any] | None = None,
    ) -> SimulationResult:
        """`on_message` gets each `SimulationMessage` as it is said."""
        most = max_exchanges if max_exchanges is not None else scenario.max_exchanges or self.max_exchanges
        await self._check_scenario(scenario, most)
        scope = scenario.memory_scope or f"simulation-{uuid4().hex}"
        try:
            return await Simulation(self, scenario, scope, self._prefixes(), on_message).play(most)
        finally:
            if not scenario.memory_scope:
                await self.agent.reset_memories("memory", scope=scope)

    def run_sync(self, scenario: SimulationScenario, **options: Any) -> SimulationResult:
        return block_on(lambda: self.run(scenario, **options), "run")

    async def run_all(
        self,
        scenarios: Iterable[SimulationScenario],
        *,
        repeat: int = 1,
        min_pass_rate: float = 1.0,
        max_concurrency: int = 8,
    ) -> SimulationReport:
        """Run each scenario `repeat` times. It counts as passed if `min_pass_rate` of its runs did."""
        chosen, began = list(scenarios), time.monotonic()
        if not (chosen and repeat >= 1 and 0 < min_pass_rate <= 1):
            raise ConfigurationError("run_all needs a scenario, a repeat of 1 or more, and a min_pass_rate in (0, 1].")
        if len(chosen) * repeat > MOST_RUNS:
            raise ConfigurationError(
                f"{len(chosen):,} scenarios, {repeat:,} times each, are over the limit of {MOST_RUNS:,} simulations. "
                "Repeat them less often, or run them in parts."
            )
        for scenario in chosen:  # before any model is paid for
            await self._check_scenario(scenario, scenario.max_exchanges or self.max_exchanges)
        try:
            results = await run_batch(
                lambda index: self.run(chosen[index // repeat]),
                len(chosen) * repeat,
                max_concurrency=max_concurrency,
                return_exceptions=False,
            )
        except BatchError as error:
            raise error.__cause__ or error from None
        reports = [
            ScenarioReport(scenario, results[index * repeat : (index + 1) * repeat], min_pass_rate)
            for index, scenario in enumerate(chosen)
        ]
        return SimulationReport(reports, time.monotonic() - began)

    async def _check_scenario(self, scenario: SimulationScenario, most: int) -> None:
        if most <= len(scenario.follow_ups):
            raise ConfigurationError(
                f"Scenario {scenario.title!r} needs {len(scenario.follow_ups) + 1} exchanges. Raise max_exchanges."
            )
        if not scenario.tools_not_called:
            return
        known, prefixes = await self._tool_names(), self._prefixes()
        unprefixed = {name.removeprefix(f"{legal_name(prefix)}_") for name in known for prefix in prefixes}
        for name in scenario.tools_not_called:
            if not spellings(name, prefixes) & known and (hint := _slip_in(name, known | unprefixed)):
                raise ConfigurationError(f"Scenario {scenario.title!r}: the agent has no tool {name!r}.{hint}")

    def _agents(self) -> list[Agent]:
        return [each for each in (self.agent, *self.agent._members()) if isinstance(each, Agent)]

    def _tools(self) -> list[Any]:
        agents, tasks = self._agents(), getattr(self.agent, "tasks", ())
        holders = [*agents, *tasks, *(state for agent in agents for state in agent.states)]
        return [tool for holder in holders for tool in (*holder.tools, *getattr(holder, "mcps", ()))]

    def _prefixes(self) -> list[str]:
        return [each.prefix for each in filter(is_toolset, self._tools()) if getattr(each, "prefix", "")]

    async def _tool_names(self) -> set[str]:
        tools = self._tools()
        for toolset in filter(is_toolset, tools[:]):
            tools += await toolset.get_tools()
        return {name for tool in tools for name in tools_by_name([tool])}


def _slip_in(name: str, known: set[str]) -> str:
    """How to mend an unknown name that seems meant for known tools. As it is, its check would always pass."""
    words = [legal_name(word) for word in re.findall(r"[\w-]+", name)]
    holds_one = len(words) > 1 and any(f"_{tool}_" in f"_{'_'.join(words)}_" for tool in known)
    if holds_one or re.search(r"[,;\n]", name):
        return " Give each name as an item of its own, as in [refund, cancel_order]."
    return did_you_mean(legal_name(name), known)
