import asyncio
import inspect
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from crewrt.resources import aclose
from crewrt.tools import set_api_key


class Site:
    """Each route has a list of replies, of which the last repeats: JSON, (status, JSON), or a function."""

    def __init__(self):
        self.url, self.routes, self.requests = "", {}, []

    def on(self, route, *replies):
        self.routes[route] = list(replies)

    @property
    def seen(self):
        return [request.route for request in self.requests]

    async def hang(self):
        await asyncio.Event().wait()

    def drop(self):
        self.transport.close()
        return web.Response()

    async def handle(self, request):
        self.transport = request.transport
        route = f"{request.method} {request.path_qs}"
        body = await request.json() if request.can_read_body else None
        self.requests.append(SimpleNamespace(route=route, body=body, headers=request.headers))
        replies = self.routes.get(route, [(404, {"error": "No such route"})])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        reply = reply() if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, web.StreamResponse):
            return reply
        status, data = reply if isinstance(reply, tuple) else (200, reply)
        return web.json_response(data, status=status, headers={"Retry-After": "0"})


@pytest.fixture
async def start_site():
    async with AsyncExitStack() as stack:

        async def start(host="127.0.0.1"):
            site = Site()
            server = await stack.enter_async_context(RawTestServer(site.handle, host=host))
            site.url, site.port = f"http://{host}:{server.port}", server.port
            return site

        yield start
        await aclose()


@pytest.fixture
async def site(start_site):
    return await start_site()


@pytest.fixture
async def api(site, monkeypatch):
    """Stands in for both services."""
    monkeypatch.setenv("SERPER_BASE_URL", site.url)
    monkeypatch.setenv("FIRECRAWL_BASE_URL", f"{site.url}/v2")
    monkeypatch.setenv("SERPER_API_KEY", "serper-secret")
    monkeypatch.setenv("FIRECRAWL_API_KEY", "fc-secret")
    yield site
    set_api_key("serper", None)
