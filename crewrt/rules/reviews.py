"""Requests: open, approve, reject and merge them. Each of these is a commit, with a record in its message."""

import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from crewrt.rules.branches import VALIDATING, Branch, State, draft_name, reviewers_in
from crewrt.rules.errors import InvalidPathError, MergeConflictError, NotApprovedError, RepositoryError, RequestError
from crewrt.rules.markdown import read_parts
from crewrt.rules.merging import combine, contents, newest_base
from crewrt.rules.models import PullRequest
from crewrt.rules.paths import check_inside, clashes, is_markdown
from crewrt.rules.repository import TRAILER, Blob, Edits, Repository, message_with
from crewrt.rules.writing import Turn
from crewrt.threads import in_thread

Reference = PullRequest | str
"""A request, its id or its branch."""


async def open_request(turn: Turn, paths: Sequence[str], description: str, reviewers: Iterable[str]) -> PullRequest:
    drafts = _drafts_of(turn.state, paths)
    for draft in drafts:
        _check_not_stacked(turn.state, draft)
    if not isinstance(description, str):
        raise RequestError(f"A request's description is text, and not {description!r}.")
    # The earlier ones stay, or asking somebody else would get round a rejection.
    names = [*map(_name, reviewers), *reviewers_in(record for draft in drafts for record in draft.records)]
    onto = await newest_base(turn.repository, drafts, turn.main)
    edits = await combine(turn.repository, onto, drafts)
    new_id = secrets.token_hex(4)
    record = {"id": new_id, "description": description, "reviewers": list(dict.fromkeys(names)), "paths": sorted(edits)}
    subject = f"Request {new_id}: {description}"
    await turn.join(VALIDATING + new_id, drafts, onto, edits, subject, event="request", **record)
    return await find(turn.repository, await turn.survey.state(is_locked=True), new_id)


def _drafts_of(state: State, paths: Sequence[str]) -> list[Branch]:
    if not paths:
        raise RequestError("A request needs the path of at least one draft.")
    drafts = state.holding(paths)
    if drafts and (request := drafts[0].request):
        taken = ", ".join(path for path in paths if path in drafts[0].paths)
        raise RequestError(f"The request {request.id} has {taken} already. Merge or reject that one first.")
    changed = {path for draft in drafts for path in draft.changes}
    if unchanged := [path for path in paths if path not in changed]:
        raise RequestError(f"There is no draft of {', '.join(unchanged)}. Create, update, rename or delete it first.")
    return drafts


def _check_not_stacked(state: State, branch: Branch) -> None:
    """With git a branch can take in another request's commits, and would publish them past its reviewers."""
    for other in state.branches:
        if other is branch or not (request := other.request) or branch.commits.isdisjoint(other.commits):
            continue
        came_first = branch.request and branch.request.id in other.request_ids
        if request.id in branch.request_ids or (request.waiting_for and not came_first):
            raise RequestError(
                f"{branch.name} has commits of the open request {request.id}. Merge that one first, or rebase this "
                "branch with git to leave them out."
            )


async def approve(turn: Turn, reference: Reference, reviewer: str, version: str | None) -> PullRequest:
    branch, request = await _open(turn, reference)
    reviewer = _reviewer_of(request, reviewer)
    version = version or _version_meant(reference, branch, request, reviewer)
    if version != request.version:
        raise RequestError(
            f"The request {request.id} was edited after {f'version {version}' if version else 'it was opened'}. "
            f"Read it again, and then approve its version {request.version}."
        )
    if reviewer in request.approvals:
        return request
    record = {"id": request.id, "reviewer": reviewer, "version": request.version}
    head = await turn.note(branch, f"Approve {request.id} as {reviewer}", event="approve", **record)
    return request.model_copy(update={"approvals": sorted([*request.approvals, reviewer]), "head": head})


def _version_meant(reference: Reference, branch: Branch, request: PullRequest, reviewer: str) -> str | None:
    """The one that was read. To approve again what one has approved is to renew an approval that an edit voided."""
    approved = {
        record.get("version")
        for record in branch.records
        if (record.get("event"), record.get("id"), record.get("reviewer")) == ("approve", request.id, reviewer)
    }
    if isinstance(reference, PullRequest):
        return request.version if reference.version in approved else reference.version
    return request.version if approved or branch.is_as_requested else None


