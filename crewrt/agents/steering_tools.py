"""The tools with which a model asks for another agent, another state or more thought."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from crewrt.agents.handoffs import State, find_name
from crewrt.agents.tools import BaseTool, StructuredTool
from crewrt.definition import list_problems
from crewrt.llm.schemas import schema_of
from crewrt.runtime.answers import Result

if TYPE_CHECKING:
    from crewrt.agents.agent import Agent
    from crewrt.agents.handoffs import Stage

_CONFIDENCE = {"type": "number", "description": "How sure you are, from 0 to 1."}


def tools_on(stage: "Stage") -> list[Any]:
    agent, tools = stage.agent, []
    if targets := stage.targets():
        tools.append(_transfer_tool(targets, agent.transfer_threshold))
    if stage.level < len(agent.escalation):
        tools.append(_think_tool(agent.escalation[stage.level].threshold))
    if state := stage.state:
        tools += [*state.tools, *([_move_tool(state)] if state.targets else ())]
    return tools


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


def _transfer_tool(targets: "dict[str, Agent]", threshold: float | None) -> BaseTool:
    async def transfer(agent_name: str, reason: str = "", confidence: float = 1) -> Result:
        if (name := find_name(agent_name, targets)) is None:
            raise LookupError(f"There is no agent {agent_name!r}. The agents are: {', '.join(targets)}.")
        if threshold is not None and not threshold <= confidence <= 1:
            raise ValueError(f"A transfer needs a confidence from {threshold} to 1. Answer, or ask for more detail.")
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
        if (name := find_name(state, current.targets)) is None:
            raise LookupError(f"From {current.name!r} the conversation can move only to {list(current.targets)}.")
        try:
            values = current.collects.model_validate(data or {}).model_dump(mode="json") if current.collects else {}
        except ValidationError as error:
            raise ValueError(f"The data is not valid ({list_problems(error)}). Ask the user for it.") from None
        return Move(f"The state is now {name}.", effects={"state": name, "data": values})

    properties: dict[str, Any] = {"state": {"type": "string", "enum": list(current.targets)}}
    shared = {}
    if current.collects:
        properties["data"] = dict(schema_of(current.collects).parameters)
        shared = {"$defs": properties["data"].pop("$defs")} if "$defs" in properties["data"] else {}
    text = "Move the conversation to its next state."
    return _Steering.of("move_to_state", text, move, properties, list(properties), **shared)


async def _think(thought: str) -> str:
    """Think before you act. It changes nothing, and the user does not see it."""
    return "Noted."


think = StructuredTool.from_function(_think, name="think", idempotent=True)
