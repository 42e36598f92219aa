"""Who is speaking, with which model and in which state: transfers, escalation and state machines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from crewrt.agents.tools import BaseTool, StructuredTool
from crewrt.definition import list_problems
from crewrt.errors import ConfigurationError, ResumeMismatchError
from crewrt.llm.schemas import schema_of
from crewrt.runtime.answers import Result

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent

_CONFIDENCE = {"type": "number", "description": "How sure you are, from 0 to 1."}


@dataclass(frozen=True, kw_only=True)
class Escalation:
    """When the agent reports a confidence below `threshold`, the turn goes on with this model or these instructions."""

    llm: Any = None
    instructions: str = ""
    threshold: float = 0.7

    def __post_init__(self) -> None:
        if (self.llm is None and not self.instructions) or not 0 < self.threshold <= 1:
            raise ConfigurationError("An Escalation needs an llm or instructions, and a threshold from 0 to 1.")


@dataclass(frozen=True)
class State:
    """One state of a conversation. The model can leave it only for one of `transitions`, with valid `collects` data."""

    name: str
    instructions: str = ""
    _: KW_ONLY
    transitions: Sequence[str] = ()
    collects: type[BaseModel] | None = None
    tools: Sequence[Any] = ()
    """Offered only in this state."""


def check_states(states: Sequence[State]) -> None:
    names = [state.name for state in states]
    if len(set(names)) < len(names):
        raise ConfigurationError(f"Two states share a name: {names}. Rename one.")
    for state in states:
        if unknown := [name for name in state.transitions if name not in names]:
            raise ConfigurationError(f"The state {state.name!r} leads to {unknown}, but the states are {names}.")


@dataclass
class Stage:
    """The changing part of one run's conversation. The tools only report moves; `apply` makes them, also on replay."""

    entry: "Agent"
    inputs: Mapping[str, Any] | None
    agent: "Agent" = field(init=False)
    level: int = 0
    """How many escalations have happened."""
    states: dict[str, str] = field(default_factory=dict)
    """The state of each agent that has left its first."""
    collected: dict[str, Any] = field(default_factory=dict)
    trail: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.agent = self.entry
        self._team = team_of(self.entry)

    @property
    def state(self) -> State | None:
        states: list[State] = self.agent.states
        name = self.states.get(self.agent.run_name)
        return next((state for state in states if state.name == name), states[0]) if states else None

    @property
    def escalations(self) -> Sequence[Escalation]:
        return self.agent.escalation[: self.level]

    def find(self, agent: "Agent | str") -> "Agent | None":
        if not isinstance(agent, str):
            return agent
        return next((each for each in self._team if plain_name(each.run_name) == plain_name(agent)), None)

    def instructions(self) -> list[str]:
        notes = [escalation.instructions for escalation in self.escalations]
        if self.level < len(self.agent.escalation):
            notes.append("Before you answer, call `think` with your reasoning and your honest confidence.")
        if state := self.state:
            notes.append(f"The conversation is in the state {state.name!r}. {state.instructions}".strip())
            if state.transitions:
                notes.append("When the work of this state is done, call `move_to_state`.")
            if self.collected:
                notes.append(f"Collected so far: {self.collected}")
        return list(filter(None, notes))

    def tools(self) -> list[Any]:
        tools: list[Any] = []
        if targets := self._targets():
            tools.append(self._transfer_tool(targets))
        if self.level < len(self.agent.escalation):
            tools.append(_think_tool(self.agent.escalation[self.level].threshold))
        if state := self.state:
            tools += [*state.tools, *([_move_tool(state)] if state.transitions else ())]
        return tools

    def refusal(self, effects: Mapping[str, Any], has_moved: bool) -> str | None:
        """Why a move that a tool reported is not made."""
        if has_moved:
            return "An earlier call in the same reply has moved the conversation already, so this move was not made."
        if "agent" in effects and len(self.trail) >= self.entry.max_handoffs:
            return f"No transfer was made, as the limit of {self.entry.max_handoffs} is reached. Answer by yourself."
        return None

    def apply(self, effects: Mapping[str, Any]) -> None:
        if "state" in effects:
            self.states[self.agent.run_name] = effects["state"]
            self.collected |= effects["data"]
        if "escalate" in effects:
            self.level += 1
        if "agent" in effects:
            if (target := self.find(effects["agent"])) is None:
                raise ResumeMismatchError(
                    f"A tool transferred to {effects['agent']!r}, which {self.entry.run_name!r} can't find by name. "
                    "Add that agent to its sub_agents or known_agents."
                )
            self.trail.append({"from": self.agent.run_name, "to": target.run_name, "reason": effects.get("reason", "")})
            self.agent, self.level = target, 0
            self._team = list(dict.fromkeys([*self._team, *team_of(target)]))

    def _targets(self) -> "dict[str, Agent]":
        agent = self.agent
        above = [each for each in self._team if agent in (*each.sub_agents, *each.known_agents)]
        reachable = [*agent.sub_agents, *(above if agent.allow_transfer_back else ())]
        return {
            each.role_for(self.inputs) if not each.name else each.name: each for each in reachable if each is not agent
        }

    def _transfer_tool(self, targets: "dict[str, Agent]") -> BaseTool:
        threshold = self.agent.transfer_threshold

        async def transfer(agent_name: str, reason: str = "", confidence: float = 1) -> Result:
            if (name := find_name(agent_name, targets)) is None:
                raise LookupError(f"There is no agent {agent_name!r}. The agents are: {', '.join(targets)}.")
            if threshold is not None and not threshold <= confidence <= 1:
                raise ValueError(
                    f"A transfer needs a confidence from {threshold} to 1. Answer, or ask for more detail."
                )
            return Move(f"Transferred to {name}.", targets[name], effects={"reason": reason})

        choices = "".join(
            f"\n- {name}: {agent.description or agent.goal}".removesuffix(": ") for name, agent in targets.items()
        )
        properties: dict[str, Any] = {
            "agent_name": {"type": "string", "enum": list(targets)},
            "reason": {"type": "string"},
        }
        required = ["agent_name"]
        if threshold is not None:
            properties["confidence"] = _CONFIDENCE
            required.append("confidence")
        description = f"Hand the conversation to the agent that suits it better:{choices}"
        return _Steering.of("transfer_to_agent", description, transfer, properties, required)


