"""The step that takes a crew through its tasks."""

from collections.abc import Coroutine, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.agents.prompts import CONTEXT_DIVIDER
from crewrt.agents.results import as_text
from crewrt.crews.output import CrewOutput, TaskOutput
from crewrt.crews.task import ConditionalTask, Task
from crewrt.crews.task_run import TaskRun
from crewrt.errors import ConfigurationError, CrewrtError
from crewrt.llm.messages import Message
from crewrt.runtime.parallel import perform_together
from crewrt.runtime.recorded import recorded
from crewrt.runtime.scope import Cast
from crewrt.runtime.step import Step
from crewrt.threads import call_user, in_thread
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.crews.crew import Crew


class CrewRun(Step[CrewOutput]):
    kind = "crew"
    completed_type = "crew_kickoff_completed"

    history: Sequence[Message] = ()
    plans: Mapping[int, str] = {}
    files: Mapping[str, Any] = {}

    def __init__(self, crew: "Crew", inputs: dict[str, Any] | None, file_refs: Mapping[str, Any]) -> None:
        self.crew, self.inputs, self.label, self._file_refs = crew, inputs, crew.name, file_refs
        self.task_outputs: dict[Task, TaskOutput | None] = dict.fromkeys(crew.tasks)

    def enter(self) -> None:
        self.cast = Cast(self.crew, None, None, self.crew.event_names, self.cast.options)
        self.verbose, self.budget = self.crew.verbose, self.crew.budget

    def execute(self) -> Coroutine[Any, Any, CrewOutput]:
        return self._take_turn() if "session" in self.options else self._work_through()

    async def _take_turn(self) -> CrewOutput:
        from crewrt.agents.turns import turn_in

        async with turn_in(self, self.options["session"]) as turn:
            self.history = turn.history_for([{"role": "user", "content": ""}])
            result = await self._work_through()
            asked: Message = {"role": "user", "content": self._as_question()}
            await turn.finish([asked, {"role": "assistant", "content": as_text(result)}], {})
        return result

    def _as_question(self) -> str:
        """What a session keeps as the user's side of this run: the inputs that a model was shown, as it saw them."""
        shown = {*self.crew.placeholders(), "crewai_trigger_payload"}
        inputs = {name: value for name, value in (self.inputs or {}).items() if name in shown}
        if len(inputs) == 1:
            return str(*inputs.values())
        return "\n".join(f"{name}: {value}" for name, value in inputs.items()) or self.crew.tasks[0].description

    async def _work_through(self) -> CrewOutput:
        crew = self.crew
        if crew.before_kickoff_callbacks:
            await self._prepare_inputs()
        for template in crew.output_templates():
            from crewrt.crews.records import output_path

            await in_thread(output_path, template, self.inputs)
        if self._file_refs:
            from crewrt.agents.attachments import read_once

            self.files = await read_once(self, "files", self._file_refs)
        if crew.planning:
            from crewrt.crews.planning import plan_tasks

            self.plans = await plan_tasks(self)
        outputs: list[TaskOutput] = []
        try:
            while len(outputs) < len(crew.tasks):
                index = len(outputs)
                if crew.tasks[index].async_execution:
                    outputs += await self._perform_async_stretch(outputs)
                else:
                    step = self._step_for(index, outputs)
                    is_skipped = isinstance(step.task, ConditionalTask) and not await self._holds(
                        step.task, index, outputs[-1]
                    )
                    outputs.append(step.skip() if is_skipped else await step.perform(self, f"task:{index}"))
        except CrewrtError as error:
            error.tasks_output = [output for output in self.task_outputs.values() if output]
            raise
        result = self._output(outputs)
        for index, callback in enumerate(crew.after_kickoff_callbacks):
            result = await self._finish_with(callback, index, result)
        return result

    async def _perform_async_stretch(self, earlier: list[TaskOutput]) -> list[TaskOutput]:
        tasks = self.crew.tasks
        stretch = takewhile(lambda index: tasks[index].async_execution, range(len(earlier), len(tasks)))
        return await perform_together(self, {f"task:{index}": self._step_for(index, earlier) for index in stretch})

    def _step_for(self, index: int, earlier: list[TaskOutput]) -> TaskRun:
        task = self.crew.tasks[index]
        return TaskRun(self, task, index, self._context_for(task, earlier))

    async def _holds(self, task: ConditionalTask, index: int, previous: TaskOutput) -> bool:
        async def check() -> bool:
            return bool(await call_user(task.condition, previous))

        return bool(await recorded(self, f"condition:{index}", check, previous.raw))

    def _context_for(self, task: Task, earlier: list[TaskOutput]) -> str:
        is_chosen = "context" in task.model_fields_set
        sources = [self.task_outputs[source] for source in task.context or ()] if is_chosen else earlier
        return CONTEXT_DIVIDER.join([output.raw for output in sources if output and output.raw])

    def coworker_tools(self, task: Task) -> Sequence[Any]:
        crew, performer = self.crew, self.crew.performer(task)
        if performer is task.agent and not performer.allow_delegation:
            return ()
        from crewrt.crews.delegation import Team

        if performer is task.agent:
            return Team(crew.team, self.inputs, crew.max_delegation_depth).around(performer)
        team = Team(crew.team, self.inputs, crew.max_delegation_depth, task.tools)
        return team.tools_for([task.agent] if task.agent else team.agents)

    async def _prepare_inputs(self) -> None:
        inputs = self.inputs or {}
        for index, callback in enumerate(self.crew.before_kickoff_callbacks):

            async def prepare(callback: Any = callback, given: dict[str, Any] = inputs) -> dict[str, Any]:
                changed = await call_user(callback, given := dict(given))
                if not isinstance(changed, Mapping | None):
                    raise ConfigurationError("A before_kickoff callback must return the inputs, as a dict.")
                return given if changed is None else dict(changed)

            inputs = await recorded(self, f"before_kickoff:{index}", prepare, inputs)
        self.inputs = inputs or self.inputs
        self.crew.check_inputs(self.inputs)

    async def _finish_with(self, callback: Any, index: int, result: Any) -> Any:
        """The callback may change the answer or return anything in its place. On resume, so does its record."""

        outputs = [output for output in self.task_outputs.values() if output]

        async def finish() -> dict[str, Any]:
            before = [] if self.run.journal.claim is None else [output.answer() for output in outputs]
            returned = await call_user(callback, result)
            returned = result if returned is None else returned
            if self.run.journal.claim is None or not isinstance(returned, CrewOutput):
                return {"value": returned}
            after = (output.answer() for output in outputs)
            edits = [[place, new] for place, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]
            return {"answer": returned.answer(), "tasks": edits}

        saved = await recorded(self, f"after_kickoff:{index}", finish, getattr(result, "raw", None))
        if "value" in saved:
            return saved["value"]
        for place, answer in saved.get("tasks", ()):
            outputs[place].take_answer(answer)
        output = self._output(outputs)
        output.take_answer(saved["answer"])
        return output

    def _output(self, outputs: list[TaskOutput]) -> CrewOutput:
        last = next(output for output in reversed(outputs) if output.stop_reason != "skipped")
        return CrewOutput(
            raw=last.raw,
            pydantic=last.pydantic,
            json_dict=last.json_dict,
            token_usage=total_usage(self.charges),
            charges=self.charges,
            run_id=self.run.run_id,
            tasks_output=outputs,
            inputs=self.inputs or {},
        )

    def emit_started(self) -> None:
        self.emit(events.CrewKickoffStartedEvent, crew_name=self.label, inputs=self.inputs and dict(self.inputs))

    def emit_completed(self, result: CrewOutput) -> None:
        tokens = total_usage(self.charges).total_tokens
        self.emit(events.CrewKickoffCompletedEvent, crew_name=self.label, output=result, total_tokens=tokens)

    def emit_failed(self, error: str) -> None:
        self.emit(events.CrewKickoffFailedEvent, crew_name=self.label, error=error)
