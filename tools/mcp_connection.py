"""One connection to an MCP server, opened and closed by a task of its own."""

import asyncio
import math
import sys
from contextlib import AsyncExitStack, nullcontext
from contextvars import Context
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, INVALID_REQUEST, REQUEST_TIMEOUT, CallToolResult, Tool

from crewrt.json_size import JsonSize
from crewrt.runtime.step import describe
from crewrt.tools.errors import ToolError
from crewrt.tools.mcp_limits import LARGEST_MESSAGE, LIMITED_UTF8, MOST_TOOLS, excess, limit_response, on_excess

if TYPE_CHECKING:
    from crewrt.tools.mcp_server import MCPServer

# The SDK would import these on first use, on the event loop. This module is imported in a thread.
import_module("httpcore2")
import_module("jsonschema")


class Connection:
    """The SDK's cancel scopes must end in the task that began them, so other tasks only ask that one to stop."""

    def __init__(self, server: "MCPServer") -> None:
        self.server = server
        self.tools: list[Tool] = []
        self._client: Client | None = None
        self._child_output: Any = None
        self._failure = "it was closed"
        self._excess = ""
        self._calls = 0
        self._is_retired = False
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + server.connect_timeout)
        # It outlives the run that first needs it, so it must not hold that run's context.
        self.task = asyncio.create_task(self._own(), name="mcp connection", context=Context())
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def is_usable(self) -> bool:
        has_exited = self._child_output is not None and not self._child_output.statistics().open_send_streams
        return not (self._is_retired or has_exited or self.task.done())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self.server.error(f"could not be connected to: {self._excess or self._failure}")
        return self._client

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        self._calls += 1
        try:
            client = await self.ready()
            return await client.call_tool(name, arguments, read_timeout_seconds=self.server.timeout)
        except MCPError as error:
            raise self._explain(error) from None
        finally:
            self._calls -= 1
            if self._is_retired:
                self.retire()

    def retire(self) -> None:
        """Take no new calls, and close once those in flight are over."""
        self._is_retired = True
        if not self._calls:
            self._scope.cancel()

    async def close(self) -> None:
        self._is_retired = True
        self._scope.cancel()
        await asyncio.wait([self.task])  # unlike awaiting the task, this passes no cancellation on to it

    def _give_up(self, problem: str) -> None:
        self._excess = f"it sent a message {problem}"
        self.retire()

    def _explain(self, error: MCPError) -> ToolError:
        if error.code == REQUEST_TIMEOUT:
            return self.server.error(
                f"did not answer within {self.server.timeout:g} s. The call may have taken effect."
            )
        if error.code in (CONNECTION_CLOSED, INVALID_REQUEST):  # the second is how a forgotten session is reported
            self._is_retired = True
        if error.code == CONNECTION_CLOSED and self._excess:
            return self.server.error(
                f"was cut off, since {self._excess}. The call may have taken effect. Ask for less."
            )
        if error.code == CONNECTION_CLOSED:
            return self.server.error(f"was lost during the call, which may have taken effect: {error}")
        return self.server.error(f"refused the call: {error}")

    async def _own(self) -> None:
        try:
            with self._scope:
                async with AsyncExitStack() as stack:
                    streams = await self._open_transport(stack)
                    client = await stack.enter_async_context(Client(nullcontext(streams)))
                    await self._list_tools(client)
                    self._scope.deadline, self._client = math.inf, client
                    self._settled.set()
                    await anyio.sleep_forever()
            if not self._is_retired:
                self._failure = f"it did not answer within {self.server.connect_timeout:g} s"
        except Exception as error:
            self._failure = describe(_first_cause(error))

    async def _open_transport(self, stack: AsyncExitStack) -> Any:
        server = self.server
        if server.url:
            headers = {name: value.get_secret_value() for name, value in server.headers.items()}
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
            http.event_hooks["response"].append(partial(limit_response, self._give_up))
            # One failed request must not end the calls of other runs.
            transport = streamable_http_client(
                server.url, http_client=http, max_sse_event_size=LARGEST_MESSAGE, keep_open_on_network_error=True
            )
            return await stack.enter_async_context(transport)
        env = {name: value.get_secret_value() for name, value in server.env.items()}
        child = StdioServerParameters(
            command=str(server.command),
            args=list(map(str, server.args)),
            env=env,
            cwd=server.cwd,
            encoding=LIMITED_UTF8,
        )
        on_excess.set(self._give_up)
        # In a notebook, sys.stderr is not a file that a child can inherit.
        streams = await stack.enter_async_context(stdio_client(child, cast(TextIO, sys.__stderr__)))
        self._child_output = streams[0]
        return streams

    async def _list_tools(self, client: Client) -> None:
        size, cursor = JsonSize(), None
        while True:
            page = await client.list_tools(cursor=cursor)
            self.tools += page.tools
            size.add(page.model_dump_json(exclude_unset=True).encode())
            if problem := f"over the limit of {MOST_TOOLS:,} tools" if len(self.tools) > MOST_TOOLS else excess(size):
                self._excess = f"its list of tools is {problem}"
                raise ToolError(self._excess)
            if not (cursor := page.next_cursor):
                return


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