@dataclass(frozen=True, slots=True)
class Move(Result):
    effects: Mapping[str, Any] = field(default_factory=dict)


class _Steering(StructuredTool):
    """Its function checks the values itself, so that it can forgive a spelling and say what is allowed."""

    @classmethod
    def of(
        cls, name: str, text: str, func: Any, properties: dict[str, Any], required: list[str], **more: Any
    ) -> BaseTool:
        schema = {"type": "object", "properties": properties, "required": required, **more}
        return cls(name=name, description=text, func=func, args_schema=schema, idempotent=True, cache=False)

    def validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        schema = self.spec.parameters
        given = {name: arguments[name] for name in schema["properties"] if arguments.get(name) is not None}
        if missing := [name for name in schema["required"] if name not in given]:
            raise ValueError(f"Give {' and '.join(missing)}")
        return {name: float(str(value)) if name == "confidence" else value for name, value in given.items()}


def _think_tool(threshold: float) -> BaseTool:
    async def think(confidence: float, thought: str = "") -> Result:
        if not 0 <= confidence <= 1:
            raise ValueError("The confidence must be from 0 to 1.")
        return Result("Noted.") if confidence >= threshold else Move("Noted. Think again.", effects={"escalate": True})

    properties = {"thought": {"type": "string"}, "confidence": _CONFIDENCE}
    return _Steering.of(
        "think", "Think the request through, and say how sure you are.", think, properties, ["confidence"]
    )


def _move_tool(current: State) -> BaseTool:
    async def move(state: str, data: Any = None) -> Result:
        if (name := find_name(state, current.transitions)) is None:
            raise LookupError(f"From {current.name!r} the conversation can move only to {list(current.transitions)}.")
        try:
            values = current.collects.model_validate(data or {}).model_dump(mode="json") if current.collects else {}
        except ValidationError as error:
            raise ValueError(f"The data is not valid ({list_problems(error)}). Ask the user for it.") from None
        return Move(f"The state is now {name}.", effects={"state": name, "data": values})

    properties: dict[str, Any] = {"state": {"type": "string", "enum": list(current.transitions)}}
    shared = {}
    if current.collects:
        properties["data"] = dict(schema_of(current.collects).parameters)
        shared = {"$defs": properties["data"].pop("$defs")} if "$defs" in properties["data"] else {}
    text = "Move the conversation to its next state."
    return _Steering.of("move_to_state", text, move, properties, list(properties), **shared)


def team_of(entry: "Agent") -> "list[Agent]":
    """All that can be reached from it, whose names must differ since runs and sessions record them."""
    team, names = [entry], {plain_name(entry.run_name): entry}
    for agent in team:
        for other in (*agent.sub_agents, *agent.known_agents):
            if other not in team:
                if names.setdefault(plain_name(other.run_name), other) is not other:
                    raise ConfigurationError(f"Two agents that can be transferred to are named {other.run_name!r}.")
                team.append(other)
    return team


def find_name(given: Any, names: Iterable[str]) -> str | None:
    """Ignores case, quotes and surplus white space."""
    if not isinstance(given, str):
        return None
    names = list(names)
    return given if given in names else next((name for name in names if plain_name(name) == plain_name(given)), None)


def plain_name(name: str) -> str:
    return " ".join(name.replace('"', "").split()).strip("'[]").casefold()


async def _think(thought: str) -> str:
    """Think before you act. It changes nothing, and the user does not see it."""
    return "Noted."


think = StructuredTool.from_function(_think, name="think", idempotent=True)
