"""Complete the agents, tasks and crew that a project's methods return."""

from types import MethodType
from typing import Any

from crewrt.agents.agent import Agent
from crewrt.crews.crew import Crew, Process
from crewrt.crews.task import Task
from crewrt.project.members import Kind, PlacedError, members_of


def finish_agent(project: Any, made: Any, name: str) -> Agent:
    _expect(Agent, project, made, name)
    return _with_hooks(project, made)


def finish_task(project: Any, made: Any, name: str) -> Any:
    _expect(Task, project, made, name)
    if not made.name:
        made.name = name
    return made


def finish_crew(project: Any, made: Any, name: str) -> Crew:
    """It serves a plain class too, which has no YAML, hook methods, `agents` or `tasks`."""
    is_plain, has_hooks = not hasattr(project, "_project_members"), getattr(project, "_project_hooks", ())
    _expect(Crew, project, made, name)
    crew: Crew = made.model_copy()  # the method may return a crew that other instances share
    if "name" not in crew.model_fields_set:
        crew.name = type(project).__name__
    if has_hooks and (crew.manager_agent or crew.process is Process.hierarchical):
        crew.manager_agent = _with_hooks(project, crew.manager)
    if not crew.agents:
        agents = agents_of(project) if is_plain else project.agents
        crew.agents = [agent for agent in agents if agent is not crew.manager_agent]
    if not crew.tasks:
        crew.tasks = _tasks(project)
    if has_hooks:
        _give_hooks_to_all(project, crew)
    if before := _methods(project, "before_kickoff"):
        crew.before_kickoff_callbacks = _joined(crew.before_kickoff_callbacks, before)
    if after := _methods(project, "after_kickoff"):
        crew.after_kickoff_callbacks = _joined(crew.after_kickoff_callbacks, after)
    return crew


def tasks_of(project: Any) -> list[Task]:
    """In order of definition, except that a task comes after those in its context."""
    tasks: list[Task] = [method() for method in _methods(project, "task")]
    waiting, ordered = set(tasks), []

    def place(task: Task) -> None:
        if task in waiting:
            waiting.remove(task)
            for source in task.context or ():
                place(source)
            ordered.append(task)

    for task in tasks:
        place(task)
    return ordered


def agents_of(project: Any) -> list[Agent]:
    """Those that have a task, then the rest."""
    working = [task.agent for task in _tasks(project) if task.agent]
    return list(dict.fromkeys([*working, *(method() for method in _methods(project, "agent"))]))


def _tasks(project: Any) -> list[Task]:
    return project.tasks if hasattr(project, "_project_members") else tasks_of(project)


def _methods(project: Any, kind: Kind) -> list[Any]:
    members = getattr(project, "_project_members", None) or members_of(type(project))
    return [MethodType(method, project) for method in members.get(kind, {}).values()]


def _joined(own: list[Any], more: list[Any]) -> list[Any]:
    return [*own, *(method for method in more if method not in own)]


def _expect(cls: type, project: Any, made: Any, name: str) -> None:
    if not isinstance(made, cls):
        got = "nothing" if made is None else f"a {type(made).__module__}.{type(made).__name__}"
        raise PlacedError(f"{type(project).__name__}.{name} must return a crewrt {cls.__name__}, but returned {got}.")


def _with_hooks(project: Any, agent: Agent) -> Agent:
    """A copy, so that an agent which is also used elsewhere has the project's hooks only here."""
    if not getattr(project, "_project_hooks", ()):
        return agent
    copies: dict[Agent, Agent] = vars(project).setdefault("_project_hooked", {})
    if agent not in copies:
        fields: dict[str, list[Any]] = {}
        for name, declared in project._project_hooks:
            fields.setdefault(declared.point.agent_field, []).append(declared.bound(getattr(project, name)))
        copy = agent.model_copy(update={field: [*hooks, *getattr(agent, field)] for field, hooks in fields.items()})
        copies[agent] = copies[copy] = copy
    return copies[agent]


def _give_hooks_to_all(project: Any, crew: Crew) -> None:
    """Reach the agents that no @agent method built. Tasks that hold one are copied too, for the same reason."""
    crew.agents = list(dict.fromkeys(_with_hooks(project, agent) for agent in crew.agents))
    copies: dict[Task, Task] = {}
    for task in crew.tasks:
        changes: dict[str, Any] = {}
        if task.agent and (agent := _with_hooks(project, task.agent)) is not task.agent:
            changes["agent"] = agent
        if any(source in copies for source in task.context or ()):
            changes["context"] = [copies.get(source, source) for source in task.context or ()]
        if changes:
            copies[task] = task.model_copy(update=changes)
    if copies:
        crew.tasks = [copies.get(task, task) for task in crew.tasks]
