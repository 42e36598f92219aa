"""What each request passes first: where it comes from, who sent it, and how a failure is put to them."""

import re
from collections.abc import Awaitable, Callable
from hmac import compare_digest

from aiohttp import web
from yarl import URL

from crewrt.errors import (
    AnswerError,
    ConfigurationError,
    LLMError,
    MissingInputError,
    ResumeMismatchError,
    RunConflictError,
    SchedulerUnavailableError,
    StoreUnavailableError,
)
from crewrt.logs import logger
from crewrt.server.callers import OPERATOR, Caller, Refusal
from crewrt.server.sending import CALLER, RUNS, reply
from crewrt.server.settings import ServerSettings, is_loopback
from crewrt.threads import call_user

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_PREFLIGHT = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}


def public(handler: Handler) -> Handler:
    """Marks a handler that shows nothing of any run, and so needs no caller."""
    handler.is_public = True  # type: ignore[attr-defined]
    return handler


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    settings = request.app[RUNS].settings
    try:
        _check_source(request, settings)
        if request.method == "OPTIONS" and "Origin" in request.headers:
            asked = request.headers.get("Access-Control-Request-Headers", "")
            return web.Response(status=204, headers={**_PREFLIGHT, "Access-Control-Allow-Headers": asked})
        if not getattr(request.match_info.handler, "is_public", False):
            request[CALLER] = await _identify(request, settings)
        return await handler(request)
    except web.HTTPError as error:
        refusal = Refusal(error.status, error.reason.lower().replace(" ", "_"), error.reason)
    except web.HTTPException:  # a redirect
        raise
    except Exception as error:
        refusal = as_refusal(error, request.get(CALLER))
    return refuse(refusal)


def refuse(refusal: Refusal, **headers: str) -> web.Response:
    if refusal.status in (429, 503):
        headers["Retry-After"] = "1"
    elif refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return reply(refusal.body, refusal.status, **headers)


def as_refusal(error: Exception, caller: Caller | None) -> Refusal:
    if isinstance(error, Refusal):
        return error
    detail = f" {error}" if caller and caller.may_inspect else ""
    if isinstance(error, RunConflictError | ResumeMismatchError):
        return Refusal(409, "conflict", f"The run exists already, or can't be continued as it stands.{detail}")
    if isinstance(error, StoreUnavailableError | SchedulerUnavailableError):
        logger().error("request_failed", reason=str(error))
        return Refusal(503, "unavailable", f"A service that the server needs can't be reached. Try again.{detail}")
    if isinstance(error, MissingInputError):
        return Refusal(400, "invalid_request", f"These inputs are missing: {', '.join(error.names)}.")
    if isinstance(error, AnswerError):
        return Refusal(400, "invalid_request", str(error))
    if caller and isinstance(error, ConfigurationError) and not isinstance(error, LLMError):
        logger().warning("request_refused", reason=str(error))
        return Refusal(400, "invalid_request", f"The run can't start with this request.{detail}")
    logger().error("request_failed", exc_info=error)
    detail = detail if isinstance(error, LLMError) else ""
    return Refusal(500, "server_error", f"The server failed. Its log has the cause.{detail}")


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if RUNS not in request.app:  # the signal also fires for the app that this one is mounted in
        return
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    if (origin := request.headers.get("Origin")) and _is_allowed(origin, request.app[RUNS].settings):
        response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
        if origin in request.app[RUNS].settings.allowed_origins:
            response.headers["Access-Control-Allow-Credentials"] = "true"


def _check_source(request: web.Request, settings: ServerSettings) -> None:
    """A web page can reach loopback too: from its own origin, or under its own name once that points here."""
    place = request.transport and request.transport.get_extra_info("sockname")
    address = place[0] if isinstance(place, tuple) else "localhost"  # or a Unix socket
    if not (settings.is_guarded or all(map(is_loopback, [address, *_forwarded_for(request)]))):
        raise Refusal(403, "forbidden", "With no token and no authenticate, this server answers only on loopback.")
    authority = request.headers.get("Host", "").lower()
    try:
        host = URL.build(scheme="http", authority=authority).host or ""
    except ValueError:
        host = ""
    allowed = [name.lower() for name in settings.allowed_hosts]
    if not (host == address or is_loopback(host) or host in allowed or "*" in allowed):
        raise Refusal(403, "forbidden", "The Host header names another server. Add that name to allowed_hosts.")
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower().partition("://")[2] != authority and not _is_allowed(origin, settings):
        raise Refusal(403, "forbidden", "The request comes from another origin. Add it to allowed_origins.")


def _forwarded_for(request: web.Request) -> list[str]:
    """The addresses that a proxy says it has passed the request on for."""
    lines = [line for name in ("X-Forwarded-For", "X-Real-IP") for line in request.headers.getall(name, ())]
    places = [*(place for line in lines for place in line.split(",")), *(hop.get("for") for hop in request.forwarded)]
    return [re.sub(r"^\[(.*)\].*|^([^:]*):\d+$", r"\1\2", place.strip()) for place in places if place]  # less any port


def _is_allowed(origin: str, settings: ServerSettings) -> bool:
    return origin in settings.allowed_origins or "*" in settings.allowed_origins


async def _identify(request: web.Request, settings: ServerSettings) -> Caller:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if not settings.is_guarded or (
        settings.token
        and scheme.lower() == "bearer"
        and compare_digest(given.strip().encode(errors="replace"), settings.token.encode())
    ):
        return OPERATOR
    caller = await call_user(settings.authenticate, request) if settings.authenticate else None
    if not caller:
        raise Refusal(401, "unauthorized", "The request needs a valid bearer token or sign-in.")
    if not isinstance(caller, Caller):
        raise TypeError(f"authenticate must return a Caller or None, but returned a {type(caller).__name__}.")
    return caller
