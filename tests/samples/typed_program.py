"""A user's program, for mypy and pyright to check. A line with an ignore comment is a mistake that both must find."""

from pathlib import Path
from typing import Any, assert_type

from aiohttp import web
from pydantic import BaseModel

from crewrt import (
    LLM,
    Agent,
    AgentOutput,
    BaseTool,
    Budget,
    CheckpointConfig,
    ConditionalTask,
    Crew,
    CrewOutput,
    Escalation,
    HumanFeedbackPending,
    JsonProvider,
    LiteAgent,
    Memory,
    Process,
    RunStream,
    Session,
    State,
    StreamChunk,
    Task,
    TaskOutput,
    ToolContext,
    event_bus,
    tool,
)
from crewrt.distributed import Fleet
from crewrt.documents import FileLoader, MapLLM, StringLoader
from crewrt.events import BaseEvent, LLMCallCompletedEvent
from crewrt.flow import Counter, Flow, FlowState, and_, human_feedback, listen, or_, persist, router, start
from crewrt.hooks import LLMCallHookContext, ToolCallHookContext, after_llm_call, before_tool_call
from crewrt.knowledge import CSVKnowledgeSource, StringKnowledgeSource, TextFileKnowledgeSource
from crewrt.project import CrewBase, CrewProject, agent, before_kickoff, crew, task
from crewrt.rules import Rule, RulesWorkflow
from crewrt.server import Caller, create_app, sse_events
from crewrt.testing import AgentSimulator, ScriptedLLM, SimulationResult, SimulationScenario, ToolCall
from crewrt.tools import FileReadTool, MCPServer, ScrapeWebsiteTool, SerperDevTool, calculate, file_tools


class Report(BaseModel):
    score: int


@tool(requires_approval=True)
async def refund(order: str, context: ToolContext) -> str:
    """Refund an order."""
    assert_type(context.session, Session | None)
    return order


@tool
def double(n: int) -> int:
    """Double it."""
    return 2 * n


class Rate(BaseTool):
    name: str = "rate"
    description: str = "Rate it."
    args_schema: type[BaseModel] = Report

    def _run(self, score: int) -> str:
        return str(score)


@before_tool_call(tools=["refund"])
def cap(context: ToolCallHookContext) -> bool:
    return "order" in context.tool_input


@after_llm_call
async def redact(context: LLMCallHookContext) -> str | None:
    return context.response and context.response.replace("SECRET", "***")


@event_bus.on(LLMCallCompletedEvent)
def count(event: LLMCallCompletedEvent) -> None:
    assert_type(event.usage.total_tokens, int)


llm = LLM("openai/gpt-4o-mini", api_key="key", base_url="http://localhost:8000/v1", max_tokens=100, fallbacks=["m"])
ready_made = [
    calculate,
    SerperDevTool(n_results=3, api_key="key"),
    FileReadTool(base_dir="notes", file_path="a.txt"),
    ScrapeWebsiteTool(headers={"Accept-Language": "en"}),
    *file_tools("n"),
]
writer = Agent(
    role="Writer",
    llm=llm,
    tools=[
        refund,
        double,
        Rate(),
        MCPServer(command="python", args=["server.py"], env={"KEY": "k"}, cwd="."),
        *ready_made,
    ],
    before_tool=cap,
    after_model=[redact],
    guardrail_max_retries=1,
    budget=Budget(max_cost=0.1),
    memory=Memory("memory.db"),
    knowledge_sources=[
        StringKnowledgeSource("Bees dance."),
        TextFileKnowledgeSource(file_paths=["notes.txt"]),
        CSVKnowledgeSource(file_path=Path("prices.csv")),
    ],
)
front = Agent(
    name="Front",
    llm=ScriptedLLM([ToolCall("double", {"n": 2}), "4"]),
    sub_agents=[writer, LiteAgent(role="Helper", max_iterations=3)],
    escalation=Escalation(llm="strong"),
    states=[State("score", "Ask for it.", collects=Report)],
)
draft = Task(description="Write", agent=writer, output_pydantic=Report, output_file=Path("out.json"))
more = ConditionalTask(description="More", agent=writer, context=[draft], condition=lambda output: bool(output.raw))
team = Crew(agents=[writer], tasks=[draft, more], process="sequential", checkpoint=CheckpointConfig(Path("runs.db")))
Crew(tasks=[draft], checkpoint=CheckpointConfig(location="runs", provider=JsonProvider(), on_events=["*"]))


def mistakes() -> None:
    Agent(rol="Writer")  # type: ignore[call-overload]
    Agent(role="Writer", before_tool=redact)  # type: ignore[arg-type]
    Task(description="Write", agent="writer")  # type: ignore[arg-type]
    LLM("m", temperature="hot")  # type: ignore[arg-type]
    team.kickoff_sync(input={})  # type: ignore[call-arg]
    double("2")  # type: ignore[arg-type]


