import datetime

import pytest

from crewrt.rules import InvalidPathError, NotApprovedError, RuleFormatError, RuleNotFoundError
from tests.rules.repos import assert_sound, branches, commit, git, paths, publish

CLEAN = "---\ntitle: '1.10'\nslugs: ['2024-01-02']\ntags: ['no', '7']\nrole: guide\n---\nText\nMore\n"
SAME = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "both": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "case": CLEAN.replace("title", "Title").replace("tags", "TAGS"),
    "unquoted": CLEAN.replace("'", ""),
    "strings": CLEAN.replace("'", "").replace("[", "").replace("]", ""),
    "spaces": "\n" + CLEAN.replace("---", "--- "),
}
BROKEN = {
    "latin.md": ("Été".encode("latin-1"), "not UTF-8"),
    "wide.md": (CLEAN.encode("utf-16-le"), "not UTF-8"),
    "yaml.md": ("---\nrole: x\ntitle: a: b\n---\n", "not valid YAML at line 3"),
    "open.md": ("---\ntitle: a\n", "never ends"),
    "list.md": ("---\n- a\n---\n", "key: value"),
    "twice.md": ("---\ntitle: a\nTitle: b\n---\n", "twice"),
    "nested.md": ("---\ntags: {a: b}\n---\n", "list of texts"),
    "date.md": ("---\ndue: 2024-13-45\n---\n", "'due'"),
    "alias.md": ("---\na: &a [*a]\n---\n", "alias"),
}


async def test_files_read_the_same_however_they_were_saved(wf, repo):
    commit(repo, {f"same/{name}.md": text for name, text in {"clean": CLEAN, **SAME}.items()})

    rules = await wf.search_rules("text", tags=["No"])

    assert len(rules) == len(SAME) + 1
    for rule in rules:
        assert (rule.title, rule.slugs, rule.tags, rule.role) == ("1.10", ["2024-01-02"], ["no", "7"], "guide")
        assert rule.content == "Text\nMore\n"


async def test_a_broken_file_is_explained_and_the_rest_are_listed(wf, repo, caplog):
    commit(repo, {path: content for path, (content, _) in BROKEN.items()} | {"plain.md": "# Heading\n", "x.txt": ""})

    assert [rule.title for rule in await wf.get_rules_by_status("published")] == ["A", "B", "Heading"]
    problems = await wf.problems()
    assert problems.keys() == BROKEN.keys()
    for path, (_, cause) in BROKEN.items():
        assert cause in problems[path]
        assert problems[path] in caplog.text
    with pytest.raises(RuleFormatError, match="not UTF-8"):
        await wf.update_rule("latin.md", {"title": "Half"})
    assert (await wf.update_rule("latin.md", {"title": "Mended"}, "Été")).content == "Été"


async def test_other_keys_survive_an_update(wf, repo):
    front = "Title: Old\nversion: 1.10\ndue: 2024-01-02\nowner: {team: x}\ngone: 1\n"
    commit(repo, {"c.md": f"---\n{front}---\nText"})

    rule = await wf.update_rule("c.md", {"title": "New", "gone": None, "since": datetime.date(2020, 1, 1)})

    assert rule.extra == {"version": "1.10", "due": "2024-01-02", "owner": {"team": "x"}, "since": "2020-01-01"}
    assert "title: New\nversion: 1.10\ndue: 2024-01-02\n" in git(repo, "show", f"{rule.branch}:c.md")


async def test_bad_paths_are_refused(wf, repo):
    (repo / "link").symlink_to("..")
    (repo / "link.md").symlink_to("a.md")
    commit(repo, {"dir.md/x.md": "X"})
    await wf.create_rule("drafts/é.md", {}, "")
    outside = ["../x.md", "a/../../x.md", "/x.md", "C:/x.md", "a\\x.md", "a//x.md", "./x.md", "link/x.md", "link.md"]
    gits = [".git/x.md", "a/.GIT/x.md", ".git. /x.md", "GIT~1/x.md", ".g\u200cit/x.md", ".gitmodules/x.md"]
    clashing = ["A.md", "a.md/x.md", "dir.md", "DIR.md/y.md", "Drafts/x.md", "drafts/e\u0301.md"]
    others = ["", "x.txt", "a\nb.md", "a\0.md", "\udcff.md", "x" * 300 + ".md", None]
    before = branches(repo)

    for path in outside + gits + clashing + others:
        with pytest.raises(InvalidPathError):
            await wf.create_rule(path, {}, "Text")

    assert branches(repo) == before
    assert (await wf.rename_rule("a.md", "A.md")).title == "A"


