"""Work out drafts, requests and approvals from the branches alone."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from crewrt.rules.models import PullRequest, RuleStatus
from crewrt.rules.repository import Commit, Differences, Repository
from crewrt.threads import in_thread

EDITING, VALIDATING, CLOSED = _PREFIXES = "rules/editing/", "rules/validating/", "rules/closed/"


@dataclass(frozen=True, slots=True)
class Branch:
    """Unpublished work. It is a request if one is open on it, and otherwise a draft."""

    name: str
    tip: str
    base: str
    changes: Differences
    records: list[dict[str, Any]]
    commits: set[str]
    """Those that are not published."""
    paths: set[str]
    """What it changes, and what it changed at any time since it was first requested."""
    request_ids: set[str]
    """The requests that were opened among its commits."""
    replaces: set[tuple[str, str]]
    """The branches that it took over, each with every tip that it had until then."""
    is_abandoned: bool
    """A draft that was never requested, and whose last edit undid the others."""
    request: PullRequest | None = None
    is_as_requested: bool = False
    """Nothing was edited after its request was opened."""

    @property
    def status(self) -> RuleStatus:
        return RuleStatus.VALIDATING if self.request else RuleStatus.EDITING


@dataclass(frozen=True, slots=True)
class State:
    main: str | None
    branches: list[Branch]
    spent: dict[str, str]
    """The tips of branches that were published, or taken over by another."""
    closed: list[str]
    """The tips of discarded drafts, which are kept for the requests in them."""

    def changing(self, paths: Iterable[str]) -> list[Branch]:
        """The branches that change any of the paths, requests first."""
        wanted = set(paths)
        return [branch for branch in self.holding(wanted) if not branch.changes.keys().isdisjoint(wanted)]

    def holding(self, paths: Iterable[str]) -> list[Branch]:
        """Also those where such a change was undone under review."""
        wanted = set(paths)
        found = [branch for branch in self.branches if not branch.paths.isdisjoint(wanted)]
        return sorted(found, key=lambda branch: branch.request is None)


def draft_name(path: str, prefix: str = EDITING) -> str:
    stem = "-".join(re.findall("[a-z0-9]+", PurePosixPath(path).stem.lower()))[:40]
    return f"{prefix}{stem or 'rule'}-{secrets.token_hex(4)}"


def reviewers_in(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """All who were asked, and whoever rejected a request that asked nobody."""
    names = (name for record in records for name in (*record.get("reviewers", ()), record.get("rejected_by")))
    return list(dict.fromkeys(filter(None, names)))


class Survey:
    """It makes a fixed number of git calls, and looks only at branches that have moved since the last time."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._known: tuple[str | None, dict[tuple[str, str], Branch | None]] = None, {}

    async def state(self, *, is_locked: bool = False) -> State:
        tips = await (self._tips() if is_locked else self._steady_tips())
        if (main := tips.pop(self.repository.main, None)) is None:
            return State(None, [], {}, [])
        known = self._known[1] if self._known[0] == main else {}
        tips = {name: tip for name, tip in tips.items() if name.startswith(_PREFIXES)}
        known = known | await self._describe(
            main, {name: tip for name, tip in tips.items() if (name, tip) not in known}
        )
        described = {pair: known[pair] for pair in tips.items() if pair in known}
        self._known = main, described
        return await in_thread(_sort_out, main, described)

    async def _tips(self) -> dict[str, str]:
        return await self.repository.tips(self.repository.main, *_PREFIXES)

    async def _steady_tips(self) -> dict[str, str]:
        """Git lists refs one by one, so work that moves between branches meanwhile could be on none of them."""
        tips = await self._tips()
        for _ in range(3):
            before, tips = tips, await self._tips()
            if tips == before:
                break
        return tips

    async def _describe(self, main: str, tips: Mapping[str, str]) -> dict[tuple[str, str], Branch | None]:
        """None stands for a branch that is published. One that shares no history with main is left out."""
        if not tips:
            return {}
        commits = await self.repository.commits([*tips.values(), f"^{main}"])
        bases = {}
        for tip in commits.keys() & tips.values():
            forks = {parent for commit in _ancestry(tip, commits) for parent in commit.parents if parent not in commits}
            if len(forks) > 1:
                forks = {(await self.repository.git.text("merge-base", main, tip)).strip()}
            if forks:
                bases[tip] = forks.pop()
        # A branch's changes stay the same when main moves.
        changes = {b.tip: b.changes for b in self._known[1].values() if b and bases.get(b.tip) == b.base}
        changes |= await self.repository.differences({tip: base for tip, base in bases.items() if tip not in changes})
        return {
            (name, tip): _branch(name, tip, bases[tip], changes[tip], commits) if tip in bases else None
            for name, tip in tips.items()
            if tip in bases or tip not in commits
        }


