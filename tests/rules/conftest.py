import os

import pytest

from crewrt.rules import RulesWorkflow
from tests.rules.repos import LINES, commit, git


@pytest.fixture(autouse=True)
def _no_user_settings(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.delenv("CREWRT_RULES", raising=False)
    monkeypatch.delenv("CREWRT_RULES_BRANCH", raising=False)


@pytest.fixture
def repo(tmp_path):
    """A user's repository with main checked out, and two rules on it."""
    git(tmp_path, "init", "-b", "main", "--template=", "repo")
    commit(tmp_path / "repo", {"a.md": f"---\ntitle: A\n---\n{LINES}", "b.md": "---\ntitle: B\n---\nBees.\n"})
    return tmp_path / "repo"


@pytest.fixture
async def wf(repo):
    return await RulesWorkflow.open(repo)
