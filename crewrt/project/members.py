"""The decorated members of a project class, and building each of them once an instance."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from inspect import iscoroutinefunction, isfunction
from typing import Any, Literal, cast
from weakref import WeakSet

from crewrt.errors import ConfigurationError
from crewrt.introspection import signature

Kind = Literal[
    "agent", "task", "crew", "llm", "tool", "callback", "cache_handler", "output", "before_kickoff", "after_kickoff"
]
Members = dict[Kind, dict[str, Any]]

output_classes: WeakSet[type] = WeakSet()


class PlacedError(ConfigurationError):
    """Its message already says where in the project the mistake is."""


@dataclass(slots=True)
class Build:
    """A call to a decorated method that has not returned yet."""

    project: object
    key: tuple[Any, ...]
    name: str
    entry: Callable[[], str] | None = None
    """Describes the YAML entry that it read last."""


building: ContextVar[tuple[Build, ...]] = ContextVar("crewrt_project_builds", default=())


def members_of(cls: type) -> Members:
    """In order of definition, a base class's first. An override keeps the place of what it replaces."""
    found: Members = {}
    for name, value in attributes_of(cls).items():
        if isinstance(value, type) and value in output_classes:
            found.setdefault("output", {})[name] = value
        elif isfunction(value) and hasattr(value, "project_kind"):
            found.setdefault(value.project_kind, {})[name] = value
    return found


def attributes_of(cls: type) -> dict[str, Any]:
    return {name: value for base in reversed(cls.__mro__[:-1]) for name, value in vars(base).items()}


def needs_arguments(method: Callable[..., Any]) -> bool:
    parameters = list(signature(method).parameters.values())[1:]
    return any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def mark[F: Callable[..., Any]](method: F, kind: Kind) -> F:
    if not isfunction(method):
        other = " To make a tool of a function, import tool from crewrt.tools." if kind == "tool" else ""
        raise ConfigurationError(f"@{kind} from crewrt.project goes on a method, with no arguments after it.{other}")
    vars(method)["project_kind"] = kind
    return method


def built_once[F: Callable[..., Any]](method: F, kind: Kind, finish: Callable[[Any, Any, str], Any] | None = None) -> F:
    """`finish(project, made, name)` completes what the method returns."""
    name = mark(method, kind).__name__
    if iscoroutinefunction(method):
        raise ConfigurationError(
            f"{method.__qualname__} only builds a definition, so @{kind} takes a plain def. "
            "Work that must be awaited can go in an async @before_kickoff method."
        )

    @wraps(method)
    def build(self: Any, *args: Any, **kwargs: Any) -> Any:
        built, key = vars(self).setdefault("_project_built", {}), (method, args, *kwargs.items())
        try:
            return built[key]
        except KeyError:
            pass
        except TypeError:  # arguments such as lists can't be remembered
            built, key = {}, (object(),)
        this, outer = Build(self, key, name), building.get()
        _refuse_a_circle(this, outer)
        token = building.set((*outer, this))
        try:
            made = method(self, *args, **kwargs)
            return built.setdefault(key, finish(self, made, name) if finish else made)
        except ConfigurationError as error:
            if this.entry is None or type(error) is not ConfigurationError:
                raise
            raise PlacedError(f"{this.entry()}: {error}") from error
        except RecursionError as error:
            if this.entry is None or any(build.entry for build in outer):  # the first entry is the one to name
                raise
            raise PlacedError(
                f"{this.entry()} needs a chain of later entries that is too long for Python's recursion limit. "
                "Put each task after those in its context."
            ) from error
        finally:
            building.reset(token)

    vars(build)["is_factory"] = True
    return cast(F, build)


def _refuse_a_circle(this: Build, outer: tuple[Build, ...]) -> None:
    for index, earlier in enumerate(outer):
        if earlier.project is this.project and earlier.key == this.key:
            place = earlier.entry() if earlier.entry else type(this.project).__name__
            circle = " -> ".join(build.name for build in (*outer[index:], this))
            raise PlacedError(f"{place}: these need each other: {circle}. Remove one of the references.")
