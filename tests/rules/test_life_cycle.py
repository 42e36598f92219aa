import pytest

from crewrt.rules import (
    MergeConflictError,
    NotApprovedError,
    RepositoryError,
    RequestError,
    RuleExistsError,
    RuleMetadata,
    RuleNotFoundError,
    RuleStatus,
    RulesWorkflow,
)
from tests.rules.repos import LINES, assert_sound, branches, commit, git, paths, publish, write

BUDGET = "procedures/finance/budget.md"
METADATA = {"title": "Budget", "slugs": ["budget"], "tags": ["finance"], "role": "rule"}


@pytest.mark.parametrize("init", [None, [], ["--bare"], ["--object-format=sha256"]], ids=str)
async def test_the_life_cycle_reads_back_with_plain_git(tmp_path, init):
    folder = tmp_path / "rules"
    if init is not None:
        git(tmp_path, "init", "-b", "main", *init, "rules")
    wf = await RulesWorkflow.open(folder, create=init is None)
    assert await wf.search_rules("budget") == []

    rule = await wf.create_rule(BUDGET, METADATA, "Ask first.")
    assert (rule.status, rule.content, rule.tags) == (RuleStatus.EDITING, "Ask first.", ["finance"])
    assert git(folder, "show", f"{rule.branch}:{BUDGET}").endswith("role: rule\n---\nAsk first.")
    assert [await paths(wf, status) for status in RuleStatus] == [[BUDGET], [], []]

    request = await wf.create_pull_request([BUDGET], "why", reviewers=["ana"])
    assert branches(folder) == ["main", request.branch]
    assert [await paths(wf, status) for status in RuleStatus] == [[], [BUDGET], []]

    await wf.approve(request, reviewer="ana")
    await wf.merge(request)
    assert [await paths(wf, status) for status in RuleStatus] == [[], [], [BUDGET]]
    assert branches(folder) == ["main"]
    assert git(folder, "show", f"main:{BUDGET}").startswith("---\ntitle: Budget\n")
    assert f"Approve {request.id} as ana" in git(folder, "log", "main")
    assert (await wf.merge(request.branch)).approvals == ["ana"]
    assert "+Ask first." in await wf.diff(request.id)
    assert init == ["--bare"] or git(folder, "status", "--porcelain") == ""
    assert_sound(folder)


async def test_only_the_top_of_a_repository_opens(repo, tmp_path, monkeypatch):
    (repo / "inside").mkdir()
    for folder in (repo / "inside", repo / ".git/objects", tmp_path, tmp_path / "absent"):
        with pytest.raises(RepositoryError, match="create=True"):
            await RulesWorkflow.open(folder)
    with pytest.raises(RepositoryError, match="CREWRT_RULES"):
        await RulesWorkflow.open()

    monkeypatch.setenv("CREWRT_RULES", str(repo))
    assert await paths(await RulesWorkflow.open(create=True), "published") == ["a.md", "b.md"]
    assert await paths(await RulesWorkflow.open(repo / "inside", create=True), "published") == []


async def test_another_branch_can_be_the_published_one(repo):
    git(repo, "branch", "-m", "trunk")
    with pytest.raises(RepositoryError, match="no branch 'main', but has trunk"):
        await RulesWorkflow.open(repo)

    wf = await RulesWorkflow.open(repo, branch="trunk")
    await wf.delete_rule("b.md")
    await publish(wf, "b.md")

    assert git(repo, "ls-tree", "--name-only", "trunk") == "a.md"


async def test_history_follows_a_rename_and_includes_the_draft(wf):
    await wf.rename_rule("a.md", "new/a.md")
    request = await publish(wf, "new/a.md")
    await wf.update_rule("new/a.md", RuleMetadata(tags=["x"]), message="Tag it")

    assert request.paths == ["a.md", "new/a.md"]
    assert [(each.path, each.message) for each in await wf.history("new/a.md")] == [
        ("new/a.md", "Tag it"),
        ("new/a.md", "Rename a.md to new/a.md"),
        ("a.md", "By hand"),
    ]
    assert (await wf.get_rule("new/a.md")).title == "A"
    assert (await wf.get_rule("new/a.md", RuleStatus.PUBLISHED)).tags == []
    assert "+tags:" in await wf.diff("new/a.md")
    assert await wf.diff("b.md") == ""


