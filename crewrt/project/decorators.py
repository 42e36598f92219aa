"""The decorators that say what each method of a project is."""

from collections.abc import Callable
from typing import Any

from crewrt.project.assembly import finish_agent, finish_crew, finish_task
from crewrt.project.members import Kind, built_once, mark, needs_arguments, output_classes


def agent[F: Callable[..., Any]](method: F) -> F:
    """It returns an Agent, which a task's `agent:` names by the method's name."""
    return built_once(method, "agent", finish_agent)


def task[F: Callable[..., Any]](method: F) -> F:
    """It returns a Task, which `context:` names by the method's name."""
    return built_once(method, "task", finish_task)


def crew[F: Callable[..., Any]](method: F) -> F:
    """It returns the Crew, which gets the project's kickoff hooks, and its agents and tasks if it has none."""
    return built_once(method, "crew", finish_crew)


def before_kickoff[F: Callable[..., Any]](method: F) -> F:
    """It takes the inputs and returns those to use."""
    return mark(method, "before_kickoff")


def after_kickoff[F: Callable[..., Any]](method: F) -> F:
    """It takes the output and returns what kickoff should."""
    return mark(method, "after_kickoff")


def llm[F: Callable[..., Any]](method: F) -> F:
    """It returns a model, for `llm:` and `function_calling_llm:`."""
    return built_once(method, "llm")


def cache_handler[F: Callable[..., Any]](method: F) -> F:
    """It returns a tool cache, for `cache_handler:`."""
    return built_once(method, "cache_handler")


def tool[F: Callable[..., Any]](method: F) -> F:
    """For `tools:`. It returns a tool or a list of them; or, if it needs arguments, it is the tool."""
    return _factory_or_itself(method, "tool")


def callback[F: Callable[..., Any]](method: F) -> F:
    """For callbacks and guardrails. It returns the function to call; or, if it needs arguments, it is that function."""
    return _factory_or_itself(method, "callback")


def output_pydantic[F: Callable[..., Any]](model: F) -> F:
    """On a nested pydantic class, or a method that returns one, for `output_pydantic:` and `output_json:`."""
    if not isinstance(model, type):
        return built_once(model, "output")
    output_classes.add(model)
    return model


output_json = output_pydantic


def _factory_or_itself[F: Callable[..., Any]](method: F, kind: Kind) -> F:
    return method if needs_arguments(mark(method, kind)) else built_once(method, kind)
