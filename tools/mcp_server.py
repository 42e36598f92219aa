"""Offer the tools of an MCP server to agents."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, model_validator
from pydantic_core import from_json, to_json

from crewrt.agents.signatures import legal_name
from crewrt.agents.tools import BaseTool, StructuredTool
from crewrt.definition import Definition, Secret
from crewrt.errors import ConfigurationError
from crewrt.extras import needs_extra
from crewrt.json_size import has_too_many_values
from crewrt.resources import loop_resources
from crewrt.threads import in_thread
from crewrt.tools.errors import ToolError, redact

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock, Tool

    from crewrt.tools.mcp_connection import Connection


class MCPServer(Definition):
    """A `command` to run or a `url` to call. It connects on first use, once for each event loop."""

    command: str | Path | None = None
    args: list[str | Path] = []
    env: dict[str, Secret] = {}
    """The child gets these, and of our own environment only basics such as PATH and HOME."""
    cwd: str | Path | None = None
    url: str | None = Field(default=None, pattern="^https?://")
    headers: dict[str, Secret] = {}
    prefix: str = ""
    """Goes before each tool's name, to tell servers apart."""
    allowed_tools: list[str] | None = None
    requires_approval: bool | list[str] = False
    idempotent: bool | list[str] = False
    """A list here, in `allowed_tools` or in `requires_approval` holds the server's own names for its tools."""
    timeout: float = Field(default=120, gt=0)
    connect_timeout: float = Field(default=60, gt=0)

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ConfigurationError("An MCPServer takes either command= or url=.")
        if (self.args or self.env or self.cwd) if self.url else self.headers:
            raise ConfigurationError("For an MCPServer, args, env and cwd go with command=, and headers with url=.")
        return self

    async def get_tools(self) -> list[BaseTool]:
        if "tools" not in self._kept:
            connection = await self._connection()
            await connection.ready()
            if "tools" not in self._kept:  # another run may have listed them meanwhile
                self._kept["tools"] = self._as_tools(connection.tools)
        return list(self._kept["tools"])

    async def aclose(self) -> None:
        """Close this loop's connection and wait for the child to end. Later use connects and lists anew."""
        self._kept.clear()
        await _pool().close(self)

    async def __aenter__(self) -> Self:
        _pool().blocks[self] += 1
        try:
            await (await self._connection()).ready()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        blocks = _pool().blocks
        blocks[self] -= 1
        if blocks[self] <= 0:
            del blocks[self]
            await self.aclose()

    def error(self, what: str) -> ToolError:
        url = urlsplit(self.url or "")
        secrets = [value.get_secret_value() for value in (*self.env.values(), *self.headers.values())]
        secrets += [secret.rpartition(" ")[2] for secret in secrets]  # a token without its "Bearer"
        secrets += [url.password or "", *(value for _, value in parse_qsl(url.query))]
        what = what.replace(self.url, self._label) if self.url else what
        return ToolError(f"The MCP server {self._label!r} {redact(what, [s for s in secrets if len(s) >= 8])}")

    @property
    def _label(self) -> str:
        """A name that is safe to show: only the host or the program, since the rest may hold a key."""
        return self.prefix or (
            urlsplit(self.url).netloc.rpartition("@")[2] if self.url else Path(self.command or "").name
        )

    @cached_property
    def _kept(self) -> dict[str, list[BaseTool]]:
        """Holds the tools once they are listed. Being a cached property, it is forgotten when a field changes."""
        return {}

    async def _connection(self) -> "Connection":
        pool = _pool()
        if connection := pool.find(self):
            return connection
        try:
            module = await in_thread(import_module, "crewrt.tools.mcp_connection")  # half a second, the first time
        except ImportError as error:
            raise ConfigurationError(needs_extra("MCPServer", "mcp", error)) from None
        return pool.find(self) or pool.add(module.Connection(self))

    def _as_tools(self, listed: "list[Tool]") -> list[BaseTool]:
        offered = {tool.name: tool for tool in listed}
        for option in ("allowed_tools", "requires_approval", "idempotent"):
            if isinstance(chosen := getattr(self, option), list) and (unknown := set(chosen) - offered.keys()):
                raise ConfigurationError(
                    f"{option} names {sorted(unknown)}, but the MCP server {self._label!r} has only {sorted(offered)}."
                )
        return [
            self._as_tool(offered[own], name)
            for own, name in _unique_names(offered, self.prefix).items()
            if self.allowed_tools is None or own in self.allowed_tools
        ]

    def _as_tool(self, listed: "Tool", name: str) -> BaseTool:
        async def call(**arguments: Any) -> str:
            result = await (await self._connection()).call(listed.name, arguments)
            if result.is_error:
                raise self.error(f"reports: {_result_text(result)}")
            return _result_text(result)

        def applies(choice: bool | list[str]) -> bool:
            return choice if isinstance(choice, bool) else listed.name in choice

        given = listed.input_schema.get("properties") or {}
        properties = {key: spec if isinstance(spec, dict) else {} for key, spec in given.items()}  # `true` is a schema
        return StructuredTool(
            name=name,
            description=listed.description or listed.title or "",
            args_schema={**listed.input_schema, "type": "object", "properties": properties},
            func=call,
            requires_approval=applies(self.requires_approval),
            idempotent=applies(self.idempotent),
            cache=None if applies(self.idempotent) else False,
        )

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        yield None, self._label


