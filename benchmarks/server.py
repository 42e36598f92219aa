"""A scripted Chat Completions server. The model's name picks the script; answers depend on the prompt."""

import asyncio
import json
import re
import socket

from aiohttp import web

from benchmarks.workloads import CHUNKS, ROUNDS, words

USAGE = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 60}


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


async def complete(request):
    body = await request.json()
    model, messages = body["model"], body["messages"]
    number = int(re.search(r"case (\d+)", next(text_of(m["content"]) for m in messages if m["role"] == "user"))[1])
    head = {"id": f"chatcmpl-{number}-{len(messages)}", "created": 1700000000, "model": model}
    if body.get("stream"):
        return await stream(request, head, number)
    if model == "crowd":
        await asyncio.sleep(1)
    results = [int(text_of(message["content"])) for message in messages if message["role"] == "tool"]
    if len(results) < ROUNDS[model]:
        function = {"name": "add", "arguments": json.dumps({"a": results[-1] if results else number, "b": 1})}
        call = {"id": f"call_{number}_{len(results)}", "type": "function", "function": function}
        message, finish = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
    else:
        message, finish = {"role": "assistant", "content": f"total {results[-1] if results else number}"}, "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": USAGE})


async def stream(request, head, number):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(**fields):
        await response.write(f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **fields})}\n\n".encode())

    await send(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
    for word in words(number):
        await send(choices=[{"index": 0, "delta": {"content": word}, "finish_reason": None}])
    await send(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    await send(choices=[], usage={"prompt_tokens": 50, "completion_tokens": CHUNKS, "total_tokens": 50 + CHUNKS})
    await response.write_eof(b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)
