"""Embeddings from any endpoint that speaks OpenAI's protocol."""

import asyncio
from functools import cached_property
from itertools import count
from typing import Any

from pydantic_core import to_json

from crewrt.errors import ConfigurationError, LLMError
from crewrt.llm.model import LLM
from crewrt.llm.registry import CHAT, VENDORS, vendor_named
from crewrt.llm.retries import delay_after
from crewrt.providers.failures import provider_error
from crewrt.providers.remote import Remote
from crewrt.providers.replies import json_or_text, read_body
from crewrt.providers.transport import Endpoint, TransportError
from crewrt.threads import in_thread

_DEFAULT_MODELS = {"openai": "text-embedding-3-small", "mistral": "mistral-embed", "ollama": "nomic-embed-text"}
_ALIASES = {"model_name": "model", "api_base": "base_url", "url": "base_url", "default_headers": "headers"}
_AS_ON_AN_LLM = {"base_url", "api_key", "timeout", "total_timeout", "max_retries"}
_SETTINGS = {"model", "dimensions", "headers", "organization_id", *_AS_ON_AN_LLM}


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
        settings = {
            "timeout": 60,
            "total_timeout": 600,
            **{name: config[name] for name in _AS_ON_AN_LLM & config.keys()},
        }
        self._llm = LLM(f"{vendor.name}/{model}", default_headers=config.get("headers", {}), **settings)
        self._vendor, self._organization = vendor, config.get("organization_id")
        self._body = {"model": model, **({"dimensions": config["dimensions"]} if "dimensions" in config else {})}
        self.name = "/".join(map(str, [vendor.name, *self._body.values()]))

    @cached_property
    def _remote(self) -> Remote:
        """On first use, as a program may load its environment after it has defined its crews."""
        return Remote(self._llm, self._vendor)

    @cached_property
    def _endpoint(self) -> Endpoint:
        base, key = self._remote.base, self._remote.key
        path = base.path.rstrip("/").removesuffix("/embeddings")
        if self._vendor.name == "ollama":  # CrewAI programs name its own API, which is another protocol
            path = path.removesuffix("/embed").removesuffix("/api").removesuffix("/v1") + "/v1"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if self._organization:
            headers["OpenAI-Organization"] = self._organization
        return self._remote.endpoint(base.with_path(f"{path}/embeddings", keep_query=True), headers)

    async def __call__(self, texts: list[str]) -> list[list[float]]:
        endpoint, body, failures = self._endpoint, to_json({**self._body, "input": texts}), count()
        while True:
            try:
                return await self._post(endpoint, body)
            except LLMError as error:
                self._remote.scrub(error)
                delay = delay_after(error, next(failures), tries=self._llm.max_retries + 1, rounds=1)
                if delay is None:
                    raise error from None
            await asyncio.sleep(delay)

    async def _post(self, endpoint: Endpoint, body: bytes) -> list[list[float]]:
        who = f"The embedder {self.name}"
        try:
            with await endpoint.post(body) as response:
                reply = await in_thread(json_or_text, await read_body(response, who))
        except TransportError as error:
            raise self._remote.connection_error(self._llm.model, error) from None
        if response.status >= 300 or (isinstance(reply, dict) and reply.get("error")):
            raise provider_error(who, response.status, response.headers, reply, self._remote.key_hint)
        try:
            return [item["embedding"] for item in sorted(reply["data"], key=lambda item: item.get("index", 0))]
        except AttributeError, KeyError, TypeError:
            raise LLMError(f"{who} answered without embeddings. Check that base_url speaks OpenAI's API.") from None
