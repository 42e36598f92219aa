"""The AG-UI endpoint. Its package is an extra, so the modules that need it are imported on first use."""

from importlib import import_module

from aiohttp import web

from crewrt.server.callers import Refusal


async def run_agui(request: web.Request) -> web.StreamResponse:
    """Take an AG-UI `RunAgentInput`, and send AG-UI events. A disconnect cancels the run."""
    try:
        import_module("ag_ui.core")
    except ImportError:
        advice = "In crewrt's folder on the server, run: pip install '.[agui]'"
        raise Refusal(501, "missing_extra", f"AG-UI needs the `agui` extra. {advice}") from None
    from crewrt.server.agui_turn import take_turn

    return await take_turn(request)
