from crewai import Agent, Crew, Process, Task
from crewai.project import CrewBase, agent, crew, task


@CrewBase
class HelpDesk:
    """A manager hands out the work."""

    agents_config = "config/agents.yaml"
    tasks_config = "config/tasks.yaml"

    def __init__(self, manager_model="gpt-4o"):
        self.manager_model = manager_model

    @agent
    def clerk(self) -> Agent:
        return Agent(config=self.agents_config["clerk"])

    @task
    def triage(self) -> Task:
        return Task(config=self.tasks_config["triage"])

    @task
    def reply(self) -> Task:
        settings = self.tasks_config["reply"]
        return Task(
            description=settings["description"], expected_output=settings["expected_output"], context=[self.triage()]
        )

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks, process=Process.hierarchical, manager_llm=self.manager_model)
