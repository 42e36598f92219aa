"""Have a planner write a plan for each task before the crew starts."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from crewrt.agents.placeholders import fill
from crewrt.agents.structured import parse_answer
from crewrt.errors import OutputValidationError
from crewrt.hooks import Hook, before_llm_call
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Conversation, Message
from crewrt.llm.model import as_llm
from crewrt.llm.schemas import schema_of
from crewrt.runtime.review import held_by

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


class PlanCall(ModelCall):
    """It sends the agents' tasks, so their before-hooks may edit or refuse that text. What they add is left out."""

    aside = True
    output = schema_of(Plans)
    work: "CrewRun"
    _lender: Mapping[str, Any] = MappingProxyType({})

    async def prepare(self) -> None:
        await super().prepare()
        crew, common = self.work.crew, before_llm_call.hooks_for(None, None)
        passed: list[list[Hook]] = [[]]
        for task in () if held_by(self) else crew.tasks:
            for agent in filter(None, (crew.performer(task), task.agent)):
                hooks = before_llm_call.hooks_for(agent, agent.role_for(self.work.inputs))
                if (own := [hook for hook in hooks if hook not in common]) not in passed:
                    passed.append(own)
                    self._lender = {"agent": agent, "task": task}
                    hooked = (await self._consult(before_llm_call, own, None)).messages
                    request = _request_in(self.messages)
                    self.messages = [_request_in(hooked) if each is request else each for each in self.messages]
        self._lender = {}

    def hook_fields(self) -> dict[str, Any]:
        return {**super().hook_fields(), **self._lender}


def _request_in(messages: list[Message]) -> Message:
    nothing: Message = {"role": "user", "content": ""}
    return max(messages, key=lambda each: (each["role"] == "user", "Task 1:" in str(each["content"])), default=nothing)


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
    call = PlanCall(llm, Conversation(messages))
    call.work = work
    text = (await call.perform(work, "plan")).text
    try:
        plans = parse_answer(text, Plans).list_of_plans_per_task
    except OutputValidationError:  # a plan in prose is still a plan, so each task gets all of it
        return dict.fromkeys(range(len(crew.tasks)), text.strip())
    return {(plan.task_number or number) - 1: plan.plan for number, plan in enumerate(plans, 1)}
