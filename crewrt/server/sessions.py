"""Callers' sessions: in the store of what they talk to, or else in memory."""

from collections.abc import Callable, Iterable

from crewrt.agents.sessions import Session
from crewrt.server.callers import Refusal, prefix_of
from crewrt.state.config import CheckpointConfig


class Sessions:
    def __init__(self, stores: Callable[[], list[CheckpointConfig]]) -> None:
        self._stores = stores
        self._in_memory: dict[str, Session] = {}

    def open(self, owner: str | None, name: str, store: CheckpointConfig | None) -> Session:
        key = prefix_of(owner) + name
        if store:
            return Session(key, store=store)
        return self._in_memory.get(key) or self._in_memory.setdefault(key, Session(key))

    def make_room(self, owner: str | None, name: str, most: int, in_use: Iterable[tuple[str | None, str]]) -> None:
        """Only empty ones are dropped, which refused or failed first turns leave behind."""
        if len(self._in_memory) >= most and prefix_of(owner) + name not in self._in_memory:
            busy = {prefix_of(owner) + name for owner, name in in_use}
            self._in_memory = {key: each for key, each in self._in_memory.items() if each.discussions or key in busy}
            if len(self._in_memory) >= most:
                advice = "Delete one, or give the server a store."
                raise Refusal(429, "too_many_sessions", f"{most} sessions are in memory. {advice}")

    async def find(self, owner: str | None, name: str) -> list[Session]:
        """One for each place that holds it."""
        key = prefix_of(owner) + name
        stored = [await Session(key, store=store).load() for store in self._stores()]
        if not (found := [each for each in (*stored, self._in_memory.get(key)) if each and each.discussions]):
            raise Refusal(404, "not_found", "There is no such session.")
        return found

    async def erase(self, owner: str | None, name: str) -> None:
        for session in await self.find(owner, name):
            await session.clear()
