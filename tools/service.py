"""What the tools for web services share: a key, a base URL, and JSON requests with retries."""

import asyncio
import os
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar

import aiohttp
from pydantic import ConfigDict, Field
from pydantic_core import from_json
from yarl import URL

from crewrt.agents.tools import BaseTool
from crewrt.definition import Secret
from crewrt.json_size import MOST_VALUES, has_too_many_values
from crewrt.providers.transport import proxy_for
from crewrt.tools.errors import ToolError, redact
from crewrt.tools.keys import VARIABLES, get_api_key
from crewrt.tools.network import read_up_to, session, web_url

LARGEST_REPLY = 32 * 2**20
PASSING_FAILURES = (408, 429, 500, 502, 503, 504)
DROPPED = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)


class ServiceTool(BaseTool):
    model_config = ConfigDict(validate_assignment=True)

    idempotent: bool = True
    api_key: Secret | None = None
    base_url: str | None = None
    timeout: float = Field(default=90, gt=0)
    """Seconds for one request, its retries included."""
    max_retries: int = Field(default=2, ge=0)

    service: ClassVar[str]
    default_url: ClassVar[str]
    key_header: ClassVar[tuple[str, str]]
    """The header's name, and what comes before the key."""

    def _url(self, *path: str) -> URL:
        base = self.base_url or os.environ.get(f"{self.service.upper()}_BASE_URL") or self.default_url
        return web_url(base).joinpath(*path)

    def _key(self) -> str:
        service = self.service.lower()
        key = ((self.api_key and self.api_key.get_secret_value()) or get_api_key(service) or "").strip()
        if not key:
            raise ToolError(
                f"{self.service} has no key. Set {VARIABLES[service]} or call set_api_key({service!r}, ...)."
            )
        if not key.isprintable():
            raise ToolError(f"The key for {self.service} holds a line break or the like. Set it again.")
        return key

    async def _request(
        self, method: str, url: URL, body: dict[str, Any] | None = None, *, starts_job: bool = False
    ) -> dict[str, Any]:
        """A request that starts a paid job is sent again only if it was throttled or never left."""
        key = self._key()
        statuses, errors = ((429,), aiohttp.ClientConnectorError) if starts_job else (PASSING_FAILURES, DROPPED)
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                for attempt in count():
                    try:
                        response, reply = await self._send(method, url, body, key)
                    except errors:
                        if not await self._wait_to_retry(attempt, deadline):
                            raise
                        continue
                    asked = response.headers.get("Retry-After", "")
                    if response.status not in statuses or not await self._wait_to_retry(attempt, deadline, asked):
                        break
        except TimeoutError:
            raise ToolError(f"{self.service} did not answer within {self.timeout:g} s.") from None
        except aiohttp.ClientError as error:
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
            raise ToolError(redact(f"Could not reach {self.service}: {cause}", [key])) from None
        if response.status < 300 and isinstance(reply, dict) and reply.get("success") is not False:
            return reply
        reason = reply.get("error") or reply.get("message") if isinstance(reply, dict) else "its reply is not JSON"
        raise ToolError(redact(f"{self.service} failed with status {response.status}: {reason}", [key])[:500])

    async def _wait_to_retry(self, attempt: int, deadline: asyncio.Timeout, asked: str = "") -> bool:
        """False, at once, if no tries or no time would be left."""
        delay = float(asked) if asked.isdecimal() else 0.5 * 2**attempt
        if attempt == self.max_retries or asyncio.get_running_loop().time() + delay >= (deadline.when() or 0):
            return False
        await asyncio.sleep(delay)
        return True

    async def _send(
        self, method: str, url: URL, body: dict[str, Any] | None, key: str
    ) -> tuple[aiohttp.ClientResponse, Any]:
        name, scheme = self.key_header
        # A redirect could carry the key to another host.
        async with session().request(
            method, url, json=body, headers={name: scheme + key}, allow_redirects=False, proxy=proxy_for(url)
        ) as response:
            data, has_more = await read_up_to(response, LARGEST_REPLY)
        if has_more:
            raise ToolError(f"The reply from {self.service} is over {LARGEST_REPLY >> 20} MB.")
        if has_too_many_values(data):
            raise ToolError(f"The reply from {self.service} is over the limit of {MOST_VALUES:,} JSON values.")
        with suppress(ValueError):
            return response, from_json(data)
        return response, None


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "")}
