"""A user's program type-checks against the package as it is installed."""

import ast
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from pydantic import BaseModel

from crewrt import LLM, Agent, Crew, Task
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM
from tests.builders import ROOT, agent

CHECKERS = {"mypy": ["--strict", "--config-file=", "--python-executable"], "pyright": ["--pythonpath"]}

PYRIGHT = {"typeCheckingMode": "strict", "reportUnnecessaryTypeIgnoreComment": "error"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The Python of an environment that holds the wheel's files, and borrows the dependencies."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    shutil.copytree(ROOT / "crewrt", packages / "crewrt", ignore=shutil.ignore_patterns("__pycache__"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    return home / "bin" / "python"


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_users_program_type_checks(checker, installed, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests" / "samples" / "typed_program.py", tmp_path)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(PYRIGHT), "utf-8")
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks the network for its newest version
    monkeypatch.delenv("PYTHONPATH", raising=False)

    command = [sys.executable, "-m", checker, *CHECKERS[checker], installed, "typed_program.py"]
    checked = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)

    assert checked.returncode == 0, checked.stdout + checked.stderr


def declared_keywords(name):
    stub = ast.parse((ROOT / "crewrt" / "typed.pyi").read_text("utf-8"))
    found = [node for node in stub.body if isinstance(node, ast.ClassDef) and node.name == name]
    own = {line.target.id for node in found for line in node.body}
    return own.union(*(declared_keywords(base.id) for node in found for base in node.bases))


@pytest.mark.parametrize("cls", [Agent, Task, Crew, LLM])
def test_checkers_know_each_keyword(cls):
    accepted = {key for name, field in cls.model_fields.items() for key in (name, field.alias or name)}
    differences = {LLM: {"model", "endpoint", "azure_endpoint"}, Task: set()}.get(cls, {"stream", "streaming"})

    assert declared_keywords(f"{cls.__name__}Keywords") ^ {*accepted, *cls.not_honoured} == differences


class Report(BaseModel):
    score: int


class Other(BaseModel):
    score: int


async def output_of(**structure):
    task = Task(description="Rate it", agent=agent(ScriptedLLM(['{"score": 9}'])), **structure)
    return await Crew(tasks=[task]).kickoff()


@pytest.mark.parametrize("field", ["output_pydantic", "output_json"])
async def test_as_model_gives_the_structured_answer(field):
    output = await output_of(**{field: Report})

    assert output.as_model(Report) == output.tasks_output[0].as_model(Report) == Report(score=9)


@pytest.mark.parametrize(("structure", "held"), [({}, "plain text"), ({"output_pydantic": Other}, "a Other")])
async def test_as_model_refuses_what_was_not_asked_for(structure, held):
    output = await output_of(**structure)

    with pytest.raises(ConfigurationError, match=f"is {held}, not a Report"):
        output.as_model(Report)
