"""A model that gives the replies that a test wrote for it."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pydantic import Field

from crewrt.errors import LLMError
from crewrt.llm.messages import Listener, Provider, Reply, Request
from crewrt.llm.model import CustomLLM
from crewrt.providers.custom import as_reply
from crewrt.threads import call_user


class ScriptedLLM(CustomLLM):
    """Each call takes the next item of the script.

    An item is text, a `ToolCall` or a list of them, a `Reply`, an exception to raise, or a function that takes the
    `Request` and returns one of those.
    """

    script: list[Any] = Field(exclude=True)
    requests: list[Any] = Field(default=[], exclude=True)
    """Each `Request` so far, with its `messages`, `tools` and `output`."""

    def __init__(self, script: Iterable[Any], **settings: Any) -> None:
        items = [script] if isinstance(script, str) else list(script)
        super().__init__(**{"model": "scripted", **settings}, script=items)

    @cached_property
    def provider(self) -> Provider:
        return _Script(self.script, self.requests)


class _Script:
    def __init__(self, script: list[Any], requests: list[Request]) -> None:
        self._script, self._requests = script, requests

    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        self._requests.append(request)
        if len(self._requests) > len(self._script):
            raise LLMError(f"The script has {len(self._script)} replies, and this is call {len(self._requests)}.")
        item = self._script[len(self._requests) - 1]
        if callable(item):
            item = await call_user(item, request)
        if isinstance(item, BaseException):
            raise item
        return await stream_words(as_reply(item), listener)


async def stream_words(reply: Reply, listener: Listener | None) -> Reply:
    if listener is not None:
        if reply.reasoning:
            await listener("reasoning", (reply.reasoning,))
        for word in re.findall(r"\S+\s*|\s+", reply.text):
            await listener("text", (word,))
    return reply
