import asyncio

import pytest
from aiohttp import web

from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import (
    FirecrawlCrawlWebsiteTool,
    FirecrawlScrapeWebsiteTool,
    FirecrawlSearchTool,
    SerperDevTool,
    ToolError,
    firecrawl_crawl,
    firecrawl_scrape,
    firecrawl_search,
    get_timestamp,
    serper_search,
    set_api_key,
)
from tests.builders import agent, tool_results, until

HIT = {"title": "Oslo", "link": "https://oslo.example", "snippet": "A city"}
FOUND = {"success": True, "data": {"web": [{"title": "Oslo", "url": "https://oslo.example", "description": "A city"}]}}
NO_CREDIT = (400, {"message": "Not enough credits", "statusCode": 400})
UNPAID = (402, {"success": False, "error": "Insufficient credits"})
STARTED = {"success": True, "id": "j1"}


def page(name, status=200):
    return {"markdown": f"Text of {name}", "metadata": {"sourceURL": name, "statusCode": status}}


async def test_serper_gets_the_query_page_and_place(api):
    api.on("POST /search", {"organic": [HIT, HIT], "credits": 1})

    found = await SerperDevTool(n_results=1, country="no", locale="nb").arun(search_query="oslo", page=2)

    assert found == {"organic": [HIT]}
    assert api.requests[0].body == {"q": "oslo", "num": 1, "page": 2, "gl": "no", "hl": "nb"}


async def test_news_and_other_endpoints(api):
    api.on("POST /news", {"news": [HIT]})
    api.on("POST /scholar", {"organic": [HIT]})

    assert await serper_search.arun(query="oslo", search_type="news") == {"news": [HIT]}
    assert await SerperDevTool(search_url=f"{api.url}/scholar").arun("oslo") == {"organic": [HIT]}


async def test_a_tools_own_key_beats_the_shared_one_which_beats_the_environment(api):
    api.on("POST /search", {"organic": []})
    search = SerperDevTool()

    await search.arun("a")
    set_api_key("serper", "shared")
    await search.arun("a")
    search.api_key = "own"
    await search.arun("a")

    assert [request.headers["X-API-KEY"] for request in api.requests] == ["serper-secret", "shared", "own"]


def test_swapped_arguments_do_not_put_the_key_in_the_error():
    with pytest.raises(ConfigurationError) as raised:
        set_api_key("my-secret", "serper")

    assert "my-secret" not in str(raised.value)


@pytest.mark.parametrize("trouble", ["no key", "no credit", "down", "silent", "not json"])
async def test_search_falls_back_to_firecrawl(api, monkeypatch, trouble):
    replies = {"down": (503, {}), "silent": api.hang, "not json": lambda: web.Response(text="<html>")}
    api.on("POST /search", replies.get(trouble, NO_CREDIT))
    api.on("POST /v2/search", FOUND)
    if trouble == "no key":
        monkeypatch.delenv("SERPER_API_KEY")

    assert await SerperDevTool(timeout=0.05 if trouble == "silent" else 20).arun("oslo") == {"organic": [HIT]}
    assert api.requests[-1].headers["Authorization"] == "Bearer fc-secret"
    assert "X-API-KEY" not in api.requests[-1].headers


async def test_the_fallback_gives_the_page_that_was_asked_for(api):
    api.on("POST /search", NO_CREDIT)
    api.on("POST /v2/search", {"data": {"web": [{"title": str(number)} for number in range(4)]}})

    assert await SerperDevTool(n_results=2).arun("a", page=2) == {"organic": [{"title": "2"}, {"title": "3"}]}
    assert api.requests[-1].body["limit"] == 4


async def test_the_model_hears_why_both_failed_but_no_key(api):
    api.on("POST /search", (403, {"message": "Bad key own-secret"}))
    api.on("POST /v2/search", UNPAID)
    search = SerperDevTool(name="search", api_key="own-secret")
    llm = ScriptedLLM([ToolCall("search", {"search_query": "oslo"}), "Sorry"])

    [result] = tool_results((await agent(llm, search).kickoff("Go")).messages)

    assert "Bad key [key]" in result
    assert "Insufficient credits" in result
    assert "secret" not in f"{llm.requests} {search.spec} {search!r} {search.model_dump()}"
    assert api.seen == ["POST /search", "POST /v2/search"]


