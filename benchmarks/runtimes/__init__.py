"""One module for each runtime, written the way its own docs show.

`agent(url, model, store)` returns `async run(prompt) -> answer` for an agent with the `add` tool, checkpointed to the
SQLite file `store` if that is given. `streamer(url, model)` returns `run(prompt)`, an async iterator of text.
`variant(url, model, **features)` is `agent` with one feature in use, and `blocking` is it through the sync interface.
The workloads that only some runtimes take part in use `chain`, `cycle`, `managed`, `batcher` and `relay`.
"""

INSTRUCTIONS = "You add numbers with the add tool."


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def add_in_a_thread(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


add_in_a_thread.__name__ = "add"


def spare_tool(number):
    async def look_up(customer: str, year: int, archived: bool = False) -> str:
        """Look up a customer's records for a year."""
        return ""

    look_up.__name__ = f"look_up_{number}"
    return look_up


def chain_class(flow, length, is_async):
    """A flow of methods that each add one to the state, made with the `flow` module of crewrt or CrewAI."""

    def link(index):
        def count(self):
            self.state["total"] += 1
            return self.state["total"]

        async def count_async(self):
            return count(self)

        method = count_async if is_async else count
        method.__name__ = f"link{index}"
        return (flow.listen(f"link{index - 1}") if index else flow.start())(method)

    members = {f"link{index}": link(index) for index in range(length)}
    return type(flow.Flow)("Chain", (flow.Flow,), {**members, "__module__": __name__})


def note(lap):
    return {"role": "assistant", "content": f"Note {lap}"}


def cycle_class(flow, laps):
    """A flow that appends a message to its state on each lap."""

    class Cycle(flow.Flow):
        max_method_calls: int = laps

        @flow.start()
        async def begin(self):
            self.state["notes"] = []

        @flow.router(flow.or_(begin, "again"))
        async def lap(self):
            notes = self.state["notes"]
            notes.append(note(len(notes)))
            return "again" if len(notes) < laps else "done"

        @flow.listen("done")
        async def finish(self):
            return self.state["notes"]

    return Cycle
