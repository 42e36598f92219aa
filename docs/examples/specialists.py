"""A coordinator that hands over to specialists, streamed, over a session that totals the cost."""

import asyncio

from crewrt import Agent, Session, think
from crewrt.tools import calculate, get_current_time, serper_search

search = Agent(name="Search", description="Finds things online", tools=[serper_search])
maths = Agent(name="Maths", description="Does sums", tools=[calculate])
clock = Agent(name="Clock", description="Knows the time anywhere", tools=[get_current_time])
poet = Agent(name="Poet", description="Writes haiku", instructions="Think before you write.", tools=[think])
coordinator = Agent(name="Coordinator", instructions="Pass each request on.", sub_agents=[search, maths, clock, poet])


async def main():
    session = Session(history_window=20)
    for question in ("What is 25 * 48 + 100?", "And half of that?"):
        async with coordinator.stream(question, session=session) as run:
            async for chunk in run:
                print(f"[{chunk.tool_name}] " if chunk.type == "tool_use" else chunk.content, end="")
            print(f" ({(await run.result()).agent_name})")
    print(len(session.history), "messages,", session.token_usage.total_tokens, "tokens, cost", session.cost)


if __name__ == "__main__":
    asyncio.run(main())
