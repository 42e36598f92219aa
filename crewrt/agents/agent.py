"""`Agent`: who works, with which model and tools."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from crewrt.agents.loop import AgentRun
from crewrt.agents.output import AgentOutput
from crewrt.agents.placeholders import check_inputs, fill
from crewrt.agents.tools import Tools
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import as_messages
from crewrt.llm.model import LLM, as_llm
from crewrt.runnable import Runnable, RunnableDefinition

Hooks = Annotated[
    list[Callable[[Any], Any]], BeforeValidator(lambda given: [given] if callable(given) else given or [])
]


class Agent(RunnableDefinition, Runnable[AgentOutput]):
    """Give it a `role`, `goal` and `backstory`, or a `name` and `instructions`. One agent serves any number of runs."""

    run_kind: ClassVar[str] = "agent"
    first_option: ClassVar[str] = "messages"
    accepted_options: ClassVar[frozenset[str]] = Runnable.accepted_options | {"messages", "response_format"}

    role: str = ""
    goal: str = ""
    backstory: str = ""
    name: str = ""
    instructions: str = ""
    llm: Any = Field(default=None, repr=False, exclude=True)
    """A model's name, an `LLM`, a function or an object. By default the environment decides."""
    tools: Tools = []
    max_iter: int = Field(default=25, ge=1)
    """Tool rounds before an answer is demanded."""
    max_execution_time: float | None = Field(default=None, gt=0)
    max_output_retries: int = Field(default=2, ge=0)
    """How often an answer that does not match the requested structure is asked for again."""
    response_format: type[BaseModel] | None = None
    """The structure of the answer when the agent is kicked off by itself."""
    before_model: Hooks = []
    after_model: Hooks = []
    before_tool: Hooks = []
    after_tool: Hooks = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.role or self.name):
            raise ConfigurationError("An Agent needs a role (with a goal and backstory) or a name (with instructions).")
        if self.llm is not None and not isinstance(self.llm, str):
            self.model  # noqa: B018 - refuses what can't be a model; a name may still be registered later
        return self

    @cached_property
    def model(self) -> LLM:
        return as_llm(self.llm)

    @property
    def run_name(self) -> str:
        return self.name or self.role.strip()

    def role_for(self, inputs: Mapping[str, Any] | None) -> str:
        return fill(self.role or self.name, inputs).strip()

    def templates(self) -> Iterator[tuple[str, str]]:
        for text in (self.role, self.goal, self.backstory, self.instructions):
            if "{" in text:
                yield f"agent {self.run_name!r}", text

    def plan_run(self, options: Mapping[str, Any]) -> AgentRun:
        if "messages" not in options:
            raise ConfigurationError("An agent's kickoff needs text or messages, as in kickoff('Hello').")
        inputs = options.get("inputs")
        if inputs is not None:  # chat instructions are often built from text with braces of its own
            check_inputs(self.templates(), inputs)
        output_model = options.get("response_format", self.response_format)
        if output_model is not None and not (isinstance(output_model, type) and issubclass(output_model, BaseModel)):
            raise ConfigurationError("response_format takes a pydantic model class.")
        return AgentRun(self, as_messages(options["messages"]), inputs, output_model=output_model)
