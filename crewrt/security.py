"""Stable identities for agents, tasks and crews, which their events carry."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self
from uuid import NAMESPACE_URL, UUID, uuid4, uuid5


@dataclass(frozen=True)
class Fingerprint:
    uuid_str: str = field(default_factory=lambda: str(uuid4()))
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def generate(cls, seed: str | None = None, metadata: dict[str, Any] | None = None) -> Self:
        """The same seed gives the same id in any process."""
        return cls(str(uuid5(NAMESPACE_URL, f"crewrt:{seed}") if seed else uuid4()), metadata=dict(metadata or {}))

    @property
    def uuid(self) -> UUID:
        return UUID(self.uuid_str)

    def __str__(self) -> str:
        return self.uuid_str


@dataclass(frozen=True, init=False)
class SecurityConfig:
    fingerprint: Fingerprint

    def __init__(self, fingerprint: Fingerprint | str | None = None) -> None:
        """Text is taken as a seed."""
        known = fingerprint if isinstance(fingerprint, Fingerprint) else Fingerprint.generate(fingerprint)
        object.__setattr__(self, "fingerprint", known)
