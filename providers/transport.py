"""POST to one fixed address, on aiohttp's connection pool and response parser.

`ClientSession` is left out. It builds the URL, headers, cookies and tracing anew for each request, which costs more
than all the rest of a model call, and its cookies and redirects are things that a shared, keyed client must not have.
"""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from crewrt.resources import loop_resources

CONNECT_TIMEOUT = 30.0
READ_SIZE = 2**16

TransportError = (aiohttp.ClientError, HttpProcessingError, OSError)
_NOT_BEGUN: Any = None


class OverdueError(TimeoutError):
    """The whole exchange took too long."""


class Exchange:
    """A request that is under way. The `with` block frees the connection, or closes it if unfinished."""

    __slots__ = ("_connection", "_is_overdue", "_pool", "content", "headers", "status")
    status: int
    headers: Mapping[str, str]

    def __init__(self, pool: _Pool, connection: Connection) -> None:
        self._pool, self._connection, self._is_overdue = pool, connection, False
        self.content: aiohttp.StreamReader = _NOT_BEGUN

    async def let_data_gather(self, seconds: float) -> None:
        """Leave what arrives with the system for a moment, so that it costs one wake-up and one read."""
        transport = self._connection.transport
        if transport is not None and transport.is_reading() and not self.content.is_eof():
            transport.pause_reading()
            await asyncio.sleep(seconds)
            if not transport.is_closing():
                transport.resume_reading()

    def expire(self) -> None:
        """Breaking the connection wakes the reader, whatever it waits for."""
        if self.content is _NOT_BEGUN or not self.content.is_eof():
            self._is_overdue = True
            self._break()

    def _break(self) -> None:
        if self._connection.transport is not None:
            self._connection.transport.abort()  # closing would first finish sending the request

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._pool.deadlines.pop(self, None)
        # A connection with unread data may have stopped reading, and would hang its next user.
        if self.content is not _NOT_BEGUN and self.content.at_eof():
            self._connection.release()
        else:
            self._break()
            self._connection.close()
        if self._is_overdue and isinstance(error, Exception | None):
            raise OverdueError


class Endpoint:
    def __init__(
        self, url: URL, headers: Mapping[str, str], timeout: float | None, total_timeout: float | None
    ) -> None:
        self._timeout, self._total_timeout = timeout, total_timeout
        self._url, self._headers = url, headers
        self._connect_timeout = aiohttp.ClientTimeout(connect=connect_timeout(timeout))
        self._request: aiohttp.ClientRequest | None = None
        self._head = b""

    async def post(self, body: bytes) -> Exchange:
        resources = loop_resources()
        pool = resources.get(_Pool, _Pool, _Pool.shut)
        if self._request is None:
            proxy = proxy_for(self._url)
            self._request = aiohttp.ClientRequest(
                "POST", self._url, headers=self._headers, proxy=proxy, loop=resources.loop
            )
        try:  # the time covers the look-up of the name, a proxy's tunnel and TLS
            connection = await pool.connect(self._request, [], self._connect_timeout)
        except TimeoutError:
            raise aiohttp.ConnectionTimeoutError from None
        exchange = Exchange(pool, connection)
        try:
            if self._total_timeout:
                pool.watch(exchange, self._total_timeout)
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None:
                raise aiohttp.ServerDisconnectedError
            if not self._head:  # not before connecting, which adds a proxy's credentials
                self._head = _write_head(self._request)
            with suppress(AttributeError):
                transport.max_size = READ_SIZE  # type: ignore[attr-defined]  # the default costs an mmap a read
            protocol.set_response_params(read_until_eof=True, read_timeout=self._timeout, read_bufsize=READ_SIZE)
            transport.write(b"%b%d\r\n\r\n%b" % (self._head, len(body), body))
            del body  # the wait for a model is long, and a thousand runs may be in it
            protocol.start_timeout()
            head, content = await protocol.read()
            while head.code < 200:
                head, content = await protocol.read()
        except BaseException as error:
            exchange.__exit__(None, error, None)
            raise
        exchange.status, exchange.headers, exchange.content = head.code, head.headers, content
        return exchange


class _Pool(aiohttp.TCPConnector):
    """One alarm serves the deadlines of all requests, since a timer for each would slow them all."""

    def __init__(self) -> None:
        super().__init__(limit=0)  # a cap would queue runs behind each other
        self.deadlines: dict[Exchange, float] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def watch(self, exchange: Exchange, seconds: float) -> None:
        deadline = self.deadlines[exchange] = self._loop.time() + seconds
        if deadline < self._alarm_at:
            self._set_alarm(deadline)

    async def shut(self) -> None:
        self._set_alarm(math.inf)
        await self.close()

    def _set_alarm(self, when: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = when
        self._alarm = self._loop.call_at(when, self._ring, context=Context()) if when < math.inf else None

    def _ring(self) -> None:
        now = max(self._loop.time(), self._alarm_at)
        for exchange in [exchange for exchange, deadline in self.deadlines.items() if deadline <= now]:
            del self.deadlines[exchange]
            exchange.expire()
        self._set_alarm(min(self.deadlines.values(), default=math.inf))

    async def _create_connection(self, *args: Any, **kwargs: Any) -> Any:
        """A socket keeps the context that it was opened in, and with it that run and all its messages."""
        opening = asyncio.create_task(super()._create_connection(*args, **kwargs), context=Context())
        try:
            return await opening
        except asyncio.CancelledError:
            if opening.done() and not opening.cancelled() and opening.exception() is None:
                opening.result().close()
            raise


def connect_timeout(timeout: float | None) -> float:
    return min(CONNECT_TIMEOUT, timeout or CONNECT_TIMEOUT)


def _write_head(request: aiohttp.ClientRequest) -> bytes:
    """All up to the value of Content-Length."""
    url = request.url
    target = str(url) if request.proxy and url.scheme == "http" else url.raw_path_qs
    headers = [f"{name}: {value}" for name, value in request.headers.items() if name.lower() != "content-length"]
    return "\r\n".join([f"POST {target} HTTP/1.1", *headers, "Content-Length: "]).encode()


def proxy_for(url: URL) -> URL | None:
    proxy = getproxies().get(url.scheme)
    if not proxy or url.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(url.host or ""):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")
