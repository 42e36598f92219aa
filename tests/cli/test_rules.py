import json
import re

import pytest
from click.testing import CliRunner

from crewrt.cli import main
from tests.rules.repos import commit, git, write


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.setenv("CREWRT_RULES", "repo")

    def run(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, ["rules", *arguments], input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    run("init")
    return run


def requested(rules, *arguments):
    return json.loads(rules("request", *arguments, "-m", "why", "--json"))["id"]


def test_the_life_cycle(rules, tmp_path):
    rules("create", "pay.md", "--title", "Pay\x1b[2J", "--tag", "finance", "--slug", "pay", "--content", "Monthly.")
    whole = '---\ntitle: "Pay\\e[2J"\ntags: finance\nowner: x\n---\nWeekly.'
    rules("update", "pay.md", "--role", "guide", "--file", "-", stdin=whole)
    rules("rename", "pay.md", "hr/pay.md", "-m", "Move it")
    assert re.search(r"hr/pay.md +editing +Pay\[2J +finance", rules("list"))

    first = requested(rules, "hr/pay.md", "--reviewer", "ana")
    assert "+Weekly." in rules("diff", first)
    assert "needs the approval of ana" in rules("merge", first, code=1)
    rules("reject", first, "--reviewer", "ana", "--reason", "Not yet")
    second = requested(rules, "hr/pay.md")
    assert re.search(rf"{second} +open +\w+ +ana +why\n{first} +rejected", rules("requests", "--state", "all"))
    assert "can be merged" in rules("approve", second, "--reviewer", "ana")
    rules("merge", second)

    assert git(tmp_path / "repo", "ls-files") == "hr/pay.md"
    assert "tags: finance\nrole: guide\nowner: x\n\nWeekly.\n" in rules("show", "hr/pay.md")
    assert re.search("Move it\n.*Update pay.md\n.*Create pay.md", rules("history", "hr/pay.md"))
    assert json.loads(rules("search", "weekly", "--tag", "finance", "--json"))[0]["path"] == "hr/pay.md"
    rules("delete", "hr/pay.md")
    assert "editing (deleted)" in rules("list", "--status", "editing")
    rules("discard", "hr/pay.md")
    assert rules("list", "--status", "editing") == "None.\n"


def test_import_and_resolve(rules, tmp_path):
    write(tmp_path, {"in/a.md": "Ours", "in/sub/b.md": "Bees", "both.md": "Both"})
    rules("import", "in")
    request = requested(rules, "a.md")
    commit(tmp_path / "repo", {"a.md": "Theirs"})

    assert "in a.md" in rules("merge", request, code=1)
    rules("resolve", request, "--use", "a.md", "both.md")

    assert rules("merge", request) == "Published a.md, sub/b.md.\n"
    assert git(tmp_path / "repo", "show", "main:a.md") == "Both"


def test_mistakes_get_a_message(rules):
    assert "crewrt rules init" in rules("list", "--repo", "absent", code=1)
    assert "'..'" in rules("create", "../x.md", code=1)
    assert "no request" in rules("merge", "123", code=1)
    assert "something to change" in rules("update", "x.md", code=2)


def test_a_file_is_saved_and_shown_as_written(rules, tmp_path):
    def saved(*command, text):
        branch = rules(*command, "a.md", "--file", "-", stdin=text).split()[-1].rstrip(".")
        return git(tmp_path / "repo", "show", f"{branch}:a.md")

    values = "version: 1.10\ncode: 0042\ncountry: NO\ncutoff: 17:30\nlimit: 0\nopen: false\n"
    text = f"---\n# Ask Ann\ntags: [public]\n{values}---\nBody"
    assert saved("create", text=text) == text
    assert values in rules("show", "a.md")
    assert saved("update", text="Other") == text.replace("Body", "Other")

    text = text.replace("tags: [public]\n", "")
    assert saved("update", "--role", "guide", text=text) == text.replace("---\nBody", "role: guide\n---\nBody")
    assert "already" in rules("create", "a.md", "--file", "-", stdin=text, code=1)
    assert "no rule" in rules("update", "b.md", "--file", "-", stdin=text, code=1)
