"""A bare aiohttp and json loop with no features."""

import json

import aiohttp

from benchmarks.runtimes import INSTRUCTIONS, add

NUMBER = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": add.__doc__, "parameters": PARAMETERS}}]


def opening(prompt):
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": prompt}]


async def agent(url, model, store):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def run(prompt):
        messages = opening(prompt)
        while True:
            body = {"model": model, "messages": messages, "tools": TOOLS}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                message = json.loads(await response.read())["choices"][0]["message"]
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            for call in message["tool_calls"]:
                result = await add(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})

    return run


async def streamer(url, model):
    session = aiohttp.ClientSession()

    async def run(prompt):
        body = {"model": model, "messages": opening(prompt), "stream": True}
        async with session.post(f"{url}/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        yield choice["delta"].get("content")

    return run
