"""Search, scrape and crawl through Firecrawl."""

import asyncio
from contextlib import suppress
from typing import Any

import anyio
from pydantic import Field
from pydantic.alias_generators import to_camel
from pydantic_core import to_json
from yarl import URL

from crewrt.agents.results import LONGEST_RESULT
from crewrt.llm.window import clip
from crewrt.logs import logger
from crewrt.tools.errors import ToolError, redact
from crewrt.tools.service import ServiceTool

CANCEL_SECONDS = 5


class _FirecrawlTool(ServiceTool):
    config: dict[str, Any] = {}
    """More fields for the request, in snake_case or Firecrawl's own camelCase."""

    service = "Firecrawl"
    default_url = "https://api.firecrawl.dev/v2"
    key_header = ("Authorization", "Bearer ")


class FirecrawlSearchTool(_FirecrawlTool):
    name: str = "Firecrawl web search tool"
    description: str = "Search the web. Each result has a title, a URL and a description."
    limit: int = Field(default=10, ge=1, le=100)

    async def _run(self, query: str) -> dict[str, Any]:
        return await self.search(query)

    async def search(self, query: str, **fields: Any) -> dict[str, Any]:
        """Lists of results by source: `web`, `news` or `images`."""
        body = {"limit": self.limit, **_camel(self.config), **fields, "query": query}
        return _data(await self._request("POST", self._url("search"), body))


class FirecrawlScrapeWebsiteTool(_FirecrawlTool):
    name: str = "Firecrawl web scrape tool"
    description: str = "Read one web page as Markdown, after its scripts have run."

    async def _run(self, url: str) -> str | dict[str, Any]:
        body = {"formats": ["markdown"], **_camel(self.config), "url": url}
        page = _data(await self._request("POST", self._url("scrape"), body))
        if (status := _status(page)) >= 400:
            raise ToolError(f"{url} answered with status {status}.")
        return (page.get("markdown") or "") if body["formats"] == ["markdown"] else page


class FirecrawlCrawlWebsiteTool(_FirecrawlTool):
    name: str = "Firecrawl web crawl tool"
    description: str = "Read a web page and the pages of its site that it leads to, as Markdown."
    limit: int = Field(default=10, ge=1)
    """Pages for one call. Each is paid for, and Firecrawl's own default is 10,000."""
    crawl_timeout: float = Field(default=300, gt=0)
    poll_interval: float = Field(default=2, gt=0)

    async def _run(self, url: str) -> str:
        body = {**_camel(self.config), "url": url}
        body.setdefault("limit", self.limit)
        start = asyncio.create_task(self._request("POST", self._url("crawl"), body, starts_job=True))
        try:
            async with asyncio.timeout(self.crawl_timeout):
                job = self._job(await asyncio.shield(start))
                reply = await self._wait_for(job)
        except BaseException as error:
            await self._cancel(start)
            if isinstance(error, TimeoutError):
                raise ToolError(f"The crawl was stopped, since it took over {self.crawl_timeout:g} s.") from None
            raise
        if reply.get("status") != "completed":
            reason = f"The crawl ended as {reply.get('status')!r}. {reply.get('error') or ''}"
            raise ToolError(redact(reason.strip(), [self._key()]))
        pages = await self._pages(job, reply, body["limit"])
        share = max(LONGEST_RESULT // (len(pages) + 1), 500)  # so that one long page does not crowd out the others
        return "\n\n".join(clip(_page_text(page, share), share) for page in pages) or "The crawl found no pages."

    def _job(self, started: dict[str, Any]) -> URL:
        if not started.get("id"):
            raise ToolError("Firecrawl gave the crawl no id. Check that base_url ends in /v2.")
        return self._url("crawl", str(started["id"]))

    async def _wait_for(self, job: URL) -> dict[str, Any]:
        while (reply := await self._request("GET", job)).get("status") == "scraping":  # noqa: ASYNC110
            await asyncio.sleep(self.poll_interval)
        return reply

    async def _pages(self, job: URL, reply: dict[str, Any], limit: int) -> list[dict[str, Any]]:
        pages = list(reply.get("data") or ())
        while reply.get("next") and len(pages) < limit:
            # Only the position is taken from `next`, which may name another host or API version.
            reply = await self._request("GET", job.with_query(URL(reply["next"]).query))
            if not reply.get("data"):
                break
            pages += reply["data"]
        return pages[:limit]

    async def _cancel(self, start: asyncio.Task[dict[str, Any]]) -> None:
        """Stop paying for pages that nobody will read, even if the crawl's id is still on its way."""
        with anyio.move_on_after(CANCEL_SECONDS, shield=True):
            try:
                job = self._job(await start)
            except ToolError:
                return
            with suppress(ToolError):
                await self._request("DELETE", job)
                return
        logger().warning("A Firecrawl crawl could not be cancelled, and may run on to its page limit")


def _camel(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        to_camel(key) if "_" in key else key: _camel(item) if key.lower().endswith("options") else item
        for key, item in value.items()
        if item is not None
    }


def _data(reply: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(data := reply.get("data"), dict):
        raise ToolError("The reply from Firecrawl has an unexpected shape. Check that base_url ends in /v2.")
    return data


def _status(page: dict[str, Any]) -> int:
    return (page.get("metadata") or {}).get("statusCode") or 200


def _page_text(page: dict[str, Any], room: int) -> str:
    about = page.get("metadata") or {}
    text = f"This page answered with status {_status(page)}." if _status(page) >= 400 else _formats_text(page, room)
    return f"Page: {about.get('sourceURL') or about.get('url')}\n{text}"


def _formats_text(page: dict[str, Any], room: int) -> str:
    """The Markdown, and each other format under its name."""
    texts = [
        ("" if name == "markdown" else f"{name}: ") + (value if isinstance(value, str) else to_json(value).decode())
        for name, value in page.items()
        if value and name != "metadata"
    ]
    share = room // max(len(texts), 1)
    short = [text for text in texts if len(text) <= share]
    most = (room - sum(map(len, short))) // max(len(texts) - len(short), 1)
    return "\n".join(clip(text, max(most, share)) if len(texts) > 1 else text for text in texts)


firecrawl_search = FirecrawlSearchTool(name="firecrawl_search")
firecrawl_scrape = FirecrawlScrapeWebsiteTool(name="firecrawl_scrape")
firecrawl_crawl = FirecrawlCrawlWebsiteTool(name="firecrawl_crawl")
