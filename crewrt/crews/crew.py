"""`Crew`: agents and the tasks that they work through."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Unpack, overload
from uuid import UUID

from pydantic import Field, InstanceOf, model_validator

from crewrt import state
from crewrt.agents.agent import Agent
from crewrt.agents.fields import Caching, Callback, InputFiles, ModelChoice, Worker
from crewrt.agents.placeholders import check_inputs, names_in
from crewrt.crews.kickoff import CrewRun
from crewrt.crews.output import CrewOutput
from crewrt.crews.task import ConditionalTask, PathText, Task
from crewrt.errors import ConfigurationError
from crewrt.runnable import LiveOptions, Runnable

if TYPE_CHECKING:
    from crewrt.typed import CrewKeywords, CrewRunnable, Streams
else:  # the base is plain Runnable[CrewOutput]
    CrewRunnable, Streams = Runnable, CrewOutput


class Process(StrEnum):
    sequential = "sequential"
    hierarchical = "hierarchical"


class Crew(Worker, CrewRunnable[Streams]):
    """A run never changes it, so one crew serves any number of concurrent kickoffs."""

    run_kind: ClassVar[str] = "crew"
    accepted_options: ClassVar[frozenset[str]] = Runnable.accepted_options | {"session", "llm"}
    not_honoured: ClassVar[Mapping[str, str | None]] = {
        "share_crew": "crewrt sends nothing home.",
        "tracing": "crewrt sends nothing home. For OpenTelemetry spans, call crewrt.tracing.instrument().",
        "full_output": None,  # the output always has each task's
    }

    name: str = "crew"
    agents: list[InstanceOf[Agent]] = []
    tasks: list[InstanceOf[Task]] = []
    process: Process = Process.sequential
    manager_llm: ModelChoice = None
    manager_agent: InstanceOf[Agent] | None = None
    max_delegation_depth: int = Field(default=3, ge=1)
    planning: bool = False
    planning_llm: ModelChoice = None
    cache: Caching = None
    """True keeps tool results for the length of a run; an `InMemoryToolCache` keeps them across runs."""
    input_files: InputFiles = {}
    output_log_file: bool | PathText = False
    task_execution_output_json_files: list[PathText] = []
    """A file for the record of each task, in order."""
    task_callback: Callback = None
    before_kickoff_callbacks: list[Callable[..., Any]] = Field(default=[], repr=False)
    after_kickoff_callbacks: list[Callable[..., Any]] = Field(default=[], repr=False)

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: Crew[bool], config: Any = None, *, stream: Literal[False] = False, **fields: Unpack[CrewKeywords]
        ) -> None: ...
        @overload
        def __init__(
            self: Crew[Literal[True]], config: Any = None, *, stream: Literal[True], **fields: Unpack[CrewKeywords]
        ) -> None: ...
        @overload
        def __init__(self: Crew[bool], config: Any = None, *, stream: bool, **fields: Unpack[CrewKeywords]) -> None: ...
        def __init__(self, config: Any = None, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.process is Process.hierarchical:
            if self.manager_llm is None and self.manager_agent is None:
                raise ConfigurationError("A hierarchical crew needs a manager_llm or a manager_agent.")
            if self.manager_agent in self.agents:
                raise ConfigurationError("The manager_agent is also in agents. Take it out of that list.")
            if self.manager_agent and self.manager_agent.tools:
                raise ConfigurationError("The manager_agent works through coworkers. Move its tools to one of them.")
        self._check_tasks()
        return self

    def _check_tasks(self) -> None:
        finished: set[Task] = set()
        overlapping: set[Task] = set()
        for task in self.tasks:
            if not task.async_execution:
                finished |= overlapping
                overlapping.clear()
            if task.agent is None and self.process is Process.sequential:
                raise ConfigurationError(f"Task {task.title!r} has no agent. Give it one: Task(..., agent=...).")
            if isinstance(task, ConditionalTask) and (task.async_execution or not finished):
                raise ConfigurationError(
                    f"The conditional task {task.title!r} looks at the task before it, so it can be neither the first "
                    "nor async."
                )
            for source in task.context or ():
                if source in overlapping:
                    raise ConfigurationError(
                        f"The async task {task.title!r} has {source.title!r} in its context, which runs at the same "
                        "time. Put a task that is not async between them, or make one of them not async."
                    )
                if source not in finished:
                    raise ConfigurationError(
                        f"Task {task.title!r} has {source.title!r} in its context, which does not come before it "
                        "in this crew's tasks. Move it up, or take it out of the context."
                    )
            (overlapping if task.async_execution else finished).add(task)
        if len(overlapping) > 1:
            raise ConfigurationError(
                "A crew may end with at most one async task, as it has one answer. Add a last task that joins them."
            )

    @cached_property
    def manager(self) -> Agent:
        return self.manager_agent or Agent(
            role="Crew Manager",
            goal="Have each task done by the coworker best suited to it, check the work, and give the final answer.",
            backstory="You lead a team of specialists. You delegate the work instead of doing it yourself.",
            llm=self.manager_llm,
        )

    @property
    def team(self) -> list[Agent]:
        """The agents that can be delegated to."""
        return self.agents or list(dict.fromkeys(task.agent for task in self.tasks if task.agent))

    def performer(self, task: Task) -> Agent:
        return task.agent if task.agent and self.process is Process.sequential else self.manager

    @cached_property
    def event_names(self) -> dict[str, Any]:
        return self.source_names("crew")

    @property
    def run_name(self) -> str:
        return self.name

    @property
    def usage_metrics(self) -> Any:
        raise ConfigurationError("One Crew serves many runs, so usage is on what kickoff returns: output.token_usage.")

    def plan_run(self, options: Mapping[str, Any]) -> CrewRun:
        if not self.tasks:
            raise ConfigurationError(f"Crew {self.name!r} has no tasks. Give it some: Crew(..., tasks=[...]).")
        self._check_tasks()
        inputs = options.get("inputs")
        if not self.before_kickoff_callbacks:  # they may add inputs, so the run checks after them
            self.check_inputs(inputs)
        # A key that the last task lacks should not cost the work of the first.
        for agent in () if "llm" in options else self._workers():
            agent.model.check()
        files = {**self.input_files, **options.get("input_files", {})}
        return CrewRun(self, None if inputs is None else dict(inputs), files)

    def check_inputs(self, inputs: Mapping[str, Any] | None) -> None:
        check_inputs(self._templates(), inputs)
        for template in self.output_templates():
            from crewrt.crews.records import output_path

            output_path(template, inputs, follow_links=False)  # the run follows them, in a thread

    def placeholders(self) -> set[str]:
        return {name for _, text in self._templates() for name in names_in(text)}

    def _templates(self) -> list[tuple[str, str]]:
        owners: list[Task | Agent] = [*self.tasks, *self._workers()]
        return [template for owner in owners for template in owner.templates()]

    def output_templates(self) -> list[str]:
        named = [*self.task_execution_output_json_files, *(task.output_file for task in self.tasks)]
        return [template for template in named if template]

    def _workers(self) -> Mapping[Agent, None]:
        """All who may be called on."""
        performers = [self.performer(task) for task in self.tasks]
        if self.process is Process.hierarchical or any(agent.allow_delegation for agent in performers):
            performers += [*self.team, *(task.agent for task in self.tasks if task.agent)]
        return dict.fromkeys(performers)

    def _outline(self) -> Any:
        return [[task.description, task.agent and task.agent._outline()] for task in self.tasks]

    def _members(self) -> list[Worker]:
        agents = filter(None, [*self.agents, *(task.agent for task in self.tasks), self.manager_agent])
        return list(dict.fromkeys(member for agent in agents for member in (agent, *agent._members())))

    async def replay(
        self,
        task_id: Task | UUID | str | int,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        **options: Unpack[LiveOptions],
    ) -> CrewOutput:
        """Fork a saved run and redo it from a task (its id, name, index or itself). `inputs` are laid over the old.

        `run_id` may be left out when the store holds only one run of this crew, not counting forks.
        """
        checkpoint, index = self._saved_in(), self._index_of(task_id)
        earlier = await state.RuntimeState.load(checkpoint, run_id or await self._only_run(checkpoint))
        path = f"{self.run_kind}/task:{index}"
        starts = [step for step in (f"{self.run_kind}/condition:{index}", path) if step in earlier.steps]
        fork = earlier.fork(starts[0] if starts else None, inputs=inputs)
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

    async def _only_run(self, checkpoint: state.CheckpointConfig) -> str:
        runs = await checkpoint.list_runs(name=self.name)
        ids = [run.run_id for run in runs if run.kind == self.run_kind and run.parent_id is None]
        if len(ids) != 1:  # on a shared crew "the latest" may be another user's
            raise ConfigurationError(
                f"The store holds {len(ids)} runs of crew {self.name!r}, the newest being {ids[:5]}. "
                "Say which to replay: replay(task, run_id=output.run_id)."
            )
        return ids[0]