def _sort_out(main: str, described: Mapping[tuple[str, str], Branch | None]) -> State:
    """A fetch can bring back an old state of a branch, so what the other branches say about it counts too."""
    found = [branch for branch in described.values() if branch]
    replaced = {pair for branch in found for pair in branch.replaces}
    rejected = {record.get("id") for branch in found for record in branch.records if record.get("event") == "reject"}
    kept = {pair: each for pair, each in described.items() if each and not each.is_abandoned and pair not in replaced}
    live = [
        replace(each, request=None) if each.request and each.request.id in rejected else each
        for each in kept.values()
        if not each.name.startswith(CLOSED)
    ]
    closed = [tip for name, tip in kept if name.startswith(CLOSED)]
    return State(main, live, dict(pair for pair in described if pair not in kept), closed)


def _branch(name: str, tip: str, base: str, changes: Differences, commits: Mapping[str, Commit]) -> Branch:
    ancestry = _ancestry(tip, commits)
    records = [commit.record for commit in ancestry if commit.record]
    openings = {commit.record.get("id", ""): commit for commit in ancestry if commit.record.get("event") == "request"}
    taken = {pair for record in records for pair in record.get("replaces", {}).items()}
    branch = Branch(
        name,
        tip,
        base,
        changes,
        records,
        commits={commit.id for commit in ancestry},
        paths={*changes, *(path for record in records for path in record.get("paths", ()))},
        request_ids=set(openings),
        replaces=taken | {(other, commit.id) for other, last in taken for commit in _ancestry(last, commits)},
        is_abandoned=not changes and not openings and bool(commits[tip].record),
    )
    opened = openings.get(name.removeprefix(VALIDATING))
    return _under_review(branch, opened, commits) if opened else branch


def _under_review(branch: Branch, opened: Commit, commits: Mapping[str, Commit]) -> Branch:
    base, tip, tree, opening = branch.base, branch.tip, commits[branch.tip].tree, opened.record
    earlier = {commit.id for commit in _ancestry(opened.id, commits)}
    later = _ancestry(tip, commits, lambda commit: commit.id not in earlier)
    # With the base, since a merge of main that keeps the branch's files would undo what was published meanwhile.
    version = hashlib.sha256(f"{base} {tree}".encode()).hexdigest()[:12]
    since_last_edit = [commit.record for commit in _ancestry(tip, commits, lambda commit: commit.tree == tree)]
    approval = {"event": "approve", "id": opening["id"], "version": version}
    approvers = {record["reviewer"] for record in since_last_edit if approval.items() <= record.items()}
    request = PullRequest(
        id=opening["id"],
        branch=branch.name,
        description=opening["description"],
        reviewers=reviewers_in(commit.record for commit in (opened, *later)),  # work that joins it brings its own
        paths=sorted(branch.changes),
        approvals=sorted(approvers),
        version=version,
        base=base,
        head=tip,
    )
    is_as_requested = all(commit.tree == opened.tree and len(commit.parents) == 1 for commit in later)
    return replace(branch, request=request, is_as_requested=is_as_requested)


def _ancestry(
    tip: str, commits: Mapping[str, Commit], while_true: Callable[[Commit], bool] = lambda _: True
) -> list[Commit]:
    found: dict[str, Commit] = {}
    waiting = [tip]
    while waiting:
        if (commit := commits.get(waiting.pop())) and commit.id not in found and while_true(commit):
            found[commit.id] = commit
            waiting += commit.parents
    return list(found.values())
