"""The leanest way to serve the peer: text only, on uvloop and httptools, with a pool that fits all the clients."""

import json
import os
import socket

import openai
import uvicorn
from agno.agent import Agent
from agno.models.openai import OpenAIChat
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

client = openai.AsyncOpenAI(base_url=os.environ["MODEL_URL"], timeout=600)
teller = Agent(model=OpenAIChat(id="m", async_client=client), instructions="You tell stories.", telemetry=False)
app = FastAPI()


@app.post("/chat")
async def chat(body: dict):
    async def frames():
        async for event in teller.arun(body["messages"][0]["content"], stream=True):
            yield f"data: {json.dumps({'chunk': event.content})}\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream")


listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=4096)).run([listener])
