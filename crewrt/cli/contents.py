"""The agents and inputs of a loaded target, and `--model`, which gives all those agents one model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from crewrt.errors import MissingInputError
from crewrt.runnable import Runnable


def agents_in(target: Runnable[Any]) -> list[Any]:
    """Every agent that is known before the target runs."""
    from crewrt.agents.fields import Worker

    members = target._members() if isinstance(target, Worker) else []
    return [target, *members] if target.run_kind == "agent" else members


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
