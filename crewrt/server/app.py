"""`create_app`: the aiohttp application, to run by itself or to mount in another."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from aiohttp import web

from crewrt.server import chat, routes, schemas
from crewrt.server.agui import agui_body, run_agui
from crewrt.server.catalog import Catalog
from crewrt.server.guard import add_headers, guard, public
from crewrt.server.inspector import add_inspector
from crewrt.server.openapi import JSON, SSE, Route, openapi
from crewrt.server.runs import Runs
from crewrt.server.sending import RUNS, reply
from crewrt.server.settings import ServerSettings
from crewrt.threads import in_thread

ROUTES = [
    Route("GET", "/health", routes.health),
    Route("POST", "/v1/runs", routes.start_run, body=schemas.StartRun, answer=schemas.Started),
    Route("GET", "/v1/runs", routes.list_runs, query=schemas.ListRuns, answer=schemas.RunList),
    Route("GET", "/v1/runs/{run_id}", routes.get_run, answer=schemas.RunView),
    Route("DELETE", "/v1/runs/{run_id}", routes.cancel_run, answer=schemas.RunView),
    Route("POST", "/v1/runs/{run_id}/answers", routes.answer_run, body=schemas.Answers, answer=schemas.RunView),
    Route("GET", "/v1/runs/{run_id}/events", routes.follow_run, sends=(SSE,)),
    Route("GET", "/v1/runs/{run_id}/calls", routes.list_calls, query=schemas.ListCalls, answer=schemas.CallList),
    Route("GET", "/v1/sessions/{session}", routes.get_session),
    Route("DELETE", "/v1/sessions/{session}", routes.delete_session, sends=()),
    Route("GET", "/v1/models", chat.list_models),
    Route("GET", "/v1/models/{name}", chat.get_model),
    Route("POST", "/v1/chat/completions", chat.complete_chat, body=chat.ChatRequest, sends=(JSON, SSE)),
    Route("POST", "/v1/agui/{name}", run_agui, sends=(SSE,)),
]


def create_app(targets: Mapping[str, Any] | Iterable[Any], **settings: Any) -> web.Application:
    """Serve agents, crews and flows: a dict by name, or a list. `ServerSettings` has the keywords."""
    chosen = ServerSettings(**settings)
    app = web.Application(middlewares=[guard])
    runs = app[RUNS] = chosen.fleet.serving(targets, chosen) if chosen.fleet else Runs(Catalog(targets), chosen)
    app[chat.ACTED] = {}
    for route in ROUTES:
        app.router.add_route(route.method, route.path, route.handler)
    app.router.add_get("/openapi.json", _openapi)
    if chosen.inspector:
        add_inspector(app)
    app.on_response_prepare.append(add_headers)
    app.on_startup.append(lambda _: runs.open())
    app.on_shutdown.append(lambda _: runs.drain())
    return app


@public
async def _openapi(request: web.Request) -> web.Response:
    body = await in_thread(agui_body)
    described = [replace(route, body=body) if route.handler is run_agui else route for route in ROUTES]
    return reply(await in_thread(openapi, described, request.path.removesuffix("/openapi.json")))
