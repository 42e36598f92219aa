"""What an agent returns, and what all outputs have in common."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny

from crewrt.usage import UsageMetrics

StopReason = Literal["answer", "tool_answer", "max_iter", "length"]


class Output(BaseModel):
    model_config = ConfigDict(defer_build=True)

    raw: str = ""
    """The answer as text; JSON when a structure was asked for."""
    pydantic: SerializeAsAny[BaseModel] | None = None
    json_dict: dict[str, Any] | None = None
    token_usage: UsageMetrics = Field(default_factory=UsageMetrics)
    run_id: str = ""

    @property
    def usage_metrics(self) -> UsageMetrics:
        return self.token_usage

    def to_dict(self) -> dict[str, Any]:
        return self.pydantic.model_dump() if self.pydantic is not None else dict(self.json_dict or {})

    def __getitem__(self, key: str) -> Any:
        if self.pydantic is not None and hasattr(self.pydantic, key):
            return getattr(self.pydantic, key)
        if self.json_dict is not None and key in self.json_dict:
            return self.json_dict[key]
        raise KeyError(f"The output has no structured field {key!r}.")

    def __str__(self) -> str:
        return str(self.raw if self.pydantic is None and self.json_dict is None else self.pydantic or self.json_dict)


class AgentOutput(Output):
    agent_name: str
    agent_role: str
    messages: list[Any]
    """The conversation without the agent's system prompt. Add a message and pass it to kickoff to go on."""
    stop_reason: StopReason = "answer"
    """`max_iter` means that the answer was forced, and `length` that the token limit cut it short."""
