"""The AG-UI endpoint. Its package is an extra, so the modules that need it are imported on first use."""

from importlib import import_module

from aiohttp import web

from crewrt.extras import needs_extra
from crewrt.server.callers import Refusal


async def run_agui(request: web.Request) -> web.StreamResponse:
    """Take an AG-UI `RunAgentInput`, and send AG-UI events. A disconnect cancels the run."""
    try:
        import_module("ag_ui.core")
    except ImportError:
        raise Refusal(501, "missing_extra", needs_extra("To speak AG-UI, the server", "agui")) from None
    from crewrt.server.agui_turn import take_turn

    return await take_turn(request)
