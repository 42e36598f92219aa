"""Published rules as a knowledge source and as a tool. Neither has a way to reach a draft."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import Field, PrivateAttr

from crewrt.agents.tools import BaseTool, tool
from crewrt.knowledge.loaders import Chunk, StringLoader, hash_of
from crewrt.knowledge.sources import BaseKnowledgeSource, Document
from crewrt.rules.models import Rule, RuleStatus
from crewrt.runtime.blocking import block_on

if TYPE_CHECKING:
    from crewrt.rules.workflow import RulesWorkflow

LONGEST_SHOWN = 6000


class RulesKnowledgeSource(BaseKnowledgeSource):
    workflow: Any = Field(repr=False, exclude=True)
    tags: list[str] = []

    _listed: tuple[str | None, list[Document]] = PrivateAttr(default=(None, []))

    def documents(self) -> list[Document]:
        return block_on(self._documents, "workflow.get_rules_by_status")

    async def _documents(self) -> list[Document]:
        commit = await self.workflow.published_commit()
        if commit != self._listed[0]:
            wanted = {tag.casefold() for tag in self.tags}
            rules = await self.workflow.get_rules_by_status(RuleStatus.PUBLISHED)
            self._listed = commit, [self._document(r) for r in rules if wanted <= {tag.casefold() for tag in r.tags}]
        return self._listed[1]

    def _document(self, rule: Rule) -> Document:
        digest = hash_of(rule.title, rule.content, self.chunk_size, self.overlap)
        metadata = {**self.metadata, "path": rule.path, "title": rule.title, "tags": rule.tags, "role": rule.role}

        def chunks() -> Iterator[Chunk]:
            loader = StringLoader(rule.content, "characters", self.chunk_size, overlap=self.overlap)
            texts = [chunk.text.strip() for chunk in loader.chunks()] or [""]
            return (Chunk(f"{rule.title}\n\n{text}".strip()) for text in texts)

        key = f"rule:{self.workflow.path}/{rule.path}"
        return Document(rule.path, key, metadata, lambda: digest, lambda: digest, chunks)


def search_tool(workflow: "RulesWorkflow", name: str, tags: list[str], limit: int) -> BaseTool:
    @tool(name, idempotent=True)
    async def search_rules(query: str) -> str:
        """Search the published rules and procedures, and read those that match best.

        Args:
            query: Words that the rule is likely to hold.
        """
        rules = await workflow.search_rules(query, tags=tags, limit=limit)
        return "\n\n".join(map(_shown, rules)) or "No published rule matches. Try other words."

    return search_rules


def _shown(rule: Rule) -> str:
    rest = len(rule.content) - LONGEST_SHOWN
    note = f"\n[{rest} more characters are left out]" if rest > 0 else ""
    return f"# {rule.title} ({rule.path})\n{rule.content[:LONGEST_SHOWN].strip()}{note}"