class _Pool:
    """The connections of one event loop."""

    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        self.blocks: Counter[MCPServer] = Counter()
        """How many `async with` blocks are open on each server."""

    def find(self, server: MCPServer) -> "Connection | None":
        for connection in self.connections:
            if connection.server is server:
                if connection.is_usable:
                    return connection
                connection.retire()
        return None

    def add(self, connection: "Connection") -> "Connection":
        self.connections.add(connection)
        connection.task.add_done_callback(lambda _: self.connections.discard(connection))
        return connection

    async def close(self, server: MCPServer | None = None) -> None:
        await asyncio.gather(*(each.close() for each in self.connections if server in (None, each.server)))


def _pool() -> _Pool:
    return loop_resources().get(_Pool, _Pool, _Pool.close)


def _unique_names(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Map the server's names to the model's. The order in which the server lists them makes no difference."""
    legal = {name: legal_name(f"{prefix}_{name}" if prefix else name) for name in sorted(names)}
    uses = Counter(legal.values())
    return {
        name: short if uses[short] == 1 else legal_name(f"{short[:54]}_{sha256(name.encode()).hexdigest()[:8]}")
        for name, short in legal.items()
    }


def _result_text(result: "CallToolResult") -> str:
    texts, structured = [_block_text(block) for block in result.content], result.structured_content
    if structured is not None and not (texts and _is_repeated(structured, texts)):
        texts.append(to_json(structured).decode())
    return "\n".join(texts)


def _is_repeated(structured: Any, texts: list[str]) -> bool:
    """Servers repeat it as JSON. A plain value is wrapped, as in {"result": 5}, and a list may have a block an item."""
    is_wrapped = isinstance(structured, dict) and len(structured) == 1
    value = next(iter(structured.values())) if is_wrapped else structured
    if any(_says(text, value, structured) for text in texts):
        return True
    items = list(_items(value))
    return len(items) == len(texts) and all(map(_says, texts, items, strict=True))


def _says(text: str, *values: Any) -> bool:
    if text in values:
        return True
    with suppress(ValueError):
        return not has_too_many_values(data := text.encode()) and from_json(data) in values
    return False


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _items(item)
    elif value is not None:
        yield value


def _block_text(block: "ContentBlock") -> str:
    if block.type == "resource_link":
        return f"{block.name}: {block.uri}"
    content = block.resource if block.type == "resource" else block
    text: str | None = getattr(content, "text", None)
    return (
        f"[{getattr(content, 'mime_type', None) or 'Binary'} content, which can't be shown]" if text is None else text
    )
