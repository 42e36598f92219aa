"""Load the tools that the Python files in a folder define."""

import os
import sys
from hashlib import sha256
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from crewrt.agents.tools import BaseTool
from crewrt.errors import ConfigurationError


def get_tools(folder: str | os.PathLike[str]) -> list[BaseTool]:
    """Import each `.py` file, once in a process, and return its tools: by file name, then in the order written.

    Files and variables whose names start with `_` are left out.
    """
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise ConfigurationError(f"get_tools takes a folder, but there is none at {root}.")
    invalidate_caches()
    found: dict[str, tuple[BaseTool, str]] = {}
    for file in sorted(path for path in root.glob("*.py") if path.is_file() and path.name[0] not in "_."):
        for variable, value in vars(_import(file)).items():
            if isinstance(value, BaseTool) and not variable.startswith("_"):
                first, place = found.setdefault(value.spec.name, (value, file.name))
                if first is not value:
                    raise ConfigurationError(
                        f"{place} and {file.name} in {root} each have a tool named {value.spec.name!r}. Rename one."
                    )
    if not found:
        raise ConfigurationError(f"No .py file in {root} has a tool. Mark functions with @tool, or create a BaseTool.")
    return [tool for tool, _ in found.values()]


def _import(file: Path) -> ModuleType:
    """As part of a private package, so that files can import each other and a `math.py` shadows nothing."""
    if "." in file.stem:
        raise ConfigurationError(f"The tool file {file} can't be imported with a dot in its name. Rename it.")
    package = f"_crewrt_tools_{sha256(os.fsencode(file.parent)).hexdigest()[:12]}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(file.parent)]
        sys.modules[package] = module_from_spec(spec)
    try:
        return import_module(f"{package}.{file.stem}")
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        is_sibling = missing and (file.parent / f"{missing}.py").is_file()
        hint = f" Import a file beside it as `from . import {missing}`." if is_sibling else ""
        raise ConfigurationError(
            f"The tool file {file} failed to load. {type(error).__name__}: {error}.{hint}"
        ) from error
