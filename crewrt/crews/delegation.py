"""The two tools with which an agent hands work to a coworker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from crewrt.agents import prompts
from crewrt.agents.agent import Agent
from crewrt.agents.brief import Brief
from crewrt.agents.handoffs import find_name
from crewrt.agents.loop import AgentRun
from crewrt.agents.results import as_text
from crewrt.agents.tools import BaseTool
from crewrt.errors import ConfigurationError, GuardrailError, LLMError
from crewrt.llm.messages import Schema
from crewrt.runtime.scope import active_scope

_PURPOSES = {
    "delegate_work_to_coworker": ("task", "Hand a task to one of these coworkers: {names}."),
    "ask_question_to_coworker": ("question", "Ask a question of one of these coworkers: {names}."),
}
_KNOWS_NOTHING = " They know nothing of your work, so put all that they need in `context`."


@dataclass(frozen=True, slots=True)
class Team:
    agents: Sequence[Agent]
    inputs: Mapping[str, Any] | None
    levels_left: int
    task_tools: Sequence[Any] = ()

    def tools_for(self, coworkers: Sequence[Agent]) -> list[BaseTool]:
        if not coworkers or self.levels_left < 1:
            return []
        roles: dict[str, Agent] = {}
        for agent in dict.fromkeys(coworkers):
            role = agent.role_for(self.inputs)
            names = (role, f"{role} ({agent.name or len(roles) + 1})", f"{role} ({len(roles) + 1})")
            roles[next(name for name in names if name not in roles)] = agent
        return [CoworkerTool(name=name, team=self, coworkers=roles) for name in _PURPOSES]

    def around(self, agent: Agent) -> list[BaseTool]:
        """The agent's tools for reaching the rest, if it may delegate."""
        return self.tools_for([other for other in self.agents if other is not agent]) if agent.allow_delegation else []


class CoworkerTool(BaseTool):
    # The manager can mend none of these, and a run that fails can be resumed where the coworker stopped.
    fatal_errors: ClassVar[tuple[type[Exception], ...]] = (LLMError, ConfigurationError, GuardrailError)
    delegates: ClassVar[bool] = True

    idempotent: bool = True  # each call of the coworker's is a step of its own
    cache: Any = False
    team: Any
    coworkers: dict[str, Any]

    @cached_property
    def spec(self) -> Schema:
        request, purpose = _PURPOSES[self.name]
        coworker = {"type": "string", "enum": list(self.coworkers)}
        properties = {request: {"type": "string"}, "context": {"type": "string"}, "coworker": coworker}
        description = purpose.format(names=", ".join(self.coworkers)) + _KNOWS_NOTHING
        return Schema(self.name, description, {"type": "object", "properties": properties, "required": [*properties]})

    def validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        request = _PURPOSES[self.name][0]
        role = find_name(arguments.get("coworker"), self.coworkers)
        if role is None or not arguments.get(request):
            names = ", ".join(map(repr, self.coworkers))
            raise ValueError(f"Give `{request}` and `context` as text, and as `coworker` one of: {names}")
        return {"request": as_text(arguments[request]), "context": as_text(arguments.get("context")), "role": role}

    async def _run(self, request: str, context: str, role: str) -> str:
        call = active_scope.get()
        assert call is not None
        delegator = call.parent
        assert isinstance(delegator, AgentRun)
        coworker, team = self.coworkers[role], replace(self.team, levels_left=self.team.levels_left - 1)
        brief = Brief(
            [{"role": "user", "content": prompts.delegated_prompt(request, context)}],
            team.inputs,
            tools=team.task_tools,
            extra_tools=team.around(coworker),
            read_files=delegator.files,
            max_rounds=max(delegator.rounds_left, 1),
            query=f"{request}\n{context}".strip(),
        )
        return (await AgentRun(coworker, brief).perform(call, "agent")).raw
