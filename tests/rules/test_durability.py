import asyncio
import os

import pytest

from crewrt.rules import GitError, RulesWorkflow
from tests.builders import python
from tests.rules.repos import GIT, assert_sound, branches, git, paths, write

PROCESSES = "-m", "tests.rules.processes"


@pytest.fixture
def wrap_git(tmp_path, monkeypatch):
    """Put a shell script in front of git."""

    def wrap(script):
        write(tmp_path, {"bin/git": f'#!/bin/sh\nGIT={GIT}\n{script}\nexec $GIT "$@"\n'})
        (tmp_path / "bin/git").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    return wrap


@pytest.fixture
async def request_(wf, repo):
    async with wf.change() as change:
        change.update("a.md", content="New")
        change.rename("b.md", "new/b.md")
    write(repo, {"mine.txt": "Staged"})
    git(repo, "add", "mine.txt")
    return await wf.approve(await wf.create_pull_request(["a.md"], "why", ["ana"]), "ana")


async def assert_whole(folder, request):
    """All of the request is published or none of it, and the work tree agrees."""
    wf = await RulesWorkflow.open(folder)
    state = (await wf.get_pull_request(request)).state
    published = git(folder, "ls-tree", "-r", "--name-only", "main").split()
    assert published == ["a.md", "new/b.md" if state == "merged" else "b.md"]
    assert git(folder, "status", "--porcelain") == "A  mine.txt"
    assert_sound(folder)
    return wf, state


async def test_edits_from_several_processes_lose_nothing(tmp_path):
    folder, names = tmp_path / "rules", "wxyz"

    results = await asyncio.gather(*(python(*PROCESSES, "edit", folder, name) for name in names))

    assert results == [(0, "", "")] * 4
    wf = await RulesWorkflow.open(folder)
    assert await paths(wf, "published") == [f"{name}/{number}.md" for name in names for number in range(2)]
    assert len(await wf.history("shared.md")) == 8
    assert git(folder, "status", "--porcelain") == ""
    assert_sound(folder)


@pytest.mark.parametrize("when", ["after", pytest.param("before", marks=pytest.mark.slow)])
async def test_a_kill_at_each_git_call_of_a_merge(repo, request_, wrap_git, monkeypatch, when):
    run = '$GIT "$@"' if when == "after" else ":"
    count = 'read n < "$CALLS"; n=$((n + 1)); echo $n > "$CALLS"'
    wrap_git(
        f'if [ "$CALLS" ]; then : >> "$CALLS"; {count}; [ $n = $KILL_AT ] && {{ {run}; kill -9 $PPID; exit; }}; fi'
    )
    assert await python(*PROCESSES, "merge", repo, request_.id) == (0, "", "")
    monkeypatch.setenv("PATH", os.environ["PATH"].partition(":")[2])

    states = []
    for copy in repo.parent.glob("repo-*/"):
        wf, state = await assert_whole(copy, request_)
        states.append(state)
        await wf.merge(request_)
        assert (git(copy, "status", "--porcelain"), branches(copy)) == ("A  mine.txt", ["main"])
    assert states.count("open") > 5 < states.count("merged")


def killed_holding_locks(command):
    """A script for a real git that is killed once, after it has taken the locks for this command."""
    return f"""case "$*" in *update-ref*)
        cat > script
        if [ -e killed ] || ! grep -q "^{command}" script; then exec $GIT "$@" < script; fi
        mkfifo killed; $GIT "$@" < killed > answers &
        exec 9> killed; sed s/^commit$/prepare/ script >&9
        until grep -q prepare answers; do sleep 0.01; done
        kill -9 $!; wait; find . -name '*.lock' > locks; kill -9 $$
    esac"""


async def test_the_locks_of_a_killed_git_are_cleared(wf, repo, request_, wrap_git, tmp_path):
    wrap_git(killed_holding_locks("update"))

    with pytest.raises(GitError):
        await wf.merge(request_)

    assert "refs/heads/main.lock" in (tmp_path / "locks").read_text("utf-8")
    await assert_whole(repo, request_)
    assert (await wf.merge(request_)).state == "merged"


async def test_a_git_killed_while_deleting_the_branch_does_not_fail_the_merge(wf, repo, request_, wrap_git, tmp_path):
    wrap_git(killed_holding_locks("delete"))

    await wf.merge(request_)

    assert "packed-refs.lock" in (tmp_path / "locks").read_text("utf-8")
    assert (await assert_whole(repo, request_))[1] == "merged"
    assert await paths(wf, "validating") == []


async def test_a_plain_commit_in_mid_merge_is_kept(wf, repo, request_, wrap_git):
    by_hand = f"$GIT -C {repo} -c user.name=T -c user.email=t@example.com commit -qm Raced"
    wrap_git(f'case "$*" in *fast-import*) [ -e raced ] || {{ touch raced; {by_hand}; }}; esac')

    await wf.merge(request_)

    assert git(repo, "ls-tree", "-r", "--name-only", "main").split() == ["a.md", "mine.txt", "new/b.md"]
    assert git(repo, "status", "--porcelain") == ""


async def test_a_cancelled_merge_leaves_nothing_to_repair(wf, repo, request_):
    delay, state = 0.002, "open"
    while state == "open":
        merging = asyncio.create_task(wf.merge(request_))
        await asyncio.sleep(delay := delay * 1.5)
        while merging.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0.001)

        assert git(repo, "status", "--porcelain") == "A  mine.txt"
        assert_sound(repo)
        _, state = await assert_whole(repo, request_)
