"""One AG-UI request: it starts a run, resumes a paused one, or gives one up."""

from contextlib import suppress

from ag_ui.core import BaseEvent, RunAgentInput, RunErrorEvent
from ag_ui.encoder import EventEncoder
from aiohttp import web

from crewrt.logs import logger
from crewrt.server.agui_events import Translator
from crewrt.server.agui_input import InterruptId, answers_in, request_in, turns_in
from crewrt.server.answers import checked_answers
from crewrt.server.callers import Caller, Refusal
from crewrt.server.catalog import Order
from crewrt.server.follower import Follower
from crewrt.server.runs import Runs
from crewrt.server.sending import CALLER, RUNS, read_body
from crewrt.server.served import ServedRun
from crewrt.server.streams import SSE_HEADERS

_encoder = EventEncoder()


async def take_turn(request: web.Request) -> web.StreamResponse:
    runs, caller = request.app[RUNS], request[CALLER]
    name = runs.catalog.name_for(request.match_info["name"])
    body = await read_body(request, RunAgentInput)
    if body.resume:
        paused = InterruptId.shared_by(body.resume)
        if any(entry.status == "resolved" for entry in body.resume):
            run = await _find(runs, caller, name, paused.run_id)
            answers, seen = checked_answers(caller, run, answers_in(body.resume, run.ending.requests)), run.feed.last_id
            await runs.resume(caller, run, answers)
            return await _relay(request, body, run, after=seen)
        await _give_up(runs, caller, name, paused)
        if turns_in(body) <= paused.turn:  # the user has said nothing new
            translator = Translator(body, paused.run_id)
            return web.Response(text=_encode([translator.started(), translator.cancelled()]), headers=SSE_HEADERS)
    order = Order(name, caller.owner, detailed=caller.may_inspect, attached=True)
    return await _relay(request, body, await runs.start(caller, order, request_in(body)), after=0)


async def _find(runs: Runs, caller: Caller, name: str, run_id: str) -> ServedRun:
    run = await runs.find(caller, run_id)
    if run.order.name != name:
        raise Refusal(404, "not_found", "There is no such run.")
    return run


async def _give_up(runs: Runs, caller: Caller, name: str, paused: InterruptId) -> None:
    """A client can't go on until it has, so it is no error if the run is gone or someone else has answered."""
    try:
        run = await _find(runs, caller, name, paused.run_id)
    except Refusal as refusal:
        if refusal.status == 404:
            return
        raise
    if run.status == "paused" and any(asked.id == paused.request_id for asked in run.ending.requests):
        await runs.cancel(run)


async def _relay(request: web.Request, body: RunAgentInput, run: ServedRun, *, after: int) -> web.StreamResponse:
    translator = Translator(body, run.id)
    try:
        async with Follower(request, run.feed, after=after, watchful=True) as client:
            with suppress(ConnectionError):
                await _send_all(client, translator)
        return client.response
    finally:
        if not translator.has_ended:  # or this might cancel a resume that someone has begun since
            request.app[RUNS].abandon(run)


async def _send_all(client: Follower, translator: Translator) -> None:
    await client.send(_encode([translator.started()]))
    async for entries in client.batches():
        try:
            text = _encode([event for entry in entries for event in translator.translate(entry)])
        except Exception as error:  # the response has begun, so this too must be an event
            logger().error("request_failed", exc_info=error)
            failure = RunErrorEvent(message="The server failed. Its log has the cause.", code="server_error")
            return await client.send(_encode([failure]))
        if text or not entries:
            await client.send(text)
        if translator.has_ended:
            return


def _encode(events: list[BaseEvent]) -> str:
    return "".join(map(_encoder.encode, events))
