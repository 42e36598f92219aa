"""Have a planner write a plan for each task before the crew starts."""

from typing import TYPE_CHECKING

from pydantic import BaseModel

from crewrt.agents.placeholders import fill
from crewrt.agents.structured import parse_answer
from crewrt.errors import OutputValidationError
from crewrt.llm.call import ask_aside
from crewrt.llm.messages import Message
from crewrt.llm.model import as_llm
from crewrt.llm.schemas import schema_of

if TYPE_CHECKING:
    from crewrt.crews.kickoff import CrewRun

_PLANNER = (
    "You are the Task Execution Planner. Write a short step-by-step plan for each task, suited to its agent and tools. "
    'Reply only with JSON: {"list_of_plans_per_task": [{"task_number": 1, "plan": "..."}, ...]}'
)


class TaskPlan(BaseModel):
    task_number: int | None = None
    plan: str


class Plans(BaseModel):
    list_of_plans_per_task: list[TaskPlan]


async def plan_tasks(work: "CrewRun") -> dict[int, str]:
    """Plans by task index."""
    crew, inputs = work.crew, work.inputs
    sections = []
    for number, task in enumerate(crew.tasks, 1):
        agent = task.agent or crew.performer(task)
        tools = ", ".join(
            getattr(tool, "name", None) or getattr(tool, "__name__", "MCP tools") for tool in task.tools or agent.tools
        )
        text = f"Task {number}: {task.description}\nExpected output: {task.expected_output}"
        sections.append(f"{fill(text, inputs)}\nAgent: {agent.role_for(inputs)}\nTools: {tools or 'none'}")
    messages: list[Message] = [
        {"role": "system", "content": _PLANNER},
        {"role": "user", "content": "\n\n".join(sections)},
    ]
    chosen = work.cast.options.get("llm", crew.planning_llm)
    llm = crew.performer(crew.tasks[0]).model if chosen is None else as_llm(chosen)
    text = await ask_aside(work, "plan", llm, messages, schema_of(Plans))
    try:
        plans = parse_answer(text, Plans).list_of_plans_per_task
    except OutputValidationError:  # a plan in prose is still a plan, so each task gets all of it
        return dict.fromkeys(range(len(crew.tasks)), text.strip())
    return {(plan.task_number or number) - 1: plan.plan for number, plan in enumerate(plans, 1)}
