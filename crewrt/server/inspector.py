"""The inspector: its static files, and the two things that it needs beyond the API."""

from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from aiohttp import web
from pydantic import BaseModel

from crewrt.agents.agent import Agent
from crewrt.agents.placeholders import check_inputs
from crewrt.crews.crew import Crew
from crewrt.errors import MissingInputError
from crewrt.flow import Flow, get_flow_structure
from crewrt.runnable import Runnable
from crewrt.server.callers import Caller, Refusal
from crewrt.server.catalog import Catalog, client_inputs
from crewrt.server.guard import public
from crewrt.server.sending import CALLER, RUNS, reply
from crewrt.threads import in_thread

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # The browser then refuses to parse any text as HTML, except for the flow graph that the server drew.
    "require-trusted-types-for 'script'; trusted-types flow-graph"
)


def add_inspector(app: web.Application) -> None:
    app.router.add_get("/", _index)
    app.router.add_get("", _index)  # under a prefix, this is the prefix with no slash after it
    app.router.add_get("/inspector/page/{file}", _static)
    app.router.add_get("/inspector/served", _served)
    app.router.add_get("/inspector/graph", _graph)


@public
async def _index(request: web.Request) -> web.Response:
    if not request.path.endswith("/"):  # the page's relative URLs need the slash
        raise web.HTTPFound(f"./{quote(request.url.name)}/")
    return await _file("index.html")


@public
async def _static(request: web.Request) -> web.Response:
    return await _file(request.match_info["file"])


async def _file(name: str) -> web.Response:
    if (body := (await in_thread(_page_files)).get(name)) is None:
        raise web.HTTPNotFound
    headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "same-origin"}
    return web.Response(body=body, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8", headers=headers)


@cache
def _page_files() -> dict[str, bytes]:
    found = files("crewrt.server").joinpath("page").iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _TYPES}


async def _served(request: web.Request) -> web.Response:
    """What can be started, and what the caller may do."""
    caller, catalog = request[CALLER], request.app[RUNS].catalog
    served = [_described(catalog, name, caller) for name in catalog.targets]
    return reply({"served": served, "may_approve": caller.may_approve, "may_inspect": caller.may_inspect})


def _described(catalog: Catalog, name: str, caller: Caller) -> dict[str, Any]:
    target = catalog.targets[name]
    return {
        "name": name,
        "kind": target.run_kind,
        "inputs": _flow_inputs(target, caller) if isinstance(target, Flow) else _placeholders(target),
        "takes_session": "session" in target.accepted_options,
        "is_stored": bool(catalog.checkpoint_of(name)),
    }


def _flow_inputs(flow: Flow[Any], caller: Caller) -> list[str]:
    if caller.owner is not None:
        return client_inputs(flow)
    state = flow.state
    return [name for name in (type(state).model_fields if isinstance(state, BaseModel) else state) if name != "id"]


def _placeholders(target: Runnable[Any]) -> list[str]:
    """Ask the check that a kickoff makes, so that the two can't disagree."""
    try:
        if isinstance(target, Crew):
            target.check_inputs({})
        elif isinstance(target, Agent):
            check_inputs(target.templates(), {})
    except MissingInputError as missing:
        return list(missing.names)
    return []


async def _graph(request: web.Request) -> web.Response:
    """A flow's graph, which tells how the app is built."""
    from crewrt.flow.plot import to_svg

    if not request[CALLER].may_inspect:
        raise Refusal(403, "forbidden", "A flow's graph is only for callers who may inspect.")
    flow = request.app[RUNS].catalog.targets.get(request.query.get("name", ""))
    if not isinstance(flow, Flow):
        raise Refusal(404, "not_found", "No flow of that name is served here.")
    return reply({"svg": await in_thread(to_svg, get_flow_structure(flow))})
