"""An agent put together from files in the working folder: .env, system.md, rules.txt and my_tools/*.py."""

from crewrt import LLM, Agent, load_prompt_from
from crewrt.tools import get_tools

agent = Agent(
    name="Solver",
    llm=LLM.from_env(".env"),
    instructions=load_prompt_from(["system.md", "rules.txt"]),
    tools=get_tools("my_tools"),
    stream=True,
)

if __name__ == "__main__":
    stream = agent.kickoff_sync("What is the square root of 1 + 24?")
    for chunk in stream:
        print(chunk.type, chunk.content or chunk.result or chunk.arguments)
    print(stream.result.raw)
