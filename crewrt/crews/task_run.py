"""The step that performs one task."""

import json
from functools import partial
from typing import TYPE_CHECKING, Any

from crewrt import events
from crewrt.agents import prompts
from crewrt.agents.brief import Brief
from crewrt.agents.loop import AgentRun
from crewrt.agents.output import AgentOutput
from crewrt.agents.placeholders import fill
from crewrt.crews.output import OutputFormat, TaskOutput
from crewrt.crews.task import Task
from crewrt.runtime.recorded import distinct, recorded
from crewrt.runtime.scope import Cast
from crewrt.runtime.step import Step
from crewrt.threads import call_user, in_thread

if TYPE_CHECKING:
    from crewrt.crews.kickoff import CrewRun


class TaskRun(Step[TaskOutput]):
    kind = "task"
    completed_type = "task_completed"

    def __init__(self, kickoff: "CrewRun", task: Task, index: int, context: str) -> None:
        self.kickoff, self.task, self.index, self.context = kickoff, task, index, context
        self.agent = kickoff.crew.performer(task)
        self.label = task.name or ""
        self.description = fill(task.description, kickoff.inputs)
        self.expected_output = fill(task.expected_output, kickoff.inputs)
        self.role = self.agent.role_for(kickoff.inputs)

    def enter(self) -> None:
        names = {"task_name": self.label or self.description, "task_index": self.index, "agent_role": self.role}
        names |= self.task.event_names
        names["agent_id"] = self.agent.id_text
        self.cast = Cast(self.cast.crew, self.task, None, names, self.cast.options)

    async def execute(self) -> TaskOutput:
        task, crew = self.task, self.kickoff.crew
        if crew.output_log_file:
            await self._log("started")
        try:
            if task.output_file and not task.create_directory:
                await self._check_folder(task.output_file)
            work = self._work = AgentRun(self.agent, self._brief())
            output = self._as_task_output(await work.perform(self, "agent"))
        except Exception as error:
            if crew.output_log_file:
                await self._append_to_log("failed", error=str(error))
            raise
        del self._work  # it points back here
        self.kickoff.task_outputs[task] = output
        if task.output_file or crew.task_execution_output_json_files:
            await recorded(
                self, "output_file", lambda: in_thread(self._write_files, output), (output.raw, self.kickoff.inputs)
            )
        for index, callback in enumerate(distinct([task.callback, crew.task_callback])):
            if edited := await recorded(self, f"callback:{index}", partial(_call_back, callback, output), output.raw):
                output.take_answer(edited)
        if crew.output_log_file:
            await self._log("completed", output=output.raw)
        return output

    def skip(self) -> TaskOutput:
        output = self._output(stop_reason="skipped", run_id=self.kickoff.run.run_id)
        self.kickoff.task_outputs[self.task] = output
        return output

    def _brief(self) -> Brief:
        task, kickoff = self.task, self.kickoff
        brief = Brief(
            [*kickoff.history, {"role": "user", "content": self._prompt()}],
            kickoff.inputs,
            tools=task.tools,
            extra_tools=kickoff.coworker_tools(task),
            output_model=task.output_pydantic or task.output_json,
            guardrails=task.guardrail_chain,
            reviews=[_ask_for_feedback] if task.human_input else (),
            files=task.input_files,
            read_files=kickoff.files,
            query=self.description,
            expected_output=self.expected_output,
        )
        if brief.guardrails or self.agent.guardrail_chain:
            brief.view = self._as_task_output
        if task.output_converter or task.converter_cls:
            from crewrt.crews.conversion import convert

            brief.convert = partial(convert, task)
        return brief

    def _prompt(self) -> str:
        task, kickoff = self.task, self.kickoff
        notes = []
        sees_trigger = (
            self.index == 0 if task.allow_crewai_trigger_context is None else task.allow_crewai_trigger_context
        )
        if sees_trigger and (payload := (kickoff.inputs or {}).get("crewai_trigger_payload")) is not None:
            notes.append(f"Trigger Payload: {payload}")
        if plan := kickoff.plans.get(self.index):
            notes.append(f"Follow this plan:\n{plan}")
        if task.markdown:
            notes.append(prompts.USE_MARKDOWN)
        return prompts.task_prompt(self.description, self.expected_output, notes, self.context)

    def _as_task_output(self, answer: AgentOutput) -> TaskOutput:
        model, json_dict = answer.pydantic, answer.json_dict
        if model and self.task.output_json and isinstance(dumped := model.model_dump(mode="json"), dict):
            model, json_dict = None, dumped  # a RootModel of a list makes no dict
        self.role = answer.agent_role
        opening = self._work.opening
        return self._output(
            raw=answer.raw,
            pydantic=model,
            json_dict=json_dict,
            output_format=OutputFormat("pydantic" if model else "raw" if json_dict is None else "json"),
            token_usage=answer.token_usage,
            charges=answer.charges,
            run_id=answer.run_id,
            messages=opening + answer.messages,
            tool_results=answer.tool_results,
            stop_reason=answer.stop_reason,
            delegated_to=[
                tool.validate_arguments(result.arguments)["role"]
                for result in (answer.tool_results if self._work.brief.extra_tools else ())
                if not result.is_error and (tool := self._work.tools.get(result.name)) and tool.delegates
            ],
        )

    def _output(self, **fields: Any) -> TaskOutput:
        return TaskOutput(
            description=self.description,
            name=self.label or self.description,
            expected_output=self.expected_output,
            agent=self.role,
            prompt_context=self.context,
            **fields,
        )

    async def _check_folder(self, template: str) -> None:
        """Not at kickoff, since an earlier task may make the folder."""
        from crewrt.crews.records import check_folder, output_path

        if self.path_of("output_file") not in self.run.journal.latest:  # or else a resume has nothing to write
            await in_thread(lambda: check_folder(output_path(template, self.kickoff.inputs)))

    def _write_files(self, output: TaskOutput) -> None:
        from crewrt.crews.records import output_path, write_atomically

        task, inputs = self.task, self.kickoff.inputs
        if task.output_file:
            write_atomically(output_path(task.output_file, inputs), output.raw, task.create_directory)
        for template in self.kickoff.crew.task_execution_output_json_files[self.index : self.index + 1]:
            write_atomically(
                output_path(template, inputs), json.dumps(output.record(), ensure_ascii=False, indent=2), True
            )

    async def _log(self, status: str, **fields: str) -> None:
        await recorded(self, f"log:{status}", lambda: self._append_to_log(status, **fields), (self.description, fields))

    async def _append_to_log(self, status: str, **fields: str) -> None:
        from crewrt.crews.records import append_to_log, log_path

        entry = {"run_id": self.run.run_id, "task_name": self.task.name, "task": self.description, "agent": self.role}
        await in_thread(
            append_to_log, log_path(self.kickoff.crew.output_log_file), {**entry, "status": status, **fields}
        )

    def emit_started(self) -> None:
        self.emit(events.TaskStartedEvent, task=self.task, context=self.context)

    def emit_completed(self, result: TaskOutput) -> None:
        self.emit(events.TaskCompletedEvent, task=self.task, output=result)

    def emit_failed(self, error: str) -> None:
        self.emit(events.TaskFailedEvent, task=self.task, error=error)


async def _call_back(callback: Any, output: TaskOutput) -> dict[str, Any] | None:
    """Return the answer if the callback has edited it, so that a resume sees the edit too."""
    before = output.answer()
    await call_user(callback, output)
    return after if (after := output.answer()) != before else None


async def _ask_for_feedback(work: AgentRun, answer: AgentOutput) -> str | None:
    from crewrt.runtime.questions import Question

    message = "Give feedback on this output, or nothing to accept it."
    question = Question("feedback", message, about=answer.raw, output=answer.raw)
    feedback = (await question.perform(work, f"feedback:{work.turns - 1}"))["answer"]
    return prompts.USE_FEEDBACK.format(feedback=feedback) if feedback else None
