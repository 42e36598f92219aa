"""`@CrewBase` and `CrewProject`, two ways to make a class a project."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

from crewrt.agents.agent import Agent
from crewrt.crews.task import Task
from crewrt.errors import ConfigurationError
from crewrt.hooks import claim_hooks
from crewrt.project.assembly import agents_of, tasks_of
from crewrt.project.config import Config
from crewrt.project.environment import load_env
from crewrt.project.files import Document, find_yaml, read_yaml
from crewrt.project.members import attributes_of, members_of

_CONFIGS: dict[str, type[Agent | Task]] = {"agents_config": Agent, "tasks_config": Task}


class CrewProject:
    """Subclassing it does what `@CrewBase` does, and type checkers can see the attributes."""

    agents_config: Any
    """On the class, a path from the class's file or a mapping. On an instance, the entries."""
    tasks_config: Any
    agents: list[Agent]
    tasks: list[Task]
    base_directory: Path

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _set_up(cls)


def CrewBase[C: type](cls: C) -> C:
    """Make a project of the class and of its subclasses."""
    if not is_project(cls):
        own, decorated = vars(cls).get("__init_subclass__"), cls

        def init_subclass(subclass: Any, /, **options: Any) -> None:
            inherited: Any = super(decorated, subclass)
            (own.__get__(None, subclass) if own else inherited.__init_subclass__)(**options)
            _set_up(subclass)

        cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign, assignment]
        _set_up(cls)
    return cls


def is_project(given: object) -> bool:
    """True of a project class and of its instances."""
    return "_project_members" in dir(given if isinstance(given, type) else type(given))


@dataclass(frozen=True, slots=True)
class _ConfigAttribute:
    """The source on the class, and its entries on an instance."""

    name: str
    source: Any
    folder: Path
    is_default: bool = False

    def __get__(self, project: Any, owner: type | None = None) -> Any:
        if project is None:
            return self.source
        if self.name not in vars(project):
            self.__set__(project, self.source)
        return vars(project)[self.name]

    def __set__(self, project: Any, source: Any) -> None:
        label = f"{type(project).__name__}.{self.name}"
        if source is None or isinstance(source, Mapping):
            document = Document(label, dict(source or {}))
        elif isinstance(source, str | os.PathLike):
            document = read_yaml(self.folder / source)
        else:
            raise ConfigurationError(f"{label} takes a path or a mapping, but got a {type(source).__name__}.")
        vars(project)[self.name] = Config(project, document, _CONFIGS[self.name])


def _set_up(cls: Any) -> None:
    if "_project_members" in vars(cls):
        return
    attributes = attributes_of(cls)
    cls.base_directory = Path(vars(cls).get("base_directory") or _folder_of(cls))
    load_env(cls.base_directory)
    cls._project_members = members_of(cls)
    cls._project_hooks = [(name, hook) for name, value in attributes.items() for hook in claim_hooks(value)]
    for name in _CONFIGS:
        setattr(cls, name, _config_attribute(cls, name))
    for name, collect in (("agents", agents_of), ("tasks", tasks_of)):
        if not attributes.get(name):  # `agents = []` only declares it
            collected = cached_property(collect)
            collected.__set_name__(cls, name)
            setattr(cls, name, collected)
    cls.__init__ = _then_load(cls, cls.__init__)


def _config_attribute(cls: Any, name: str) -> _ConfigAttribute:
    default = f"config/{name.removesuffix('_config')}.yaml"
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    declared = vars(owner)[name] if owner else None
    if owner is None or (getattr(declared, "is_default", False) and find_yaml(cls.base_directory / default)):
        return _ConfigAttribute(name, default, cls.base_directory, is_default=True)
    if isinstance(declared, _ConfigAttribute):
        return declared
    return _ConfigAttribute(name, declared, cls.base_directory if owner is cls else _folder_of(owner))


def _folder_of(cls: type) -> Path:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file).absolute().parent if file else Path.cwd()  # a notebook has no file


def _then_load(cls: type, init: Callable[..., None]) -> Callable[..., None]:
    """Read both files when an instance is made, so that a mistake shows at once."""

    @wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self) is cls:
            for name in _CONFIGS:
                getattr(self, name)

    return __init__
