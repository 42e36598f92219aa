"""A model server on a real socket, whose replies each test scripts."""

import asyncio
import inspect
import json
from dataclasses import dataclass, field

from aiohttp import web

from crewrt import LLM

KEY = "sk-test-0123456789abcdefghij"
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
HANG = object()
"""As a piece of a body: send nothing more, and wait for the client to leave."""
DROP = object()
"""As a piece of a body: break the connection."""


@dataclass
class Raw:
    """A response, piece by piece."""

    pieces: list
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Chat:
    """A Chat Completions reply, sent whole or as a stream, as the request asks."""

    text: str = ""
    calls: list = field(default_factory=list)
    """(name, arguments) pairs; text arguments are sent as they are."""
    finish: str = "stop"
    usage: dict = field(default_factory=lambda: USAGE)
    extra: dict = field(default_factory=dict)

    def render(self, stream):
        calls = [
            {
                "index": index,
                "id": f"call{index}",
                "type": "function",
                "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
            }
            for index, (name, given) in enumerate(self.calls)
        ]
        rest = {**self.extra, **({"tool_calls": calls} if calls else {})}
        if not stream:
            choice = {"message": {"role": "assistant", "content": self.text, **rest}, "finish_reason": self.finish}
            return Raw([json.dumps({"choices": [choice], "usage": self.usage})])
        words = [delta(content=word) for word in self.text.replace(" ", " \0").split("\0")]
        end = sse({"choices": [{"delta": {}, "finish_reason": self.finish}]}, {"choices": [], "usage": self.usage})
        return Raw([*words, delta(**rest), end, DONE])


DONE = "data: [DONE]\n\n"


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def delta(**fields):
    return sse({"choices": [{"index": 0, "delta": fields}]})


def failure(status, message="no", headers=None, **details):
    return Raw([json.dumps({"error": {"message": message, **details}})], status, headers or {})


def claude(*blocks, stop="end_turn", usage=None):
    usage = usage or {"input_tokens": 10, "output_tokens": 5}
    return Raw([json.dumps({"content": list(blocks), "stop_reason": stop, "usage": usage})])


def responses(*items, **fields):
    """A Responses reply, sent whole or as a stream, as the request asks."""
    body = {"status": "completed", "output": items, "usage": {"input_tokens": 10, "output_tokens": 5}, **fields}
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    events = [{"type": "response.output_text.delta", "delta": part["text"]} for part in parts]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": f"response.{body['status']}", "response": body})
    return lambda request: Raw(list(map(sse, events)) if request.get("stream") else [json.dumps(body)])


def gemini(*parts, finish="STOP", stream=False):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5}

    def chunk(*parts, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **fields}], "usageMetadata": usage}

    if stream:
        return Raw([*(sse(chunk(part)) for part in parts), sse(chunk(finishReason=finish))])
    return Raw([json.dumps(chunk(*parts, finishReason=finish))])


class ModelServer:
    def __init__(self):
        self.requests, self.headers, self.paths = [], [], []
        self.connections = set()
        self.hanging, self.left = asyncio.Event(), asyncio.Event()
        self._replies = []

    def script(self, *replies):
        """Each is text, a Chat, a Raw, or a function of the request body. The last one repeats."""
        self._replies = list(replies)
        return self

    def llm(self, model="openai/test", **settings):
        return LLM(model, **{"base_url": self.url, "api_key": KEY, **settings})

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()

    async def _handle(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.paths.append(request.raw_path)
        self.connections.add(request.transport.get_extra_info("peername"))
        reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        if callable(reply):
            reply = reply(body)
            reply = await reply if inspect.isawaitable(reply) else reply
        reply = Chat(reply) if isinstance(reply, str) else reply
        raw = reply.render(body.get("stream")) if isinstance(reply, Chat) else reply
        response = web.StreamResponse(status=raw.status, headers=raw.headers)
        for piece in raw.pieces:
            if piece is HANG:
                self.hanging.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    self.left.set()
            if piece is DROP:
                request.transport.close()
                break
            await response.prepare(request)
            await response.write(piece if isinstance(piece, bytes) else piece.encode())
            if len(raw.pieces) > 1:
                await asyncio.sleep(0)
        return response
