"""`crewrt new`."""

import keyword
import re
import shlex
import sys
from pathlib import Path

import click

from crewrt import console

_STARTER = Path(__file__).parent / "starter"
_FILES = {
    "README.md": "readme.tmpl",
    ".env": "env.tmpl",
    ".gitignore": "gitignore.tmpl",
    "src/{package}/__init__.py": "init.tmpl",
    "src/{package}/crew.py": "crew.tmpl",
    "src/{package}/config/agents.yaml": "agents.tmpl",
    "src/{package}/config/tasks.yaml": "tasks.tmpl",
}


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
def new(name: Path) -> None:
    """Start a project in a new folder NAME."""
    from string import Template

    package = _package_for(name.resolve().name)
    if name.exists() and (not name.is_dir() or any(entry.name != ".git" for entry in name.iterdir())):
        raise click.ClickException(f"{name} exists and is not an empty folder. Choose another name.")
    words = {"package": package, "Class": package.title().replace("_", "").removesuffix("Crew") + "Crew"}
    if words["Class"] == "Crew":
        words["Class"] = "MyCrew"
    try:
        for place, template in _FILES.items():
            path = name / place.format(package=package)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600 if place == ".env" else 0o666)  # keys go in that one
            path.write_text(Template((_STARTER / template).read_text("utf-8")).substitute(words), "utf-8")
    except OSError as error:
        raise click.ClickException(f"{error.filename} can't be written: {error.strerror}.") from None
    console.write(
        f"Created {name}. Put a key or a model in its .env, then:\n"
        f"  cd {shlex.quote(str(name))}\n  crewrt run --input topic='honey bees'\n"
    )


def _package_for(name: str) -> str:
    from importlib.util import find_spec

    package = re.sub(r"[\W_]+", "_", name).strip("_").lower()
    if not package.isidentifier():
        raise click.BadParameter(f"{name!r} must start with a letter, to name a Python package.", param_hint="NAME")
    is_taken = keyword.iskeyword(package) or package in sys.stdlib_module_names or package in sys.modules
    found = None if is_taken else find_spec(package)
    return f"{package}_crew" if is_taken or (found and found.origin) else package
