"""An MCP server that sends too much. It writes its own JSON, since the SDK can't send a message that never ends."""

import json
import sys
from contextlib import asynccontextmanager, suppress
from itertools import repeat

MEGABYTE = b"x" * 2**20
NOTIFICATION = (
    b'{"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "%b"}}' % MEGABYTE
)
TOOLS = ("ping", "hang", "endless", "dense", "large", "chatty")


def answer(request, listing):
    """The pieces of the reply, or None for silence."""
    method, params = request["method"], request.get("params", {})
    if "id" not in request or params.get("name") == "hang":
        return None
    if method == "initialize":
        about = {"name": "flood", "version": "1"}
        body = whole(protocolVersion=params["protocolVersion"], capabilities={"tools": {}}, serverInfo=about)
    elif method == "tools/list":
        body = endless() if listing == "endless" else page(listing, request["id"])
    elif method == "tools/call":
        body = result(params["name"])
    else:
        return [
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "No"}}).encode()
        ]
    return wrapped(request["id"], body)


def wrapped(number, body):
    yield b'{"jsonrpc": "2.0", "id": %b, "result": ' % json.dumps(number).encode()
    yield from body
    yield b"}"


def whole(**fields):
    return [json.dumps(fields, ensure_ascii=False).encode()]


def endless():
    yield b'{"a": "'
    yield from repeat(MEGABYTE)


def page(listing, number):
    if listing == "short":
        return whole(tools=[{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS])
    count, about = (1000, "") if listing == "many pages" else (1, MEGABYTE.decode())
    tools = [{"name": f"t{number}_{n}", "description": about, "inputSchema": {"type": "object"}} for n in range(count)]
    return whole(tools=tools, nextCursor=str(number))


def result(tool):
    if tool == "endless":
        return endless()
    if tool == "dense":
        return [b'{"content": [], "structuredContent": {"a": [', *[b"[]," * 100_000] * 100, b"1]}}"]
    # Signs inside a string are no values, wherever a read cuts an escape or a character.
    return whole(content=[{"type": "text", "text": 'é\\",[{,[{,' * 2_000_000 if tool == "large" else "pong"}])


@asynccontextmanager
async def flooding(transport, listing="short", **options):
    """The transport is stdio, or over HTTP json, gzip or events."""
    import asyncio

    from aiohttp import web
    from aiohttp.test_utils import RawTestServer

    from crewrt.tools import MCPServer

    async def respond(request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        pieces = answer(message, listing) or await asyncio.Event().wait()
        is_events = transport == "events"
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream" if is_events else "application/json"}
        )
        if transport == "gzip":
            response.enable_compression(web.ContentCoding.gzip)
        await response.prepare(request)
        with suppress(ConnectionError):
            if is_events and message.get("params", {}).get("name") == "chatty":
                for end in (b"\n\n", b"\r\n\r\n", b"\r\r"):
                    for _ in range(33):
                        await response.write(b"data: " + NOTIFICATION + end)
            await response.write(b"data: " if is_events else b"")
            for piece in pieces:
                await response.write(piece)
            await response.write(b"\n\n")
        return response

    async with RawTestServer(respond) as site:
        if transport == "stdio":
            options |= {"command": sys.executable, "args": [__file__, listing]}
        else:
            options |= {"url": str(site.make_url("/"))}
        async with MCPServer(**options) as server:
            yield server


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if pieces := answer(json.loads(line), sys.argv[1]):
            sys.stdout.buffer.writelines(pieces)
            print(flush=True)