async def test_the_fallback_can_be_turned_off(api):
    api.on("POST /search", NO_CREDIT)

    with pytest.raises(ToolError, match="Not enough credits"):
        await SerperDevTool(fallback=False).arun("oslo")

    assert api.seen == ["POST /search"]


async def test_passing_failures_are_retried_a_bounded_number_of_times(api):
    api.on("POST /v2/search", (429, {}), (502, {}), FOUND, (500, {"error": "Broken"}))

    assert await firecrawl_search.arun("oslo") == FOUND["data"]
    with pytest.raises(ToolError, match="500: Broken"):
        await firecrawl_search.arun("oslo")
    assert len(api.requests) == 6


async def test_silence_is_a_timeout(api):
    api.on("POST /v2/search", api.hang)

    with pytest.raises(ToolError, match="did not answer within"):
        await FirecrawlSearchTool(timeout=0.05).arun("oslo")


async def test_a_redirect_does_not_carry_the_key_away(api, start_site):
    other = await start_site()
    api.on("POST /search", lambda: web.Response(status=307, headers={"Location": other.url}))

    with pytest.raises(ToolError, match="307"):
        await SerperDevTool(fallback=False).arun("oslo")

    assert other.requests == []


async def test_scrape_gives_markdown_or_the_pages_own_failure(api):
    api.on("POST /v2/scrape", {"data": page("a")}, {"success": True, "data": page("b", 404)})

    assert await FirecrawlScrapeWebsiteTool(config={"max_age": 0}).arun("https://a.example") == "Text of a"
    assert api.requests[0].body == {"formats": ["markdown"], "maxAge": 0, "url": "https://a.example"}
    with pytest.raises(ToolError, match="status 404"):
        await firecrawl_scrape.arun("https://b.example")


async def test_a_crawl_is_polled_then_paged_on_its_own_host(api, start_site):
    other = await start_site()
    done = {"status": "completed", "data": [page("a")], "next": f"{other.url}/v1/crawl/j1?skip=1"}
    api.on("POST /v2/crawl", STARTED)
    api.on("GET /v2/crawl/j1", {"status": "scraping", "data": [], "next": f"{other.url}/v1/crawl/j1?skip=0"}, done)
    api.on("GET /v2/crawl/j1?skip=1", {"status": "completed", "data": [page("b")]})

    text = await FirecrawlCrawlWebsiteTool(poll_interval=0.001).arun("https://a.example")

    assert text == "Page: a\nText of a\n\nPage: b\nText of b"
    assert api.requests[0].body == {"url": "https://a.example", "limit": 10}
    assert other.requests == []


@pytest.mark.parametrize("reply", [UNPAID, (502, {"error": "Gateway"})])
async def test_a_crawl_is_not_started_twice(api, reply):
    api.on("POST /v2/crawl", reply)

    with pytest.raises(ToolError, match=reply[1]["error"]):
        await firecrawl_crawl.arun("https://a.example")

    assert api.seen == ["POST /v2/crawl"]


async def test_a_failed_crawl_is_an_error(api):
    api.on("POST /v2/crawl", STARTED)
    api.on("GET /v2/crawl/j1", {"status": "failed"})

    with pytest.raises(ToolError, match="failed"):
        await firecrawl_crawl.arun("https://a.example")


@pytest.fixture
def endless(api):
    api.on("POST /v2/crawl", STARTED)
    api.on("GET /v2/crawl/j1", {"status": "scraping", "data": []})
    api.on("DELETE /v2/crawl/j1", {"status": "cancelled"})
    return api


async def test_cancelling_the_run_cancels_the_crawl(endless):
    llm = ScriptedLLM([ToolCall("firecrawl_crawl", {"url": "https://a.example"})])
    run = asyncio.create_task(agent(llm, firecrawl_crawl).kickoff("Go"))
    await until(lambda: "GET /v2/crawl/j1" in endless.seen)

    run.cancel()
    await asyncio.wait([run])

    assert endless.seen[-1] == "DELETE /v2/crawl/j1"


