"""Projects: a class whose methods build agents and tasks from `agents.yaml` and `tasks.yaml`."""

from crewrt.project.base import CrewBase, CrewProject
from crewrt.project.decorators import (
    after_kickoff,
    agent,
    before_kickoff,
    cache_handler,
    callback,
    crew,
    llm,
    output_json,
    output_pydantic,
    task,
    tool,
)
from crewrt.project.environment import load_env
from crewrt.project.folder import project_from_yaml

__all__ = [
    "CrewBase",
    "CrewProject",
    "after_kickoff",
    "agent",
    "before_kickoff",
    "cache_handler",
    "callback",
    "crew",
    "llm",
    "output_json",
    "output_pydantic",
    "project_from_yaml",
    "task",
    "tool",
]

load_env()  # projects read their keys at module level, right after this import
