from crewai import Agent, Crew, Process, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.project import CrewBase, after_kickoff, agent, before_kickoff, crew, task

from market_report.tools.price_tool import PriceTool


@CrewBase
class MarketReport:
    """The layout of CrewAI's own template."""

    agents: list[BaseAgent]
    tasks: list[Task]

    @before_kickoff
    def add_year(self, inputs):
        inputs["year"] = "2031"
        return inputs

    @after_kickoff
    def sign(self, result):
        result.raw += " -- the market desk"
        return result

    @agent
    def researcher(self) -> Agent:
        return Agent(config=self.agents_config["researcher"], tools=[PriceTool()], verbose=True)

    @agent
    def reporting_analyst(self) -> Agent:
        return Agent(config=self.agents_config["reporting_analyst"], allow_delegation=False, max_iter=5, max_rpm=100)

    @task
    def research_task(self) -> Task:
        return Task(config=self.tasks_config["research_task"])

    @task
    def risks_task(self) -> Task:
        return Task(config=self.tasks_config["risks_task"])

    @task
    def reporting_task(self) -> Task:
        return Task(config=self.tasks_config["reporting_task"], output_file="output/report.md")

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks, process=Process.sequential, verbose=True)
