"""The agents, crews and flows of the soak, shared by all its jobs, and the answer that each job must get."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from crewrt import LLM, Agent, Crew, Session, Task, tool
from crewrt.errors import ExecutionTimeoutError, FatalToolError, LLMConnectionError, LLMError
from crewrt.flow import Flow, and_, listen, start
from tests.model_server import KEY
from tests.soak.model import answer

KINDS = {"agent": 50, "session": 10, "crew": 10, "delegation": 5, "flow": 10, "nested": 5, "pause": 6, "doomed": 4}
TOOLS = {"none": 8, "quick": 4, "threaded": 2, "both": 1, "broken": 1, "broken_in_thread": 1}


@dataclass
class Plan:
    runnable: Any
    first: Any
    expected: Any
    """The answer, or the class of the error."""
    options: dict = field(default_factory=dict)


def result_of(part, name):
    if name.startswith("broken"):
        return f"Error: ValueError: broke {part}"
    return {"none": "", "both": f"quick {part} threaded {part}"}.get(name, f"{name} {part}")


@tool(idempotent=True)
async def quick(part: str) -> str:
    """Answer on the loop."""
    await asyncio.sleep(0)
    return f"quick {part}"


@tool(idempotent=True)
def threaded(part: str) -> str:
    """Answer in a thread."""
    return f"threaded {part}"


@tool(idempotent=True)
async def broken(part: str) -> str:
    """Fail on the loop."""
    raise ValueError(f"broke {part}")


@tool(idempotent=True)
def broken_in_thread(part: str) -> str:
    """Fail in a thread."""
    raise ValueError(f"broke {part}")


@tool(idempotent=True, requires_approval=True)
async def approved(part: str) -> str:
    """Wait for a person."""
    return f"approved {part}"


@tool(idempotent=True)
async def fatal(part: str) -> str:
    """End the run."""
    raise FatalToolError(part)


@tool(idempotent=True)
async def endless(part: str) -> str:
    """Never return."""
    return await asyncio.Future()


class Work:
    def __init__(self, url):
        llm = LLM("openai/test", base_url=url, api_key=KEY)

        def agent(role, *tools, llm=llm, **options):
            return Agent(role=role, goal="Help", backstory="Kind.", llm=llm, tools=list(tools), **options)

        def task(name, agent, **options):
            return Task(description=f"{{{name}}}", expected_output="Text", agent=agent, **options)

        @tool(idempotent=True)
        async def nested(part: str) -> str:
            """Run an agent on the loop."""
            return (await worker.kickoff(f"<{part}_sub:threaded>")).raw

        @tool(idempotent=True)
        def nested_in_thread(part: str) -> str:
            """Run an agent from a thread."""
            return worker.kickoff_sync(f"<{part}_sub:threaded>").raw

        class Join(Flow):
            @start()
            async def left(self):
                self.state["left"] = (await worker.kickoff(self.state["a"])).raw

            @start()
            def right(self):
                self.state["right"] = worker.kickoff_sync(self.state["b"]).raw

            @listen(and_(left, right))
            async def join(self):
                return f"{self.state['left']} | {self.state['right']}"

        self.worker = worker = agent("Worker", quick, threaded, broken, broken_in_thread, approved, fatal)
        self.host = agent("Host", nested, nested_in_thread)
        self.hurried = agent("Hurried", endless, max_execution_time=0.05)
        impatient = LLM("openai/test", base_url=url, api_key=KEY, timeout=0.05, max_retries=0)
        self.impatient = agent("Impatient", llm=impatient, max_retry_limit=0)
        tasks = [task("a", worker, async_execution=True), task("b", worker, async_execution=True), task("c", worker)]
        self.crew = Crew(agents=[worker], tasks=tasks)
        lead = agent("Lead", allow_delegation=True)
        self.team = Crew(agents=[lead, worker], tasks=[task("a", lead)])
        self.flow = Join

    def plans(self, job, kind, random, store):
        """The runs of one job, in order."""

        def order(name, tool=None):
            part, tool = f"{job}.{name}", tool or random.choices([*TOOLS], [*TOOLS.values()])[0]
            return f"<{part}:{tool}>", answer(part, result_of(part, tool))

        def through(tool, inner):
            return f"<{job}.a:{tool}>", answer(f"{job}.a", order("a_sub", inner)[1])

        def in_parts(runnable, names, tool=None):
            orders = {name: order(name, tool if name == "a" else None) for name in names}
            inputs = {name: prompt for name, (prompt, _) in orders.items()}
            return Plan(runnable, inputs, " | ".join(expected for _, expected in orders.values()))

        worker, crew = self.worker, self.crew
        match kind:
            case "agent":
                return [Plan(worker, *order("a"))]
            case "session":
                session = Session(job, store=store)
                return [Plan(worker, *order(name), {"session": session}) for name in "ab"]
            case "crew":
                return [in_parts(crew, "abc")]
            case "delegation":
                prompt, expected = through("delegate", "quick")
                return [Plan(self.team, {"a": prompt}, expected)]
            case "flow":
                return [in_parts(self.flow, "ab")]
            case "nested":
                return [Plan(self.host, *through(random.choice(["nested", "nested_in_thread"]), "threaded"))]
            case "pause":
                in_crew, in_flow = in_parts(crew, "abc", "approved"), in_parts(self.flow, "ab", "approved")
                return [random.choice([Plan(worker, *order("a", "approved")), in_crew, in_flow])]
        doomed = [
            Plan(worker, order("a", "refused")[0], LLMError),
            Plan(crew, in_parts(crew, "abc", "fatal").first, FatalToolError),
            Plan(self.flow, in_parts(self.flow, "ab", "fatal").first, FatalToolError),
            Plan(self.hurried, order("a", "endless")[0], ExecutionTimeoutError),
            Plan(self.impatient, order("a", "silence")[0], LLMConnectionError),
        ]
        return [random.choice(doomed)]
