"""The agents and inputs of a loaded target, and `--model`, which gives all those agents one model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from crewrt.errors import MissingInputError
from crewrt.runnable import Runnable


def agents_in(target: Runnable[Any]) -> list[Any]:
    """Every agent that is known before the target runs."""
    from crewrt.agents.handoffs import team_of

    if target.run_kind == "flow":  # its `tasks` and `agents` may be anything, such as methods
        return []
    of_tasks = [task.agent for task in getattr(target, "tasks", ())]
    agents = [target, *getattr(target, "agents", ()), *of_tasks, getattr(target, "manager_agent", None)]
    entries: list[Any] = [agent for agent in dict.fromkeys(agents) if agent is not None and agent.run_kind == "agent"]
    return list(dict.fromkeys(agent for entry in entries for agent in team_of(entry)))


def placeholders_in(target: Any) -> set[str]:
    """The inputs that a crew's prompts name."""
    try:
        if target.run_kind == "crew":
            target.check_inputs({})
    except MissingInputError as error:
        return set(error.names)
    return set()


def use_model(found: Iterable[Any], model: str | None) -> None:
    for target in [each for each in found if isinstance(each, Runnable)] if model else ():
        for agent in (agents := agents_in(target)):
            agent.llm = model
            agent.escalation = [replace(step, llm=step.llm and model) for step in agent.escalation]
        for holder in (target, *agents):
            for field in ("manager_llm", "planning_llm", "function_calling_llm"):
                if getattr(holder, field, None) is not None:
                    setattr(holder, field, model)
