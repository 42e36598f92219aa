"""Move and delete branches by compare-and-swap, and finish what a killed process left half done.

Before git is asked to move a branch, the move is noted in a file. `settle` completes the noted move, whether this
process made it or one that died, so the ordinary path and recovery are the same code.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from crewrt.rules.errors import GitError, RepositoryError
from crewrt.rules.git import Git, to_the_end
from crewrt.rules.repository import HEADS, Differences, Repository
from crewrt.rules.worktrees import WorkTree, check_not_rebasing, checked_out, release_indexes
from crewrt.threads import in_thread

# Each of our transactions locks this ref first. It never exists, so its lock shows that a git of ours was killed.
_WITNESS = "refs/crewrt/witness"


class BranchMoved(RepositoryError):
    """Plain git got there first."""


def pending_note(repository: Repository) -> Path:
    return repository.own_dir / "pending.json"


class Refs:
    """Only the holder of the repository's lock may have one."""

    def __init__(self, repository: Repository, lock: int) -> None:
        self.repository, self.lock = repository, lock
        self._git = Git(repository.path, lock)

    async def move(self, branch: str, old: str | None, new: str) -> None:
        """This is the one step at which an operation takes effect."""
        await to_the_end(self._move(branch, old, new))

    async def _move(self, branch: str, old: str | None, new: str) -> None:
        await in_thread(self._note, {"branches": [branch], "old": old, "new": new})
        try:
            if old:
                await in_thread(check_not_rebasing, self.repository, branch)
                for tree, changes in await self._claim_work_trees(branch, old, new):
                    await tree.check_clean(changes)
            await self._transact(f"update {HEADS}{branch} {new} {old or '0' * len(new)}\n")
        except Exception as error:
            await self.settle()
            if (tip := await self.repository.tip(branch)) == old:
                raise
            if tip != new:
                raise BranchMoved(f"{branch} keeps being moved by another program. Try again.") from error
        else:
            await self.settle()

    async def delete(self, tips: Mapping[str, str]) -> list[str]:
        """Delete the branches that nobody has checked out, and return them."""
        return await to_the_end(self._delete(tips)) if tips else []

    async def _delete(self, tips: Mapping[str, str]) -> list[str]:
        in_use = dict(await checked_out(self.repository))
        branches = [branch for branch in tips if branch not in in_use]
        await in_thread(self._note, {"branches": branches, "old": None, "new": None})
        try:
            await self._transact("".join(f"delete {HEADS}{branch} {tips[branch]}\n" for branch in branches))
        finally:
            await self.settle()
        return branches

    async def tidy(self, tips: Mapping[str, str]) -> None:
        """Delete branches whose commits live on elsewhere. Reads ignore them, so one that stays does no harm."""
        with suppress(GitError):
            await self.delete(tips)

    async def settle(self) -> None:
        if (note := await in_thread(self._noted)) is None:
            return
        await in_thread(_remove_our_locks, self.repository.git_dir, note["branches"], note["new"])
        if note["old"] and await self.repository.tip(branch := note["branches"][0]) == note["new"]:
            try:
                for tree, changes in await self._claim_work_trees(branch, note["old"], note["new"]):
                    await tree.bring_forward(changes)
            except (RepositoryError, OSError) as error:
                raise RepositoryError(
                    f"{branch} has its new commit, but its work tree is not updated yet: {error} "
                    "The next call, such as `crewrt rules list`, finishes that. Don't commit there until then."
                ) from error
        await in_thread(self._close_note)

    async def _claim_work_trees(self, branch: str, old: str, new: str) -> list[tuple[WorkTree, Differences]]:
        folders = [folder for name, folder in await checked_out(self.repository) if name == branch]
        if not folders or not (changes := (await self.repository.differences({new: old}))[new]):
            return []
        return [(await WorkTree.claim(Git(folder, self.lock)), changes) for folder in folders]

    async def _transact(self, commands: str) -> None:
        # Without the closing "commit", git does nothing with input that our death has cut short.
        script = f"start\nverify {_WITNESS}\n{commands}commit\n"
        await self._git.text("update-ref", "-m", "crewrt rules", "--stdin", stdin=script)

    def _note(self, note: dict[str, Any]) -> None:
        draft = pending_note(self.repository).with_suffix(".tmp")
        draft.write_text(json.dumps(note), "utf-8")
        draft.replace(pending_note(self.repository))

    def _noted(self) -> Any:
        with suppress(FileNotFoundError):
            return json.loads(pending_note(self.repository).read_bytes())

    def _close_note(self) -> None:
        release_indexes(self.repository)
        pending_note(self.repository).unlink()


def _remove_our_locks(git_dir: Path, branches: list[str], new: str | None) -> None:
    """A lock is ours if it holds the commit that we made, or is empty and came right after the witness."""
    witness = git_dir / f"{_WITNESS}.lock"
    if not witness.exists():
        return
    began = witness.stat().st_mtime
    for name in [*(HEADS + branch for branch in branches), "HEAD" if new else "packed-refs"]:
        lock = git_dir / f"{name}.lock"
        with suppress(FileNotFoundError):
            content = lock.read_bytes().decode(errors="replace").strip()
            if content == new or (not content and 0 <= lock.stat().st_mtime - began < 0.25):
                if name == "packed-refs":
                    (git_dir / "packed-refs.new").unlink(missing_ok=True)
                lock.unlink()
    witness.unlink()
