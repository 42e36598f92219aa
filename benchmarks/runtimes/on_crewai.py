"""A crew for each run, since concurrent runs can't share one."""

from crewai import LLM, Agent, Crew, Task
from crewai.state.checkpoint_config import CheckpointConfig
from crewai.state.provider.sqlite_provider import SqliteProvider
from crewai.tools import BaseTool

from benchmarks.runtimes import INSTRUCTIONS, chain_class, cycle_class


class Add(BaseTool):
    name: str = "add"
    description: str = "Add two integers."

    def _run(self, a: int, b: int) -> int:
        return a + b


def build(llm, tools, **options):
    adder = Agent(role="Adder", goal=INSTRUCTIONS, backstory="Careful.", llm=llm, tools=tools)
    return Crew(
        agents=[adder], tasks=[Task(description="{prompt}", expected_output="The total", agent=adder)], **options
    )


async def agent(url, model, store):
    llm, tools = LLM(model=f"openai/{model}", base_url=url), [Add()]

    async def run(prompt):
        checkpoint = CheckpointConfig(location=store, provider=SqliteProvider()) if store else None
        return (await build(llm, tools, checkpoint=checkpoint).akickoff({"prompt": prompt})).raw

    return run


async def chain(length, is_async):
    from crewai.flow import flow

    cls = chain_class(flow, length, is_async)
    return lambda number: cls(suppress_flow_events=True).kickoff_async({"total": number})


async def cycle(laps):
    from crewai.flow import flow

    cls = cycle_class(flow, laps)
    return lambda: cls(suppress_flow_events=True).kickoff_async()


async def managed(url, model):
    llm, tools = LLM(model=f"openai/{model}", base_url=url), [Add()]

    async def run(prompt):
        return (await build(llm, tools, process="hierarchical", manager_llm=llm).akickoff({"prompt": prompt})).raw

    return run


async def batcher(url, model):
    crew = build(LLM(model=f"openai/{model}", base_url=url), [Add()])

    async def run(prompts):
        return [output.raw for output in await crew.akickoff_for_each([{"prompt": prompt} for prompt in prompts])]

    return run


async def streamer(url, model):
    llm = LLM(model=f"openai/{model}", base_url=url)

    async def run(prompt):
        async for chunk in await build(llm, [], stream=True).akickoff({"prompt": prompt}):
            yield chunk.content

    return run


async def relay(url, model, length):
    llm = LLM(model=f"openai/{model}", base_url=url)

    async def run(prompt):
        adder = Agent(role="Adder", goal=INSTRUCTIONS, backstory="Careful.", llm=llm)
        tasks = [Task(description="{prompt}", expected_output="The total", agent=adder) for _ in range(length)]
        return (await Crew(agents=[adder], tasks=tasks).akickoff({"prompt": prompt})).raw

    return run


def blocking(url, model):
    crew = build(LLM(model=f"openai/{model}", base_url=url), [Add()])
    return lambda prompt: crew.kickoff({"prompt": prompt}).raw


def subscribe(handler):
    from crewai import events

    for moment in ("CrewKickoff", "Task", "AgentExecution", "LLMCall"):
        for phase in ("Started", "Completed"):
            events.crewai_event_bus.on(getattr(events, f"{moment}{phase}Event"))(handler)
    for name in ("ToolUsageStartedEvent", "ToolUsageFinishedEvent"):
        events.crewai_event_bus.on(getattr(events, name))(handler)
