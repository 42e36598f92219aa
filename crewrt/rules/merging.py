"""Three-way merges, path by path. No merge driver, attribute or setting of the user's has a say in them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from crewrt.rules.branches import Branch
from crewrt.rules.errors import GitError, MergeConflictError, RuleFormatError
from crewrt.rules.markdown import as_text, read_parts, saved_like
from crewrt.rules.paths import is_markdown
from crewrt.rules.repository import Blob, Edits, Repository
from crewrt.threads import in_thread

Version = Blob | bytes | None


async def combine(
    repository: Repository, onto: str, branches: Sequence[Branch], resolved: Edits | None = None
) -> Edits:
    """The edits that bring the branches' changes into the commit `onto`."""
    files = await repository.files(onto)
    edits = dict(resolved or {})
    for branch in branches:
        conflicts = []
        for path, (base, ours) in branch.changes.items():
            if resolved and path in resolved:
                continue
            if (theirs := edits.get(path, files.get(path))) in (base, ours):
                edits[path] = ours
            elif (merged := await _merge_file(repository, path, ours, base, theirs)) is not None:
                edits[path] = merged
            else:
                conflicts.append(path)
        if conflicts:
            raise MergeConflictError(
                f"{branch.name} conflicts with changes made since it began, in {', '.join(conflicts)}. Nothing was "
                "changed. Give the text that should stand to resolve() or `crewrt rules resolve`, or merge "
                f"{repository.main} into that branch with git.",
                conflicts,
            )
    return edits


async def newest_base(repository: Repository, branches: Sequence[Branch], main: str) -> str:
    """Joining branches there, and not at main, leaves conflicts with main for the merge to report."""
    bases = sorted({branch.base for branch in branches})
    if len(bases) > 1:
        bases = (await repository.git.text("merge-base", "--independent", *bases)).split()
    return bases[0] if len(bases) == 1 else main


def parents_for(branches: Sequence[Branch], onto: str) -> list[str]:
    tips = [branch.tip for branch in branches]
    return list(dict.fromkeys(tips if any(branch.base == onto for branch in branches) else [*tips, onto]))


async def contents(repository: Repository, versions: Mapping[str, Version]) -> dict[str, bytes]:
    read = await repository.read(version for version in versions.values() if isinstance(version, Blob))
    return {key: read[each] if isinstance(each, Blob) else each for key, each in versions.items() if each is not None}


async def _merge_file(repository: Repository, path: str, ours: Version, base: Version, theirs: Version) -> bytes | None:
    sides = {"ours": ours, "base": base, "theirs": theirs}
    if not is_markdown(path) or any(v is None or (isinstance(v, Blob) and not v.is_file) for v in sides.values()):
        return None
    with suppress(RuleFormatError):
        texts = await contents(repository, sides)
        folder = await in_thread(TemporaryDirectory)
        try:
            names = await in_thread(_write_sides, Path(folder.name), path, texts)
            code, merged, complaint = await repository.git.attempt("merge-file", "--stdout", *names)
        finally:
            await in_thread(folder.cleanup)
        if not 0 <= code <= 127:  # those count conflicts
            raise GitError(f"git merge-file failed on {path}: {complaint or f'exit code {code}'}")
        if code == 0:
            read_parts(path, merged)  # two sound edits can add up to a key that is there twice
            return saved_like(texts["ours"], path, merged)
    return None


def _write_sides(folder: Path, path: str, sides: Mapping[str, bytes]) -> list[str]:
    for name, data in sides.items():
        (folder / name).write_bytes(as_text(path, data).encode())  # line ends alone are no conflict
    return [str(folder / name) for name in sides]
