"""What the wire protocols share: one request, with its settings, its schema and its errors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from pydantic_core import PydanticSerializationError, to_json
from yarl import URL

from crewrt.errors import LLMError
from crewrt.llm.call import bill_failure
from crewrt.llm.messages import Listener, Message, Reply, Request, Schema, text_of
from crewrt.llm.model import LLM, without_secrets
from crewrt.llm.registry import Vendor
from crewrt.llm.schemas import schema_of
from crewrt.providers.failures import ErrorInReply, provider_error
from crewrt.providers.remote import Remote
from crewrt.providers.replies import BAD_SHAPE, Assembler, json_or_text, read_body, read_stream, read_whole
from crewrt.providers.transport import TransportError

_GROUPS = ("generationConfig", "reasoning", "text", "output_config")
_REFUSES_SCHEMA = re.compile(
    r"response_format|output_config|output format|structured output|schema|text\.format|response mime type|json mode",
    re.IGNORECASE,
)


class HttpProvider(ABC):
    assembler: Callable[[str], Assembler]
    always_waits = True
    """Each call lets the event loop turn."""
    origin_suffix = ""
    """Keeps apart the opaque data of two protocols that one server speaks."""

    def __init__(self, llm: LLM, vendor: Vendor, model: str) -> None:
        self.vendor, self.model = vendor, model
        self.remote = remote = Remote(llm, vendor)
        url, stream_url = (self.address(llm, remote.base, stream=stream) for stream in (False, True))
        headers = self.headers(llm, remote.key)
        self._endpoint = remote.endpoint(url, headers)
        self._stream_endpoint = self._endpoint if stream_url == url else remote.endpoint(stream_url, headers)
        self._who = f"{llm.model} at {without_secrets(str(url))}"
        self.origin = f"{remote.base.host}:{remote.base.port}/{model}{self.origin_suffix}"
        self.default_output = schema_of(llm.response_format) if isinstance(llm.response_format, type) else None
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

    def sends_schema(self, output: Schema) -> bool:
        """Whether `encode` gives this schema to the server."""
        return True

    def gives_up_extra(self, body: dict[str, Any], refusal: str) -> bool:
        """If the server refused something that we added unasked, stop sending it and say so."""
        return False

    def layout_of(self, message: Message) -> list[dict[str, Any]]:
        """The order of a reply's parts, with their opaque data. It is empty if another origin wrote the reply."""
        native = message.get("native") or {}
        return native.get("layout", []) if native.get("origin") == self.origin else []

    def complete(self, request: Request, listener: Listener | None) -> Coroutine[Any, Any, Reply]:
        output = request.output or self.default_output
        return self._send(request, listener) if output is None else self._send_for(output, request, listener)

    async def _send_for(self, output: Schema, request: Request, listener: Listener | None) -> Reply:
        if output not in self._refused_schemas:
            messages = request.messages if self.sends_schema(output) else _asking_for(output, request.messages)
            try:
                return await self._send(replace(request, messages=messages, output=output), listener)
            except LLMError as error:
                if error.status not in (400, 422) or not _REFUSES_SCHEMA.search(str(error)):
                    raise
        messages = _asking_for(output, request.messages)
        reply = await self._send(replace(request, messages=messages, output=None), listener)
        self._refused_schemas.add(output)
        return reply

    async def _send(self, request: Request, listener: Listener | None) -> Reply:
        body = self._settings.copy()
        self.encode(request, body, stream=listener is not None)
        try:
            return await self._post(body, listener)
        except LLMError as error:
            self.remote.scrub(error)
            if error.status not in (400, 422) or not self.gives_up_extra(body, str(error)):
                raise error from None
        return await self._send(request, listener)

    async def _post(self, body: dict[str, Any], listener: Listener | None) -> Reply:
        endpoint = self._endpoint if listener is None else self._stream_endpoint
        try:
            with await endpoint.post(to_json(body)) as response:
                if response.status >= 300:
                    raise ErrorInReply(json_or_text(await read_body(response, self._who)))
                assembler = self.assembler(self.origin)
                try:
                    if listener is None:
                        read_whole(await read_body(response, self._who), assembler, self._who)
                    else:
                        await read_stream(response, assembler, listener, self._who)
                    return assembler.reply()
                except BaseException:
                    with suppress(*BAD_SHAPE):
                        bill_failure(assembler.usage())
                    raise
        except ErrorInReply as error:
            raise provider_error(
                self._who, response.status, response.headers, error.body, self.remote.key_hint
            ) from None
        except PydanticSerializationError as error:
            raise LLMError(f"The request to {self._who} can't be written as JSON: {error}") from None
        except TransportError as error:
            raise self.remote.connection_error(self._who, error) from None
        except BAD_SHAPE as error:
            raise LLMError(
                f"The reply from {self._who} has an unexpected shape ({type(error).__name__}: {error}). "
                "Check that base_url and the model's prefix name the same protocol."
            ) from None


def _asking_for(output: Schema, messages: list[Message]) -> list[Message]:
    """Not every model can enforce a schema, so it is asked for in words, unless the prompt does so already."""
    schema = to_json(output.parameters).decode()
    if any(schema in text_of(message["content"]) for message in messages):
        return messages
    return [*messages, {"role": "user", "content": f"Reply only with JSON that matches: {schema}"}]
