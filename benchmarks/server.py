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


def case_in(sent):
    return int(re.search(r"case (\d+)", str(sent))[1])


def next_move(body, result_marker):
    """For the other protocols, which play only `loop`: the arguments of a call, or else the answer."""
    number, done = case_in(body), len(re.findall(result_marker, json.dumps(body)))
    return ({"a": number + done, "b": 1}, None) if done < ROUNDS["loop"] else (None, f"total {number + done}")


async def respond(request):
    arguments, text = next_move(body := await request.json(), '"function_call_output"')
    item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text, "annotations": []}],
    }
    if arguments:
        item = {
            "type": "function_call",
            "call_id": f"call_{arguments['a']}",
            "name": "add",
            "arguments": json.dumps(arguments),
        }
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    usage = {"input_tokens": 50, "output_tokens": 10, "total_tokens": 60, **details}
    head = {"id": f"resp_{len(body['input'])}", "object": "response", "created_at": 1700000000, "model": body["model"]}
    output = [{"id": f"fc_{len(body['input'])}", "status": "completed", **item}]
    return web.json_response({**head, "status": "completed", "output": output, "usage": usage})


async def message(request):
    arguments, text = next_move(body := await request.json(), '"tool_result"')
    block, stop = {"type": "text", "text": text}, "end_turn"
    if arguments:
        block, stop = (
            {"type": "tool_use", "id": f"call_{arguments['a']}", "name": "add", "input": arguments},
            "tool_use",
        )
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "stop_reason": stop}
    usage = {"input_tokens": 50, "output_tokens": 10}
    if not body.get("stream"):
        return web.json_response({**head, "content": [block], "usage": usage})
    delta = (
        {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        if arguments
        else {"type": "text_delta", "text": text}
    )
    events = {
        "message_start": {"message": {**head, "content": [], "usage": usage}},
        "content_block_start": {
            "index": 0,
            "content_block": {**block, **({"input": {}} if arguments else {"text": ""})},
        },
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": stop}, "usage": usage},
        "message_stop": {},
    }
    frames = [f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n" for kind, fields in events.items()]
    return web.Response(text="".join(frames), content_type="text/event-stream")


async def generate(request):
    arguments, text = next_move(await request.json(), '"functionResponse"')
    part = {"functionCall": {"name": "add", "args": arguments}} if arguments else {"text": text}
    usage = {"promptTokenCount": 50, "candidatesTokenCount": 10, "totalTokenCount": 60}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    return web.json_response({"candidates": [candidate], "usageMetadata": usage})


async def complete(request):
    body = await request.json()
    model, messages = body["model"], body["messages"]
    number = case_in(next(m for m in reversed(messages) if m["role"] == "user"))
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
    if model == "structure":
        lines = [{"item": f"Item {index}", "cents": index} for index in range(20)]
        return reply(head, "stop", content=json.dumps({"total": number, "lines": lines}))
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
    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_post("/v1/responses", respond)
    app.router.add_post("/v1/messages", message)
    app.router.add_post("/{model:.*}:generateContent", generate)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)
