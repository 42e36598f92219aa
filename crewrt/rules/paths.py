"""Which paths a rule may have, alone and beside others."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from crewrt.rules.errors import InvalidPathError

PathLike = str | os.PathLike[str]

# With the other spellings that Windows takes for these names.
_RESERVED = re.compile(r"(\.git(modules|attributes|ignore)?|(git|gitmod|gitatt|gi7eba|gi7d29)~\d+)[. ]*(:.*)?")


def is_markdown(path: str) -> bool:
    return path.lower().endswith((".md", ".markdown"))


def rule_path(given: PathLike) -> str:
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str):
        raise InvalidPathError(f"A rule's path is text, such as 'finance/budget.md', and not {given!r}.")
    check_inside(path)
    if not is_markdown(path):
        raise InvalidPathError(f"{path!r} can't be a rule, as it does not end in .md.")
    return path


def check_inside(path: str) -> None:
    if fault := _fault(path):
        raise InvalidPathError(
            f"The path {path!r} {fault}. Give one from the top of the repository, such as 'finance/budget.md'."
        )


def _fault(path: str) -> str | None:
    parts = path.split("/")
    if re.match("/|[A-Za-z]:/", path):
        return "is absolute"
    if re.search(r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]", path):
        return "has a backslash, a control character or bytes that are not UTF-8"
    if any(not part.strip(". ") for part in parts):
        return "has a part that is empty, '.' or '..'"
    if any(_RESERVED.fullmatch(_folded(part)) for part in parts):
        return "has a name that belongs to git"
    if len(path.encode()) > 1000 or any(len(part.encode()) > 255 for part in parts):
        return "is too long for some file systems"
    return None


def clashes(added: Iterable[str], existing: Iterable[str]) -> dict[str, str]:
    """Each added path that can't be in one work tree with the rest on every system, with the name in its way."""
    if not (added := set(added)):
        return {}
    files = {*existing, *added}
    folders = {folder for parent in {path.rpartition("/")[0] for path in files} for folder in _names_along(parent)}
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for name in (*files, *folders):
        spellings[_folded(name)].append(name)
    found = {}
    for path in added:
        for name in _names_along(path):
            if len(same := spellings[_folded(name)]) > 1:
                found[path] = next((other for other in same if other != name), name)
    return found


def check_no_clash(added: Iterable[str], existing: Iterable[str]) -> None:
    for path, other in clashes(added, existing).items():
        raise InvalidPathError(
            f"{path!r} clashes with {other!r}: names must differ in more than case, and a file or link can't also be "
            "a folder. Choose another path."
        )


def _names_along(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _folded(name: str) -> str:
    """As macOS compares names."""
    if name.isascii():
        return name.lower()
    return "".join(c for c in unicodedata.normalize("NFD", name.casefold()) if unicodedata.category(c) != "Cf")
