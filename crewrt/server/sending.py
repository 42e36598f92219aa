"""What each handler uses: the app's runs, the caller, the body within its limit, and a JSON reply."""

import json
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from crewrt.definition import list_problems
from crewrt.server.callers import Caller, Refusal
from crewrt.server.runs import Runs

M = TypeVar("M", bound=BaseModel)

RUNS = web.AppKey("crewrt_runs", Runs)
CALLER = web.RequestKey("crewrt_caller", Caller)


async def read_body(request: web.Request, model: type[M]) -> M:
    limit = request.app[RUNS].settings.max_body_bytes
    too_large = Refusal(413, "too_large", f"A request's body may have at most {limit:,} bytes.")
    if (request.content_length or 0) > limit:
        raise too_large
    try:
        body = await (request.clone(client_max_size=limit + 1) if request.can_read_body else request).read()
        if len(body) > limit:
            raise too_large
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except ValidationError as error:
        raise Refusal(400, "invalid_request", list_problems(error)[:1000]) from None


def read_query(request: web.Request, model: type[M]) -> M:
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as error:
        raise Refusal(400, "invalid_request", list_problems(error)) from None


def reply(data: Any, status: int = 200, **headers: str) -> web.Response:
    return web.Response(body=json.dumps(data).encode(), status=status, content_type="application/json", headers=headers)
