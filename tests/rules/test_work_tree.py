import pytest

from crewrt.rules import RepositoryError, UncommittedWorkError
from tests.rules.repos import assert_sound, commit, git, publish, write


@pytest.fixture
async def request_(wf):
    async with wf.change() as change:
        change.update("a.md", content="New\n")
        change.create("new/c.md", {}, "Sea\n")
    return await wf.create_pull_request(["a.md"], "why")


def everything_in(repo):
    files = {path: path.read_bytes() for path in repo.rglob("*") if path.is_file() and ".git" not in path.parts}
    return files, git(repo, "ls-files", "--stage"), git(repo, "for-each-ref")


async def test_a_merge_brings_clean_files_forward_and_leaves_the_rest(wf, repo, request_):
    write(repo, {"b.md": "Staged"})
    git(repo, "add", "b.md")
    write(repo, {"b.md": "Modified", "new/mine.md": "Untracked", ".gitignore": "*.log", "x.log": "Ignored"})
    before = git(repo, "status", "--porcelain", "--ignored", "-uall")

    await wf.merge(request_)

    assert git(repo, "status", "--porcelain", "--ignored", "-uall") == before
    assert (repo / "a.md").read_bytes().endswith(b"New\n")
    assert (git(repo, "show", ":b.md"), (repo / "b.md").read_bytes()) == ("Staged", b"Modified")
    git(repo, "commit", "-m", "Theirs")
    assert git(repo, "diff", "--name-only", "main^", "main") == "b.md"
    assert_sound(repo)


@pytest.mark.parametrize("work", ["modified", "hidden", "staged", "deleted", "untracked", "ignored", "file", "link"])
async def test_a_merge_that_meets_uncommitted_work_is_refused(wf, repo, request_, work, tmp_path):
    if work in ("modified", "hidden", "staged"):
        write(repo, {"a.md": "Mine"})
    if work == "hidden":
        git(repo, "update-index", "--assume-unchanged", "a.md")
    if work == "staged":
        git(repo, "add", "a.md")
        git(repo, "restore", "--source=HEAD", "a.md")
    if work == "deleted":
        (repo / "a.md").unlink()
    if work in ("untracked", "ignored"):
        write(repo, {"new/c.md": "Mine", ".gitignore": "new" if work == "ignored" else ""})
    if work == "file":
        write(repo, {"new": "Mine"})
    if work == "link":
        (tmp_path / "outside").mkdir()
        (repo / "new").symlink_to(tmp_path / "outside")
    before = everything_in(repo)

    with pytest.raises(UncommittedWorkError) as caught:
        await wf.merge(request_)

    assert caught.value.paths in (["a.md"], ["new/c.md"])
    assert everything_in(repo) == before
    assert_sound(repo)


@pytest.mark.parametrize("name", ["index.lock", "refs/heads/main.lock"])
async def test_a_lock_of_the_users_is_never_removed(wf, repo, request_, name):
    (lock := repo / ".git" / name).touch()

    with pytest.raises(RepositoryError, match=name):
        await wf.merge(request_)

    lock.unlink()
    await wf.merge(request_)
    assert git(repo, "status", "--porcelain") == ""


async def test_linked_work_trees_follow_their_branches(wf, repo, request_, tmp_path):
    git(repo, "switch", request_.branch)
    git(repo, "worktree", "add", tmp_path / "linked", "main")

    await wf.rename_rule("new/c.md", "c.md")
    await wf.merge(request_)

    for folder in (repo, tmp_path / "linked"):
        assert git(folder, "status", "--porcelain") == ""
        assert sorted(path.name for path in folder.iterdir()) == [".git", "a.md", "b.md", "c.md"]
    assert await wf.get_pull_requests() == []


async def test_a_branch_that_is_being_rebased_is_left_alone(wf, repo, request_):
    commit(repo, {"b.md": "Again"})
    git(repo, "-c", "sequence.editor=echo break >", "rebase", "-i", "HEAD^")

    with pytest.raises(UncommittedWorkError, match="rebased"):
        await wf.merge(request_)


async def test_the_users_settings_hooks_and_variables_change_nothing(wf, repo, tmp_path, monkeypatch):
    hook = f"#!/bin/sh\ntouch {tmp_path}/hook-ran\nexit 1\n"
    write(repo, {f".git/hooks/{name}": hook for name in ("reference-transaction", "post-index-change")})
    for path in (repo / ".git/hooks").iterdir():
        path.chmod(0o755)
    settings = """[core]\nautocrlf=true\nsafecrlf=true\nquotePath=true\nsplitIndex=true\n[commit]\ngpgSign=true
        [user]\nuseConfigOnly=true\n[i18n]\ncommitEncoding=latin1\nlogOutputEncoding=UTF-16\n[color]\nui=always
        [diff]\nexternal=false\nnoprefix=true\n[grep]\npatternType=fixed\n"""
    write(tmp_path, {"config": settings})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY", "GIT_AUTHOR_DATE"):
        monkeypatch.setenv(name, str(tmp_path / "nowhere"))

    await wf.create_rule("règles/été.md", {"title": "Été"}, "One\n")
    await publish(wf, "règles/été.md")
    await wf.update_rule("règles/été.md", content="Two\n", message="Déjà")
    request = await publish(wf, "règles/été.md")

    assert "+++ b/règles/été.md\n" in await wf.diff(request)
    assert (await wf.history("règles/été.md"))[0].message == "Déjà"
    assert git(repo, "cat-file", "-s", "main:règles/été.md") == str(len("---\ntitle: Été\n---\nTwo\n".encode()))
    assert (repo / "règles/été.md").read_bytes().endswith(b"Two\r\n")
    assert not (tmp_path / "hook-ran").exists()
    assert not (tmp_path / "nowhere").exists()


async def test_a_sparse_checkout_stays_clean(wf, repo, request_):
    git(repo, "sparse-checkout", "set", "--no-cone", "/b.md")

    await wf.merge(request_)

    assert git(repo, "status", "--porcelain") == ""
