import asyncio
import gzip
import socket
import sys
from ipaddress import ip_network

import pytest
from aiohttp import ThreadedResolver, web

from crewrt import InMemoryToolCache
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import ScrapeWebsiteTool, ToolError, fetch_page
from crewrt.tools.network import is_allowed
from tests.builders import agent, tool_results

second_loopback = pytest.mark.skipif(sys.platform == "darwin", reason="127.0.0.2 is not set up")
local = ScrapeWebsiteTool(allow_private=["127.0.0.1"])


def html(text, **options):
    return lambda: web.Response(text=text, content_type="text/html", **options)


def redirect(target):
    return lambda: web.Response(status=302, headers={"Location": target})


@pytest.fixture
async def answers(monkeypatch):
    """The addresses that the next look-ups give; the last one repeats."""
    addresses = []

    async def resolve(host, port, **options):
        address = addresses.pop(0) if len(addresses) > 1 else addresses[0]
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", ThreadedResolver)
    return addresses


# These are only classified. Nothing connects to them.
NOT_PUBLIC = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 192.0.0.192
    224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
    64:ff9b::a00:1 2002:a00:1:: 2001::1 2130706433 127.1 name
"""


def test_addresses_are_classified():
    public = ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]

    assert [address for address in [*NOT_PUBLIC.split(), *public] if is_allowed(address)] == public
    assert is_allowed("10.1.2.3", (ip_network("10.0.0.0/8"),))


async def test_a_page_becomes_clean_text(site):
    source = """<title>Café</title><style>p {}</style><script>x = "<p>"</script><nav><p>Menu</p></nav>
    <h2>Fish &amp; <b>chips</b></h2><p>One
    line<br>Two<ul><li><p>Cod</li></ul><table><tr><td>a</td><td>b</td></tr></table><pre>if x:\n  y</pre>R&D"""
    site.on("GET /", html(source, charset="latin-1"))

    assert await local.arun(site.url) == "Café\n## Fish & chips\nOne line\nTwo\n- Cod\na | b\nif x:\n  y\nR&D"


async def test_a_private_address_is_refused_even_with_a_connection_to_it_open(site):
    site.on("GET /", html("Inside"))
    assert await ScrapeWebsiteTool(allow_private=True).arun(site.url) == "Inside"

    with pytest.raises(ToolError, match="not a public address"):
        await fetch_page.arun(url=site.url)

    assert len(site.requests) == 1


async def test_a_name_for_a_private_address_is_refused(site, answers):
    answers.append("127.0.0.1")

    with pytest.raises(ToolError, match="not a public address"):
        await fetch_page.arun(f"http://pages.test:{site.port}")

    assert site.requests == []


@second_loopback
async def test_the_address_that_was_checked_is_the_one_used(site, answers):
    site.on("GET /", html("First answer"))
    answers.extend(["127.0.0.1", "127.0.0.2"])

    assert await local.arun(f"http://pages.test:{site.port}") == "First answer"


@second_loopback
async def test_a_redirect_to_a_private_address_is_refused(site, start_site):
    inner = await start_site("127.0.0.2")
    site.on("GET /", redirect(inner.url))

    for call in (local.arun(site.url), ScrapeWebsiteTool(site.url).arun()):
        with pytest.raises(ToolError, match="not a public address"):
            await call

    assert (len(site.requests), inner.requests) == (2, [])


async def test_a_fixed_page_may_be_private_and_the_model_cannot_change_it(site):
    site.on("GET /", redirect("/home"))
    site.on("GET /home", html("Home"))
    fixed = ScrapeWebsiteTool(website_url=site.url)

    assert await fixed.arun() == "Home"
    assert fixed.spec.parameters["properties"] == {}
    with pytest.raises(ValueError, match="website_url"):
        await fixed.arun(website_url=f"{site.url}/admin")


async def test_credentials_stay_with_the_fixed_site(site, start_site, monkeypatch):
    other = await start_site()
    site.on("GET /", redirect(other.url))
    other.on("GET /", html("Other"))
    monkeypatch.setenv("LOGIN", "abc")
    secrets = {"headers": {"Authorization": "Bearer t"}, "cookies": {"name": "id", "value": "LOGIN"}}

    await ScrapeWebsiteTool(site.url, allow_private=True, **secrets).arun()

    sent = [(r.headers.get("Authorization"), r.headers.get("Cookie")) for r in (*site.requests, *other.requests)]
    assert sent == [("Bearer t", "id=abc"), (None, None)]
    with pytest.raises(ConfigurationError, match="website_url"):
        ScrapeWebsiteTool(**secrets)


async def test_a_sites_cookies_are_not_kept(site, answers):
    answers.append("127.0.0.1")
    site.on("GET /", html("Hi", headers={"Set-Cookie": "user=1"}))

    for _ in range(2):
        await local.arun(f"http://pages.test:{site.port}")

    assert "Cookie" not in site.requests[1].headers


async def test_the_size_limit_counts_unpacked_bytes(site):
    headers = {"Content-Encoding": "gzip", "Content-Type": "text/plain"}
    site.on("GET /", lambda: web.Response(body=gzip.compress(b"a" * 10**6), headers=headers))

    text = await ScrapeWebsiteTool(site.url, max_bytes=5).arun()

    assert text.startswith("aaaaa\n[The page goes on")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((404, {}), "status 404"),
        (redirect("/"), "redirects more than"),
        (redirect("file:///notes.txt"), "Only full http"),
        (lambda: web.Response(body=b"x", content_type="image/png"), "image/png"),
    ],
)
async def test_what_is_not_a_page_is_an_error(site, reply, message):
    site.on("GET /", reply)

    with pytest.raises(ToolError, match=message):
        await local.arun(site.url)


async def test_a_silent_site_is_a_timeout(site):
    site.on("GET /", site.hang)

    with pytest.raises(ToolError, match="not read within"):
        await ScrapeWebsiteTool(site.url, timeout=0.05).arun()


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<tr>\n<td>\n<b>1</b>\n</td>\n<td>\n<b>200</b>\n</td>\n</tr>", "1 | 200"),
        ("<tr><th></th><th>2030</th></tr><tr><td>Sales</td><td>7</td></tr>", "| 2030\nSales | 7"),
        ("<tr><td></td><td></td></tr><tr><td><p>a</p></td><td><p>b</p>c</td><td>d</td></tr>", "a | b; c | d"),
        ("<nav><svg><path></nav><p>The story</p>", "The story"),
    ],
)
async def test_cells_keep_their_columns_and_an_unclosed_icon_hides_no_text(site, source, text):
    site.on("GET /", html(source))

    assert await local.arun(site.url) == text


async def test_a_page_that_names_an_unknown_charset_is_read_as_utf8(site):
    site.on("GET /", lambda: web.Response(body="Café".encode(), headers={"Content-Type": "text/html; charset=utf8mb4"}))

    assert await local.arun(site.url) == "Café"


async def test_a_cache_does_not_answer_for_one_fixed_page_with_another(site):
    cache = InMemoryToolCache()
    for user in ("ann", "bob"):
        site.on(f"GET /{user}", html(user))
        llm = ScriptedLLM([ToolCall("read_website_content", {}), "done"])

        await agent(llm, ScrapeWebsiteTool(f"{site.url}/{user}"), cache=cache).kickoff("Go")

        assert tool_results(llm.requests[-1].messages) == [user]


@pytest.mark.parametrize(
    ("start", "encoding", "header"),
    [
        ('<meta charset="Shift_JIS">', "shift_jis", None),
        ('<META http-equiv="Content-Type" content="text/html; charset=euc-jp">', "euc-jp", None),
        ('<?xml version="1.0" encoding="gbk"?>', "gbk", None),
        ('<meta charset="gbk">', "utf-8", "utf-8"),
        ('<meta charset="utf-16">', "utf-8", None),
        ('<meta charset="unicode">', "utf-8", None),
        ("", "utf-16", None),
        ("", "utf-8-sig", "latin-1"),
        ("", "utf-8", "idna"),
    ],
)
async def test_a_page_is_read_in_the_charset_that_a_browser_would_use(site, start, encoding, header):
    body = f"{start}<p>日本".encode(encoding)
    site.on("GET /", lambda: web.Response(body=body, content_type="text/html", charset=header))

    assert await local.arun(site.url) == "日本"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            "$19<sup>99</sup> for 10<sup><b>3</b>0</sup> H<sub>2</sub>O",
            "$19<sup>99</sup> for 10<sup>30</sup> H<sub>2</sub>O",
        ),
        ("<del>100</del><ins>80</ins> <s></s>or <s>9<p>8</s>7", "<del>100</del>80 or <del>9</del>\n<del>8</del>\n7"),
        ("<span>19</span><span>99</span> in <b>20</b>24", "19 99 in 2024"),
        ("<tr><td><p>Basic<td><td><p>Yes<tr><td><p>Pro<td><div>1<br>2</div><td>", "Basic | | Yes\nPro | 1; 2 |"),
        (
            "<table><tr><td rowspan=2>EU<td>1<td>2<tr><td>3<td>4<tr><td colspan=2>US<td>9",
            "EU | 1 | 2\nEU | 3 | 4\nUS | US | 9",
        ),
        ("<table><tr><td>a<td>b<td rowspan=0>c<tr><td>d<tbody><tr><td>e<td colspan=x>f", "a | b | c\nd | | c\ne | f"),
        (
            "<table><tr><td colspan=9><h1>Title</h1>Text<tr><td>a<td hidden>b<td>c",
            "# Title\nText\na | <hidden>b</hidden> | c",
        ),
        ("<table><tr><td>Q1<td>Q2<tr><td colspan=2>500<td>x", "Q1 | Q2\n500 | | x"),
        ("<table><tr><td>Menu<td><p>Text<table><tr><td>a<td>b</table></table>End", "Menu\nText\na | b\nEnd"),
        ("<header><nav><a>Home</a></header><main>Story</main><nav>Links</nav>", "Home\nStory"),
        ("<nav>Home<p>Story", "Home\nStory"),
        ("<ol start=7><li>a<ul><li>b</ul><li><p>c<li value=20>d<li><h3>e</ol>", "7. a\n- b\n8. c\n20. d\n### 21. e"),
        ("<ol reversed start=2><li>a<li>c</ol><ol><li>d</ol>", "2. a\n1. c\n1. d"),
        (
            "<p>In<p hidden>Out<div style='top:0; display: none'><div>a</div>b</div><img hidden>stock",
            "In\n<hidden>Out</hidden>\n<hidden>a</hidden>\n<hidden>b</hidden>\nstock",
        ),
        (
            "<body hidden><div><span hidden>a</div><p hidden=until-found>b<template><p>c</template>",
            "<hidden>a</hidden>\nb",
        ),
    ],
)
async def test_a_page_keeps_its_meaning_as_text(site, source, text):
    site.on("GET /", html(source))

    assert await local.arun(site.url) == text


@pytest.mark.parametrize(
    "source",
    [
        "<table><tr>" + "<td colspan=999999999 rowspan=0>wide" * 2000 + "<tr><td>a" * 20_000,
        "<table><tr>" + "<td>" * 20_000 + "<td rowspan=0>far" + "<tr><td>a" * 20_000,
        "<table><tr><td>a<td>" * 10_000,
        "<b>" * 50_000 + "<li>a</i></p>" * 10_000,
    ],
    ids=["spans", "gaps", "tables", "depth"],
)
async def test_spans_and_nesting_do_not_multiply_a_page(site, source):
    site.on("GET /", html(source))

    assert len(await ScrapeWebsiteTool(site.url, timeout=200).arun()) < 3 * len(source)


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("iso-8859-1", "cp1252", "“Total” – €50"),
        ("gb2312", "gbk", "朱镕基 價格"),
        ("Shift_JIS", "cp932", "①髙橋 ㈱"),
        ("Windows-31J", "cp932", "価格"),
    ],
)
async def test_a_charsets_name_means_what_it_does_in_a_browser(site, label, encoding, text):
    site.on("GET /", lambda: web.Response(body=text.encode(encoding), content_type="text/html", charset=label))

    assert await local.arun(site.url) == text
