"""Read rules straight from git: one rule, the drafts, a rule's history and the differences of a branch."""

import re
from collections.abc import Sequence
from datetime import datetime

from crewrt.rules.branches import Branch, State
from crewrt.rules.catalog import Listing, is_rule
from crewrt.rules.errors import RuleFormatError, RuleNotFoundError
from crewrt.rules.markdown import read_rule
from crewrt.rules.models import Revision, Rule, RuleStatus
from crewrt.rules.repository import Repository
from crewrt.threads import in_thread


async def one_rule(repository: Repository, state: State, path: str, status: RuleStatus | None) -> Rule:
    if owners := [branch for branch in state.changing([path]) if status in (None, branch.status)]:
        blob, branch, status = owners[0].changes[path][1], owners[0].name, owners[0].status
    elif status in (None, RuleStatus.PUBLISHED):
        blob, branch, status = (await repository.files(state.main)).get(path), repository.main, RuleStatus.PUBLISHED
    else:
        raise RuleNotFoundError(f"No rule at {path!r} is {status}. Leave out the status to get its newest version.")
    if blob is None or not blob.is_file:
        raise RuleNotFoundError(f"There is no rule at {path!r} on {branch}. Check the path, or create it.")
    fields = await in_thread(read_rule, path, (await repository.read([blob]))[blob])
    return Rule(path=path, status=status, branch=branch, **fields)


async def unpublished(repository: Repository, branches: Sequence[Branch]) -> Listing:
    changed = [
        (path, blob, branch, new is None)
        for branch in branches
        for path, (old, new) in branch.changes.items()
        if (blob := new or old) and is_rule(path, blob)
    ]
    texts = await repository.read(blob for _, blob, _, _ in changed)

    def parse() -> Listing:
        rules, problems = [], {}
        for path, blob, branch, deleted in sorted(changed, key=lambda each: each[0]):
            try:
                fields = read_rule(path, texts[blob])
            except RuleFormatError as error:
                if not deleted:
                    problems[path] = str(error)
                    continue
                fields = read_rule(path, b"")
            rules.append(Rule(path=path, status=branch.status, branch=branch.name, deleted=deleted, **fields))
        return rules, problems

    return await in_thread(parse)


async def history(repository: Repository, tip: str, path: str) -> list[Revision]:
    """`git log --follow` would take a similar rule for this one's origin, since it also follows copies."""
    options = "--topo-order", "--no-commit-header", "--format=%x00%H%n%an%n%aI%n%s"
    listed = await repository.git.run("rev-list", *options, tip, "--", path)
    revisions = []
    for entry in listed.decode(errors="replace").split("\0")[1:]:
        commit, author, date, subject = entry.split("\n")[:4]
        when = datetime.fromisoformat(date)
        revisions.append(Revision(commit=commit, path=path, author=author, date=when, message=subject))
    if revisions and (origin := await _renamed_from(repository, revisions[-1].commit, path)):
        revisions += await history(repository, f"{revisions[-1].commit}^", origin)
    return revisions


async def _renamed_from(repository: Repository, commit: str, path: str) -> str | None:
    options = "-r", "-z", "-M", "-l0", "--diff-filter=R", "--name-status", "--no-commit-id"
    output = await repository.git.text("diff-tree", *options, "--diff-merges=first-parent", commit)
    return next((old for old, new in re.findall(r"R\d+\0([^\0]+)\0([^\0]+)\0", output) if new == path), None)


async def patch(repository: Repository, base: str, tip: str, *paths: str) -> str:
    options = "-r", "-p", "-M", "--text", "--no-ext-diff", "--no-textconv", "--abbrev=7"
    return (await repository.git.run("diff-tree", *options, base, tip, "--", *paths)).decode(errors="replace")
