"""Search Google through Serper, or through Firecrawl when Serper can't."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from crewrt.tools.errors import ToolError
from crewrt.tools.firecrawl import FirecrawlSearchTool
from crewrt.tools.network import web_url
from crewrt.tools.service import ServiceTool, present

_RESULTS = {"search": "organic", "news": "news"}
"""The kinds of search that Firecrawl can stand in for, and where their results go."""
_BOOKKEEPING = ("searchParameters", "credits")


class Search(BaseModel):
    search_query: str = Field(
        min_length=1, validation_alias=AliasChoices("search_query", "query"), description="What to search for."
    )
    search_type: Literal["search", "news"] | None = None
    page: int = Field(default=1, ge=1, description="Which page of results.")


class SerperDevTool(ServiceTool):
    name: str = "Search the internet with Serper"
    description: str = "Search the web or the news. Each result has a title, a link and a snippet."
    args_schema: type[BaseModel] = Search
    timeout: float = Field(default=20, gt=0)
    n_results: int = Field(default=10, ge=1, le=100)
    search_type: Literal["search", "news"] = "search"
    search_url: str | None = None
    """A whole endpoint, such as Serper's `/scholar`, in place of `base_url` and `search_type`."""
    country: str | None = None
    location: str | None = None
    locale: str | None = None
    fallback: FirecrawlSearchTool | bool = True

    service = "Serper"
    default_url = "https://google.serper.dev"
    key_header = ("X-API-KEY", "")
    not_honoured = {"save_file": "results are not written to disk. Save them in an after_tool hook."}

    async def _run(self, search_query: str, search_type: str | None = None, page: int = 1) -> dict[str, Any]:
        kind = web_url(self.search_url.rstrip("/")).name if self.search_url else search_type or self.search_type
        try:
            return await self._ask_serper(search_query, kind, page)
        except ToolError as first:
            if self.fallback is False or kind not in _RESULTS:
                raise
            try:
                return await self._ask_firecrawl(search_query, kind, page)
            except ToolError as second:
                raise ToolError(f"{first}\nThe fallback failed too. {second}") from None

    async def _ask_serper(self, query: str, kind: str, page: int) -> dict[str, Any]:
        place = {"gl": self.country, "hl": self.locale, "location": self.location}
        url = web_url(self.search_url) if self.search_url else self._url(kind)
        reply = await self._request("POST", url, present({"q": query, "num": self.n_results, "page": page, **place}))
        found = {key: value for key, value in reply.items() if key not in _BOOKKEEPING}
        if kind in _RESULTS or not found:
            found.setdefault(_RESULTS.get(kind, "organic"), [])
        return {key: value[: self.n_results] if isinstance(value, list) else value for key, value in found.items()}

    async def _ask_firecrawl(self, query: str, kind: str, page: int) -> dict[str, Any]:
        other = self.fallback if isinstance(self.fallback, FirecrawlSearchTool) else FirecrawlSearchTool()
        # Firecrawl has no pages, so ask for all results up to the end of this one.
        source, end = "news" if kind == "news" else "web", self.n_results * page
        place = present({"country": (self.country or "").upper(), "location": self.location})
        found = await other.search(query, limit=min(end, 100), sources=[source], **place)
        results = [
            present(
                {"title": hit.get("title"), "link": hit.get("url"), "snippet": _snippet(hit), "date": hit.get("date")}
            )
            for hit in found.get(source, [])[end - self.n_results : end]
        ]
        return {_RESULTS[kind]: results}


def _snippet(hit: dict[str, Any]) -> Any:
    return hit.get("description") or hit.get("snippet")


serper_search = SerperDevTool(name="serper_search")
