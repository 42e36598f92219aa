"""What the workers in these tests run. Each call leaves a line in effects.log, and waits while its gate file exists."""

import asyncio
import os

from crewrt import Agent, Crew, Task, ToolContext, tool
from crewrt.flow import Flow, human_feedback, listen, persist, start
from crewrt.server import Caller
from crewrt.testing import ToolCall

__all__ = ["Basket", "Quitter", "Shopper", "Tally", "clerk", "desk", "echo", "listener", "teller"]


async def note(line):
    with open("effects.log", "a", encoding="utf-8") as log:
        log.write(f"{line} {os.getpid()}\n")
    while os.path.exists(f"hold {line}"):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def pay(item: str) -> str:
    await note(f"pay {item}")
    return f"paid {item}"


@tool(idempotent=True)
async def look(item: str) -> str:
    await note(f"look {item}")
    await asyncio.sleep(0.05)
    return f"saw {item}"


@tool(requires_approval=True)
async def refund(item: str, context: ToolContext) -> str:
    await note(f"refund {item}")
    return f"refunded {item} for {context.context}"


async def model(messages):
    """The prompt `do pay:a look:b` asks for those calls in turn. The answer lists their results."""
    plan = [word.split(":") for word in messages[1]["content"].partition("do ")[2].splitlines()[0].split()]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    await note(f"model {plan[0][1]}{len(results)}")
    if os.path.exists("model is down"):
        raise RuntimeError("The model is down")
    if len(results) == len(plan):
        return ", ".join(results)
    return ToolCall(plan[len(results)][0], {"item": plan[len(results)][1]})


async def hear(messages):
    await note(f"hear {messages[-1]['content']}")
    return "|".join(message["content"] for message in messages if message["role"] == "user")


clerk = Agent(role="Clerk", llm=model, tools=[pay, look, refund], checkpoint=True)
desk = Crew(tasks=[Task(description="do {plan}", expected_output="The results", agent=clerk)])
echo = Agent(name="Echo", llm=lambda messages: "|".join(m["content"] for m in messages if m["role"] == "user"))
listener = Agent(name="Listener", llm=hear)
teller = Agent(name="Teller", llm="openai/test")


@persist
class Tally(Flow):
    @start()
    @human_feedback(message="Count it?", emit=["yes", "no"])
    def count(self):
        self.state["n"] = self.state.get("n", 0) + 1

    @listen("yes")
    def report(self):
        return {"n": self.state["n"]}


@persist
class Basket(Flow):
    @start()
    async def add(self):
        await note(f"add {self.state['item']}")
        return self.state.setdefault("items", []).append(self.state["item"]) or self.state["items"]


class Shopper(Flow):
    @start()
    async def shop(self):
        return await Basket().kickoff({"id": "inner", "item": self.state["item"]})


class Quitter(Flow):
    @start()
    def leave(self):
        raise SystemExit(2)


async def context_for(owner):
    if owner == "slow":
        await note("context")
    return owner and owner.title()


def authenticate(request):
    return Caller(request.headers.get("User", "ana"), may_approve=True)
