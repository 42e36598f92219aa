"""A git repository's objects: find it, read trees and files, and write commits that no branch points to yet."""

import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from crewrt.rules.errors import RepositoryError, RuleNotFoundError
from crewrt.rules.git import Git, decode, encode, quoted
from crewrt.rules.locks import locked
from crewrt.rules.markdown import LARGEST_FILE
from crewrt.threads import in_thread

HEADS = "refs/heads/"
TRAILER = "Crewrt-Rules: "


class Blob(NamedTuple):
    mode: str
    id: str

    @property
    def is_file(self) -> bool:
        """As opposed to a symbolic link or a submodule."""
        return self.mode.startswith("100")


Files = dict[str, Blob]
Differences = dict[str, tuple[Blob | None, Blob | None]]
"""Each path before and after."""
Edits = dict[str, Blob | bytes | None]


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    tree: str
    parents: list[str]
    record: dict[str, Any]
    """What we noted in its message; empty if it was made with plain git."""


class Repository:
    def __init__(self, path: Path, git_dir: Path, main: str, *, is_main_work_tree: bool) -> None:
        self.path, self.git_dir, self.main, self.is_main_work_tree = path, git_dir, main, is_main_work_tree
        self.own_dir = git_dir / "crewrt"
        self.git = Git(path)
        self._listed: tuple[str, Files] = "", {}
        self._identity: str | None = None

    @classmethod
    async def open(cls, path: Path, main: str, *, create: bool) -> Self:
        if not create:
            return await cls._find(path, main)
        async with locked(path):
            try:
                return await cls._find(path, main)
            except RepositoryError:
                await Git(path).run("init", "--quiet", "--template=", f"--initial-branch={main}")
                return await cls._find(path, main)

    @classmethod
    async def _find(cls, path: Path, main: str) -> Self:
        asked = "--git-dir", "--git-common-dir", "--is-inside-work-tree", "--show-prefix"
        code, output, complaint = await Git(path).attempt("rev-parse", "--path-format=absolute", *asked)
        advice = "Give a repository's top folder, or make one with create=True or `crewrt rules init`."
        if code:
            raise RepositoryError(f"{path} can't be opened as a git repository ({complaint}). {advice}")
        git_dir, common_dir, in_work_tree, prefix = decode(output).split("\n")[:4]
        if prefix or (in_work_tree == "false" and Path(git_dir) != path):
            raise RepositoryError(f"{path} is not a repository, but a folder inside {common_dir}'s. {advice}")
        return cls(path, Path(common_dir), main, is_main_work_tree=in_work_tree == "true" and git_dir == common_dir)

    async def tips(self, *prefixes: str) -> dict[str, str]:
        """The commit of each branch that has one of these names, or lies under it."""
        patterns = [HEADS + prefix for prefix in prefixes]
        listed = await self.git.text("for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", *patterns)
        return dict(line.split(" ") for line in listed.split("\n") if line)

    async def tip(self, branch: str) -> str | None:
        return (await self.tips(branch)).get(branch)

    async def files(self, commit: str | None) -> Files:
        if commit is None:
            return {}
        listed, files = self._listed
        if listed != commit:
            files = await in_thread(_parse_tree, await self.git.text("ls-tree", "-r", "-z", "--full-tree", commit))
            self._listed = commit, files
        return files

    async def read(self, blobs: Iterable[Blob]) -> dict[Blob, bytes]:
        """A file over the limit is not read. Filler that is just over it takes its place, for parsing to refuse."""
        if not (wanted := list(set(blobs))):
            return {}
        sizes = await self.git.text(
            "cat-file", "--batch-check=%(objectsize)", "--buffer", stdin=_lines(b.id for b in wanted)
        )
        small = {}
        for blob, size in zip(wanted, sizes.splitlines(), strict=True):
            if not size.isdigit():
                raise RepositoryError(f"The repository lacks the object {blob.id}. Check it with `git fsck`.")
            if int(size) <= LARGEST_FILE:
                small[blob] = int(size)
        output = await self.git.run("cat-file", "--batch", "--buffer", stdin=encode(_lines(b.id for b in small)))
        large = dict.fromkeys(wanted, bytes(LARGEST_FILE + 1)) if len(small) < len(wanted) else {}
        return large | await in_thread(_parse_blobs, small, output)

    async def commits(self, revisions: Iterable[str], *options: str) -> dict[str, Commit]:
        """The newest first."""
        arguments = "--no-commit-header", "--format=%x00%H %T %P%n%b", *options, "--stdin"
        return await in_thread(_parse_commits, await self.git.text("rev-list", *arguments, stdin=_lines(revisions)))

    async def differences(self, bases: Mapping[str, str]) -> dict[str, Differences]:
        """How each commit differs from its base, in one call however many there are."""
        if not bases:
            return {}
        options = "--stdin", "--always", "-r", "-z", "--no-renames", "--ignore-submodules=none"
        output = await self.git.text("diff-tree", *options, stdin=_lines(map(" ".join, bases.items())))
        return await in_thread(_parse_differences, output)

    async def commit(self, parents: Sequence[str], start: str | None, edits: Edits, message: str) -> str:
        """A commit of the files of `start` with these edits. No index is involved."""
        header = f"commit refs/crewrt/unused\nmark :1\ncommitter {await self._committer()} now\n"
        is_inherited = start is None or start == parents[0]
        tree = None if is_inherited else (await self.git.text("rev-parse", f"{start}^{{tree}}")).strip()
        stream = await in_thread(_commit_stream, header, parents, tree, edits, message)
        output = await self.git.run("fast-import", "--quiet", "--done", "--date-format=now", stdin=stream)
        return decode(output).strip()

    async def _committer(self) -> str:
        if self._identity is None:
            _, output, _ = await self.git.attempt("config", "-z", "--get-regexp", r"^user\.(name|email)$")
            pairs = (entry.partition("\n") for entry in decode(output).split("\0"))
            user = {key: re.sub("[<>\n]", "", value).strip() for key, _, value in pairs}
            self._identity = f"{user.get('user.name') or 'crewrt'} <{user.get('user.email') or 'crewrt@localhost'}>"
        return self._identity

    async def require(self, branch: str) -> str:
        if branch.isprintable() and (tip := await self.tip(branch)):
            return tip
        raise RuleNotFoundError(f"{self.path} has no branch {branch!r}. Published rules are on {self.main!r}.")


