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
    if model == "stream":
        return await stream(request, head, number)
    head["stream"] = bool(body.get("stream"))
    if model == "crowd":
        await asyncio.sleep(1)
    if "delegate_work_to_coworker" in str(body.get("tools")):
        return manage(head, messages, number)
    results = [int(text_of(message["content"])) for message in messages if message["role"] == "tool"]
    if len(results) < ROUNDS[model]:
        return call(head, "add", a=results[-1] if results else number, b=1)
    return reply(head, "stop", content=f"total {results[-1] if results else number}")


def manage(head, messages, number):
    for message in messages:
        if message["role"] == "tool":
            return reply(head, "stop", content=text_of(message["content"]))
    return call(head, "delegate_work_to_coworker", task=f"Work out case {number}", context="None", coworker="Adder")


def call(head, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"index": 0, "id": head["id"].replace("chatcmpl", "call"), "type": "function", "function": function}]
    return reply(head, "tool_calls", content=None, tool_calls=calls)


def reply(head, finish, **message):
    if head.pop("stream"):
        choice = {"index": 0, "delta": {"role": "assistant", **message}, "finish_reason": finish}
        chunk = json.dumps({**head, "object": "chat.completion.chunk", "choices": [choice], "usage": USAGE})
        return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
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
