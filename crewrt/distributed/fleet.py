"""`Fleet`: where the workers are, and the way to hand them runs from any process."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from crewrt.distributed.board import Board
from crewrt.distributed.mirror import Mirror, Mirrors
from crewrt.distributed.remote import RemoteRun
from crewrt.errors import (
    ConfigurationError,
    RunConflictError,
    RunExistsError,
    RunNotFoundError,
    SchedulerUnavailableError,
)
from crewrt.extras import require_extra
from crewrt.logs import logger
from crewrt.postgres import Database, is_postgres
from crewrt.resources import loop_resources
from crewrt.server.answers import as_json
from crewrt.server.callers import Refusal
from crewrt.server.catalog import Order, run_id_for
from crewrt.state.config import CheckpointConfig
from crewrt.state.history import RuntimeState
from crewrt.usage import UsageMetrics

if TYPE_CHECKING:
    from temporalio.client import Client

    from crewrt.server.runs import Runs
    from crewrt.server.settings import ServerSettings

_RPC_TIMEOUT = timedelta(seconds=15)


class Fleet:
    """It connects on first use, and needs none of the app's definitions."""

    def __init__(
        self,
        store: str | None = None,
        temporal: "str | Client | None" = None,
        *,
        task_queue: str = "crewrt",
        heartbeat_timeout: float = 10,
    ) -> None:
        """`temporal` is an address or a client; by default Temporal's own settings, such as TEMPORAL_ADDRESS, apply.

        A worker that is silent for `heartbeat_timeout` seconds loses the runs that were submitted through this.
        """
        require_extra("A fleet", "temporal", "temporalio")
        self._url = store or os.environ.get("CREWRT_STORE", "")
        if not is_postgres(self._url):
            raise ConfigurationError("A fleet needs a store that all can reach: postgresql://user@host/database.")
        if heartbeat_timeout < 1:
            raise ConfigurationError("heartbeat_timeout must be at least 1 second.")
        self.checkpoint = CheckpointConfig(self._url)
        self.task_queue, self.heartbeat_timeout, self._temporal = task_queue, heartbeat_timeout, temporal
        self._id = ""

    async def submit(
        self,
        name: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        session: str | None = None,
        owner: str | None = None,
        run_id: str | None = None,
        detailed: bool | None = None,
    ) -> RemoteRun:
        """Start what the workers have under this name. `owner` is what their `context_for` is given.

        An owner can follow the run through a replica, so its events are `detailed` by default only if it has none.
        """
        if not (isinstance(name, str) and isinstance(inputs, Mapping | None) and isinstance(message, str | None)):
            raise ConfigurationError("submit takes a name, with a dict of inputs or message='text'.")
        for text in (run_id, session):
            if text is not None and not _is_id(text):
                raise ConfigurationError("A run_id or session is printable text of 1 to 200 characters.")
        detailed = owner is None if detailed is None else detailed
        order = Order(name, None if owner is None else str(owner), session, detailed)
        # It may be a persisted flow, whose runs are named after its state.
        state_id = (inputs or {}).get("id") if run_id is None else None
        run_id = run_id_for(order, run_id, state_id if _is_id(str(state_id)) else None)
        await self.hand_over(run_id, order, {"inputs": inputs, "messages": message})
        return self.run(run_id)

    def run(self, run_id: str) -> RemoteRun:
        """A handle on a run that any process has submitted."""
        return RemoteRun(self, run_id)

    def serving(self, targets: Mapping[str, Any] | Iterable[Any], settings: "ServerSettings") -> "Runs":
        """What `create_app(..., fleet=)` keeps its runs in."""
        from crewrt.distributed.serving import HandedRuns

        return HandedRuns(self, targets, settings)

    @property
    def board(self) -> Board:
        return Board(Database.at(self._url))

    def mirror(self, run_id: str, *, with_events: bool) -> Mirror:
        board = self.board
        mirrors = loop_resources().get((Mirrors, self._url), lambda: Mirrors(board), Mirrors.aclose)
        return Mirror(mirrors, run_id, with_events=with_events)

    async def client(self) -> "Client":
        from temporalio.client import Client
        from temporalio.envconfig import ClientConfig

        if not isinstance(self._temporal, Client):
            settings = ClientConfig.load_client_connect_config()
            settings["target_host"] = self._temporal or settings.get("target_host") or "localhost:7233"
            try:
                self._temporal = await Client.connect(**settings)
            except RuntimeError:
                raise SchedulerUnavailableError(
                    f"Can't reach Temporal at {settings['target_host']}. Check the address, and that it is running."
                ) from None
        return self._temporal

    async def in_temporal(self, queue: str) -> str:
        """Its name there holds the database's id, so that fleets on two databases never get each other's runs."""
        self._id = self._id or await self.board.fleet_id()
        return f"{queue}-{self._id}"

    async def hand_over(self, run_id: str, order: Order, request: Mapping[str, Any], most: int | None = None) -> None:
        await self.client()
        verdict = await self.board.submit(run_id, order, request, self.task_queue, most)
        if verdict == "full":
            raise Refusal(429, "too_many_runs", f"{most} runs are going. Try again shortly.")
        if verdict == "exists":
            raise RunExistsError(f"Run {run_id!r} exists already. Get it with fleet.run(run_id), or use another id.")
        try:
            await self.wake(run_id, self.task_queue)
        except SchedulerUnavailableError:
            if await self.board.withdraw(run_id):
                raise

    async def reopen(self, seen: Mirror, answers: Mapping[str, Any]) -> None:
        """Of several who saw the same pause, one wins."""
        given = {request_id: as_json(answer) for request_id, answer in answers.items()}
        if not await self.board.reopen(seen.run_id, seen.last_id, given):
            raise RunConflictError(f"Run {seen.run_id!r} is not paused or failed, or someone else has resumed it.")
        if (row := await self.board.standing(seen.run_id)).get("status") == "running":
            await self._wake_or_leave(seen.run_id, row["queue"])

    async def cancel(self, run_id: str) -> None:
        usage = UsageMetrics()
        with suppress(RunNotFoundError):  # it never began
            usage = (await RuntimeState.load(self.checkpoint, run_id)).token_usage
        await self.board.cancel(run_id, usage)
        if (row := await self.board.standing(run_id)).get("status") == "cancelled":
            await self.close_journal(run_id)
            await self.pass_turn(row)
            await self._wake_or_leave(run_id, row["queue"])

    async def close_journal(self, run_id: str) -> None:
        """Whichever worker holds the run can start no tool after this."""
        with suppress(RunNotFoundError, RunConflictError):
            await self.checkpoint.cancel(run_id, takeover=True)

    async def erase_journal(self, run_id: str) -> None:
        await self.close_journal(run_id)
        with suppress(RunNotFoundError):  # it never began
            await self.checkpoint.delete(run_id)

    async def pass_turn(self, ended: Any) -> None:
        """Wake the turn that has waited for the run of this row."""
        if ended["session"] and (turn := await self.board.next_turn(ended["run_id"])):
            await self._wake_or_leave(turn["run_id"], turn["queue"])

    async def _wake_or_leave(self, run_id: str, queue: str) -> None:
        """For a change that is saved. It is no error if Temporal is away: workers wake what nobody has taken."""
        try:
            await self.wake(run_id, queue)
        except SchedulerUnavailableError as error:
            logger().warning("run_not_woken", run_id=run_id, reason=str(error))

    async def wake(self, run_id: str, queue: str) -> None:
        """Signal the run's workflow, which is started if there is none. Doing so twice does no harm."""
        from temporalio.service import RPCError

        from crewrt.distributed.workflow import WAKE, WORKFLOW

        queue = await self.in_temporal(queue)
        try:
            await (await self.client()).start_workflow(
                WORKFLOW,
                args=[run_id, self.heartbeat_timeout],
                id=f"{queue}/{run_id}",
                task_queue=queue,
                start_signal=WAKE,
                task_timeout=timedelta(seconds=min(self.heartbeat_timeout, 10)),
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            raise SchedulerUnavailableError(f"Temporal did not take run {run_id!r}: {error}. Try again.") from None


def _is_id(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= 200 and text.isprintable()
