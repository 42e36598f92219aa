"""Have an agent write a plan before it works."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from crewrt.agents.placeholders import fill
from crewrt.errors import ConfigurationError
from crewrt.llm.call import ask_aside
from crewrt.llm.messages import Message
from crewrt.llm.model import as_llm

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun

_PLAN = (
    "Make a plan of at most {max_steps} steps for this task. Do not do the task yet.\n\n{description}\n\nTools: {tools}"
)
_UNLESS_PLACED = {"{description}": "{description}", "{max_steps}": "Use at most {max_steps} steps."}
_REFINE = "Improve the plan until it is ready, and give all of it again."
_VERDICT = "End with one line that says READY, or NOT READY if the plan needs more thought."
_DETAIL = {"low": "Keep the plan brief.", "medium": "Say what each step yields.", "high": "Say how to check each step."}


@dataclass(frozen=True, kw_only=True)
class PlanningConfig:
    """Prompts may hold `{description}`, `{expected_output}`, `{tools}`, `{max_steps}` and the agent's persona."""

    max_steps: int = 20
    max_attempts: int | None = 1
    """How many times a plan that the model calls not ready is written. None means 3."""
    reasoning_effort: Literal["low", "medium", "high"] = "low"
    system_prompt: str | None = None
    plan_prompt: str | None = None
    refine_prompt: str | None = None
    llm: Any = None

    def __post_init__(self) -> None:
        if self.max_steps < 1 or (self.max_attempts or 1) < 1 or self.reasoning_effort not in _DETAIL:
            raise ConfigurationError("PlanningConfig needs limits above zero, and an effort of low, medium or high.")


async def make_plan(work: "AgentRun", config: PlanningConfig, description: str, system: str) -> str:
    attempts = config.max_attempts or 3
    tools = "; ".join(f"{name}: {tool.description}" for name, tool in work.tools.items()) or "none"
    values = work.agent.persona(work.brief.inputs)
    values |= {"description": description, "tools": tools, "max_steps": str(config.max_steps)}
    values["expected_output"] = work.brief.expected_output
    prompt = config.plan_prompt or _PLAN
    unplaced = [text for slot, text in _UNLESS_PLACED.items() if slot not in prompt + (config.system_prompt or "")]
    request = [
        fill("\n\n".join([prompt, *unplaced]), values),
        _DETAIL[config.reasoning_effort],
        _VERDICT * (attempts > 1),
    ]
    messages: list[Message] = [
        {"role": "system", "content": fill(config.system_prompt, values) if config.system_prompt else system},
        {"role": "user", "content": "\n\n".join(filter(None, request))},
    ]
    llm = work.llm if config.llm is None else as_llm(config.llm)
    for attempt in range(attempts):
        plan = await ask_aside(work, f"plan:{work.turns}.{attempt}", llm, messages)
        if not re.search(r"\bNOT READY\b", plan[-200:]):
            break
        refine = fill(config.refine_prompt or _REFINE, {**values, "current_plan": plan})
        messages = [*messages, {"role": "assistant", "content": plan}, {"role": "user", "content": refine}]
    return re.sub(r"\n\W*(NOT )?READY\b[^\n]*\s*\Z", "", plan).strip()
