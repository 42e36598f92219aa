"""The bodies of the API. What a client sends is rebuilt from these fields, so nothing else gets through."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator, model_validator

from crewrt.runtime.answers import HumanRequest
from crewrt.runtime.journal import Status
from crewrt.usage import UsageMetrics

ID_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}$"
Id = Annotated[str, StringConstraints(pattern=ID_PATTERN)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: Annotated[str, StringConstraints(pattern=r"^(data:image/|https://)")]


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class ChatMessage(BaseModel):
    """Tool calls and their results are the server's own, so a client can't make any up."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]

    @field_validator("content", mode="before")
    @classmethod
    def _empty_if_null(cls, content: Any) -> Any:
        return "" if content is None else content


class StartRun(Body):
    name: str
    inputs: dict[str, Any] | None = None
    message: str | None = Field(default=None, description="For a crew or flow, it is the input `message`.")
    messages: list[ChatMessage] | None = Field(default=None, min_length=1)
    session: Id | None = Field(default=None, description="Runs of one caller with the same session share a history.")
    run_id: Id | None = Field(default=None, description="Makes the request safe to repeat: the second gets 409.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.message is not None and self.messages:
            raise ValueError("Give message or messages, not both")
        return self

    def request(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "messages": self.message or [each.model_dump() for each in self.messages or ()]}


class Answers(Body):
    answers: dict[str, Any] = Field(
        default={},
        description='By request id. An approval takes true, false, {"approve": true, "arguments": {...}} or '
        '{"deny": "why"}; feedback takes text or true; a question any value; an unknown outcome {"rerun": true} or '
        '{"result": ...}. With none, a failed or interrupted run goes on.',
    )


class ListRuns(Body):
    limit: int = Field(default=100, ge=1, le=1000)
    before: float = Field(default=1e18, description="The `created_at` of the last run on the page before.")
    status: Status | None = None

    def takes(self, summary: Mapping[str, Any]) -> bool:
        return summary["created_at"] < self.before and self.status in (None, summary["status"])


class ListCalls(Body):
    prompts: bool = False
    path: str | None = Field(default=None, description="Only the call at this step.")


class Started(BaseModel):
    run_id: str


class RunSummary(BaseModel):
    run_id: str
    name: str | None
    kind: Literal["agent", "crew", "flow"]
    status: Status
    created_at: float


class RunList(BaseModel):
    runs: list[RunSummary]


class RunView(RunSummary):
    session: str | None
    output: Any = Field(description="`raw` and `json` from an agent or crew; from a flow, what it returned.")
    error: str | None
    requests: list[HumanRequest]
    usage: UsageMetrics
    last_event_id: str


class ModelCallView(BaseModel):
    path: str
    model: str
    usage: UsageMetrics | None = Field(description="Null unless the call has finished.")
    cost: float | None
    messages: list[dict[str, Any]] | None = Field(description="For those who may inspect, while it is in memory.")


class CallList(BaseModel):
    calls: list[ModelCallView]
    cost: float | None


class Problem(BaseModel):
    message: str
    type: str
    code: str


class ErrorReply(BaseModel):
    error: Problem
