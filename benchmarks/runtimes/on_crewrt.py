"""One shared Crew, with default settings."""

import crewrt
from benchmarks.runtimes import INSTRUCTIONS, add, chain_class


def crew_for(url, model, tools, checkpoint=None, managed=False):
    llm = crewrt.LLM(f"openai/{model}", base_url=url)
    adder = crewrt.Agent(role="Adder", goal=INSTRUCTIONS, backstory="Careful.", llm=llm, tools=tools)
    task = crewrt.Task(description="{prompt}", expected_output="The total", agent=adder)
    process = {"process": "hierarchical", "manager_llm": llm} if managed else {}
    return crewrt.Crew(agents=[adder], tasks=[task], checkpoint=checkpoint, **process)


async def agent(url, model, store):
    return runner(crew_for(url, model, [add], store and crewrt.CheckpointConfig(location=store)))


async def chain(length):
    from crewrt import flow

    cls = chain_class(flow, length)
    return lambda number: cls().kickoff({"total": number})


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
