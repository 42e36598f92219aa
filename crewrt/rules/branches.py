"""Work out drafts, requests and approvals from the branches alone."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from crewrt.rules.models import PullRequest, RuleStatus
from crewrt.rules.repository import Commit, Differences, Repository
from crewrt.threads import in_thread

EDITING, VALIDATING = "rules/editing/", "rules/validating/"


@dataclass(frozen=True, slots=True)
class Branch:
    """Unpublished work. It is a request if one is open on it, and otherwise a draft."""

    name: str
    tip: str
    base: str
    changes: Differences
    records: list[dict[str, Any]]
    request: PullRequest | None
    is_abandoned: bool
    """A draft whose last edit undid the others."""

    @property
    def status(self) -> RuleStatus:
        return RuleStatus.VALIDATING if self.request else RuleStatus.EDITING


@dataclass(frozen=True, slots=True)
class State:
    main: str | None
    branches: list[Branch]
    spent: dict[str, str]
    """The tips of branches that were published, or taken over by another."""

    def changing(self, paths: Iterable[str]) -> list[Branch]:
        """The branches that change any of the paths, requests first."""
        wanted = set(paths)
        found = [branch for branch in self.branches if not branch.changes.keys().isdisjoint(wanted)]
        return sorted(found, key=lambda branch: branch.request is None)


def draft_name(path: str) -> str:
    stem = "-".join(re.findall("[a-z0-9]+", PurePosixPath(path).stem.lower()))[:40]
    return f"{EDITING}{stem or 'rule'}-{secrets.token_hex(4)}"


class Survey:
    """It makes a fixed number of git calls, and looks only at branches that have moved since the last time."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._known: tuple[str | None, dict[tuple[str, str], Branch | None]] = None, {}

    async def state(self, *, is_locked: bool = False) -> State:
        tips = await (self._tips() if is_locked else self._steady_tips())
        if (main := tips.pop(self.repository.main, None)) is None:
            return State(None, [], {})
        known = self._known[1] if self._known[0] == main else {}
        tips = {name: tip for name, tip in tips.items() if name.startswith((EDITING, VALIDATING))}
        known = known | await self._describe(
            main, {name: tip for name, tip in tips.items() if (name, tip) not in known}
        )
        described = {pair: known[pair] for pair in tips.items() if pair in known}
        self._known = main, described
        return await in_thread(_sort_out, main, described)

    async def _tips(self) -> dict[str, str]:
        return await self.repository.tips(self.repository.main, EDITING, VALIDATING)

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
    records = (record for branch in described.values() if branch for record in branch.records)
    replaced = {pair for record in records for pair in record.get("replaces", {}).items()}
    live = {pair: each for pair, each in described.items() if each and not each.is_abandoned and pair not in replaced}
    return State(main, list(live.values()), dict(pair for pair in described if pair not in live))


def _branch(name: str, tip: str, base: str, changes: Differences, commits: Mapping[str, Commit]) -> Branch:
    records = [commit.record for commit in _ancestry(tip, commits) if commit.record]
    own = [record for record in records if name == f"{VALIDATING}{record.get('id')}"]
    openings = [record for record in own if record.get("event") == "request"]
    if not openings or any(record.get("event") == "reject" for record in own):
        return Branch(name, tip, base, changes, records, None, not changes and bool(commits[tip].record))
    tree, opening = commits[tip].tree, openings[-1]
    # With the base, since a merge of main that keeps the branch's files would undo what was published meanwhile.
    version = hashlib.sha256(f"{base} {tree}".encode()).hexdigest()[:12]
    since_last_edit = [commit.record for commit in _ancestry(tip, commits, lambda commit: commit.tree == tree)]
    approval = {"event": "approve", "id": opening["id"], "version": version}
    approvers = {record["reviewer"] for record in since_last_edit if approval.items() <= record.items()}
    request = PullRequest(
        id=opening["id"],
        branch=name,
        description=opening["description"],
        reviewers=opening["reviewers"],
        paths=sorted(changes),
        approvals=sorted(approvers),
        version=version,
        base=base,
        head=tip,
    )
    return Branch(name, tip, base, changes, records, request, False)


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
