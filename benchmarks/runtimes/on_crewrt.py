"""One shared Crew, with default settings."""

import crewrt
from benchmarks.runtimes import INSTRUCTIONS, add, add_in_a_thread, chain_class, cycle_class


def crew_for(url, model, tools, checkpoint=None, managed=False):
    llm = crewrt.LLM(f"openai/{model}", base_url=url)
    adder = crewrt.Agent(role="Adder", goal=INSTRUCTIONS, backstory="Careful.", llm=llm, tools=tools)
    task = crewrt.Task(description="{prompt}", expected_output="The total", agent=adder)
    process = {"process": "hierarchical", "manager_llm": llm} if managed else {}
    return crewrt.Crew(agents=[adder], tasks=[task], checkpoint=checkpoint, **process)


async def agent(url, model, store):
    return runner(crew_for(url, model, [add], store and crewrt.CheckpointConfig(location=store)))


async def chain(length, is_async):
    from crewrt import flow

    cls = chain_class(flow, length, is_async)
    return lambda number: cls().kickoff({"total": number})


async def cycle(laps):
    from crewrt import flow

    cls = cycle_class(flow, laps)
    return lambda: cls().kickoff()


async def managed(url, model):
    return runner(crew_for(url, model, [add], managed=True))


async def batcher(url, model):
    crew = crew_for(url, model, [add])

    async def run(prompts):
        return [output.raw for output in await crew.kickoff_for_each([{"prompt": prompt} for prompt in prompts])]

    return run


def runner(crew):
    async def run(prompt):
        return (await crew.kickoff(inputs={"prompt": prompt})).raw

    return run


async def streamer(url, model):
    crew = crew_for(url, model, [])

    async def run(prompt):
        async with crew.stream(inputs={"prompt": prompt}) as stream:
            async for chunk in stream:
                yield chunk.content

    return run


async def relay(url, model, length):
    crew = crew_for(url, model, [])
    crew.tasks = [
        crewrt.Task(description="{prompt}", expected_output="The total", agent=crew.agents[0]) for _ in range(length)
    ]
    return runner(crew)


async def variant(url, model, tools=(add,), history=(), output=None, protocol="openai", hook=None, **more):
    api = {"api": "responses"} if protocol == "responses" else {}
    llm = crewrt.LLM(f"{'openai' if api else protocol}/{model}", base_url=url, api_key="none", **api)
    hooks = dict.fromkeys(("before_model", "after_model", "before_tool", "after_tool"), hook)
    options = {"checkpoint": more.get("checkpoint"), "knowledge_sources": more.get("knowledge"), **hooks}
    adder = crewrt.Agent(name="Adder", instructions=INSTRUCTIONS, llm=llm, tools=list(tools), **options)
    store = "sessions" in more and crewrt.CheckpointConfig(more["sessions"])

    async def run(prompt, session=None):
        session = session and crewrt.Session(session, store=store)
        messages = [*history, {"role": "user", "content": prompt}]
        answer = await adder.kickoff(messages, response_format=output, session=session)
        return answer.pydantic or answer.raw

    return run


def blocking(url, model):
    crew = crew_for(url, model, [add_in_a_thread])
    return lambda prompt: crew.kickoff_sync({"prompt": prompt}).raw


def subscribe(handler):
    from crewrt.events import BaseEvent

    crewrt.event_bus.on(BaseEvent)(handler)
