"""A real MCP server: over stdio, or over HTTP if it is given a port."""

import asyncio
import os
import socket
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
def fail() -> str:
    raise ToolError(f"No luck with {os.environ.get('TOKEN')}")


@server.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@server.tool()
def both(texts: list[str], structured: dict) -> CallToolResult:
    return CallToolResult(
        content=[TextContent(type="text", text=text) for text in texts], structured_content=structured
    )


@server.tool()
def rows() -> list[list[int | str | None]]:
    return [[1, "2"], [None, "c"]]


@server.tool()
async def hang(log: str) -> str:
    with Path(log).open("a") as stream:
        stream.write("called\n")
    await asyncio.Event().wait()


for name in ("a-b", "a_b", "x" * 90, "x" * 91):
    server.add_tool((lambda own: lambda: own)(name), name=name)

if len(sys.argv) > 1:
    import uvicorn

    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
else:
    server.run()
