"""What a checkpoint provider must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, runtime_checkable

from pydantic import BaseModel, ConfigDict

from crewrt.errors import CheckpointError
from crewrt.runtime.journal import Claim, Header, Record, Status, Takeover

FORMAT_VERSION = 1


class RunInfo(BaseModel):
    model_config = ConfigDict(defer_build=True)

    run_id: str
    kind: str
    name: str
    status: Status
    """`interrupted` means that its process died."""
    created_at: datetime
    updated_at: datetime
    parent_id: str | None = None
    """The run that it was forked from."""


@dataclass(slots=True)
class DocumentWrite:
    """A document is small and replaced whole; its logs, one for each topic, only grow. Sessions are kept this way."""

    key: str
    version: int
    """The one that was read. The write is refused if the document has moved on."""
    data: Any
    topic: str = ""
    entries: Sequence[Any] = ()
    dropped_topics: Sequence[str] = ()


class Store(Protocol):
    """One location's runs, for one event loop. tests/state/test_store_contract.py holds the rules."""

    async def create(self, header: Header, records: Sequence[bytes] = ()) -> Claim:
        """Start a run, whole or not at all. Raises `RunExistsError`."""

    async def claim(self, run_id: str, *, takeover: Takeover = False) -> tuple[Claim, Status]:
        """Become the run's only writer, and learn how it stood. Raises `RunConflictError` if its holder lives."""

    async def read(self, run_id: str) -> tuple[RunInfo, Header, list[Record]]:
        """Raises `RunNotFoundError`."""

    async def list_runs(self, prefix: str = "", limit: int | None = None) -> list[RunInfo]:
        """Those whose id starts with `prefix`, the newest first."""

    async def delete(self, run_id: str) -> None:
        """Raises `RunConflictError` for a run that is in progress."""

    async def read_document(self, key: str) -> tuple[int, Any]:
        """Its version and data, or 0 and None."""

    async def write_document(self, write: DocumentWrite) -> bool:
        """All of the write or none of it. False means that someone else wrote first."""

    async def read_log(self, key: str, topic: str) -> list[Any]: ...


@runtime_checkable
class CheckpointProvider(Protocol):
    def locate(self, location: str | None) -> str:
        """The full form of a location, or the default one."""

    def store(self, location: str) -> Store:
        """The same store for each call on one event loop. It opens and closes itself."""


def check_format(version: object, where: object) -> None:
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{where} has checkpoint format {version}, which is newer than the {FORMAT_VERSION} that this crewrt "
            "reads. Upgrade crewrt to open it. Nothing in it was changed."
        )
