"""Which agent, crew or flow of a module a command's TARGET means."""

import inspect
import os
from collections.abc import Container, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from crewrt.cli.contents import use_model
from crewrt.cli.importing import import_target
from crewrt.definition import did_you_mean
from crewrt.errors import ConfigurationError
from crewrt.introspection import signature
from crewrt.runnable import Runnable


def load_target(target: str, *, model: str | None = None) -> Runnable[Any]:
    """Load a file, module or folder, with an optional `:name` after it. `model` replaces each agent's own."""
    found = _as_runnable(*_load(target, model))
    use_model([found], model)
    return found


def load_app(target: str, *, model: str | None, for_callers: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that a module has to run, by name; and the functions that it has for a server or worker."""
    module, label, name = _import(target, model)
    if not isinstance(module, ModuleType):
        found = {Path(label).resolve().name: module}
    else:
        names = [name] if name else _public_candidates(module, label)
        if for_callers and len(names) > 1 and hasattr(module, "authenticate") and not hasattr(module, "__all__"):
            # Or they could start an inner agent by itself, past the checks of the crew or flow around it.
            raise ConfigurationError(
                f"{label} has an authenticate function, so it must say what its callers may start. "
                f"Add this line, with only those names: __all__ = {names}"
            )
        found = {name: _attribute(module, name, label) for name in names}
    for name, value in found.items():
        if not (isinstance(value, type) and issubclass(value, Runnable)):  # a flow's class makes one for each run
            found[name] = _as_runnable(value, f"{label}:{name}")
    use_model(found.values(), model)
    return found, {name: getattr(module, name) for name in ("authenticate", "context_for") if hasattr(module, name)}


def load_flow(target: str) -> Any:
    """A flow or its class, which is not made into one, since it may need arguments."""
    from crewrt.flow import Flow

    found, label = _load(target, None)
    if not (isinstance(found, type) and issubclass(found, Flow) and found is not Flow):
        found = _as_runnable(found, label)
        if not isinstance(found, Flow):
            raise ConfigurationError(f"{label} is not a flow. Name one, as in app.py:MyFlow.")
    return found


def _import(target: str, model: str | None) -> tuple[Any, str, str]:
    if model:
        os.environ["MODEL"] = model  # reaches the agents that a flow makes as it goes
    module, label, name = import_target(target)
    if isinstance(module, ModuleType):
        use_model(vars(module).values(), model)  # and those that a flow or a tool finds there
    return module, label, name


def _load(target: str, model: str | None) -> tuple[Any, str]:
    """What is there, and what to call it in an error."""
    module, label, name = _import(target, model)
    if not isinstance(module, ModuleType):
        return module, label
    name = name or _only_candidate(module, label)
    return _attribute(module, name, label), f"{label}:{name}"


def _ranked(module: ModuleType, label: str, names: Container[str]) -> list[tuple[tuple[int, bool, bool], str, Any]]:
    if not (ranked := [each for each in _candidates(module) if each[1] in names]):
        raise ConfigurationError(
            f"{label} has no crew, agent, flow or project class at its top level. "
            f"If a function builds one, name it: {label}:build_crew."
        )
    return ranked


def _public_candidates(module: ModuleType, label: str) -> list[str]:
    """A class is left out if the module has made an instance of it, which may have needed arguments."""
    ranked = _ranked(module, label, getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"]))
    made = {type(value) for _, _, value in ranked}
    return [name for _, name, value in ranked if not (isinstance(value, type) and value in made)]


def _only_candidate(module: ModuleType, label: str) -> str:
    ranked = _ranked(module, label, vars(module))
    best = min(rank for rank, _, _ in ranked)
    names = list({id(value): name for rank, name, value in ranked if rank == best}.values())
    if len(names) > 1:
        raise ConfigurationError(f"{label} has several to run: {', '.join(names)}. Name one, as in {label}:{names[0]}.")
    return names[0]


def _candidates(module: ModuleType) -> Iterator[tuple[tuple[int, bool, bool], str, Any]]:
    """The outermost kind is meant: a flow before its crews, and a crew before its agents."""
    from crewrt.project.base import is_project

    bases = {base for value in vars(module).values() if isinstance(value, type) for base in value.__mro__[1:]}
    for name, value in vars(module).items():
        cls: Any = value if isinstance(value, type) else type(value)
        if value is cls and (cls in bases or cls.__module__.partition(".")[0] == "crewrt"):
            continue
        if is_project(cls) or issubclass(cls, Runnable):
            level = {"crew": 1, "agent": 2}.get("crew" if is_project(cls) else cls.run_kind, 0)
            is_imported = value is cls and cls.__module__ != module.__name__
            yield (level, not isinstance(value, Runnable), is_imported), name, value


def _attribute(module: ModuleType, name: str, label: str) -> Any:
    from crewrt.project.base import is_project

    found: Any = module
    for part in name.split("."):
        if isinstance(found, type) and is_project(found):
            found = _called(found, label)
        if not hasattr(found, part):
            raise ConfigurationError(f"{label} has no {name!r}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _as_runnable(found: Any, label: str) -> Runnable[Any]:
    from crewrt.project.base import is_project

    if callable(found) and not isinstance(found, Runnable):
        found = _called(found, label)
    if is_project(found):
        crews = list(found._project_members.get("crew", ()))
        if len(crews) != 1 and "crew" not in crews:
            fix = f"Name one, as in {label}.{crews[0]}." if crews else "Add one that returns Crew()."
            raise ConfigurationError(f"{label} has {len(crews)} @crew methods. {fix}")
        found = _called(getattr(found, "crew" if "crew" in crews else crews[0]), label)
    if not isinstance(found, Runnable):
        kind = f"{type(found).__module__}.{type(found).__name__}"
        raise ConfigurationError(f"{label} gives a {kind}, not a crewrt crew, agent, flow or project.")
    return found


def _called(build: Any, label: str) -> Any:
    try:
        signature(build).bind()
    except TypeError as error:
        raise ConfigurationError(
            f"{label} can't be called without arguments ({error}). Name a function that makes it with them."
        ) from None
    if inspect.iscoroutinefunction(build):
        raise ConfigurationError(f"{label} is async. Name a plain function that returns what to run.")
    return build()
