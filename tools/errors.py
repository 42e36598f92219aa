"""How the ready-made tools fail."""

from collections.abc import Iterable

from crewrt.errors import CrewrtError


class ToolError(CrewrtError):
    """A tool could not do what was asked. In a run, the model is told why and goes on."""


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "[key]")
    return text
