"""Stream an agent from FastAPI. Start it: uvicorn --app-dir docs/examples fastapi_sse:app

curl -N localhost:8000/chat --json '{"message": "Tell me about bees"}'
"""

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from crewrt import Agent
from crewrt.server import SSE_HEADERS, sse_events

HEARTBEAT_SECONDS = 15

helper = Agent(name="Helper", instructions="Answer briefly.")
app = FastAPI()


class Question(BaseModel):
    message: str


@app.post("/chat")
async def chat(question: Question) -> StreamingResponse:
    events = sse_events(helper.stream(question.message), heartbeat_seconds=HEARTBEAT_SECONDS)
    return StreamingResponse(events, headers=SSE_HEADERS)
