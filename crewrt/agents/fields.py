"""The fields that agents share with crews, and with tasks."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from crewrt.agents.cache import check_caching
from crewrt.definition import Identified
from crewrt.errors import ConfigurationError
from crewrt.files import file_refs
from crewrt.llm.budgets import Budget
from crewrt.llm.model import LLM, as_llm
from crewrt.llm.rates import RateLimiter
from crewrt.runnable import as_checkpoint

if TYPE_CHECKING:
    from crewrt.knowledge.knowledge import Knowledge
    from crewrt.knowledge.waiting import Write
MOST_INDEXES = 32
"""Of one agent's sources, each with another crew's embedder."""


def one_or_more(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _check_model(given: Any) -> Any:
    if given is not None and not isinstance(given, str):  # a name may still be registered later
        as_llm(given)
    return given


def _check_guardrails(given: Any) -> list[Any]:
    chain = one_or_more(given)
    if not all(callable(each) or isinstance(each, str) or hasattr(each, "description") for each in chain):
        raise ConfigurationError("A guardrail is a function of the output, or a rule in plain language.")
    return chain


def _check_memory(given: Any) -> Any:
    if isinstance(given, bool | None):
        return given
    from crewrt.memory import MemoryScope

    if not isinstance(given, MemoryScope):
        raise ConfigurationError("memory takes True, a Memory or one of its scopes.")
    return given


def _check_knowledge(given: Any) -> Any:
    from crewrt.knowledge.knowledge import Knowledge

    if not isinstance(given, Knowledge | None):
        raise ConfigurationError("knowledge takes a Knowledge. A list of sources goes in knowledge_sources.")
    return given


def _check_sources(given: Any) -> Any:
    if not given:
        return []
    from crewrt.knowledge.knowledge import check_sources

    return check_sources(given)


def _as_embedder(given: Any) -> Any:
    from crewrt.knowledge.embedders import as_embedder

    return as_embedder(given)


def _as_knowledge_config(given: Any) -> Any:
    from crewrt.knowledge.knowledge import KnowledgeConfig

    if not isinstance(given, KnowledgeConfig | Mapping | None):
        raise ConfigurationError("knowledge_config takes a KnowledgeConfig or its fields.")
    return KnowledgeConfig(**given) if isinstance(given, Mapping) else given


ModelChoice = Annotated[Any, AfterValidator(_check_model), Field(repr=False, exclude=True)]
Caching = Annotated[Any, AfterValidator(check_caching), Field(repr=False)]
InputFiles = Annotated[dict[str, Any], BeforeValidator(file_refs), Field(repr=False)]
Callback = Annotated[Callable[..., Any] | None, Field(repr=False)]


class Worker(Identified):
    """What agents and crews have in common."""

    verbose: Annotated[bool, BeforeValidator(lambda level: level > 0 if type(level) is int else level)] = False
    streaming: bool = Field(default=False, alias="stream")
    """Given as `stream=True`: kickoff then returns what `stream()` would."""
    checkpoint: Annotated[Any, BeforeValidator(as_checkpoint)] = None
    confirmation_handler: Callback = None
    """Answers approvals: `handler(tool_name, arguments, message)`."""
    human_input_provider: Any = Field(default=None, repr=False)
    """Answers any request: `provider(request)`, or an object with `request_feedback(request)`."""
    step_callback: Callback = None
    function_calling_llm: ModelChoice = None
    """Picks the tool calls, while `llm` writes the answer."""
    max_rpm: Annotated[int, Field(ge=1)] | InstanceOf[RateLimiter] | None = None
    """Requests a minute over all its runs."""
    budget: InstanceOf[Budget] | None = None
    memory: Annotated[Any, AfterValidator(_check_memory)] = Field(default=False, repr=False)
    """True lasts for one run, unless kickoff names a `memory_scope`. A `Memory` lasts across runs."""
    knowledge: Annotated[Any, AfterValidator(_check_knowledge)] = Field(default=None, repr=False)
    knowledge_sources: Annotated[Any, AfterValidator(_check_sources)] = Field(default=(), repr=False)
    knowledge_config: Annotated[Any, AfterValidator(_as_knowledge_config)] = Field(default=None, repr=False)
    embedder: Annotated[Any, AfterValidator(_as_embedder)] = Field(default=None, repr=False, exclude=True)
    """For `knowledge_sources` and `memory=True`. A `Knowledge` or `Memory` has its own."""

    @property
    def retrieves(self) -> bool:
        return bool(self.memory or self.knowledge or self.knowledge_sources)

    def knowledge_for(self, crew: Worker | None) -> "list[Knowledge]":
        """Its sources are indexed with its own embedder, or else with the crew's."""
        given = [self.knowledge] if self.knowledge else []
        if not self.knowledge_sources:
            return given
        from crewrt.knowledge.knowledge import Knowledge

        embedder = self.embedder or (crew.embedder if crew else None)
        name, indexed = embedder.identity if embedder else None, self._indexed
        if name not in indexed and len(indexed) >= MOST_INDEXES:
            indexed.pop(next(iter(indexed)), None)
        own = indexed.get(name) or indexed.setdefault(name, Knowledge(embedder=embedder))
        own.sources = self.knowledge_sources
        return [*given, own]

    @cached_property
    def _indexed(self) -> "dict[object, Knowledge]":
        return {}

    def reset_memories(self, command_type: str = "all", *, scope: Any = None) -> "Write[Any]":
        """Clear `memory`, `knowledge`, `agent_knowledge` or `all`; with a `scope`, only that scope's memory."""
        from crewrt.agents.memories import reset

        return reset(self, self._members(), command_type, scope)

    def _members(self) -> list[Worker]:
        """The agents that work under it."""
        return []

    @cached_property
    def tool_model(self) -> LLM | None:
        return None if self.function_calling_llm is None else as_llm(self.function_calling_llm)

    @cached_property
    def limiter(self) -> RateLimiter | None:
        return RateLimiter(self.max_rpm) if isinstance(self.max_rpm, int) else self.max_rpm


class Guarded(Identified):
    """What agents and tasks have in common."""

    guardrail: Annotated[Any, AfterValidator(lambda given: _check_guardrails(given) and given)] = None
    guardrails: Annotated[list[Any], BeforeValidator(_check_guardrails)] = []
    """A chain, which runs after `guardrail`."""
    guardrail_max_retries: int = Field(default=3, ge=0, alias="max_retries")
    input_files: InputFiles = {}

    @property
    def guardrail_chain(self) -> list[tuple[Any, int]]:
        if not (self.guardrail or self.guardrails):
            return []
        first = one_or_more(self.guardrail or None)
        chain = [*first, *(each for each in self.guardrails if each not in first)]
        return [(each, self.guardrail_max_retries) for each in chain]
