"""The AG-UI endpoint."""

from aiohttp import web


async def run_agui(request: web.Request) -> web.StreamResponse:
    """Run as an AG-UI agent."""
    raise web.HTTPNotImplemented
