"""What work on a document returns and emits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from crewrt.agents.output import Output
from crewrt.events.base import StepCompletedEvent, StepStartedEvent
from crewrt.pricing import cost_of
from crewrt.usage import Charge, total_usage

StopReason = Literal["end", "callback", "max_iterations"]


class MapOutput(list[Any]):
    """Each chunk's digest, in the document's order."""

    def __init__(self, digests: Iterable[Any], locations: list[str], run_id: str, charges: list[Charge]) -> None:
        super().__init__(digests)
        self.locations, self.run_id, self.charges = locations, run_id, charges
        self.token_usage = total_usage(charges)

    @property
    def cost(self) -> float | None:
        return cost_of(self.charges)


class ReduceOutput(Output):
    acc: Any = None
    """What the callback accumulated, or else the merged digest."""
    iterations: int = 0
    """How many chunks were read."""
    stop_reason: StopReason = "end"
    """Anything but `end` means that some of the document was not read."""


@dataclass(slots=True)
class ReduceState:
    """What a reduce callback is given, with each digest."""

    acc: Any
    iterations: int = 0
    """How many chunks have been read, this one included."""
    location: str = ""
    is_last: bool = False
    stopped: bool = False

    def stop(self) -> None:
        """Read no further chunk."""
        self.stopped = True


class ChunkStartedEvent(StepStartedEvent):
    type: str = "chunk_started"
    document: str
    index: int
    location: str


class ChunkCompletedEvent(StepCompletedEvent):
    type: str = "chunk_completed"
    document: str
    index: int
    location: str
    output: Any
