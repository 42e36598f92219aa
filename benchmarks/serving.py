"""1,000 clients at once stream from `crewrt serve`, and from FastAPI with the fastest peer.

The model and the clients share this process and its clock, on bare sockets so that they cost little. Each chunk names
its client and its place, and each stream is checked. `direct` has the clients read the model itself: the floor.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.peers import NO_TELEMETRY, ROOT, python_for

HEAD = '{"id":"c","object":"chat.completion.chunk","created":1,"model":"m","choices":[{"index":0,"delta":'
CHUNK = re.compile(rb"<(\d+)\.(\d+)\.(\d+)>")
SERVERS = {
    "crewrt, run events": ("crewrt", "/v1/runs"),
    "crewrt, chat completions": ("crewrt", "/v1/chat/completions"),
    "FastAPI and Agno": ("agno", "/chat"),
    "direct": (None, "/v1/chat/completions"),
}


class Model:
    """Once all the clients have come, it sends each `chunks` chunks, `gap` seconds apart."""

    def plan(self, clients, chunks, gap):
        self.clients, self.chunks, self.gap = clients, chunks, gap
        self.waiting, self.all_here = [], asyncio.Event()

    async def answer(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head.lower())[1]))
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        self.waiting.append((int(re.search(rb"case (\d+)", body)[1]), writer))
        if len(self.waiting) == self.clients:
            self.all_here.set()

    async def speak(self):
        await self.all_here.wait()
        await asyncio.sleep(0.5)
        began = time.monotonic()
        for index in range(self.chunks):
            for place, (number, writer) in enumerate(self.waiting):
                if place % 10 == 0:
                    await asyncio.sleep(max(began + (index + place / self.clients) * self.gap - time.monotonic(), 0))
                text = f"<{number}.{index}.{time.monotonic_ns() // 1000}>"
                writer.write(f'data: {HEAD}{{"content":"{text}"}},"finish_reason":null}}]}}\n\n'.encode())
        for _, writer in self.waiting:
            writer.write(f'data: {HEAD}{{}},"finish_reason":"stop"}}]}}\n\ndata: [DONE]\n\n'.encode())
            writer.close()
        return began


class Reply(asyncio.Protocol):
    def __init__(self):
        self.reads, self.closed = [], asyncio.get_running_loop().create_future()

    def data_received(self, data):
        self.reads.append((time.monotonic_ns() // 1000, data))

    def connection_lost(self, error):
        self.closed.set_result(None)


async def fetch(port, method, path, body=None):
    transport, reply = await asyncio.get_running_loop().create_connection(Reply, "127.0.0.1", port)
    data = json.dumps(body) if body else ""
    headers = f"Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    transport.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode())
    await reply.closed
    return reply.reads


async def client(port, path, number):
    messages = [{"role": "user", "content": f"Tell case {number}"}]
    if path != "/v1/runs":
        return await fetch(port, "POST", path, {"model": "teller", "messages": messages, "stream": True})
    started = b"".join(data for _, data in await fetch(port, "POST", path, {"name": "teller", "messages": messages}))
    run_id = json.loads(started.partition(b"\r\n\r\n")[2])["run_id"]
    return await fetch(port, "GET", f"{path}/{run_id}/events")


def delays_in(reads, number, chunks):
    """In µs. What follows the last chunk is the run's output, which repeats them."""
    found, rest = [], b""
    for arrived, data in reads:
        rest += data
        matches = list(CHUNK.finditer(rest))
        found += [(int(match[1]), int(match[2]), arrived - int(match[3])) for match in matches]
        rest = rest[matches[-1].end() :] if matches else rest
    expected = [(number, index) for index in range(chunks)]
    if [each[:2] for each in found] not in (expected, expected * 2):
        raise SystemExit(f"Client {number} lost a chunk, or got another's")
    return [delay for _, _, delay in found[:chunks]]


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text("ascii").split() if process else [0] * 15
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


async def crowd(model, port, path, process, clients, chunks, gap):
    model.plan(clients, chunks, gap)
    streams = asyncio.gather(*(client(port, path, number) for number in range(clients)))
    await model.all_here.wait()
    used = cpu_seconds(process)
    began = await model.speak()
    replies = await streams
    seconds, used = time.monotonic() - began, cpu_seconds(process) - used
    delays = [delay for number, reads in enumerate(replies) for delay in delays_in(reads, number, chunks)]
    cuts = statistics.quantiles(delays, n=100)
    return len(delays) / seconds, 1e6 * used / len(delays), cuts[49] / 1000, cuts[98] / 1000


def start_server(runtime, model_port):
    command = [python_for(runtime), "-m", "benchmarks.runtimes.served_by_fastapi"]
    if runtime == "crewrt":
        command = [sys.executable, "-m", "crewrt", "serve", "benchmarks/runtimes/served_by_crewrt.py", "--port", "0"]
    settings = {**NO_TELEMETRY, "OPENAI_API_KEY": "none", "MODEL_URL": f"http://127.0.0.1:{model_port}/v1"}
    process = subprocess.Popen(command, cwd=ROOT, env={**os.environ, **settings}, stdout=subprocess.PIPE)
    return process, int(process.stdout.readline().rpartition(b":")[2])


async def main(options):
    model = Model()
    listener = await asyncio.start_server(model.answer, "127.0.0.1", 0, backlog=4096)
    model_port = listener.sockets[0].getsockname()[1]
    paces = {"flat out": (200, 0), "2 chunks a second each": (20, 0.5), "10 chunks a second each": (50, 0.1)}
    print("| Server | Pace | Chunks a second | Server CPU, µs a chunk | p50 ms | p99 ms |\n|" + " --- |" * 6)
    short = {}
    for name, (runtime, path) in SERVERS.items():
        if options.only not in name:
            continue
        process, port = start_server(runtime, model_port) if runtime else (None, model_port)
        try:
            await crowd(model, port, path, process, 10, 10, 0)
            for pace, (chunks, gap) in paces.items():
                figures = await crowd(model, port, path, process, options.clients, chunks, gap)
                print("| {} | {} | {:,.0f} | {:.0f} | {:,.1f} | {:,.1f} |".format(name, pace, *figures), flush=True)
            used = cpu_seconds(process)
            await crowd(model, port, path, process, options.clients, 5, 0)
            short[name] = 1e3 * (cpu_seconds(process) - used) / options.clients
        finally:
            if process:
                process.kill()
                process.wait()
    print(
        "Server CPU for a whole request with 5 chunks:", *(f"{name} {ms:.2f} ms;" for name, ms in short.items() if ms)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving")
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--only", default="", help="a part of the servers' names")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 16384), most_files))
    asyncio.run(main(parser.parse_args()))
