"""A project made of nothing but the two YAML files."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from crewrt.agents.agent import Agent
from crewrt.crews.crew import Crew
from crewrt.crews.task import Task
from crewrt.errors import ConfigurationError
from crewrt.project.base import CrewProject
from crewrt.project.decorators import agent, crew, task
from crewrt.project.files import Document, find_yaml, read_yaml


def yaml_folder(folder: Path) -> Path | None:
    """The folder or its `config`, whichever has one of the files."""
    places = (folder, folder / "config")
    return next((at for at in places if find_yaml(at / "agents.yaml") or find_yaml(at / "tasks.yaml")), None)


def project_from_yaml(folder: str | os.PathLike[str]) -> Crew:
    """The crew that a folder's `agents.yaml` and `tasks.yaml` describe. Tasks run in the order of the file."""
    root = Path(folder).resolve()
    place = yaml_folder(root) or root
    agents, tasks = read_yaml(place / "agents.yaml"), read_yaml(place / "tasks.yaml")
    agent_names, task_names = _names(agents, "role", "name"), _names(tasks, "description")

    def build_agent(project: Any, name: str) -> Agent:
        return Agent(**project.agents_config[name])

    def build_task(project: Any, name: str) -> Task:
        entry = project.tasks_config[name]
        if entry.get("agent") is None:
            if len(agent_names) > 1:
                raise ConfigurationError(f"It has no agent. Add 'agent:' with one of {', '.join(agent_names)}.")
            entry["agent"] = project._project_members["agent"][agent_names[0]](project)
        return Task(**entry)

    sources = {"base_directory": place, "agents_config": agents.origin, "tasks_config": tasks.origin}
    cls: Any = type(root.name or "crew", (CrewProject,), {**sources, "yaml_only": True})
    # Not attributes, since an agent and a task may share a name, or be called `crew`.
    cls._project_members = {
        "agent": {name: agent(_method(build_agent, name)) for name in agent_names},
        "task": {name: task(_method(build_task, name)) for name in task_names},
    }
    made: Crew = crew(_method(lambda project, name: Crew(), "crew"))(cls())
    return made


def _names(document: Document, *required: str) -> list[str]:
    """The entries to build, leaving out those that only lend their keys to others."""
    if not document.exists:
        raise ConfigurationError(f"{document.origin} does not exist. A project needs agents.yaml and tasks.yaml.")
    names = []
    for name, entry in document.entries.items():
        if isinstance(entry, Mapping) and not entry.keys().isdisjoint(required):
            names.append(name)
        elif name not in document.reused:
            raise ConfigurationError(f"{document.where(name)} has no {required[0]}. Indent '{required[0]}:' below it.")
    if not names:
        raise ConfigurationError(f"{document.origin} has no entries. Add one, with a {required[0]}.")
    return names


def _method(build: Callable[[Any, str], Any], name: str) -> Callable[[Any], Any]:
    def method(project: Any) -> Any:
        return build(project, name)

    method.__name__ = name
    return method
