"""The AG-UI endpoint. Its package is an extra, so the modules that need it are imported on first use."""

from aiohttp import web
from pydantic import BaseModel

from crewrt.extras import needs_extra
from crewrt.server.callers import Refusal
from crewrt.threads import in_thread


def agui_body() -> type[BaseModel] | None:
    """None without the extra. The import is slow, so call it in a thread."""
    try:
        from ag_ui.core import RunAgentInput
    except ImportError:
        return None
    return RunAgentInput


async def run_agui(request: web.Request) -> web.StreamResponse:
    """Take an AG-UI `RunAgentInput`, and send AG-UI events. A disconnect cancels the run."""
    if await in_thread(agui_body) is None:
        raise Refusal(501, "missing_extra", needs_extra("To speak AG-UI, the server", "agui"))
    from crewrt.server.agui_turn import take_turn

    return await take_turn(request)
