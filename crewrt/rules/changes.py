"""Edits to rules, gathered and then saved as one commit on a draft."""

from collections.abc import Callable, Mapping

from crewrt.console import shorten
from crewrt.rules.branches import CLOSED, Branch, draft_name
from crewrt.rules.errors import (
    InvalidPathError,
    RepositoryError,
    RequestError,
    RuleExistsError,
    RuleFormatError,
    RuleNotFoundError,
)
from crewrt.rules.markdown import Metadata, as_bytes, check_size, read_parts, saved_like, write_rule
from crewrt.rules.merging import Version, combine, contents, newest_base
from crewrt.rules.paths import PathLike, check_no_clash, rule_path
from crewrt.rules.repository import Blob, Edits
from crewrt.rules.worktrees import checked_out
from crewrt.rules.writing import Turn
from crewrt.threads import in_thread

Texts = dict[str, bytes]


class Change:
    """Its methods only take note. They are carried out in order when the block of `workflow.change()` ends."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.titles: list[str] = []
        self._steps: list[Callable[[Texts], None]] = []

    def create(self, path: PathLike, metadata: Metadata, content: str) -> None:
        name = rule_path(path)

        def step(texts: Texts) -> None:
            _check_free(name, texts)
            texts[name] = write_rule(name, b"", metadata, content)

        self._add(f"Create {name}", step, name)

    def update(self, path: PathLike, metadata: Metadata | None = None, content: str | None = None) -> None:
        name = rule_path(path)

        def step(texts: Texts) -> None:
            previous = _take(name, texts)
            try:
                read_parts(name, previous)
            except RuleFormatError:
                if not metadata or content is None:
                    raise
                previous = b""  # giving both is how a broken file is mended
            texts[name] = write_rule(name, previous, metadata, content)

        self._add(f"Update {name}", step, name)

    def write(self, path: PathLike, text: str) -> None:
        """Create or replace a whole file, front matter included."""
        name = rule_path(path)

        def step(texts: Texts) -> None:
            texts[name] = whole_file(name, text, texts.get(name))

        self._add(f"Write {name}", step, name)

    def rename(self, path: PathLike, new_path: PathLike) -> None:
        old, new = rule_path(path), rule_path(new_path)

        def step(texts: Texts) -> None:
            _check_free(new, texts)
            texts[new] = _take(old, texts)
            check_size(old, texts[new])  # what stands for a larger file must not be saved in its place

        self._add(f"Rename {old} to {new}", step, new, old)

    def delete(self, path: PathLike) -> None:
        name = rule_path(path)

        def step(texts: Texts) -> None:
            _take(name, texts)

        self._add(f"Delete {name}", step, name)

    def _add(self, title: str, step: Callable[[Texts], None], *paths: str) -> None:
        self.titles.append(title)
        self._steps.append(step)
        self.paths += paths

    def _edits_to(self, before: Texts) -> Edits:
        after = dict(before)
        for step in self._steps:
            step(after)
        return {path: after.get(path) for path in self.paths if after.get(path) != before.get(path)}


def whole_file(path: str, text: str, previous: bytes | None) -> bytes:
    read_parts(path, data := as_bytes(path, text))
    return saved_like(previous, path, data) if previous else data


async def save(turn: Turn, change: Change, message: str | None) -> None:
    """A path is on one branch at a time, so a change goes to the branches that have its paths, and joins them."""
    repository, owners = turn.repository, turn.state.holding(change.paths)
    if len(requests := [branch.request.id for branch in owners if branch.request]) > 1:
        raise RequestError(
            f"This change touches the requests {' and '.join(requests)}. Change each one's rules apart, or merge or "
            "reject one first."
        )
    is_within = set(change.paths) <= {path for branch in owners for path in branch.changes}
    onto = await newest_base(repository, owners, turn.main) if is_within else turn.main
    carried = await combine(repository, onto, owners)
    files = await repository.files(onto)
    before = {path: carried.get(path, files.get(path)) for path in change.paths}
    _check_files(before)
    if not (edits := await in_thread(change._edits_to, await contents(repository, before))):
        return
    added = [path for path, new in edits.items() if new is not None and before[path] is None]
    await _check_room(turn, added, carried | edits)
    more = len(change.titles) - 1
    subject = message or change.titles[0] + (f", and {more} more" if more else "")
    name = owners[0].name if owners else draft_name(change.paths[0])
    held = {"paths": sorted(edits)} if any(branch.request_ids for branch in owners) else {}
    await turn.join(name, owners, onto, carried | edits, subject, event="edit", **held)


async def discard(turn: Turn, name: str) -> list[str]:
    drafts = (branch for branch in turn.state.branches if not branch.request)
    if not (draft := next((each for each in drafts if name == each.name or name in each.paths), None)):
        raise RuleNotFoundError(f"There is no draft of {name!r}. If it is in a request, reject that first.")
    if name != draft.name and (others := sorted(draft.changes.keys() - {name})):
        raise RequestError(
            f"The draft of {name!r} also changes {shorten(', '.join(others))}. To drop all of that, discard it by "
            f"its branch: {draft.name}."
        )
    if draft.name in dict(await checked_out(turn.repository)):
        raise RepositoryError(f"{draft.name} is checked out. Switch to another branch first.")
    if draft.request_ids:  # its commits are the only record of their rejection
        await turn.join(draft_name(name, CLOSED), [draft], draft.base, {}, f"Discard {name}", event="discard")
    else:
        await turn.refs.delete({draft.name: draft.tip})
    return sorted(draft.changes) or [name]


async def resolve(turn: Turn, branch: Branch, texts: Mapping[str, str | None]) -> None:
    resolved: Edits = {}
    drafted = await contents(turn.repository, {path: new for path, (_, new) in branch.changes.items() if path in texts})
    for path, text in texts.items():
        if path not in branch.changes:
            raise RuleNotFoundError(f"{branch.name} does not change {path!r}, only {', '.join(branch.changes)}.")
        resolved[path] = None if text is None else whole_file(rule_path(path), text, drafted.get(path))
    edits = await combine(turn.repository, turn.main, [branch], resolved)
    await _check_room(turn, [path for path, new in edits.items() if new is not None], edits)
    await turn.join(branch.name, [branch], turn.main, edits, f"Catch up with {turn.repository.main}", event="edit")


async def _check_room(turn: Turn, added: list[str], edits: Edits) -> None:
    if added:
        drafted = [path for branch in turn.state.branches for path, (_, new) in branch.changes.items() if new]
        everywhere = [*await turn.repository.files(turn.main), *drafted]
        await in_thread(check_no_clash, added, (path for path in everywhere if edits.get(path, path) is not None))


def _check_files(versions: Mapping[str, Version]) -> None:
    for path, version in versions.items():
        if isinstance(version, Blob) and not version.is_file:
            raise InvalidPathError(f"{path!r} is a symbolic link or a submodule, and not a rule. Choose another path.")


def _check_free(path: str, texts: Texts) -> None:
    if path in texts:
        raise RuleExistsError(f"There is a rule at {path!r} already. Update it, or choose another path.")


def _take(path: str, texts: Texts) -> bytes:
    if path not in texts:
        raise RuleNotFoundError(f"There is no rule at {path!r}. Check the path, or create it.")
    return texts.pop(path)
