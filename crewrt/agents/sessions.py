"""`Session`: what lasts from one turn of a conversation to the next."""

import os
from collections.abc import Callable
from typing import Any, Self

from crewrt.agents.discussions import MAIN, Discussion
from crewrt.agents.session_data import Data, SessionData, empty
from crewrt.agents.session_writes import note_write
from crewrt.definition import checked_id
from crewrt.errors import ConfigurationError, ResumeMismatchError
from crewrt.llm.messages import Message
from crewrt.pricing import cost_of
from crewrt.runnable import as_checkpoint
from crewrt.usage import UsageMetrics


class Session:
    """Its properties show the session as of its last use; `await session.load()` refreshes a stored one."""

    def __init__(self, id: str | None = None, *, history_window: int | None = 20, store: Any = None) -> None:
        """`history_window` is how many messages the model is shown. `store` is a `CheckpointConfig`, or True."""
        if history_window is not None and history_window < 1:
            raise ConfigurationError("history_window must be at least 1, or None for no limit.")
        self.id = os.urandom(16).hex() if id is None else checked_id(id, "A session's id")
        self._is_named = id is not None
        self.history_window, self.store = history_window, as_checkpoint(store)
        self._shared = SessionData(self.id, self.store)
        self._identity = self.id if self.store else os.urandom(8).hex()
        self._of_discussions: dict[str, SessionData] = {}
        self._written_at: dict[str, int] = {}
        """When a tool last wrote each key, so that a replayed tool undoes nothing later."""
        self._lost: set[str] = set()
        """Keys that a replayed tool had set to what a checkpoint can't store."""
        self._agents: dict[str, Any] = {}
        """The active agent of each discussion, where this process knows the object."""

    @property
    def main(self) -> Discussion:
        """The discussion that is used when kickoff is given the session itself."""
        return Discussion(self, MAIN)

    @property
    def history(self) -> list[Message]:
        return self.main.history

    @property
    def active_agent(self) -> str | None:
        return self.main.active_agent

    @property
    def discussions(self) -> list[Discussion]:
        return [Discussion(self, key) for key in self._shared.data["discussions"]]

    @property
    def token_usage(self) -> UsageMetrics:
        return UsageMetrics.total([UsageMetrics(**entry["usage"]) for entry in self._shared.data["spent"].values()])

    @property
    def cost(self) -> float | None:
        total = 0.0
        for entry in self._shared.data["spent"].values():
            mean = {name: count / entry["requests"] for name, count in entry["usage"].items()}
            if (cost := cost_of([(entry["model"], UsageMetrics.model_construct(**mean))])) is None:
                return None
            total += cost * entry["requests"]
        return total

    async def load(self) -> Self:
        await self._shared.read()
        for discussion in self.discussions:
            if discussion._home is not self._shared:
                await discussion._home.read()
        return self

    async def get(self, key: str, default: Any = None) -> Any:
        await self._shared.read()
        return self._value(self._shared.data, key, default)

    async def set(self, key: str, value: Any) -> None:
        await self._shared.change(lambda data: data["state"].update({key: value}))
        note_write(self, key)

    async def update(self, key: str, change: Callable[[Any], Any], default: Any = None) -> None:
        """Set a value from the present one, with no other write in between. `change` may be called more than once."""
        await self._shared.change(lambda data: data["state"].update({key: change(self._value(data, key, default))}))
        note_write(self, key)

    async def delete(self, key: str) -> None:
        await self._shared.change(lambda data: data["state"].pop(key, None))
        note_write(self, key)

    async def reset_usage(self) -> None:
        await self._shared.change(lambda data: data["spent"].clear())

    async def clear(self) -> None:
        """Erase everything: discussions, state and usage."""
        await self._shared.read()
        for discussion in self.discussions:
            if discussion._home is not self._shared:
                await discussion._erase(discussion._home)
        keys = [*self._shared.data["state"], *self._lost]
        await self._shared.change(lambda data: data.update(empty()))
        for key in keys:
            note_write(self, key)

    async def create_discussion(self, name: str, description: str = "", *, starting_agent: Any = None) -> Discussion:
        """Pass the result to kickoff as its `session`."""
        if not isinstance(first := getattr(starting_agent, "run_name", starting_agent), str | None):
            raise ConfigurationError("starting_agent takes an agent or its name.")
        discussion = Discussion(self, os.urandom(8).hex())
        await discussion._create(name, description, first)
        return discussion

    async def find_discussion(self, name_or_id: str) -> Discussion | None:
        await self._shared.read()
        if found := next((each for each in self.discussions if name_or_id in (each.id, each.name)), None):
            await found._load()
        return found

    def _value(self, data: Data, key: str, default: Any) -> Any:
        if key in self._lost and key not in data["state"]:
            raise ResumeMismatchError(
                f"Before this run was resumed, a tool set the session's key {key!r} to a value that a checkpoint can't "
                "store. Set it again before it is read, or keep such values in `context`."
            )
        return data["state"].get(key, default)

    def _data_of(self, discussion_id: str) -> SessionData:
        key = f"discussion\t{self.id}\t{discussion_id}"  # no session's id holds a tab
        return self._of_discussions.setdefault(discussion_id, SessionData(key, self.store))
