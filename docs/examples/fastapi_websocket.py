"""Chat, and approve tool calls, over a WebSocket. Start it: uvicorn --app-dir docs/examples fastapi_websocket:app

Send {"message": "Refund order A1"} to /chat. After a run_paused event, send {"approvals": {"<request id>": true}}.
"""

import asyncio
from contextlib import aclosing

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, StrictBool, ValidationError

from crewrt import Agent, HumanFeedbackPending, Session, tool
from crewrt.server import json_events


@tool(requires_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}."


helper = Agent(name="Helper", instructions="Help with orders.", tools=[refund])
app = FastAPI()


class Said(BaseModel):
    message: str = ""
    approvals: dict[str, StrictBool] = {}


@app.websocket("/chat")
async def chat(socket: WebSocket) -> None:
    # Any web page may open a WebSocket, also to localhost.
    if (origin := socket.headers.get("origin")) and origin.partition("://")[2] != socket.headers.get("host"):
        return await socket.close()
    await socket.accept()
    inbox: asyncio.Queue[str | bytes] = asyncio.Queue(maxsize=16)
    try:
        async with asyncio.TaskGroup() as group:
            talk = group.create_task(converse(socket, inbox))
            # Only a read notices a disconnect while the model is silent, so this one never waits for the run.
            while (frame := await socket.receive())["type"] != "websocket.disconnect":
                inbox.put_nowait(frame.get("text") or frame.get("bytes") or "")
            talk.cancel()
    except* asyncio.QueueFull:
        await socket.close(1008, "Too many messages are waiting.")
    except* WebSocketDisconnect:
        pass


async def converse(socket: WebSocket, inbox: asyncio.Queue[str | bytes]) -> None:
    session, pending = Session(), None
    while True:
        try:
            said = Said.model_validate_json(await inbox.get())
        except ValidationError:
            said = Said()
        if pending and said.approvals and said.approvals.keys() <= {request.id for request in pending.requests}:
            pending = await relay(socket, helper.resume_stream(pending, said.approvals, session=session))
        elif said.message and not pending:
            pending = await relay(socket, helper.stream(said.message, session=session))
        else:
            wanted = '{"approvals": {"<request id>": true}}' if pending else '{"message": "..."}'
            await socket.send_json({"type": "invalid_request", "error": f"Send {wanted}."})


async def relay(socket: WebSocket, run) -> HumanFeedbackPending | None:
    """Send a run's events. If it paused, return what resumes it."""
    async with aclosing(json_events(run)) as events:
        async for event in events:
            await socket.send_text(event)
    try:
        await run.result()
    except HumanFeedbackPending as pending:
        return pending
    except Exception:
        pass  # the last event has told the client, and the log has the cause
    return None
