"""`Task`: one piece of work, and the step that performs it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, InstanceOf, model_validator

from crewrt import events
from crewrt.agents import prompts
from crewrt.agents.agent import Agent
from crewrt.agents.loop import AgentRun
from crewrt.agents.output import AgentOutput
from crewrt.agents.placeholders import fill
from crewrt.agents.tools import Tools
from crewrt.console import shorten
from crewrt.crews.output import TaskOutput
from crewrt.definition import Identified
from crewrt.errors import ConfigurationError
from crewrt.runtime.scope import Cast, active_scope
from crewrt.runtime.step import Step


class Task(Identified):
    description: str = Field(min_length=1)
    expected_output: str = ""
    name: str | None = None
    agent: InstanceOf[Agent] | None = Field(default=None, repr=False)
    tools: Tools = []
    """They replace the agent's tools for this task."""
    context: "list[InstanceOf[Task]] | None" = Field(default=None, repr=False)
    """The tasks whose results it is given. Left out, that is all earlier tasks; `[]` or None is none."""
    output_pydantic: type[BaseModel] | None = None
    output_json: type[BaseModel] | None = None
    human_input: bool = False
    """A person reviews each answer until they accept one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output_pydantic and self.output_json:
            raise ConfigurationError(f"Task {self.title!r} has both output_pydantic and output_json. Keep one.")
        return self

    @property
    def title(self) -> str:
        return self.name or shorten(self.description, 60)

    @property
    def output(self) -> TaskOutput | None:
        """Its result in the run that asks, or None before it has finished there."""
        scope = active_scope.get()
        for outer in scope.lineage() if scope else ():
            if self in (outputs := getattr(outer, "task_outputs", {})):
                return outputs[self]  # type: ignore[no-any-return]
        raise ConfigurationError(
            "task.output exists only inside a run, because one Task serves many. "
            "Read it from what kickoff returned: output.tasks_output."
        )

    def templates(self) -> Iterator[tuple[str, str]]:
        for text in (self.description, self.expected_output):
            if "{" in text:
                yield f"task {self.name or self.description[:60]!r}", text


class TaskRun(Step[TaskOutput]):
    kind = "task"
    completed_type = "task_completed"

    def __init__(self, task: Task, index: int, agent: Agent, inputs: Mapping[str, Any] | None, context: str) -> None:
        self.task, self.index, self.agent, self.inputs, self.context = task, index, agent, inputs, context
        self.label = task.name or ""
        self.description = fill(task.description, inputs)

    def enter(self) -> None:
        names = {"task_id": self.task.id_text, "task_name": self.label or self.description, "task_index": self.index}
        names |= {"agent_id": self.agent.id_text, "agent_role": self.agent.role_for(self.inputs)}
        self.cast = Cast(self.cast.crew, self.task, None, names, self.cast.options)

    async def execute(self) -> TaskOutput:
        task = self.task
        expected = fill(task.expected_output, self.inputs)
        work = AgentRun(
            self.agent,
            [{"role": "user", "content": prompts.task_prompt(self.description, expected, self.context)}],
            self.inputs,
            tools=task.tools,
            output_model=task.output_pydantic or task.output_json,
            reviews=[_ask_for_feedback] if task.human_input else (),
        )
        answer = await work.perform(self, "agent")
        as_json = answer.pydantic if task.output_json else None
        return TaskOutput(
            raw=answer.raw,
            pydantic=None if as_json else answer.pydantic,
            json_dict=as_json.model_dump(mode="json") if as_json else None,
            output_format="json" if task.output_json else "pydantic" if task.output_pydantic else "raw",
            token_usage=answer.token_usage,
            run_id=answer.run_id,
            description=self.description,
            name=self.label or self.description,
            expected_output=expected,
            agent=answer.agent_role,
            messages=work.conversation.messages,
            stop_reason=answer.stop_reason,
        )

    def emit_started(self) -> None:
        self.emit(events.TaskStartedEvent, task=self.task, context=self.context)

    def emit_completed(self, result: TaskOutput) -> None:
        self.emit(events.TaskCompletedEvent, task=self.task, output=result)

    def emit_failed(self, error: str) -> None:
        self.emit(events.TaskFailedEvent, task=self.task, error=error)


async def _ask_for_feedback(work: AgentRun, answer: AgentOutput) -> str | None:
    from crewrt.runtime.questions import Question

    message = "Give feedback on this output, or nothing to accept it."
    question = Question("feedback", message, about=answer.raw, output=answer.raw)
    feedback = (await question.perform(work, f"feedback:{work.turns - 1}"))["answer"]
    return prompts.USE_FEEDBACK.format(feedback=feedback) if feedback else None
