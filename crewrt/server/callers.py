"""Who is asking, what is theirs, and how they are told no."""

from dataclasses import KW_ONLY, dataclass, field
from hashlib import sha256
from typing import Any

from crewrt.errors import ConfigurationError, CrewrtError


@dataclass(frozen=True, slots=True)
class Caller:
    """What `authenticate(request)` returns."""

    id: str | int
    context: Any = field(default=None, repr=False)
    """The `context` of the runs that they start or resume."""
    _: KW_ONLY
    may_approve: bool = False
    may_inspect: bool = False
    """They see prompts, flow state and the text of errors."""

    def __post_init__(self) -> None:
        if self.id is None or self.id == "":  # or all who are unknown would be one user
            raise ConfigurationError("A Caller needs an id. To refuse a request, return None from authenticate.")
        if not (isinstance(self.may_approve, bool) and isinstance(self.may_inspect, bool)):
            raise ConfigurationError("A Caller's may_approve and may_inspect are True or False.")

    @property
    def owner(self) -> str | None:
        """None for the operator, who reaches everyone's runs."""
        return None if self is OPERATOR else str(self.id)


OPERATOR = Caller("operator", may_approve=True, may_inspect=True)
"""The holder of the bearer token, or anyone on loopback when nothing guards the server."""


def prefix_of(owner: str | None) -> str:
    """It begins the id of each run and session of theirs, so any store finds and fences them by id alone."""
    return "" if owner is None else sha256(owner.encode(errors="surrogatepass")).hexdigest()[:20] + "-"


class Refusal(CrewrtError):
    """An HTTP error whose message a client may read."""

    def __init__(self, status: int, code: str, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": code, "code": code, **details}}
