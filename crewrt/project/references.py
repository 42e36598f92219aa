"""The keys of an entry that name members of the project, and what each name stands for."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from crewrt.definition import did_you_mean
from crewrt.llm import registry
from crewrt.llm.model import LLM
from crewrt.project.members import Kind, PlacedError
from crewrt.threads import call_user

KINDS: dict[str, Kind] = {
    "agent": "agent",
    "context": "task",
    "tools": "tool",
    "llm": "llm",
    "function_calling_llm": "llm",
    "cache_handler": "cache_handler",
    "output_json": "output",
    "output_pydantic": "output",
    "callback": "callback",
    "callbacks": "callback",
    "step_callback": "callback",
    "guardrail": "callback",
    "guardrails": "callback",
}
_LISTS = ("context", "tools", "callbacks", "guardrails")


def check_reference(project: Any, key: str, value: Any, where: Callable[[], str]) -> None:
    kind = KINDS[key]
    known = project._project_members.get(kind, {})
    if isinstance(value, list) and key not in _LISTS and key != "guardrail":
        raise PlacedError(f"{where()}: {key} takes one name, not a list.")
    for name in value if isinstance(value, list) else [value]:
        if isinstance(name, Mapping) and kind != "llm":
            raise PlacedError(f"{where()}: {key} takes names, but got the mapping {name!r:.80}. Write only the name.")
        if not isinstance(name, str) or (name := name.strip()) in known or key.startswith("guardrail"):
            continue
        if kind == "llm" and not _looks_like_a_method(project, name, known):
            continue
        raise PlacedError(f"{where()}: {key} names {name!r}, {_what_is_missing(project, key, name, known)}")


def resolve(project: Any, key: str, value: Any) -> Any:
    known = project._project_members.get(KINDS[key], {})

    def one(name: Any) -> Any:
        if isinstance(name, Mapping):
            return LLM(**name)
        if not isinstance(name, str) or (name := name.strip()) not in known:
            return name
        member = known[name]
        if isinstance(member, type):
            return member
        return member(project) if hasattr(member, "is_factory") else MethodType(member, project)

    if key not in _LISTS and not isinstance(value, list):
        return one(value)
    made = map(one, value if isinstance(value, list | tuple) else [value])
    return [item for some in made for item in (some if isinstance(some, list | tuple) else [some])]


def in_turn(callbacks: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    async def call_each(output: Any) -> None:
        for callback in callbacks:
            await call_user(callback, output)

    return call_each


def _looks_like_a_method(project: Any, name: str, known: Mapping[str, Any]) -> bool:
    """Any other `llm:` is the name of a model, and those seldom have an underscore without a prefix."""
    if name in registry.registered or not name.isidentifier():
        return False
    return callable(getattr(type(project), name, None)) or ("_" in name and bool(did_you_mean(name, known)))


def _what_is_missing(project: Any, key: str, name: str, known: Mapping[str, Any]) -> str:
    cls, kind = type(project), KINDS[key]
    decorator = key if kind == "output" else kind
    choices = (
        f"{did_you_mean(name, known) or did_you_mean(name.lower(), known)} There are: {', '.join(known)}."
        if known
        else ""
    )
    if getattr(cls, "yaml_only", False):
        if kind in ("agent", "task"):
            return f"which is no entry of the {kind}s file.{choices}"
        return f"which takes Python. Write a @CrewBase class with a @{decorator} of that name; `crewrt new` makes one."
    if hasattr(cls, name):
        return f"but {cls.__name__}.{name} is not marked @{decorator} (from crewrt.project). Mark it, or name another."
    return f"but {cls.__name__} has no @{decorator} of that name.{choices or ' Add one.'}"
