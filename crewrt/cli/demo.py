"""`crewrt demo`."""

import time
from typing import Any

import click

import crewrt
from crewrt import console

LOCAL_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"


@click.command()
@click.argument("topic", default="honey bees")
@click.option("--model", help="By default the configured model, or else a small local one.")
def demo(topic: str, model: str | None) -> None:
    """Stream a crew in which a researcher briefs a writer on TOPIC."""
    import asyncio

    from crewrt.llm.registry import configured_model

    if model := model or configured_model():
        console.write(f"Using {model}.\n")
    else:
        model = LOCAL_MODEL
        console.write(f"No MODEL or API key is set, so this uses a small local model: {model}.\n")
    small: dict[str, Any] = {"temperature": 0.2, "max_tokens": 300} if model.startswith("local/") else {}
    asyncio.run(_stream(_crew(crewrt.LLM(model, **small)), topic))


def _crew(llm: crewrt.LLM) -> crewrt.Crew:
    researcher = crewrt.Agent(role="Researcher", goal="Find accurate facts about {topic}", llm=llm)
    writer = crewrt.Agent(role="Writer", goal="Explain {topic} clearly", llm=llm)
    research = crewrt.Task(
        description="List three short facts about {topic}.",
        expected_output="A numbered list of three sentences.",
        agent=researcher,
    )
    article = crewrt.Task(
        description="Write one short paragraph about {topic} for a curious child.",
        expected_output="One paragraph of plain prose.",
        agent=writer,
    )
    return crewrt.Crew(agents=[researcher, writer], tasks=[research, article])


async def _stream(crew: crewrt.Crew, topic: str) -> None:
    started, speaker = time.monotonic(), None
    async with crew.stream(inputs={"topic": topic}) as run:
        async for chunk in run:
            if chunk.agent_role != speaker:
                console.write(f"{chr(10) if speaker else ''}\n== {chunk.agent_role} ==\n")
                speaker = chunk.agent_role
            console.write("\n[starting again]\n" if chunk.type == "reset" else chunk.content)
        usage = (await run.result()).token_usage
    seconds = time.monotonic() - started
    console.write(f"\n\n{usage.successful_requests} model calls, {usage.total_tokens} tokens, {seconds:.1f} s\n")