async def agents() -> None:
    assert_type(await refund("A1", ToolContext.get()), str)
    assert_type(double(2), int)
    reply = await front.kickoff("Hi", session=Session("chat", store=True))
    assert_type(reply, AgentOutput)
    assert_type(reply.pydantic, BaseModel | None)
    assert_type(reply.tool_results[0].is_error, bool)
    assert_type((await writer.kickoff("Hi", response_format=Report)).pydantic, Report)
    assert_type((await writer.kickoff_async("Hi", response_format=Report)).pydantic, Report)
    assert_type((await writer.resume("run", response_format=Report)).pydantic, Report)
    assert_type((await writer.kickoff_for_each(["Hi"], response_format=Report))[0].pydantic, Report)
    assert_type(writer.kickoff_sync("Hi", response_format=Report).pydantic, Report)
    async with writer.stream("Hi", response_format=Report) as run:
        assert_type((await run.result()).pydantic, Report)
    assert_type(await Agent(role="Writer", stream=True).kickoff("Hi"), RunStream[AgentOutput])
    assert_type((await llm.complete("Hi")).text, str)


async def crews() -> None:
    try:
        output = await team.kickoff(inputs={"topic": "bees"}, run_id="post", metadata={"user": "ann"})
    except HumanFeedbackPending as pending:
        output = await team.resume(pending.run_id, answers={pending.requests[0].id: True})
    assert_type(output, CrewOutput)
    assert_type(output.as_model(Report), Report)
    assert_type(output.tasks_output[0], TaskOutput)
    assert_type(output.tasks_output[0].as_model(Report).score, int)
    assert_type(team.kickoff_sync(), CrewOutput)
    async with team.stream(inputs={"topic": "bees"}) as run:
        async for chunk in run:
            assert_type(chunk, StreamChunk)
        async for event in run.events():
            assert_type(event, BaseEvent)
        assert_type(await run.result(), CrewOutput)
    async with event_bus.subscribe(LLMCallCompletedEvent) as events:
        async for heard in events:
            assert_type(heard.run_id, str)

    settings: dict[str, Any] = {"tasks": [draft]}
    print((await Crew(**settings).kickoff()).raw)
    if isinstance(unknown := settings["crew"], Crew):
        print(unknown.kickoff_sync().raw)

    streaming = Crew(tasks=[draft], stream=True)
    assert_type(await streaming.kickoff(), RunStream[CrewOutput])
    blocking = streaming.kickoff_sync()
    assert_type([chunk.content for chunk in blocking], list[str])
    assert_type(blocking.result, CrewOutput)


class Post(FlowState):
    drafts: list[str] = []
    laps: Counter = 0


@persist()
class Blog(Flow[Post]):
    @start()
    async def begin(self) -> str:
        return self.state.id

    @listen(or_(begin, "again"))
    def write(self) -> None:
        assert_type(self.state.drafts, list[str])
        self.state.laps += 1

    @router(and_(begin, write))
    @human_feedback("Good?", emit=["done", "again"])
    async def judge(self) -> str:
        return "done"


@persist
class Plain(Flow):
    @start()
    def begin(self) -> None:
        assert_type(self.state, dict[str, Any])


async def flows() -> None:
    flow = Blog(checkpoint=True)
    await flow.kickoff(inputs={"laps": 1})
    assert_type(flow.state, Post)
    assert_type(await flow.begin(), str)
    assert_type((await Blog.from_pending("id", True)).state, Post)
    assert_type(Plain().state, dict[str, Any])


@CrewBase
class Desk:
    agents_config: Any = "config/agents.yaml"
    tasks_config: Any
    agents: list[Agent]
    tasks: list[Task]

    @before_kickoff
    def add_defaults(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs

    @before_tool_call
    def check(self, context: ToolCallHookContext) -> None: ...

    @agent
    def writer(self) -> Agent:
        return Agent(config=self.agents_config["writer"], verbose=True)

    @task
    def article(self) -> Task:
        return Task(config=self.tasks_config["article"])

    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=self.tasks, process=Process.sequential)


class Office(CrewProject):
    @crew
    def crew(self) -> Crew:
        return Crew(agents=self.agents, tasks=[Task(config=self.tasks_config["article"])], stream=True)


async def authenticate(request: web.Request) -> Caller | None:
    return Caller("ann", may_approve=True) if request.secure else None


async def the_rest() -> None:
    assert_type(await Desk().crew().kickoff(), CrewOutput)
    assert_type(create_app({"team": team, "blog": Blog}, authenticate=authenticate, max_runs=10), web.Application)
    async for piece in sse_events(front.stream("Hi")):
        assert_type(piece, bytes)

    remote = await Fleet("postgresql://localhost/crewrt", "localhost:7233").submit("team", {"topic": "bees"})
    assert_type((await remote.result()).raw, str)

    scenario = SimulationScenario(opening_query="Hi", never_says=["as an AI"], tools_called=["refund"])
    assert_type(await AgentSimulator(front, judge_llm="openai/gpt-4o").run(scenario), SimulationResult)

    rules = await RulesWorkflow.open("handbook", create=True)
    await rules.create_rule("budget.md", {"title": "Budgets"}, "Ask first.")
    assert_type(await rules.search_rules("budget", tags=["finance"]), list[Rule])

    MapLLM(FileLoader(Path("report.pdf"), by="pages", size=2))
    assert_type((await MapLLM(StringLoader("Text", by="lines"), llm=llm).reduce(template="minutes")).raw, str)
