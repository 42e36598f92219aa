"""The values that the workflow takes and returns."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

RequestState = Literal["open", "merged", "rejected"]
_COMMIT = "^[0-9a-f]+$"  # these are read from commit messages, and handed to git


class RuleStatus(StrEnum):
    EDITING = "editing"
    VALIDATING = "validating"
    PUBLISHED = "published"


class RuleMetadata(BaseModel):
    """Front matter. Keys of your own are kept."""

    model_config = ConfigDict(extra="allow")

    title: str = ""
    slugs: list[str] = []
    tags: list[str] = []
    role: str = "rule"


class Rule(BaseModel, frozen=True):
    path: str
    title: str
    slugs: list[str]
    tags: list[str]
    role: str
    extra: dict[str, Any]
    """The other keys of its front matter."""
    content: str
    status: RuleStatus
    branch: str
    deleted: bool = False
    """Its branch deletes it. The other fields show what would go."""
    score: float | None = None
    """In a search, its share of the best match's score."""

    @property
    def metadata(self) -> RuleMetadata:
        return RuleMetadata(title=self.title, slugs=self.slugs, tags=self.tags, role=self.role, **self.extra)


class PullRequest(BaseModel, frozen=True):
    """A request as it was when it was returned. Methods look up its present state by `id`."""

    id: str
    branch: str
    description: str
    reviewers: list[str]
    paths: list[str]
    approvals: list[str]
    """The reviewers who have approved this version."""
    version: str
    """Differs after each edit."""
    base: str = Field(pattern=_COMMIT)
    """The published commit that its changes start from."""
    head: str = Field(pattern=_COMMIT)
    state: RequestState = "open"
    rejected_by: str | None = None
    reason: str = ""

    @property
    def waiting_for(self) -> list[str]:
        return [name for name in self.reviewers if name not in self.approvals]


class Revision(BaseModel, frozen=True):
    commit: str
    path: str
    """The rule's path at that commit."""
    author: str
    date: datetime
    message: str
