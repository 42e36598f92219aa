"""The rules of a commit, parsed once for each version of a file and kept in a search index."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from crewrt.knowledge.index import Index
from crewrt.knowledge.store import Entry, Hit
from crewrt.knowledge.terms import storable
from crewrt.knowledge.waiting import SharedLock
from crewrt.rules.errors import RuleFormatError
from crewrt.rules.locks import locked
from crewrt.rules.markdown import read_rule
from crewrt.rules.models import Rule, RuleStatus
from crewrt.rules.paths import is_markdown
from crewrt.rules.repository import Blob, Files, Repository
from crewrt.threads import in_thread

Listing = tuple[list[Rule], dict[str, str]]
"""The rules, and why each of the other files can't be read."""

_FILE = "index-2.db"  # a change to how rules are read needs a new name
# Drafts have a scope apart, so no race can show one as published. All other branches share it, as they differ little.
_PUBLISHED, _OTHER = "published", "other"


def is_rule(path: str, blob: Blob | None) -> bool:
    return blob is not None and blob.is_file and is_markdown(path)


class Catalog:
    def __init__(self, repository: Repository, embedder: Any) -> None:
        self.repository = repository
        is_writable = os.access(repository.git_dir, os.W_OK)
        path = repository.own_dir / _FILE
        # The index is private to its maker, so in a shared repository the others keep theirs in memory.
        self._is_stored = is_writable and (os.access(path, os.W_OK) or not path.exists())
        self._index = Index(path if self._is_stored else None, embedder)
        self._syncing, self._using_other = SharedLock(), SharedLock()

    async def published(self, main: str | None) -> Listing:
        misnamed = await self._sync(_PUBLISHED, main)
        hits = await self._index.entries(_PUBLISHED)
        rules, problems = await in_thread(_from_index, hits, RuleStatus.PUBLISHED, self.repository.main, False)
        return rules, problems | misnamed

    async def search_published(self, main: str | None, query: str, tags: Sequence[str], limit: int) -> list[Rule]:
        hits = await self._search(_PUBLISHED, main, query, tags, limit)
        return _from_index(hits, RuleStatus.PUBLISHED, self.repository.main, True)[0]

    async def search_other(self, branch: str, tip: str, query: str, tags: Sequence[str], limit: int) -> list[Rule]:
        among_processes = locked(self.repository.own_dir / "searching") if self._is_stored else nullcontext()
        async with self._using_other, among_processes:
            hits = await self._search(_OTHER, tip, query, tags, limit)
        return _from_index(hits, RuleStatus.EDITING, branch, True)[0]

    async def _search(self, scope: str, commit: str | None, query: str, tags: Sequence[str], limit: int) -> list[Hit]:
        await self._sync(scope, commit)
        return await self._index.search(scope, query, limit=limit, tags=[tag.casefold() for tag in tags])

    async def _sync(self, scope: str, commit: str | None) -> dict[str, str]:
        """Return the problems of files whose names the index can't hold."""
        async with self._syncing:
            files, stored = await self.repository.files(commit), await self._index.digests(scope)
            changed, gone, misnamed = await in_thread(_compare, files, stored)
            if changed or gone:
                texts = await self.repository.read(changed.values())
                documents = await in_thread(
                    lambda: {path: ([_entry(path, texts[blob])], blob.id) for path, blob in changed.items()}
                )
                await self._index.update(scope, documents, gone)
        return {path: f"The name of {path!r} is not UTF-8. Rename it with git." for path in misnamed}


def _compare(files: Files, stored: Mapping[str, str]) -> tuple[Files, list[str], list[str]]:
    rules = {path: blob for path, blob in files.items() if is_rule(path, blob)}
    misnamed = [path for path in rules if storable(path) != path]
    changed = {path: blob for path, blob in rules.items() if stored.get(path) != blob.id and path not in misnamed}
    return changed, [path for path in stored if path not in rules], misnamed


def _entry(path: str, data: bytes) -> Entry:
    try:
        fields = read_rule(path, data)
    except RuleFormatError as error:
        return Entry("", {"problem": str(error)})
    heading = " ".join([fields["title"], *fields["slugs"], *fields["tags"], path.rpartition(".")[0]])
    content = fields.pop("content")
    # The content is stored once, as the end of the text.
    return Entry(f"{heading}\n{content}", {**fields, "start": len(heading) + 1}, [t.casefold() for t in fields["tags"]])


def _from_index(hits: Iterable[Hit], status: RuleStatus, branch: str, is_ranked: bool) -> Listing:
    rules, problems = [], {}
    for hit in hits:
        if "problem" in hit.data:
            problems[hit.key] = hit.data["problem"]
            continue
        content, score = hit.text[hit.data.pop("start") :], hit.score if is_ranked else None
        rules.append(Rule(path=hit.key, content=content, status=status, branch=branch, score=score, **hit.data))
    return rules, problems
