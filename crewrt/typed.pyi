"""What type checkers are told beyond what the classes can say themselves. Nothing here exists at run time.

A checker reads a pydantic constructor off the stored fields, so it misses aliases, `config=` and what validators
convert. The keywords are listed here instead, and a test keeps them in step with the fields.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Generic, Literal, Never, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from pydantic import BaseModel, SecretStr

from crewrt.agents.agent import Agent
from crewrt.agents.cache import InMemoryToolCache
from crewrt.agents.handoffs import Escalation, State
from crewrt.agents.output import AgentOutput, AgentStep
from crewrt.agents.planning import PlanningConfig
from crewrt.agents.tools import StructuredTool
from crewrt.batch import BatchOutput
from crewrt.crews.crew import Process
from crewrt.crews.output import CrewOutput, TaskOutput
from crewrt.crews.task import Task
from crewrt.errors import HumanFeedbackPending
from crewrt.hooks import LLMCallHookContext, ToolCallHookContext
from crewrt.knowledge.knowledge import Knowledge, KnowledgeConfig
from crewrt.llm.budgets import Budget
from crewrt.llm.rates import RateLimiter
from crewrt.memory import MemoryScope
from crewrt.runnable import Answers, KickoffOptions, Runnable, SharedOptions
from crewrt.runtime.stream import BlockingStream, RunStream
from crewrt.security import SecurityConfig
from crewrt.state.config import CheckpointConfig

Streams = TypeVar("Streams", bound=bool, default=bool, covariant=True)
"""`Literal[True]` on an agent or crew that was made with `stream=True`.

Where a checker has lost it, as after `isinstance` or `Crew(**fields)`, the `Never` overloads keep it from assuming so.
"""

type _Path = str | PathLike[str]
type _Saved = str | HumanFeedbackPending
type _ModelHook = Callable[[LLMCallHookContext], object]
type _ToolHook = Callable[[ToolCallHookContext], object]

class _Identified(TypedDict, total=False):
    id: UUID | str
    security_config: SecurityConfig | None
    input_files: Mapping[str, Any] | None

class _Worker(_Identified, total=False):
    name: str
    verbose: bool | int
    checkpoint: CheckpointConfig | bool | None
    confirmation_handler: Callable[..., object] | None
    human_input_provider: Any
    step_callback: Callable[[AgentStep], object] | None
    function_calling_llm: Any
    max_rpm: int | RateLimiter | None
    budget: Budget | None
    cache: InMemoryToolCache | bool | None
    planning: bool
    memory: MemoryScope | bool | None
    knowledge: Knowledge | None
    knowledge_sources: Sequence[Any] | None
    knowledge_config: KnowledgeConfig | Mapping[str, Any] | None
    embedder: Any

class _Guarded(_Identified, total=False):
    tools: Sequence[Any] | None
    guardrail: Any
    guardrails: Any
    guardrail_max_retries: int
    max_retries: int

class AgentKeywords(_Worker, _Guarded, total=False):
    role: str
    goal: str
    backstory: str
    instructions: str | Callable[..., object]
    description: str
    llm: Any
    mcps: Sequence[Any] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    allow_delegation: bool
    cache_handler: InMemoryToolCache | bool | None
    max_iter: int
    max_execution_time: float | None
    max_retry_limit: int
    max_output_retries: int
    respect_context_window: bool
    response_format: type[BaseModel] | None
    use_system_prompt: bool
    system_template: str | None
    prompt_template: str | None
    response_template: str | None
    inject_date: bool
    date_format: str
    planning_config: PlanningConfig | Mapping[str, Any] | None
    reasoning: bool
    max_reasoning_attempts: int | None
    sub_agents: Sequence[Agent]
    known_agents: Sequence[Agent]
    allow_transfer_back: bool
    transfer_threshold: float | None
    max_handoffs: int
    escalation: Escalation | Sequence[Escalation] | None
    states: Sequence[State]
    before_model: _ModelHook | Sequence[_ModelHook] | None
    after_model: _ModelHook | Sequence[_ModelHook] | None
    before_tool: _ToolHook | Sequence[_ToolHook] | None
    after_tool: _ToolHook | Sequence[_ToolHook] | None
    allow_code_execution: bool
    code_execution_mode: str
    multimodal: bool

class TaskKeywords(_Guarded, total=False):
    description: str
    expected_output: str
    name: str | None
    agent: Agent | None
    context: Sequence[Task] | None
    async_execution: bool
    markdown: bool
    allow_crewai_trigger_context: bool | None
    output_pydantic: type[BaseModel] | None
    response_model: type[BaseModel] | None
    output_json: type[BaseModel] | None
    output_converter: Callable[[str], object] | None
    converter_cls: type[Any] | None
    output_file: _Path | None
    create_directory: bool
    human_input: bool
    callback: Callable[[TaskOutput], object] | None

class CrewKeywords(_Worker, total=False):
    agents: Sequence[Agent]
    tasks: Sequence[Task]
    process: Process | Literal["sequential", "hierarchical"]
    manager_llm: Any
    manager_agent: Agent | None
    max_delegation_depth: int
    planning_llm: Any
    output_log_file: _Path | bool | None
    task_execution_output_json_files: Sequence[_Path] | None
    task_callback: Callable[[TaskOutput], object] | None
    before_kickoff_callbacks: Sequence[Callable[..., object]]
    after_kickoff_callbacks: Sequence[Callable[[CrewOutput], object]]
    share_crew: bool
    tracing: bool
    full_output: bool

class LLMKeywords(TypedDict, total=False):
    base_url: str | None
    api_base: str | None
    endpoint: str | None
    azure_endpoint: str | None
    api_key: str | SecretStr | None
    api: Literal["completions", "responses"]
    api_version: str | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    max_completion_tokens: int | None
    stop: Sequence[str] | None
    seed: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    reasoning_effort: str | None
    thinking: Mapping[str, Any] | None
    response_format: type[BaseModel] | dict[str, Any] | None
    stream: bool
    can_stream: bool
    context_window: int | None
    context_window_size: int | None
    vision: bool | None
    timeout: float | None
    total_timeout: float | None
    max_retries: int
    default_headers: Mapping[str, str | SecretStr]
    extra_headers: Mapping[str, str | SecretStr]
    extra_body: Mapping[str, Any]
    additional_params: Mapping[str, Any]
    prompt_caching: bool | Literal["5m", "1h"] | None
    max_rpm: int | RateLimiter | None
    max_tpm: int | RateLimiter | None
    environment: Mapping[str, str | SecretStr] | None
    fallbacks: Sequence[Any]

class FunctionTool[**P, R](StructuredTool):
    """A tool that is called like the function it was made of."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

