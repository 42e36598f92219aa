"""A review still counts after its branch is fetched, joined, built on, undone or discarded."""

import pytest

from crewrt.rules import NotApprovedError, RepositoryError, RequestError, RulesWorkflow
from tests.rules.repos import branches, commit, git, paths, publish

RULES = "refs/heads/rules/*:refs/heads/rules/*"


@pytest.fixture
def push(repo, tmp_path):
    git(tmp_path, "init", "--bare", "-b", "main", "origin")
    git(repo, "remote", "add", "origin", tmp_path / "origin")
    return lambda: git(repo, "push", "--all", "origin")


@pytest.fixture
async def waiting(wf):
    await wf.update_rule("b.md", content="Wasps.\n")
    return await wf.create_pull_request(["b.md"], "why", ["ana"])


async def states(wf):
    return [(request.id, request.state) for request in await wf.get_pull_requests(None)]


def by_hand(repo, branch, start, files):
    git(repo, "switch", "-C", branch, start)
    commit(repo, files)
    git(repo, "switch", "main")


@pytest.mark.parametrize("then", ["keep", "discard"])
async def test_a_fetch_does_not_reopen_a_rejected_request(wf, waiting, push, tmp_path, then):
    await wf.approve(waiting, "ana")
    push()
    await wf.reject(waiting, "ana")
    if then == "discard":
        await wf.discard("b.md")
    push()
    git(tmp_path, "clone", "origin", "copy")
    git(tmp_path / "copy", "fetch", "origin", RULES)
    copy = await RulesWorkflow.open(tmp_path / "copy")

    assert await states(copy) == [(waiting.id, "rejected")]
    assert await paths(copy, "editing") == (["b.md"] if then == "keep" else [])
    with pytest.raises(RequestError, match="was rejected"):
        await copy.merge(waiting)


async def test_new_commits_on_a_rejected_request_are_a_draft(wf, repo, waiting):
    await wf.reject(waiting, "ana")
    by_hand(repo, waiting.branch, waiting.head, {"c.md": "From another clone"})

    assert await states(wf) == [(waiting.id, "rejected")]
    assert (await wf.create_pull_request(["c.md"], "again")).waiting_for == ["ana"]


@pytest.mark.parametrize("first", [["ana"], []], ids=["asked", "unasked"])
@pytest.mark.parametrize("second", [["bo"], []], ids=["another", "nobody"])
async def test_a_new_request_needs_whoever_rejected_the_last(wf, first, second):
    await wf.update_rule("b.md", content="Wasps.\n")
    await wf.reject(await wf.create_pull_request(["b.md"], "why", first), "ana")

    again = await wf.create_pull_request(["b.md"], "again", second)

    assert again.waiting_for == [*second, "ana"]
    with pytest.raises(NotApprovedError, match="ana"):
        await wf.merge(again)


async def test_a_fetch_does_not_bring_back_an_old_draft(wf, repo, push):
    await wf.create_rule("c.md", {}, "Old")
    push()
    await wf.update_rule("c.md", content="New")
    request = await wf.create_pull_request(["c.md"], "why")
    git(repo, "fetch", "origin", RULES)

    assert await paths(wf, "editing") == []
    await wf.update_rule("c.md", content="Newer")
    assert branches(repo) == ["main", request.branch]


@pytest.mark.parametrize("join", ["change", "git"])
async def test_a_rejected_draft_brings_its_reviewers_to_a_request(wf, repo, waiting, join):
    await wf.reject(waiting, "ana")
    await wf.create_rule("c.md", {}, "Typo")
    request = await wf.create_pull_request(["c.md"], "why")
    if join == "change":
        async with wf.change() as change:
            change.update("b.md", {"tags": ["x"]})
            change.update("c.md", {"tags": ["x"]})
    else:
        git(repo, "switch", request.branch)
        git(repo, "merge", (await wf.get_rule("b.md")).branch)

    with pytest.raises(NotApprovedError, match="of ana"):
        await wf.merge(request)
    assert (await wf.merge(await wf.approve(await wf.get_pull_request(request), "ana"))).paths == ["b.md", "c.md"]


@pytest.mark.parametrize("start", ["", "^"], ids=["request", "its draft"])
async def test_a_branch_made_from_an_open_request_waits_for_it(wf, repo, waiting, start):
    by_hand(repo, "rules/editing/next", waiting.head + start, {"c.md": "Sea"})

    with pytest.raises(RequestError, match=f"open request {waiting.id}"):
        await wf.create_pull_request(["c.md"], "why", ["bo"])
    await wf.merge(await wf.approve(waiting, "ana"))
    assert (await publish(wf, "c.md")).paths == ["c.md"]


async def test_a_request_that_took_in_another_is_merged_after_it(wf, repo, waiting):
    await wf.create_rule("c.md", {}, "Sea")
    request = await wf.create_pull_request(["c.md"], "why")
    git(repo, "switch", request.branch)
    git(repo, "merge", waiting.branch)

    with pytest.raises(RequestError, match=f"open request {waiting.id}"):
        await wf.merge(await wf.approve(await wf.get_pull_request(request), "ana"))
    await wf.merge(await wf.approve(waiting, "ana"))
    assert (await wf.merge(request)).paths == ["c.md"]


@pytest.mark.parametrize("undo", ["api", "git"])
async def test_an_undone_change_stays_with_its_request(wf, repo, waiting, undo):
    if undo == "api":
        await wf.update_rule("b.md", content="Bees.\n")
    else:
        by_hand(repo, waiting.branch, waiting.head, {"b.md": git(repo, "show", "main:b.md") + "\n"})
    assert (await wf.get_pull_request(waiting)).paths == []

    assert (await wf.update_rule("b.md", content="Hornets.")).branch == waiting.branch
    with pytest.raises(RequestError, match="already"):
        await wf.create_pull_request(["b.md"], "round the reviewers")


async def test_an_undone_draft_keeps_its_rejection_and_reviewers(wf, waiting):
    await wf.reject(waiting, "ana")
    await wf.update_rule("b.md", content="Bees.\n")
    assert await paths(wf, "editing") == []
    await wf.update_rule("b.md", content="Wasps.\n")

    assert await states(wf) == [(waiting.id, "rejected")]
    assert (await wf.create_pull_request(["b.md"], "again")).waiting_for == ["ana"]


async def test_a_discarded_draft_leaves_its_rejection_on_record(wf, repo, waiting):
    rejected = await wf.reject(waiting, "ana", "No")
    git(repo, "switch", (await wf.get_rule("b.md")).branch)
    with pytest.raises(RepositoryError, match="checked out"):
        await wf.discard("b.md")
    git(repo, "switch", "main")

    assert await wf.discard("b.md") == ["b.md"]
    await wf.update_rule("b.md", {"title": "Fresh"})
    await publish(wf, "b.md")

    assert (await wf.get_rule("b.md")).content == "Bees.\n"
    assert await wf.get_pull_requests("rejected") == [rejected]
    assert "+Wasps." in await wf.diff(rejected)
