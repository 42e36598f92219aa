"""Stream an agent from aiohttp. Start it: python docs/examples/aiohttp_sse.py

curl -N localhost:8000/chat --json '{"message": "Tell me about bees"}'
"""

from contextlib import aclosing, suppress

from aiohttp import web
from pydantic import BaseModel, ValidationError

from crewrt import Agent
from crewrt.server import SSE_HEADERS, sse_events

HEARTBEAT_SECONDS = 15

helper = Agent(name="Helper", instructions="Answer briefly.")


class Question(BaseModel):
    message: str


async def chat(request: web.Request) -> web.StreamResponse:
    try:
        question = Question.model_validate_json(await request.read())
    except ValidationError:
        raise web.HTTPUnprocessableEntity(text='Send {"message": "..."}.') from None
    response = web.StreamResponse(headers=SSE_HEADERS)
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        async with aclosing(sse_events(helper.stream(question.message), heartbeat_seconds=HEARTBEAT_SECONDS)) as events:
            async for frames in events:
                await response.write(frames)
    return response


app = web.Application()
app.router.add_post("/chat", chat)

if __name__ == "__main__":
    # Without handler_cancellation, a disconnect is noticed only at the next text or heartbeat.
    web.run_app(app, host="127.0.0.1", port=8000, handler_cancellation=True)
