import operator
import os
from itertools import count
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_openai import ChatOpenAI

from benchmarks.runtimes import INSTRUCTIONS, add, add_in_a_thread, note


def build(url, model, tools, saver=None):
    return create_agent(ChatOpenAI(model=model, base_url=url), tools, system_prompt=INSTRUCTIONS, checkpointer=saver)


async def agent(url, model, store):
    saver, threads = None, count()
    if store and "://" in store:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
        from psycopg import AsyncConnection, rows

        saver = AsyncPostgresSaver(await AsyncConnection.connect(store, autocommit=True, row_factory=rows.dict_row))
        await saver.setup()
    elif store:
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        saver = AsyncSqliteSaver(await aiosqlite.connect(store))
    graph = build(url, model, [add], saver)

    async def run(prompt):
        config = {"configurable": {"thread_id": f"{os.getpid()}-{next(threads)}"}} if saver else None
        return (await graph.ainvoke({"messages": [("user", prompt)]}, config))["messages"][-1].content

    return run


async def chain(length, is_async):
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        total: int

    def count(state):
        return {"total": state["total"] + 1}

    async def count_async(state):
        return count(state)

    link = count_async if is_async else count
    builder = StateGraph(State).add_sequence([(f"link{index}", link) for index in range(length)])
    graph = builder.add_edge(START, "link0").compile()

    async def run(number):
        return (await graph.ainvoke({"total": number}, {"recursion_limit": length + 1}))["total"]

    return run


async def cycle(laps):
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        notes: Annotated[list, operator.add]

    async def lap(state):
        return {"notes": [note(len(state["notes"]))]}

    async def route(state):
        return "lap" if len(state["notes"]) < laps else END

    graph = StateGraph(State).add_node(lap).add_edge(START, "lap").add_conditional_edges("lap", route).compile()

    async def run():
        return (await graph.ainvoke({"notes": []}, {"recursion_limit": laps + 1}))["notes"]

    return run


async def streamer(url, model):
    graph = build(url, model, [])

    async def run(prompt):
        async for message, _ in graph.astream({"messages": [("user", prompt)]}, stream_mode="messages"):
            yield message.content

    return run


async def variant(url, model, tools=(add,), history=(), output=None, protocol="openai"):
    chat = ChatOpenAI(model=model, base_url=url, use_responses_api=protocol == "responses")
    structure = output and ProviderStrategy(output)
    graph = create_agent(chat, list(tools), system_prompt=INSTRUCTIONS, response_format=structure)

    async def run(prompt):
        state = await graph.ainvoke({"messages": [*history, ("user", prompt)]})
        return state.get("structured_response") or state["messages"][-1].text

    return run


def blocking(url, model):
    graph = build(url, model, [add_in_a_thread])
    return lambda prompt: graph.invoke({"messages": [("user", prompt)]})["messages"][-1].content
