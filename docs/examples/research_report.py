"""A crew with a structured result, a step callback and a rate limit."""

from pydantic import BaseModel

from crewrt import Agent, Crew, Task


class Report(BaseModel):
    topic: str
    score: int


researcher = Agent(role="Researcher", goal="Research topics thoroughly", backstory="You are meticulous.")
writer = Agent(role="Writer", goal="Score what the researcher found", backstory="You are brief.")
crew = Crew(
    agents=[researcher, writer],
    tasks=[
        Task(description="Research {topic}", expected_output="Notes", agent=researcher),
        Task(description="Score how relevant {topic} is", agent=writer, output_pydantic=Report),
    ],
    step_callback=lambda step: print(f"{step.agent_role}: {step.type}"),
    max_rpm=30,
)

if __name__ == "__main__":
    print(crew.kickoff_sync({"topic": "bees"}).json)
