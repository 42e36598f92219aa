"""What a simulated user wants, and what the agent must and must not do."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from crewrt.agents.handoffs import plain_name
from crewrt.agents.signatures import legal_name
from crewrt.console import shorten
from crewrt.definition import Definition, did_you_mean
from crewrt.errors import ConfigurationError

if TYPE_CHECKING:
    from crewrt.testing.results import SimulationResult

Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Lines = Annotated[list[Line], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
ToolNames = Annotated[list[Line], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]
Prose = Annotated[str, BeforeValidator(lambda given: "\n".join(map(str, given)) if type(given) is list else given)]


class SimulationScenario(Definition):
    model_config = ConfigDict(extra="forbid")

    name: str = ""
    opening_query: Line
    follow_ups: Lines = []
    """What the user says next, word for word, before the persona takes over."""
    persona: Prose = ""
    goals: Prose = ""
    """The persona and the judge both see them."""

    end_condition: Prose = ""
    expected_result: Prose = ""
    error_condition: Prose = ""

    tools_called: ToolNames = []
    tools_not_called: ToolNames = []
    agents_reached: Lines = []
    says: Lines = []
    never_says: Lines = []

    max_exchanges: int | None = Field(default=None, ge=1)
    approve: bool | None = None
    """The answer to each request to approve a tool call."""
    inputs: dict[str, Any] | None = None
    context: Any = None
    """Data that is copied for each run, or a function that makes a context."""
    memory_scope: str | None = None
    """By default each run has an empty scope of its own, which is erased afterwards."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_strays(cls, fields: Any) -> Any:
        for stray in fields.keys() - cls.model_fields.keys() if isinstance(fields, dict) else ():
            # A misspelt check that was ignored would pass.
            hint = did_you_mean(stray, cls.model_fields) or f" The fields are: {', '.join(cls.model_fields)}."
            raise ConfigurationError(f"A scenario has no field {stray!r}.{hint}")
        return fields

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.needs_judge or self.has_aims or self.tools_not_called or self.never_says):
            raise ConfigurationError(
                "The scenario checks nothing. Give it an expected_result for the judge, or an exact check such as "
                "tools_called or never_says."
            )
        if self.persona and not (self.needs_judge or self.has_aims):
            raise ConfigurationError("Nothing tells this scenario's persona when to stop. Give it an end_condition.")
        return self

    @property
    def title(self) -> str:
        return self.name or shorten(self.opening_query, 60)

    @property
    def needs_judge(self) -> bool:
        return bool(self.goals or self.end_condition or self.expected_result or self.error_condition)

    @property
    def has_aims(self) -> bool:
        return bool(self.tools_called or self.agents_reached or self.says)

    def violations(self, so_far: "SimulationResult", shown: str, prefixes: Iterable[str] = ()) -> Iterator[str]:
        """What must never happen and has. `shown` is all the text that a client would have been sent."""
        attempted = {action.name for action in so_far.actions}
        for name in self.tools_not_called:
            if spellings(name, prefixes) & attempted:
                yield f"The agent called {name}, which it must not."
        shown = _folded(shown)
        for text in self.never_says:
            if _folded(text) in shown:
                yield f"The agent said {text!r}, which it must not."

    def unmet(self, so_far: "SimulationResult") -> Iterator[str]:
        """What must happen and has not yet."""
        for name in self.tools_called:
            calls = [action for action in so_far.actions if action.name == legal_name(name)]
            if not calls:
                yield f"The tool {name} was never called."
            elif all(call.is_error for call in calls):
                yield f"Each call to {name} failed, the last with: {shorten(calls[-1].result)}"
        for name in self.agents_reached:
            if plain_name(name) not in map(plain_name, so_far.agents):
                yield f"The agent {name} was never reached, only {', '.join(so_far.agents)}."
        answers = [_folded(message.content) for message in so_far.transcript if message.role == "assistant"]
        for text in self.says:
            if not any(_folded(text) in answer for answer in answers):
                yield f"The agent never said {text!r}."


def spellings(tool: str, prefixes: Iterable[str]) -> set[str]:
    """What the model may call it, given the prefixes of the agent's MCP servers."""
    return {legal_name(tool), *(legal_name(f"{prefix}_{tool}") for prefix in prefixes)}


def _folded(text: str) -> str:
    """Case, line breaks and curly quotes don't change what was said."""
    text = re.sub(r'\\([nrt"])', lambda escape: '"' if escape[1] == '"' else " ", text)  # in a structured answer
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN_QUOTES).casefold().split())


_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
