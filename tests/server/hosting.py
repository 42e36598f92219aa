"""A served app on a real socket, and a small client for it."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from crewrt.server import create_app
from tests.builders import spawn


@dataclass
class Frame:
    id: str | None
    type: str
    data: dict


async def frames(response):
    """Parse server-sent events. A heartbeat has the type `:`."""
    fields = {}
    async for raw in response.content:
        if line := raw.decode().rstrip("\n"):
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            yield Frame(fields.get("id"), fields.get("event", ":"), json.loads(fields.get("data", "{}")))
            fields = {}


def text_in(received):
    return "".join(frame.data["chunk"] for frame in received if frame.type == "llm_stream_chunk")


class Client:
    def __init__(self, url, http, headers=None):
        self.url, self.http, self.headers = url, http, headers or {}

    def sending(self, **headers):
        return Client(self.url, self.http, {**self.headers, **headers})

    def open(self, method, path, body=None, **options):
        return self.http.request(method, self.url + path, json=body, headers=self.headers, **options)

    async def call(self, method, path, body=None, **options):
        """The status and the JSON."""
        async with self.open(method, path, body, **options) as response:
            return response.status, await response.json(content_type=None)

    async def start(self, name, **body):
        status, answer = await self.call("POST", "/v1/runs", {"name": name, **body})
        assert status == 200, answer
        return answer["run_id"]

    async def events(self, run_id, *, after=None, until=lambda frame: False):
        client, received = self.sending(**{"Last-Event-ID": after}) if after else self, []
        async with client.open("GET", f"/v1/runs/{run_id}/events") as response:
            assert response.status in (200, 204), await response.text()
            async for frame in frames(response):
                received.append(frame)
                if until(frame):
                    break
        return received

    async def finish(self, run_id):
        """The run once it has ended or paused."""
        await self.events(run_id)
        return (await self.call("GET", f"/v1/runs/{run_id}"))[1]

    async def answer(self, run_id, answers):
        return await self.call("POST", f"/v1/runs/{run_id}/answers", {"answers": answers})


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


@asynccontextmanager
async def hosted(app, prefix=""):
    runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        async with session() as http:
            yield Client(f"http://127.0.0.1:{runner.addresses[0][1]}{prefix}", http)
    finally:
        await runner.cleanup()


def serving(targets, **settings):
    return hosted(create_app(targets, **{"drain_seconds": 0, **settings}))


@asynccontextmanager
async def serving_process(*arguments, **environment):
    """`crewrt serve` in a process of its own. Yields that and a client."""
    process = await spawn("-m", "crewrt", "serve", "--port", "0", *arguments, **environment)
    try:
        line = (await process.stdout.readline()).decode()
        assert " at http" in line, (await process.stderr.read()).decode()
        async with session() as http:
            yield process, Client(line.split()[-1], http)
    finally:
        if process.returncode is None:
            process.kill()
        await asyncio.shield(process.communicate())
