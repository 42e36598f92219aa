"""What an agent returns, and what all outputs have in common."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializationInfo,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
)
from pydantic_core import from_json, to_json

from crewrt.errors import ConfigurationError
from crewrt.pricing import cost_of
from crewrt.runtime.values import AS_INPUT, FOR_OTHERS
from crewrt.usage import UsageMetrics

StopReason = Literal["answer", "tool_answer", "max_iter", "length", "tool_calls", "skipped"]


@dataclass(slots=True)
class ToolResult:
    name: str
    arguments: dict[str, Any]
    result: str
    """All of it, even if the model was shown only a part."""
    is_error: bool


@dataclass(slots=True)
class AgentStep:
    """What a `step_callback` is given: each tool call with its result, and then the final answer."""

    type: Literal["tool", "final"]
    output: str
    agent_role: str
    tool: str | None = None
    tool_input: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        return self.output

    result = text


if TYPE_CHECKING:
    ToolResults = list[ToolResult]
else:  # the runtime's own values need no validation
    ToolResults = list[Any]


class Output(BaseModel):
    model_config = ConfigDict(defer_build=True)

    stored_as: ClassVar[dict[str, Any]] = {
        "messages": [],
        "description": "",
        "expected_output": None,
        "name": None,
        "context": None,
    }
    """What a flow saves in place of the fields that hold prompts."""

    raw: str = ""
    """The answer as text; JSON when a structure was asked for."""
    pydantic: SerializeAsAny[BaseModel] | None = None
    json_dict: dict[str, Any] | None = None
    token_usage: UsageMetrics = Field(default_factory=UsageMetrics)
    run_id: str = ""
    charges: list[Any] = Field(default_factory=list, exclude=True, repr=False)
    """Each request's model and usage."""

    @property
    def cost(self) -> float | None:
        """In dollars, or None if the price of a model is unknown."""
        return cost_of(self.charges)

    @property
    def json(self) -> str:  # type: ignore[override]
        if self.pydantic is None and self.json_dict is None:
            raise ConfigurationError("This output is plain text. Set output_json or output_pydantic, or read .raw.")
        return to_json(self.pydantic or self.json_dict).decode()

    @property
    def usage_metrics(self) -> UsageMetrics:
        return self.token_usage

    def as_model[Model: BaseModel](self, model: type[Model]) -> Model:
        """The structured answer as that class, for a type checker to see. `json_dict` is validated into it."""
        if isinstance(self.pydantic, model):
            return self.pydantic
        if self.pydantic is None and self.json_dict is not None:
            return model.model_validate(self.json_dict, by_name=True)
        held = "plain text" if self.pydantic is None else f"a {type(self.pydantic).__name__}"
        raise ConfigurationError(
            f"This output is {held}, not a {model.__name__}. Give that class to the task as output_pydantic, or to "
            "the agent as response_format. A crew's output is its last task's; the others are in tasks_output."
        )

    def to_dict(self) -> dict[str, Any]:
        return self.pydantic.model_dump() if self.pydantic is not None else dict(self.json_dict or {})

    @model_serializer(mode="wrap")
    def _serialize(self, as_usual: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        # With no return type, pydantic keeps the model's own schema.
        if info.context == AS_INPUT:
            return str(self)
        return self.shown() if info.context == FOR_OTHERS else as_usual(self)

    def shown(self) -> dict[str, Any]:
        """What a client may see of it."""
        return {"raw": self.raw, "json": self.pydantic or self.json_dict}

    def answer(self) -> dict[str, Any]:
        """A copy of the answer as JSON data, to tell whether user code has edited it and to record the edit."""
        from crewrt.runtime.codec import remember_class

        answer = {"raw": self.raw, "structure": from_json(to_json(self.pydantic or self.json_dict))}
        return answer if self.pydantic is None else answer | {"class": remember_class(type(self.pydantic))}

    def take_answer(self, answer: Mapping[str, Any]) -> None:
        from crewrt.agents.edits import rebuilt, revised

        if answer == (own := self.answer()):
            return
        self.raw, structure = answer["raw"], answer["structure"]
        if self.pydantic is not None and answer.get("class") == own["class"]:
            self.pydantic = revised(self.pydantic, structure)
        else:
            self.pydantic = rebuilt(answer["class"], structure) if "class" in answer else None
            self.json_dict = structure if self.pydantic is None else None

    def __getitem__(self, key: str) -> Any:
        if self.pydantic is not None and hasattr(self.pydantic, key):
            return getattr(self.pydantic, key)
        if self.json_dict is not None and key in self.json_dict:
            return self.json_dict[key]
        raise KeyError(f"The output has no structured field {key!r}.")

    def __str__(self) -> str:
        return str(self.raw if self.pydantic is None and self.json_dict is None else self.pydantic or self.json_dict)


class WorkOutput(Output):
    """The output of one agent's work."""

    messages: list[Any] = Field(default_factory=list, repr=False)
    tool_results: ToolResults = Field(default_factory=list, repr=False)
    stop_reason: StopReason = "answer"
    """`max_iter` means that the answer was forced, and `length` that the token limit cut it short."""

    @property
    def used_tools(self) -> int:
        return len(self.tool_results)

    @property
    def tools_errors(self) -> int:
        return sum(result.is_error for result in self.tool_results)


class AgentOutput(WorkOutput):
    """Its `messages` lack the agent's system prompt: add one and pass them to kickoff to go on."""

    agent_name: str
    """Of the agent that answered, which a transfer may have changed."""
    agent_role: str
    tool_calls: list[Any] = Field(default_factory=list)
    """With `execute_tools=False`, the calls that were not run."""
    state: str | None = None
    collected: dict[str, Any] = Field(default_factory=dict)
    """With `states`, where the conversation stands and the data that its states have collected."""
    context: Any = Field(default=None, exclude=True, repr=False)
    """With what tools have added."""

    def shown(self) -> dict[str, Any]:
        return {**super().shown(), "agent": self.agent_name}
