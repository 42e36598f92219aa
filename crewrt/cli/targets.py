"""From a command's TARGET to the agent, crew or flow that it means."""

import inspect
import os
import sys
from collections.abc import Container, Iterator
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from crewrt.definition import did_you_mean
from crewrt.errors import ConfigurationError
from crewrt.runnable import Runnable

_MAIN_FILES = ("crew.py", "src/*/crew.py", "src/*/main.py", "flow.py", "*/crew.py")


def load_target(target: str, *, model: str | None = None) -> Runnable[Any]:
    """Load a file, module or folder, with an optional `:name` after it. `model` replaces each agent's own."""
    found = _as_runnable(*_load(*_prepare(target, model)))
    if model:
        _use_model(found, model)
    return found


def load_app(target: str, *, model: str | None, store: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """All that a module has to run, by name; and the functions that it has for a server or worker."""
    from crewrt.state import CheckpointConfig

    place, name = _prepare(target, model)
    module, label = _open(place, name)
    found = {Path(place).resolve().name: module}
    if isinstance(module, ModuleType):
        names = [name] if name else _public_candidates(module, label)
        found = {name: _attribute(module, name, label) for name in names}
    for name, value in found.items():
        if not (isinstance(value, type) and issubclass(value, Runnable)):  # a flow's class makes one for each run
            value = found[name] = _as_runnable(value, f"{label}:{name}")  # noqa: PLW2901
            if model:
                _use_model(value, model)
        if store and not value.checkpoint and not getattr(value, "persistence", None):
            value.checkpoint = CheckpointConfig(store)
    return found, {name: getattr(module, name) for name in ("authenticate", "context_for") if hasattr(module, name)}


def load_flow(target: str) -> Any:
    """A flow or its class, which is not made into one, since it may need arguments."""
    from crewrt.flow import Flow

    found, label = _load(*_prepare(target, None))
    if not (isinstance(found, type) and issubclass(found, Flow) and found is not Flow):
        found = _as_runnable(found, label)
        if not isinstance(found, Flow):
            raise ConfigurationError(f"{label} is not a flow. Name one, as in app.py:MyFlow.")
    return found


def agents_in(target: Runnable[Any]) -> list[Any]:
    """Every agent that is known before the target runs."""
    if target.run_kind == "flow":  # its `tasks` and `agents` may be anything, such as methods
        return []
    of_tasks = [task.agent for task in getattr(target, "tasks", ())]
    agents = [target, *getattr(target, "agents", ()), *of_tasks, getattr(target, "manager_agent", None)]
    return [agent for agent in dict.fromkeys(agents) if agent is not None and agent.run_kind == "agent"]


def _prepare(target: str, model: str | None) -> tuple[str, str]:
    place, name = _split(target)
    if model:
        os.environ["MODEL"] = model  # reaches the agents that a flow makes as it goes
    _load_env(Path(place))
    return place, name


def _split(target: str) -> tuple[str, str]:
    place, _, name = target.rpartition(":")
    if not (place and all(part.isidentifier() for part in name.split("."))) or os.path.exists(target):
        return target, ""
    return place, name


def _use_model(target: Runnable[Any], model: str) -> None:
    for agent in agents_in(target):
        agent.llm = model
    for holder in (target, *agents_in(target)):
        for field in ("manager_llm", "planning_llm", "function_calling_llm"):
            if getattr(holder, field, None) is not None:
                setattr(holder, field, model)


def _load_env(path: Path) -> None:
    """The target's own file wins over that of the working folder."""
    here = os.getcwd()
    try:
        if path.exists():
            os.chdir(path if path.is_dir() else path.parent)
        from crewrt.project.environment import load_env  # importing the package loads the nearest

        load_env()
    finally:
        os.chdir(here)
    load_env()


def _load(place: str, name: str) -> tuple[Any, str]:
    """What is there, and what to call it in an error."""
    module, label = _open(place, name)
    if not isinstance(module, ModuleType):
        return module, label
    name = name or _only_candidate(module, label)
    return _attribute(module, name, label), f"{label}:{name}"


def _open(place: str, name: str) -> tuple[Any, str]:
    """A module, or the project that a folder of YAML files makes."""
    from crewrt.project.folder import project_from_yaml, yaml_folder

    path = Path(place)
    if path.is_dir():
        if file := _main_file(path):
            path = file
        elif yaml_folder(path) and not name:
            return project_from_yaml(path), place
        else:
            raise ConfigurationError(
                f"{path.resolve()} has no crew.py, no src/<package>/crew.py, and no agents.yaml with tasks.yaml. "
                "Name the Python file to run, or start a project with `crewrt new NAME`."
            )
    try:
        module = _import_file(path.resolve()) if path.is_file() else _import_module(place)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("crewai", "crewai_tools"):
            raise
        raise ConfigurationError(
            f"{place} imports {error.name}. Rename crewai to crewrt in its imports, and crewai_tools to crewrt.tools."
        ) from None
    return module, str(path) if path.is_file() else place


def _main_file(folder: Path) -> Path | None:
    for pattern in _MAIN_FILES:
        files = sorted(folder.glob(pattern))
        if len(files) > 1:
            raise ConfigurationError(f"{folder} has several projects: {', '.join(map(str, files))}. Name one.")
        if files:
            return files[0]
    return None


def _import_file(file: Path) -> ModuleType:
    """Import it as a part of its package, so that the imports in it work without an install."""
    if file.suffix != ".py":
        raise ConfigurationError(f"{file} is not a Python file. For agents.yaml and tasks.yaml, name their folder.")
    packages = [folder for folder in file.parents if folder.parent.name == "src" or (folder / "__init__.py").exists()]
    root = file.parent
    while root in packages:
        root = root.parent
    # `from src.app import ...` is common too, and scripts import the files beside them.
    sys.path.insert(0, str(root))
    sys.path += [str(root.parent)] * (root.name == "src") + [str(file.parent), os.getcwd()]
    if root != file.parent:
        return import_module(".".join(file.relative_to(root).with_suffix("").parts))
    name = file.stem if file.stem.isidentifier() and file.stem not in sys.modules else "crewrt_target"
    spec = spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path[:0] = [folder for folder in (os.getcwd(), os.path.abspath("src")) if os.path.isdir(folder)]
    parts = name.split(".")
    prefixes = (".".join(parts[: end + 1]) for end in range(len(parts)))
    try:
        exists = parts[-1] != "py" and all(part.isidentifier() for part in parts) and all(map(find_spec, prefixes))
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        exists = False
    if not exists:
        raise ConfigurationError(f"There is no file, folder or module {name!r}.{did_you_mean(name, os.listdir())}")
    return import_module(name)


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
        inspect.signature(build).bind()
    except TypeError as error:
        raise ConfigurationError(
            f"{label} can't be called without arguments ({error}). Name a function that makes it with them."
        ) from None
    if inspect.iscoroutinefunction(build):
        raise ConfigurationError(f"{label} is async. Name a plain function that returns what to run.")
    return build()
