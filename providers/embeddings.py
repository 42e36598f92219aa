"""Embeddings from any endpoint that speaks OpenAI's protocol."""

import asyncio
import json
import os
from itertools import count
from typing import Any

from yarl import URL

from crewrt.errors import ConfigurationError, LLMConnectionError, LLMError
from crewrt.llm.registry import CHAT, VENDORS, vendor_named
from crewrt.llm.retries import delay_after
from crewrt.providers.bodies import read_body
from crewrt.providers.failures import provider_error
from crewrt.providers.transport import Endpoint, TransportError
from crewrt.threads import in_thread

_DEFAULT_MODELS = {"openai": "text-embedding-3-small", "mistral": "mistral-embed", "ollama": "nomic-embed-text"}
_ALIASES = {"model_name": "model", "api_base": "base_url", "url": "base_url", "default_headers": "headers"}
_SETTINGS = {"model", "base_url", "api_key", "dimensions", "headers", "organization_id", "timeout", "max_retries"}


class EmbeddingsEndpoint:
    def __init__(self, provider: str, config: dict[str, Any]) -> None:
        vendor = vendor_named(provider)
        if vendor is None or vendor.provider != CHAT:
            known = ", ".join(name for name, each in VENDORS.items() if each.provider == CHAT)
            raise ConfigurationError(
                f"There is no embedder provider {provider!r}. Use local, custom or one of {known}. Any endpoint that "
                "speaks OpenAI's protocol works as {'provider': 'openai', 'config': {'base_url': ..., 'model': ...}}."
            )
        config = {_ALIASES.get(name, name): value for name, value in config.items() if value is not None}
        for name in config.keys() - _SETTINGS:
            raise ConfigurationError(f"An embedder's config has no {name!r}. It takes {', '.join(sorted(_SETTINGS))}.")
        if not (model := config.get("model") or _DEFAULT_MODELS.get(vendor.name)):
            raise ConfigurationError(f"The {provider} embedder needs a model: config={{'model': ...}}.")
        self._vendor, self._config = vendor, config
        self._body = {"model": model, **({"dimensions": config["dimensions"]} if "dimensions" in config else {})}
        self.name = "/".join(map(str, [vendor.name, *self._body.values()]))
        self._key_hint = f"the embedder's api_key or {vendor.key_variables[0]}"
        self._endpoint: Endpoint | None = None
        self._key = ""

    def _connect(self) -> Endpoint:
        """On first use, as a program may load its environment after it has defined its crews."""
        vendor, config = self._vendor, self._config
        base = URL(config.get("base_url") or _variable(vendor.url_variables) or vendor.base_url)
        if base.scheme not in ("http", "https") or not base.host:
            raise ConfigurationError(f"The base_url of the embedder {self.name} must start with http:// or https://.")
        path = base.path.rstrip("/").removesuffix("/embeddings")
        if vendor.name == "ollama":  # CrewAI programs name its own API, which is another protocol
            path = path.removesuffix("/embed").removesuffix("/api").removesuffix("/v1") + "/v1"
        self._key = (config.get("api_key") or _variable(vendor.key_variables)).strip()
        if not self._key and vendor.needs_key and base.host == URL(vendor.base_url).host:
            raise ConfigurationError(f"The embedder {self.name} needs an API key. Set {self._key_hint}.")
        headers = {"Content-Type": "application/json", "User-Agent": "crewrt"}
        if self._key and not base.user:
            headers["Authorization"] = f"Bearer {self._key}"
        if "organization_id" in config:
            headers["OpenAI-Organization"] = config["organization_id"]
        headers |= config.get("headers", {})
        if not all(name.isprintable() and value.isprintable() for name, value in headers.items()):
            raise ConfigurationError(f"A key or header holds a line break or the like. Check {self._key_hint}.")
        return Endpoint(base.with_path(f"{path}/embeddings").with_query(base.query), headers, config.get("timeout", 60))

    async def __call__(self, texts: list[str]) -> list[list[float]]:
        endpoint = self._endpoint = self._endpoint or self._connect()
        body = json.dumps({**self._body, "input": texts}).encode()
        failures = count()
        while True:
            try:
                return await self._post(endpoint, body)
            except LLMError as error:
                if len(self._key) >= 8:
                    error.args = (str(error).replace(self._key, "***"),)
                delay = delay_after(error, next(failures), tries=self._config.get("max_retries", 2) + 1, rounds=1)
                if delay is None:
                    raise
            await asyncio.sleep(delay)

    async def _post(self, endpoint: Endpoint, body: bytes) -> list[list[float]]:
        who = f"The embedder {self.name}"
        try:
            with await endpoint.post(body) as response:
                reply = await in_thread(_parse, await read_body(response.content, response.status, who))
        except TransportError as error:
            problem = f"{who} could not be reached ({type(error).__name__}). Check its base_url and the network."
            raise LLMConnectionError(problem, retryable=True) from None
        if response.status >= 300 or (isinstance(reply, dict) and reply.get("error")):
            raise provider_error(who, response.status, response.headers, reply, self._key_hint)
        try:
            return [item["embedding"] for item in sorted(reply["data"], key=lambda item: item.get("index", 0))]
        except (AttributeError, KeyError, TypeError):
            raise LLMError(f"{who} answered without embeddings. Check that base_url speaks OpenAI's API.") from None


def _variable(names: tuple[str, ...]) -> str:
    return next((value for name in names if (value := os.environ.get(name))), "")


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
