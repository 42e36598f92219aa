"""`Crew`: agents and the tasks that they work through."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, Self, Unpack
from uuid import UUID

from pydantic import InstanceOf, model_validator

from crewrt import events, state
from crewrt.agents.agent import Agent
from crewrt.agents.placeholders import check_inputs
from crewrt.agents.prompts import CONTEXT_DIVIDER
from crewrt.crews.output import CrewOutput, TaskOutput
from crewrt.crews.task import Task, TaskRun
from crewrt.errors import ConfigurationError
from crewrt.runnable import LiveOptions, Runnable, RunnableDefinition
from crewrt.runtime.scope import Cast
from crewrt.runtime.step import Step
from crewrt.usage import total_usage


class Process(StrEnum):
    sequential = "sequential"


class Crew(RunnableDefinition, Runnable[CrewOutput]):
    """A run never changes it, so one crew serves any number of concurrent kickoffs."""

    run_kind: ClassVar[str] = "crew"

    name: str = "crew"
    agents: list[InstanceOf[Agent]] = []
    tasks: list[InstanceOf[Task]] = []
    process: Process = Process.sequential

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_tasks()
        return self

    def _check_tasks(self) -> None:
        earlier: set[Task] = set()
        for task in self.tasks:
            if task.agent is None:
                raise ConfigurationError(f"Task {task.title!r} has no agent. Give it one: Task(..., agent=...).")
            for source in task.context or ():
                if source not in earlier:
                    raise ConfigurationError(
                        f"Task {task.title!r} has {source.title!r} in its context, which does not come before it "
                        "in this crew's tasks. Move it up, or take it out of the context."
                    )
            earlier.add(task)

    @property
    def run_name(self) -> str:
        return self.name

    def plan_run(self, options: Mapping[str, Any]) -> "CrewRun":
        if not self.tasks:
            raise ConfigurationError(f"Crew {self.name!r} has no tasks. Give it some: Crew(..., tasks=[...]).")
        self._check_tasks()
        workers = dict.fromkeys(task.agent for task in self.tasks if task.agent)
        inputs = options.get("inputs")
        owners: list[Task | Agent] = [*self.tasks, *workers]
        check_inputs([template for owner in owners for template in owner.templates()], inputs)
        for agent in workers:  # a key that the last task lacks should not cost the work of the first
            agent.model.check()
        return CrewRun(self, None if inputs is None else dict(inputs))

    async def replay(
        self,
        task: Task | UUID | str | int,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        **options: Unpack[LiveOptions],
    ) -> CrewOutput:
        """Fork a saved run and redo it from a task (its id, name, index or itself). `inputs` are laid over the old.

        `run_id` may be left out when the store holds only one run of this crew, not counting forks.
        """
        checkpoint, index = self._saved_in(), self._index_of(task)
        earlier = await state.RuntimeState.load(checkpoint, run_id or await self._only_run(checkpoint))
        path = f"{self.run_kind}/task:{index}"
        fork = earlier.fork(path if path in earlier.steps else None, inputs=inputs)
        await fork.restore(checkpoint)
        return await self.resume(fork.run_id, **options)

    def _index_of(self, wanted: Task | UUID | str | int) -> int:
        if isinstance(wanted, int) and -len(self.tasks) <= wanted < len(self.tasks):
            return wanted % len(self.tasks)
        for index, task in enumerate(self.tasks):
            if wanted in (task, task.id, task.id_text, task.name, task.description):
                return index
        titles = ", ".join(f"{index}: {task.title!r}" for index, task in enumerate(self.tasks))
        raise ConfigurationError(f"Crew {self.name!r} has no task {wanted!r}. Its tasks are {titles}.")

    async def _only_run(self, checkpoint: "state.CheckpointConfig") -> str:
        runs = await checkpoint.list_runs(name=self.name)
        ids = [run.run_id for run in runs if run.kind == self.run_kind and run.parent_id is None]
        if len(ids) != 1:  # on a shared crew "the latest" may be another user's
            raise ConfigurationError(
                f"The store holds {len(ids)} runs of crew {self.name!r}, the newest being {ids[:5]}. "
                "Say which to replay: replay(task, run_id=output.run_id)."
            )
        return ids[0]


class CrewRun(Step[CrewOutput]):
    kind = "crew"
    completed_type = "crew_kickoff_completed"

    def __init__(self, crew: Crew, inputs: dict[str, Any] | None) -> None:
        self.crew, self.inputs, self.label = crew, inputs, crew.name
        self.task_outputs: dict[Task, TaskOutput | None] = dict.fromkeys(crew.tasks)
        if crew.verbose:
            self.verbose = True

    def enter(self) -> None:
        self.cast = Cast(self.crew, None, None, {}, self.cast.options)

    async def execute(self) -> CrewOutput:
        outputs: list[TaskOutput] = []
        for index, task in enumerate(self.crew.tasks):
            assert task.agent is not None
            step = TaskRun(task, index, task.agent, self.inputs, self._context_for(task, outputs))
            output = self.task_outputs[task] = await step.perform(self, f"task:{index}")
            outputs.append(output)
        last = next((output for output in reversed(outputs) if output.raw), outputs[-1])
        return CrewOutput(
            raw=last.raw,
            pydantic=last.pydantic,
            json_dict=last.json_dict,
            token_usage=total_usage(self.charges),
            run_id=self.run.run_id,
            tasks_output=outputs,
        )

    def _context_for(self, task: Task, earlier: list[TaskOutput]) -> str:
        is_chosen = "context" in task.model_fields_set
        sources = [self.task_outputs[source] for source in task.context or ()] if is_chosen else earlier
        return CONTEXT_DIVIDER.join([output.raw for output in sources if output and output.raw])

    def emit_started(self) -> None:
        self.emit(events.CrewKickoffStartedEvent, crew_name=self.label, inputs=self.inputs)

    def emit_completed(self, result: CrewOutput) -> None:
        tokens = result.token_usage.total_tokens
        self.emit(events.CrewKickoffCompletedEvent, crew_name=self.label, output=result, total_tokens=tokens)

    def emit_failed(self, error: str) -> None:
        self.emit(events.CrewKickoffFailedEvent, crew_name=self.label, error=error)
