"""What the wire protocols share: keys, one request, and reading its reply whole or as it arrives."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import aiohttp
from multidict import CIMultiDict
from pydantic_core import PydanticSerializationError, to_json
from yarl import URL

from crewrt.errors import LLMConfigurationError, LLMConnectionError, LLMError
from crewrt.llm.messages import Listener, Reply, Request, Schema, text_of
from crewrt.llm.model import LLM, without_secrets
from crewrt.llm.registry import Vendor
from crewrt.llm.schemas import schema_of
from crewrt.providers.bodies import LARGEST_STREAM, read_body, too_large
from crewrt.providers.failures import ErrorInReply, provider_error
from crewrt.providers.sse import EventReader, parse_json
from crewrt.providers.transport import Endpoint, Exchange, TransportError
from crewrt.usage import UsageMetrics

RACING = 2_000
"""Past this many chunks a second, a read for each would cost more than all the work on them."""
GATHER_SECONDS = 0.001

_GROUPS = ("generationConfig", "reasoning", "text", "output_config")
_MASKED_KEY = re.compile(r"[\w-]{0,200}\*{3,}[\w-]*")
_REFUSES_SCHEMA = re.compile(
    r"response_format|output_config|output format|structured output|schema|text\.format|response mime type|json mode",
    re.IGNORECASE,
)


class Assembler(ABC):
    """Builds one reply from a whole body, or from the events of a stream."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.complete = False
        """The reply has been marked as finished."""
        self.closed = False
        """No more events will come."""

    @abstractmethod
    def read_body(self, body: Any) -> None: ...

    @abstractmethod
    def read_events(self, events: list[Any]) -> None: ...

    @abstractmethod
    def usage(self) -> UsageMetrics | None: ...

    @abstractmethod
    def reply(self) -> Reply: ...


