"""The keys of web services, set once for the process."""

import os

from crewrt.errors import ConfigurationError

VARIABLES = {"serper": "SERPER_API_KEY", "firecrawl": "FIRECRAWL_API_KEY"}

_keys: dict[str, str | None] = {}


def set_api_key(service: str, key: str | None) -> None:
    """Set the key for each tool that has none of its own. None goes back to the environment's."""
    _keys[_known(service)] = key


def get_api_key(service: str) -> str | None:
    service = _known(service)
    return _keys.get(service) or os.environ.get(VARIABLES[service]) or None


def _known(service: str) -> str:
    if service.lower() not in VARIABLES:  # not quoted, since swapped arguments would put a key here
        raise ConfigurationError(f"The first argument names the service: one of {list(VARIABLES)}.")
    return service.lower()
