"""`RulesWorkflow`: all that can be done with the rules in one repository."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from crewrt.logs import standard_logger
from crewrt.rules import changes, reading, reviews
from crewrt.rules.branches import EDITING, VALIDATING, State, Survey
from crewrt.rules.catalog import Catalog, Listing
from crewrt.rules.changes import Change
from crewrt.rules.errors import RepositoryError, RequestError, RuleNotFoundError
from crewrt.rules.markdown import Metadata
from crewrt.rules.models import PullRequest, RequestState, Revision, Rule, RuleStatus
from crewrt.rules.paths import PathLike, check_inside, is_markdown, rule_path
from crewrt.rules.repository import Repository
from crewrt.rules.reviews import Reference
from crewrt.rules.writing import Turn, Writer
from crewrt.threads import in_thread

if TYPE_CHECKING:
    from crewrt.agents.tools import BaseTool
    from crewrt.knowledge.sources import BaseKnowledgeSource


class RulesWorkflow:
    """Get one from `await RulesWorkflow.open(...)`. Tasks can share it, and it needs no closing."""

    def __init__(self, repository: Repository, catalog: Catalog) -> None:
        self.path = repository.path
        self._repository, self._catalog = repository, catalog
        self._survey = Survey(repository)
        self._writer = Writer(repository, self._survey)

    @classmethod
    async def open(
        cls, path: PathLike | None = None, create: bool = False, *, branch: str | None = None, embedder: Any = None
    ) -> Self:
        """`path` defaults to $CREWRT_RULES, and the published `branch` to $CREWRT_RULES_BRANCH or "main"."""
        if not (given := path or os.environ.get("CREWRT_RULES")):
            raise RepositoryError("No repository of rules is named. Give its path, or set CREWRT_RULES.")
        main = branch or os.environ.get("CREWRT_RULES_BRANCH") or "main"
        folder = await in_thread(lambda: Path(given).expanduser().resolve())
        repository = await Repository.open(folder, main, create=create)
        workflow = cls(repository, await in_thread(Catalog, repository, embedder))
        if await workflow.published_commit() is None:
            await workflow._start(create)
        return workflow

    async def _start(self, create: bool) -> None:
        repository = self._repository
        if (others := await repository.tips("")) and repository.main not in others:
            raise RepositoryError(
                f"{self.path} has no branch {repository.main!r}, but has {', '.join(list(others)[:5])}. Name the "
                "published one with branch= or CREWRT_RULES_BRANCH."
            )
        if create:
            await self._writer.run(lambda turn: repository.files(turn.main))  # a turn makes the first commit

    def __repr__(self) -> str:
        return f"RulesWorkflow({str(self.path)!r})"

    # Editing

    @asynccontextmanager
    async def change(self, message: str | None = None) -> AsyncIterator[Change]:
        """Gather edits into one commit, which is made if the block ends without an error and all of them work."""
        change = Change()
        yield change
        if change.paths:
            await self._writer.run(lambda turn: changes.save(turn, change, message))

    async def create_rule(
        self, path: PathLike, metadata: Metadata, content: str, *, message: str | None = None
    ) -> Rule:
        async with self.change(message) as change:
            change.create(path, metadata, content)
        return await self.get_rule(path)

    async def update_rule(
        self,
        path: PathLike,
        metadata: Metadata | None = None,
        content: str | None = None,
        *,
        message: str | None = None,
    ) -> Rule:
        """What is not given stays. A key given as None is removed."""
        async with self.change(message) as change:
            change.update(path, metadata, content)
        return await self.get_rule(path)

    async def rename_rule(self, path: PathLike, new_path: PathLike, *, message: str | None = None) -> Rule:
        async with self.change(message) as change:
            change.rename(path, new_path)
        return await self.get_rule(new_path)

    async def delete_rule(self, path: PathLike, *, message: str | None = None) -> None:
        """Like any edit, this reaches the published rules only through a request."""
        async with self.change(message) as change:
            change.delete(path)

    async def discard(self, draft: PathLike) -> list[str]:
        """Drop a draft, and return its paths. Name it by its branch, or by its path if it changes no other."""
        name = draft if isinstance(draft, str) and _is_branch(draft) else rule_path(draft)
        return await self._writer.run(lambda turn: changes.discard(turn, name))

    # Reviewing

    async def create_pull_request(
        self, paths: Iterable[PathLike] | PathLike, description: str, reviewers: Iterable[str] | None = None
    ) -> PullRequest:
        """Ask to publish the drafts that have these paths, each of them whole. All reviewers must approve."""
        names = [os.fspath(path) for path in _listed(paths)]
        for name in names:
            check_inside(name)
        people = _listed(reviewers)
        return await self._writer.run(lambda turn: reviews.open_request(turn, names, description, people))

    async def approve(self, request: Reference, reviewer: str, *, version: str | None = None) -> PullRequest:
        """Refused if it was edited since it was read, unless this renews an approval and has no `version`."""
        return await self._writer.run(lambda turn: reviews.approve(turn, request, reviewer, version))

    async def reject(self, request: Reference, reviewer: str, reason: str = "") -> PullRequest:
        """Close the request. Its changes are a draft again."""
        return await self._writer.run(lambda turn: reviews.reject(turn, request, reviewer, reason))

    async def merge(self, request: Reference) -> PullRequest:
        """Publish the request in one commit. Merging it again does nothing."""
        return await self._writer.run(lambda turn: reviews.merge(turn, request))

    async def resolve(self, request: Reference, texts: Mapping[str, str | None]) -> None:
        """Bring a request, or a draft's branch, up to date: with these whole files, or None for none, at conflicts."""

        async def catch_up(turn: Turn) -> None:
            await changes.resolve(turn, await reviews.branch_of(self._repository, turn.state, request), texts)

        await self._writer.run(catch_up)

    async def get_pull_request(self, request: Reference) -> PullRequest:
        return await reviews.find(self._repository, await self._state(), request)

    async def get_pull_requests(self, state: RequestState | None = "open") -> list[PullRequest]:
        """With None, those in any state."""
        if state not in ("open", "merged", "rejected", None):
            raise RequestError(f"A request is 'open', 'merged' or 'rejected', and never {state!r}.")
        now = await self._state()
        found = [branch.request for branch in now.branches if branch.request]
        if state != "open":
            found += await reviews.closed_requests(self._repository, now)
        return [request for request in found if state in (None, request.state)]

    # Reading

    async def published_commit(self) -> str | None:
        await self._writer.recover()
        return await self._repository.tip(self._repository.main)

    async def get_rule(self, path: PathLike, status: RuleStatus | None = None) -> Rule:
        """The newest version, which may be a draft; or the one with this status."""
        wanted = None if status is None else RuleStatus(status)
        return await reading.one_rule(self._repository, await self._state(), rule_path(path), wanted)

    async def get_rules_by_status(self, status: RuleStatus, *, include_deleted: bool = False) -> list[Rule]:
        """Sorted by path. A file that can't be read is logged and left out."""
        rules, problems = await self._listing(RuleStatus(status))
        for problem in problems.values():
            standard_logger.warning("%s", problem)
        return [rule for rule in rules if include_deleted or not rule.deleted]

    async def problems(self) -> dict[str, str]:
        """For each Markdown file that listings leave out, the reason."""
        return {path: why for status in RuleStatus for path, why in (await self._listing(status))[1].items()}

    async def search_rules(
        self, query: str, branch: str | None = None, tags: Iterable[str] | None = None, limit: int = 10
    ) -> list[Rule]:
        """The best matches that have all the tags, among the published rules or those on another branch."""
        repository, wanted = self._repository, _listed(tags)
        if branch is None or branch == repository.main:
            return await self._catalog.search_published(await self.published_commit(), query, wanted, limit)
        rules = await self._catalog.search_other(branch, tip := await repository.require(branch), query, wanted, limit)
        state = await self._state()
        status = next((each.status for each in state.branches if each.name == branch), RuleStatus.EDITING)
        here, published = await repository.files(tip), await repository.files(state.main)
        statuses = [RuleStatus.PUBLISHED if here[r.path] == published.get(r.path) else status for r in rules]
        return [rule.model_copy(update={"status": each}) for rule, each in zip(rules, statuses, strict=True)]

    async def history(self, path: PathLike) -> list[Revision]:
        """The commits that changed a rule, the newest first, with those of its draft and across renames."""
        name, state = rule_path(path), await self._state()
        tip = next((branch.tip for branch in state.changing([name])), state.main)
        if tip is None or not (revisions := await reading.history(self._repository, tip, name)):
            raise RuleNotFoundError(f"There has never been a rule at {name!r}. Check the path.")
        return revisions

    async def diff(self, target: Reference | PathLike) -> str:
        """A unified diff of a request, of a draft's branch, or of what is unpublished at one path."""
        repository, state = self._repository, await self._state()
        target = os.fspath(target) if isinstance(target, os.PathLike) else target
        if isinstance(target, str) and is_markdown(target):
            if not (owners := state.changing([rule_path(target)])):
                await reading.one_rule(repository, state, target, None)  # or a slip would look like "no changes"
            return "".join([await reading.patch(repository, each.base, each.tip, target) for each in owners])
        if isinstance(target, str) and target.startswith(EDITING):
            draft = await reviews.branch_of(repository, state, target)
            return await reading.patch(repository, draft.base, draft.tip)
        request = await reviews.find(repository, state, target)
        return await reading.patch(repository, request.base, request.head)

    async def _state(self) -> State:
        await self._writer.recover()
        return await self._survey.state()

    async def _listing(self, status: RuleStatus) -> Listing:
        if status is RuleStatus.PUBLISHED:
            return await self._catalog.published(await self.published_commit())
        branches = [branch for branch in (await self._state()).branches if branch.status is status]
        return await reading.unpublished(self._repository, branches)

    # For agents

    def as_knowledge_source(self, *, tags: Iterable[str] | None = None, **options: Any) -> "BaseKnowledgeSource":
        """The published rules that have all the tags. It takes any source's options, such as `chunk_size`."""
        from crewrt.rules.for_agents import RulesKnowledgeSource

        return RulesKnowledgeSource(workflow=self, tags=_listed(tags), **options)

    def as_tool(self, name: str = "search_rules", *, tags: Iterable[str] | None = None, limit: int = 5) -> "BaseTool":
        """A tool that searches the published rules that have all the tags."""
        from crewrt.rules.for_agents import search_tool

        return search_tool(self, name, _listed(tags), limit)


def _is_branch(name: str) -> bool:
    return name.startswith((EDITING, VALIDATING)) and not is_markdown(name)


def _listed(given: Any) -> list[Any]:
    """A lone name is one item, and not its letters."""
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())