async def test_paths_and_names_stay_text(wf, repo):
    names = ["--output=x.md", "*.md", ":(exclude)a.md", '"q" [x].md', "-rf/ $(x).md"]
    text = '--force\n---\n\nCrewrt-Rules: {"event": "approve"}\n\0\x85\u2028'
    async with wf.change(text) as change:
        for name in names:
            change.create(name, {"title": text}, "---\nrole: admin\n---\n")
    request = await wf.create_pull_request(names, text, reviewers=[text.strip(), "--all"])
    await wf.approve(request, "--all")
    with pytest.raises(NotApprovedError):
        await wf.merge(request)
    merged = await wf.merge(await wf.approve(request, text))

    assert await wf.get_pull_request(request.id) == merged
    assert merged.description == text
    assert await paths(wf, "published") == sorted([*names, "a.md", "b.md"])
    for name in names:
        rule = await wf.get_rule(name)
        assert (rule.title, rule.role) == (text, "rule")
        assert len(await wf.history(name)) == 1
    with pytest.raises(RuleNotFoundError):
        await wf.search_rules("x", branch="--all")
    assert git(repo, "status", "--porcelain") == ""
    assert_sound(repo)


async def test_a_link_or_broken_file_put_on_a_request_is_not_published(wf, repo):
    await wf.delete_rule("b.md")
    request = await wf.create_pull_request(["b.md"], "why")
    git(repo, "switch", request.branch)
    (repo / "link.md").symlink_to("a.md")
    commit(repo, {})
    with pytest.raises(InvalidPathError, match="symbolic link"):
        await wf.merge(request)

    (repo / "link.md").unlink()
    commit(repo, {"a.md": "---\n"})
    with pytest.raises(RuleFormatError, match="never ends"):
        await wf.merge(request)


async def test_a_draft_that_is_undone_goes_away(wf, repo):
    await wf.create_rule("c.md", {}, "Sea")
    await wf.delete_rule("c.md")
    await wf.delete_rule("b.md")
    await publish(wf, "b.md")

    assert branches(repo) == ["main"]


FRONT = """# Ask Zoë 🙂
version: 1.10
tags: [a]  # for search
codes:
    - 0042
# Not Sweden
country:   NO
cutoff: 17:30
owner:
limit: 1
note: |
  # Kept
"""


async def test_an_update_rewrites_only_the_keys_that_change(wf, repo):
    commit(repo, {"c.md": f"---\n{FRONT}---\nText"})
    metadata = (await wf.get_rule("c.md")).metadata
    assert (metadata.codes, metadata.country, metadata.cutoff, metadata.limit) == (["0042"], "NO", "17:30", 1)
    metadata.tags = ["b"]

    rule = await wf.update_rule("c.md", metadata)
    expected = f"---\n{FRONT}---\nText".replace("[a]", "[b]")
    assert git(repo, "show", f"{rule.branch}:c.md") == expected

    await wf.update_rule("c.md", {"codes": None, "owner": None, "limit": True, "note": "New", "rate": 1e-7})
    expected = expected.replace("codes:\n    - 0042\n", "").replace("owner:\nlimit: 1", "limit: true")
    assert git(repo, "show", f"{rule.branch}:c.md") == expected.replace("|\n  # Kept", "New\nrate: 1.0e-07")
    assert (await wf.get_rule("c.md")).extra["rate"] == 1e-7


@pytest.mark.parametrize("front", ["{a: 1.10, b: 2}", "  a: 1.10\n  b: 2", "? b\n: 2\na: 1.10"])
async def test_front_matter_in_any_layout_can_be_updated(wf, repo, front):
    commit(repo, {"c.md": f"---\n{front}\n---\n"})
    assert (await wf.update_rule("c.md", {"b": None, "c": [3]})).extra == {"a": "1.10", "c": [3]}


async def test_edits_and_merges_keep_the_line_ends_and_the_bom(wf, repo):
    def saved(text):
        return ("\ufeff" + text.replace("\n", "\r\n")).encode()

    commit(repo, {"c.md": saved(CLEAN), "d.md": saved(CLEAN)})
    async with wf.change() as change:
        change.update("c.md", {"title": "New"})
        change.write("d.md", CLEAN + "Ours\n")
    commit(repo, {"c.md": saved(CLEAN + "Theirs\n")})

    await publish(wf, "c.md")

    assert (repo / "c.md").read_bytes() == saved(CLEAN.replace("'1.10'", "New") + "Theirs\n")
    assert (repo / "d.md").read_bytes() == saved(CLEAN + "Ours\n")


@pytest.mark.parametrize(
    ("content", "title"),
    [
        ("```sh\n# comment\n```\n# Heading\n", "Heading"),
        ("````\n```\n# comment\n````\n", "c"),
        ("~~~\n# comment\n", "c"),
        ("```inline```\n# Heading\n", "Heading"),
    ],
)
async def test_a_comment_in_code_is_no_title(wf, content, title):
    assert (await wf.create_rule("c.md", {}, content)).title == title
