"""Who may use a server, and how much of it."""

from collections.abc import Callable
from ipaddress import ip_address
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from crewrt.definition import Definition
from crewrt.errors import ConfigurationError


class ServerSettings(Definition):
    model_config = ConfigDict(extra="forbid")  # a misspelt guard must not be ignored

    token: str | None = Field(default=None, min_length=1, repr=False)
    """The operator's bearer token."""
    authenticate: Callable[..., Any] | None = None
    """Takes the request, and returns a `Caller` or None."""
    context_for: Callable[..., Any] | None = None
    """Takes an owner's id, and returns their context, for a run that goes on without a request from them."""
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []
    inspector: bool = True
    fleet: Any = None
    """A `crewrt.distributed.Fleet`, whose workers then do the runs."""

    max_body_bytes: int = Field(default=4 * 2**20, ge=1)
    max_body_values: int = Field(default=100_000, ge=1)
    """JSON values in a body. Each takes far more memory and time than its few bytes."""
    max_runs: int = Field(default=2_000, ge=1)
    """Runs at once."""
    max_retained: int = Field(default=2_000, ge=1)
    """Runs that are kept in memory after they have ended or paused."""
    max_retained_bytes: int = Field(default=256 * 2**20, ge=1)
    max_sessions: int = Field(default=10_000, ge=1)
    """Sessions in memory. Stored ones don't count."""
    max_session_bytes: int = Field(default=256 * 2**20, ge=1)
    """What all of those hold."""
    heartbeat_seconds: float = Field(default=15, gt=0)
    drain_seconds: float = Field(default=8, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for host in self.allowed_hosts:
            self.check_reach(host)
        if "*" in self.allowed_origins and not self.token:
            raise ConfigurationError("With allowed_origins=['*'] any web page could start runs. Name the origins.")
        return self

    @property
    def is_guarded(self) -> bool:
        return bool(self.token or self.authenticate)

    def check_reach(self, host: str) -> None:
        if not (self.is_guarded or is_loopback(host)):
            raise ConfigurationError(
                f"Other machines can reach {host!r}, so the server must know who is calling. "
                "Set a token (CREWRT_TOKEN), or give it an authenticate(request) function."
            )


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
