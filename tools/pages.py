"""Fetch a web page as text, with no service in between."""

import asyncio
import os
import re
from typing import Any

import aiohttp
import webencodings
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, IPvAnyNetwork
from yarl import URL

from crewrt.agents.tools import BaseTool
from crewrt.definition import Secret
from crewrt.errors import ConfigurationError
from crewrt.llm.model import without_secrets
from crewrt.threads import in_thread
from crewrt.tools.errors import ToolError
from crewrt.tools.html_text import html_to_text
from crewrt.tools.network import Networks, PrivateAddressError, read_up_to, session, web_url

MAX_REDIRECTS = 10
_HARMLESS_HEADERS = ("user-agent", "accept", "referer", "connection", "upgrade-insecure-requests", "cache-control")
# A declaration that can be read as ASCII is not in UTF-16, whatever it says.
_DECLARED_CHARSET = re.compile(
    rb"""(?i)<(?:meta|\?xml)\s[^<>]*?(?:charset|encoding)\s*=\s*["']?(?!utf-?16|(?:cs)?unicode|ucs|iso-10646)([\w-]+)"""
)


class AnyPage(BaseModel):
    website_url: str = Field(
        validation_alias=AliasChoices("website_url", "url"), description="The page's full http or https address."
    )


class FixedPage(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ScrapeWebsiteTool(BaseTool):
    model_config = ConfigDict(validate_assignment=True)

    name: str = "Read website content"
    description: str = "Read a web page as text."
    idempotent: bool = True
    website_url: str | None = None
    """The one page to read, which may be private. Without it the model chooses."""
    headers: dict[str, Secret] = {}
    cookies: dict[str, Secret] = {}
    """Names and values; or, as in CrewAI, `{"name": the cookie, "value": the variable that holds it}`."""
    allow_private: bool | tuple[IPvAnyNetwork, ...] = False
    """True, or the private networks that may be reached."""
    timeout: float = Field(default=20, gt=0)
    max_bytes: int = Field(default=2 * 2**20, gt=0)

    def __init__(self, website_url: str | None = None, **fields: Any) -> None:
        super().__init__(**fields, **({"website_url": website_url} if website_url else {}))
        self.args_schema = self.args_schema or (FixedPage if self.website_url else AnyPage)
        if self.website_url and self.cache is None:
            self.cache = False  # a cache goes by name and arguments, which are the same for every fixed page
        if self.website_url and "description" not in fields:
            self.description += f" It reads {without_secrets(self.website_url)}"
        if not self.website_url and (self.cookies or not all(map(_is_harmless, self.headers))):
            raise ConfigurationError(
                "These cookies or headers would go to any site that the model names. Give the tool a website_url too."
            )

    async def _run(self, website_url: str | None = None) -> str:
        url = web_url(website_url or self.website_url or "")
        shown = without_secrets(str(url))
        try:
            async with asyncio.timeout(self.timeout):
                return await self._follow(url)
        except TimeoutError:
            raise ToolError(f"{shown} was not read within {self.timeout:g} s.") from None
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, PrivateAddressError):
                raise ToolError(f"{error.host} is not a public address, so it may not be read.") from None
            raise ToolError(f"Could not reach {error.host}: {error.os_error}") from None
        except aiohttp.ClientError as error:
            raise ToolError(f"Could not read {shown}: {type(error).__name__}.") from None

    async def _follow(self, url: URL) -> str:
        home = web_url(self.website_url).origin() if self.website_url else None
        for _ in range(MAX_REDIRECTS + 1):
            is_home = url.origin() == home
            headers = {k: v.get_secret_value() for k, v in self.headers.items() if is_home or _is_harmless(k)}
            async with session(None if is_home else self._guard()).get(
                url, headers=headers, cookies=self._cookies() if is_home else None, allow_redirects=False
            ) as response:
                if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                    return await self._read(response)
                url = web_url(response.headers["Location"], url)
        raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")

    def _guard(self) -> Networks | None:
        return None if self.allow_private is True else self.allow_private or ()

    def _cookies(self) -> dict[str, str]:
        cookies = {name: value.get_secret_value() for name, value in self.cookies.items()}
        if cookies.keys() != {"name", "value"}:
            return cookies
        if cookies["value"] not in os.environ:
            raise ToolError(f"The environment variable for the cookie {cookies['name']!r} is not set.")
        return {cookies["name"]: os.environ[cookies["value"]]}

    async def _read(self, response: aiohttp.ClientResponse) -> str:
        kind = response.content_type
        if response.status >= 300:
            raise ToolError(f"The page answered with status {response.status}.")
        if not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
            raise ToolError(f"The page is {kind}, which can't be read as text.")
        data, has_more = await read_up_to(response, self.max_bytes)
        text = _decode(data, response.charset, is_markup=kind.endswith("ml"))
        if "html" in kind:
            text = await in_thread(html_to_text, text)
        if has_more:
            return f"{text}\n[The page goes on. Only its first {self.max_bytes:,} bytes were read.]"
        return text or "[The page has no text. It may need scripts to run.]"


def _decode(data: bytes, charset: str | None, *, is_markup: bool) -> str:
    """As a browser does: by a byte order mark, the header, or what the page says of itself."""
    if not charset and is_markup and (declared := _DECLARED_CHARSET.search(data[:4096])):
        charset = declared[1].decode()
    label = (charset or "").lower().replace("latin-", "latin")  # Python servers write latin1 with a dash
    return webencodings.decode(data, webencodings.lookup(label) or webencodings.UTF8)[0]


def _is_harmless(header: str) -> bool:
    return header.lower().startswith(_HARMLESS_HEADERS)


fetch_page = ScrapeWebsiteTool(name="fetch_page")
