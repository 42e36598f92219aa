"""Huge and deep rules, in a process whose memory and CPU time are capped."""

from textwrap import dedent

import pytest

from tests.capping import ON_LINUX, capped
from tests.rules.repos import commit, git

pytestmark = ON_LINUX


def write_zeros(path, size):
    with open(path, "wb") as file:
        file.truncate(size)  # it takes no room on disk


def on_the_repository(code):
    return capped("from crewrt.rules import RulesWorkflow\nwf = await RulesWorkflow.open('repo')\n" + dedent(code))


@pytest.mark.usefixtures("repo")
@pytest.mark.parametrize(
    ("metadata", "content", "said"),
    [
        ("{}", "'x' * 10**8", "limit of 2,000,000 bytes"),
        ("{'note': 'x' * 30_000}", "''", "limit of 20,000 characters"),
        ("{'note': nested(150)}", "''", "limit of 100 levels"),
        ("{'note': nested(100_000)}", "''", "limit of 100 levels"),
    ],
)
async def test_a_rule_past_a_limit_is_not_saved(metadata, content, said):
    assert said in await on_the_repository(f"await wf.create_rule('c.md', {metadata}, {content})")


async def test_files_past_a_limit_that_were_committed_with_git_spoil_no_other(repo):
    write_zeros(repo / "huge.md", 400_000_000)
    git(repo, "config", "core.compression", "1")
    commit(repo, {"deep.md": f"---\na: {'[' * 300}{']' * 300}\n---\n"})
    code = """
        print([rule.path for rule in await wf.get_rules_by_status("published")], await wf.problems())
        await wf.delete_rule("huge.md")
        await wf.discard("huge.md")
        await wf.rename_rule("huge.md", "moved.md")
    """

    listing, refusal = (await on_the_repository(code)).splitlines()

    assert listing.startswith("['a.md', 'b.md']")
    assert ("limit of 100 levels" in listing, "limit of 2,000,000 bytes" in listing) == (True, True)
    assert refusal.startswith("RuleFormatError huge.md is over the limit")


@pytest.mark.usefixtures("repo")
@pytest.mark.parametrize("command", ["create c.md --file in/huge.md", "import in", "resolve 1 --use a.md in/huge.md"])
async def test_a_command_does_not_read_a_huge_file(tmp_path, command):
    (tmp_path / "in").mkdir()
    write_zeros("in/huge.md", 2**32)
    code = f"""
        from click.testing import CliRunner
        from crewrt.cli import main
        print((await asyncio.to_thread(CliRunner().invoke, main, "rules {command} --repo repo")).output)
    """

    assert "limit of 2,000,000 bytes" in await capped(code)
