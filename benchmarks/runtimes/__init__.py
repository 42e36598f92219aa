"""One module for each runtime, written the way its own docs show.

`agent(url, model, store)` returns `async run(prompt) -> answer` for an agent with the `add` tool, checkpointed to the
SQLite file `store` if that is given. `streamer(url, model)` returns `run(prompt)`, an async iterator of text.
The workloads that only some runtimes take part in use `managed` and `batcher`.
"""

INSTRUCTIONS = "You add numbers with the add tool."


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b