async def test_leaving_a_stream_cancels_a_crawl_that_runs_beside_another_tool(endless):
    llm = ScriptedLLM([[ToolCall("firecrawl_crawl", {"url": "https://a.example"}), ToolCall("get_timestamp")]])

    async with agent(llm, firecrawl_crawl, get_timestamp).stream("Go"):
        await until(lambda: "GET /v2/crawl/j1" in endless.seen)

    assert endless.seen[-1] == "DELETE /v2/crawl/j1"


async def test_a_crawl_is_cancelled_even_before_its_id_has_come(endless):
    async def cancel_then_answer():
        call.cancel()
        return STARTED

    endless.on("POST /v2/crawl", cancel_then_answer)
    call = asyncio.create_task(firecrawl_crawl.arun("https://a.example"))
    await asyncio.wait([call])

    assert call.cancelled()
    assert endless.seen == ["POST /v2/crawl", "DELETE /v2/crawl/j1"]


async def test_a_crawl_that_takes_too_long_is_cancelled(endless):
    with pytest.raises(ToolError, match="took over"):
        await FirecrawlCrawlWebsiteTool(crawl_timeout=0.05).arun("https://a.example")

    assert endless.seen[-1] == "DELETE /v2/crawl/j1"


@pytest.mark.parametrize("section", ["images", "videos", "places", "shopping"])
async def test_the_results_of_serpers_other_endpoints_are_kept(api, section):
    api.on(f"POST /{section}", {section: [HIT]})

    assert (await SerperDevTool(search_url=f"{api.url}/{section}").arun("oslo"))[section] == [HIT]


async def test_an_endpoint_with_results_of_its_own_kind_gives_them(api):
    api.on("POST /autocomplete", {"searchParameters": {"q": "be"}, "suggestions": [{"value": "bees"}], "credits": 1})

    assert await SerperDevTool(search_url=f"{api.url}/autocomplete").arun("be") == {"suggestions": [{"value": "bees"}]}


async def test_only_web_and_news_endpoints_fall_back(api):
    api.on("POST /v2/search", {"data": {"news": [{"title": "Oslo"}]}})

    with pytest.raises(ToolError, match="Serper failed"):
        await SerperDevTool(search_url=f"{api.url}/scholar").arun("oslo")

    assert api.seen == ["POST /scholar"]
    assert await SerperDevTool(search_url=f"{api.url}/news").arun("oslo") == {"news": [{"title": "Oslo"}]}


async def test_a_crawl_gives_every_format_that_was_asked_for(api):
    formats = {"html": "<p>Hi" * 10**5, "summary": "Hello", "links": ["b"], "rawHtml": "<p>Hi" * 10**5}
    api.on("POST /v2/crawl", STARTED)
    api.on("GET /v2/crawl/j1", {"status": "completed", "data": [{**formats, "metadata": {"sourceURL": "a"}}]})

    text = await FirecrawlCrawlWebsiteTool(config={"scrape_options": {"formats": [*formats]}}).arun("https://a.example")

    assert text.startswith("Page: a\nhtml: <p>Hi")
    assert '\nsummary: Hello\nlinks: ["b"]\nrawHtml: <p>Hi' in text


async def test_a_dropped_connection_is_retried_a_bounded_number_of_times(api):
    api.on("POST /v2/search", api.drop, FOUND, api.drop)
    search = FirecrawlSearchTool(max_retries=1)

    assert await search.arun("oslo") == FOUND["data"]
    with pytest.raises(ToolError, match="Could not reach"):
        await search.arun("oslo")
    assert len(api.requests) == 4


async def test_a_dropped_poll_is_retried_but_a_dropped_start_is_not(api):
    api.on("POST /v2/crawl", STARTED, api.drop)
    api.on("GET /v2/crawl/j1", api.drop, api.drop, {"status": "completed", "data": [page("a")]})

    assert await firecrawl_crawl.arun("https://a.example") == "Page: a\nText of a"
    with pytest.raises(ToolError, match="Could not reach"):
        await firecrawl_crawl.arun("https://a.example")
    assert api.seen == ["POST /v2/crawl", *["GET /v2/crawl/j1"] * 3, "POST /v2/crawl"]
