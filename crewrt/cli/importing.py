"""From a command's TARGET to the module that it names, with its `.env` loaded."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from crewrt.definition import did_you_mean
from crewrt.errors import ConfigurationError
from crewrt.knowledge.reading import KNOWLEDGE_FOLDERS

_MAIN_FILES = ("crew.py", "src/*/crew.py", "src/*/main.py", "flow.py", "*/crew.py")


def import_target(target: str) -> tuple[Any, str, str]:
    """A module, or the crew of a folder of YAML files; what to call that in an error; and the name after the colon."""
    place, name = _split(target)
    _load_env(Path(place))
    _offer_knowledge(Path(place))
    return *_open(place, name), name


def _split(target: str) -> tuple[str, str]:
    place, _, name = target.rpartition(":")
    if not (place and all(part.isidentifier() for part in name.split("."))) or os.path.exists(target):
        return target, ""
    return place, name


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


def _offer_knowledge(path: Path) -> None:
    """A project that is run from outside its folder still reads its own files."""
    folder = (path if path.is_dir() else path.parent) / "knowledge"
    if folder.is_dir() and folder not in KNOWLEDGE_FOLDERS:
        KNOWLEDGE_FOLDERS.insert(0, folder)


def _open(place: str, name: str) -> tuple[Any, str]:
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
