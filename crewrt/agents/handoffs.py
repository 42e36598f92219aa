"""Who is speaking, with which model and in which state: transfers, escalation and state machines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt.errors import ConfigurationError, ResumeMismatchError

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent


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

    @property
    def targets(self) -> Sequence[str]:
        """A last state that collects data moves to itself with that."""
        return self.transitions or ([self.name] if self.collects else [])


def check_steering(states: Sequence[Any], escalations: Sequence[Any]) -> None:
    if not (all(isinstance(each, State) for each in states) and all(isinstance(e, Escalation) for e in escalations)):
        raise ConfigurationError("states takes a list of State objects, and escalation an Escalation or a list.")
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
            if state.targets:
                notes.append("When the work of this state is done, call `move_to_state`.")
            if self.collected:
                notes.append(f"Collected so far: {self.collected}")
        return list(filter(None, notes))

    def refusal(self, effects: Mapping[str, Any], has_moved: bool) -> str | None:
        """Why a move that a tool reported is not made."""
        if has_moved:
            return "An earlier call in the same reply has moved the conversation already, so this move was not made."
        if "agent" in effects and len(self.trail) >= self.entry.max_handoffs:
            return f"No transfer was made, as the limit of {self.entry.max_handoffs} is reached. Answer by yourself."
        return None

    def apply(self, effects: Mapping[str, Any]) -> None:
        if "state" in effects:
            self.collected |= effects["data"] | self._named_by_state(effects["data"])
            self.states[self.agent.run_name] = effects["state"]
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

    def _named_by_state(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """The values that another state would replace, such as a billing address's street."""
        own = self.state
        others = [state.collects for agent in self._team for state in agent.states if state is not own]
        shared = {name for model in others if model for name in model.model_fields}
        return {f"{own.name}.{name}": value for name, value in data.items() if own and name in shared}

    def targets(self) -> "dict[str, Agent]":
        """Those to whom the speaker may transfer, by name."""
        agent = self.agent
        above = [each for each in self._team if agent in (*each.sub_agents, *each.known_agents)]
        reachable = [*agent.sub_agents, *(above if agent.allow_transfer_back else ())]
        return {each.name or each.role_for(self.inputs): each for each in reachable if each is not agent}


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