async def reject(turn: Turn, reference: Reference, reviewer: str, reason: str) -> PullRequest:
    branch, request = await _open(turn, reference)
    outcome = {"state": "rejected", "rejected_by": _reviewer_of(request, reviewer), "reason": str(reason)}
    closed = request.model_copy(update=outcome)
    tip = await turn.note(branch, f"Reject {request.id}: {reason}", event="reject", **closed.model_dump())
    with suppress(RepositoryError):  # it is a draft now, under either name
        name, draft = draft_name(next(iter(request.paths), "")), replace(branch, tip=tip)
        edits: Edits = {path: new for path, (_, new) in branch.changes.items()}
        await turn.join(name, [draft], branch.base, edits, f"Return {request.id} to editing", event="edit")
    return closed


async def merge(turn: Turn, reference: Reference) -> PullRequest:
    repository = turn.repository
    if (found := await find(repository, turn.state, reference)).state == "merged":
        return found  # so that a caller who was cut off can simply ask again
    branch, request = await _open(turn, reference)
    if request.waiting_for:
        raise NotApprovedError(
            f"The request {request.id} needs the approval of {', '.join(request.waiting_for)}. An edit voids the "
            "approvals given before it."
        )
    _check_not_stacked(turn.state, branch)
    edits = await combine(repository, turn.main, [branch])
    await _check_publishable(turn, edits)
    closed = request.model_copy(update={"state": "merged"})
    message = message_with(f"Publish {request.id}: {request.description}", event="merge", **closed.model_dump())
    commit = await repository.commit([turn.main, branch.tip], turn.main, edits, message)
    await turn.refs.move(repository.main, turn.main, commit)
    await turn.refs.tidy({branch.name: branch.tip})
    return closed


async def _check_publishable(turn: Turn, edits: Edits) -> None:
    """Plain git can put anything on a branch."""
    for path, new in edits.items():
        check_inside(path)
        if isinstance(new, Blob) and not new.is_file:
            raise InvalidPathError(f"{path!r} is a symbolic link or a submodule. Take it off the request's branch.")
    texts = await contents(turn.repository, {path: new for path, new in edits.items() if is_markdown(path)})
    await in_thread(lambda: [read_parts(path, data) for path, data in texts.items()])
    files = await turn.repository.files(turn.main)
    added = [path for path, new in edits.items() if new is not None and path not in files]
    if found := await in_thread(clashes, added, (path for path in files if path not in edits)):
        listed = ", ".join(f"{path} with {other}" for path, other in found.items())
        raise MergeConflictError(f"Names clash with ones published since: {listed}. Rename the request's rule.", found)


async def find(repository: Repository, state: State, reference: Reference) -> PullRequest:
    wanted = _id_of(reference)
    for branch in state.branches:
        if branch.request and branch.request.id == wanted:
            return branch.request
    for request in await closed_requests(repository, state):
        if request.id == wanted:
            return request
    raise RequestError(f"There is no request {wanted!r}. get_pull_requests() and `crewrt rules requests` list them.")


async def closed_requests(repository: Repository, state: State) -> list[PullRequest]:
    """The commit that closed a request has all of it."""
    if state.main is None:
        return []
    tips = [state.main, *state.closed, *(branch.tip for branch in state.branches)]
    pattern = f'^{TRAILER}[{{]"event": "(merge|reject)"'
    commits = await repository.commits(tips, "--extended-regexp", f"--grep={pattern}", "--date-order")
    return [PullRequest.model_validate(commit.record) for commit in commits.values() if "state" in commit.record]


async def branch_of(repository: Repository, state: State, reference: Reference) -> Branch:
    """The branch of an open request, or a draft by its branch's name."""
    names = reference, VALIDATING + _id_of(reference)
    for branch in state.branches:
        if branch.name in names:
            return branch
    raise _closed(await find(repository, state, reference))


async def _open(turn: Turn, reference: Reference) -> tuple[Branch, PullRequest]:
    if (request := await find(turn.repository, turn.state, reference)).state != "open":
        raise _closed(request)
    return await branch_of(turn.repository, turn.state, request), request


def _closed(request: PullRequest) -> RequestError:
    return RequestError(f"The request {request.id} was {request.state}. Further changes need a new request.")


def _id_of(reference: Reference) -> str:
    return reference.id if isinstance(reference, PullRequest) else str(reference).removeprefix(VALIDATING)


def _reviewer_of(request: PullRequest, given: str) -> str:
    if (name := _name(given)) not in request.reviewers and request.reviewers:
        raise RequestError(f"{name!r} is not among the reviewers of the request {request.id}: {request.reviewers}.")
    return name


def _name(given: str) -> str:
    if not isinstance(given, str) or not given.strip():
        raise RequestError(f"A reviewer needs a name, and {given!r} is none.")
    return given.strip()
