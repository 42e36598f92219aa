"""The table of routes, and the OpenAPI document that is made from it."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from crewrt.server.guard import Handler
from crewrt.server.schemas import ErrorReply

JSON, SSE = "application/json", "text/event-stream"


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    answer: type[BaseModel] | None = None
    sends: tuple[str, ...] = (JSON,)


def openapi(routes: list[Route], base: str) -> dict[str, Any]:
    models = {model: None for route in routes for model in (route.body, route.answer, ErrorReply) if model}
    _, schemas = models_json_schema([(each, "validation") for each in models], ref_template=_REFERENCE)
    paths: dict[str, Any] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "crewrt", "version": version("crewrt")},
        "servers": [{"url": base or "/"}],
        "paths": paths,
        "security": [{"bearer": []}, {}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route) -> dict[str, Any]:
    in_query = route.query.model_json_schema()["properties"] if route.query else {}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()]
    for name in re.findall(r"{(\w+)}", route.path):
        parameters.append({"name": name, "in": "path", "required": True, "schema": {"type": "string"}})
    content = {kind: _content(route.answer if kind == JSON else None) for kind in route.sends}
    operation = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__ or "",
        "parameters": parameters,
        "responses": {
            "200" if content else "204": {"description": "Done.", "content": content},
            "default": {"description": "Refused or failed.", "content": {JSON: _content(ErrorReply)}},
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": {JSON: _content(route.body)}}
    return operation


def _content(model: type[BaseModel] | None) -> dict[str, Any]:
    return {"schema": {"$ref": _REFERENCE.format(model=model.__name__)} if model else {}}


_REFERENCE = "#/components/schemas/{model}"
