"""What each handler uses: the app's runs, the caller, the body within its limit, and a JSON reply."""

import json
from itertools import accumulate
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ValidationError

from crewrt.definition import list_problems
from crewrt.server.callers import Caller, Refusal
from crewrt.server.runs import Runs

RUNS = web.AppKey("crewrt_runs", Runs)
CALLER = web.RequestKey("crewrt_caller", Caller)

DEEPEST = 100
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


async def read_body[M: BaseModel](request: web.Request, model: type[M]) -> M:
    settings = request.app[RUNS].settings
    limit = settings.max_body_bytes
    too_large = Refusal(413, "too_large", f"A request's body may have at most {limit:,} bytes.")
    if (request.content_length or 0) > limit:
        raise too_large
    try:
        body = await (request.clone(client_max_size=limit + 1) if request.can_read_body else request).read()
        if len(body) > limit:
            raise too_large
        _check_extent(body, settings.max_body_values)
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except ValidationError as error:
        count = error.error_count()  # to list a few, pydantic describes them all
        problems = list_problems(error) if count <= 1000 else f"The body has {count:,} faults. See /openapi.json."
        raise Refusal(400, "invalid_request", problems[:1000]) from None


def _check_extent(body: bytes, most_values: int) -> None:
    """Measure JSON by the signs outside its strings, before anything is built from it."""
    bare = b"".join(body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * most_values)[::2])
    brackets = bare.translate(None, _ALL_BUT_BRACKETS)
    if bare.count(b",") + len(brackets) // 2 > most_values:
        raise Refusal(413, "too_large", f"A request's body may have at most {most_values:,} JSON values.")
    if len(brackets) > DEEPEST and max(accumulate(1 if sign in b"[{" else -1 for sign in brackets)) > DEEPEST:
        raise Refusal(400, "invalid_request", f"A request's body may be nested at most {DEEPEST} levels deep.")


def read_query[M: BaseModel](request: web.Request, model: type[M]) -> M:
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as error:
        raise Refusal(400, "invalid_request", list_problems(error)) from None


def reply(data: Any, status: int = 200, **headers: str) -> web.Response:
    return web.Response(body=json.dumps(data).encode(), status=status, content_type="application/json", headers=headers)
