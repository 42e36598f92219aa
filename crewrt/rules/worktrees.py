"""Keep a work tree in step with a branch that we move, without touching its owner's uncommitted work."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from crewrt.rules.errors import RepositoryError, UncommittedWorkError
from crewrt.rules.git import Git, quoted
from crewrt.rules.paths import check_inside, clashes
from crewrt.rules.repository import HEADS, Blob, Differences, Repository
from crewrt.threads import in_thread

PATIENCE = 1.0
_OUR_LOCK = b"crewrt is updating this work tree. If it was killed, run `crewrt rules list` to finish the update.\n"
_SCRATCH = "crewrt-checkout"
_ABSENT, _NOT_A_FILE = "absent", "not a file"


async def checked_out(repository: Repository) -> list[tuple[str, Path]]:
    """Each branch that is checked out, with its folder."""
    found = []
    listed = await repository.git.text("worktree", "list", "--porcelain", "-z")
    for place, block in enumerate(listed.split("\0\0")):
        facts = dict(line.partition(" ")[::2] for line in block.split("\0"))
        if "branch" in facts and "prunable" not in facts:
            # Git lists the wrong folder for a submodule, and for any git dir that is kept apart.
            folder = repository.path if place == 0 and repository.is_main_work_tree else Path(facts["worktree"])
            found.append((facts["branch"].removeprefix(HEADS), folder))
    return found


def check_not_rebasing(repository: Repository, branch: str) -> None:
    """`git rebase --abort` would take our commit off the branch again."""
    for git_dir in _git_dirs(repository):
        for name in git_dir.glob("rebase-*/head-name"):
            if name.read_bytes().strip() == (HEADS + branch).encode():
                raise UncommittedWorkError(f"{branch} is being rebased in {git_dir}. Finish or abort that first.")


def release_indexes(repository: Repository) -> None:
    for git_dir in _git_dirs(repository):
        if _is_ours(git_dir / "index.lock"):
            shutil.rmtree(git_dir / _SCRATCH, ignore_errors=True)
            (git_dir / "index.lock").unlink()


def _git_dirs(repository: Repository) -> list[Path]:
    return [repository.git_dir, *repository.git_dir.glob("worktrees/*")]


def _is_ours(lock: Path) -> bool:
    with suppress(OSError):
        return lock.read_bytes() == _OUR_LOCK
    return False


@dataclass(frozen=True, slots=True)
class WorkTree:
    """We hold its index.lock, as git would, and work on a copy of the index. Nobody can commit meanwhile."""

    git: Git
    git_dir: Path

    @classmethod
    async def claim(cls, git: Git) -> WorkTree:
        git_dir = Path((await git.text("rev-parse", "--absolute-git-dir")).removesuffix("\n"))
        tree = cls(replace(git, variables={"GIT_INDEX_FILE": str(git_dir / _SCRATCH / "index")}), git_dir)
        deadline = time.monotonic() + PATIENCE
        while not await in_thread(tree._lock_and_copy):
            if time.monotonic() > deadline:
                raise RepositoryError(
                    f"Another git command holds {git_dir / 'index.lock'}. Let it end, or remove that file if none is "
                    "running, and try again."
                )
            await asyncio.sleep(0.05)
        return tree

    @property
    def _scratch(self) -> Path:
        return self.git_dir / _SCRATCH

    def _lock_and_copy(self) -> bool:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        (self._scratch / "lock").write_bytes(_OUR_LOCK)
        try:
            os.link(self._scratch / "lock", self.git_dir / "index.lock")  # so it never exists without saying whose
        except FileExistsError:
            if not _is_ours(self.git_dir / "index.lock"):
                return False
        with suppress(FileNotFoundError):
            shutil.copy2(self.git_dir / "index", self._scratch / "index")  # git reads meaning into the file's time
        return True

    async def check_clean(self, changes: Differences) -> None:
        staged, sparse = await self._staged()
        on_disk = await self._on_disk(changes)
        kept = [path for path in staged if path not in changes]
        dirty = set(await in_thread(clashes, [path for path, (old, _) in changes.items() if not old], kept))
        for path, (old, _) in changes.items():
            is_untouched = _content_of(old) in on_disk[path] or (path in sparse and _ABSENT in on_disk[path])
            if staged.get(path) != old or not is_untouched:
                dirty.add(path)
        if dirty:
            raise UncommittedWorkError(
                f"Uncommitted work in {self.git.folder} is in the way of {', '.join(sorted(dirty))}. Nothing was "
                "changed. Commit, stash or move that work, and try again.",
                dirty,
            )

    async def bring_forward(self, changes: Differences) -> None:
        """Replace only what is still the old version, so that this can be run again after a kill at any point."""
        staged, _ = await self._staged()
        behind = {path: sides for path, sides in changes.items() if staged.get(path) == sides[0]}
        entries = [
            f"{new.mode} {new.id}\t{path}" if new else f"0 {_content_of(old)}\t{path}"
            for path, (old, new) in behind.items()
        ]
        await self.git.text("update-index", "-z", "--index-info", stdin=_terminated(entries))
        written = _terminated(path for path, (_, new) in behind.items() if new)
        await self.git.text("checkout-index", f"--prefix={self._scratch}/files/", "-z", "--stdin", stdin=written)
        on_disk = await self._on_disk(behind)
        untouched = {path: new for path, (old, new) in behind.items() if on_disk[path] & {_content_of(old), _ABSENT}}
        await in_thread(self._replace_files, untouched)
        await self.git.run("update-index", "-q", "--unmerged", "--refresh")
        if behind:
            await in_thread(os.replace, self._scratch / "index", self.git_dir / "index")

    def _replace_files(self, files: dict[str, Blob | None]) -> None:
        for path, new in sorted(files.items(), key=lambda file: file[1] is not None):
            target = self.git.folder / path
            if new:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._scratch / "files" / path, target)
                continue
            target.unlink(missing_ok=True)
            with suppress(OSError):  # up to the first folder that holds something else
                for folder in Path(path).parents[:-1]:
                    (self.git.folder / folder).rmdir()

    async def _staged(self) -> tuple[dict[str, Blob], set[str]]:
        """The index, and the paths that a sparse checkout leaves out."""
        return await in_thread(_parse_index, await self.git.text("ls-files", "-z", "--stage", "-t"))

    async def _on_disk(self, changes: Differences) -> dict[str, set[str]]:
        """For each path, the ids that git may give its file: as it is, and after line-end conversion."""
        found = await in_thread(lambda: {path: self._kind(path) for path in changes})
        if files := [path for path, kind in found.items() if not kind]:
            listed = "".join(f"{quoted(path)}\n" for path in files)
            for conversion in ("--filters", "--no-filters"):
                ids = await self.git.text("hash-object", conversion, "--stdin-paths", stdin=listed)
                for path, blob in zip(files, ids.split(), strict=True):
                    found[path].add(blob)
        return found

    def _kind(self, path: str) -> set[str]:
        """Empty for a plain file that no link leads to."""
        check_inside(path)
        for parent in reversed(Path(path).parents[:-1]):
            folder = self.git.folder / parent
            if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
                return {_NOT_A_FILE}
        target = self.git.folder / path
        if not os.path.lexists(target):
            return {_ABSENT}
        return set() if target.is_file() and not target.is_symlink() else {_NOT_A_FILE}


def _parse_index(output: str) -> tuple[dict[str, Blob], set[str]]:
    entries = re.findall(r"(\S) (\d+) (\w+) (\d)\t([^\0]+)\0", output)
    staged = {path: Blob(mode, blob if stage == "0" else "unmerged") for _, mode, blob, stage, path in entries}
    return staged, {path for flag, *_, path in entries if flag == "S"}


def _content_of(blob: Blob | None) -> str:
    return blob.id if blob else _ABSENT


def _terminated(lines: Iterable[str]) -> str:
    return "".join(f"{line}\0" for line in lines)
