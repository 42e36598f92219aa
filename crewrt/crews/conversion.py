"""A task's own ways to turn an answer into its structure."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from crewrt.agents.structured import parse_answer
from crewrt.definition import list_problems
from crewrt.errors import ConfigurationError, OutputValidationError
from crewrt.llm.model import LLM
from crewrt.llm.schemas import schema_of
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.agents.loop import AgentRun
    from crewrt.crews.task import Task


@dataclass(kw_only=True)
class Converter:
    """The base of `converter_cls`, which gets an answer that did not parse. This one has the model rewrite it."""

    text: str
    llm: LLM
    model: type[BaseModel]
    instructions: str

    async def to_pydantic(self) -> BaseModel:
        messages = [{"role": "system", "content": self.instructions}, {"role": "user", "content": self.text}]
        return parse_answer((await self.llm.complete(messages, response_format=self.model)).text, self.model)


async def convert(task: "Task", work: "AgentRun", text: str) -> Any:
    """A `ValueError` from the user's code means that the answer is bad, so the model is asked again."""
    model = work.brief.output_model
    try:
        result = await _by_function(task, text) if task.output_converter else await _by_class(task, work, text)
        if model is None and not isinstance(result, BaseModel | dict):
            raise ConfigurationError(f"The output_converter of task {task.title!r} must return a dict or a model.")
        if model is None or isinstance(result, model):
            return result
        return parse_answer(result, model) if isinstance(result, str) else model.model_validate(result)
    except ConfigurationError:
        raise
    except ValueError as error:
        problem = list_problems(error) if isinstance(error, ValidationError) else str(error)
        raise OutputValidationError(problem, raw=text) from error


async def _by_function(task: "Task", text: str) -> Any:
    assert task.output_converter is not None
    return await call_user(task.output_converter, text)


async def _by_class(task: "Task", work: "AgentRun", text: str) -> Any:
    model = work.brief.output_model
    assert model is not None
    assert task.converter_cls is not None
    try:
        return parse_answer(text, model)
    except OutputValidationError:
        instructions = f"Rewrite the text as JSON that matches: {to_json(schema_of(model).parameters).decode()}"
    converter = task.converter_cls(text=text, llm=work.llm, model=model, instructions=instructions)
    wants_json = task.output_json and hasattr(converter, "to_json")
    return await call_user(converter.to_json if wants_json else converter.to_pydantic)
