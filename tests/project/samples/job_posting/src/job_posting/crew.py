from pathlib import Path

from crewai import LLM, Agent, Crew, Task
from crewai.project import CrewBase, agent, crew, llm, output_pydantic, task, tool
from crewai.tools import tool as function_tool
from pydantic import BaseModel


@function_tool("Salary Survey")
def survey(query: str) -> str:
    """Find the going salary for a job."""
    return f"<<salary of {query}>>"


def note(output):
    Path("notes.txt").write_text(output.raw, encoding="utf-8")


@CrewBase
class JobPostingCrew:
    """Wired up in YAML, with two tasks that run side by side."""

    agents_config = "settings/people.yaml"
    tasks_config = "settings/work.yaml"

    @output_pydantic
    class Posting(BaseModel):
        title: str

    @llm
    def careful_llm(self):
        return LLM(model="openai/gpt-4o", temperature=0.1)

    @tool
    def salary_survey(self):
        return survey

    @agent
    def analyst(self) -> Agent:
        return Agent(config=self.agents_config["analyst"])

    @agent
    def recruiter(self) -> Agent:
        return Agent(config=self.agents_config["recruiter"])

    @agent
    def writer(self) -> Agent:
        return Agent(config=self.agents_config["writer"])

    @task
    def culture(self) -> Task:
        return Task(config=self.tasks_config["culture"])

    @task
    def pay(self) -> Task:
        return Task(config=self.tasks_config["pay"])

    @task
    def draft(self) -> Task:
        return Task(config=self.tasks_config["draft"], callback=note)

    @task
    def polish(self) -> Task:
        return Task(config=self.tasks_config["polish"])

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks)
