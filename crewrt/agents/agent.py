"""`Agent`: who works, with which model and tools."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Unpack, overload

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, model_validator

from crewrt.agents.brief import Brief
from crewrt.agents.fields import Caching, Guarded, ModelChoice, Worker, one_or_more
from crewrt.agents.loop import AgentRun
from crewrt.agents.output import AgentOutput
from crewrt.agents.placeholders import check_inputs, fill
from crewrt.agents.tools import Tools
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Message, as_messages
from crewrt.llm.model import LLM, as_llm
from crewrt.runnable import Runnable

if TYPE_CHECKING:
    from crewrt.agents.planning import PlanningConfig
    from crewrt.typed import AgentKeywords, AgentRunnable, Streams
else:  # the base is plain Runnable[AgentOutput]
    AgentRunnable, Streams = Runnable, AgentOutput


Hooks = Annotated[list[Callable[[Any], Any]], BeforeValidator(one_or_more)]

_NO_SANDBOX = "crewrt does not run code that a model writes. Give the agent a tool that calls a sandbox of yours."


class Agent(Worker, Guarded, AgentRunnable[Streams]):
    """Give it a `role`, `goal` and `backstory`, or a `name` and `instructions`. One agent serves any number of runs."""

    run_kind: ClassVar[str] = "agent"
    first_option: ClassVar[str] = "messages"
    accepted_options: ClassVar[frozenset[str]] = Runnable.accepted_options | {
        "messages",
        "response_format",
        "session",
        "llm",
        "tool_choice",
        "parallel_tool_calls",
        "max_turns",
        "execute_tools",
    }
    event_prefix: ClassVar[str] = "AgentExecution"
    not_honoured: ClassVar[Mapping[str, str | None]] = {
        "allow_code_execution": _NO_SANDBOX,
        "code_execution_mode": None,
        "multimodal": None,  # images always reach a model that takes them
    }

    role: str = ""
    goal: str = ""
    backstory: str = ""
    name: str = ""
    instructions: str | Callable[..., Any] = ""
    """Text, or a function of the run's `context`."""
    description: str = ""
    """Tells other agents when to transfer to it."""
    llm: ModelChoice = None
    """A model's name, an `LLM`, a function or an object. By default the environment decides."""
    tools: Tools = []
    mcps: Tools = []
    tool_choice: str | None = None
    """`auto`, `none`, or until the first call `required` or a tool's name."""
    parallel_tool_calls: bool | None = None
    allow_delegation: bool = False
    cache: Caching = True
    """False keeps its tool calls out of any cache."""
    cache_handler: Caching = None

    max_iter: int = Field(default=25, ge=1)
    """Tool rounds before an answer is demanded."""
    max_execution_time: float | None = Field(default=None, gt=0)
    max_retry_limit: int = Field(default=2, ge=0)
    """How often a model call is tried again after the LLM's own retries have run out."""
    max_output_retries: int = Field(default=2, ge=0)
    """How often an answer that does not match the requested structure is asked for again."""
    respect_context_window: bool = True
    response_format: type[BaseModel] | None = None
    """The structure of the answer when the agent is kicked off by itself."""

    use_system_prompt: bool = True
    system_template: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None
    inject_date: bool = False
    date_format: str = "%Y-%m-%d"

    planning: bool = False
    planning_config: Any = None
    reasoning: bool = False
    max_reasoning_attempts: int | None = Field(default=None, ge=1)

    sub_agents: list[InstanceOf[Agent]] = Field(default=[], repr=False)
    known_agents: list[InstanceOf[Agent]] = Field(default=[], repr=False)
    """Those that only a tool's `Result` transfers to. A resumed run or stored session finds them here by name."""
    allow_transfer_back: bool = True
    transfer_threshold: float | None = Field(default=None, gt=0, le=1)
    max_handoffs: int = Field(default=10, ge=0)
    escalation: Annotated[list[Any], BeforeValidator(one_or_more)] = []
    states: list[Any] = []

    before_model: Hooks = []
    after_model: Hooks = []
    before_tool: Hooks = []
    after_tool: Hooks = []

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: Agent[bool], config: Any = None, *, stream: Literal[False] = False, **fields: Unpack[AgentKeywords]
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[Literal[True]], config: Any = None, *, stream: Literal[True], **fields: Unpack[AgentKeywords]
        ) -> None: ...
        @overload
        def __init__(
            self: Agent[bool], config: Any = None, *, stream: bool, **fields: Unpack[AgentKeywords]
        ) -> None: ...
        def __init__(self, config: Any = None, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.role or self.name):
            raise ConfigurationError("An Agent needs a role (with a goal and backstory) or a name (with instructions).")
        self.planning_in_use  # noqa: B018 - refuses a config that can't work
        if self.states or self.escalation:
            from crewrt.agents.handoffs import check_steering

            check_steering(self.states, self.escalation)
        return self

    @cached_property
    def model(self) -> LLM:
        return as_llm(self.llm)

    def retry_limit(self, llm: LLM) -> int:
        """One who has set only the LLM's `max_retries` gets just that many."""
        is_overruled = "max_retries" in llm.model_fields_set and "max_retry_limit" not in self.model_fields_set
        return 0 if is_overruled else self.max_retry_limit

    @cached_property
    def planning_in_use(self) -> "PlanningConfig | None":
        if not (self.planning or self.reasoning or self.planning_config):
            return None
        from crewrt.agents.planning import PlanningConfig

        if isinstance(config := self.planning_config or {}, PlanningConfig):
            return config
        try:
            return PlanningConfig(**{"max_attempts": self.max_reasoning_attempts if self.reasoning else 1, **config})
        except TypeError as error:
            raise ConfigurationError(f"planning_config takes a PlanningConfig or its fields: {error}") from None

    @cached_property
    def event_names(self) -> dict[str, Any]:
        return {**self.source_names("agent"), "agent_id": self.id_text}

    @property
    def run_name(self) -> str:
        return self.name or self.role.strip()

    def _outline(self) -> Any:
        return [self.role, self.goal, self.backstory, self.instructions if isinstance(self.instructions, str) else ""]

    def _members(self) -> list[Worker]:
        found: list[Agent] = [self]
        for agent in found:
            found += [other for other in (*agent.sub_agents, *agent.known_agents) if other not in found]
        return [*found[1:]]

    def role_for(self, inputs: Mapping[str, Any] | None) -> str:
        return fill(self.role or self.name, inputs).strip()

    def persona(self, inputs: Mapping[str, Any] | None) -> dict[str, str]:
        return {name: fill(getattr(self, name), inputs) for name in ("role", "goal", "backstory")}

    def templates(self) -> Iterator[tuple[str, str]]:
        """Its own, and those of all that it can transfer to."""
        team: list[Agent] = [self]
        if self.sub_agents or self.known_agents:
            from crewrt.agents.handoffs import team_of

            team = team_of(self)
        for agent in team:
            for text in (agent.role, agent.goal, agent.backstory, agent.instructions):
                if isinstance(text, str) and "{" in text:
                    yield f"agent {agent.run_name!r}", text

    def plan_run(self, options: Mapping[str, Any]) -> AgentRun:
        if "messages" not in options:
            raise ConfigurationError("An agent's kickoff needs text or messages, as in kickoff('Hello').")
        inputs = options.get("inputs")
        if inputs is not None:  # chat instructions are often built from text with braces of its own
            check_inputs(self.templates(), inputs)
        output_model = options.get("response_format", self.response_format)
        if output_model is not None and not (isinstance(output_model, type) and issubclass(output_model, BaseModel)):
            raise ConfigurationError("response_format takes a pydantic model class.")
        if options.get("max_turns", 1) < 1:
            raise ConfigurationError("max_turns must be at least 1.")
        messages = as_messages(options["messages"]) if "session" not in options else _continuing(options["messages"])
        brief = Brief(
            messages, inputs, output_model=output_model, files=options.get("input_files", {}), options=options
        )
        return AgentRun(self, brief)


def _continuing(given: Any) -> list[Message]:
    """In a session, the messages may open with the results of calls that the last turn returned unrun."""
    opening = takewhile(lambda message: isinstance(message, Mapping) and message.get("role") == "tool", given)
    if not (calls := [{"id": message.get("tool_call_id")} for message in opening]):
        return as_messages(given)
    return as_messages([{"role": "assistant", "tool_calls": calls}, *given])[1:]


class LiteAgent(Agent):
    """CrewAI's name for an agent that is kicked off by itself. Only its events differ."""

    event_prefix: ClassVar[str] = "LiteAgentExecution"

    max_iter: int = Field(default=15, ge=1, alias="max_iterations")

    if TYPE_CHECKING:

        def __init__(
            self, config: Any = None, *, max_iterations: int = 15, stream: bool = False, **fields: Unpack[AgentKeywords]
        ) -> None: ...


BaseAgent = Agent
LiteAgentOutput = AgentOutput