async def test_a_deletion_is_a_draft_until_it_is_merged(wf):
    await wf.delete_rule("b.md")

    assert await paths(wf, "published") == ["a.md", "b.md"]
    assert await paths(wf, "editing") == []
    assert [rule.deleted for rule in await wf.get_rules_by_status("editing", include_deleted=True)] == [True]
    with pytest.raises(RuleNotFoundError):
        await wf.update_rule("b.md", content="x")
    assert await wf.discard("b.md") == ["b.md"]
    assert (await wf.get_rule("b.md")).status is RuleStatus.PUBLISHED


async def test_a_change_to_several_files_lands_whole_or_not_at_all(wf, repo):
    async def edit(new_path):
        async with wf.change("Both") as change:
            change.update("a.md", content="New")
            change.create(new_path, {}, "Sea")

    with pytest.raises(RuleExistsError):
        await edit("b.md")
    assert branches(repo) == ["main"]

    await edit("c.md")
    await wf.create_rule("apart.md", {}, "Not yet")
    await publish(wf, "c.md")
    assert git(repo, "diff", "--name-only", "main^", "main").split() == ["a.md", "c.md"]
    assert await paths(wf, "editing") == ["apart.md"]


async def test_drafts_that_began_at_different_times_join_in_one_request(wf, repo):
    await wf.update_rule("a.md", {"title": "Early"})
    commit(repo, {"b.md": "By hand", "other.md": "Other"})
    await wf.update_rule("b.md", {"title": "Late"})

    request = await publish(wf, "a.md", "b.md")

    assert request.paths == ["a.md", "b.md"]
    assert [(rule.title, rule.content) for rule in await wf.get_rules_by_status("published")] == [
        ("Early", LINES),
        ("Late", "By hand"),
        ("other", "Other"),
    ]


@pytest.fixture
async def approved(wf):
    await wf.update_rule("a.md", content=LINES.replace("Step 1.", "Ours."))
    return await wf.approve(await wf.create_pull_request(["a.md"], "why", ["ana"]), "ana")


async def test_every_named_reviewer_must_approve_and_nobody_else_can(wf):
    await wf.delete_rule("a.md")
    request = await wf.create_pull_request("a.md", "why", reviewers=["ana", "bo"])
    await wf.approve(request.id, reviewer="ana")

    for review in (wf.approve, wf.reject):
        with pytest.raises(RequestError, match="not among the reviewers"):
            await review(request, reviewer="cy")
    with pytest.raises(NotApprovedError, match="of bo"):
        await wf.merge(request.model_copy(update={"reviewers": []}))
    with pytest.raises(RequestError, match="already"):
        await wf.create_pull_request(["a.md"], "round the reviewers")
    with pytest.raises(RequestError, match=r"no draft of b\.md"):
        await wf.create_pull_request(["b.md"], "nothing")


@pytest.mark.parametrize("edit", ["api", "undone", "rename", "git", "amend", "keep ours"])
async def test_an_edit_voids_an_approval(wf, repo, approved, edit):
    if edit in ("api", "undone"):
        await wf.update_rule("a.md", {"title": "Other"})
    if edit == "undone":
        await wf.update_rule("a.md", {"title": "A"})
    if edit == "rename":
        await wf.rename_rule("a.md", "z.md")
    if edit in ("git", "amend", "keep ours"):
        commit(repo, {"later.md": "Published meanwhile"})
        git(repo, "switch", approved.branch)
        if edit == "keep ours":
            git(repo, "merge", "-s", "ours", "main")
        else:
            write(repo, {"a.md": "Changed by hand"})
            git(repo, "commit", "-a", *(["--amend", "--no-edit"] if edit == "amend" else ["-m", "Edit"]))

    with pytest.raises(NotApprovedError):
        await wf.merge(approved)
    await wf.approve(approved, "ana")
    assert (await wf.merge(approved)).state == "merged"


async def test_a_first_approval_covers_no_edit_that_its_reviewer_has_not_read(wf):
    await wf.create_rule("c.md", {}, "Sea")
    request = await wf.create_pull_request(["c.md"], "why", ["ana"])
    await wf.update_rule("c.md", content="Changed")
    for reference, version in [(request, None), (request.id, None), (request.id, request.version)]:
        with pytest.raises(RequestError, match="was edited"):
            await wf.approve(reference, "ana", version=version)
    version = (await wf.get_pull_request(request)).version
    assert (await wf.approve(request.id, "ana", version=version)).waiting_for == []


