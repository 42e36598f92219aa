"""`Task`: one piece of work."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self, Unpack

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, model_validator

from crewrt.agents.agent import Agent
from crewrt.agents.fields import Callback, Guarded
from crewrt.agents.tools import Tools
from crewrt.console import shorten
from crewrt.crews.output import TaskOutput
from crewrt.errors import ConfigurationError
from crewrt.runtime.scope import active_scope

if TYPE_CHECKING:
    from crewrt.typed import TaskKeywords

PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


class Task(Guarded):
    description: str = Field(min_length=1)
    expected_output: str = ""
    name: str | None = None
    agent: InstanceOf[Agent] | None = Field(default=None, repr=False)
    tools: Tools = []
    """They replace the agent's tools for this task."""
    context: list[InstanceOf[Task]] | None = Field(default=None, repr=False)
    """The tasks whose results it is given. Left out, that is all earlier tasks; `[]` or None is none."""
    async_execution: bool = False
    """It overlaps with the async tasks next to it."""
    markdown: bool = False
    allow_crewai_trigger_context: bool | None = None
    """Whether it is shown the input `crewai_trigger_payload`. By default only the first task is."""

    output_pydantic: type[BaseModel] | None = Field(default=None, alias="response_model")
    output_json: type[BaseModel] | None = None
    output_converter: Callback = None
    converter_cls: type[Any] | None = None
    output_file: PathText | None = None
    create_directory: bool = True

    human_input: bool = False
    """A person reviews each answer until they accept one."""
    callback: Callback = None

    if TYPE_CHECKING:

        def __init__(self, config: Any = None, **fields: Unpack[TaskKeywords]) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.output_pydantic and self.output_json:
            raise ConfigurationError(f"Task {self.title!r} has both output_pydantic and output_json. Keep one.")
        if self.converter_cls and not (self.output_pydantic or self.output_json):
            raise ConfigurationError(f"Task {self.title!r} has a converter_cls, so it needs an output_pydantic.")
        if self.output_file:
            from crewrt.crews.records import check_output_template

            check_output_template(self.output_file)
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

    @cached_property
    def event_names(self) -> dict[str, Any]:
        return {**self.source_names("task"), "task_id": self.id_text}

    def templates(self) -> Iterator[tuple[str, str]]:
        for text in (self.description, self.expected_output, self.output_file or ""):
            if "{" in text:
                yield f"task {self.name or self.description[:60]!r}", text


class ConditionalTask(Task):
    """Skipped unless `condition` accepts the output of the task just before it."""

    condition: Callable[[TaskOutput], Any] = Field(repr=False)

    if TYPE_CHECKING:

        def __init__(
            self, config: Any = None, *, condition: Callable[[TaskOutput], object], **fields: Unpack[TaskKeywords]
        ) -> None: ...
