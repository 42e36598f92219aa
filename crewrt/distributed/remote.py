"""A handle on a run that a worker has, or will have."""

import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crewrt.distributed.mirror import Mirror
from crewrt.errors import (
    AnswerError,
    CrewrtError,
    HumanFeedbackPending,
    RunCancelledError,
    RunConflictError,
)
from crewrt.runtime.answers import settle
from crewrt.runtime.journal import Status
from crewrt.server.ending import answer_in
from crewrt.usage import UsageMetrics

if TYPE_CHECKING:
    from crewrt.distributed.fleet import Fleet


class RunFailedError(CrewrtError):
    """The run failed on its worker. `resume()` continues it."""


@dataclass(frozen=True)
class RunResult:
    run_id: str
    output: Any
    """As JSON data: `raw` and `json` from an agent or crew; from a flow, what it returned."""
    token_usage: UsageMetrics

    @property
    def raw(self) -> str:
        return answer_in(self.output)


@dataclass(frozen=True)
class RemoteRun:
    """Dropping it, or cancelling a wait on it, leaves the run as it is."""

    fleet: "Fleet"
    run_id: str

    async def status(self) -> Status:
        """A run that waits for a worker is `running` too."""
        return (await self._load()).ending.status

    async def result(self) -> RunResult:
        """Wait for its end. Raises `HumanFeedbackPending`, `RunFailedError` or `RunCancelledError`."""
        mirror = await self._load()
        try:
            while mirror.is_open:
                await mirror.change()
        finally:
            mirror.let_go()
        ending = mirror.check().ending
        if ending.status == "paused":
            message = f"Run {self.run_id!r} waits for a person. Read its requests, then call run.answer(...)."
            raise HumanFeedbackPending(message, run_id=self.run_id, requests=ending.requests)
        if ending.status == "cancelled":
            raise RunCancelledError(f"Run {self.run_id!r} was cancelled.")
        if ending.status == "failed":
            raise RunFailedError(ending.error)
        return RunResult(self.run_id, ending.output, mirror.usage)

    async def events(self, after: int = 0) -> AsyncIterator[dict[str, Any]]:
        """Its events as a server sends them, each with an `id`, until it ends or pauses."""
        mirror = await self._load(with_events=True)
        try:
            while (entries := mirror.after(after)) or mirror.is_open:
                if not entries:
                    await mirror.change()
                for entry in entries:
                    for after, text in enumerate(entry.as_json(), entry.first_id):
                        yield {**json.loads(text), "id": after}
        finally:
            mirror.let_go()

    async def answer(self, answers: Mapping[str, Any]) -> None:
        """Answer some or all of its requests, as `resume` takes them. It goes on once a worker is there."""
        seen = await self._load()
        waiting = {request.id: request for request in seen.ending.requests}
        if answers and seen.ending.status != "paused":
            raise RunConflictError(f"Run {self.run_id!r} is {seen.ending.status}, so it takes no answers.")
        for request_id, answer in answers.items():
            if request_id not in waiting:
                raise AnswerError(f"There is no request {request_id!r}. The open ones are {list(waiting)}.")
            settle(waiting[request_id], answer)
        await self.fleet.reopen(seen, answers)

    async def resume(self) -> None:
        """Continue it after a failure."""
        await self.answer({})

    async def cancel(self) -> None:
        """Once this returns, it starts no further tool. One that has ended stays as it is."""
        await self._load()  # refuses an unknown id
        await self.fleet.cancel(self.run_id)

    async def delete(self) -> None:
        """Cancel it, and erase all that is stored of it."""
        await self.cancel()
        await self.fleet.erase_journal(self.run_id)
        await self.fleet.board.erase(self.run_id)
        await self.fleet.erase_journal(self.run_id)  # a worker may have just begun one; after this, it erases its own

    async def _load(self, *, with_events: bool = False) -> Mirror:
        return await self.fleet.mirror(self.run_id, with_events=with_events).load()