class HttpProvider(ABC):
    assembler: Callable[[str], Assembler]
    origin_suffix = ""
    """Keeps apart the opaque data of two protocols that one server speaks."""

    def __init__(self, llm: LLM, vendor: Vendor, model: str) -> None:
        self.vendor, self.model = vendor, model
        base_url = (llm.base_url or llm.variable(*vendor.url_variables) or vendor.base_url).strip()
        if not base_url:
            raise LLMConfigurationError(
                f"The model {llm.model!r} needs an address. Set base_url= or {vendor.url_variables[0]}."
            )
        base = _parse_url(base_url)
        self.is_official = base.host == URL(vendor.base_url).host or (
            vendor.name == "azure" and (base.host or "").endswith(".azure.com")
        )
        key = ((llm.api_key and llm.api_key.get_secret_value()) or llm.variable(*vendor.key_variables) or "").strip()
        extra_headers = {name: value.get_secret_value() for name, value in llm.default_headers.items()}
        self._key_hint = f"api_key= or {vendor.key_variables[0]}" if vendor.key_variables else "api_key="
        if not key and vendor.needs_key and self.is_official and not extra_headers:
            raise LLMConfigurationError(f"The model {llm.model!r} needs an API key. Set {self._key_hint}.")
        url, stream_url = (self.address(llm, base, stream=stream) for stream in (False, True))
        headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "crewrt"})
        headers.update(self.headers(llm, "" if base.user else key))
        headers.update(extra_headers)
        if not all(name.isprintable() and value.isprintable() for name, value in headers.items()):
            raise LLMConfigurationError(f"A key or header holds a line break or the like. Check {self._key_hint}.")
        self._endpoint = Endpoint(url, headers, llm.timeout)
        self._stream_endpoint = self._endpoint if stream_url == url else Endpoint(stream_url, headers, llm.timeout)
        in_query = [value for name, value in base.query.items() if name != "api-version"]
        secrets = (key, base.password, *in_query, *extra_headers.values())
        self._secrets = [secret for secret in secrets if secret and len(secret) >= 8]
        self._who = f"{llm.model} at {without_secrets(str(url))}"
        self.origin = f"{base.host}:{base.port}/{model}{self.origin_suffix}"
        self._default_output = schema_of(llm.response_format) if isinstance(llm.response_format, type) else None
        self._refused_schemas: WeakSet[Schema] = WeakSet()
        self._settings = {name: value for name, value in self.settings(llm).items() if value is not None}
        for name, value in llm.extra_body.items():  # a group of settings is added to, not replaced
            group = self._settings.get(name) if name in _GROUPS else None
            self._settings[name] = {**group, **value} if group and isinstance(value, dict) else value

    @abstractmethod
    def address(self, llm: LLM, base: URL, *, stream: bool) -> URL: ...

    @abstractmethod
    def headers(self, llm: LLM, key: str) -> dict[str, str]: ...

    @abstractmethod
    def settings(self, llm: LLM) -> dict[str, Any]:
        """The part of the body that is the same in each request. None means leave it out."""

    @abstractmethod
    def encode(self, request: Request, body: dict[str, Any], *, stream: bool) -> None:
        """Add the request to `body`."""

    def gives_up_extra(self, body: dict[str, Any], refusal: str) -> bool:
        """If the server refused something that we added unasked, stop sending it and say so."""
        return False

    def complete(self, request: Request, listener: Listener | None) -> Coroutine[Any, Any, Reply]:
        output = request.output or self._default_output
        return self._send(request, listener) if output is None else self._send_for(output, request, listener)

    async def _send_for(self, output: Schema, request: Request, listener: Listener | None) -> Reply:
        if output not in self._refused_schemas:
            try:
                return await self._send(replace(request, output=output), listener)
            except LLMError as error:
                if error.status not in (400, 422) or not _REFUSES_SCHEMA.search(str(error)):
                    raise
        # Not every model can enforce a schema, so it is asked for in words.
        messages, schema = request.messages, to_json(output.parameters).decode()
        if schema not in text_of(messages[0]["content"]):
            messages = [*messages, {"role": "user", "content": f"Reply only with JSON that matches: {schema}"}]
        reply = await self._send(replace(request, messages=messages, output=None), listener)
        self._refused_schemas.add(output)
        return reply

    async def _send(self, request: Request, listener: Listener | None) -> Reply:
        body = self._settings.copy()
        self.encode(request, body, stream=listener is not None)
        try:
            return await self._post(body, listener)
        except LLMError as error:
            error.args = (self._scrub(str(error)),)
            if error.status not in (400, 422) or not self.gives_up_extra(body, str(error)):
                raise error from None
        return await self._send(request, listener)

    async def _post(self, body: dict[str, Any], listener: Listener | None) -> Reply:
        endpoint = self._endpoint if listener is None else self._stream_endpoint
        try:
            with await endpoint.post(to_json(body)) as response:
                if response.status >= 300:
                    raise ErrorInReply(_json_or_text(await read_body(response.content, response.status, self._who)))
                assembler = self.assembler(self.origin)
                if listener is None:
                    self._read_whole(await read_body(response.content, response.status, self._who), assembler)
                else:
                    await self._read_stream(response, assembler, listener)
            return assembler.reply()
        except ErrorInReply as error:
            raise provider_error(self._who, response.status, response.headers, error.body, self._key_hint) from None
        except PydanticSerializationError as error:
            raise LLMError(f"The request to {self._who} can't be written as JSON: {error}") from None
        except TransportError as error:
            raise self._connection_error(error) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LLMError(
                f"The reply from {self._who} has an unexpected shape ({type(error).__name__}: {error}). "
                "Check that base_url and the model's prefix name the same protocol."
            ) from None

    def _read_whole(self, data: bytes, assembler: Assembler) -> None:
        body = _json_or_text(data)
        if isinstance(body, dict) and not body.get("error"):
            assembler.read_body(body)
        elif isinstance(body, list) and body and all(isinstance(c, dict) and "candidates" in c for c in body):
            assembler.read_events(body)  # Gemini's stream, through a gateway that drops `alt=sse`
        elif not isinstance(body, str):
            raise ErrorInReply(body)
        elif re.search(rb"(?m)^data:", data):  # some servers stream whatever was asked
            reader = EventReader()
            assembler.read_events(reader.feed(data) + reader.close())
            self._check_complete(reader, assembler)
        elif any(start.startswith(body.strip()[: len(start)]) for start in ("{", "data:", "event:", ":")):
            raise self._cut_off()
        else:
            raise LLMError(f"{self._who} did not answer in JSON, but with {body[:200]!r}. Check base_url.")

    async def _read_stream(self, response: Exchange, assembler: Assembler, listener: Listener) -> None:
        reader, text, reasoning = EventReader(), assembler.text, assembler.reasoning
        content, read_at = response.content, 0.0
        sent_text = sent_reasoning = 0
        try:
            while True:
                data, had, last_read_at = await content.readany(), sent_text + sent_reasoning, read_at
                read_at = time.monotonic()
                if content.total_bytes > LARGEST_STREAM:
                    raise too_large(self._who, LARGEST_STREAM)
                try:
                    assembler.read_events(reader.feed(data) if data else reader.close())
                finally:  # what came before an error is still delivered
                    if len(reasoning) > sent_reasoning:
                        fresh, sent_reasoning = reasoning[sent_reasoning:], len(reasoning)
                        await listener("reasoning", _only_text(fresh))
                    if len(text) > sent_text:
                        fresh, sent_text = text[sent_text:], len(text)
                        await listener("text", _only_text(fresh))
                if not data or reader.done or assembler.closed:
                    break
                if sent_text + sent_reasoning - had > RACING * (read_at - last_read_at) and had > 20:
                    await response.let_data_gather(GATHER_SECONDS)
        except BaseException:
            listener.usage = assembler.usage()
            raise
        if not reader.seen_data:
            self._read_whole(bytes(reader.other), assembler)
            return
        self._check_complete(reader, assembler)
        if not content.at_eof():  # the body's own end frees the connection for reuse, but is not worth a long wait
            with suppress(*TransportError):
                async with asyncio.timeout(0.1):
                    while await content.readany():
                        pass

    def _check_complete(self, reader: EventReader, assembler: Assembler) -> None:
        if not (reader.done or assembler.complete):
            raise self._cut_off()

    def _cut_off(self) -> LLMConnectionError:
        return LLMConnectionError(
            f"The reply from {self._who} was cut off before its end. Try again, or raise max_retries; "
            "if it keeps happening, check for a proxy that closes long responses.",
            retryable=True,
        )

    def _connection_error(self, error: Exception) -> LLMConnectionError:
        if isinstance(error, aiohttp.ClientPayloadError):
            return self._cut_off()
        if isinstance(error, aiohttp.SocketTimeoutError):
            advice = f"{self._who} was silent for {self._endpoint.timeout} s. Try again, or raise the LLM's timeout."
        else:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            advice = f"Could not reach {self._who}: {cause}. Check that the server is running and base_url is right."
        return LLMConnectionError(advice, retryable=not isinstance(error, aiohttp.ClientSSLError))

    def _scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return _MASKED_KEY.sub("[key]", text)


def _parse_url(base_url: str) -> URL:
    with suppress(ValueError):
        if (url := URL(base_url)).scheme in ("http", "https") and url.host:
            return url
    raise LLMConfigurationError(
        f"base_url must look like 'http://localhost:8000/v1', but it is {without_secrets(base_url)!r}."
    )


def _only_text(pieces: list[str]) -> list[str]:
    "".join(pieces)  # the fastest check: it raises TypeError if the server sent anything else
    return pieces


def _json_or_text(data: bytes) -> Any:
    try:
        return parse_json(data)
    except ValueError:
        return data.decode(errors="replace")