class StructuredOutput[Model: BaseModel](AgentOutput):
    """The output of a run that was given a `response_format`."""

    pydantic: Model

class AgentRunnable(Runnable[AgentOutput], Generic[Streams]):
    @overload
    async def kickoff(self: AgentRunnable[Never], *args: Any, **options: Any) -> AgentOutput: ...  # type: ignore[overload-overlap]
    @overload
    async def kickoff(  # type: ignore[overload-overlap]
        self: AgentRunnable[Literal[True]], first: Any = None, /, **options: Unpack[KickoffOptions]
    ) -> RunStream[AgentOutput]: ...
    @overload
    async def kickoff[Model: BaseModel](
        self, first: Any = None, /, *, response_format: type[Model], **options: Any
    ) -> StructuredOutput[Model]: ...
    @overload
    async def kickoff(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> AgentOutput: ...
    kickoff_async = kickoff
    akickoff = kickoff
    @overload
    def kickoff_sync(self: AgentRunnable[Never], *args: Any, **options: Any) -> AgentOutput: ...  # type: ignore[overload-overlap]
    @overload
    def kickoff_sync(  # type: ignore[overload-overlap]
        self: AgentRunnable[Literal[True]], first: Any = None, /, **options: Unpack[KickoffOptions]
    ) -> BlockingStream[AgentOutput]: ...
    @overload
    def kickoff_sync[Model: BaseModel](
        self, first: Any = None, /, *, response_format: type[Model], **options: Any
    ) -> StructuredOutput[Model]: ...
    @overload
    def kickoff_sync(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> AgentOutput: ...
    @overload
    def stream[Model: BaseModel](
        self, first: Any = None, /, *, response_format: type[Model], **options: Any
    ) -> RunStream[StructuredOutput[Model]]: ...
    @overload
    def stream(
        self, first: Any = None, /, *, drafts: bool = False, **options: Unpack[KickoffOptions]
    ) -> RunStream[AgentOutput]: ...
    @overload
    async def kickoff_for_each[Model: BaseModel](
        self, inputs: Iterable[Any], *, response_format: type[Model], **options: Any
    ) -> BatchOutput[StructuredOutput[Model]]: ...
    @overload
    async def kickoff_for_each(
        self,
        inputs: Iterable[Any],
        *,
        max_concurrency: int = 16,
        return_exceptions: bool = False,
        resume: bool = False,
        **options: Unpack[SharedOptions],
    ) -> BatchOutput[AgentOutput]: ...
    @overload
    async def resume(self: AgentRunnable[Never], *args: Any, **options: Any) -> AgentOutput: ...
    @overload
    async def resume(
        self: AgentRunnable[Literal[True]], run: _Saved, answers: Answers | None = None, **options: Any
    ) -> RunStream[AgentOutput]: ...
    @overload
    async def resume[Model: BaseModel](
        self, run: _Saved, answers: Answers | None = None, *, response_format: type[Model], **options: Any
    ) -> StructuredOutput[Model]: ...
    @overload
    async def resume(self, run: _Saved, answers: Answers | None = None, **options: Any) -> AgentOutput: ...

class CrewRunnable(Runnable[CrewOutput], Generic[Streams]):
    @overload
    async def kickoff(self: CrewRunnable[Never], *args: Any, **options: Any) -> CrewOutput: ...  # type: ignore[overload-overlap]
    @overload
    async def kickoff(  # type: ignore[overload-overlap]
        self: CrewRunnable[Literal[True]], first: Any = None, /, **options: Unpack[KickoffOptions]
    ) -> RunStream[CrewOutput]: ...
    @overload
    async def kickoff(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> CrewOutput: ...
    kickoff_async = kickoff
    akickoff = kickoff
    @overload
    def kickoff_sync(self: CrewRunnable[Never], *args: Any, **options: Any) -> CrewOutput: ...  # type: ignore[overload-overlap]
    @overload
    def kickoff_sync(  # type: ignore[overload-overlap]
        self: CrewRunnable[Literal[True]], first: Any = None, /, **options: Unpack[KickoffOptions]
    ) -> BlockingStream[CrewOutput]: ...
    @overload
    def kickoff_sync(self, first: Any = None, /, **options: Unpack[KickoffOptions]) -> CrewOutput: ...
    @overload
    async def resume(self: CrewRunnable[Never], *args: Any, **options: Any) -> CrewOutput: ...
    @overload
    async def resume(
        self: CrewRunnable[Literal[True]], run: _Saved, answers: Answers | None = None, **options: Any
    ) -> RunStream[CrewOutput]: ...
    @overload
    async def resume(self, run: _Saved, answers: Answers | None = None, **options: Any) -> CrewOutput: ...