def message_with(subject: str, **record: Any) -> str:
    """The subject is kept to one line and the record is JSON, so that no text can pass for a record."""
    line = " ".join("".join(c if c.isprintable() else " " for c in subject).split())
    written = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return f"{line[:200] or 'Change rules'}\n\n{TRAILER}{written}\n"


def _commit_stream(header: str, parents: Sequence[str], tree: str | None, edits: Edits, message: str) -> bytes:
    def data(content: bytes) -> bytes:
        return b"data %d\n%b\n" % (len(content), content)

    parts = [encode(header), data(encode(message))]
    parts += [encode(f"{'merge' if place else 'from'} {parent}\n") for place, parent in enumerate(parents)]
    if tree:
        parts.append(encode(f'M 040000 {tree} ""\n'))
    for path, new in sorted(edits.items(), key=lambda edit: edit[1] is not None):  # a folder may replace a file
        if new is None:
            parts.append(encode(f"D {quoted(path)}\n"))
        elif isinstance(new, Blob):
            parts.append(encode(f"M {new.mode} {new.id} {quoted(path)}\n"))
        else:
            parts += [encode(f"M 100644 inline {quoted(path)}\n"), data(new)]
    # Resetting the ref keeps fast-import from writing it.
    return b"".join([*parts, b"\nget-mark :1\nreset refs/crewrt/unused\n\ndone\n"])


def _lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _parse_tree(output: str) -> Files:
    entries = re.findall(r"(\d+) \w+ (\w+)\t([^\0]+)\0", output)
    return {path: Blob(mode, blob) for mode, blob, path in entries}


def _parse_blobs(sizes: Mapping[Blob, int], output: bytes) -> dict[Blob, bytes]:
    stream, found = io.BytesIO(output), {}
    for blob, size in sizes.items():
        stream.readline()
        found[blob] = stream.read(size + 1)[:-1]
    return found


def _parse_commits(output: str) -> dict[str, Commit]:
    commits = {}
    for entry in output.split("\0")[1:]:
        ids, _, body = entry.partition("\n")
        commit, tree, *parents = ids.split()
        commits[commit] = Commit(commit, tree, parents, _record_in(body))
    return commits


def _record_in(body: str) -> dict[str, Any]:
    try:
        record = json.loads(body.partition("\n")[0].removeprefix(TRAILER)) if body.startswith(TRAILER) else {}
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _parse_differences(output: str) -> dict[str, Differences]:
    def side(mode: str, blob: str) -> Blob | None:
        return Blob(mode, blob) if int(mode) else None

    found: dict[str, Differences] = {}
    fields, current = iter(output.split("\0")[:-1]), {}
    for field in fields:
        if field.startswith(":"):
            old_mode, new_mode, old, new, _ = field[1:].split()
            current[next(fields)] = side(old_mode, old), side(new_mode, new)
        else:
            current = found[field] = {}
    return found