async def test_a_reviewer_can_pin_the_version_that_they_renew(wf, approved):
    await wf.update_rule(approved.paths[0], content="Changed")
    with pytest.raises(RequestError, match="was edited"):
        await wf.approve(approved, "ana", version=approved.version)
    assert (await wf.approve(approved.id, "ana")).waiting_for == []


async def test_discarding_one_path_never_drops_another(wf):
    async with wf.change() as change:
        change.create("c.md", {}, "Sea")
        change.create("d.md", {}, "A day's work")
    branch = (await wf.get_rule("c.md")).branch

    with pytest.raises(RequestError, match=rf"also changes d\.md.*{branch}"):
        await wf.discard("c.md")
    assert await paths(wf, "editing") == ["c.md", "d.md"]
    assert (await wf.discard(branch), await paths(wf, "editing")) == (["c.md", "d.md"], [])


async def test_a_rejected_request_is_a_draft_that_keeps_its_reviewers(wf, repo, approved):
    await wf.reject(approved, reviewer="ana", reason="Too vague")

    assert await paths(wf, "editing") == ["a.md"]
    assert branches(repo)[1].startswith("rules/editing/")
    with pytest.raises(RequestError, match="was rejected"):
        await wf.merge(approved)
    again = await wf.create_pull_request(["a.md"], "again")
    assert again.waiting_for == ["ana"]
    assert [(each.state, each.reason) for each in await wf.get_pull_requests(None)] == [
        ("open", ""),
        ("rejected", "Too vague"),
    ]


async def test_all_state_travels_with_the_branches(wf, repo, approved, tmp_path):
    await wf.create_rule("draft.md", {}, "Later")
    git(tmp_path, "clone", "--bare", "repo", "copy")
    copy = await RulesWorkflow.open(tmp_path / "copy")

    assert await copy.get_pull_requests() == [approved]
    await copy.merge(approved.id)
    assert await paths(copy, "editing") == ["draft.md"]


async def test_a_merge_keeps_what_was_published_since(wf, repo, approved):
    commit(repo, {"a.md": f"---\ntitle: A\n---\n{LINES}Theirs.\n".replace("\n", "\r\n"), "c.md": "Sea"})

    await wf.merge(approved)

    assert (await wf.get_rule("a.md")).content == LINES.replace("Step 1.", "Ours.") + "Theirs.\n"
    assert await paths(wf, "published") == ["a.md", "b.md", "c.md"]


@pytest.mark.parametrize("theirs", ["edit", "delete"])
async def test_a_conflict_loses_nothing_and_can_be_resolved(wf, repo, approved, theirs):
    (repo / "a.md").unlink()
    commit(repo, {"a.md": "---\ntitle: A\n---\nTheirs.\n"} if theirs == "edit" else {})
    before = git(repo, "for-each-ref")

    with pytest.raises(MergeConflictError, match=r"a\.md") as caught:
        await wf.merge(approved)
    assert caught.value.paths == ["a.md"]
    assert git(repo, "for-each-ref") == before

    await wf.resolve(approved, {"a.md": "Both."})
    with pytest.raises(NotApprovedError):
        await wf.merge(approved)
    await wf.merge(await wf.approve(approved, "ana"))
    assert git(repo, "show", "main:a.md") == "Both."


async def test_a_name_taken_since_is_a_conflict(wf, repo):
    await wf.create_rule("notes/c.md", {}, "Ours")
    request = await wf.create_pull_request(["notes/c.md"], "why")
    commit(repo, {"notes": "A file"})

    with pytest.raises(MergeConflictError, match=r"notes/c\.md with notes"):
        await wf.merge(request)
    await wf.rename_rule("notes/c.md", "c.md")
    await wf.merge(request)
    assert git(repo, "ls-files").split() == ["a.md", "b.md", "c.md", "notes"]


async def test_a_conflict_can_be_resolved_with_git_in_a_clone(wf, repo, approved, tmp_path):
    commit(repo, {"a.md": "Theirs"})
    git(tmp_path, "clone", "repo", "copy")
    git(copy := tmp_path / "copy", "fetch", "origin", "refs/heads/rules/*:refs/heads/rules/*")
    git(copy, "switch", approved.branch)
    git(copy, "merge", "-X", "ours", "main")
    git(copy, "push", "--all")

    await wf.merge(await wf.approve(approved, "ana"))

    assert "Ours." in git(repo, "show", "main:a.md")
