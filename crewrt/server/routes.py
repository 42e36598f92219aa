"""The handlers for runs and sessions. Their docstrings go in the OpenAPI document."""

from contextlib import suppress
from typing import Any

from aiohttp import web

from crewrt.llm.messages import text_of
from crewrt.pricing import cost_of
from crewrt.runtime.values import as_shown
from crewrt.server.answers import checked_answers
from crewrt.server.catalog import Order
from crewrt.server.follower import Follower
from crewrt.server.guard import public
from crewrt.server.schemas import Answers, ListCalls, ListRuns, StartRun
from crewrt.server.sending import CALLER, RUNS, read_body, read_query, reply
from crewrt.server.served import ServedRun
from crewrt.server.wire import Entry
from crewrt.threads import in_thread
from crewrt.usage import UsageMetrics

_CALL_EVENTS = ("llm_call_started", "llm_call_completed")


@public
async def health(request: web.Request) -> web.Response:
    """Whether the server takes runs."""
    return reply({"status": "draining"}, 503) if request.app[RUNS].is_draining else reply({"status": "ok"})


async def start_run(request: web.Request) -> web.Response:
    """Start a run. It goes on whether or not anyone follows it."""
    runs, caller, body = request.app[RUNS], request[CALLER], await read_body(request, StartRun)
    order = Order(runs.catalog.name_for(body.name), caller.owner, body.session, caller.may_inspect)
    run = await runs.start(caller, order, body.request(), body.run_id)
    return reply({"run_id": run.id})


async def list_runs(request: web.Request) -> web.Response:
    """The caller's runs, the newest first."""
    return reply({"runs": await request.app[RUNS].summaries(request[CALLER], read_query(request, ListRuns))})


async def get_run(request: web.Request) -> web.Response:
    """A run's status, and its output, error or open requests."""
    return _view(request, await request.app[RUNS].follow(request[CALLER], request.match_info["run_id"]))


async def cancel_run(request: web.Request) -> web.Response:
    """Cancel a run that is going or paused. It has stopped when this answers."""
    return _view(request, await request.app[RUNS].cancel(await _run(request)))


async def answer_run(request: web.Request) -> web.Response:
    """Answer some or all of a paused run's requests, and resume it."""
    caller, body, run = request[CALLER], await read_body(request, Answers), await _run(request)
    await request.app[RUNS].resume(caller, run, checked_answers(caller, run, body.answers))
    return _view(request, run)


async def follow_run(request: web.Request) -> web.StreamResponse:
    """Server-sent events from the run's start, or after `Last-Event-ID`, until it ends or pauses."""
    run = await request.app[RUNS].follow(request[CALLER], request.match_info["run_id"])
    given = request.headers.get("Last-Event-ID") or request.query.get("last_event_id") or "0"
    after = int(given) if given.isascii() and given.isdigit() and len(given) < 20 else -1
    feed, opening = run.feed, ""
    if after == feed.last_id and run.status in ("completed", "failed", "cancelled"):
        return web.Response(status=204)  # tells a browser to stop reconnecting
    if after and not feed.knows(after):
        if not (feed.entries and feed.entries[0].type == "reset"):
            opening = Entry.of("reset", run_id=run.id).as_sse()
        after = 0
    async with Follower(request, feed, after=after) as client:
        with suppress(ConnectionError):
            await client.response.prepare(request)
            async for entries in client.batches():
                await client.send(opening + "".join([entry.as_sse() for entry in entries]))
                opening = ""
    return client.response


async def list_calls(request: web.Request) -> web.Response:
    """A run's model calls with their tokens and cost, and for those who may inspect, their prompts."""
    run, query = await _run(request), read_query(request, ListCalls)
    wanted = [entry for entry in run.feed.entries if entry.type in _CALL_EVENTS and query.path in (None, entry.path)]
    prompts = dict(run.feed.prompts) if request[CALLER].may_inspect and query.prompts else {}

    def priced(charges: list[Any]) -> dict[str, Any]:
        latest = {entry.path: entry for entry in wanted}
        calls: list[dict[str, Any]] = [
            {name: entry.fields().get(name) for name in ("path", "model", "usage")} for entry in latest.values()
        ]
        for call in calls:
            cost = call["usage"] and cost_of([(call["model"], UsageMetrics(**call["usage"]))])
            call.update(cost=cost, messages=as_shown(prompts.get(call["path"])))
        return {"calls": calls, "cost": cost_of(charges)}

    return reply(await in_thread(priced, list(run.charges)))  # the price list takes half a second to load


async def get_session(request: web.Request) -> web.Response:
    """What was said in one of the caller's sessions."""
    name = request.match_info["session"]
    sessions = await request.app[RUNS].catalog.sessions.find(request[CALLER].owner, name)
    said = [message for session in sessions for message in await session.main.transcript()]
    messages = [
        {"role": message["role"], "content": text_of(message["content"])}
        for message in said
        if message["role"] in ("user", "assistant") and not message.get("tool_calls")
    ]
    return reply({"session": name, "messages": messages})


async def delete_session(request: web.Request) -> web.Response:
    """Erase one of the caller's sessions."""
    await request.app[RUNS].catalog.sessions.erase(request[CALLER].owner, request.match_info["session"])
    return web.Response(status=204)


async def _run(request: web.Request) -> ServedRun:
    return await request.app[RUNS].find(request[CALLER], request.match_info["run_id"])


def _view(request: web.Request, run: ServedRun) -> web.Response:
    return reply(run.view(detailed=request[CALLER].may_inspect))
